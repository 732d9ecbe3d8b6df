//! The platforms, and where a PTO install keeps their files.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::host_runtime::{HostRuntime, too_new};
use super::{Payload, StartEngine};
use crate::error::{ensure, error};
use crate::{Result, os};

const ROOT_VARIABLE: &str = "DISTWORKER_PTO_ROOT";
/// The runtime whose callables platform `cpu` can run.
const HOST_BUILD_GRAPH: &str = "host_build_graph";

/// A PTO host runtime, file by file. These are no `PathBuf`s, since serde refuses one that is not UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PtoFiles {
    /// `libhost_runtime.so`.
    pub host: OsString,
    /// `libaicpu_kernel.so`.
    pub aicpu: OsString,
    /// `libaicore_kernel.so`, or on hardware `aicore_kernel.o`.
    pub aicore: OsString,
    /// `libcpu_sim_context.so`, for a simulator.
    pub sim_context: Option<OsString>,
}

/// How to make a chip.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Recipe {
    Cpu {
        threads: u32,
        /// A program that receives a recipe puts its own function here.
        #[serde(skip, default = "no_engine")]
        start_engine: StartEngine,
    },
    Pto(PtoFiles),
}

fn no_engine() -> StartEngine {
    |_| Err(error!(Internal, "the chip's recipe names no engine"))
}

struct Architecture {
    name: &'static str,
    most_blocks: i32,
    most_threads: i32,
}

/// The architecture of a PTO platform, and whether it is simulated.
fn architecture(platform: &str) -> Option<(&'static Architecture, bool)> {
    static ALL: [Architecture; 2] = [
        Architecture { name: "a2a3", most_blocks: 24, most_threads: 4 },
        Architecture { name: "a5", most_blocks: 36, most_threads: 7 },
    ];
    let name = platform.strip_suffix("sim").unwrap_or(platform);
    Some((ALL.iter().find(|known| known.name == name)?, name != platform))
}

/// What a worker's configuration says of its chips.
pub(crate) struct Platform<'a> {
    pub(crate) name: &'a str,
    pub(crate) runtime: Option<&'a str>,
    pub(crate) pto_root: Option<&'a Path>,
    pub(crate) pto_files: Option<&'a PtoFiles>,
    pub(crate) num_devices: usize,
    pub(crate) num_threads: Option<u32>,
    pub(crate) start_engine: StartEngine,
}

impl Platform<'_> {
    fn runtime(&self) -> &str {
        self.runtime.unwrap_or(HOST_BUILD_GRAPH)
    }

    /// Whether callables run on the engine's threads.
    pub(crate) fn is_cpu(&self) -> bool {
        self.name == "cpu" && self.pto_files.is_none()
    }

    /// Checks the names, and looks for no file.
    pub(crate) fn check(&self) -> Result<()> {
        let (platform, runtime) = (self.name, self.runtime());
        ensure!(
            platform == "cpu" || architecture(platform).is_some(),
            "`platform` is {platform:?}; the platforms are cpu, a2a3, a2a3sim, a5 and a5sim"
        );
        if self.is_cpu() && runtime != HOST_BUILD_GRAPH {
            return Err(error!(
                Unsupported,
                "platform cpu runs {HOST_BUILD_GRAPH} only; for the runtime {runtime:?} use a PTO \
             platform, such as a2a3sim"
            ));
        }
        Ok(())
    }

    /// Refuses the numbers of blocks and threads that the platform's runtime cannot work with.
    pub(crate) fn check_launch(&self, payload: &Payload) -> Result<()> {
        let Some((architecture, _)) = architecture(self.name) else { return Ok(()) };
        let (platform, runtime, (blocks, threads)) = (self.name, self.runtime(), payload.launch());
        let limits = [
            ("block_dim", blocks, architecture.most_blocks),
            ("aicpu_thread_num", threads, architecture.most_threads),
        ];
        for (name, value, most) in limits {
            ensure!(
                (1..=most).contains(&value),
                "`{name}` is {value}; on {platform} it is 1 to {most}"
            );
        }
        let schedulers = match runtime {
            HOST_BUILD_GRAPH => threads,
            "tensormap_and_ringbuffer" | "aicpu_build_graph" => (threads - 1).max(1),
            _ => 1,
        };
        ensure!(
            blocks % schedulers == 0,
            "`block_dim` is {blocks}; with `aicpu_thread_num` {threads}, {runtime} needs a multiple of \
         {schedulers}"
        );
        Ok(())
    }

    /// Whether chips could start. It loads a PTO host runtime into this process, but binds no device.
    pub(crate) fn probe(&self) -> Result<()> {
        self.check()?;
        match self.recipe()? {
            Recipe::Cpu { .. } => Ok(()),
            Recipe::Pto(files) => HostRuntime::load(&files).map(drop),
        }
    }

    /// Finds what the chips need.
    pub(crate) fn recipe(&self) -> Result<Recipe> {
        if let Some(files) = self.pto_files {
            return Ok(Recipe::Pto(files.clone()));
        }
        let Some((architecture, is_simulated)) = architecture(self.name) else {
            let share = os::cpus().div_ceil(self.num_devices.max(1));
            let share = share.min(crate::limits::MAX_WORKERS as usize) as u32;
            return Ok(Recipe::Cpu {
                threads: self.num_threads.unwrap_or(share),
                start_engine: self.start_engine,
            });
        };
        let (platform, runtime) = (self.name, self.runtime());
        let variable = || std::env::var_os(ROOT_VARIABLE).filter(|root| !root.is_empty());
        let root = self.pto_root.map(Path::to_owned).or_else(|| variable().map(PathBuf::from));
        let root = root.map(|root| std::path::absolute(&root).unwrap_or(root));
        let variant = if is_simulated { "sim" } else { "onboard" };
        let base = root.as_deref().unwrap_or(Path::new("ROOT"));
        let base = base.join("build/lib").join(architecture.name).join(variant);
        let aicore = if is_simulated { "libaicore_kernel.so" } else { "aicore_kernel.o" };
        let file = |name| base.join(runtime).join(name).into();
        let files = PtoFiles {
            host: file("libhost_runtime.so"),
            aicpu: file("libaicpu_kernel.so"),
            aicore: file(aicore),
            sim_context: is_simulated.then(|| base.join("libcpu_sim_context.so").into()),
        };
        let Some(root) = root else {
            return Err(error!(
                Unsupported,
                "platform {platform} needs a PTO install, and none is named: set `pto_root` or \
                 {ROOT_VARIABLE} to the ROOT of a built simpler, which has {}",
                files.host.display()
            ));
        };
        let all = [&files.host, &files.aicpu, &files.aicore].into_iter().chain(&files.sim_context);
        let missing = all
            .map(Path::new)
            .filter(|file| !file.is_file())
            .map(|file| file.display().to_string());
        let missing = missing.collect::<Vec<_>>().join(", ");
        if missing.is_empty() {
            return Ok(Recipe::Pto(files));
        }
        if let Some(sign) = ["simpler_setup", "_assets"].iter().find(|it| root.join(it).is_dir()) {
            return Err(too_new(&root, &format!("it has {sign}, and lacks {missing}")));
        }
        Err(error!(
            Unsupported,
            "the PTO install at {} has no {runtime} runtime for platform {platform}: looked for \
             {missing}",
            root.display()
        ))
    }
}
