//! A small transformer that predicts the next byte of a text.

use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;

/// Bytes that the model sees at once.
pub const CONTEXT: usize = 32;
const BATCH: usize = 4;
const VOCABULARY: usize = 256;
const WIDTH: usize = 32;
const HEADS: usize = 2;
const LAYERS: usize = 4;

#[derive(Module, Debug)]
pub struct Transformer {
    bytes: Embedding,
    positions: Embedding,
    blocks: TransformerEncoder,
    norm: LayerNorm,
    head: Linear,
}

impl Transformer {
    pub fn new(device: &Device) -> Self {
        let blocks = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, HEADS, LAYERS);
        Self {
            bytes: EmbeddingConfig::new(VOCABULARY, WIDTH).init(device),
            positions: EmbeddingConfig::new(CONTEXT, WIDTH).init(device),
            blocks: blocks.with_dropout(0.0).with_norm_first(true).init(device),
            norm: LayerNormConfig::new(WIDTH).init(device),
            head: LinearConfig::new(WIDTH, VOCABULARY).init(device),
        }
    }

    /// The loss on passages of `text`, which must be longer than [`CONTEXT`]. `step` alone picks
    /// them, so a resumed run sees what an unbroken one would.
    pub fn loss(&self, text: &[u8], step: u64, device: &Device) -> Tensor<1> {
        let mut rng = fastrand::Rng::with_seed(step);
        let starts: Vec<_> = (0..BATCH).map(|_| rng.usize(..text.len() - CONTEXT)).collect();
        let passages = |shift: usize| {
            let bytes = starts.iter().flat_map(|start| &text[start + shift..][..CONTEXT]);
            let bytes: Vec<_> = bytes.map(|&byte| i32::from(byte)).collect();
            Tensor::<2, Int>::from_data(TensorData::new(bytes, [BATCH, CONTEXT]), device)
        };
        let positions = Tensor::<1, Int>::arange(0..CONTEXT as i64, device).unsqueeze();
        let embedded = self.bytes.forward(passages(0)) + self.positions.forward(positions);
        let mask = generate_autoregressive_mask(BATCH, CONTEXT, device);
        let hidden = self.blocks.forward(TransformerEncoderInput::new(embedded).mask_attn(mask));
        let logits = self.head.forward(self.norm.forward(hidden));
        let cross_entropy = CrossEntropyLossConfig::new().init(device);
        cross_entropy.forward(logits.flatten(0, 1), passages(1).flatten(0, 1))
    }
}
