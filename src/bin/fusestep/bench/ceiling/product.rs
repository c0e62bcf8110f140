//! The ceiling of a step that is bound by matrix products: its operations, at the rate of a plain
//! product of large square matrices.

use anyhow::Result;
use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, Par};
use fusestep::Gpu;
use rayon::prelude::*;

use super::Ceiling;
use crate::bench::submit;
use crate::bench::timing::wall_ms;

pub struct PlainProduct {
    side: u16,
    /// How many such products have as many operations as a step.
    in_step: f64,
    /// Takes a number of repeats, and gives the milliseconds of one product.
    time: Box<dyn FnMut(u32) -> Result<f64>>,
}

impl PlainProduct {
    fn new(side: u16, operations: u64, time: impl FnMut(u32) -> Result<f64> + 'static) -> Self {
        let in_step = operations as f64 / (2.0 * f64::from(side).powi(3));
        Self { side, in_step, time: Box::new(time) }
    }

    pub fn on_gpu(gpu: &Gpu, operations: u64) -> Result<Self> {
        let side = if gpu.is_software() { 256 } else { 4096 };
        let (product, gpu) = (gpu.plain_product(side)?, gpu.clone());
        Ok(Self::new(side, operations, move |repeats| {
            let record = |encoder: &mut _| {
                product(encoder);
                Ok(())
            };
            Ok(submit::time(&gpu, repeats, None, record)?.run_ms)
        }))
    }

    /// Every thread multiplies matrices of its own.
    pub fn on_cpu(operations: u64) -> Self {
        const SIDE: usize = 1024;
        let mut random = fastrand::Rng::with_seed(3);
        let mut matrix = || Mat::from_fn(SIDE, SIDE, |_, _| random.f32() - 0.5);
        let (left, right) = (matrix(), matrix());
        let mut targets = vec![matrix(); rayon::current_num_threads()];
        Self::new(SIDE as u16, operations, move |_| {
            let multiply = |target| matmul(target, Accum::Replace, &left, &right, 1.0, Par::Seq);
            let ms = wall_ms(|| {
                targets.par_iter_mut().for_each(multiply);
                Ok(())
            })?;
            Ok(ms / targets.len() as f64)
        })
    }
}

impl Ceiling for PlainProduct {
    fn names(&self) -> Vec<String> {
        vec![format!("product of {0}x{0}", self.side)]
    }

    fn time(&mut self, _: usize, repeats: u32) -> Result<f64> {
        Ok((self.time)(repeats)? * self.in_step)
    }
}
