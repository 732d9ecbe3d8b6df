//! What one worker has recorded, in a form that can join the recordings of other hosts.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use super::event::Event;
use super::recorder::{Recording, Tracer};
use crate::Result;
use crate::call::Place;

/// The names of callables, by id.
pub(crate) type Names = BTreeMap<u32, String>;

/// The ids from here to twice this stand for callables that only one host has.
const FIRST_LOCAL: u32 = 1 << 29;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Excerpt {
    host: u32,
    /// Every worker that could have run a task.
    lanes: Vec<Place>,
    recording: Recording,
    /// Of the callables that the topmost worker does not have.
    pub(super) names: Names,
}

impl Tracer {
    /// What has been recorded so far; writers may go on meanwhile.
    pub(crate) fn excerpt(&self, host: u32, lanes: Vec<Place>) -> Result<Excerpt> {
        Ok(Excerpt { host, lanes, recording: self.recording()?, names: Names::default() })
    }
}

impl Excerpt {
    /// Converts its times to a clock that is `ahead` nanoseconds ahead of its own.
    pub(crate) fn shift(&mut self, ahead: i64) {
        self.recording.began = self.recording.began.wrapping_add_signed(ahead);
    }

    /// Gives each task the id, and perhaps the callable, that `new` has for it, or leaves it out.
    /// `local` are the callables whose ids mean something else to the worker above. They get ids that
    /// follow from their names, so all hosts agree on them.
    pub(crate) fn rename(
        &mut self,
        new: impl Fn(u64) -> Option<(u64, Option<u32>)>,
        local: &Names,
    ) {
        let id_of = |name: &String| FIRST_LOCAL + FxBuildHasher.hash_one(name) as u32 % FIRST_LOCAL;
        self.names.extend(local.values().map(|name| (id_of(name), name.clone())));
        let own = |callable| local.get(&callable).map_or(callable, id_of);
        let id = |id: &mut u64| new(*id).map(|(new, _)| *id = new).is_some();
        self.recording.events.retain_mut(|event| match event {
            // The parent worker has recorded the true edges of its own tasks. Here, the reuse of
            // local copies adds false ones.
            Event::Edge { to, .. } if matches!(new(*to), Some((_, Some(_)))) => false,
            Event::Edge { from: a, to: b }
            | Event::Join { member: a, join: b }
            | Event::Nest { parent: a, child: b } => id(a) && id(b),
            Event::Run { task, callable, .. } | Event::Mark { task, callable, .. } => new(*task)
                .map(|new| (*task, *callable) = (new.0, new.1.unwrap_or_else(|| own(*callable))))
                .is_some(),
            Event::Transfer { .. } => true,
        });
    }

    /// One recording of all `parts`, on the time of the first, and all their lanes.
    pub(super) fn join(parts: Vec<Self>) -> (Recording, Vec<Place>) {
        let mut parts = parts.into_iter();
        let Some(Self { mut lanes, recording: mut all, .. }) = parts.next() else {
            return Default::default();
        };
        for Self { host, lanes: more, recording, .. } in parts {
            let later = recording.began.wrapping_sub(all.began) as i64;
            let shift = |time: &mut u64| *time = time.saturating_add_signed(later);
            all.hosts.push((all.events.len(), host));
            all.events.extend(recording.events.into_iter().map(|mut event| {
                match &mut event {
                    Event::Run { times, .. } | Event::Transfer { times, .. } => {
                        times.iter_mut().for_each(shift)
                    }
                    Event::Mark { time, .. } => shift(time),
                    Event::Edge { .. } | Event::Join { .. } | Event::Nest { .. } => {}
                }
                event
            }));
            all.dropped += recording.dropped;
            all.clamped += recording.clamped;
            lanes.extend(more);
        }
        lanes.sort_by_key(|lane| lane.host);
        (all, lanes)
    }
}
