//! The engine's own callables.

/// One of them. Their ids are far above those of registered ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Builtin {
    /// Runs a PTO callable on a chip.
    Job,
    /// One task of a callable's graph, on platform `cpu`.
    Kernel,
    /// Hands payloads to executors.
    Relay,
    /// The start and the end of a level 2 worker's chip.
    Open,
    Close,
    /// A collective that is a node of the graph.
    Collective,
    /// Combines the private copies of a reduction into its target.
    Combine,
}

impl Builtin {
    pub(crate) const ALL: [Self; 7] = [
        Self::Job,
        Self::Kernel,
        Self::Relay,
        Self::Open,
        Self::Close,
        Self::Collective,
        Self::Combine,
    ];

    pub(crate) const fn id(self) -> u32 {
        (1 << 31) + self as u32
    }

    pub(crate) fn of(id: u32) -> Option<Self> {
        Self::ALL.get(id.wrapping_sub(Self::Job.id()) as usize).copied()
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Job => "PTO callable",
            Self::Kernel => "PTO kernel",
            Self::Relay => "payload",
            Self::Open => "chip start",
            Self::Close => "chip stop",
            Self::Collective => "collective",
            Self::Combine => "combine",
        }
    }
}
