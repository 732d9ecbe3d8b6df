//! Naming tasks by the source lines that submit them.
//!
//! Each line gets a callable of its own, with the function of an earlier one. Errors, dumps and traces
//! then need nothing special, and neither do children and hosts, which take it for that earlier one.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use rustc_hash::FxHashMap;

use super::registry::{CallableId, Registry};
use crate::Result;
use crate::sync::Mutex;

/// The size of the cache, and how many of its entries a site may use. A site that finds them all
/// taken still works, through the map.
const CACHE_ENTRIES: usize = 2048;
const PROBES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
struct Site {
    /// The address of the file's name.
    file: usize,
    line: u32,
    callable: CallableId,
}

/// A site and the callable that is named after it.
type Entry = OnceLock<(Site, CallableId)>;

/// The callables that have been made for source lines.
#[derive(Default)]
pub(super) struct CallSites {
    /// Every submit of a wrapper looks here, with no lock. An entry never changes.
    cache: OnceLock<Box<[Entry; CACHE_ENTRIES]>>,
    by_name: Mutex<FxHashMap<(CallableId, String), CallableId>>,
}

impl Site {
    #[inline]
    fn entries(self) -> impl Iterator<Item = usize> {
        // The lines of one file spread out, and never collide unless they are far apart.
        let first = self.file.wrapping_add(self.line as usize * 9);
        (0..PROBES).map(move |probe| first.wrapping_add(probe) % CACHE_ENTRIES)
    }
}

impl Registry {
    /// What [`Registry::callable_at`] has given for the same arguments, if that is in the cache.
    #[inline]
    pub(crate) fn cached_callable_at(
        &self,
        callable: CallableId,
        file: *const c_char,
        line: u32,
    ) -> Option<CallableId> {
        let (site, cache) = (Site { file: file.addr(), line, callable }, self.sites.cache.get()?);
        let mut entries = site.entries().map_while(|index| cache[index].get());
        entries.find(|entry| entry.0 == site).map(|entry| entry.1)
    }

    /// A callable with the function of `callable`, that is named after `file` and `line`.
    #[cold]
    pub(crate) fn callable_at(
        &self,
        callable: CallableId,
        file: &CStr,
        line: u32,
    ) -> Result<CallableId> {
        self.life.check_usable()?;
        let (original, path) = (self.callable(callable)?, file.to_string_lossy());
        let key = (callable, format!("{}:{line}", path.rsplit('/').next().unwrap_or_default()));
        let mut by_name = self.sites.by_name.lock();
        let named = match by_name.get(&key) {
            Some(&named) => named,
            None => self.add_callable(&key.1, original.function, original.symbol.clone(), None)?,
        };
        self.alias(named, original)?;
        by_name.insert(key, named);

        let site = Site { file: file.as_ptr().addr(), line, callable };
        let empty = || vec![OnceLock::new(); CACHE_ENTRIES].try_into().ok().expect("its length");
        let cache = self.sites.cache.get_or_init(empty);
        site.entries().any(|index| cache[index].get_or_init(|| (site, named)).0 == site);
        Ok(named)
    }
}
