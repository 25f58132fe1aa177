//! A queue's own block, and the claims of its tickets.

use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use bytemuck::Zeroable;

use super::holds::{BlockKind, Claim, Holds, bit_of, blocks_in, group_of};
use super::layout::ALIGN;
use super::{Arena, Lease, Ledger, MemoryError, Voucher, WaitFor};
use crate::sys::crash;
use crate::sys::time::Deadline;

/// The longest name of a queue: what is left of a socket's 108 bytes.
pub(crate) const MAX_NAME: usize = 80;

#[repr(C)]
#[derive(Zeroable)]
pub(crate) struct Anchored<S> {
    pub ledger: Ledger<AtomicU64>,
    pub label: Label,
    pub state: S,
}

/// How a queue is told from the others in figures and errors.
#[repr(C)]
#[derive(Zeroable)]
pub(crate) struct Label {
    /// The arena's queues are numbered from one.
    pub id: u64,
    /// The process that made it.
    pub creator: u64,
    /// Padded with zeros.
    name: [AtomicU8; MAX_NAME],
}

impl Label {
    pub(crate) fn set_name(&self, name: &str) {
        self.name.iter().zip(name.bytes()).for_each(|(place, byte)| place.store(byte, Relaxed));
    }

    pub(crate) fn name(&self) -> Option<String> {
        let bytes = self.name.iter().map(|byte| byte.load(Relaxed)).take_while(|&byte| byte != 0);
        String::from_utf8(bytes.collect()).ok().filter(|name| !name.is_empty())
    }
}

/// A lease on a block that holds a ledger, followed by an `S` that holds no pointers. Each `S` must
/// have a size of its own, by which it is told from the others. Any may be seen as `()`.
pub(crate) struct Anchor<S> {
    lease: Lease,
    state: PhantomData<S>,
}

impl<S: Zeroable + Sync> Anchor<S> {
    /// The ledger must start in `segment`, which the anchor then holds.
    pub(crate) fn new(
        segment: &Lease,
        deadline: Deadline,
        init: impl FnOnce(&mut Anchored<S>),
    ) -> Result<Self, MemoryError> {
        const { assert!(align_of::<Anchored<S>>() <= ALIGN as usize) };
        let arena = segment.arena();
        let mut block = arena.allocate(size_of::<Anchored<S>>(), WaitFor::Lock(deadline))?;
        block.bytes_mut().fill(0);
        // SAFETY: the block is large enough, aligned, zeroed and exclusively ours.
        let new: &mut Anchored<S> = unsafe { &mut *block.bytes_mut().as_mut_ptr().cast() };
        new.label.id = arena.header().last_queue.fetch_add(1, Relaxed) + 1;
        new.label.creator = std::process::id().into();
        init(new);
        arena.groups()[group_of(block.block())].anchors.fetch_or(bit_of(block.block()), Release);
        let anchor = Self { lease: block.into_kind(BlockKind::Anchor), state: PhantomData };
        anchor.claim(segment, 0, deadline)?;
        Ok(anchor)
    }

    /// A descriptor that keeps the block alive, and from which any process can get it.
    pub(crate) fn export(&self) -> Result<Voucher, MemoryError> {
        Voucher::new(&self.lease)
    }

    pub(crate) fn import(voucher: OwnedFd) -> Result<Self, MemoryError> {
        let lease = Voucher::from_fd(voucher).and_then(|voucher| voucher.redeem_anchor())?;
        let refusal = || MemoryError::Incompatible("the descriptor is not a queue's".into());
        Self::of(lease).ok_or_else(refusal)
    }

    /// The queues of `arena` at about this moment.
    pub(crate) fn all(arena: &Arc<Arena>) -> impl Iterator<Item = Self> {
        let groups = arena.groups()[..arena.groups_used()].iter().enumerate();
        let blocks =
            groups.flat_map(|(index, group)| blocks_in(index, group.anchors.load(Acquire)));
        blocks.filter_map(|block| Self::of(Lease::if_anchor(arena, block).ok()??))
    }

    fn of(lease: Lease) -> Option<Self> {
        let fits = size_of::<S>() == 0 || lease.len() == size_of::<Anchored<S>>();
        fits.then_some(Self { lease, state: PhantomData })
    }
}

impl<S> Anchor<S> {
    /// The same anchor with a `T`, if that is what it has.
    pub(crate) fn cast<T: Zeroable + Sync>(self) -> Option<Anchor<T>> {
        Anchor::of(self.lease)
    }

    #[inline]
    pub(crate) fn arena(&self) -> &Arc<Arena> {
        self.lease.arena()
    }

    /// Has the ticket that is about to be published as number `ticket` hold these blocks. The caller
    /// has the write lock, and keeps the result until it has published the ticket or given up.
    #[inline]
    pub(crate) fn claim_all<'a>(
        &self,
        leases: impl Iterator<Item = &'a Lease>,
        ticket: u64,
        deadline: Deadline,
    ) -> Result<Claiming<'_>, MemoryError> {
        let arena = self.arena();
        let member =
            arena.with_collection(deadline, || arena.with_local(|it| arena.enrolled(it)))?;
        self.ledger.set_claimant(Some(member));
        let claiming = Claiming(&self.ledger);
        for lease in leases {
            self.claim(lease, ticket, deadline)?;
            crash::point("put: block claimed");
        }
        Ok(claiming)
    }

    #[inline]
    fn claim(&self, lease: &Lease, ticket: u64, deadline: Deadline) -> Result<(), MemoryError> {
        let (arena, block) = (self.arena(), lease.block());
        assert!(Arc::ptr_eq(arena, lease.arena()), "a ticket holds blocks of its own arena only");
        while !arena.claim(block, Claim::new(self.lease.block(), ticket)) {
            arena.with_collection(deadline, || arena.lock(deadline)?.add_link(block))?;
        }
        Ok(())
    }

    /// Tidies up the claim of a ticket that has been consumed.
    #[inline]
    pub(crate) fn unclaim(&self, lease: &Lease, ticket: u64) {
        self.arena().unclaim(lease.block(), Claim::new(self.lease.block(), ticket));
    }

    /// Ends the claim of a ticket that others may be [reading](Lease::take_if) as the head passes it.
    pub(crate) fn expire(&self, lease: &Lease, ticket: u64) {
        // Whoever seizes the block after this sees where the head is. Whoever did so before is seen
        // by anyone who finds the claim gone.
        self.arena().stamp(lease.block());
        self.unclaim(lease, ticket);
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

/// While this lasts, the claims for a ticket count although it is not yet published.
pub(crate) struct Claiming<'a>(&'a Ledger<AtomicU64>);

impl Drop for Claiming<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.set_claimant(None);
    }
}
