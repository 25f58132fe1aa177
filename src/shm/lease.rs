//! Claims on blocks, and the access that they give.
//!
//! A new lease is always made from an old one that outlasts the making. A collection that is under
//! way could still miss both, by passing the new entry before it is filled and the old one after
//! it is emptied. So the block is *stamped* with the collection clock in between, and a collection
//! spares every block that was stamped after it began.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::layout::{ALIGN, BlockHeader, Kind};
use super::{Arena, Block, MemoryError};
use crate::sys::crash;
use crate::sys::mmap::CopyOnWrite;

/// This process's claim on a block. The block stays as it is while any claim on it stands.
pub(crate) struct Lease {
    arena: Arc<Arena>,
    slot: u32,
    block: Block,
    data: NonNull<u8>,
    len: usize,
}

// SAFETY: `data` is kept valid by the lease, not by a thread, and `&Lease` only reads.
unsafe impl Send for Lease {}
// SAFETY: as above.
unsafe impl Sync for Lease {}

impl Lease {
    /// Takes a lease on `block`.
    ///
    /// # Safety
    ///
    /// `block` must be a block of `arena` that cannot be freed during the call, and no
    /// [`Exclusive`] may hold it.
    pub(crate) unsafe fn take(arena: &Arc<Arena>, block: Block) -> Result<Self, MemoryError> {
        let data = arena.address(block)?;
        let len = arena.block(block)?.len.load(Relaxed) as usize;
        let lease =
            Self { slot: arena.enter_lease(block)?, arena: arena.clone(), block, data, len };
        crash::point("lease: entered");
        lease.stamp();
        Ok(lease)
    }

    pub(crate) fn duplicate(&self) -> Result<Self, MemoryError> {
        // SAFETY: `self` holds the block, and an `Exclusive` never lends its lease out.
        unsafe { Self::take(&self.arena, self.block) }
    }

    pub(super) fn stamp(&self) {
        self.header().leased_at.fetch_max(self.arena.header().leases.clock.load(SeqCst), SeqCst);
    }

    /// Hands the lease to the ticket numbered `ticket` in the ledger that `ledger` holds.
    pub(super) fn hand_over(self, ledger: &Lease, ticket: u64) {
        assert!(Arc::ptr_eq(&self.arena, &ledger.arena), "a ticket leases only its own arena");
        let lease = ManuallyDrop::new(self);
        if let Some(entry) = lease.arena.entry(lease.slot) {
            entry.ticket.store(ticket, Relaxed);
            entry.ledger.store(ledger.block, SeqCst);
        }
        // A collection that took this for a process's lease must not free the ledger under it.
        ledger.stamp();
        // SAFETY: `lease` is never dropped or used again, so its reference is released only here.
        drop(unsafe { std::ptr::read(&lease.arena) });
    }

    pub(super) fn header(&self) -> &BlockHeader {
        // SAFETY: the header lies just before the data, in the same piece, and is made of atomics.
        unsafe { &*self.data.as_ptr().wrapping_sub(ALIGN as usize).cast() }
    }

    #[inline]
    pub(crate) fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    #[inline]
    pub(crate) fn block(&self) -> Block {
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

    pub(super) fn is(&self, kind: Kind) -> bool {
        self.header().kind.load(Acquire) == kind as u32
    }

    /// Whether any holder may write to the block.
    pub(crate) fn is_writable(&self) -> bool {
        self.is(Kind::Writable)
    }

    /// Regains the right to write, if this is the only lease on a frozen block.
    pub(crate) fn into_exclusive(self) -> Result<Exclusive, Self> {
        if self.is_sole() { Ok(Exclusive(self)) } else { Err(self) }
    }

    /// Whether this is the only lease on a frozen block. Says no if copying is quicker than asking.
    pub(crate) fn is_sole(&self) -> bool {
        self.is(Kind::Data) && self.arena.is_sole(self)
    }

    /// Maps the block again, so that what is written there stays in this process.
    pub(crate) fn copy_on_write(&self) -> Result<CopyOnWrite, MemoryError> {
        Ok(CopyOnWrite::new(&self.arena.file, self.arena.layout.heap_at() + self.block, self.len)?)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(entry) = self.arena.entry(self.slot) {
            entry.block.store(0, SeqCst);
        }
        crash::point("release: lease emptied");
        self.arena.announce_room();
    }
}

/// The only lease on a block.
///
/// A fork makes a second one, so a child must check [`generation`](crate::sys::fork::generation)
/// before it touches an `Exclusive` that outlived a call into user code.
pub(crate) struct Exclusive(Lease);

impl Exclusive {
    /// Leases a block that was just made. The caller still holds the arena's lock.
    pub(super) fn of_new(arena: &Arc<Arena>, block: Block) -> Result<Self, MemoryError> {
        // SAFETY: nothing is freed while the lock is held, and nobody else knows the block.
        unsafe { Lease::take(arena, block) }.map(Self)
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

    pub(super) fn start(&self) -> Block {
        self.0.block
    }

    /// Has `fill` write the block in order, in parts whose lengths are multiples of 64 but for the last.
    #[cfg(feature = "files")]
    pub(crate) fn fill_in_parts<E: From<MemoryError>>(
        &mut self,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        const PART: usize = 512 << 10;
        let (arena, start) = (self.0.arena.clone(), self.start());
        for (part, offset) in self.bytes_mut().chunks_mut(PART).zip((start..).step_by(PART)) {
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
        self.into_kind(Kind::Writable)
    }

    pub(super) fn into_kind(self, kind: Kind) -> Lease {
        self.0.header().kind.store(kind as u32, Release);
        self.0
    }
}
