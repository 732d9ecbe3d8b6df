//! A [`Blueprint`] as bytes, for a spawned template of the same version.

use std::ffi::{CString, OsStr};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::plan::{Blueprint, Callables, ChildSpec, ForkHooks};
use super::symbol::Symbol;
use crate::bytes::{Reader, Writer};
use crate::chip::{Hire, PtoFiles, Recipe};
use crate::spin::Patience;

impl Writer {
    fn path(&mut self, path: &Path) {
        self.bytes(path.as_os_str().as_bytes());
    }
}

/// `library` is the host's `libdistworker.so`, if it has one.
pub(super) fn encode(blueprint: &Blueprint, library: Option<&Path>) -> Vec<u8> {
    let mut out = Writer(Vec::new());
    out.list(library.as_slice(), |out, library| out.bytes(library.as_os_str().as_bytes()));
    out.list(&blueprint.children, |out, ChildSpec { place, cpus }| {
        out.place(place);
        out.list(cpus, |out, &cpu| out.number(cpu as usize));
    });
    let symbols = match &blueprint.callables {
        Callables::Named(symbols) => &symbols[..],
        Callables::Inherited(_) => &[],
    };
    out.list(symbols, |out, symbol| {
        out.list(symbol.as_slice(), |out, symbol| {
            out.bytes(symbol.library.as_os_str().as_bytes());
            out.bytes(symbol.name.as_bytes());
        });
    });
    for hook in [blueprint.start_hook, blueprint.stop_hook] {
        out.list(hook.as_slice(), |out, &id| out.number(id as usize));
    }
    for range in [&blueprint.post, &blueprint.arena, &blueprint.staging] {
        out.number(range.start);
        out.number(range.end);
    }
    out.number(blueprint.patience.0 as usize);
    out.number(blueprint.check_writes.into());
    out.list(blueprint.chip.as_slice(), |out, recipe| match recipe {
        Recipe::Cpu { threads, .. } => out.number(*threads as usize),
        Recipe::Pto(PtoFiles { host, aicpu, aicore, sim_context }) => {
            out.number(0);
            [host, aicpu, aicore].into_iter().for_each(|path| out.path(path));
            out.list(sim_context.as_slice(), |out, path| out.path(path));
        }
    });
    out.0
}

impl Reader<'_> {
    fn range(&mut self) -> Option<Range<usize>> {
        Some(self.number()?..self.number()?)
    }

    fn child(&mut self) -> Option<ChildSpec> {
        Some(ChildSpec { place: self.place()?, cpus: self.list(Self::small)? })
    }

    fn path(&mut self) -> Option<std::path::PathBuf> {
        Some(OsStr::from_bytes(self.bytes()?).into())
    }

    fn recipe(&mut self, hire: Hire) -> Option<Recipe> {
        Some(match self.small()? {
            0 => Recipe::Pto(PtoFiles {
                host: self.path()?,
                aicpu: self.path()?,
                aicore: self.path()?,
                sim_context: self.list(Self::path)?.pop(),
            }),
            threads => Recipe::Cpu { threads, hire },
        })
    }

    fn symbol(&mut self) -> Option<Symbol> {
        let library = OsStr::from_bytes(self.bytes()?).into();
        Some(Symbol { library, name: CString::new(self.bytes()?).ok()? })
    }
}

/// `None` if `bytes` is cut short. What follows the manifest is ignored.
pub(super) fn decode(bytes: &[u8], hire: Hire) -> Option<(Blueprint, Option<&Path>)> {
    let mut from = Reader(bytes);
    let library = from.list(|from| Some(Path::new(OsStr::from_bytes(from.bytes()?))))?.pop();
    let blueprint = Blueprint {
        hooks: ForkHooks::default(),
        children: from.list(Reader::child)?,
        callables: Callables::Named(from.list(|from| Some(from.list(Reader::symbol)?.pop()))?),
        start_hook: from.list(Reader::small)?.pop(),
        stop_hook: from.list(Reader::small)?.pop(),
        post: from.range()?,
        arena: from.range()?,
        staging: from.range()?,
        patience: Patience(from.small()?),
        check_writes: from.number()? != 0,
        chip: from.list(|from| from.recipe(hire))?.pop(),
    };
    Some((blueprint, library))
}
