//! A plain matrix product on Muon's kernel, which a benchmark takes as the device's ceiling.

use super::batches::Batch;
use super::iterations::Iterations;
use crate::error::Result;
use crate::gpu::copy::Uploads;
use crate::gpu::device::Gpu;
use crate::gpu::faults;
use crate::rules::iteration::{Product, Stored};
use crate::rules::muon::Muon;

impl Gpu {
    /// Gives a way to record the product of two random matrices of `side` × `side`.
    #[doc(hidden)]
    pub fn plain_product(&self, side: u16) -> Result<impl Fn(&mut wgpu::CommandEncoder) + use<>> {
        let side = usize::from(side).max(1).next_multiple_of(4);
        self.check_fits("a factor of a plain product", (4 * side * side) as u64)?;
        let [left, right, target] =
            [0, 1, 2].map(|slot| Stored { slot, rows: side, columns: side });
        let batch = Batch { shape: [side; 2], iteration: Muon::default().iteration(), matrices: 1 };
        let product = Product::new(target, [(left, true), (right, false)]);
        let build = || Iterations::of_product(self, batch, product);
        let iterations = faults::guarded_now(&self.device, "a plain product", build)?;
        let (mut random, mut uploads) = (fastrand::Rng::with_seed(1), Uploads::default());
        for factor in [left, right] {
            let values: Vec<_> = (0..side * side).map(|_| random.f32() - 0.5).collect();
            self.upload(
                iterations.slot(factor.slot),
                0,
                bytemuck::cast_slice(&values),
                &mut uploads,
            )?;
        }
        Ok(move |encoder: &mut wgpu::CommandEncoder| {
            iterations.record(&mut encoder.begin_compute_pass(&Default::default()), 0);
        })
    }
}
