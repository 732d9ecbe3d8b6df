//! All the uses of one task: looked up first, when an error still changes nothing, and entered later.
//!
//! Most tasks name only shapes of one piece. Those are entered with no second look at the shape.

use super::pieces::Link;
use super::stored::Outline;
use super::{Depend, Joins, Progress, ShapeId, TaskRef, Tracker};
use crate::call::{Access, Arg};
use crate::graph::Membership;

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
    /// Once it has been entered: the sets that it has joined, in the order of its arguments.
    memberships: Vec<Membership>,
}

impl Footprint {
    /// Makes it that of a task without arguments.
    #[inline]
    pub fn clear(&mut self) {
        self.entries.clear();
        (self.most, self.is_direct) = (0, true);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn take_memberships(&mut self) -> impl Iterator<Item = Membership> {
        self.memberships.drain(..)
    }

    /// The most tasks that [`Tracker::enter_direct`] gives; `None` if that cannot be used.
    #[inline]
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
        (footprint.most, footprint.is_direct) = (args.len(), self.sets.is_none());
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
                Some((link, history)) if arg.access <= IN_OUT => {
                    footprint.most += history.readers();
                    link
                }
                _ => {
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
        if !footprint.is_direct && self.sets.is_none() {
            footprint.is_direct = self.resolve_new_shapes(footprint);
        }
        Ok(())
    }

    /// Finds the pieces of new shapes. True if every shape then has one.
    #[inline(never)]
    fn resolve_new_shapes(&mut self, footprint: &mut Footprint) -> bool {
        for entry in footprint.entries.iter().filter(|entry| entry.link == Link::NONE) {
            if entry.access > IN_OUT
                || self.shapes[entry.shape].links.len() > 1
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
        footprint: &mut Footprint,
        task: TaskRef,
        progress: &impl Progress,
        joins: &mut impl Joins,
        depend: &mut impl Depend,
    ) {
        // Reads first: they see what was there before this task, even if it overwrites that. So no
        // join that they make has this task among its members.
        let Footprint { entries, memberships, .. } = footprint;
        let with = |access| entries.iter().filter(move |entry| entry.access == access);
        self.enter_resolved(task, (progress, joins, depend), |this, progress, joins, depend| {
            with(IN).for_each(|entry| this.read(entry.shape, task, progress, joins, depend));
        });
        memberships.clear();
        for (number, entry) in entries.iter().enumerate().filter(|(_, it)| it.access > IN_OUT) {
            let update = (entry.shape, entry.access, number);
            memberships.push(self.update(update, task, (progress, joins, depend)));
        }
        // A write does not follow a writer with its own `seq`, so it would leave a new set open.
        if !memberships.is_empty() && self.sets.as_ref().is_some_and(|it| it.was_opened_by(task)) {
            for entry in with(IN_OUT).chain(with(OUT)) {
                let tile = self.shapes.open(entry.shape).0;
                self.close_sets(tile);
            }
        }
        self.enter_resolved(task, (progress, joins, depend), |this, progress, joins, depend| {
            with(IN_OUT).for_each(|it| this.write(it.shape, task, true, progress, joins, depend));
            with(OUT).for_each(|it| this.write(it.shape, task, false, progress, joins, depend));
        });
    }
}
