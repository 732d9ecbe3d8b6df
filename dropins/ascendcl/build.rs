//! Link options.

fn main() {
    link::link("libascendcl.so", &["libruntime.so"], "$ORIGIN");
}
