//! What the build scripts of the drop-in libraries share.

use std::{env, process::Command};

/// Gives the library its `soname` and `run_path`, and links it to each of `needed`. Empty stubs
/// stand in for those, so that the libraries can be built in any order.
pub fn link(soname: &str, needed: &[&str], run_path: &str) {
    println!("cargo::rerun-if-changed=build.rs");
    let linker = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into());
    println!("cargo::rustc-link-arg=-Wl,--push-state,--no-as-needed");
    for name in needed {
        let stub = format!("{}/{name}", env::var("OUT_DIR").expect("Cargo sets it"));
        let made = Command::new(&linker)
            .args(["-shared", "-nostdlib", "-xc", "/dev/null", "-o", &stub])
            .arg(format!("-Wl,-soname,{name}"))
            .status();
        assert!(made.is_ok_and(|status| status.success()), "{linker} could not make {stub}");
        println!("cargo::rustc-link-arg={stub}");
    }
    println!(
        "cargo::rustc-link-arg=-Wl,--pop-state,-soname,{soname},-rpath,{run_path},-z,nodelete"
    );
}
