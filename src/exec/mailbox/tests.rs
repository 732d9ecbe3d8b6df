//! Both ends of a ring on one thread, in sound and in scribbled memory.

use std::collections::VecDeque;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use super::consumer::Damaged;
use super::*;
use crate::call::{Access, Arg, Work};
use crate::limits::{MAX_ARG_BYTES, MAX_ARGS, MAX_PARAMS_BYTES, MAX_ROWS, MAX_WORKERS};
use crate::os::Region;
use crate::spin::SpinBudget;

/// All that a child is told of a task.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Task {
    callable: u32,
    args: Vec<[usize; 6]>,
    params: Vec<u8>,
    member: (u32, u32),
}

impl Task {
    fn random(rng: &mut Rng, args: usize, params: usize) -> Self {
        let arg = |rng: &mut Rng| {
            let [rows, stride] =
                if rng.bool() { [rng.usize(..=MAX_ROWS), rng.usize(..)] } else { [0; 2] };
            [
                rng.usize(..),
                rng.usize(..=MAX_ARG_BYTES),
                rng.usize(..3),
                rows,
                stride,
                rng.usize(..128) & !(Arg::BOX as usize),
            ]
        };
        Self {
            callable: rng.u32(..),
            args: (0..args).map(|_| arg(rng)).collect(),
            params: (0..params).map(|_| rng.u8(..)).collect(),
            member: (rng.u32(..MAX_WORKERS), rng.u32(1..=MAX_WORKERS)),
        }
    }

    /// Mostly small, sometimes far too large for a cell.
    fn any(rng: &mut Rng) -> Self {
        let (args, params) = match rng.u8(..20) {
            0 => (rng.usize(..=MAX_ARGS), rng.usize(..=MAX_PARAMS_BYTES)),
            1..6 => (rng.usize(..20), rng.usize(..300)),
            _ => (rng.usize(..4), rng.usize(..20)),
        };
        Self::random(rng, args, params)
    }

    fn seen(callable: u32, work: Work<'_>) -> Self {
        assert!(work.params.as_ptr().addr().is_multiple_of(16));
        let fields = |it: &Arg| {
            [it.ptr.addr(), it.bytes, it.access as usize, it.rows, it.stride, it.flags as usize]
        };
        let args = work.args.iter().map(fields).collect();
        Self { callable, args, params: work.params.to_vec(), member: (work.rank, work.group_size) }
    }

    fn post(&self, ring: &mut Producer<&Mailbox>) -> bool {
        self.post_with(ring, &[])
    }

    fn post_with(&self, ring: &mut Producer<&Mailbox>, marks: &[Mark]) -> bool {
        let arg = |&[address, bytes, access, rows, stride, flags]: &[usize; 6]| Arg {
            access: access as u32,
            flags: flags as u32,
            ..Arg::new(ptr::without_provenance_mut(address), bytes, Access::In).tile(rows, stride)
        };
        let args: Vec<_> = self.args.iter().map(arg).collect();
        let (rank, group_size) = self.member;
        let work = Work { args: &args, params: &self.params, rank, group_size, token: None };
        ring.post(Request {
            callable: self.callable,
            work,
            timed: true,
            traced: true,
            overlap: Default::default(),
            marks,
        })
    }
}

struct Rig {
    memory: Region,
    doorbell: Doorbell,
    /// That of this child, and that of another.
    progress: [Progress; 2],
}

impl Rig {
    fn new() -> Self {
        Self {
            memory: Region::new("mailbox", size_of::<Mailbox>()).unwrap(),
            doorbell: Doorbell::default(),
            progress: Default::default(),
        }
    }

    fn mailbox(&self) -> &Mailbox {
        // SAFETY: the region is aligned and large enough, and any bytes are a valid mailbox.
        unsafe { &*self.memory.start().cast() }
    }

    fn ends(&self) -> (Producer<&Mailbox>, Consumer<'_>) {
        let peers = Peers { all: &self.progress, own: 0 };
        (
            Producer::new(self.mailbox()),
            Consumer::new(self.mailbox(), &self.doorbell, peers, SpinBudget(0)),
        )
    }

    /// Lets the child run all that it will. It fails the tasks that `fails` picks.
    fn serve(
        &self,
        child: &mut Consumer<'_>,
        fails: impl Fn(&Task) -> bool,
    ) -> (Vec<Task>, Result<(), Damaged>) {
        let mut ran = Vec::new();
        self.mailbox().0.quit.store(QUIT, Relaxed);
        let run = |callable, work: Work<'_>, _: &_| {
            ran.push(Task::seen(callable, work));
            if ran.last().is_some_and(&fails) { Err(format!("task {callable}")) } else { Ok(()) }
        };
        let end = child.serve(run, || panic!("a child that was told to quit must not sleep"));
        (ran, end)
    }

    /// Damages a word, most often one that is in use.
    fn scribble(&self, rng: &mut Rng) {
        let fields = &self.mailbox().0;
        let cell = &fields.cells[rng.usize(..8)];
        let word = match rng.u8(..10) {
            0 | 1 => &cell.state,
            2 => &cell.callable,
            3 => &cell.shape,
            4 => &cell.body[0],
            5 => &cell.body[rng.usize(..8)],
            6 => &fields.spill[rng.usize(..200)],
            7 => rng.choice([&fields.message_len, &fields.readiness, &*fields.wake_at]).unwrap(),
            // SAFETY: the word lies in the mailbox.
            _ => unsafe {
                &*self.memory.start().cast::<AtomicU64>().add(rng.usize(..size_of::<Mailbox>() / 8))
            },
        };
        let old = word.load(Relaxed);
        let neighbour = fields.cells[rng.usize(..8)].state.load(Relaxed);
        let values =
            [0, u64::MAX, rng.u64(..), old ^ 1 << rng.u32(..64), old.wrapping_add(1), neighbour];
        word.store(rng.choice(values).unwrap(), Relaxed);
    }
}

#[test]
fn tasks_of_every_size_arrive_whole_and_in_order() {
    let (rig, mut rng) = (Rig::new(), Rng::with_seed(1));
    let (mut ring, mut child) = rig.ends();
    let fails = |task: &Task| task.callable.is_multiple_of(50);
    while ring.answered() < 3 * CELLS as u64 {
        let mut posted = VecDeque::new();
        for _ in 0..rng.usize(..60) {
            let task = Task::any(&mut rng);
            if task.post(&mut ring) {
                posted.push_back(task);
            }
            if rng.u8(..8) == 0 {
                assert_eq!(ring.take_back(&rig.progress), posted.pop_back().is_some());
            }
        }
        let (ran, end) = rig.serve(&mut child, fails);
        assert_eq!(end, Ok(()));
        assert_eq!(ran.len(), posted.iter().position(fails).map_or(posted.len(), |at| at + 1));
        for task in ran {
            assert_eq!(Some(&task), posted.pop_front().as_ref());
            let failure = Answer::Failed(format!("task {}", task.callable));
            assert_eq!(ring.poll(), if fails(&task) { failure } else { Answer::Done });
        }
        assert!(posted.iter().all(|_| ring.take_back(&rig.progress)));
        assert_eq!(ring.poll(), Answer::None);
    }
}

#[test]
fn the_spill_area_takes_the_largest_tasks_while_it_is_never_empty() {
    let (rig, mut rng) = (Rig::new(), Rng::with_seed(2));
    let (mut ring, mut child) = rig.ends();
    for round in 0..8 {
        let mut task = Task::random(&mut rng, MAX_ARGS, MAX_PARAMS_BYTES);
        // Each argument is a tile with rare flags, so that all the tasks have one size.
        task.args
            .iter_mut()
            .for_each(|arg| (arg[3], arg[5]) = (MAX_ROWS, 127 & !Arg::BOX as usize));
        assert!(task.post(&mut ring));
        if round > 0 {
            assert!(!task.post(&mut ring));
            assert_eq!(ring.poll(), Answer::Done);
        }
        assert_eq!(rig.serve(&mut child, |_| false), (vec![task], Ok(())));
    }
}

#[test]
fn a_full_ring_refuses_until_a_task_has_left() {
    let rig = Rig::new();
    let (mut ring, mut child) = rig.ends();
    let task = Task::random(&mut Rng::with_seed(3), 1, 1);
    assert_eq!((0..2 * CELLS).filter(|_| task.post(&mut ring)).count(), CELLS);
    assert_eq!(rig.serve(&mut child, |_| false).0.len(), CELLS);
    assert!(!task.post(&mut ring));
    assert_eq!(ring.poll(), Answer::Done);
    assert!(task.post(&mut ring));
}

#[test]
fn a_task_starts_once_its_marks_are_reached_and_not_if_they_are_damaged() {
    let task = Task::random(&mut Rng::with_seed(4), 1, 1);
    // Its count is about to wrap around.
    let [before, mark, after] = [(1 << 48) - 2, (1 << 48) - 1, 1 << 48].map(|it| Mark::new(1, it));
    for damage in [None, Some(0), Some(before.0), Some(Mark::new(7, 1).0)] {
        let rig = Rig::new();
        let (mut ring, mut child) = rig.ends();
        assert!(task.post_with(&mut ring, &[mark]) && ring.is_blocked());
        damage.inspect(|&word| rig.mailbox().marks(0)[0].store(word, Relaxed));
        for latest in [before, Mark::new(0, 5), Mark::new(1, 1 << 40)] {
            rig.progress[1].publish(latest);
            assert_eq!(rig.serve(&mut child, |_| false), (vec![], Ok(())));
        }
        rig.progress[1].publish(after);
        assert_eq!(rig.serve(&mut child, |_| false).0.len(), usize::from(damage.is_none()));
        assert_eq!(ring.take_back(&rig.progress), damage.is_some());
    }
}

#[test]
fn a_replacement_counts_on_and_a_failure_is_not_published() {
    let [first, second] = [Rig::new(), Rig::new()];
    let task = Task::random(&mut Rng::with_seed(5), 1, 1);
    let (mut old, mut ring) = (first.ends().0, Producer::new(second.mailbox()));
    assert!(task.post(&mut old) && task.post(&mut old));
    ring.succeed(&old);
    assert!(ring.mark(0, 1).is_after(old.mark(0, 2)));
    let mut child = second.ends().1;
    for (tasks, fails) in [(1, false), (2, true)] {
        assert!(task.post(&mut ring));
        assert_eq!(second.serve(&mut child, |_| fails).0.len(), 1);
        assert_eq!(second.progress[0].has_reached(ring.mark(0, tasks)), !fails);
    }
}

#[test]
fn a_published_success_outlasts_its_cell() {
    let (rig, task) = (Rig::new(), Task::random(&mut Rng::with_seed(6), 1, 1));
    let (mut ring, mut child) = rig.ends();
    for fails in [false, true] {
        assert!(task.post(&mut ring));
        assert_eq!(rig.serve(&mut child, |_| fails).0.len(), 1);
        rig.mailbox().cell(ring.answered()).state.store(0, Relaxed);
        assert_eq!(ring.poll(), Answer::Broken);
        assert_eq!(ring.pop_published(0, &rig.progress[0]), !fails);
    }
}

#[test]
fn a_long_cause_is_cut_and_not_refused() {
    let rig = Rig::new();
    let (ring, child) = rig.ends();
    assert_eq!(ring.readiness(), Readiness::Starting);
    child.announce(Err(&"x".repeat(100_000)));
    assert_eq!(ring.readiness(), Readiness::Failed("x".repeat(MESSAGE_WORDS * 8)));
}

#[test]
fn a_scribbled_ring_runs_no_damaged_task_and_cannot_mislead_the_parent() {
    let rig = Rig::new();
    let (mut refused, mut broken) = (0, 0);
    for seed in 0..3000 {
        // SAFETY: the ends of the last round are gone.
        unsafe { rig.memory.discard(0..size_of::<Mailbox>()) };
        let mut rng = Rng::with_seed(seed);
        let (mut ring, mut child) = rig.ends();
        let sizes = [rng.usize(..12), rng.usize(..200)];
        let posted: Vec<_> = (0..6).map(|_| Task::random(&mut rng, sizes[0], sizes[1])).collect();
        for task in &posted {
            if rng.u8(..8) == 0 {
                rig.scribble(&mut rng);
            }
            assert!(task.post(&mut ring), "seed {seed}");
        }
        (0..rng.u8(..3)).for_each(|_| rig.scribble(&mut rng));
        let (ran, end) = rig.serve(&mut child, |task| task.callable.is_multiple_of(8));
        assert!(posted.starts_with(&ran), "seed {seed}");
        refused += usize::from(end.is_err());

        (0..rng.u8(..3)).for_each(|_| rig.scribble(&mut rng));
        let mut taken_back = 0;
        for _ in 0..20 {
            match rng.u8(..8) {
                0 => taken_back += usize::from(ring.take_back(&rig.progress)),
                1 => drop((ring.claim_running(0), ring.started(0), ring.readiness())),
                _ => match ring.poll() {
                    Answer::Broken => broken += 1,
                    Answer::Failed(cause) => assert!(cause.chars().count() <= MESSAGE_WORDS * 8),
                    _ => {}
                },
            }
        }
        assert!(ring.answered() as usize <= ran.len(), "seed {seed}");
        assert!(taken_back + ran.len() <= posted.len(), "seed {seed}");
    }
    assert!(refused > 100 && broken > 100, "the damage must be noticed: {refused}, {broken}");
}
