//! The text that the language model learns.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MIN_BYTES: usize = 1000;
/// The rest of a longer file is not read: a run sees only a fraction of this.
const MAX_BYTES: u64 = 16 << 20;

pub struct Text {
    /// Each byte, as its rank among the bytes that occur.
    pub tokens: Vec<u8>,
    pub vocabulary: usize,
}

impl Text {
    /// The file at `path`, or else an invented language.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::new(&invent())) };
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(bytes.len() >= MIN_BYTES, "{} has fewer than {MIN_BYTES} bytes", path.display());
        Ok(Self::new(&bytes))
    }

    fn new(bytes: &[u8]) -> Self {
        let alphabet: Vec<_> = (0..=u8::MAX).filter(|byte| bytes.contains(byte)).collect();
        let rank = |byte| alphabet.partition_point(|other| other < byte) as u8;
        Self { tokens: bytes.iter().map(rank).collect(), vocabulary: alphabet.len() }
    }
}

/// Random words, each of which favours a few successors. Letters and words follow Zipf's law, so
/// some rows of the embedding table rarely get a gradient, beside others that always do.
fn invent() -> Vec<u8> {
    const LETTERS: usize = 64;
    const WORDS: usize = 400;
    let zipf = |random: &mut fastrand::Rng, len: usize| {
        ((len as f32 + 1.0).powf(random.f32()) as usize - 1).min(len - 1)
    };
    let random = &mut fastrand::Rng::with_seed(0);
    let mut letters: [u8; LETTERS] = std::array::from_fn(|index| b'0' + index as u8);
    random.shuffle(&mut letters);
    let words: Vec<Vec<u8>> = (0..WORDS)
        .map(|_| (0..random.usize(3..9)).map(|_| letters[zipf(random, LETTERS)]).collect())
        .collect();
    let successors: Vec<[usize; 4]> =
        (0..WORDS).map(|_| std::array::from_fn(|_| zipf(random, WORDS))).collect();

    let (mut text, mut word) = (Vec::new(), 0);
    while text.len() < 500_000 {
        text.extend(&words[word]);
        text.push(b' ');
        word = *successors[word].get(random.usize(..5)).unwrap_or(&zipf(random, WORDS));
    }
    text
}
