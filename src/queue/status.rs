//! What can be asked of a queue without changing it.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use super::host::Host;
use super::protocol::Protocol;
use super::raw::RawQueue;

/// A queue's counts. A peer may change any of them at any moment.
#[derive(Clone, Copy)]
pub struct Status<'a>(&'a RawQueue);

impl RawQueue {
    /// The queue's counts.
    #[inline]
    pub fn status(&self) -> Status<'_> {
        Status(self)
    }
}

impl Status<'_> {
    /// The number that stands for the queue in [`stats`](crate::stats).
    pub fn id(self) -> u64 {
        self.0.common.anchor.label.id
    }

    /// How many messages wait.
    #[inline]
    pub fn waiting(self) -> u64 {
        self.0.len()
    }

    /// Whether a message waits.
    #[inline]
    pub fn has_message(self) -> bool {
        self.0.likely_has_message()
    }

    /// How many messages have ever been put.
    #[inline]
    pub fn sent(self) -> u64 {
        self.0.ledger().tail.number()
    }

    /// How many messages have ever been taken.
    pub fn taken(self) -> u64 {
        self.0.ledger().head.number()
    }

    /// The most messages that may wait.
    pub fn capacity(self) -> Option<u64> {
        Some(self.0.control().capacity.load(Relaxed)).filter(|&limit| limit != u64::MAX)
    }

    /// Whether even the shortest message would have to wait.
    pub fn is_full(self) -> bool {
        !self.0.has_room(1)
    }

    /// Whether a message of `weight` bytes would fit.
    #[inline]
    pub(crate) fn has_room_for(self, weight: u64) -> bool {
        !self.0.is_bounded() || self.0.likely_has_room(weight)
    }

    /// How many writers have been found dead with the lock.
    pub fn dead_writers(self) -> u64 {
        self.0.control().write.lock.recoveries()
    }

    /// The ids of the threads that hold the write lock, the read lock and the arena's lock.
    pub(crate) fn lock_holders(self) -> impl Iterator<Item = u32> {
        let (control, arena) = (self.0.control(), self.0.arena());
        [control.write.lock.holder(), control.read.lock.holder(), arena.lock_holder()]
            .into_iter()
            .flatten()
    }

    /// How often the write lock, the read lock and the arena's lock had to be waited for, and how
    /// many blocks were made under the last. The benchmarks count these.
    pub fn lock_counts(self) -> [u64; 4] {
        let (control, (waits, blocks)) = (self.0.control(), self.0.arena().lock_counts());
        [control.write.lock.contentions(), control.read.lock.contentions(), waits, blocks]
    }
}

impl fmt::Debug for Status<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Status").field("waiting", &self.waiting()).finish_non_exhaustive()
    }
}
