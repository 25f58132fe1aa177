//! Making and freeing blocks, under the arena's lock.
//!
//! One store to its state makes a block or frees it. Before that, the block is noted as *changing*.
//! If the lock's holder is killed, the next one finds the note, and gives up the block's record and
//! pages unless its state says that it lives.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::cells::is_small;
use super::holds::{BlockId, BlockKind, Holds, Record, State, Tables, bit_of, group_of};
use super::layout::{FIRST_GROUPS, HeapState, PAGE};
use super::runs::{LEAF, runs_of};
use super::word::Word;
use super::{Arena, Exclusive, MemoryError};
use crate::sys::mutex::Guard;
use crate::sys::time::{self, Deadline};
use crate::sys::{crash, limits, mmap};

const RECORD_BYTES: u64 = size_of::<Record<u64>>() as u64;

/// The arena, locked.
pub(super) struct Heap<'a> {
    pub arena: &'a Arena,
    pub state: &'a HeapState,
    _guard: Guard<'a>,
}

impl Arena {
    pub(super) fn lock(&self, deadline: Deadline) -> Result<Heap<'_>, MemoryError> {
        let guard = self.header().heap.0.lock.lock(deadline, || true);
        self.enter(guard.ok_or(MemoryError::Busy)?)
    }

    pub(super) fn try_lock(&self) -> Option<Heap<'_>> {
        self.enter(self.header().heap.0.lock.try_lock()?).ok()
    }

    pub(super) fn is_locked(&self) -> bool {
        self.header().heap.0.lock.is_held()
    }

    /// The id of the thread that holds the arena's lock.
    pub(crate) fn lock_holder(&self) -> Option<u32> {
        self.header().heap.0.lock.holder()
    }

    fn enter<'a>(&'a self, guard: Guard<'a>) -> Result<Heap<'a>, MemoryError> {
        let heap = Heap { arena: self, state: &self.header().heap.0, _guard: guard };
        self.record_runs().finish_change();
        self.page_runs().finish_change();
        heap.finish_change()?;
        Ok(heap)
    }

    pub(super) fn bytes_cached(&self) -> u64 {
        self.header().heap.0.pages.cached.load(Relaxed) * PAGE
    }

    /// What counts against the limit: the pages that blocks lie in, and their records.
    pub(crate) fn bytes_charged(&self) -> u64 {
        let state = &self.header().heap.0;
        state.pages.used.load(Relaxed) * PAGE + state.records.used.load(Relaxed) * RECORD_BYTES
    }
}

impl Heap<'_> {
    /// Makes a block of `len` bytes that takes `size`, and leases it to this process.
    pub(super) fn carve(
        &self,
        arena: &Arc<Arena>,
        len: u64,
        size: u64,
    ) -> Result<Exclusive, MemoryError> {
        let (in_use, limit) = (arena.bytes_charged(), arena.limit());
        if in_use.saturating_add(size) > limit {
            return Err(MemoryError::limit(len, in_use, limit));
        }
        let start = match is_small(size).then(|| self.find_cells(size)) {
            Some(Some(start)) => start,
            Some(None) => self.first_cell(self.find_pages(len, PAGE)?)?,
            None => self.find_pages(len, size)? * PAGE,
        };
        let (block, old, new) = self.begin_block(start, size, BlockKind::Data)?;
        let made = Exclusive::seize(arena, block, len, old, new);
        crash::point("allocate: block made");
        self.finish_change()?;
        self.trim_to(limit);
        Ok(made?.expect("nobody else changes the state of a free record"))
    }

    /// Gives `owner`, which the caller holds, room for one more claim.
    pub(super) fn add_link(&self, owner: BlockId) -> Result<(), MemoryError> {
        let (link, _, new) = self.begin_block(owner.into(), 0, BlockKind::Link)?;
        self.arena.record(link).state.store(new.0, Release);
        self.finish_change()?;
        crash::point("claim: link made");
        let (_, last) = self.arena.chain(owner).last().expect("a chain starts with its block");
        last.next.store(link.into(), Release);
        Ok(())
    }

    /// The first of the pages for `size` bytes.
    fn find_pages(&self, requested: u64, size: u64) -> Result<u64, MemoryError> {
        let (layout, at) = (&self.arena.layout, self.arena.at.heap);
        let page = self.arena.page_runs().find(size / PAGE);
        let needed = size.saturating_add(at + page.map_or(layout.span, |page| page * PAGE));
        if let Some(page) = page.filter(|_| needed <= layout.len) {
            return self.arena.address(page * PAGE).map(|_| page);
        }
        Err(if layout.len < at + layout.span {
            MemoryError::FileSize { requested, needed, allowed: layout.len }
        } else if limits::address_space() < layout.span {
            MemoryError::out_of_memory(size.max(layout.span / 2))
        } else {
            MemoryError::limit(requested, self.arena.bytes_charged(), layout.span / 4)
        })
    }

    /// Takes a record and the room at `start`. Returns the block's present state, and the one that
    /// would make it live. Either way, [`finish_change`](Self::finish_change) must follow.
    fn begin_block(
        &self,
        start: u64,
        size: u64,
        kind: BlockKind,
    ) -> Result<(BlockId, State, State), MemoryError> {
        let (arena, records) = (self.arena, self.arena.record_runs());
        let number = records.find(1);
        let number = number.ok_or(MemoryError::Leases { leases: arena.layout.blocks as usize })?;
        let (block, record) = (number as BlockId, arena.record(number as BlockId));
        arena.notices().groups_used.fetch_max(group_of(block) as u64 + 1, Release);
        for (field, value) in [
            (&record.len, 0),
            (&record.claim, 0),
            (&record.next, 0),
            (&record.start, start),
            (&record.size, size),
        ] {
            field.store(value, Release);
        }
        self.state.changing.store(number, Release);
        records.take(number..number + 1);
        match size {
            0 => {}
            _ if is_small(size) => self.take_cells(start, size)?,
            _ => arena.page_runs().take(start / PAGE..(start + size) / PAGE),
        }
        crash::point("allocate: room taken");
        let (old, nth) = (arena.state(block), self.state.births.fetch_add(1, Relaxed));
        Ok((block, old, old.born(nth, kind)))
    }

    /// Frees a block, unless it has left the state in which it was found to be garbage.
    pub(super) fn free(&self, block: BlockId, state: State) -> Result<bool, MemoryError> {
        let record = self.arena.record(block);
        if (1..PAGE).contains(&record.size.load(Relaxed)) {
            // Freeing cells writes to their page, which this process may be unable to map.
            self.arena.address(record.start.load(Relaxed))?;
        }
        self.state.changing.store(block.into(), Release);
        let freed = record.state.replace(state.0, state.becoming(BlockKind::Free).0);
        crash::point("collect: block freed");
        self.finish_change().map(|()| freed)
    }

    /// Gives up all that the changing block has taken, unless it lives. This may be repeated.
    fn finish_change(&self) -> Result<(), MemoryError> {
        let (arena, number) = (self.arena, self.state.changing.load(Relaxed));
        let (block, group) = (number as BlockId, group_of(number as BlockId));
        let is_freed = block != 0 && arena.state(block).kind() == BlockKind::Free;
        if is_freed {
            let (record, now) = (arena.record(block), time::coarse_millis());
            match (record.start.load(Relaxed), record.size.load(Relaxed)) {
                (_, 0) => {}
                (start, size) if is_small(size) => self.free_cells(start, size, now)?,
                (start, size) => arena.page_runs().free(start / PAGE..(start + size) / PAGE, now),
            }
            arena.groups()[group].anchors.fetch_and(!bit_of(block), Release);
            arena.record_runs().free(number..number + 1, now);
        }
        self.state.changing.store(0, Release);
        if is_freed && group >= FIRST_GROUPS {
            self.give_back_records(group as u64);
        }
        Ok(())
    }

    /// If its page has none in use. They would keep a sixty-fourth of a burst of small tensors.
    fn give_back_records(&self, group: u64) {
        const GROUP_BYTES: u64 = LEAF * RECORD_BYTES;

        let (arena, count) = (self.arena, mmap::page_size().div_ceil(GROUP_BYTES));
        let first = group / count * count;
        let neighbours =
            arena.record_runs().leaves.iter().skip(first as usize).take(count as usize);
        if neighbours.into_iter().all(|leaf| leaf.used.load(Relaxed) == 0) {
            let _ = arena.file.punch(arena.at.records + first * GROUP_BYTES, count * GROUP_BYTES);
        }
    }

    /// Gives back cached pages, from the highest down, until the arena's memory is within `limit`.
    pub(super) fn trim_to(&self, limit: u64) {
        while self.arena.bytes_charged() + self.arena.bytes_cached() > limit
            && self.arena.page_runs().last_cached(u64::MAX).is_some_and(|leaf| self.give_back(leaf))
        {
        }
    }

    /// Gives a leaf's cached pages back to the kernel, and says whether it took them.
    pub(super) fn give_back(&self, leaf: u64) -> bool {
        let (arena, pages) = (self.arena, self.arena.page_runs());
        arena.notices().trims.fetch_add(1, Relaxed);
        let taken = runs_of(pages.cached(&pages.leaves[leaf as usize])).all(|run| {
            let offset = arena.at.heap + (leaf * LEAF + run.start) * PAGE;
            arena.file.punch(offset, (run.end - run.start) * PAGE).is_ok()
        });
        crash::point("trim: pages given back");
        if taken {
            pages.cool(leaf);
        }
        taken
    }
}
