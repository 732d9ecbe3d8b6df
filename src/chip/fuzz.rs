//! The fuzz target for the reader of callables.

use super::ChipCallable;

/// A blob that is accepted has its parts in order inside it, and they build a blob that reads the
/// same.
pub(crate) fn read_callable(blob: &[u8]) {
    let Ok(read) = ChipCallable::read(blob) else { return };
    let ranges = parts(&read).flat_map(|(_, part)| [part.as_ptr(), part.as_ptr_range().end]);
    assert!(ranges.chain([read.bytes().as_ptr_range().end]).is_sorted());
    assert!(blob.starts_with(read.bytes()));
    assert!(ChipCallable::read(&blob[..read.bytes().len() - 1]).is_err());

    let built =
        ChipCallable::build(read.signature(), read.func_name(), read.binary(), read.kernels());
    let built = built.unwrap();
    let again = ChipCallable::read(&built).unwrap();
    assert!(parts(&again).eq(parts(&read)));
    assert_eq!(again.signature(), read.signature());
    assert_eq!(again.check_runnable().is_ok(), read.check_runnable().is_ok());
}

/// The name, the orchestration, and each kernel with its `func_id`.
fn parts<'a>(callable: &'a ChipCallable<'_>) -> impl Iterator<Item = (i32, &'a [u8])> {
    let kernels = callable.kernels().iter().map(|(id, kernel)| (*id, kernel.binary()));
    [(0, callable.func_name()), (0, callable.binary())].into_iter().chain(kernels)
}
