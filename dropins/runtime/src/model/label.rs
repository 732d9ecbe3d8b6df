//! Labels, and tables of them in device memory.
//!
//! Generations give a label different room in a table, and a jump is not told which. So an entry is
//! six bytes: the label's serial, and the distance to the next entry.

use crate::error::{Result, ensure};
use crate::handles::serial;
use crate::memory::Span;

pub const ENTRY_BYTES: usize = 6;

pub struct Label {
    /// The handles of the stream that it was made for, or 0 for any, and of its context.
    pub stream: usize,
    pub context: usize,
}

pub fn fill_table(labels: &[usize], address: usize, bytes: usize) -> Result<()> {
    let count = labels.len();
    let stride = (bytes / count).min(u16::MAX.into());
    ensure!(
        stride >= ENTRY_BYTES,
        PARAM_INVALID,
        "{bytes} bytes are too few for {count} labels, which take at least {ENTRY_BYTES} each"
    );
    let _table = Span::on_device(address, bytes, "the table")?;
    for (index, &label) in labels.iter().enumerate() {
        let ([a, b, c, d], [e, f]) = (serial(label).to_ne_bytes(), (stride as u16).to_ne_bytes());
        // SAFETY: the entry lies in the table, which is held.
        unsafe { ((address + index * stride) as *mut [u8; ENTRY_BYTES]).write([a, b, c, d, e, f]) };
    }
    Ok(())
}

/// The serial of the label at `index`.
pub fn look_up(table: &Span, index: u32) -> Result<u32> {
    let stride = usize::from(u16::from_ne_bytes(table.read(4)?));
    ensure!(stride >= ENTRY_BYTES, PARAM_INVALID, "its table was not filled by rtLabelListCpy");
    table.read(index as usize * stride).map(u32::from_ne_bytes)
}
