//! Link options.

#[path = "../link.rs"]
mod link;

fn main() {
    link::link("libdistworker_dfr.so", &["libdistworker.so.0"], "$ORIGIN");
}
