//! Link options.

fn main() {
    link::link("libdistworker_dfr.so", &["libdistworker.so.0"], "$ORIGIN");
}
