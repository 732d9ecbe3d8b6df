//! Link options.

fn main() {
    // The last path is for the copy that a wheel has in `ascend/lib64`.
    let needed = ["libruntime.so", "libdistworker.so.0"];
    link::link("libhccl.so", &needed, "$ORIGIN:$ORIGIN/../..:$ORIGIN/../../..");
}
