//! Links to the `libdistworker.so.0` beside this library. An empty stub stands in for it, so that
//! the two can be built in any order.

use std::{env, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let stub = format!("{}/libdistworker.so", env::var("OUT_DIR").expect("Cargo sets it"));
    let linker = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into());
    let made = Command::new(&linker)
        .args(["-shared", "-nostdlib", "-xc", "/dev/null", "-Wl,-soname,libdistworker.so.0", "-o"])
        .arg(&stub)
        .status();
    assert!(made.is_ok_and(|status| status.success()), "{linker} could not make {stub}");
    for option in [
        "-Wl,--push-state,--no-as-needed",
        &stub,
        "-Wl,--pop-state,-soname,libdistworker_dfr.so,-rpath,$ORIGIN,-z,nodelete",
    ] {
        println!("cargo::rustc-link-arg={option}");
    }
}
