//! The fuzz target for the messages between hosts.

use super::wire::{Command, Reply, take_bytes};

/// Reads `body` as a command and as a reply. Whatever is accepted can be written, and is then read
/// as the same message.
pub(crate) fn read_messages(body: &[u8]) {
    check_round_trip(body, |body, out| {
        Command::read(body, 0, &mut Default::default()).map(|command| command.write(out))
    });
    check_round_trip(body, |body, out| Reply::read(body).map(|reply| reply.write(out)));
    // A host that works on copies adds the address of its mirror to those in a command.
    Command::read(body, 1 << 46, &mut Default::default());
    take_bytes(&mut &*body);
}

/// `copy` reads the body of a message, and writes the whole message.
fn check_round_trip(body: &[u8], copy: impl Fn(&[u8], &mut Vec<u8>) -> Option<()>) {
    let (mut first, mut second) = (Vec::new(), Vec::new());
    if copy(body, &mut first).is_some() {
        copy(take_bytes(&mut &first[..]).unwrap(), &mut second).expect("it reads what it wrote");
        assert_eq!(first, second);
    }
}
