//! Works out what a machine lacks when it offers no hardware adapter.

use super::device::Gpu;

impl Gpu {
    /// What is missing, and how to get it, for when [`adapters`](Self::adapters) lists no hardware
    /// GPU. Where wgpu relies on Vulkan, it tells a missing loader from a missing driver.
    pub fn why_no_hardware() -> String {
        explain()
    }
}

#[cfg(target_family = "wasm")]
fn explain() -> String {
    "WebGPU needs a browser that has it switched on, a GPU that the browser supports, and a page served from HTTPS or localhost".into()
}

#[cfg(not(target_family = "wasm"))]
fn explain() -> String {
    use wgpu::Backends;

    let (backend, name) = if cfg!(target_vendor = "apple") {
        (Backends::METAL, "Metal")
    } else if cfg!(windows) {
        (Backends::DX12, "Direct3D 12")
    } else {
        (Backends::VULKAN, "Vulkan")
    };
    if Backends::from_env().is_some_and(|chosen| !chosen.contains(backend)) {
        return format!("WGPU_BACKEND leaves out {name}; unset it");
    }
    if backend != Backends::VULKAN {
        return format!("{name} is part of the system, so the GPU or its driver is missing");
    }
    // wgpu gives the same answer for a missing loader as for a loader without drivers.
    let loader = if cfg!(target_os = "android") { "libvulkan.so" } else { "libvulkan.so.1" };
    // SAFETY: loading a library runs its initialisers. This is the one that wgpu loads and unloads
    // for every instance, and nothing in it is called here.
    if let Err(error) = unsafe { libloading::Library::new(loader) } {
        return format!(
            "the Vulkan loader is missing ({error}); install `libvulkan1` or `vulkan-loader`"
        );
    }
    format!("the Vulkan loader is there, but a GPU's Vulkan driver is missing; {}", driver_advice())
}

#[cfg(not(target_family = "wasm"))]
fn driver_advice() -> String {
    // The loader takes the first of these that is set, and then looks nowhere else.
    for variable in ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"] {
        if let Some(files) = std::env::var_os(variable).filter(|files| !files.is_empty()) {
            return format!("{variable} limits the drivers to {files:?}");
        }
    }
    // NVIDIA's kernel module makes this file, even where only CUDA is installed.
    if std::path::Path::new("/dev/nvidiactl").exists() {
        "there is an NVIDIA card, so install the driver's graphics part and `libegl1`, or point VK_DRIVER_FILES at its `nvidia_icd.json` (a container also needs NVIDIA_DRIVER_CAPABILITIES=all)"
    } else {
        "if there is a GPU, install its maker's driver or `mesa-vulkan-drivers`, which also has the software adapter lavapipe"
    }
    .into()
}
