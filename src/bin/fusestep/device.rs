//! Choosing, opening and listing devices.

use std::fmt;
use std::io::{self, Write};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use fusestep::verify::Check;
use fusestep::{Comparison, CpuOptimizer, Gpu, wgpu};
use serde::Serialize;

/// The value of `--device`.
#[derive(Clone, Debug)]
pub enum Choice {
    Auto,
    Gpu,
    Software,
    Cpu,
    Named(String),
}

impl FromStr for Choice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(!text.trim().is_empty(), "a device's name cannot be empty");
        Ok(match text.to_lowercase().as_str() {
            "auto" => Self::Auto,
            "gpu" => Self::Gpu,
            "software" => Self::Software,
            "cpu" => Self::Cpu,
            _ => Self::Named(text.into()),
        })
    }
}

impl Choice {
    /// Opens the device that a training run would use: `auto` is a hardware GPU, or else the CPU path.
    pub fn open_for_speed(&self) -> Result<Device> {
        match self {
            Self::Auto if Self::Gpu.adapter().is_err() => Ok(Device::Cpu),
            _ => self.open_for_checking(),
        }
    }

    /// Opens the device to check: `auto` is any adapter and never the CPU path, so that a pass
    /// means that shaders ran.
    pub fn open_for_checking(&self) -> Result<Device> {
        Ok(match self {
            Self::Cpu => Device::Cpu,
            _ => Device::Gpu(pollster::block_on(Gpu::from_adapter(&self.adapter()?))?),
        })
    }

    fn adapter(&self) -> Result<wgpu::Adapter> {
        let matches = |adapter: &wgpu::Adapter| {
            let info = Info::of(&adapter.get_info());
            match self {
                Self::Gpu => info.kind == Kind::Gpu,
                Self::Software => info.kind == Kind::Software,
                Self::Named(name) => {
                    let name = name.to_lowercase();
                    info.device.to_lowercase().contains(&name) || info.pci == Some(name)
                }
                Self::Auto | Self::Cpu => true,
            }
        };
        pollster::block_on(Gpu::adapters()).into_iter().find(matches).with_context(|| {
            let why = Gpu::why_no_hardware;
            let wanted = match self {
                Self::Gpu => format!("hardware GPU: {}", why()),
                Self::Software => "software adapter, such as Mesa's lavapipe".into(),
                Self::Named(name) => format!("adapter with {name:?} as its PCI address or in its name"),
                Self::Auto | Self::Cpu => format!("adapter, not even a software one: {}", why()),
            };
            format!(
                "found no {wanted}. `fusestep devices` lists what is there, and `--device cpu` needs no driver"
            )
        })
    }
}

/// Says on stderr why there is no hardware GPU, so that the output stays fit for programs.
pub fn explain_missing_hardware() -> Result<()> {
    Ok(writeln!(io::stderr(), "Found no hardware GPU: {}.", Gpu::why_no_hardware())?)
}

/// An open device.
#[expect(clippy::large_enum_variant, reason = "a run has only a few")]
pub enum Device {
    Cpu,
    Gpu(Gpu),
}

impl Device {
    pub fn info(&self) -> Info {
        match self {
            Self::Cpu => Info {
                device: "cpu".into(),
                kind: Kind::Cpu,
                pci: None,
                driver: format!(
                    "{}, rayon threads: {}",
                    std::env::consts::ARCH,
                    rayon::current_num_threads()
                ),
            },
            Self::Gpu(gpu) => Info::of(&gpu.device().adapter_info()),
        }
    }

    /// Runs `check` here, beside the reference.
    pub fn check(&self, check: &Check) -> fusestep::Result<Comparison> {
        match self {
            Self::Cpu => check.run(CpuOptimizer::new(check.description())?),
            Self::Gpu(gpu) => check.run_on(gpu),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Gpu,
    Software,
    Cpu,
    Reference,
}

/// What output says about a device.
#[derive(Clone, Serialize)]
pub struct Info {
    pub device: String,
    kind: Kind,
    driver: String,
    /// The card's address, such as `0000:3b:00.0`, which tells equal cards apart.
    pci: Option<String>,
}

impl Info {
    pub fn reference() -> Self {
        Self { device: "reference".into(), kind: Kind::Reference, driver: "f64".into(), pci: None }
    }

    fn of(adapter: &wgpu::AdapterInfo) -> Self {
        let wgpu::AdapterInfo { name, backend, driver, driver_info, device_type, .. } = adapter;
        Self {
            device: name.clone(),
            kind: if *device_type == wgpu::DeviceType::Cpu { Kind::Software } else { Kind::Gpu },
            driver: format!("{backend:?}, {}", format!("{driver} {driver_info}").trim()),
            pci: Some(adapter.device_pci_bus_id.clone()).filter(|address| !address.is_empty()),
        }
    }
}

impl fmt::Display for Info {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, kind, driver, pci } = self;
        let place = pci.as_ref().map(|address| format!(" at {address}")).unwrap_or_default();
        match kind {
            Kind::Gpu => write!(out, "gpu: {device}{place} ({driver})"),
            Kind::Software => write!(out, "software: {device} ({driver})"),
            Kind::Cpu => write!(out, "cpu: the CPU path ({driver})"),
            Kind::Reference => write!(out, "reference: plain loops in {driver}"),
        }
    }
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
}

pub fn list(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let adapters = pollster::block_on(Gpu::adapters());
    let infos: Vec<_> = adapters.iter().map(|adapter| Info::of(&adapter.get_info())).collect();
    for info in infos.iter().chain([&Device::Cpu.info()]) {
        let line = if arguments.json { serde_json::to_string(&info)? } else { info.to_string() };
        writeln!(out, "{line}")?;
    }
    if infos.iter().all(|info| info.kind != Kind::Gpu) {
        explain_missing_hardware()?;
    }
    Ok(())
}
