//! Allocation.
//!
//! A steady stream of tensors drops a block for each one that it makes. So an allocation first
//! looks for garbage of about its size, which it can take over without a lock. Only when there is
//! none does it lock the heap.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::holds::{BlockId, BlockKind, Holds, Tables, TrustAllHolds};
use super::layout::PAGE;
use super::runs::LEAF;
use super::tuning::{LITTLE, REUSE_LOOKS, TICK_MILLIS};
use super::{Arena, Exclusive, Lease, MemoryError, cells, home};
use crate::sys::time::{self, Deadline};
use crate::sys::{fork, futex, mmap};

/// A kill frees memory without a word, so a wait for room looks again this often.
const ROOM_SLICE: Duration = Duration::from_millis(100);

/// Sets how many bytes of shared memory this process and its peers may hold between them.
///
/// The limit starts as the value of `PICKLING_QUEUE_MEMORY_LIMIT`, or else as three quarters of
/// the memory that the machine and the control group allow. Lowering it below what is in use takes
/// nothing away, but makes allocations fail. Pages that are cached for reuse count too, and go back
/// to the kernel when room is needed.
pub fn set_memory_limit(bytes: u64) -> Result<(), MemoryError> {
    let arena = home()?;
    arena.notices().limit.store(bytes, Relaxed);
    // If a peer has the lock, the next allocation does this.
    arena.try_lock().inspect(|heap| heap.trim_to(bytes));
    arena.announce_room();
    Ok(())
}

const LEAF_BYTES: u64 = LEAF * PAGE;

/// What an allocation waits for.
#[derive(Clone, Copy)]
pub(crate) enum WaitFor {
    /// The allocation waits only for the arena's lock.
    Lock(Deadline),
    /// Also for room under the limit.
    Room(Deadline),
}

impl Arena {
    /// A block of `len` bytes, which hold whatever was there before.
    #[inline]
    pub(crate) fn allocate(
        self: &Arc<Self>,
        len: usize,
        wait: WaitFor,
    ) -> Result<Exclusive, MemoryError> {
        self.reserve(len, wait).inspect(|block| self.populate(block.start(), len))
    }

    /// A frozen block with a copy of `bytes`. The deadline is for the arena's lock.
    pub(crate) fn copy_in(
        self: &Arc<Self>,
        bytes: &[u8],
        deadline: Deadline,
    ) -> Result<Lease, MemoryError> {
        let mut block = self.allocate(bytes.len(), WaitFor::Lock(deadline))?;
        block.bytes_mut().copy_from_slice(bytes);
        Ok(block.freeze())
    }

    /// Like [`allocate`](Self::allocate), but its pages are not mapped until they are touched.
    pub(crate) fn reserve(
        self: &Arc<Self>,
        len: usize,
        wait: WaitFor,
    ) -> Result<Exclusive, MemoryError> {
        let (len, size) = (len as u64, cells::size_for(len as u64));
        let block = self.reuse(len, size).map_or_else(|| self.make(len, size, wait), Ok)?;
        let (allocated_at, now) = (&self.notices().allocated_at, time::coarse_millis());
        if now.abs_diff(allocated_at.load(Relaxed)) >= TICK_MILLIS.get() {
            allocated_at.store(now, Relaxed);
        }
        if size >= LITTLE {
            self.notices().rhythm.beat(now);
        }
        self.tidy_if_due_at(now);
        Ok(block)
    }

    /// Takes over garbage that is large enough, and at most an eighth larger.
    #[inline]
    fn reuse(self: &Arc<Self>, len: u64, size: u64) -> Option<Exclusive> {
        let fits = |block: BlockId| {
            let has = self.record(block).size.load(Relaxed);
            (has - has / 8..=has).contains(&size)
        };
        // The limit may have been lowered.
        if self.bytes_charged() > self.limit() {
            return None;
        }
        self.suspects().take(REUSE_LOOKS.get()).filter(|&block| fits(block)).find_map(|block| {
            let old = self.examine(block, &TrustAllHolds)?;
            // The size is looked at again, now that it belongs to a known state.
            if !matches!(old.kind(), BlockKind::Data | BlockKind::Writable) || !fits(block) {
                return None;
            }
            let taken =
                Exclusive::seize(self, block, len, old, old.becoming(BlockKind::Data)).ok()??;
            self.clear_suspicion(block);
            Some(taken)
        })
    }

    #[inline(never)]
    fn make(
        self: &Arc<Self>,
        len: u64,
        size: u64,
        wait: WaitFor,
    ) -> Result<Exclusive, MemoryError> {
        let (WaitFor::Lock(deadline) | WaitFor::Room(deadline)) = wait;
        let carve = || {
            let heap = self.lock(deadline)?;
            // A large block pays for more collecting, since it would take more new pages.
            let mut group = 0;
            (0..4 + size / LEAF_BYTES).all(|_| heap.collect_next_group(&mut group));
            heap.carve(self, len, size)
        };
        let (wanted, mut announced) = (&self.notices().room_wanted, false);
        loop {
            match self.with_collection(deadline, carve) {
                Err(MemoryError::Limit { requested, in_use, limit, .. }) => {
                    if matches!(wait, WaitFor::Lock(_)) || size >= limit || deadline.has_passed() {
                        let holders = self.largest_holders();
                        return Err(MemoryError::Limit { requested, in_use, limit, holders });
                    }
                    // Announce, look once more, and only then sleep.
                    if announced {
                        futex::wait(wanted, 1, deadline.slice(ROOM_SLICE));
                    }
                    wanted.store(1, SeqCst);
                    announced = true;
                }
                outcome => return outcome,
            }
        }
    }

    /// Wakes the allocations that wait for room.
    #[inline]
    pub(super) fn announce_room(&self) {
        let wanted = &self.notices().room_wanted;
        if wanted.load(SeqCst) != 0 {
            wanted.store(0, SeqCst);
            futex::wake_all(wanted);
        }
    }

    /// Maps a large block's pages in one call, unless this process has them mapped already.
    pub(super) fn populate(&self, start: u64, len: usize) {
        if (len as u64) < LEAF_BYTES {
            return;
        }
        // Pages are unmapped by a trim, and a forked child starts with none.
        let era = self.notices().trims.load(Relaxed).wrapping_add(fork::generation() + 1);
        let leaves =
            (start / LEAF_BYTES) as usize..(start + len as u64).div_ceil(LEAF_BYTES) as usize;
        let leaves = &self.populated[leaves];
        if leaves.iter().any(|leaf| leaf.load(Relaxed) != era)
            && let Ok(start) = self.address(start)
        {
            mmap::populate(start, len);
            leaves.iter().for_each(|leaf| leaf.store(era, Relaxed));
        }
    }
}
