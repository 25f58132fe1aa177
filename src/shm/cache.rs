//! Keeping freed pages for reuse, and giving back those that stay idle.
//!
//! A fresh page costs ten times as much as a warm one, so freeing a block keeps its pages. Each
//! chunk of the heap records when it was last part of a block, or zero if it holds no pages.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::collect::Scope;
use super::heap::Heap;
use super::layout::{self, CHUNK};
use super::{Arena, Block, MemoryError};
use crate::sys::{crash, fork, mmap, time};

/// How often a busy arena is searched for dead members and idle pages.
const TIDY_MILLIS: u64 = 200;
/// How long free pages are kept.
const IDLE_MILLIS: u32 = 1000;

fn chunks_of(range: Range<u64>) -> Range<usize> {
    (range.start / CHUNK) as usize..range.end.div_ceil(CHUNK) as usize
}

/// The time as a chunk records it: wrapping, and never zero.
fn chunk_time() -> u32 {
    time::coarse_millis() as u32 | 1
}

impl Arena {
    /// Does the housekeeping if nobody has lately. There is no thread for it, so each put and
    /// allocation calls this.
    #[inline]
    pub(crate) fn tidy_if_due(&self) {
        if time::coarse_millis().abs_diff(self.header().tidied_at.load(Relaxed)) >= TIDY_MILLIS {
            self.tidy();
        }
    }

    /// Frees what the dead held and gives idle pages back, unless the lock is taken.
    #[cold]
    fn tidy(&self) {
        if let Some(heap) = self.try_lock() {
            self.header().tidied_at.store(time::coarse_millis(), Relaxed);
            // A failure leaves the work for next time.
            let _ = heap.collect(Scope::Dead).and_then(|_| heap.trim(IDLE_MILLIS));
        }
    }

    /// Maps a large block's pages in one call, unless this process has them mapped already.
    pub(super) fn populate(&self, block: Block, len: usize) {
        if (len as u64) < CHUNK {
            return;
        }
        // Pages are unmapped by a trim, and a forked child starts with none.
        let era = self.header().heap.trims.load(Relaxed).wrapping_add(fork::generation() + 1);
        let chunks = &self.populated[chunks_of(block..block + len as u64)];
        if chunks.iter().any(|chunk| chunk.load(Relaxed) != era)
            && let Ok(start) = self.address(block)
        {
            mmap::populate(start, len);
            chunks.iter().for_each(|chunk| chunk.store(era, Relaxed));
        }
    }
}

impl Heap<'_> {
    /// Notes that `range` is about to be used. If that takes the arena's pages past `limit`, all
    /// free ones are given back first.
    pub(super) fn warm(&self, range: Range<u64>, limit: u64) {
        let chunks = &self.arena.chunks()[chunks_of(range)];
        let warm_after = || {
            let cold = chunks.iter().filter(|chunk| chunk.load(Relaxed) == 0).count() as u64;
            (self.state.warm_chunks.load(Relaxed) + cold, cold)
        };
        let (mut warm, cold) = warm_after();
        if cold > 0 && warm * CHUNK > limit && self.trim(0).is_ok() {
            warm = warm_after().0;
        }
        let now = chunk_time();
        chunks.iter().for_each(|chunk| chunk.store(now, Relaxed));
        self.state.warm_chunks.store(warm, Relaxed);
    }

    /// Gives back the chunks that have been free for `idle` milliseconds.
    fn trim(&self, idle: u32) -> Result<(), MemoryError> {
        let (chunks, now) = (self.arena.chunks(), chunk_time());
        let top = chunks_of(0..self.state.top.load(Relaxed)).end;
        let mut next = 0;
        self.for_each_block(|block, header| {
            let used = chunks_of(layout::extent(block, header.len.load(Relaxed)));
            self.trim_gap(next..used.start, now, idle)?;
            next = used.end;
            chunks[used].iter().for_each(|chunk| chunk.store(now, Relaxed));
            Ok(())
        })?;
        self.trim_gap(next..top, now, idle)?;
        let warm = chunks[..top].iter().filter(|chunk| chunk.load(Relaxed) != 0).count();
        self.state.warm_chunks.store(warm as u64, Relaxed);
        Ok(())
    }

    fn trim_gap(&self, mut gap: Range<usize>, now: u32, idle: u32) -> Result<(), MemoryError> {
        let chunks = self.arena.chunks();
        let is_idle = |&chunk: &usize| {
            let used = chunks[chunk].load(Relaxed);
            used != 0 && now.wrapping_sub(used) >= idle
        };
        while let Some(first) = gap.find(is_idle) {
            let end = gap.clone().find(|chunk| !is_idle(chunk)).unwrap_or(gap.end);
            let offset = self.arena.layout.heap_at() + first as u64 * CHUNK;
            self.state.trims.fetch_add(1, Relaxed);
            self.arena.file.punch(offset, (end - first) as u64 * CHUNK)?;
            crash::point("trim: pages given back");
            chunks[first..end].iter().for_each(|chunk| chunk.store(0, Relaxed));
            gap.start = end;
        }
        Ok(())
    }
}
