//! This process's holds on blocks, and the access that they give.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::holds::{BlockId, BlockKind, HoldCheck, Holds, State, Tables};
use super::{Arena, MemoryError};
use crate::sys::mmap::CopyOnWrite;
use crate::sys::time::Deadline;

/// This process's hold on a block. The block stays as it is while any hold on it stands.
pub(crate) struct Lease {
    arena: Arc<Arena>,
    block: BlockId,
    data: NonNull<u8>,
    len: usize,
}

// SAFETY: `data` is kept valid by the lease, not by a thread, and `&Lease` only reads.
unsafe impl Send for Lease {}
// SAFETY: as above.
unsafe impl Sync for Lease {}

impl Lease {
    /// Maps its pages in one call, for a process that is about to write many of them.
    pub(crate) fn populate(&self) {
        self.arena().populate(self.arena().start_of(self.block()), self.len());
    }

    /// Takes a lease on `block`. The deadline matters only if the arena has no place for this
    /// process.
    ///
    /// # Safety
    ///
    /// `block` must be a block of `arena` that something holds throughout the call, and no
    /// [`Exclusive`] may hold it.
    #[inline]
    pub(crate) unsafe fn take(
        arena: &Arc<Arena>,
        block: BlockId,
        deadline: Deadline,
    ) -> Result<Self, MemoryError> {
        let data = arena.address(arena.start_of(block))?;
        arena.with_collection(deadline, || arena.add_lease(block))?;
        let len = arena.record(block).len.load(Relaxed) as usize;
        Ok(Self { arena: arena.clone(), block, data, len })
    }

    /// Takes a lease on a block that may be let go at any moment, unless it has been.
    ///
    /// # Safety
    ///
    /// `is_held` must return true only if `block` is held at that moment, and not by an [`Exclusive`].
    #[inline]
    pub(crate) unsafe fn take_if(
        arena: &Arc<Arena>,
        block: BlockId,
        is_held: impl Fn() -> bool,
        deadline: Deadline,
    ) -> Result<Option<Self>, MemoryError> {
        loop {
            let old = arena.state(block);
            if !is_held() {
                return Ok(None);
            }
            // If the block has been put to a new use since `old`, the seizure fails.
            let len = arena.record(block).len.load(Relaxed);
            let seize = || Self::seize(arena, block, len, old, old.stamped());
            if let Some(lease) = arena.with_collection(deadline, seize)? {
                // If it was let go meanwhile, another holder may have found itself the only one.
                return Ok(is_held().then_some(lease));
            }
        }
    }

    /// A lease on `block`, if a voucher holds it.
    pub(super) fn if_vouched(
        arena: &Arc<Arena>,
        block: BlockId,
    ) -> Result<Option<Self>, MemoryError> {
        let is_held = || arena.state(block).is_vouched() && arena.has_voucher(block);
        // SAFETY: a voucher is made from a lease, and no lease turns exclusive while one lasts.
        unsafe { Self::take_if(arena, block, is_held, Deadline::Now) }
    }

    /// A lease on `block`, if it is an anchor, which is never exclusive. Nothing need hold it.
    pub(super) fn if_anchor(
        arena: &Arc<Arena>,
        block: BlockId,
    ) -> Result<Option<Self>, MemoryError> {
        while let Some(old) =
            Some(arena.state(block)).filter(|state| state.kind() == BlockKind::Anchor)
        {
            let len = arena.record(block).len.load(Relaxed);
            let seize = || Self::seize(arena, block, len, old, old.stamped());
            if let Some(lease) = arena.with_collection(Deadline::Now, seize)? {
                return Ok(Some(lease));
            }
        }
        Ok(None)
    }

    /// A lease on `len` bytes of `block`, if that can be moved from state `old` to `new`.
    #[inline]
    fn seize(
        arena: &Arc<Arena>,
        block: BlockId,
        len: u64,
        old: State,
        new: State,
    ) -> Result<Option<Self>, MemoryError> {
        // If the place is stale, the state will have changed too.
        let data = arena.address(arena.start_of(block))?;
        let lease = || Self { arena: arena.clone(), block, data, len: len as usize };
        Ok(arena.seize_lease(block, old, new)?.then(lease))
    }

    #[inline]
    pub(crate) fn duplicate(&self) -> Result<Self, MemoryError> {
        self.arena.add_lease(self.block)?;
        Ok(Self { arena: self.arena.clone(), ..*self })
    }

    #[inline]
    pub(crate) fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    #[inline]
    pub(crate) fn block(&self) -> BlockId {
        self.block
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.data.as_ptr()
    }

    /// The block's bytes. Whoever writes to a writable block has promised, in `unsafe` code, that
    /// nobody reads it meanwhile.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the lease keeps the block mapped and allocated, and a file has no uninitialised
        // bytes. The only safe way to write is through the sole lease, in an `Exclusive`.
        unsafe { std::slice::from_raw_parts(self.data.as_ptr(), self.len) }
    }

    /// Whether any holder may write to the block.
    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        self.arena.state(self.block).kind() == BlockKind::Writable
    }

    /// Regains the right to write, if this is the only hold on a frozen block.
    pub(crate) fn into_exclusive(self) -> Result<Exclusive, Self> {
        if self.is_sole() { Ok(Exclusive(self)) } else { Err(self) }
    }

    /// Whether this is the only hold on a frozen block.
    pub(crate) fn is_sole(&self) -> bool {
        /// For whom neither this process nor a dead one counts.
        struct Others<'a>(&'a Arena, usize);

        impl HoldCheck for Others<'_> {
            const FOLLOWS_LINKS: bool = true;

            fn member_counts(&self, member: usize) -> bool {
                member != self.1 && !self.0.has_died(&self.0.members()[member])
            }
        }

        let (arena, block) = (&*self.arena, self.block);
        // The count is read on both sides, since another thread may be sending or receiving it.
        let verdict = || arena.examine(block, &Others(arena, arena.number_if_one_lease(block)?));
        verdict().is_some_and(|state| {
            state.kind() == BlockKind::Data
                && arena.number_if_one_lease(block).is_some()
                && arena.state(block) == state
        })
    }

    /// Maps the block again, so that what is written there stays in this process.
    pub(crate) fn copy_on_write(&self) -> Result<CopyOnWrite, MemoryError> {
        let offset = self.arena.at.heap + self.arena.start_of(self.block);
        CopyOnWrite::new(&self.arena.file, offset, self.len)
            .map_err(|error| MemoryError::of_mapping(error, self.len))
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        self.arena.drop_lease(self.block);
    }
}

/// The only hold on a block.
///
/// A fork makes a second one, so a child must check [`generation`](crate::sys::fork::generation)
/// before it touches an `Exclusive` that outlived a call into user code.
pub(crate) struct Exclusive(Lease);

impl Exclusive {
    /// Takes a block that nothing held while it was in state `old`, if it still is in it.
    #[inline]
    pub(super) fn seize(
        arena: &Arc<Arena>,
        block: BlockId,
        len: u64,
        old: State,
        new: State,
    ) -> Result<Option<Self>, MemoryError> {
        let lease = Lease::seize(arena, block, len, old, new)?;
        Ok(lease.inspect(|_| arena.record(block).len.store(len, Relaxed)).map(Self))
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `Lease::bytes`, and nobody else holds the block.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr(), self.0.len) }
    }

    pub(super) fn block(&self) -> BlockId {
        self.0.block
    }

    /// Where it starts in the heap.
    #[inline]
    pub(super) fn start(&self) -> u64 {
        self.0.arena.start_of(self.0.block)
    }

    /// Has `fill` write the block in order, in parts of `len` bytes but for the last.
    #[cfg(feature = "files")]
    pub(crate) fn fill_in_parts<E: From<MemoryError>>(
        &mut self,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (arena, start) = (self.0.arena.clone(), self.start());
        for (part, offset) in self.bytes_mut().chunks_mut(len).zip((start..).step_by(len)) {
            arena.populate(offset, part.len());
            fill(part)?;
        }
        Ok(())
    }

    /// Gives up writing, so that the block can be shared.
    pub(crate) fn freeze(self) -> Lease {
        self.0
    }

    /// Lets every holder write from now on.
    pub(crate) fn share(self) -> Lease {
        self.into_kind(BlockKind::Writable)
    }

    pub(super) fn into_kind(self, kind: BlockKind) -> Lease {
        let state = &self.0.arena.record(self.0.block).state;
        let _ = state.fetch_update(AcqRel, Acquire, |old| Some(State(old).becoming(kind).0));
        self.0
    }
}
