//! Finding the blocks that nobody holds.
//!
//! A collection runs under the arena's lock while others go on taking and dropping leases; see
//! [`lease`](super::lease) for why it misses none. Each of its stores leaves a valid arena, so the
//! next collection simply finishes one that was killed.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use super::heap::{BYTES_PER_LEASE, Heap};
use super::layout::{self, BlockHeader, Entry, Kind, LEASES_PER_PAGE, Page};
use super::member::{DEAD, IMMORTAL, VOUCHER};
use super::{Arena, Block, Lease, MemoryError};
use crate::sys::crash;
use crate::sys::time::Deadline;

/// How hard a collection looks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// At the table as it stands.
    Garbage,
    /// Also for members that have died, which takes a system call for each.
    Dead,
}

/// What a collection found.
pub(super) struct Census {
    began: u64,
    /// A block for each valid lease, sorted.
    held: Vec<Block>,
}

impl Census {
    fn spares(&self, block: Block, header: &BlockHeader) -> bool {
        self.held.binary_search(&block).is_ok() || header.leased_at.load(SeqCst) >= self.began
    }
}

/// An arena's figures, as of a fresh collection.
pub(crate) struct Usage {
    pub in_use: u64,
    pub cached: u64,
    pub limit: u64,
    pub processes: usize,
    pub recoveries: u64,
}

impl Arena {
    /// Records `work` done, and says whether enough has been done to pay for a collection.
    pub(super) fn owes_collection(&self, work: u64) -> bool {
        let leases = &self.header().leases;
        leases.debt.fetch_add(work, Relaxed).saturating_add(work) >= leases.cost.load(Relaxed)
    }

    /// Collects if `work` pays for it and the lock is free. Returns whether it did.
    pub(super) fn collect_if_owed(&self, work: u64) -> bool {
        self.owes_collection(work)
            && self.try_lock().is_some_and(|heap| heap.collect(Scope::Garbage).is_ok())
    }

    /// Frees what the dead held, if the lock is free.
    pub(super) fn try_reap(&self) {
        // A failure leaves the garbage to the next collection.
        let _ = self.try_lock().map(|heap| heap.collect(Scope::Dead));
    }

    /// Whether `lease` is the only one on its block. Says no if copying is quicker than asking.
    pub(super) fn is_sole(&self, lease: &Lease) -> bool {
        // Scanning a lease takes about as long as copying a thirty-second of what pays for it.
        let worthwhile = self.header().leases.cost.load(Relaxed) * (BYTES_PER_LEASE / 32);
        if (lease.len() as u64) < worthwhile {
            return false;
        }
        self.lock(Deadline::Now).and_then(|heap| heap.collect(Scope::Dead)).is_ok_and(|census| {
            census.held.iter().filter(|&&block| block == lease.block()).count() == 1
                && lease.header().leased_at.load(SeqCst) < census.began
                && self.header().leases.copied_at.load(SeqCst) < census.began
        })
    }

    /// If a stopped peer holds the lock, the figures are those of the last collection.
    pub(crate) fn usage(&self) -> Usage {
        let _ = self.lock(Deadline::Now).map(|heap| heap.collect(Scope::Dead));
        let header = self.header();
        let in_use = header.heap.in_use.load(Relaxed);
        let mut members: Vec<u64> = self.owned_pages().map(|(_, id, _)| id).collect();
        members.retain(|id| id & (DEAD | VOUCHER) == 0);
        members.sort_unstable();
        members.dedup();
        Usage {
            in_use,
            cached: self.file.resident().saturating_sub(in_use),
            limit: header.limit.load(Relaxed),
            processes: members.len(),
            recoveries: header.heap.lock.recoveries(),
        }
    }

    fn owned_pages(&self) -> impl Iterator<Item = (&AtomicU64, u64, &Page)> {
        let used = self.header().leases.pages_used.load(SeqCst) as usize;
        let pages = self.owners().iter().zip(self.pages()).take(used);
        pages.map(|(owner, page)| (owner, owner.load(SeqCst), page)).filter(|(_, id, _)| *id != 0)
    }
}

impl Heap<'_> {
    pub(super) fn collect(&self, scope: Scope) -> Result<Census, MemoryError> {
        if scope == Scope::Dead {
            self.find_dead();
        }
        let leases = &self.arena.header().leases;
        loop {
            let began = leases.clock.fetch_add(1, SeqCst) + 1;
            fence(SeqCst);
            let mut census = Census { began, held: Vec::new() };
            let tickets = self.scan(&mut census);
            match leases.copied_at.load(SeqCst) {
                u64::MAX => return Ok(census),
                copied_at if copied_at >= began => continue,
                _ => {}
            }
            self.settle_tickets(&mut census, tickets)?;
            self.sweep(&census)?;
            leases.debt.store(0, Relaxed);
            return Ok(census);
        }
    }

    fn find_dead(&self) {
        let mut alive = BTreeMap::from([(IMMORTAL, true)]);
        for (owner, id, _) in self.arena.owned_pages().filter(|(_, id, _)| id & DEAD == 0) {
            if !*alive.entry(id).or_insert_with(|| self.arena.file.is_locked_elsewhere(id)) {
                owner.store(id | DEAD, Relaxed);
                crash::point("collect: member marked dead");
            }
        }
    }

    /// Notes the leases of live members, and returns those of tickets, each with whether its
    /// sender is dead. A dead member's page is freed once no ticket's lease is left in it.
    fn scan(&self, census: &mut Census) -> Vec<(&Entry, bool)> {
        let mut tickets = Vec::new();
        let mut pages = 0;
        for (owner, id, page) in self.arena.owned_pages() {
            let (dead, earlier) = (id & DEAD != 0, tickets.len());
            for entry in page.iter().filter(|entry| entry.block.load(Acquire) != 0) {
                // Only a collection changes a ticket's lease. A process's may change under us, but
                // whatever takes its place is stamped.
                match (entry.ledger.load(Acquire), dead) {
                    (0, false) => census.held.push(entry.block.load(Acquire)),
                    (0, true) => entry.block.store(0, Relaxed),
                    _ => tickets.push((entry, dead)),
                }
            }
            if dead && tickets.len() == earlier {
                crash::point("collect: page emptied");
                owner.store(0, Release);
            }
            pages += 1;
        }
        self.arena.header().leases.cost.store(pages * LEASES_PER_PAGE as u64, Relaxed);
        census.held.sort_unstable();
        tickets
    }

    /// Adds what live queues hold to the census, and empties the leases that have run out.
    fn settle_tickets(
        &self,
        census: &mut Census,
        tickets: Vec<(&Entry, bool)>,
    ) -> Result<(), MemoryError> {
        let mut held = Vec::new();
        for (entry, sender_dead) in tickets {
            let (queue, ticket) = (entry.ledger.load(Relaxed), entry.ticket.load(Relaxed));
            let ledger = self.arena.ledger(queue)?;
            let consumed = ticket < ledger.head.number();
            let abandoned = sender_dead && ticket >= ledger.tail.number();
            if consumed || abandoned || !census.spares(queue, self.arena.block(queue)?) {
                entry.block.store(0, Release);
                crash::point("collect: ticket's lease emptied");
            } else {
                held.push(entry.block.load(Relaxed));
            }
        }
        self.for_each_block(|block, header| {
            if header.kind.load(Acquire) == Kind::Ledger as u32 && census.spares(block, header) {
                held.push(self.arena.ledger(block)?.tail.snapshot().segment);
            }
            Ok(())
        })?;
        census.held.append(&mut held);
        census.held.sort_unstable();
        Ok(())
    }

    fn sweep(&self, census: &Census) -> Result<(), MemoryError> {
        self.state.rover.store(0, Relaxed);
        let (mut link, mut in_use) = (&self.state.first, 0);
        self.for_each_block(|block, header| {
            if census.spares(block, header) {
                let extent = layout::extent(block, header.len.load(Relaxed));
                in_use += extent.end - extent.start;
                link = &header.next;
            } else {
                link.store(header.next.load(Relaxed), Release);
                crash::point("collect: block unlinked");
            }
            Ok(())
        })?;
        self.state.in_use.store(in_use, Relaxed);
        Ok(())
    }
}
