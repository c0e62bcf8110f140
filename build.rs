//! Sets `cfg(optimized)`. The CPU path's loops need their parts inlined, but unoptimised that
//! only makes code which is slow to build and needs most of a megabyte of stack.

fn main() {
    // Otherwise a change to any file would run this again.
    println!("cargo::rerun-if-env-changed=OPT_LEVEL");
    println!("cargo::rustc-check-cfg=cfg(optimized)");
    if std::env::var("OPT_LEVEL").is_ok_and(|level| level != "0") {
        println!("cargo::rustc-cfg=optimized");
    }
}
