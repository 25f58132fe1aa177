//! Which samples are kept, and where. Nothing here takes a lock or waits.
//!
//! ```text
//! entries:  | EMPTY | 0 | WRITING | 1040 | ...          one word for each sample, less `FIRST`
//! space:    | record | record | ...      | unused |     `used` bytes are taken, of `budget`
//! record:   | count | a length for each part | the parts |
//! ```
//!
//! An entry only ever goes from `EMPTY` to `WRITING`, and from there back or to a record's place. The
//! record is complete before its entry names it, and never changes afterwards. So a writer that is
//! killed leaves its one sample `WRITING`, which is to say not kept, and at most that record unused.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::shm::{MemoryError, Word};
use crate::sys::crash;

const EMPTY: u64 = 0;
const WRITING: u64 = 1;
/// What is added to a record's place in its entry.
const FIRST: u64 = 2;
const WORD: u64 = size_of::<u64>() as u64;

/// Bytes that all processes see, of which each is written at most once.
pub(super) trait Space {
    /// Makes sure that these bytes exist, and says whether they do.
    fn provide(&self, bytes: Range<u64>) -> bool;
    /// For bytes that this process has had provided, and that are its alone.
    fn write(&self, at: u64, bytes: &[u8]);
    /// For bytes of a finished record.
    fn read(&self, at: u64, out: &mut [u8]) -> Result<(), MemoryError>;
}

pub(super) struct Table<'a, W, S> {
    pub entries: &'a [W],
    pub used: &'a W,
    pub budget: u64,
    pub space: &'a S,
}

impl<W: Word, S: Space> Table<'_, W, S> {
    /// Keeps a sample, unless it has no room or another process is first. Says whether it did.
    pub(super) fn insert(&self, index: usize, parts: &[&[u8]]) -> bool {
        let Some(entry) = self.entries.get(index).filter(|it| it.replace(EMPTY, WRITING)) else {
            return false;
        };
        crash::point("cache: claimed");
        let lengths = parts.iter().map(|part| part.len() as u64);
        let header = Vec::from_iter([parts.len() as u64].into_iter().chain(lengths.clone()));
        let Some(start) = self.reserve(header.len() as u64 * WORD + lengths.sum::<u64>()) else {
            entry.store(EMPTY, Relaxed);
            return false;
        };
        let mut at = start;
        for part in [bytemuck::cast_slice(&header)].iter().chain(parts) {
            self.space.write(at, part);
            at += part.len() as u64;
            crash::point("cache: part written");
        }
        entry.store(FIRST + start, Release);
        crash::point("cache: published");
        true
    }

    /// The bytes exist before they are taken, so that a passing lack of memory uses up no budget.
    fn reserve(&self, len: u64) -> Option<u64> {
        loop {
            let start = self.used.load(Relaxed);
            let end = start.checked_add(len).filter(|&end| end <= self.budget)?;
            if !self.space.provide(start..end) {
                return None;
            } else if self.used.replace(start, end) {
                return Some(start);
            }
        }
    }

    /// Where each of a sample's parts lies, if it is kept.
    pub(super) fn find(&self, index: usize) -> Result<Option<Vec<Range<u64>>>, MemoryError> {
        let entry = self.entries.get(index).map_or(EMPTY, |entry| entry.load(Acquire));
        let Some(start) = entry.checked_sub(FIRST) else { return Ok(None) };
        let mut count = 0u64;
        self.space.read(start, bytemuck::bytes_of_mut(&mut count))?;
        let mut lengths = vec![0u64; count as usize];
        self.space.read(start + WORD, bytemuck::cast_slice_mut(&mut lengths))?;
        let mut end = start + (1 + count) * WORD;
        let place = |len| {
            end += len;
            end - len..end
        };
        Ok(Some(lengths.into_iter().map(place).collect()))
    }
}
