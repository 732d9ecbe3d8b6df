//! Copies and fills, at once or as thread tasks.

use std::ptr;

use sys::Call;

use crate::engine::{Kind, Node};
use crate::fault::{Result, ensure};
use crate::memory::Place;
use crate::order::{Trail, bytes_of};
use crate::profiler;

/// The parameters of the thread task.
#[repr(C)]
#[derive(Clone, Copy)]
struct Move {
    trail: Trail,
    how: How,
    to: usize,
    from: usize,
    bytes: usize,
    times: usize,
}

#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
enum How {
    Copy,
    /// `to` and `from` are where the addresses are.
    Indirect,
    /// `from` is the value.
    Fill,
}

impl Move {
    fn new(how: How, to: usize, from: usize, bytes: usize) -> Self {
        Self { trail: Trail::default(), how, to, from, bytes, times: 0 }
    }

    fn run(&self) -> Result<()> {
        let Self { how, to, from, bytes, .. } = *self;
        match how {
            // SAFETY: device memory has been checked and is held; the caller vouched for its own.
            How::Copy => unsafe { ptr::copy(from as *const u8, to as *mut u8, bytes) },
            // SAFETY: as above.
            How::Fill => unsafe { ptr::write_bytes(to as *mut u8, from as u8, bytes) },
            How::Indirect => {
                let follow = |at| Place::on_device(at, 8, "the address")?.read(0);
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
    // SAFETY: the job holds its times until it has ended.
    let outcome = unsafe { profiler::timed(what.times, || what.run()) };
    call.finish(outcome.map_err(|fault| fault.reason.to_string()))
}

/// A move whose memory has been checked.
#[derive(Clone)]
pub struct Transfer {
    what: Move,
    places: [Option<Place>; 2],
}

impl Transfer {
    /// `kind` is an `rtMemcpyKind_t`. `None` if there is nothing to copy.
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
        let (how, checked) = if kind == 5 { (How::Indirect, 8) } else { (How::Copy, bytes) };
        let place = |is_device, address, what| match is_device {
            true => Place::on_device(address, checked, what).map(Some),
            false => Place::anywhere(address, checked, what).map(Some),
        };
        let places = [
            place(matches!(kind, 1 | 3 | 5 | 6), to, "the destination")?,
            place(matches!(kind, 2 | 3 | 5 | 7), from, "the source")?,
        ];
        Ok(Some(Self { what: Move::new(how, to, from, bytes), places }))
    }

    pub fn fill(to: usize, room: usize, value: u8, bytes: usize) -> Result<Self> {
        ensure!(bytes <= room, PARAM_INVALID, "{bytes} bytes do not fit a destination of {room}");
        let places = [Some(Place::anywhere(to, bytes, "the destination")?), None];
        Ok(Self { what: Move::new(How::Fill, to, value.into(), bytes), places })
    }

    /// Does it here and now.
    pub fn run(&self) -> Result<()> {
        self.what.run()
    }

    pub fn name(&self) -> &'static str {
        if self.what.how == How::Fill { "memset" } else { "memcpy" }
    }

    pub fn check_live(&self) -> Result<()> {
        self.places.iter().flatten().try_for_each(Place::check_live)
    }

    pub fn node(&mut self, times: usize) -> Node {
        self.what.times = times;
        // SAFETY: a `Move` has no padding.
        Node::new(Kind::Thread, unsafe { bytes_of(&self.what) })
    }
}
