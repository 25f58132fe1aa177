//! Figures about a queue and its arena.

use super::protocol::{Host, Protocol};
use super::raw::RawQueue;

/// A queue and its arena at about one moment. Peers may have changed any figure since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The messages that wait in this queue.
    pub messages: usize,
    /// The arena's bytes that some process or unread message holds.
    pub bytes_in_use: u64,
    /// The arena's other bytes: its own tables, and free pages that are kept for reuse.
    pub bytes_cached: u64,
    /// The most bytes that may be in use.
    pub bytes_limit: u64,
    /// The live processes that are attached to the arena.
    pub processes: usize,
    /// How often one of this queue's locks, or the arena's, was taken over from a dead holder.
    pub recoveries: u64,
}

impl RawQueue {
    pub(super) fn stats(&self) -> Stats {
        let (usage, control) = (self.arena().usage(), self.control());
        Stats {
            messages: self.len() as usize,
            bytes_in_use: usage.in_use,
            bytes_cached: usage.cached,
            bytes_limit: usage.limit,
            processes: usage.processes,
            recoveries: usage.recoveries
                + control.write.lock.recoveries()
                + control.read.lock.recoveries(),
        }
    }
}
