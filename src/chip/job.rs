//! A payload as a task. The parameters hold a record for each member of the group: a header, the
//! tensors and the scalars. The callable and the tensors' bytes are arguments, so that the engine
//! orders and stages them.

use std::ptr;

use bytemuck::{bytes_of, cast_slice, pod_read_unaligned, try_cast_slice};
use smallvec::SmallVec;

use super::args::{ArgList, Direction, assert_layout, plain_data, tensor_bytes};
use super::{ChipArgs, ContinuousTensor, Payload};
use crate::error::{ensure, error};
use crate::{Access, Arg, Call, Result, os};

#[repr(C)]
#[derive(Clone, Copy)]
struct Header {
    serial: u64,
    block_dim: i32,
    aicpu_thread_num: i32,
    profiling: u16,
    /// The index of the callable among the task's arguments. The tensors follow it.
    first_arg: u16,
    tensors: u16,
    scalars: u16,
}

assert_layout!(Header, 24, scalars @ 22);
plain_data!(Header);

/// The arguments and parameters of a task, as they are put together.
#[derive(Default)]
pub(crate) struct Packing {
    pub(crate) args: SmallVec<[Arg; 16]>,
    pub(crate) params: SmallVec<[u8; 512]>,
    /// The indices in `args` of the tensors that a signature names, and that would have to be staged.
    pub(crate) staged: SmallVec<[usize; 16]>,
}

impl Packing {
    /// Adds a member. `callable` is the arena's copy, which has the number `serial`.
    pub(crate) fn add(
        &mut self,
        payload: &Payload,
        (serial, callable): (u64, Arg),
        signature: &[Direction],
        args: Option<&ChipArgs>,
        in_arena: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let tensors = args.map_or(Ok(&[][..]), ChipArgs::tensors)?;
        let scalars = args.map_or(Ok(&[][..]), ChipArgs::scalars)?;
        let (block_dim, aicpu_thread_num) = payload.launch();
        self.params.extend_from_slice(bytes_of(&Header {
            serial,
            block_dim,
            aicpu_thread_num,
            profiling: payload.enable_profiling.into(),
            first_arg: self.args.len() as u16,
            tensors: tensors.len() as u16,
            scalars: scalars.len() as u16,
        }));
        self.params.extend_from_slice(cast_slice(tensors));
        self.params.extend_from_slice(cast_slice(scalars));
        self.args.push(callable);
        let mut directions = signature.iter().filter(|&&entry| entry != Direction::Scalar);
        for (index, tensor) in tensors.iter().enumerate() {
            let bytes =
                tensor_bytes(tensor).map_err(|why| why.within(format_args!("tensor {index}")))?;
            let address = tensor.data as usize;
            ensure!(
                bytes == 0 || in_arena(address) || os::is_mapped(address, bytes),
                "tensor {index} has {bytes} bytes at {address:#x}, which this process does not have"
            );
            let direction = directions.next();
            if direction.is_some() && bytes != 0 && !in_arena(address) {
                self.staged.push(self.args.len());
            }
            let access = match direction {
                Some(Direction::In) => Access::In,
                // PTO programs read their outputs, and leave parts alone. So one that is staged has
                // to be copied in too.
                Some(Direction::Out) if in_arena(address) => Access::Out,
                _ => Access::InOut,
            };
            self.args.push(Arg::new(ptr::with_exposed_provenance_mut(address), bytes, access));
        }
        Ok(())
    }
}

/// One member's share, with the addresses of this process.
pub(super) struct Invocation<'a> {
    /// The same number means the same callable.
    pub(super) serial: u64,
    pub(super) callable: &'a [u8],
    pub(super) args: ChipArgs,
    pub(super) block_dim: i32,
    pub(super) aicpu_thread_num: i32,
    pub(super) profiling: bool,
    /// The tensors, as the engine knows them.
    pub(super) tensors: &'a [Arg],
}

impl<'a> Invocation<'a> {
    pub(super) fn unpack(call: &'a Call) -> Result<Self> {
        Self::find(call).ok_or_else(|| error!(InvalidArgument, "the task's parameters are garbled"))
    }

    fn find(call: &'a Call) -> Option<Self> {
        let mut rest = call.params();
        let mut records = std::iter::from_fn(|| {
            let header: Header = pod_read_unaligned(rest.split_off(..size_of::<Header>())?);
            let tensors = usize::from(header.tensors) * size_of::<ContinuousTensor>();
            let tensors: &[ContinuousTensor] = try_cast_slice(rest.split_off(..tensors)?).ok()?;
            let scalars =
                try_cast_slice(rest.split_off(..usize::from(header.scalars) * 8)?).ok()?;
            Some((header, tensors, scalars))
        });
        let (header, tensors, scalars) = records.nth(call.rank as usize)?;
        let (callable, places) = call.args().get(header.first_arg.into()..)?.split_first()?;
        let places = places.get(..tensors.len())?;
        let mut args = ChipArgs::default();
        for (&tensor, place) in tensors.iter().zip(places) {
            let data = place.ptr.expose_provenance() as u64;
            args.add_tensor(ContinuousTensor { data, ..tensor }).ok()?;
        }
        scalars.iter().try_for_each(|&bits| args.add_scalar(bits)).ok()?;
        Some(Self {
            serial: header.serial,
            // SAFETY: it is an argument of the running task, which no task writes.
            callable: unsafe { std::slice::from_raw_parts(callable.ptr.cast(), callable.bytes) },
            args,
            block_dim: header.block_dim,
            aicpu_thread_num: header.aicpu_thread_num,
            profiling: header.profiling != 0,
            tensors: places,
        })
    }
}
