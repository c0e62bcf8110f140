//! Finds the wgpu device behind a Burn device.
//!
//! Burn hands out its wgpu handles only to whoever starts the device, so they are kept here.

use std::fmt::Display;
use std::sync::{Mutex, PoisonError};

use burn::backend::DispatchDevice;
use burn::tensor::wgpu::{WgpuInitError, WgpuSetup};
use burn::tensor::{Device, Tensor};
use burn_cubecl::CubeDevice;
use cubecl::client::Client;
use cubecl::wgpu::{AutoGraphicsApi, RuntimeOptions, WgpuDevice, WgpuDeviceKind, try_init_setup};
use fusestep::Gpu;

use crate::Error;
use crate::memory::Lender;

static SETUPS: Mutex<Vec<(WgpuDevice, WgpuSetup)>> = Mutex::new(Vec::new());

/// Starts `device` as Burn would, and keeps its wgpu handles for optimizers made later.
///
/// [`FusedConfig::init`](crate::FusedConfig::init) does this itself. Call it first if your program computes
/// on the device before it makes the optimizer. A second call does nothing.
pub fn attach(device: &Device) -> Result<(), Error> {
    Handles::of(device).map(drop)
}

/// Like [`attach`], for a device that you started through `Device::wgpu_options`.
///
/// `setup` must be the one that `device` runs on.
pub fn attach_setup(device: &Device, setup: &WgpuSetup) -> Result<(), Error> {
    let device = wgpu_device(device)?;
    let mut setups = SETUPS.lock().unwrap_or_else(PoisonError::into_inner);
    setups.retain(|(known, _)| *known != device);
    setups.push((device, setup.clone()));
    Ok(())
}

fn wgpu_device(device: &Device) -> Result<WgpuDevice, Error> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(CubeDevice::Wgpu(device)) => Ok(device.clone()),
        #[allow(unreachable_patterns, reason = "Burn's features decide which variants exist")]
        _ => Err(Error::NotWgpu { device: format!("{device:?}") }),
    }
}

/// One device, as Burn, CubeCL and the core each know it.
pub(crate) struct Handles {
    pub burn: Device,
    pub cube: CubeDevice,
    pub client: Client,
    pub gpu: Gpu,
}

impl Handles {
    pub fn of(burn: &Device) -> Result<Self, Error> {
        let device = wgpu_device(burn)?;
        let mut setups = SETUPS.lock().unwrap_or_else(PoisonError::into_inner);
        let setup = match setups.iter().find(|(known, _)| *known == device) {
            Some((_, setup)) => setup.clone(),
            None => {
                let setup = start(&device)?;
                setups.push((device.clone(), setup.clone()));
                setup
            }
        };
        let cube = CubeDevice::Wgpu(device);
        let gpu = Gpu::from_device(&setup.device, &setup.queue)?;
        Ok(Self { burn: burn.clone().without_autodiff(), client: cube.client(), cube, gpu })
    }

    /// Checks that `tensor`, which an error calls `name`, is on this device.
    pub fn check<const D: usize>(
        &self,
        name: impl Display,
        tensor: &Tensor<D>,
    ) -> Result<(), Error> {
        let found = tensor.device();
        if found == self.burn {
            return Ok(());
        }
        let [found, expected] =
            [&found.without_autodiff(), &self.burn].map(|device| format!("{device:?}"));
        Err(Error::OtherDevice { name: name.to_string(), found, expected })
    }

    /// Runs `task` on Burn's device thread, where calls to Burn cost no wait and no other thread's
    /// work can come between them.
    pub fn exclusive<T: Send + 'static>(
        &self,
        task: impl FnOnce(Lender) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        self.client.exclusive(|| task(Lender::new(self)))?
    }
}

fn start(device: &WgpuDevice) -> Result<WgpuSetup, Error> {
    if matches!(device.kind, WgpuDeviceKind::Existing(_)) {
        return Err(Error::AlreadyStarted);
    }
    let options = RuntimeOptions::with_tasks_max(None).map_err(Error::Start)?;
    try_init_setup::<AutoGraphicsApi>(device, options).map_err(|error| match error {
        WgpuInitError::Registration { .. } => Error::AlreadyStarted,
        other => Error::Start(other),
    })
}
