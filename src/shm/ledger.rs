//! The part of a queue that the arena can read: which tickets are out.
//!
//! A ticket's leases hold from the store that publishes it to the store that consumes it. Nobody
//! has to release them, so nobody can be killed before doing so.

use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use bytemuck::Zeroable;

use super::layout::Kind;
use super::{Arena, Block, Lease, MemoryError, Patience, registry};
use crate::sys::crash;
use crate::sys::memfd::Memfd;
use crate::sys::time::Deadline;

/// An atomic word: the real one, or a model checker's.
pub(crate) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
}

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }
}

/// A place in a queue's log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    /// The tickets before it, which makes it the number of the next.
    pub number: u64,
    /// The words of log before it.
    pub position: u64,
    /// The bytes of the messages before it.
    pub weight: u64,
    /// The block that the log goes on in.
    pub segment: Block,
}

/// A [`Mark`] that moves with a single store.
///
/// The number's lowest bit says which of two copies of the other fields is current. A move fills
/// the spare copy and then stores the number, so a process killed half-way has changed nothing.
/// One lock must cover all moves.
#[repr(C)]
#[derive(Default, Zeroable)]
pub(crate) struct Cursor<W> {
    /// The other side spins on this, so it has a cache line to itself.
    number: Line<W>,
    rest: Line<[[W; 3]; 2]>,
}

/// A value that shares no cache line with its neighbours.
#[repr(C, align(64))]
#[derive(Default, Zeroable)]
pub(crate) struct Line<T>(pub T);

impl<W: Word> Cursor<W> {
    #[inline]
    pub(crate) fn number(&self) -> u64 {
        self.number.0.load(Acquire)
    }

    /// The mark, for the holder of the lock.
    #[inline]
    pub(crate) fn get(&self) -> Mark {
        let number = self.number();
        let [position, weight, segment] =
            self.rest.0[number as usize % 2].each_ref().map(|word| word.load(Acquire));
        Mark { number, position, weight, segment }
    }

    /// The mark, for anyone. A mover that is stopped cannot hold this up.
    pub(crate) fn snapshot(&self) -> Mark {
        loop {
            let mark = self.get();
            // This copy is written again only after the number has moved on.
            if self.number() == mark.number {
                return mark;
            }
        }
    }

    /// Moves on by one ticket, or sets the first mark of a cursor that is not shared yet.
    #[inline]
    pub(crate) fn set(&self, mark: Mark) {
        let [position, weight, segment] = &self.rest.0[mark.number as usize % 2];
        position.store(mark.position, Release);
        weight.store(mark.weight, Release);
        segment.store(mark.segment, Release);
        crash::point("cursor: spare copy written");
        self.number.0.store(mark.number, Release);
    }
}

/// The tickets from `head` up to `tail` are out, and the tail's segment is kept alive.
#[repr(C)]
#[derive(Default, Zeroable)]
pub(crate) struct Ledger<W> {
    pub tail: Cursor<W>,
    pub head: Cursor<W>,
}

#[repr(C)]
#[derive(Zeroable)]
pub(crate) struct Anchored<S> {
    pub ledger: Ledger<AtomicU64>,
    pub state: S,
}

/// A lease on a block that holds a ledger, followed by an `S` that holds no pointers.
pub(crate) struct Anchor<S> {
    lease: Lease,
    state: PhantomData<S>,
}

impl<S: Zeroable + Sync> Anchor<S> {
    pub(crate) fn new(
        arena: &Arc<Arena>,
        init: impl FnOnce(&mut Anchored<S>),
    ) -> Result<Self, MemoryError> {
        const { assert!(align_of::<Anchored<S>>() <= super::layout::ALIGN as usize) };
        let mut block =
            arena.allocate(size_of::<Anchored<S>>(), Patience::Lock(Deadline::Never))?;
        block.bytes_mut().fill(0);
        // SAFETY: the block is large enough, aligned, zeroed and exclusively ours.
        init(unsafe { &mut *block.bytes_mut().as_mut_ptr().cast() });
        Ok(Self { lease: block.into_kind(Kind::Ledger), state: PhantomData })
    }

    /// A descriptor that keeps the block alive, and from which any process can get it.
    pub(crate) fn export(&self) -> Result<OwnedFd, MemoryError> {
        let voucher = self.arena().issue_voucher(self.lease.block())?;
        self.lease.stamp();
        Ok(voucher.into())
    }

    pub(crate) fn import(voucher: OwnedFd) -> Result<Self, MemoryError> {
        let refusal = || MemoryError::Incompatible("the descriptor is not a queue's".into());
        let voucher = Memfd::from_fd(voucher).ok_or_else(refusal)?;
        let arena = registry::attach(&voucher)?;
        let block = arena.vouched_block(&voucher).ok_or_else(refusal)?;
        // SAFETY: the open voucher holds the block, and only anchors issue vouchers.
        let lease = unsafe { Lease::take(&arena, block) }?;
        if lease.len() != size_of::<Anchored<S>>() {
            return Err(refusal());
        }
        Ok(Self { lease, state: PhantomData })
    }

    #[inline]
    pub(crate) fn arena(&self) -> &Arc<Arena> {
        self.lease.arena()
    }

    /// Hands `lease` to the ticket that is about to be published as number `ticket`.
    pub(crate) fn entrust(&self, lease: Lease, ticket: u64) {
        debug_assert_eq!(ticket, self.ledger.tail.number.0.load(Relaxed));
        lease.hand_over(&self.lease, ticket);
    }
}

impl<S> Deref for Anchor<S> {
    type Target = Anchored<S>;

    #[inline]
    fn deref(&self) -> &Anchored<S> {
        // SAFETY: `new` made this value in the block, and the lease keeps it there.
        unsafe { &*self.lease.as_ptr().cast() }
    }
}

impl Arena {
    /// The ledger in a block of that kind. The caller holds the arena's lock.
    pub(super) fn ledger(&self, block: Block) -> Result<&Ledger<AtomicU64>, MemoryError> {
        // SAFETY: such a block starts with a ledger, and only the lock's holder frees blocks.
        Ok(unsafe { self.address(block)?.cast().as_ref() })
    }
}
