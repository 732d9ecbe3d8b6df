//! Link options.

fn main() {
    // The second path is for the copy that a wheel has in `ascend/lib64`.
    link::link("libruntime.so", &["libdistworker.so.0"], "$ORIGIN/../..:$ORIGIN/../../..");
}
