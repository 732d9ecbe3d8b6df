//! The operations of reducing arguments: those of the collectives, and those that users register.

use std::ffi::c_void;
use std::ptr;
use std::sync::LazyLock;

use abi::{DistCombineFn, REDUCING};
use smallvec::SmallVec;

use crate::Result;
use crate::call::{Arg, Call};
use crate::collective::{self, Element, Op};
use crate::error::{ensure, error};
use crate::graph::AppendVec;
use crate::graph::tile::Tile;
use crate::limits::{MAX_REDUCTION_ELEMENT_BYTES, MAX_REDUCTIONS};

/// The number of the first registered reduction. Those below are a type and an operation.
const FIRST_REGISTERED: u32 = 1 << 12;

/// They belong to the process, so that a task may use one with whichever worker it submits to.
static REGISTERED: LazyLock<AppendVec<Registered>> =
    LazyLock::new(|| AppendVec::new(MAX_REDUCTIONS, "reductions"));

pub(crate) struct Registered {
    identity: Box<[u8]>,
    combine: unsafe extern "C" fn(*mut c_void, *mut c_void, *const c_void, usize) -> i32,
    user: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Reduction {
    Builtin(Element, Op),
    Registered(&'static Registered),
}

/// Gives the `access` of arguments that are reduced with `combine`. Without an `identity`, that is zeros.
///
/// # Safety
/// Any thread may call `combine` with `user`, for as long as tasks have that `access`.
pub(crate) unsafe fn register_reduction(
    element_bytes: usize,
    identity: *const u8,
    combine: DistCombineFn,
    user: *mut c_void,
) -> Result<u32> {
    ensure!(
        (1..=MAX_REDUCTION_ELEMENT_BYTES).contains(&element_bytes),
        "`element_bytes` is {element_bytes}; it must be from 1 to the limit of {MAX_REDUCTION_ELEMENT_BYTES}"
    );
    let combine = combine.ok_or_else(|| error!(InvalidArgument, "`combine` is NULL"))?;
    let identity = match identity.is_null() {
        true => vec![0; element_bytes].into(),
        // SAFETY: the caller passes one element.
        false => unsafe { std::slice::from_raw_parts(identity, element_bytes) }.into(),
    };
    let mut number = FIRST_REGISTERED;
    REGISTERED.push(|index| {
        number += index as u32;
        Registered { identity, combine, user: user.expose_provenance() }
    })?;
    Ok(number << 8 | REDUCING)
}

impl Reduction {
    /// The reduction that `access` names, if it names one.
    pub(crate) fn of(access: u32) -> Option<Self> {
        let number = (access & 0xff == REDUCING).then_some(access >> 8)?;
        match number.checked_sub(FIRST_REGISTERED) {
            Some(index) => REGISTERED.get(index as usize).map(Self::Registered),
            None => {
                let (element, op) = (number as usize >> 4, number as usize & 15);
                Some(Self::Builtin(*Element::ALL.get(element)?, *Op::ALL.get(op)?))
            }
        }
    }

    pub(crate) fn element_bytes(self) -> usize {
        match self {
            Self::Builtin(element, _) => element.bytes(),
            Self::Registered(it) => it.identity.len(),
        }
    }

    /// Makes each element of `tile`, which is zero, the identity.
    ///
    /// # Safety
    /// Nothing else uses the tile, whose runs are whole elements.
    pub(super) unsafe fn fill(self, tile: Tile) {
        let builtin;
        let identity = match self {
            Self::Registered(it) => &it.identity[..],
            Self::Builtin(element, op) => {
                builtin = collective::identity(element, op);
                &builtin[..element.bytes()]
            }
        };
        for run in tile.runs().take_while(|_| identity.iter().any(|&byte| byte != 0)) {
            let start = ptr::with_exposed_provenance_mut(run.start);
            // SAFETY: by the contract.
            let bytes: &mut [u8] = unsafe { std::slice::from_raw_parts_mut(start, run.len()) };
            bytes[..identity.len()].copy_from_slice(identity);
            let mut filled = identity.len();
            while filled < bytes.len() {
                bytes.copy_within(..filled.min(bytes.len() - filled), filled);
                filled *= 2;
            }
        }
    }
}

/// The function of a node that combines private copies into its first argument. Its parameter is the
/// `access` that names the reduction.
pub(super) fn combine(call: &Call) -> Result<()> {
    let reduction = Reduction::of(bytemuck::pod_read_unaligned(call.params()));
    let reduction = reduction.expect("the node runs in the process that has checked it");
    let tile = Tile::of(&call.args()[0]).expect("a set has bytes");
    for run in tile.runs() {
        let place = |arg: &Arg| arg.ptr.wrapping_byte_add(run.start - tile.start).cast::<u8>();
        let all: SmallVec<[_; 16]> =
            call.args().iter().map(|arg| place(arg).cast_const()).collect();
        let into = place(&call.args()[0]);
        match reduction {
            // SAFETY: the runs are the node's, and each copy has the strides of the target.
            Reduction::Builtin(element, op) => unsafe {
                collective::reduce((element, op), &all, &[into], run.len());
            },
            Reduction::Registered(&Registered { combine, user, .. }) => {
                for from in &all[1..] {
                    let user = ptr::with_exposed_provenance_mut(user);
                    // SAFETY: as above, and whoever registered the function vouched for it.
                    let code = unsafe { combine(user, into.cast(), from.cast(), run.len()) };
                    if code != 0 {
                        return Err(error!(
                            TaskFailed,
                            "the reduction's `combine` returned {code}"
                        ));
                    }
                }
            }
        }
    }
    Ok(())
}
