//! Devices and data for the tests.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use fusestep::{Gpu, wgpu};

/// A path from the repository's root. The package for wgpu 30 runs these tests from a folder below it.
pub fn in_repository(path: &str) -> PathBuf {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    folders.find(|folder| folder.join("shaders").is_dir()).unwrap().join(path)
}

/// A new device with no optional features. Without an adapter the test fails.
pub fn gpu_with(limits: wgpu::Limits) -> Gpu {
    let adapters = pollster::block_on(Gpu::adapters());
    let adapter = adapters.first().expect("no adapter: run `scripts/test --install-driver`");
    let descriptor = wgpu::DeviceDescriptor { required_limits: limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    Gpu::from_device(&device, &queue).unwrap()
}

/// A shared device with WebGPU's default limits.
pub fn gpu() -> &'static Gpu {
    static GPU: LazyLock<Gpu> = LazyLock::new(|| gpu_with(wgpu::Limits::default()));
    &GPU
}

/// Runs `program` after the shell commands `setup`, which set limits such as `ulimit -v`.
#[cfg(unix)]
pub fn limited(setup: &str, program: impl AsRef<std::ffi::OsStr>) -> std::process::Command {
    let mut command = std::process::Command::new("sh");
    command.args(["-c", &format!("{setup}; exec \"$@\""), "sh"]).arg(program);
    command
}

/// Makes two tests of a body that is generic over the backend. `$new` makes an optimizer from a
/// description, and returns a `Result`.
macro_rules! on_both {
    ($(fn $name:ident($new:ident) $body:block)*) => {$(
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            #[test]
            fn gpu() {
                let $new = |description| fusestep::GpuOptimizer::new($crate::support::gpu(), description);
                $body
            }

            #[test]
            fn cpu() {
                let $new = fusestep::CpuOptimizer::new;
                $body
            }
        }
    )*};
}
pub(crate) use on_both;
