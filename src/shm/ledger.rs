//! The part of a queue that the arena can read: which tickets are unread.
//!
//! A ticket's claims hold until the store that consumes it. Nobody has to release them, so nobody
//! can be killed before doing so.

use std::sync::atomic::Ordering::{Acquire, Release};

use bytemuck::Zeroable;

use super::holds::{BlockId, Claim};
use super::word::{Line, Word};
use crate::sys::crash;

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
    pub segment: BlockId,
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
        Mark { number, position, weight, segment: segment as BlockId }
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
        segment.store(mark.segment.into(), Release);
        crash::point("cursor: spare copy written");
        self.number.0.store(mark.number, Release);
    }
}

/// The tickets from `head` up to `tail` are unread.
#[repr(C)]
#[derive(Default, Zeroable)]
pub(crate) struct Ledger<W> {
    pub tail: Cursor<W>,
    pub head: Cursor<W>,
    /// One more than the member that is making claims for the next ticket, or zero.
    claimant: Line<W>,
}

impl<W: Word> Ledger<W> {
    /// Makes claims for the next ticket count before it is published, for as long as `member`
    /// lives. It may then drop its leases first, and the reader finds itself the only holder.
    #[inline]
    pub(super) fn set_claimant(&self, member: Option<usize>) {
        self.claimant.0.store(member.map_or(0, |member| member as u64 + 1), Release);
    }

    /// How many messages are unread, and their bytes.
    pub(crate) fn unread(&self) -> (u64, u64) {
        let (head, tail) = (self.head.snapshot(), self.tail.snapshot());
        (tail.number - head.number, tail.weight.wrapping_sub(head.weight))
    }

    /// Whether this queue's `claim` on `block` still holds it. When in doubt, it does.
    pub(super) fn honours(
        &self,
        block: BlockId,
        claim: Claim,
        is_alive: impl Fn(usize) -> bool,
    ) -> bool {
        // The claimant is read before the tail and the tail before the head, as each takes over in turn.
        let claimant = self.claimant.0.load(Acquire).checked_sub(1);
        let is_claiming = claimant.is_some_and(|member| is_alive(member as usize));
        let (tail, head) = (self.tail.snapshot(), self.head.number());
        // A claim for a ticket that was never published may have replaced one that is unread.
        block == tail.segment || (!claim.is_before(head) && (is_claiming || head < tail.number))
    }
}
