//! The shared memory that holds the doorbell, the children's progress, the mailboxes, the rank slots
//! of group tasks, the table of plug-ins and the links to the chips' devices.

use std::ops::{Deref, Range};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::Symbol;
use super::plugins::PluginTable;
use crate::collective::RankSlots;
use crate::error::{Error, Result};
use crate::exec::mailbox::{Doorbell, Mailbox, Peers, Progress};
use crate::limits::MAX_WORKERS;
use crate::memory::device::Link;
use crate::os::Region;
use crate::sync::Mutex;

/// The pages at the start of the region, to which every child can write.
#[repr(C)]
struct Header {
    doorbell: Doorbell,
    /// By child. There may be the most chips and the most sub workers.
    progress: [Progress; 2 * MAX_WORKERS as usize],
}

/// The header, then the mailboxes, a rank slot for each child, the plug-ins,
/// and a link for each chip. The chips are the first children.
pub(crate) struct ControlRegion {
    region: Region,
    /// Whether each mailbox may hold anything but zeros.
    used: Box<[AtomicBool]>,
    /// How many groups have been given rank slots.
    groups: AtomicU64,
    /// `None` if there are no children.
    plugins: Option<Mutex<PluginTable>>,
}

pub(super) fn offset(index: usize) -> usize {
    size_of::<Header>().next_multiple_of(Region::ALIGNMENT) + index * size_of::<Mailbox>()
}

/// The offsets of the group tasks' area in a control region with `n` mailboxes. It is empty for a
/// single child, which is never in a group.
fn rank_slot_offsets(n: usize) -> Range<usize> {
    let start = offset(n).next_multiple_of(Region::ALIGNMENT);
    start..start + RankSlots::bytes(if n > 1 { n } else { 0 })
}

/// The offset of the link of chip `index`, in a control region with `n` mailboxes.
fn link_offset(index: usize, n: usize) -> usize {
    let pages = |bytes: usize| bytes.next_multiple_of(Region::ALIGNMENT);
    let for_plugins = if n == 0 { 0 } else { PluginTable::BYTES };
    pages(plugins_offset(n) + for_plugins) + index * pages(size_of::<Link>())
}

/// # Safety
/// A control region with `n` mailboxes, and a link for chip `index`, lies at `start` for as long as
/// the result is used.
pub(super) unsafe fn link_at<'a>(start: usize, index: usize, n: usize) -> &'a Link {
    // SAFETY: the caller's promise, and a link is valid with any bytes.
    unsafe { &*ptr::with_exposed_provenance(start + link_offset(index, n)) }
}

/// # Safety
/// A control region with `n` mailboxes lies at `start` for as long as the result is used.
pub(super) unsafe fn rank_slots_at(start: usize, n: usize) -> RankSlots {
    let offsets = rank_slot_offsets(n);
    // SAFETY: the caller's promise.
    unsafe { RankSlots::at(start + offsets.start..start + offsets.end) }
}

fn plugins_offset(n: usize) -> usize {
    rank_slot_offsets(n).end.next_multiple_of(Region::ALIGNMENT)
}

/// # Safety
/// As for [`rank_slots_at`], and `n` is not 0.
pub(super) unsafe fn plugins_at(start: usize, n: usize) -> PluginTable {
    // SAFETY: the caller's promise.
    unsafe { PluginTable::at(start + plugins_offset(n)) }
}

impl ControlRegion {
    /// For `n` children, of which the first `chips` are chips.
    pub(crate) fn new(n: usize, chips: usize) -> Result<Arc<Self>> {
        let region = Region::new("mailboxes", link_offset(chips, n))?;
        // SAFETY: the region is kept beside the table.
        let plugins =
            (n != 0).then(|| Mutex::new(unsafe { plugins_at(region.addresses().start, n) }));
        let used = (0..n).map(|_| AtomicBool::new(false)).collect();
        Ok(Arc::new(Self { region, used, groups: AtomicU64::new(0), plugins }))
    }

    /// Lets every child, now or later, run `symbol` as callable `id`.
    pub(crate) fn add_plugin(&self, id: u32, symbol: &Symbol) -> Result<()> {
        self.plugins.as_ref().map_or(Ok(()), |table| table.lock().push(id, symbol))
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the region starts with a header, which is all atomics and valid with any bytes.
        unsafe { &*self.region.start().cast() }
    }

    #[inline]
    pub(crate) fn doorbell(&self) -> &Doorbell {
        &self.header().doorbell
    }

    /// By child.
    pub(crate) fn progress(&self) -> &[Progress] {
        &self.header().progress
    }

    /// A function that rings the doorbell.
    pub(crate) fn alarm(self: &Arc<Self>) -> Box<dyn Fn() + Send + Sync> {
        let control = self.clone();
        Box::new(move || control.doorbell().ring())
    }

    pub(crate) fn mailbox(&self, index: usize) -> &Mailbox {
        assert!(index < self.mailboxes());
        // SAFETY: the region has that mailbox, which is aligned and valid with any bytes.
        unsafe { &*self.region.start().add(offset(index)).cast() }
    }

    /// Zeroes mailbox `index` and returns it. No child may be using it.
    pub(crate) fn reset_mailbox(self: &Arc<Self>, index: usize) -> MailboxRef {
        if self.used[index].swap(true, Relaxed) {
            // SAFETY: a mailbox is all atomics, so an older reference sees nothing worse than a
            // corrupt ring.
            unsafe { self.region.discard(offset(index)..offset(index + 1)) };
        }
        MailboxRef { mailbox: self.mailbox(index), _control: Arc::clone(self) }
    }

    /// Gives these `children`, which are idle, the rank slots of the members of a new group.
    pub(crate) fn assign_group(&self, children: impl Iterator<Item = usize>) {
        // SAFETY: `self.region` was made for this many mailboxes.
        let rank_slots =
            unsafe { rank_slots_at(self.region.start().expose_provenance(), self.mailboxes()) };
        rank_slots.assign(self.groups.fetch_add(1, Relaxed), children);
    }

    pub(crate) fn link(&self, chip: usize) -> &Link {
        assert!(link_offset(chip + 1, self.mailboxes()) <= self.region.len());
        // SAFETY: the region has that link, and stays mapped.
        unsafe { link_at(self.region.start().expose_provenance(), chip, self.mailboxes()) }
    }

    pub(super) fn mailboxes(&self) -> usize {
        self.used.len()
    }

    pub(crate) fn region(&self) -> &Region {
        &self.region
    }
}

/// A mailbox, which keeps its memory mapped.
pub(crate) struct MailboxRef {
    mailbox: *const Mailbox,
    _control: Arc<ControlRegion>,
}

// SAFETY: it stands for a `&Mailbox`, and a mailbox is all atomics.
unsafe impl Send for MailboxRef {}
// SAFETY: as above.
unsafe impl Sync for MailboxRef {}

impl Deref for MailboxRef {
    type Target = Mailbox;

    #[inline]
    fn deref(&self) -> &Mailbox {
        // SAFETY: the memory is aligned, mapped while we hold the control region, and valid with
        // any bytes.
        unsafe { &*self.mailbox }
    }
}

/// Returns a child's own mailbox, the doorbell and all children's progress, in the control region at
/// `addresses`. The rest of the `n` mailboxes, and the links of other chips, become inaccessible to
/// this process.
///
/// # Safety
/// The control region must stay mapped for good, and this process must use no other mailbox.
pub(super) unsafe fn attach_child(
    addresses: &Range<usize>,
    index: usize,
    n: usize,
) -> Result<(&'static Mailbox, &'static Doorbell, Peers<'static>)> {
    let start = ptr::with_exposed_provenance_mut::<u8>(addresses.start);
    // SAFETY: the caller's promise; the offsets are those of `ControlRegion`.
    unsafe {
        let link = |index| link_offset(index, n).min(addresses.len());
        let mailboxes = [offset(0)..offset(index), offset(index + 1)..rank_slot_offsets(n).start];
        let links = [link(0)..link(index), link(index + 1)..addresses.len()];
        for others in mailboxes.into_iter().chain(links) {
            if !others.is_empty()
                && libc::mprotect(start.add(others.start).cast(), others.len(), libc::PROT_NONE)
                    != 0
            {
                let cause = std::io::Error::last_os_error();
                return Err(Error::system("protect the other mailboxes", cause));
            }
        }
        let Header { doorbell, progress } = &*start.cast();
        Ok((&*start.add(offset(index)).cast(), doorbell, Peers { all: &progress[..n], own: index }))
    }
}
