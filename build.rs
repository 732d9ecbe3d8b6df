//! Link options of the shared library.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The `-cdylib` form of these would leak into the crates that depend on this one.
    if std::env::var_os("CARGO_FEATURE_CAPI").is_some() {
        println!("cargo::rustc-link-arg=-Wl,-soname,libdistworker.so.0");
        // Threads and fork handlers outlive `dlclose`, so the code must stay mapped.
        println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
        // With the library's name, the loader would take the child program for the library.
        println!("cargo::rustc-link-arg-bins=-Wl,-soname,distworker-child");
    }
}
