//! Values as bytes, for another process of the same version. Every number takes eight.

use crate::call::{Place, WorkerType};

#[derive(Default)]
pub(crate) struct Writer(pub(crate) Vec<u8>);

impl Writer {
    #[inline]
    pub(crate) fn words<const N: usize>(&mut self, words: [u64; N]) {
        self.0.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
    }

    #[inline]
    pub(crate) fn number(&mut self, value: usize) {
        self.words([value as u64]);
    }

    #[inline]
    pub(crate) fn bytes(&mut self, bytes: &[u8]) {
        self.number(bytes.len());
        self.0.extend_from_slice(bytes);
    }

    #[inline]
    pub(crate) fn list<T>(&mut self, items: &[T], write: impl Fn(&mut Self, &T)) {
        self.number(items.len());
        items.iter().for_each(|item| write(self, item));
    }

    pub(crate) fn place(&mut self, &Place { worker_type, index, device_id, host }: &Place) {
        self.words([worker_type as u64, index.into(), device_id as u64, host.into()]);
    }
}

/// Each method gives `None` if the bytes are cut short, or are no such value.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub(crate) fn words<const N: usize>(&mut self) -> Option<[u64; N]> {
        let words = self.0.split_off(..8 * N)?.as_chunks().0;
        Some(std::array::from_fn(|index| u64::from_le_bytes(words[index])))
    }

    #[inline]
    pub(crate) fn word(&mut self) -> Option<u64> {
        self.words().map(|[word]| word)
    }

    #[inline]
    pub(crate) fn number(&mut self) -> Option<usize> {
        Some(self.word()? as usize)
    }

    pub(crate) fn small(&mut self) -> Option<u32> {
        Some(self.word()? as u32)
    }

    #[inline]
    pub(crate) fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.number()?;
        self.0.split_off(..len)
    }

    pub(crate) fn text(&mut self) -> Option<String> {
        Some(String::from_utf8_lossy(self.bytes()?).into())
    }

    pub(crate) fn list<T>(&mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.number()?).map(|_| read(self)).collect()
    }

    pub(crate) fn worker_type(&mut self) -> Option<WorkerType> {
        WorkerType::ALL.get(self.number()?).copied()
    }

    pub(crate) fn place(&mut self) -> Option<Place> {
        let (worker_type, [index, device_id, host]) = (self.worker_type()?, self.words()?);
        Some(Place {
            worker_type,
            index: index as u32,
            device_id: device_id as i32,
            host: host as u32,
        })
    }
}
