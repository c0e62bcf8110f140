//! A small language model on the CPU: the embeddings of the last few bytes, a hidden layer, and a
//! softmax over the next byte.

use anyhow::Result;
use fusestep::half::{bf16, f16};
use fusestep::{CpuOptimizer, Description, Format, Group, StepOptions, Tensor};

use crate::text::Text;

const CONTEXT: usize = 6;
/// Half a block of 8-bit state, so that rare and common tokens share blocks.
const EMBEDDING: usize = 16;
const HIDDEN: usize = 64;
const BATCH: usize = 32;
/// The most positions on which the final loss is measured.
const TEST_POSITIONS: usize = 20_000;

/// The embedding table, the hidden layer and the output layer. A layer has a row for each input,
/// then one for the bias.
type Tensors = [Vec<f32>; 3];

/// Trains on nine tenths of `text`, and returns the loss on the rest in nats per byte. The seed in
/// `options` also picks the first weights and the batches.
pub fn train(text: &Text, group: Group, options: StepOptions, steps: u32) -> Result<f64> {
    let mut description = Description::new(group);
    description.options = options;
    let tensors = [
        Tensor::new("embedding", [text.vocabulary, EMBEDDING]),
        Tensor::new("hidden", [CONTEXT * EMBEDDING + 1, HIDDEN]),
        Tensor::new("output", [HIDDEN + 1, text.vocabulary]),
    ];
    let mut grads = tensors.each_ref().map(|tensor| vec![0.0; tensor.elements() as usize]);
    let ids = tensors.map(|tensor| description.add_tensor(tensor));
    let mut optimizer = CpuOptimizer::new(description)?;
    let mut random = fastrand::Rng::with_seed(options.seed.into());
    for ((id, grads), spread) in ids.into_iter().zip(&grads).zip([2.0, 0.3, 0.3]) {
        let values: Vec<_> = grads.iter().map(|_| spread * (random.f32() - 0.5)).collect();
        optimizer.write_weights(id, &values)?;
    }

    // A real forward pass reads the 16-bit weights, whereas `read_weights` gives the master copy.
    let read = |optimizer: &CpuOptimizer| -> Result<Tensors> {
        let [embedding, hidden, output] = ids.map(|id| optimizer.read_weights(id));
        Ok([embedding?, hidden?, output?].map(|values| rounded(values, group.precision.params)))
    };
    let (training, test) = text.tokens.split_at(text.tokens.len() / 10 * 9);
    for _ in 0..steps {
        let (weights, scale) = (read(&optimizer)?, optimizer.report()?.loss_scale / BATCH as f32);
        for _ in 0..BATCH {
            let start = random.usize(..training.len() - CONTEXT);
            Pass::forward(&weights, &training[start..][..=CONTEXT]).backward(scale, &mut grads);
        }
        for (id, grads) in ids.into_iter().zip(&mut grads) {
            optimizer.write_grads(id, grads)?;
            grads.fill(0.0);
        }
        optimizer.step()?;
    }

    let weights = read(&optimizer)?;
    let windows = test.windows(CONTEXT + 1).take(TEST_POSITIONS);
    let count = windows.len() as f64;
    Ok(windows.map(|window| Pass::forward(&weights, window).loss()).sum::<f64>() / count)
}

fn rounded(mut values: Vec<f32>, format: Format) -> Vec<f32> {
    match format {
        Format::F32 => {}
        Format::Bf16 => values.iter_mut().for_each(|x| *x = bf16::from_f32(*x).into()),
        Format::F16 => values.iter_mut().for_each(|x| *x = f16::from_f32(*x).into()),
    }
    values
}

/// One prediction: of the last token in `window`, from those before it.
struct Pass<'a> {
    weights: &'a Tensors,
    window: &'a [u8],
    embedded: Vec<f32>,
    hidden: Vec<f32>,
    probabilities: Vec<f32>,
}

impl<'a> Pass<'a> {
    fn forward(weights: &'a Tensors, window: &'a [u8]) -> Self {
        let table = weights[0].as_chunks::<EMBEDDING>().0;
        let embedded: Vec<_> =
            window[..CONTEXT].iter().flat_map(|&token| table[usize::from(token)]).collect();
        let mut hidden = layer(&weights[1], &embedded);
        hidden.iter_mut().for_each(|x| *x = x.max(0.0));
        let mut probabilities = layer(&weights[2], &hidden);
        let top = probabilities.iter().copied().fold(f32::MIN, f32::max);
        probabilities.iter_mut().for_each(|x| *x = (*x - top).exp());
        let sum: f32 = probabilities.iter().sum();
        probabilities.iter_mut().for_each(|x| *x /= sum);
        Self { weights, window, embedded, hidden, probabilities }
    }

    fn loss(&self) -> f64 {
        -f64::from(self.probabilities[usize::from(self.window[CONTEXT])]).ln()
    }

    /// Adds the gradient of `scale` times the loss to `grads`.
    fn backward(self, scale: f32, grads: &mut Tensors) {
        let mut delta = self.probabilities;
        delta[usize::from(self.window[CONTEXT])] -= 1.0;
        delta.iter_mut().for_each(|x| *x *= scale);
        let delta = layer_backward(&self.weights[2], &self.hidden, &delta, &mut grads[2]);
        let delta = layer_backward(&self.weights[1], &self.embedded, &delta, &mut grads[1]);
        for (&token, delta) in self.window.iter().zip(delta.chunks(EMBEDDING)) {
            add_scaled(&mut grads[0][usize::from(token) * EMBEDDING..], 1.0, delta);
        }
    }
}

fn layer(weights: &[f32], inputs: &[f32]) -> Vec<f32> {
    let mut outputs = vec![0.0; weights.len() / (inputs.len() + 1)];
    for (row, &input) in weights.chunks(outputs.len()).zip(inputs.iter().chain(&[1.0])) {
        add_scaled(&mut outputs, input, row);
    }
    outputs
}

/// Adds to `grads`, and returns the gradient by the inputs. An input of zero is taken to come from
/// a closed ReLU, and gets none.
fn layer_backward(weights: &[f32], inputs: &[f32], delta: &[f32], grads: &mut [f32]) -> Vec<f32> {
    for (row, &input) in grads.chunks_mut(delta.len()).zip(inputs.iter().chain(&[1.0])) {
        add_scaled(row, input, delta);
    }
    let rows = weights.chunks(delta.len()).zip(inputs);
    rows.map(|(row, &input)| if input == 0.0 { 0.0 } else { dot(row, delta) }).collect()
}

fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

/// Eight sums side by side, which the compiler can vectorise.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let add = |sums: [f32; 8], (a, b): (&[f32; 8], &[f32; 8])| {
        std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane])
    };
    let sums = a.iter().zip(b).fold([0.0; 8], add);
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

#[test]
fn gradients_match_finite_differences() {
    let mut random = fastrand::Rng::with_seed(1);
    let sizes = [11 * EMBEDDING, (CONTEXT * EMBEDDING + 1) * HIDDEN, (HIDDEN + 1) * 11];
    let weights: Tensors = sizes.map(|len| (0..len).map(|_| random.f32() - 0.5).collect());
    let (window, mut grads) = ([3, 1, 4, 1, 5, 9, 2], sizes.map(|len| vec![0.0; len]));
    Pass::forward(&weights, &window).backward(1.0, &mut grads);
    for (tensor, grads) in grads.iter().enumerate() {
        for (index, &grad) in grads.iter().enumerate().step_by(7) {
            let [low, high] = [-1e-3, 1e-3].map(|nudge| {
                let mut weights = weights.clone();
                weights[tensor][index] += nudge;
                Pass::forward(&weights, &window).loss()
            });
            assert!(((high - low) / 2e-3 - f64::from(grad)).abs() < 2e-3, "{tensor}, {index}");
        }
    }
}
