//! Copies and fills, at once or as thread tasks.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use sys::Call;

use crate::engine::{Kind, Node};
use crate::error::{Result, ensure};
use crate::memory::{ArenaBuffer, Span};
use crate::profiler;
use crate::protocol::{TaskTag, bytes_of};

/// How many rows a copy has, and the distance from one to the next on each side.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Rows {
    pub count: usize,
    pub to_pitch: usize,
    pub from_pitch: usize,
}

/// The parameters of the thread task.
#[repr(C)]
#[derive(Clone, Copy)]
struct Move {
    tag: TaskTag,
    operation: Operation,
    to: usize,
    from: usize,
    /// Of each row.
    bytes: usize,
    rows: Rows,
    times: usize,
}

#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Copy,
    /// `to` and `from` are where the addresses are.
    Indirect,
    /// `from` is the value.
    Fill,
    /// `from` is the value of one aligned word.
    Store,
}

impl Move {
    fn new(operation: Operation, to: usize, from: usize, bytes: usize) -> Self {
        let rows = Rows { count: 1, to_pitch: 0, from_pitch: 0 };
        Self { tag: TaskTag::default(), operation, to, from, bytes, rows, times: 0 }
    }

    fn run(&self) -> Result<()> {
        let Self { operation, to, from, bytes, rows, .. } = *self;
        match operation {
            Operation::Copy => (0..rows.count).for_each(|row| {
                let (to, from) = (to + row * rows.to_pitch, from + row * rows.from_pitch);
                // SAFETY: device memory has been checked and is held; the caller vouched for its own.
                unsafe { ptr::copy(from as *const u8, to as *mut u8, bytes) }
            }),
            // SAFETY: as above.
            Operation::Store => unsafe { &*(to as *const AtomicU64) }.store(from as u64, Release),
            // SAFETY: as above.
            Operation::Fill => unsafe { ptr::write_bytes(to as *mut u8, from as u8, bytes) },
            Operation::Indirect => {
                let follow = |at| Span::on_device(at, 8, "the address")?.read(0);
                let [to, from] = [follow(to)?, follow(from)?].map(usize::from_ne_bytes);
                return Transfer::copy(to, bytes, from, bytes, 3)?.map_or(Ok(()), |it| it.run());
            }
        }
        Ok(())
    }
}

/// The function of the thread tasks.
pub unsafe extern "C" fn run_task(call: *const Call) -> i32 {
    // SAFETY: the engine passes a live call, whose parameters are an aligned `Move`.
    let (call, what) = unsafe { (&*call, &*(*call).params().as_ptr().cast::<Move>()) };
    // SAFETY: the task holds its times until it has ended.
    let outcome = unsafe { profiler::timed(what.times, || what.run()) };
    call.finish(outcome.map_err(|error| error.reason.to_string()))
}

/// A move whose memory has been checked.
#[derive(Clone)]
pub struct Transfer {
    what: Move,
    spans: [Option<Span>; 2],
    is_pageable: bool,
    /// A copy of the source, from the time of the call.
    _staged: Option<Arc<ArenaBuffer>>,
}

impl Transfer {
    fn new(what: Move, spans: [Option<Span>; 2]) -> Self {
        let is_pageable = spans.iter().flatten().any(Span::is_pageable);
        Self { what, spans, is_pageable, _staged: None }
    }

    /// `kind` is an `rtMemcpyKind_t`. The direction is found from the addresses, so a plain
    /// kind is refused only if it names a device and neither side is the runtime's memory.
    /// `None` if there is nothing to copy.
    pub fn copy(
        to: usize,
        room: usize,
        from: usize,
        bytes: usize,
        kind: u32,
    ) -> Result<Option<Self>> {
        ensure!(kind <= 8, PARAM_INVALID, "the kind is {kind}, which is no rtMemcpyKind_t");
        if bytes == 0 {
            return Ok(None);
        }
        ensure!(bytes <= room, PARAM_INVALID, "{bytes} bytes do not fit a destination of {room}");
        let (operation, checked) =
            if kind == 5 { (Operation::Indirect, 8) } else { (Operation::Copy, bytes) };
        let span = |is_device, address, what| match is_device {
            true => Span::on_device(address, checked, what).map(Some),
            false => Span::anywhere(address, checked, what).map(Some),
        };
        let spans = [
            span(matches!(kind, 5 | 6), to, "the destination")?,
            span(matches!(kind, 5 | 7), from, "the source")?,
        ];
        let has_device_side = spans.iter().flatten().any(|span| span.source().is_some());
        ensure!(
            has_device_side || !matches!(kind, 1..=3),
            PARAM_INVALID,
            "the kind names a device, but {to:#x} is not device memory, and nor is {from:#x}"
        );
        let transfer = Self::new(Move::new(operation, to, from, bytes), spans);
        // The extended kinds are asynchronous with any host memory.
        Ok(Some(Self { is_pageable: transfer.is_pageable && !matches!(kind, 6 | 7), ..transfer }))
    }

    /// Reads the source now, so that the caller may reuse it.
    pub fn staged(self) -> Result<Self> {
        let ([to, _], Move { from, bytes, .. }) = (self.spans, self.what);
        // SAFETY: the source has been checked, or the caller vouched for it.
        let copy =
            ArenaBuffer::copy_of(&[unsafe { std::slice::from_raw_parts(from as _, bytes) }])?;
        let what = Move { from: copy.address, ..self.what };
        Ok(Self { _staged: Some(Arc::new(copy)), ..Self::new(what, [to, None]) })
    }

    /// A copy of rows of `bytes` each. `None` if there is nothing to copy.
    pub fn copy_rows(to: usize, from: usize, bytes: usize, rows: Rows) -> Result<Option<Self>> {
        if bytes == 0 || rows.count == 0 {
            return Ok(None);
        }
        let span = |address, pitch: usize, what| {
            ensure!(bytes <= pitch, PARAM_INVALID, "the pitch of {what} is less than the width");
            let extent = pitch.saturating_mul(rows.count - 1).saturating_add(bytes);
            Span::anywhere(address, extent, what).map(Some)
        };
        let spans = [
            span(to, rows.to_pitch, "the destination")?,
            span(from, rows.from_pitch, "the source")?,
        ];
        Ok(Some(Self::new(Move { rows, ..Move::new(Operation::Copy, to, from, bytes) }, spans)))
    }

    pub fn store(word: Span, value: u64) -> Self {
        Self::new(Move::new(Operation::Store, word.address, value as usize, 8), [Some(word), None])
    }

    pub fn fill(to: usize, room: usize, value: u8, bytes: usize) -> Result<Option<Self>> {
        if bytes == 0 {
            return Ok(None);
        }
        ensure!(bytes <= room, PARAM_INVALID, "{bytes} bytes do not fit a destination of {room}");
        let spans = [Some(Span::anywhere(to, bytes, "the destination")?), None];
        Ok(Some(Self::new(Move::new(Operation::Fill, to, value.into(), bytes), spans)))
    }

    /// Whether it uses host memory that the caller may reuse as soon as the call returns.
    pub fn uses_pageable_memory(&self) -> bool {
        self.is_pageable
    }

    /// Does it here and now.
    pub fn run(&self) -> Result<()> {
        self.what.run()
    }

    pub fn name(&self) -> &'static str {
        match self.what.operation {
            Operation::Fill => "memset",
            Operation::Store => "value write",
            Operation::Copy | Operation::Indirect => "memcpy",
        }
    }

    pub fn check_live(&self) -> Result<()> {
        self.spans.iter().flatten().try_for_each(Span::check_live)
    }

    pub fn node(&mut self, times: usize) -> Node {
        self.what.times = times;
        // SAFETY: a `Move` has no padding.
        Node::new(Kind::Thread, unsafe { bytes_of(&self.what) })
    }
}
