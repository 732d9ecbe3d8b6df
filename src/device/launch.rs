//! A launch: its argument block, and the call that each generation of the runtime takes it by.
//!
//! ```text
//!   | [C2C] slots [tiling] debug slots | tiling data, padded to 32 | tensor lists |
//! ```
//!
//! The slots of the tiling data and of the lists point into the device's copy of the block.

use std::ffi::{c_char, c_void};
use std::ptr;

use cann::{rtArgsEx_t, rtHostInputInfo_t};

use super::kernel::Kernel;
use super::runtime::Handle;
use super::soc::Generation;
use super::{AllocOptions, Device};
use crate::Result;
use crate::error::{ensure, error};
use crate::limits::MAX_LAUNCH_BYTES;

pub(crate) struct Tensor<'a> {
    pub(crate) address: Handle,
    pub(crate) shape: &'a [i64],
}

pub(crate) enum Slot<'a> {
    Value(u64),
    List(Vec<Tensor<'a>>),
}

/// Zero in a field is the description's value.
#[derive(Default)]
pub(crate) struct Launch<'a> {
    pub(crate) kernel: u64,
    pub(crate) stream: Handle,
    pub(crate) slots: &'a [Slot<'a>],
    pub(crate) debug_slots: &'a [Slot<'a>],
    pub(crate) tiling: &'a [u8],
    pub(crate) tiling_key: u64,
    pub(crate) block_dim: u32,
    pub(crate) schedule_mode: u32,
    pub(crate) local_memory_bytes: u32,
}

struct Block {
    bytes: Vec<u8>,
    tiling: Option<rtHostInputInfo_t>,
    lists: Vec<rtHostInputInfo_t>,
}

/// `rtArgsEx_t` of the middle generation.
#[repr(C)]
struct NarrowArgs {
    args: *const u8,
    lists: *const [u16; 2],
    bytes: u32,
    tiling: [u16; 2],
    num_lists: u16,
    has_tiling: u8,
    rest: [u8; 5],
}

impl Slot<'_> {
    /// The bytes that it has behind the slots.
    fn data_bytes(&self) -> usize {
        let Self::List(tensors) = self else { return 0 };
        8 + tensors.iter().map(|tensor| 16 + 8 * tensor.shape.len()).sum::<usize>()
    }
}

impl Block {
    fn of(launch: &Launch<'_>, c2c: Option<u64>) -> Result<Self> {
        let (c2c, for_tiling) =
            (c2c.map(Slot::Value), (!launch.tiling.is_empty()).then_some(Slot::Value(0)));
        let slots = || c2c.iter().chain(launch.slots).chain(&for_tiling).chain(launch.debug_slots);
        let (head, tiling_bytes) = (8 * slots().count(), launch.tiling.len().next_multiple_of(32));
        let total = head + tiling_bytes + slots().map(Slot::data_bytes).sum::<usize>();
        ensure!(
            total <= MAX_LAUNCH_BYTES,
            "the arguments take {total} bytes; the limit is {MAX_LAUNCH_BYTES}"
        );
        let patch = |slot: usize, data: usize| rtHostInputInfo_t {
            addrOffset: 8 * slot as u32,
            dataOffset: data as u32,
        };
        let mut bytes = Vec::with_capacity(total);
        slots().for_each(|slot| {
            bytes.extend(if let Slot::Value(value) = slot { *value } else { 0 }.to_ne_bytes())
        });
        bytes.extend_from_slice(launch.tiling);
        bytes.resize(head + tiling_bytes, 0);
        let mut lists = Vec::new();
        for (index, slot) in slots().enumerate() {
            let Slot::List(tensors) = slot else { continue };
            lists.push(patch(index, bytes.len()));
            bytes.extend((slot.data_bytes() - 8 * tensors.len()).to_ne_bytes());
            for Tensor { shape, .. } in tensors {
                bytes.extend([shape.len() as u32, 1].map(u32::to_ne_bytes).as_flattened());
                bytes.extend(shape.iter().flat_map(|size| size.to_ne_bytes()));
            }
            bytes.extend(tensors.iter().flat_map(|tensor| tensor.address.to_ne_bytes()));
        }
        let tiling =
            for_tiling.as_ref().map(|_| patch(c2c.iter().len() + launch.slots.len(), head));
        Ok(Self { bytes, tiling, lists })
    }

    fn patches(&self) -> impl Iterator<Item = &rtHostInputInfo_t> {
        self.tiling.iter().chain(&self.lists)
    }
}

impl Kernel {
    /// The stub for `key`; null if the runtime takes the key itself.
    fn stub(&self, key: u64) -> Result<*const c_char> {
        let found =
            self.stubs.iter().find(|(known, _)| *known == key).map(|(_, name)| name.as_ptr());
        let lack =
            if self.description.variants.is_empty() { "no `kernelList`, and so " } else { "" };
        ensure!(
            found.is_some() || self.stubs.is_empty(),
            "the kernel {:?} has {lack}no tiling key {key}",
            self.description.name
        );
        Ok(found.unwrap_or(ptr::null()))
    }
}

impl Device {
    pub(crate) fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let kernel = self.kernel(launch.kernel)?;
        let (known, stub) = (&kernel.description, kernel.stub(launch.tiling_key)?);
        let either = |given: u32, known: u32| if given == 0 { known } else { given };
        let blocks = either(launch.block_dim, known.block_dim);
        ensure!(
            blocks != 0,
            "the kernel {:?} needs a `block_dim`: its description has none",
            known.name
        );
        let mode = either(launch.schedule_mode, known.schedule_mode);
        ensure!(mode <= 2, "`schedule_mode` is {mode}; it must be 0, 1 or 2");
        let local = either(launch.local_memory_bytes, known.local_memory_bytes);
        let stream = self.enter_stream(launch.stream)?;
        let c2c = (known.is_mix && self.soc.has_c2c).then(|| {
            let mut address = [0; 8];
            self.runtime.rtGetC2cCtrlAddr(&mut address, &mut [0; 8]).map(|()| address[0])
        });
        let block = Block::of(launch, c2c.transpose()?)?;
        if self.generation == Generation::Old {
            if mode | local != 0 {
                return Err(error!(
                    Unsupported,
                    "this runtime has no schedule mode and no local memory size"
                ));
            }
            return self.launch_plain(stub, blocks, block, stream);
        }
        // The size of the local memory came before the dump flag, until this function was added.
        let is_early = local != 0 && !self.runtime.has(c"rtMemcpyAsyncPtrV2");
        let first = u32::from_ne_bytes([0, 0, mode as u8, 0]);
        let config = if is_early { [first, 0, local, 0] } else { [first, 0, 0, local] };
        let config = if mode | local == 0 { ptr::null() } else { config.as_ptr().cast() };
        // SAFETY: the runtime copies the structs and the block during the call.
        self.with_args(&block, |args| unsafe {
            match stub.is_null() {
                true => (self.runtime).rtKernelLaunchWithHandleV2(
                    kernel.handle,
                    launch.tiling_key,
                    blocks,
                    args,
                    0,
                    stream,
                    config,
                ),
                false => {
                    self.runtime.rtKernelLaunchWithFlagV2(stub, blocks, args, 0, stream, 0, config)
                }
            }
        })
    }

    /// Lends `call` this generation's `rtArgsEx_t`.
    fn with_args(
        &self,
        block: &Block,
        call: impl FnOnce(*const c_void) -> Result<()>,
    ) -> Result<()> {
        let tiling = block.tiling.unwrap_or(rtHostInputInfo_t { addrOffset: 0, dataOffset: 0 });
        let (bytes, num_lists) = (block.bytes.len() as u32, block.lists.len() as u16);
        let (args, has_tiling) = (block.bytes.as_ptr(), block.tiling.is_some().into());
        if self.generation == Generation::New {
            let wide = rtArgsEx_t {
                args: args.cast_mut().cast(),
                hostInputInfoPtr: if num_lists == 0 {
                    ptr::null_mut()
                } else {
                    block.lists.as_ptr().cast_mut()
                },
                argsSize: bytes,
                tilingAddrOffset: tiling.addrOffset,
                tilingDataOffset: tiling.dataOffset,
                hostInputInfoNum: num_lists,
                hasTiling: has_tiling,
                isNoNeedH2DCopy: 0,
                reserved: [0; 8],
            };
            return call(ptr::from_ref(&wide).cast());
        }
        let last = block.patches().map(|patch| patch.dataOffset).max().unwrap_or(0);
        ensure!(
            last <= u16::MAX.into(),
            "a tensor list begins at byte {last} of the arguments; this runtime's limit is 65535"
        );
        let narrow = |patch: &rtHostInputInfo_t| [patch.addrOffset as u16, patch.dataOffset as u16];
        let offsets: Vec<_> = block.lists.iter().map(narrow).collect();
        let lists = if num_lists == 0 { ptr::null() } else { offsets.as_ptr() };
        let narrow = NarrowArgs {
            args,
            lists,
            bytes,
            tiling: narrow(&tiling),
            num_lists,
            has_tiling,
            rest: [0; 5],
        };
        call(ptr::from_ref(&narrow).cast())
    }

    /// The oldest generation copies the block but patches nothing, so slots that point into it
    /// need a second copy, which stays until the stream has been synchronised.
    fn launch_plain(
        &self,
        stub: *const c_char,
        blocks: u32,
        block: Block,
        stream: Handle,
    ) -> Result<()> {
        let mut bytes = block.bytes.clone();
        if block.patches().next().is_some() {
            let copy = self.upload(&bytes, AllocOptions::default())?;
            self.resources().streams.entry(stream).and_modify(|stream| stream.blocks.push(copy));
            for patch in block.patches() {
                let address = (copy + patch.dataOffset as usize).to_ne_bytes();
                bytes[patch.addrOffset as usize..][..8].copy_from_slice(&address);
            }
            self.enter_stream(stream)?;
        }
        // SAFETY: the runtime copies the block during the call.
        unsafe {
            self.runtime.rtKernelLaunch(stub, blocks, bytes.as_ptr(), bytes.len() as u32, 0, stream)
        }
    }
}
