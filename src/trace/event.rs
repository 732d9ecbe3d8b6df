//! What a trace records, and its form in memory: four words, of which the first is never zero.

use serde::{Deserialize, Serialize};

use crate::call::WorkerType;

/// How a node ended without a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mark {
    Event,
    Launch,
    Cancelled,
    /// Its child died or was killed.
    Lost,
}

/// Times are in ticks while an event is in the log, and in nanoseconds once it has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Event {
    Edge {
        from: u64,
        to: u64,
    },
    /// Whatever depends on `join`, which is no task, depends on `member`.
    Join {
        member: u64,
        join: u64,
    },
    Nest {
        parent: u64,
        child: u64,
    },
    Run {
        task: u64,
        callable: u32,
        worker: (WorkerType, u16),
        times: [u64; 2],
        ok: bool,
    },
    Mark {
        task: u64,
        callable: u32,
        what: Mark,
        time: u64,
    },
    /// A copy to the device of a chip if it `is_in`, and otherwise from it.
    Transfer {
        chip: u16,
        is_in: bool,
        bytes: u64,
        times: [u64; 2],
    },
}

const EDGE: u8 = 1;
const NEST: u8 = 2;
const RAN: u8 = 3;
const FAILED: u8 = 4;
const MARK: u8 = 5;
const JOIN: u8 = 6;
const TRANSFER: u8 = 7;

/// By discriminant.
const MARKS: [Mark; 4] = [Mark::Event, Mark::Launch, Mark::Cancelled, Mark::Lost];

impl Event {
    #[inline(always)]
    pub(super) fn encode(self) -> [u64; 4] {
        let head = |kind: u8, detail: u8, index: u16, callable: u32| {
            u64::from(kind)
                | u64::from(detail) << 8
                | u64::from(index) << 16
                | u64::from(callable) << 32
        };
        match self {
            Self::Edge { from, to } => [EDGE.into(), from, to, 0],
            Self::Join { member, join } => [JOIN.into(), member, join, 0],
            Self::Nest { parent, child } => [NEST.into(), parent, child, 0],
            Self::Run { task, callable, worker, times: [start, end], ok } => {
                let kind = if ok { RAN } else { FAILED };
                [head(kind, worker.0 as u8, worker.1, callable), task, start, end]
            }
            Self::Mark { task, callable, what, time } => {
                [head(MARK, what as u8, 0, callable), task, time, 0]
            }
            Self::Transfer { chip, is_in, bytes, times: [start, end] } => {
                [head(TRANSFER, is_in.into(), chip, 0), bytes, start, end]
            }
        }
    }

    /// `None` for a slot that has not been written.
    pub(super) fn decode([head, task, second, third]: [u64; 4]) -> Option<Self> {
        let (detail, callable) = (usize::from((head >> 8) as u8), (head >> 32) as u32);
        Some(match head as u8 {
            EDGE => Self::Edge { from: task, to: second },
            JOIN => Self::Join { member: task, join: second },
            NEST => Self::Nest { parent: task, child: second },
            kind @ (RAN | FAILED) => {
                let worker = (*WorkerType::ALL.get(detail)?, (head >> 16) as u16);
                Self::Run { task, callable, worker, times: [second, third], ok: kind == RAN }
            }
            MARK => Self::Mark { task, callable, what: *MARKS.get(detail)?, time: second },
            TRANSFER => Self::Transfer {
                chip: (head >> 16) as u16,
                is_in: detail != 0,
                bytes: task,
                times: [second, third],
            },
            _ => return None,
        })
    }
}
