//! The program that the library runs, in spawn mode, to get children that share nothing with the
//! host but its arena.

fn main() {
    distworker::child_main()
}
