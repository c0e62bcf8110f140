//! Numbers, vectors and noise.

pub(crate) mod guards;
pub(crate) mod noise;
pub(crate) mod number;
pub(crate) mod simd;
