//! Who holds the arena.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::error::Size;
use super::holds::{TILE, Tables, blocks_in};
use super::{Anchor, Arena};
use crate::sys::time::Deadline;

/// What one process holds of the arena.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessStats {
    /// The process's id.
    pub pid: u32,
    /// The bytes of its blocks. A block that several processes hold counts for each.
    pub bytes: u64,
    /// The blocks that the process holds: one for each tensor's storage, and one for each queue.
    pub blocks: usize,
}

/// An arena's totals.
pub(crate) struct Usage {
    pub in_use: u64,
    pub cached: u64,
    pub limit: u64,
    pub processes: usize,
    pub recoveries: u64,
}

impl Arena {
    /// Collects first. If a stopped peer holds the lock, the figures include garbage.
    pub(crate) fn usage(&self) -> Usage {
        let _ = self.collect(Deadline::Now);
        let live = self.record_runs().leaves[..self.groups_used()].iter().enumerate();
        let in_use = live.map(|(group, leaf)| self.bytes_of(group, leaf.used.load(Relaxed))).sum();
        let members = &self.members()[..self.members_used()];
        // The kernel's figure also has the tables in it.
        let resident =
            self.file.resident().unwrap_or_else(|| self.bytes_charged() + self.bytes_cached());
        Usage {
            in_use,
            cached: resident.saturating_sub(in_use),
            limit: self.limit(),
            processes: members.iter().filter(|member| member.is_alive()).count(),
            recoveries: self.header().heap.0.lock.recoveries(),
        }
    }

    /// The most bytes that may be in use.
    #[inline]
    pub(crate) fn limit(&self) -> u64 {
        self.notices().limit.load(Relaxed)
    }

    /// The bytes that were asked for, in some of a group's blocks.
    fn bytes_of(&self, group: usize, bits: u64) -> u64 {
        blocks_in(group, bits).map(|block| self.record(block).len.load(Relaxed)).sum()
    }

    /// How often the arena's lock had to be waited for, and how many blocks were made under it.
    pub(crate) fn lock_counts(&self) -> (u64, u64) {
        let heap = &self.header().heap.0;
        (heap.lock.contentions(), heap.births.load(Relaxed))
    }

    /// The live processes, with those that hold the most first.
    pub(crate) fn processes(&self) -> Vec<ProcessStats> {
        let members = self.members()[..self.members_used()].iter().enumerate();
        let mut all: Vec<(usize, ProcessStats)> = members
            .filter(|(_, member)| member.is_alive())
            .map(|(number, member)| (number, member.pid.load(Acquire) as u32))
            .filter(|&(_, pid)| pid != 0)
            .map(|(number, pid)| (number, ProcessStats { pid, bytes: 0, blocks: 0 }))
            .collect();
        for group in 0..self.groups_used() {
            // Forks mostly hold the same blocks, so the last sum is likely to serve again.
            let (mut summed, mut bytes) = (0, 0);
            for (number, process) in &mut all {
                let words = self.tile(*number / TILE, group);
                let bits = words.map_or(0, |words| words[*number % TILE].load(Relaxed));
                if bits == 0 {
                    continue;
                }
                if bits != summed {
                    (summed, bytes) = (bits, self.bytes_of(group, bits));
                }
                process.bytes += bytes;
                process.blocks += bits.count_ones() as usize;
            }
        }
        all.sort_by_key(|(_, process)| Reverse(process.bytes));
        all.into_iter().map(|(_, process)| process).collect()
    }

    /// The few processes and queues that hold the most, in words.
    pub(super) fn largest_holders(self: &Arc<Self>) -> String {
        let processes = self.processes().into_iter().map(|ProcessStats { pid, bytes, .. }| {
            let this = if pid == std::process::id() { " (this one)" } else { "" };
            (bytes, format!("process {pid}{this} with {}", Size(bytes)))
        });
        let queues = Anchor::<()>::all(self).map(|queue| {
            let (label, (messages, bytes)) = (&queue.label, queue.ledger.unread());
            let name = label.name().map_or(label.id.to_string(), |name| format!("{name:?}"));
            let (creator, size) = (label.creator, Size(bytes));
            (bytes, format!("queue {name} of process {creator} with {size} in {messages} unread"))
        });
        let mut holders: Vec<_> = processes.chain(queues).filter(|&(bytes, _)| bytes > 0).collect();
        holders.sort_by_key(|&(bytes, _)| Reverse(bytes));
        Vec::from_iter(holders.into_iter().take(3).map(|(_, words)| words)).join(", ")
    }
}
