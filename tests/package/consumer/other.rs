//! Another static library with a Rust runtime, which unwinds.

#[unsafe(no_mangle)]
pub extern "C" fn other_catches() -> bool {
    std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(()))).is_err()
}
