//! What `tests/fuzz` calls: one function for each reader of bytes that another process wrote. Each
//! takes any input, and panics if the reader misbehaves. None of it is in the library as shipped.

/// The reader of PyPTO's callables.
pub fn callable(input: &[u8]) {
    crate::chip::fuzz::read_callable(input);
}

/// Both ends of the ring to a child.
pub fn ring(input: &[u8]) {
    crate::exec::mailbox::fuzz::run_script(input);
}

/// The messages between hosts.
pub fn wire(input: &[u8]) {
    crate::cluster::fuzz::read_messages(input);
}

/// Keeps the targets working between runs of the fuzzer.
#[test]
fn each_target_takes_random_input() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let (len, zeros) = (rng.usize(..600), rng.u8(..));
        let byte = |_| if rng.u8(..) < zeros { 0 } else { rng.u8(..) >> rng.u8(..8) };
        let input: Vec<u8> = (0..len).map(byte).collect();
        [callable, ring, wire].iter().for_each(|target| target(&input));
    }
}
