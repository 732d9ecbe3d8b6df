//! A launch that ends before its task returns.
//!
//! The kernel is given *private* buffers, and its outputs are copied from them only if it succeeds.
//! So a failure changes nothing, and neither does a write to an input. That would cost more than
//! many kernels do for a large argument, which is therefore used in place: an output at once, and an
//! input after a launch on a private buffer has left it as it was.

use std::collections::hash_map::Entry;
use std::{ptr, slice};

use super::KernelParams;
use super::session::{Session, Slots, runs};
use crate::device::runtime::Handle;
use crate::device::{AllocOptions, Device, Slot};
use crate::{Arg, Call, Result};

/// The largest argument that always gets a private buffer.
const MOST_PRIVATE_BYTES: usize = 1 << 20;
/// How many such buffers are kept for the next tasks, which spares their allocation.
const MOST_SPARES: usize = 8;

/// What a private buffer was made for.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Purpose {
    index: usize,
    bytes: usize,
    is_written: bool,
}

pub(super) type Spare = (Purpose, Handle);

fn take_buffer(session: &Session, purpose: Purpose) -> Result<Handle> {
    let mut spares = session.spares.borrow_mut();
    if let Some(at) = spares.iter().position(|spare| spare.0 == purpose) {
        return Ok(spares.remove(at).1);
    }
    let name = &format!("argument {}", purpose.index);
    let options = AllocOptions { name, is_guarded: purpose.is_written, memory_type: 0 };
    session.device.alloc(purpose.bytes, options)
}

fn give_back(session: &Session, spare: Spare) -> Result<()> {
    if spare.0.bytes > MOST_PRIVATE_BYTES {
        return session.device.free(spare.1);
    }
    let mut spares = session.spares.borrow_mut();
    spares.push(spare);
    if spares.len() > MOST_SPARES { session.device.free(spares.remove(0).1) } else { Ok(()) }
}

/// Makes `buffer` a dense copy of `arg`.
fn gather(device: &Device, arg: &Arg, buffer: Handle) -> Result<()> {
    runs(arg).try_for_each(|(offset, start, bytes)| match arg.is_on_device() {
        true => device.copy(buffer + offset, start, bytes),
        // SAFETY: the engine lends a task the bytes of its arguments.
        false => device.write(buffer + offset, unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance(start), bytes)
        }),
    })
}

/// The reverse of [`gather`], for an argument that is written.
fn scatter(device: &Device, arg: &Arg, buffer: Handle) -> Result<()> {
    runs(arg).try_for_each(|(offset, start, bytes)| match arg.is_on_device() {
        true => device.copy(start, buffer + offset, bytes),
        // SAFETY: as above, and this task may write them.
        false => device.read(buffer + offset, unsafe {
            slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(start), bytes)
        }),
    })
}

/// Runs a kernel and waits for it. After a failure the session has to end.
pub(super) fn run(session: &Session, params: &KernelParams<'_>, call: &Call) -> Result<()> {
    let (device, kernel, args) = (&*session.device, session.kernel(params, false)?, call.args());
    let (mut slots, mut workspaces, mut written, mut private) =
        <(Slots, Vec<_>, Vec<_>, Vec<_>)>::default();
    for (index, arg) in args.iter().enumerate() {
        // SAFETY: the engine lends a task the shapes of its arguments.
        let bytes = unsafe { arg.dims() }.fold(arg.bytes, |all, dim| all.saturating_mul(dim.0));
        let (input, own) = ((kernel, params.tiling_key, index), arg.ptr.expose_provenance());
        let (fits, is_at_risk) =
            (session.is_in_place(args, index)?, session.is_at_risk(arg, input));
        let is_small = arg.is_on_device() && bytes <= MOST_PRIVATE_BYTES;
        let purpose = Purpose { index, bytes, is_written: arg.writes() };
        let buffer = match (!fits || is_small || is_at_risk).then(|| take_buffer(session, purpose))
        {
            // An input that the device has no room to hold twice goes unchecked.
            Some(Err(_))
                if fits && !is_small && !session.is_left_alone.borrow().contains_key(&input) =>
            {
                None
            }
            buffer => buffer.transpose()?,
        };
        match buffer {
            _ if !arg.reads() && (buffer.is_some() || arg.is_on_device()) => {
                device.zero(buffer.unwrap_or(own), bytes)?
            }
            Some(buffer) => gather(device, arg, buffer)?,
            None => {}
        }
        match buffer {
            Some(buffer) => private.push(((purpose, buffer), fits && is_at_risk)),
            None => written.extend((arg.is_on_device() && arg.writes()).then_some((own, index))),
        }
        slots.push(Slot::Value(buffer.unwrap_or(own) as u64));
    }
    session.launch((kernel, params), slots, &mut workspaces)?;
    let ran = device.synchronize_until(0, || call.should_stop());
    // A kernel that has failed may have spoilt a guard, which must not count against the next.
    ran.and(session.check_guards(written.into_iter()))?;
    for (spare @ (Purpose { index, bytes, is_written }, buffer), is_checked) in private {
        let (arg, mut known) = (&args[index], session.is_left_alone.borrow_mut());
        if is_written {
            scatter(device, arg, buffer)?;
        } else if is_checked
            && let Entry::Vacant(verdict) = known.entry((kernel, params.tiling_key, index))
        {
            verdict.insert(device.are_equal(buffer, arg.ptr.addr(), bytes)?);
        }
        give_back(session, spare)?;
    }
    workspaces.into_iter().try_for_each(|buffer| device.free(buffer))
}
