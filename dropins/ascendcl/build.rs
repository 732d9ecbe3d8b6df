//! Link options.

#[path = "../link.rs"]
mod link;

fn main() {
    link::link("libascendcl.so", &["libruntime.so"], "$ORIGIN");
}
