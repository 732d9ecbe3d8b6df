//! Registered binaries, which are shared objects of the host, and the kernels in them.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use elf::ElfBytes;
use elf::abi::{EM_AARCH64, EM_X86_64, ET_DYN, STT_FUNC};
use elf::endian::AnyEndian;
use rustc_hash::FxHashMap;
use support::fork::PerProcess;

use crate::engine::{Kind, Node, engine};
use crate::error::{Result, ensure, error};
use crate::lock;
use crate::memory::{ArenaBuffer, mapping_table};
use crate::protocol::{KernelLocation, LaunchHeader, bytes_of};

const HOST: u16 = if cfg!(target_arch = "aarch64") { EM_AARCH64 } else { EM_X86_64 };
const EM_ASCEND: u16 = 0x1029;

fn next_serial() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// The kind of core that a kernel is for, which decides its error codes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Core {
    Cube,
    Vector,
    Cpu,
}

/// The code of a binary. It lives as long as any task needs it.
pub struct Image {
    serial: u32,
    /// `None` for a library that the chip opens by name.
    bytes: Option<ArenaBuffer>,
    pub core: Core,
    /// A bit for each device whose process may have loaded it.
    devices: AtomicU64,
    pub is_unregistered: AtomicBool,
}

impl Image {
    fn new(bytes: Option<ArenaBuffer>, core: Core) -> Arc<Self> {
        let (devices, is_unregistered) = Default::default();
        Arc::new(Self { serial: next_serial(), bytes, core, devices, is_unregistered })
    }

    #[inline]
    fn is_used_on(&self, device: u32) -> bool {
        self.devices.load(Relaxed) >> device & 1 != 0
    }

    #[inline]
    pub fn note_use(&self, device: u32) {
        if !self.is_used_on(device) {
            self.devices.fetch_or(1 << device, Relaxed);
        }
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let header = LaunchHeader { serial: self.serial, ..LaunchHeader::default() };
        for device in (0..64).filter(|&device| self.is_used_on(device)) {
            // SAFETY: a header has no padding.
            let node = Node::new(Kind::Chip(device), unsafe { bytes_of(&header) });
            // At worst the library stays loaded.
            let _ = engine().submit(node);
        }
    }
}

pub struct Kernel {
    pub serial: u32,
    pub name: String,
    pub image: Arc<Image>,
    pub location: ArenaBuffer,
}

impl Kernel {
    fn new(image: &Arc<Image>, symbol: &CStr, library: &CStr) -> Result<Arc<Self>> {
        let (address, bytes) = image.bytes.as_ref().map_or((0, 0), |it| (it.address, it.bytes));
        let (binary, mappings) = (image.serial as usize, mapping_table()?.address());
        let location = KernelLocation { binary, image: address, image_bytes: bytes, mappings };
        // SAFETY: a location has no padding.
        let location = unsafe { bytes_of(&location) };
        let parts = [location, symbol.to_bytes_with_nul(), library.to_bytes_with_nul()];
        let kernel = Arc::new(Self {
            serial: next_serial(),
            name: symbol.to_string_lossy().into_owned(),
            image: image.clone(),
            location: ArenaBuffer::copy_of(&parts)?,
        });
        lock(&KERNELS).insert(kernel.serial, Arc::downgrade(&kernel));
        Ok(kernel)
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        lock(&KERNELS).remove(&self.serial);
    }
}

/// By serial, unregistered ones too.
static KERNELS: PerProcess<Mutex<FxHashMap<u32, Weak<Kernel>>>> = PerProcess::new();

pub fn kernel_numbered(serial: u32) -> Option<Arc<Kernel>> {
    lock(&KERNELS).get(&serial)?.upgrade()
}

pub struct Binary {
    pub device: u32,
    image: Arc<Image>,
    /// The functions that it exports.
    symbols: Vec<CString>,
    by_key: FxHashMap<u64, Arc<Kernel>>,
}

#[derive(Default)]
struct Registry {
    by_stub: FxHashMap<usize, Arc<Kernel>>,
    stubs: BTreeMap<CString, usize>,
    /// AI CPU kernels, by library and symbol.
    by_library: BTreeMap<(CString, CString), Arc<Kernel>>,
}

/// The kernels that can be launched without the handle of a binary.
#[derive(Default)]
pub struct Functions(Mutex<Registry>);

fn ascend_binary() -> crate::error::Error {
    error!(
        FEATURE_NOT_SUPPORT,
        "this is an Ascend binary, which the CPU device cannot run: its kernels are shared \
         objects of the host (see distworker/cpu_kernel.h)"
    )
}

fn exported_functions(bytes: &[u8]) -> Result<Vec<CString>> {
    let machine = bytes.get(18..20).filter(|_| bytes.starts_with(b"\x7fELF"));
    if machine == Some(&EM_ASCEND.to_le_bytes()) {
        return Err(ascend_binary());
    }
    let damaged = |cause| error!(PARAM_INVALID, "the binary is no sound ELF file: {cause}");
    let file = ElfBytes::<AnyEndian>::minimal_parse(bytes).map_err(damaged)?;
    let machine = file.ehdr.e_machine;
    ensure!(
        machine == HOST,
        FEATURE_NOT_SUPPORT,
        "the binary is for ELF machine {machine:#x}; the CPU device runs only the host's code, and \
         no Ascend binary"
    );
    let is_shared = file.ehdr.e_type == ET_DYN;
    ensure!(is_shared, PARAM_INVALID, "the binary is no shared object: link it with -shared -fPIC");
    let Some((symbols, names)) = file.dynamic_symbol_table().map_err(damaged)? else {
        return Ok(Vec::new());
    };
    let functions = symbols.iter().filter(|it| !it.is_undefined() && it.st_symtype() == STT_FUNC);
    let names = functions.map(|it| names.get_raw(it.st_name as usize).map_err(damaged));
    names.map(|name| Ok(CString::new(name?).unwrap_or_default())).collect()
}

/// With `by_key`, functions called `name_<number>` can be launched by that number.
pub fn load(magic: u32, bytes: &[u8], device: u32, by_key: bool) -> Result<Binary> {
    use cann::*;
    let core = match magic {
        RT_DEV_BINARY_MAGIC_ELF
        | RT_DEV_BINARY_MAGIC_ELF_AICUBE
        | RT_DEV_BINARY_MAGIC_ELF_AICUBE_OLD => Core::Cube,
        RT_DEV_BINARY_MAGIC_ELF_AIVEC => Core::Vector,
        RT_DEV_BINARY_MAGIC_ELF_AICPU => Core::Cpu,
        RT_DEV_BINARY_MAGIC_PLAIN..=RT_DEV_BINARY_MAGIC_PLAIN_AIVEC => return Err(ascend_binary()),
        _ => return Err(error!(PARAM_INVALID, "the magic {magic:#x} is unknown")),
    };
    let symbols = exported_functions(bytes)?;
    let image = Image::new(Some(ArenaBuffer::copy_of(&[bytes])?), core);
    let mut kernels = FxHashMap::<u64, Arc<Kernel>>::default();
    for symbol in symbols.iter().filter(|_| by_key) {
        let name = symbol.to_string_lossy();
        let Some(key) = name.rsplit_once('_').and_then(|(_, key)| key.parse().ok()) else {
            continue;
        };
        if let Some(other) = kernels.insert(key, Kernel::new(&image, symbol, c"")?) {
            let other = &other.name;
            return Err(error!(KERNEL_DUPLICATE, "{name} and {other} have the same tiling key"));
        }
    }
    Ok(Binary { device, image, symbols, by_key: kernels })
}

impl Binary {
    pub fn is_used_on(&self, device: u32) -> bool {
        self.image.is_used_on(device)
    }

    pub fn kernel(&self, key: u64) -> Result<Arc<Kernel>> {
        self.by_key.get(&key).cloned().ok_or_else(|| {
            error!(KERNEL_LOOKUP, "rtRegisterAllKernel found no function NAME_{key} in the binary")
        })
    }
}

impl Functions {
    /// Drops the stubs of `binary` and their names, and gives all its kernels.
    pub fn remove_all_of(&self, binary: &Binary) -> Arc<[Arc<Kernel>]> {
        binary.image.is_unregistered.store(true, Relaxed);
        let Registry { by_stub, stubs, .. } = &mut *lock(&self.0);
        let is_own = |_: &usize, it: &mut Arc<Kernel>| Arc::ptr_eq(&it.image, &binary.image);
        let own = by_stub.extract_if(is_own).map(|(_, kernel)| kernel);
        let kernels: Arc<[_]> = own.chain(binary.by_key.values().cloned()).collect();
        stubs.retain(|_, stub| by_stub.contains_key(stub));
        kernels
    }

    pub fn register(&self, binary: &Binary, stub: usize, name: &CStr, symbol: &CStr) -> Result<()> {
        ensure!(stub != 0, PARAM_INVALID, "the stub is null");
        let is_exported = binary.symbols.iter().any(|exported| **exported == *symbol);
        ensure!(is_exported, KERNEL_LOOKUP, "the binary exports no function {symbol:?}");
        let kernel = Kernel::new(&binary.image, symbol, c"")?;
        let mut functions = lock(&self.0);
        let is_new = !functions.by_stub.contains_key(&stub) && !functions.stubs.contains_key(name);
        ensure!(is_new, KERNEL_DUPLICATE, "the stub {stub:#x} or its name {name:?} is registered");
        functions.stubs.insert(name.into(), stub);
        functions.by_stub.insert(stub, kernel);
        Ok(())
    }

    pub fn stub_named(&self, name: &CStr) -> Result<usize> {
        let stub = lock(&self.0).stubs.get(name).copied();
        stub.ok_or_else(|| error!(KERNEL_LOOKUP, "no function is registered as {name:?}"))
    }

    #[inline]
    pub fn kernel_of(&self, stub: usize) -> Result<Arc<Kernel>> {
        ensure!(stub != 0, PARAM_INVALID, "the stub is null");
        let kernel = lock(&self.0).by_stub.get(&stub).cloned();
        kernel.ok_or_else(|| {
            error!(KERNEL_LOOKUP, "no function is registered for the stub {stub:#x}")
        })
    }

    /// The function `symbol` of a library that the chip finds as `dlopen` does.
    pub fn cpu_kernel(&self, library: &CStr, symbol: &CStr) -> Result<Arc<Kernel>> {
        ensure!(!library.is_empty(), PARAM_INVALID, "the library's name is empty");
        let key = (library.to_owned(), symbol.to_owned());
        if let Some(kernel) = lock(&self.0).by_library.get(&key) {
            return Ok(kernel.clone());
        }
        let kernel = Kernel::new(&Image::new(None, Core::Cpu), symbol, library)?;
        let _raced = lock(&self.0).by_library.insert(key, kernel.clone());
        Ok(kernel)
    }
}
