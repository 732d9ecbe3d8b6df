//! A [`ServerConfig`] as bytes, for a spawned fork server of the same version.

use std::ffi::{CString, OsString};
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::plan::{Callables, ChildSpec, ForkHooks, ServerConfig};
use super::symbol::Symbol;
use crate::chip::{PtoFiles, Recipe, StartEngine};
use crate::spin::SpinBudget;

/// Paths are `OsString`s here, since serde refuses a `PathBuf` that is not UTF-8.
#[derive(Serialize, Deserialize)]
struct Manifest {
    library: Option<OsString>,
    children: Vec<ChildSpec>,
    /// By callable, its library and its name there.
    symbols: Vec<Option<(OsString, CString)>>,
    hooks: [Option<u32>; 2],
    /// The mailboxes, the arena and the staging pool.
    regions: [Range<usize>; 3],
    spin_budget: u32,
    check_writes: bool,
    chip: Option<Chip>,
}

/// A [`Recipe`], without its function.
#[derive(Serialize, Deserialize)]
enum Chip {
    Cpu { threads: u32 },
    Pto { files: [OsString; 3], sim_context: Option<OsString> },
}

/// `library` is the host's `libdistworker.so`, if it has one.
pub(super) fn encode(config: &ServerConfig, library: Option<PathBuf>) -> Vec<u8> {
    let symbols = match &config.callables {
        Callables::Named(symbols) => &symbols[..],
        Callables::Inherited(_) => &[],
    };
    let symbol = |Symbol { library, name }| (library.into(), name);
    let manifest = Manifest {
        library: library.map(Into::into),
        children: config.children.clone(),
        symbols: symbols.iter().map(|it| it.clone().map(symbol)).collect(),
        hooks: [config.start_hook, config.stop_hook],
        regions: [&config.control, &config.arena, &config.staging].map(Range::clone),
        spin_budget: config.spin_budget.0,
        check_writes: config.check_writes,
        chip: config.chip.clone().map(|recipe| match recipe {
            Recipe::Cpu { threads, .. } => Chip::Cpu { threads },
            Recipe::Pto(PtoFiles { host, aicpu, aicore, sim_context }) => Chip::Pto {
                files: [host, aicpu, aicore].map(Into::into),
                sim_context: sim_context.map(Into::into),
            },
        }),
    };
    postcard::to_allocvec(&manifest).expect("every field has a known length")
}

/// `None` if `bytes` is cut short. What follows the manifest is ignored.
pub(super) fn decode(
    bytes: &[u8],
    start_engine: StartEngine,
) -> Option<(ServerConfig, Option<PathBuf>)> {
    let manifest: Manifest = postcard::from_bytes(bytes).ok()?;
    let ([start_hook, stop_hook], [control, arena, staging]) = (manifest.hooks, manifest.regions);
    let symbol = |(library, name): (OsString, _)| Symbol { library: library.into(), name };
    let symbols = manifest.symbols.into_iter().map(|it| it.map(symbol));
    let config = ServerConfig {
        hooks: ForkHooks::default(),
        children: manifest.children,
        callables: Callables::Named(symbols.collect()),
        start_hook,
        stop_hook,
        control,
        arena,
        staging,
        spin_budget: SpinBudget(manifest.spin_budget),
        check_writes: manifest.check_writes,
        chip: manifest.chip.map(|chip| match chip {
            Chip::Cpu { threads } => Recipe::Cpu { threads, start_engine },
            Chip::Pto { files, sim_context } => {
                let [host, aicpu, aicore] = files.map(Into::into);
                Recipe::Pto(PtoFiles {
                    host,
                    aicpu,
                    aicore,
                    sim_context: sim_context.map(Into::into),
                })
            }
        }),
    };
    Some((config, manifest.library.map(Into::into)))
}
