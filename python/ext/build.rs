//! Link options.

#[path = "../../dropins/link.rs"]
mod link;

fn main() {
    link::link("_native.abi3.so", &["libdistworker.so.0"], "$ORIGIN/lib");
}
