//! All the uses of one task: looked up first, when an error still changes nothing, and entered later.
//!
//! Most tasks name only shapes of one piece. Those are entered with no second look at the shape.

use super::pieces::Link;
use super::stored::Outline;
use super::{Depend, Joins, Progress, ShapeId, TaskRef, Tracker};
use crate::call::{Access, Arg};

#[derive(Clone, Copy)]
struct Entry {
    /// Its one piece, if the footprint `is_direct`.
    link: Link,
    shape: ShapeId,
    access: u32,
}

const IN: u32 = Access::In as u32;
const OUT: u32 = Access::Out as u32;
const IN_OUT: u32 = Access::InOut as u32;

/// The uses of the task that is being added.
#[derive(Default)]
pub(crate) struct Footprint {
    entries: Vec<Entry>,
    is_direct: bool,
    /// If it is direct: the most tasks that entering it can give.
    most: usize,
}

impl Footprint {
    /// The most tasks that [`Tracker::enter_direct`] gives; `None` if that cannot be used.
    #[inline(always)]
    pub fn direct_bound(&self) -> Option<usize> {
        self.is_direct.then_some(self.most)
    }
}

impl Tracker {
    /// Makes `footprint` that of `args`. `check` sees each tile, with a word of its own that is
    /// kept with the shape: 0 at first, and untouched by `forget`.
    #[inline(never)]
    pub fn look_up<E>(
        &mut self,
        args: &[Arg],
        footprint: &mut Footprint,
        mut check: impl FnMut(&Outline, &mut u64) -> Result<(), E>,
    ) -> Result<(), E> {
        footprint.entries.clear();
        footprint.entries.reserve(args.len());
        (footprint.most, footprint.is_direct) = (args.len(), true);
        let start = footprint.entries.as_mut_ptr();
        let mut next = start;
        for arg in args {
            if arg.bytes == 0 {
                continue;
            }
            let (id, shape) = match arg.rows {
                _ if arg.is_box() => match self.shapes.intern_box(arg) {
                    Some(shape) => shape,
                    None => continue,
                },
                0 | 1 => self.shapes.intern(Outline::span(arg.ptr.addr(), arg.bytes)),
                rows => {
                    self.shapes.intern(Outline::rows(arg.ptr.addr(), arg.bytes, rows, arg.stride))
                }
            };
            check(&shape.outline, &mut shape.stamp)?;
            let link = match self.pieces.lone(&shape.links) {
                Some((link, _)) if arg.access == IN => link,
                Some((link, history)) => {
                    footprint.most += history.readers();
                    link
                }
                None => {
                    footprint.is_direct = false;
                    Link::NONE
                }
            };
            // SAFETY: there is room for an entry for each argument.
            unsafe {
                next.write(Entry { link, shape: id, access: arg.access });
                next = next.add(1);
            }
        }
        // SAFETY: that many have been written.
        unsafe { footprint.entries.set_len(next.offset_from_unsigned(start)) };
        if !footprint.is_direct {
            footprint.is_direct = self.resolve_new_shapes(footprint);
        }
        Ok(())
    }

    /// Finds the pieces of new shapes. True if every shape then has one.
    #[inline(never)]
    fn resolve_new_shapes(&mut self, footprint: &mut Footprint) -> bool {
        for entry in footprint.entries.iter().filter(|entry| entry.link == Link::NONE) {
            if self.shapes[entry.shape].links.len() > 1
                || !self.resolve(entry.shape, entry.access == IN)
            {
                return false;
            }
        }
        // Any piece may have been cut since it was looked at.
        footprint.most = footprint.entries.len();
        footprint.entries.iter_mut().all(|entry| {
            let lone = self.pieces.lone(&self.shapes[entry.shape].links);
            lone.map(|(link, history)| {
                entry.link = link;
                footprint.most += history.readers();
            })
            .is_some()
        })
    }

    /// Enters `task` as the user of a footprint that has a [`Footprint::direct_bound`]. `depend` may
    /// also be given `task` itself, and one whose `seq` is 0.
    #[inline(always)]
    pub fn enter_direct(
        &mut self,
        footprint: &Footprint,
        task: TaskRef,
        progress: &impl Progress,
        depend: &mut impl Depend,
    ) {
        let (mut rest, mut first_out) = (footprint.entries.iter(), None);
        while let (here, Some(entry)) = (rest.as_slice(), rest.next()) {
            let (history, load) = self.pieces.history(entry.link);
            match entry.access {
                IN => history.read_loosely(task, progress, load, depend),
                OUT => first_out = first_out.or(Some(here)),
                _ => history.write_loosely(task, true, depend),
            }
        }
        for entry in first_out.unwrap_or_default() {
            if entry.access == OUT {
                self.pieces.history(entry.link).0.write_loosely(task, false, depend);
            }
        }
    }

    /// Enters `task` as the user of any footprint.
    #[inline(never)]
    pub fn enter(
        &mut self,
        footprint: &Footprint,
        task: TaskRef,
        progress: &impl Progress,
        joins: &mut impl Joins,
        depend: &mut impl Depend,
    ) {
        // Reads first: they see what was there before this task, even if it overwrites that. So no
        // join that they make has this task among its members.
        let with = |access| footprint.entries.iter().filter(move |entry| entry.access == access);
        for entry in with(IN) {
            self.read(entry.shape, task, progress, joins, depend);
        }
        for entry in with(IN_OUT) {
            self.write(entry.shape, task, true, progress, joins, depend);
        }
        for entry in with(OUT) {
            self.write(entry.shape, task, false, progress, joins, depend);
        }
    }
}
