//! The device check of the example page. It hands each result to `page/src/check.ts` as a row of text.

mod calls;
mod pair;

use anyhow::{Context, Result, bail, ensure};
use fusestep::verify::{self, Check, Placement};
use fusestep::{Comparison, Gpu, Precision, wgpu};
use js_sys::Function;
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_namespace = performance, js_name = now)]
    fn milliseconds() -> f64;
    #[wasm_bindgen(js_name = setTimeout)]
    fn set_timeout(callback: &Function, milliseconds: u32);
}

/// The visitor's GPU. Each method calls `show(name, passed, detail)` once for every row.
#[wasm_bindgen]
pub struct Device(Gpu);

#[wasm_bindgen]
impl Device {
    /// Opens the browser's adapter.
    pub async fn open() -> Result<Device, JsError> {
        console_error_panic_hook::set_once();
        Ok(Self(Gpu::open_async().await?))
    }

    /// Every rule, format and binding against the f64 reference.
    pub async fn rules(&self, show: Function) -> Result<(), JsValue> {
        let table = Table { gpu: &self.0, show };
        for check in verify::checks() {
            table.row(&check.name(), run(&self.0, check)).await?;
        }
        Ok(())
    }

    /// Borrowed buffers on default limits, and the calls that [`rules`](Self::rules) does not reach.
    pub async fn interface(&self, show: Function) -> Result<(), JsValue> {
        let gpu = &with_default_limits().await.map_err(|error| JsError::from(&*error))?;
        let table = Table { gpu, show };
        let bound = |check: &Check| check.placement != Placement::Owned;
        for check in verify::checks().into_iter().filter(bound) {
            table.row(&check.name(), run(gpu, check)).await?;
        }
        for precision in [Precision::default(), Precision::COMPACT] {
            let name = format!("checkpoint round trip: {precision}");
            table.row(&name, calls::checkpoint(gpu, precision)).await?;
            let name = format!("growing and pruning rows: {precision}");
            table.row(&name, calls::resize(gpu, precision)).await?;
        }
        table.row("exporting and loading weights", calls::weights(gpu)).await?;
        table.row("a frozen tensor with an average", calls::frozen(gpu)).await?;
        table.row("recorded steps and reports", calls::record(gpu)).await?;
        table.row("many steps and a large upload without waiting", calls::backlog(gpu)).await?;
        table.row("blocking calls", calls::blocking(gpu)).await?;
        gpu.device().destroy();
        Ok(())
    }
}

struct Table<'a> {
    gpu: &'a Gpu,
    show: Function,
}

impl Table<'_> {
    /// Shows how `work` went. A step cannot wait for the browser's validation, so a scope catches
    /// that: it names the cause, where the comparison would only find wrong numbers.
    ///
    /// `work` is boxed because an unoptimised caller keeps several copies of each future that it
    /// awaits on the stack.
    fn row(
        &self,
        name: &str,
        work: impl Future<Output = Result<String>>,
    ) -> impl Future<Output = Result<(), JsValue>> {
        let work = Box::pin(work);
        async move {
            let scope = self.gpu.device().push_error_scope(wgpu::ErrorFilter::Validation);
            let outcome = work.await;
            let (passed, detail) = match (scope.pop().await, outcome) {
                (Some(invalid), _) => (false, invalid.to_string()),
                (None, Err(error)) => (false, format!("{error:#}")),
                (None, Ok(detail)) => (true, detail),
            };
            self.show.call3(&JsValue::NULL, &name.into(), &passed.into(), &detail.into()).map(drop)
        }
    }
}

/// A second device, opened as a host program would open its own.
async fn with_default_limits() -> Result<Gpu> {
    let adapters = Gpu::adapters().await;
    let adapter = adapters.first().context("the browser gave no second adapter")?;
    let (device, queue) = adapter.request_device(&Default::default()).await?;
    Ok(Gpu::from_device(&device, &queue)?)
}

async fn run(gpu: &Gpu, check: Check) -> Result<String> {
    judge(check.run_on_async(gpu).await?)
}

fn judge(comparison: Comparison) -> Result<String> {
    ensure!(comparison.passed(), "{comparison}");
    let Some(worst) = comparison.worst() else { bail!("{comparison}") };
    Ok(format!("error {:.1e}, tolerance {:.1e}", worst.error, worst.tolerance))
}

/// Lets the browser run its callbacks.
async fn pause() {
    let timer = js_sys::Promise::new(&mut |resolve, _| set_timeout(&resolve, 1));
    wasm_bindgen_futures::JsFuture::from(timer).await.expect("a timer never rejects");
}
