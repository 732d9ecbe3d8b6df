//! Parallel loops.

/// The index range of a loop, and how its arguments are sliced. Nothing here is kept.
#[repr(C)]
pub struct DistLoop {
    /// `sizeof(DistLoop)`.
    pub size: usize,
    /// The first index.
    pub begin: i64,
    /// The index after the last: at least `begin`.
    pub end: i64,
    /// Each chunk but the last has a multiple of this many indices. Default: 1.
    pub grain: u64,
    /// NULL, or for each of the task's arguments the bytes from the slice of one index to that of
    /// the next. The slice of `begin` starts at `ptr`. With 0, every chunk is given all of it.
    ///
    /// A multiple of the stride of a tile's rows or of a box's dimension slices along that; any
    /// other step slices each row. What is left over along it is a halo, which every slice has at
    /// its end. An argument that is written can have none.
    pub steps: *const usize,
}
