//! Writes a trace to files.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{self, Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::sys::resource::{Resource, getrlimit};

use super::critical::CriticalPath;
use super::excerpt::{Excerpt, Names};
use super::recorder::{Recording, Tracer};
use super::timeline::Timeline;
use super::{chrome, dot, summary};
use crate::call::Place;
use crate::error::{Error, Result};
use crate::log;

/// The forms in which a trace is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TraceFormat {
    /// Chrome trace JSON, for Perfetto: a lane per worker, and an arrow per dependency.
    Chrome,
    /// The task graph, for Graphviz.
    Dot,
    /// A page of text: the critical path, time by callable, and each worker's idle share.
    Summary,
}

impl Tracer {
    /// Starts if `DISTWORKER_TRACE` holds a prefix, and gives the one for [`Trace::write_all`]. It
    /// is absolute, since the host may change directory, and differs for each worker of a process.
    pub(crate) fn start_from_environment(&self) -> Option<PathBuf> {
        static WORKERS: AtomicU64 = AtomicU64::new(0);
        let mut prefix = std::env::var_os("DISTWORKER_TRACE").filter(|text| !text.is_empty())?;
        if let Err(error) = self.start(None) {
            log::error!("DISTWORKER_TRACE is ignored: {error}");
            return None;
        }
        // A worker inside a child of another must not overwrite the host's files.
        let process = std::fs::read_to_string("/proc/self/comm").unwrap_or_default();
        if process.starts_with("dw-") {
            prefix.push(format!("-{}-{}", process.trim_end(), std::process::id()));
        }
        let number = WORKERS.fetch_add(1, Relaxed) + 1;
        if number > 1 {
            prefix.push(format!("-{number}"));
        }
        Some(path::absolute(&prefix).unwrap_or_else(|_| prefix.into()))
    }
}

/// All that a worker and its hosts have recorded.
pub(crate) struct Trace {
    recording: Recording,
    /// Every lane, the idle ones too.
    workers: Vec<Place>,
    names: Names,
}

impl Trace {
    pub(crate) fn new(parts: Vec<Excerpt>, mut names: Names) -> Self {
        names.extend(parts.iter().flat_map(|part| part.names.clone()));
        let (recording, workers) = Excerpt::join(parts);
        Self { recording, workers, names }
    }

    pub(crate) fn write(self, format: TraceFormat, path: &Path) -> Result<()> {
        let timeline = Timeline::new(self.recording, &self.names, &self.workers);
        write_file(format, path, &timeline, &CriticalPath::of(&timeline))
    }

    /// Writes `PREFIX.txt`, `PREFIX.dot` and `PREFIX.json`. Tries all, and gives the first error.
    pub(crate) fn write_all(self, prefix: &Path) -> Result<()> {
        let timeline = Timeline::new(self.recording, &self.names, &self.workers);
        let critical = CriticalPath::of(&timeline);
        let files = [
            (TraceFormat::Summary, ".txt"),
            (TraceFormat::Dot, ".dot"),
            (TraceFormat::Chrome, ".json"),
        ];
        let results = files.map(|(format, suffix)| {
            let mut path = prefix.as_os_str().to_owned();
            path.push(suffix);
            write_file(format, path.as_ref(), &timeline, &critical)
        });
        results.into_iter().collect()
    }
}

fn write_file(
    format: TraceFormat,
    path: &Path,
    timeline: &Timeline<'_>,
    critical: &CriticalPath,
) -> Result<()> {
    let attempt = || {
        let mut out = BufWriter::with_capacity(1 << 18, LimitedFile::create(path)?);
        match format {
            TraceFormat::Chrome => chrome::write(&mut out, timeline, critical),
            TraceFormat::Dot => dot::write(&mut out, timeline, critical),
            TraceFormat::Summary => summary::write(&mut out, timeline, critical),
        }?;
        out.flush()
    };
    attempt().map_err(|cause| {
        Error::system(format_args!("write the trace to {}", path.display()), cause)
    })
}

/// A file that refuses to pass `RLIMIT_FSIZE`, where the kernel would kill the host with SIGXFSZ.
struct LimitedFile {
    file: File,
    room: u64,
}

impl LimitedFile {
    fn create(path: &Path) -> io::Result<Self> {
        let file = File::create(path)?;
        let limit = getrlimit(Resource::RLIMIT_FSIZE).map_or(u64::MAX, |(soft, _)| soft);
        let room = if file.metadata()?.is_file() { limit } else { u64::MAX };
        Ok(Self { file, room })
    }
}

impl Write for LimitedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() as u64 > self.room {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        self.file.write(bytes).inspect(|&written| self.room -= written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
