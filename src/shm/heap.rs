//! Allocation.
//!
//! A block is made by one store that links it into the list, and freed by one that unlinks it. The
//! search for a gap starts from the lowest address after each collection, so the same few pages
//! are used again and again, whatever the sizes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

use super::collect::Scope;
use super::layout::{self, ALIGN, BlockHeader, CHUNK, HeapState, Kind};
use super::{Arena, Block, Exclusive, MemoryError};
use crate::sys::mutex::Guard;
use crate::sys::time::Deadline;
use crate::sys::{crash, futex, limits};

/// Scanning one lease is paid for by allocating this many bytes. It bounds the garbage too.
pub(super) const BYTES_PER_LEASE: u64 = 256;

/// A kill frees memory without a word, so a wait for room looks again this often.
const ROOM_SLICE: Duration = Duration::from_millis(100);

/// What an allocation waits for.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    /// Only for the arena's lock.
    Lock(Deadline),
    /// Also for room under the limit.
    Room(Deadline),
}

/// The arena, locked.
pub(super) struct Heap<'a> {
    pub arena: &'a Arena,
    pub state: &'a HeapState,
    _guard: Guard<'a>,
}

impl Arena {
    pub(super) fn lock(&self, deadline: Deadline) -> Result<Heap<'_>, MemoryError> {
        let state = &self.header().heap;
        let guard = state.lock.lock(deadline, || true).ok_or(MemoryError::Busy)?;
        Ok(Heap { arena: self, state, _guard: guard })
    }

    pub(super) fn try_lock(&self) -> Option<Heap<'_>> {
        let state = &self.header().heap;
        Some(Heap { arena: self, state, _guard: state.lock.try_lock()? })
    }

    /// A block of `len` bytes, which hold whatever was there before.
    pub(crate) fn allocate(
        self: &Arc<Self>,
        len: usize,
        patience: Patience,
    ) -> Result<Exclusive, MemoryError> {
        self.reserve(len, patience).inspect(|block| self.populate(block.start(), len))
    }

    /// Like [`allocate`](Self::allocate), but its pages are not mapped until they are touched.
    pub(crate) fn reserve(
        self: &Arc<Self>,
        len: usize,
        patience: Patience,
    ) -> Result<Exclusive, MemoryError> {
        let (Patience::Lock(deadline) | Patience::Room(deadline)) = patience;
        let wanted = &self.header().room_wanted;
        let mut announced = false;
        loop {
            let attempt = self
                .lock(deadline)
                .and_then(|heap| Exclusive::of_new(self, heap.carve(len as u64)?));
            match attempt {
                Ok(lease) => {
                    self.tidy_if_due();
                    return Ok(lease);
                }
                Err(MemoryError::Limit { requested, limit, .. })
                    if matches!(patience, Patience::Room(_))
                        && requested < limit
                        && !deadline.has_passed() =>
                {
                    // Announce, look once more, and only then sleep.
                    if announced {
                        futex::wait(wanted, 1, deadline.slice(ROOM_SLICE));
                    }
                    wanted.store(1, SeqCst);
                    announced = true;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Wakes the allocations that wait for room.
    #[inline]
    pub(super) fn announce_room(&self) {
        let wanted = &self.header().room_wanted;
        if wanted.load(SeqCst) != 0 {
            wanted.store(0, SeqCst);
            futex::wake_all(wanted);
        }
    }
}

impl<'a> Heap<'a> {
    /// Makes a block, collecting garbage first if that is owed or needed.
    fn carve(&self, len: u64) -> Result<Block, MemoryError> {
        if self.arena.owes_collection(len / BYTES_PER_LEASE) {
            self.collect(Scope::Garbage)?;
        }
        self.try_carve(len).or_else(|_| {
            self.collect(Scope::Dead)?;
            self.try_carve(len)
        })
    }

    fn try_carve(&self, len: u64) -> Result<Block, MemoryError> {
        let in_use = self.state.in_use.load(Relaxed);
        let limit = self.arena.header().limit.load(Relaxed).min(self.arena.layout.span / 4);
        if len > limit || in_use + ALIGN + layout::padded(len) > limit {
            return Err(MemoryError::Limit { requested: len, in_use, limit });
        }
        let (link, room) = self.find_gap(ALIGN + layout::padded(len))?;
        self.reach(room.end, len)?;
        self.warm(room.clone(), limit);

        let block = room.start + ALIGN;
        let header = self.arena.block(block)?;
        header.next.store(link.load(Relaxed), Relaxed);
        header.len.store(len, Relaxed);
        header.leased_at.store(0, Relaxed);
        header.kind.store(Kind::Data as u32, Relaxed);
        // Counted first, so that a crash errs towards a collection, which counts afresh.
        self.state.in_use.store(in_use + (room.end - room.start), Relaxed);
        crash::point("allocate: header written");
        link.store(block, Release);
        crash::point("allocate: block linked");
        self.state.rover.store(block, Release);
        Ok(block)
    }

    /// The first place after the rover with `size` free bytes, and the link that leads past it.
    fn find_gap(&self, size: u64) -> Result<(&'a AtomicU64, Range<u64>), MemoryError> {
        let mut before = self.state.rover.load(Relaxed);
        loop {
            let (link, mut start) = match before {
                0 => (&self.state.first, 0),
                _ => {
                    let header = self.arena.block(before)?;
                    (&header.next, layout::extent(before, header.len.load(Relaxed)).end)
                }
            };
            while layout::piece_of(start) != layout::piece_of(start + size - 1) {
                start = layout::piece(layout::piece_of(start)).end;
            }
            before = link.load(Relaxed);
            if before == 0 || start + size <= before - ALIGN {
                return Ok((link, start..start + size));
            }
        }
    }

    /// Grows the file until the heap reaches `end`.
    fn reach(&self, end: u64, requested: u64) -> Result<(), MemoryError> {
        if end <= self.state.top.load(Relaxed) {
            return Ok(());
        }
        let (layout, file) = (&self.arena.layout, &self.arena.file);
        let top = end.next_multiple_of(CHUNK);
        let needed = layout.heap_at() + top;
        let allowed = limits::file_size().min(layout.heap_at() + layout.span);
        if needed > allowed {
            return Err(MemoryError::FileSize { requested, needed, allowed });
        }
        if needed > file.len()? {
            file.grow_to(needed)?;
        }
        crash::point("allocate: file grown");
        self.state.top.store(top, Relaxed);
        Ok(())
    }

    /// Calls `visit` on each block, in order of address.
    pub(super) fn for_each_block(
        &self,
        mut visit: impl FnMut(Block, &'a BlockHeader) -> Result<(), MemoryError>,
    ) -> Result<(), MemoryError> {
        let mut block = self.state.first.load(Relaxed);
        while block != 0 {
            let header = self.arena.block(block)?;
            visit(block, header)?;
            block = header.next.load(Relaxed);
        }
        Ok(())
    }
}
