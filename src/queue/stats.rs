//! Figures about queues and their arena.

use std::cmp::Reverse;
use std::time::Duration;

use super::host::Host;
use super::log;
use super::protocol::Protocol;
use super::raw::RawQueue;
use crate::shm::{self, Anchor, MemoryError, ProcessStats};
use crate::sys::time::Deadline;

/// A queue and its arena at about one moment. Peers may have changed any figure since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The messages that wait in this queue.
    pub messages: usize,
    /// The arena's bytes that some process or unread message holds.
    pub bytes_in_use: u64,
    /// The arena's other bytes: its tables, padding, and free pages that are kept for reuse.
    pub bytes_cached: u64,
    /// The most bytes that may be in use.
    pub bytes_limit: u64,
    /// The live processes that are attached to the arena.
    pub processes: usize,
    /// How often one of this queue's locks, or the arena's, was taken over from a dead holder.
    pub recoveries: u64,
}

/// The arena and its holders at about one moment. [`stats`] gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArenaStats {
    /// The bytes that some process or unread message holds.
    pub bytes_in_use: u64,
    /// The arena's other bytes: its tables, padding, and free pages that are kept for reuse.
    pub bytes_cached: u64,
    /// The most bytes that may be in use.
    pub bytes_limit: u64,
    /// The live processes, with those that hold the most first.
    pub processes: Vec<ProcessStats>,
    /// The queues of all those processes, with the fullest first.
    pub queues: Vec<QueueStats>,
}

/// What waits in one queue, or is kept by one broadcast.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// What [`id`](crate::PicklingQueue::id) gives on any of its handles.
    pub id: u64,
    /// The name that it was created with, if any.
    pub name: Option<String>,
    /// The id of the process that made it.
    pub creator: u32,
    /// The unread messages.
    pub messages: usize,
    /// The unread messages' pickles and the storage of their tensors, in bytes.
    pub bytes: u64,
    /// How long the oldest has waited. It is unknown for a broadcast, and if a stopped peer has the
    /// queue locked.
    pub oldest: Option<Duration>,
}

/// Says who holds the arena in which this process allocates. Getting the figures frees what dead
/// processes held.
///
/// ```
/// use pickling_queue::{PicklingQueue, Tensor};
///
/// let queue = PicklingQueue::<Tensor>::new()?;
/// queue.put(Tensor::from_slice(&[0u8; 100_000], &[100_000])?)?;
///
/// let fullest = &pickling_queue::stats()?.queues[0];
/// assert!(fullest.id == queue.id() && fullest.bytes >= 100_000);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn stats() -> Result<ArenaStats, MemoryError> {
    /// What all the queues' read locks are given between them.
    const LOCK_TIME: Duration = Duration::from_secs(1);

    let Some(arena) = shm::existing_home() else {
        let (bytes_limit, processes, queues) = (shm::initial_limit()?, Vec::new(), Vec::new());
        return Ok(ArenaStats { bytes_in_use: 0, bytes_cached: 0, bytes_limit, processes, queues });
    };
    let (usage, processes) = (arena.usage(), arena.processes());
    let deadline = Deadline::after(LOCK_TIME);
    let mut queues = Vec::from_iter(Anchor::<()>::all(&arena).map(|queue| {
        let (label, (messages, bytes)) = (&queue.label, queue.ledger.unread());
        QueueStats {
            id: label.id,
            name: label.name(),
            creator: label.creator as u32,
            messages: messages as usize,
            bytes,
            oldest: queue.cast().and_then(|queue| log::age_of_oldest(&queue, deadline)),
        }
    }));
    queues.sort_by_key(|queue| (Reverse(queue.bytes), queue.id));
    let (bytes_in_use, bytes_cached, bytes_limit) = (usage.in_use, usage.cached, usage.limit);
    Ok(ArenaStats { bytes_in_use, bytes_cached, bytes_limit, processes, queues })
}

impl RawQueue {
    /// Figures about the queue and its arena.
    pub fn stats(&self) -> Stats {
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
