//! The fuzz target for the ring. Its input is a script of steps by the parent and the child, and
//! of stray writes to their shared memory.
//!
//! Until the first stray write, the child must run exactly what was posted. After it, neither side
//! may panic or touch memory outside the mailbox, and the parent's counts must stay in bounds.

use std::collections::VecDeque;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::codec::{self, Shape};
use super::{
    Answer, CELLS, CellState, Consumer, Doorbell, INLINE_WORDS, MOST_MARKS, Mailbox, Mark, Overlap,
    Peers, Producer, Progress, QUIT, Request, word,
};
use crate::call::{Access, Arg, Work};
use crate::os::Region;
use crate::spin::SpinBudget;

/// The input that is left. After its end it gives zeros.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn number(&mut self, bytes: usize) -> u64 {
        let taken = self.0.split_off(..bytes.min(self.0.len())).unwrap();
        taken.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    fn below(&mut self, bound: usize) -> usize {
        self.number(if bound <= 256 { 1 } else { 2 }) as usize % bound
    }

    fn arg(&mut self) -> Arg {
        let address = ptr::without_provenance_mut(self.number(2) as usize);
        Arg::new(address, self.below(256), Access::In).tile(self.below(3), self.below(3))
    }
}

/// All that a child is told of a task, as words.
fn contents(callable: u32, work: Work<'_>) -> Vec<u64> {
    let mut words = vec![callable.into(), work.rank.into(), work.params.len() as u64];
    codec::encode(work.args, work.params, |word| words.push(word));
    words
}

pub(crate) fn run_script(input: &[u8]) {
    let memory = Region::new("mailbox", size_of::<Mailbox>()).unwrap();
    // SAFETY: the region is aligned and large enough, and zeros are a new mailbox.
    let mailbox: &Mailbox = unsafe { &*memory.start().cast() };
    let (doorbell, script) = (Doorbell::default(), &mut Script(input));
    let mut parent = Producer::new(mailbox);
    // The other child has reached its first mark, and never reaches another.
    let (progress, marks) = (<[Progress; 2]>::default(), [1, 2].map(|tasks| Mark::new(1, tasks)));
    progress[1].publish(marks[0]);
    let peers = Peers { all: &progress, own: 0 };
    let mut child = Consumer::new(mailbox, &doorbell, peers, SpinBudget(0));
    let (mut unstarted, mut started, mut is_sound) = (VecDeque::new(), 0, true);
    // With this set, the child returns when it finds no task.
    mailbox.0.quit.store(QUIT, Relaxed);

    while !script.0.is_empty() {
        match script.below(8) {
            0 | 1 => {
                let args: Vec<_> = (0..script.below(12)).map(|_| script.arg()).collect();
                let params = vec![script.below(256) as u8; script.below(256) << script.below(9)];
                let (callable, rank) = (script.below(256) as u32, script.below(4) as u32);
                let work = Work { args: &args, params: &params, rank, group_size: 4, token: None };
                let overlap = Overlap { is_streamed: script.below(2) == 1, is_barrier: false };
                let marks = &marks[..if overlap.is_streamed { 0 } else { script.below(3) }];
                if parent.post(Request {
                    callable,
                    work,
                    timed: rank == 1,
                    traced: rank == 2,
                    overlap,
                    marks,
                }) {
                    unstarted.push_back((marks.len() < 2).then(|| contents(callable, work)));
                }
            }
            2 => {
                let run = |callable, work: Work<'_>, _: &_| {
                    let posted = unstarted.pop_front();
                    started += 1;
                    let seen = contents(callable, work);
                    assert!(!is_sound || posted == Some(Some(seen)));
                    if callable == u32::from(b'F') { Err("it failed".into()) } else { Ok(()) }
                };
                if child.serve(run, || panic!("a child that was told to quit slept")).is_err() {
                    return assert!(!is_sound);
                }
            }
            3 => match parent.poll() {
                // The parent takes the rest back, or else replaces the child.
                Answer::Failed(_) => {
                    while parent.take_back(&progress) {}
                    if parent.len() != 0 {
                        return assert!(!is_sound);
                    }
                    unstarted.clear();
                }
                Answer::Broken => return assert!(!is_sound),
                _ => {}
            },
            4 => {
                let (was_taken, newest) = (parent.take_back(&progress), unstarted.pop_back());
                assert!(!is_sound || was_taken == newest.is_some());
            }
            5 => {
                drop((parent.readiness(), parent.task_length(), parent.activity()));
                let is_running = parent.claim_running(script.below(4)) || parent.claim_launched();
                assert!(!is_sound || !is_running);
            }
            _ => {
                scribble(mailbox, script);
                is_sound = false;
            }
        }
        assert!(parent.len() <= CELLS && (!is_sound || parent.answered() <= started));
    }
}

/// One stray write. It may leave a valid state or checksum, so that the readers' later checks are
/// reached too.
fn scribble(mailbox: &Mailbox, script: &mut Script<'_>) {
    use CellState::*;
    let position = script.below(8) as u64;
    let (fields, cell) = (&mailbox.0, mailbox.cell(position));
    let (place, value) = match script.below(10) {
        0 => {
            let states = [Streamed, Empty, Posted, Running, Done, Failed, Killed, Launched];
            let state = states[script.below(states.len())];
            (&cell.state, word(position, script.below(2) as u64, state))
        }
        1 => {
            let shape = Shape(cell.shape.load(Relaxed));
            let body = match shape.get(Shape::WORDS) {
                ..=INLINE_WORDS => Some(&cell.body[..]),
                _ => fields.spill.get(cell.body[0].load(Relaxed) as usize..),
            };
            let words = body.unwrap_or_default().iter().take(shape.get(Shape::WORDS));
            let sum = words.map(|word| word.load(Relaxed)).fold(shape.0, codec::mix);
            (&cell.callable, codec::seal(0, sum))
        }
        2 => (&cell.state, script.number(8)),
        3 => (&cell.shape, script.number(8)),
        4 => (&cell.body[script.below(INLINE_WORDS)], script.number(8)),
        5 => (&fields.spill[script.below(fields.spill.len())], script.number(8)),
        6 => (&fields.message[script.below(fields.message.len())], script.number(8)),
        7 => ([&fields.message_len, &fields.readiness][script.below(2)], script.number(8)),
        8 => (&mailbox.marks(position)[script.below(MOST_MARKS)], script.number(8)),
        _ => (&*fields.wake_at, script.number(8)),
    };
    place.store(value, Relaxed);
}
