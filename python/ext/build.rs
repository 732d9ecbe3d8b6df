//! Link options.

fn main() {
    link::link("_native.abi3.so", &["libdistworker.so.0"], "$ORIGIN/lib");
}
