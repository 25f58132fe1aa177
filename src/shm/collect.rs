//! Freeing the blocks that nobody holds, in steps of bounded work.
//!
//! Whoever lets go of a block marks it as a *suspect*, and a collector examines only those. The
//! marks are hints: a kill may lose one, and a closed voucher leaves none. So a *sweep* goes round
//! all the groups, and marks each block that no member holds. It also clears the bits of dead
//! members. It creeps along while the arena is in use, and hurries after a death.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::heap::Heap;
use super::holds::{
    BlockId, BlockKind, Claim, HoldCheck, Holds, TILE, Tables, UNRECORDED, bit_of, blocks_in,
    group_of,
};
use super::tuning::{GROUPS_PER_STEP, REUSE_LOOKS, TURN};
use super::word::{Word, ones};
use super::{Arena, MemoryError};
use crate::sys::crash;
use crate::sys::time::Deadline;

impl Arena {
    #[inline]
    pub(crate) fn suspect(&self, block: BlockId) {
        self.suspect_all(group_of(block), bit_of(block));
    }

    #[inline]
    fn suspect_all(&self, group: usize, bits: u64) {
        self.groups()[group].suspects.fetch_or(bits, SeqCst);
        let (summary, bit) = (&self.summary()[group / 64], 1 << (group % 64));
        if summary.load(SeqCst) & bit == 0 {
            summary.fetch_or(bit, SeqCst);
        }
    }

    /// For a block that the caller holds, and so will mark again.
    #[inline]
    pub(super) fn clear_suspicion(&self, block: BlockId) {
        self.groups()[group_of(block)].suspects.fetch_and(!bit_of(block), SeqCst);
    }

    /// The groups from `first` on that may have suspects.
    #[inline]
    pub(super) fn suspect_groups(&self, first: usize) -> impl Iterator<Item = usize> {
        let words = self.summary().iter().enumerate().take(self.groups_used().div_ceil(64));
        let groups = words
            .skip(first / 64)
            .flat_map(|(index, word)| ones(word.load(SeqCst)).map(move |place| index * 64 + place));
        groups.filter(move |&group| group >= first)
    }

    /// The suspects in the first few groups that may have any.
    #[inline]
    pub(super) fn suspects(&self) -> impl Iterator<Item = BlockId> {
        let groups = self.suspect_groups(0).take(REUSE_LOOKS.get());
        groups.flat_map(|group| blocks_in(group, self.groups()[group].suspects.load(Relaxed)))
    }

    /// Frees all garbage, and all that the dead held.
    pub(super) fn collect(&self, deadline: Deadline) -> Result<(), MemoryError> {
        self.lock(deadline).map(|heap| {
            heap.find_dead(usize::MAX);
            heap.hurry_sweep();
        })?;
        let mut group = 0;
        self.in_turns(deadline, |heap| heap.sweep_or_collect(&mut group))
    }

    /// Repeats `step` until it returns false, and lets others have the lock now and then.
    pub(super) fn in_turns(
        &self,
        deadline: Deadline,
        mut step: impl FnMut(&Heap<'_>) -> bool,
    ) -> Result<(), MemoryError> {
        while self.lock(deadline)?.one_turn(&mut step) {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Runs `attempt`, and if it fails for want of anything, runs it again after a collection.
    #[inline]
    pub(super) fn with_collection<T>(
        &self,
        deadline: Deadline,
        attempt: impl Fn() -> Result<T, MemoryError>,
    ) -> Result<T, MemoryError> {
        match attempt() {
            Err(MemoryError::Busy) => Err(MemoryError::Busy),
            Err(_) => self.collect(deadline).and_then(|()| attempt()),
            done => done,
        }
    }
}

/// The check for the holder of the arena's lock, under which no anchor is freed.
struct Collector<'a> {
    arena: &'a Arena,
    block: BlockId,
}

impl HoldCheck for Collector<'_> {
    const FOLLOWS_LINKS: bool = true;

    fn claim_counts(&self, claim: Claim) -> bool {
        let Self { arena, block } = *self;
        let is_alive = |member: usize| arena.members()[member].is_alive();
        arena.state(claim.anchor()).kind() == BlockKind::Anchor
            && arena.ledger(claim.anchor()).map_or(true, |it| it.honours(block, claim, is_alive))
    }

    fn voucher_counts(&self) -> bool {
        self.arena.has_voucher(self.block)
    }
}

impl Heap<'_> {
    /// Repeats `step` for one turn. Returns whether the last one said that there is more to do.
    pub(super) fn one_turn(&self, mut step: impl FnMut(&Self) -> bool) -> bool {
        let end = Deadline::after(TURN.get());
        while step(self) {
            if end.has_passed() {
                return true;
            }
        }
        false
    }

    /// One step of a whole collection. A sweep may make suspects in any group, so collecting then
    /// starts again from the first. Returns false if there is nothing left to do.
    pub(super) fn sweep_or_collect(&self, next_group: &mut usize) -> bool {
        let is_sweeping = self.sweep_if_due();
        if is_sweeping {
            *next_group = 0;
        }
        is_sweeping || self.collect_next_group(next_group)
    }

    /// Examines the suspects of the first group from `next` on that has any, and moves `next` past
    /// it. Returns false if there is none.
    pub(super) fn collect_next_group(&self, next: &mut usize) -> bool {
        let Some(group) = self.arena.suspect_groups(*next).next() else { return false };
        self.arena.summary()[group / 64].fetch_and(!(1 << (group % 64)), SeqCst);
        let suspects = self.arena.groups()[group].suspects.swap(0, SeqCst);
        crash::point("collect: suspects taken");
        for block in blocks_in(group, suspects) {
            // What this process cannot map is left to a sweep, and so to some other process.
            let _ = self.free_if_garbage(block);
        }
        *next = group + 1;
        true
    }

    fn free_if_garbage(&self, block: BlockId) -> Result<(), MemoryError> {
        let arena = self.arena;
        match arena.state(block).kind() {
            BlockKind::Free => {}
            BlockKind::Link => {
                let owner = arena.start_of(block) as BlockId;
                // A kill may have left it out of its owner's chain, or behind after its owner.
                let is_orphan =
                    matches!(arena.state(owner).kind(), BlockKind::Free | BlockKind::Link)
                        || arena.chain(owner).all(|(link, _)| link != block);
                if is_orphan {
                    self.free(block, arena.state(block))?;
                }
            }
            _ => {
                let Some(state) = arena.examine(block, &Collector { arena, block }) else {
                    return Ok(());
                };
                let links: Vec<BlockId> =
                    arena.chain(block).skip(1).map(|(link, _)| link).collect();
                if self.free(block, state)? {
                    links
                        .into_iter()
                        .try_for_each(|link| self.free(link, arena.state(link)).map(drop))?;
                    if state.kind() == BlockKind::Anchor {
                        // The freed queue's claims are void now.
                        self.hurry_sweep();
                    }
                }
            }
        }
        Ok(())
    }

    /// Asks the kernel about up to `count` members, going on from where the last call stopped.
    pub(super) fn find_dead(&self, count: usize) {
        let (arena, used) = (self.arena, self.arena.members_used());
        let first = self.state.roll_call.fetch_add(count.min(used) as u64, Relaxed) as usize;
        for member in (first..first + count.min(used)).map(|turn| &arena.members()[turn % used]) {
            if member.is_alive() && arena.has_died(member) {
                member.gone_after.store(self.hurry_sweep(), Release);
                crash::point("collect: member marked dead");
            }
        }
        let forks = arena.forks().load(Acquire);
        if forks & UNRECORDED != 0
            && !arena.has_unrecorded_children()
            && arena.forks().replace(forks, forks & !UNRECORDED)
        {
            self.hurry_sweep();
        }
    }

    /// Has every group visited soon. Returns how many sweeps will be over by then.
    fn hurry_sweep(&self) -> u64 {
        let (over, next) = self.sweep_position();
        let due = over + if next == 0 { 1 } else { 2 };
        self.state.sweeps_due.fetch_max(due, Release);
        due
    }

    fn sweep_position(&self) -> (u64, usize) {
        let sweep = self.state.sweep.load(Relaxed);
        (sweep >> 32, sweep as u32 as usize)
    }

    /// Takes a step of the sweep if that cannot wait, and says whether it did.
    pub(super) fn sweep_if_due(&self) -> bool {
        self.sweep_position().0 < self.state.sweeps_due.load(Relaxed) && self.sweep()
    }

    /// Takes a step of the sweep, unless this process cannot map the members' bits.
    pub(super) fn sweep(&self) -> bool {
        let (arena, (over, first)) = (self.arena, self.sweep_position());
        let members = &arena.members()[..arena.members_used()];
        let groups = first..(first + GROUPS_PER_STEP.get()).min(arena.groups_used());
        let mut leased = [0; GROUPS_PER_STEP.real];
        for (tile, members) in members.chunks(TILE).enumerate() {
            for (group, leased) in groups.clone().zip(&mut leased) {
                let Some(words) = arena.tile(tile, group) else { return false };
                for (member, word) in members.iter().zip(words) {
                    match word.load(Acquire) {
                        0 => {}
                        _ if member.gone_after.load(Relaxed) != 0 => word.store(0, Release),
                        bits => *leased |= bits,
                    }
                }
            }
        }
        crash::point("collect: dead members' bits cleared");
        for (group, leased) in groups.clone().zip(leased) {
            let live = arena.record_runs().leaves[group].used.load(Relaxed);
            // Block zero is taken, and stands for none.
            let unleased = live & !leased & !u64::from(group == 0);
            if unleased != 0 {
                arena.suspect_all(group, unleased);
            }
        }
        if groups.end < arena.groups_used() {
            self.state.sweep.store(over << 32 | groups.end as u64, Release);
            return true;
        }
        self.state.sweep.store((over + 1) << 32, Release);
        let is_gone = |after| (1..=over + 1).contains(&after);
        for member in members.iter().filter(|member| is_gone(member.gone_after.load(Relaxed))) {
            member.vacate();
        }
        true
    }
}
