//! The instances of one plan, and the launches that wait for one.
//!
//! A thousand ready launches must not all take memory for their temporaries. So only enough run at
//! once to keep the workers busy, and the others wait here. The running ones might in turn be waiting
//! for one of those, so the limit rises for as long as none of them ends.

use super::instance::Instance;
use crate::Result;
use crate::exec::threads::Ranked;
use crate::graph::{Flag, Hold, Phase};
use crate::sync::Mutex;

/// An instance that has been idle for this many ticks is given up, unless it is the only one.
const IDLE_TICKS: u64 = 10;

/// What becomes of a launch whose turn has come.
pub(crate) enum Admission {
    Starts(Hold, Box<Instance>),
    /// It waits in the pool.
    Waits,
    /// It has been given a fault meanwhile.
    Ends(Hold),
    /// It cannot wait, and no instance can be made.
    Fails(Hold, crate::Error),
}

/// How many launches run at once.
#[derive(Clone, Copy)]
pub(crate) enum Concurrency {
    /// One, with the one instance.
    InTurn,
    /// About this many.
    About(usize),
}

#[derive(Default)]
struct State {
    /// With the tick at which each became idle. The warmest is last.
    idle: Vec<(Box<Instance>, u64)>,
    /// The priorities of the launches that have an instance.
    running: Vec<i32>,
    waiting: Ranked<Hold>,
    /// By how much the limit has risen since no launch was last waiting.
    extra: u32,
    ticks: u64,
    /// The tick at which a launch last ended or started.
    progressed_at: u64,
    is_watched: bool,
}

pub(crate) struct InstancePool {
    pub(crate) concurrency: Concurrency,
    state: Mutex<State>,
}

/// Makes another instance. It is called with the pool locked.
pub(crate) trait Make: Fn() -> Result<Box<Instance>> {}
impl<F: Fn() -> Result<Box<Instance>>> Make for F {}

impl State {
    /// Launches of a lower priority do not count, so that they hold up no urgent one.
    fn has_room(&self, concurrency: Concurrency, priority: i32) -> bool {
        let Concurrency::About(limit) = concurrency else { return self.running.is_empty() };
        let limit = limit + self.extra as usize;
        self.running.len() < limit
            || self.running.iter().filter(|&&other| other >= priority).count() < limit
    }

    fn take(&mut self, priority: i32, make: impl Make) -> Result<Box<Instance>> {
        let instance = self.idle.pop().map_or_else(make, |(instance, _)| Ok(instance))?;
        self.running.push(priority);
        self.progressed_at = self.ticks;
        Ok(instance)
    }

    fn needs_ticks(&self) -> bool {
        self.idle.len() + self.running.len() > 1 || !self.waiting.is_empty()
    }

    /// Gives up the instances that became idle before `tick`, but for one.
    fn trim(&mut self, tick: u64) -> Vec<Instance> {
        let spare = self.idle.len().saturating_sub(self.running.is_empty().into());
        let old = self.idle[..spare].partition_point(|&(_, since)| since < tick);
        self.idle.drain(..old).map(|(instance, _)| *instance).collect()
    }
}

impl InstancePool {
    /// It always has an instance, so a launch never lacks memory for good.
    pub(crate) fn new(first: Box<Instance>, concurrency: Concurrency) -> Self {
        Self {
            concurrency,
            state: Mutex::new(State { idle: vec![(first, 0)], ..State::default() }),
        }
    }

    /// Takes in a launch whose turn has come, given its last hold. One that `is_recursive` is part of a
    /// running launch of this plan, and so never waits. `watch` is called if [`InstancePool::tick`]
    /// is needed from now on.
    pub(crate) fn admit(
        &self,
        launch: Hold,
        (priority, is_recursive): (i32, bool),
        make: impl Make,
        watch: impl FnOnce(),
    ) -> Admission {
        let state = &mut *self.state.lock();
        let is_first = state.waiting.peek().is_none_or(|(first, _)| first < priority);
        let may_start = is_recursive || is_first && state.has_room(self.concurrency, priority);
        let admission = match may_start.then(|| state.take(priority, make)) {
            Some(Ok(instance)) => Admission::Starts(launch, instance),
            Some(Err(why)) if is_recursive => Admission::Fails(launch, why),
            // Either this sees a cancellation, or that sees the phase and purges the pool.
            _ if !launch.enter(Phase::Ready) => Admission::Ends(launch),
            _ => {
                state.waiting.push(priority, launch);
                Admission::Waits
            }
        };
        if !state.is_watched && state.needs_ticks() {
            state.is_watched = true;
            watch();
        }
        admission
    }

    /// Takes back the instance of a launch that has ended. True if others wait.
    pub(crate) fn release(&self, instance: Box<Instance>, priority: i32) -> bool {
        let state = &mut *self.state.lock();
        let at = state.running.iter().rposition(|&other| other == priority);
        state.running.swap_remove(at.expect("the launch was admitted"));
        state.idle.push((instance, state.ticks));
        state.progressed_at = state.ticks;
        !state.waiting.is_empty()
    }

    /// The first waiting launch, if it can start now.
    pub(crate) fn next(&self, make: impl Make) -> Option<(Hold, Box<Instance>)> {
        let state = &mut *self.state.lock();
        let (priority, _) = state.waiting.peek()?;
        let instance =
            state.has_room(self.concurrency, priority).then(|| state.take(priority, make));
        instance?.ok().map(|instance| (state.waiting.pop().expect("it was seen"), instance))
    }

    /// Moves the waiting launches that have a fault to `ended`.
    pub(crate) fn purge(&self, ended: &mut impl Extend<Hold>) {
        self.state.lock().waiting.extract(|launch| launch.state().has(Flag::Faulted), ended);
    }

    /// Lets a period pass, after which [`InstancePool::next`] may give a launch. Gives the instances
    /// that have lain idle, and whether it needs another tick.
    pub(crate) fn tick(&self) -> (Vec<Instance>, bool) {
        let state = &mut *self.state.lock();
        state.ticks += 1;
        if state.waiting.is_empty() {
            state.extra = 0;
        } else if state.ticks - state.progressed_at > 1 << state.extra {
            // Ever more slowly, so that launches which are merely long take little more memory.
            (state.extra, state.progressed_at) = (state.extra + 1, state.ticks);
        }
        let unused = state.trim(state.ticks.saturating_sub(IDLE_TICKS));
        state.is_watched = state.needs_ticks();
        (unused, state.is_watched)
    }

    /// Gives up the idle instances, but for one.
    pub(crate) fn shrink(&self) -> Vec<Instance> {
        self.state.lock().trim(u64::MAX)
    }

    /// All its instances. No launch is left.
    pub(crate) fn into_instances(self) -> impl Iterator<Item = Instance> {
        std::mem::take(&mut self.state.lock().idle).into_iter().map(|(instance, _)| *instance)
    }
}
