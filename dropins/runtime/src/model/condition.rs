//! Conditional tasks of a captured model: a word of device memory picks another model to run.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::error::Result;
use crate::memory::{self, Source, Span};

/// The word, which lives as long as its model.
pub struct Condition {
    /// The handle of that model.
    pub model: usize,
    pub word: Span,
    /// What it is set to at the start of each run of the model.
    initial: Option<u64>,
}

impl Condition {
    pub fn new(model: usize, device: u32, initial: Option<u64>) -> Result<Self> {
        let word = Span::on_device(memory::allocate(8, Source::Runtime, device)?, 8, "the word")?;
        Ok(Self { model, word, initial })
    }

    fn value(&self) -> &AtomicU64 {
        // SAFETY: allocations are aligned, and the span holds this one.
        unsafe { &*(self.word.address as *const AtomicU64) }
    }

    pub fn restart(&self) {
        self.initial.inspect(|&value| self.value().store(value, Release));
    }
}

impl Drop for Condition {
    fn drop(&mut self) {
        // A reset of the device may have been quicker.
        let _ = memory::free(self.word.address, Source::Runtime);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Control {
    /// The first branch unless the word is 0, and otherwise the second, if there is one.
    If,
    /// The branch, again and again until the word is 0.
    While,
    /// The branch with that number, if there is one.
    Switch,
}

/// `M` is the model.
pub struct Conditional<M> {
    pub condition: Arc<Condition>,
    pub control: Control,
    pub branches: Vec<Arc<M>>,
}

impl<M> Conditional<M> {
    pub fn pick(&self) -> Option<&Arc<M>> {
        let value = self.condition.value().load(Acquire) as usize;
        self.branches.get(if self.control == Control::Switch { value } else { (value == 0).into() })
    }
}
