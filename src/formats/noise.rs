//! Noise for stochastic rounding. Twin: `shaders/noise.wgsl`.

fn mix_bits(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

/// Tensors are known by name, so that the noise does not depend on their order.
pub(crate) fn name_hash(name: &str) -> u32 {
    crc32fast::hash(name.as_bytes())
}

pub(crate) fn noise_key(seed: u32, name_hash: u32, count: u32) -> u32 {
    mix_bits(mix_bits(mix_bits(seed) ^ name_hash).wrapping_add(count))
}

/// The noise of one element after another.
#[derive(Clone, Copy)]
pub(crate) struct Noise(u32);

const STRIDE: u32 = 0x9e37_79b9;

impl Noise {
    pub fn new(key: u32, element: u32) -> Self {
        Self(key.wrapping_add(element.wrapping_mul(STRIDE)))
    }

    /// A bijection of the key, which is well mixed, so one cheap round leaves each element
    /// unbiased.
    #[inline(always)]
    pub fn draw(&mut self) -> Draw {
        let x = self.0;
        self.0 = x.wrapping_add(STRIDE);
        Draw((x ^ (x >> 15)).wrapping_mul(0x85eb_ca6b))
    }
}

/// Three uniform 16-bit draws whose leading bytes do not overlap.
#[derive(Clone, Copy)]
pub(crate) struct Draw(u32);

impl Draw {
    /// Rounds every value to nearest.
    pub const MIDDLE: Self = Self(0x8080_8080);

    #[inline(always)]
    pub fn weight(self) -> u32 {
        self.0 >> 16
    }

    #[inline(always)]
    pub fn first(self) -> u32 {
        self.0 & 0xffff
    }

    #[inline(always)]
    pub fn second(self) -> u32 {
        (self.0 >> 8) & 0xffff
    }
}
