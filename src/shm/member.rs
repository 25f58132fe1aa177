//! A process's membership of an arena: its proof of life, and the count of its leases.
//!
//! A member has an id that is never reused, and locks that byte of the arena's file. The kernel
//! drops the lock when the process dies. The shared tables have one bit for each block that the
//! member holds, and only the process knows how many leases stand behind that bit.
//!
//! So a fork copies one bit for each block, into a place that the child's membership comes with.
//! A fork cannot report a failure, and has two ways to get by:
//!
//! - With no descriptor for a lock, the child is known by its process id.
//! - With no place among the members, it is *unrecorded*, and locks byte zero. Nothing is freed
//!   until every such child has ended or found a place.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::holds::{
    BlockId, BlockKind, Holds, State, TILE, Tables, UNRECORDED, UNRECORDED_FOR_GOOD, bit_of,
    group_of,
};
use super::layout::Member;
use super::registry::{self, Registry};
use super::tuning::LITTLE;
use super::window::Windows;
use super::word::Word;
use super::{Arena, MemoryError};
use crate::sys::memfd::Memfd;
use crate::sys::mmap::Pin;
use crate::sys::time::{self, Deadline};
use crate::sys::{crash, limits, poll, process};

/// Set in the id of a member that has no lock.
const BY_PID: u64 = 1 << 63;
const UNRECORDED_BYTE: u64 = 0;

#[derive(Default)]
pub(super) struct Membership {
    /// Locked only inside the registry's lock, so a fork never finds it held.
    local: Mutex<Local>,
    /// This process's [token](Arena::own_token), or zero.
    token: AtomicU64,
}

/// What only this process knows.
#[derive(Default)]
pub(super) struct Local {
    /// This process's place among the members, from its first lease on.
    number: Option<usize>,
    /// Keeps its lock.
    pin: Option<Pin>,
    leases: Vec<Option<Box<GroupLeases>>>,
    open_ends: usize,
    /// Set from closing the last queue until the next allocation or queue.
    is_winding_down: bool,
    /// The bytes that this process has dropped in an idle arena, and not yet given back.
    dropped_idle: u64,
    pub windows: Windows,
}

struct GroupLeases {
    /// The blocks whose count is not zero.
    bits: u64,
    counts: [u32; 64],
}

/// What a child will need, made before the fork so that no moment leaves its blocks unheld.
pub(super) struct ChildMembership {
    number: Option<usize>,
    proof: Option<Memfd>,
    /// Why the child would share what this process has received, if it would.
    not_isolated: Option<io::Error>,
}

impl Member {
    /// False if the place is free, or its member is known to be dead.
    pub(super) fn is_alive(&self) -> bool {
        self.id.load(Acquire) != 0 && self.gone_after.load(Acquire) == 0
    }

    /// Frees the place of a dead member whose bits are gone.
    pub(super) fn vacate(&self) {
        // Only a lock can then prove the member alive, so after a kill here it is found dead again.
        self.id.store(self.id.load(Relaxed) & !BY_PID, Release);
        self.pid.store(0, Release);
        self.gone_after.store(0, Release);
        crash::point("collect: place half vacated");
        self.id.store(0, Release);
    }
}

impl Local {
    fn count(&self, block: BlockId) -> u32 {
        let group = self.leases.get(group_of(block)).and_then(Option::as_ref);
        group.map_or(0, |group| group.counts[block as usize % 64])
    }

    #[inline]
    fn set_count(&mut self, block: BlockId, count: u32) {
        if self.leases.len() <= group_of(block) {
            self.leases.resize_with(group_of(block) + 1, || None);
        }
        let empty = || Box::new(GroupLeases { bits: 0, counts: [0; 64] });
        let group = self.leases[group_of(block)].get_or_insert_with(empty);
        group.counts[block as usize % 64] = count;
        group.bits =
            if count == 0 { group.bits & !bit_of(block) } else { group.bits | bit_of(block) };
    }

    /// The groups in which it holds any block, with their bits.
    fn held(&self) -> impl Iterator<Item = (usize, u64)> {
        let bits = self.leases.iter().map(|group| group.as_ref().map_or(0, |group| group.bits));
        bits.enumerate().filter(|&(_, bits)| bits != 0)
    }
}

impl Arena {
    /// Runs `work`, which must drop no lease, while no other thread can take one or fork.
    #[inline]
    pub(super) fn with_local<T>(&self, work: impl FnOnce(&mut Local) -> T) -> T {
        work(&mut self.local(&registry::lock()))
    }

    #[inline]
    fn local(&self, _outer: &Registry) -> MutexGuard<'_, Local> {
        self.membership.local.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn own_number(&self) -> Option<usize> {
        self.with_local(|local| local.number)
    }

    /// A number that stands for this process and no other, ever, unless it is unrecorded.
    pub(crate) fn own_token(&self) -> Option<u64> {
        Some(self.membership.token.load(Relaxed)).filter(|&token| token != 0)
    }

    /// Like [`own_token`](Self::own_token), but an unrecorded process first becomes a member.
    #[inline]
    pub(crate) fn token(&self, deadline: Deadline) -> Result<u64, MemoryError> {
        let enrol = || self.with_collection(deadline, || self.with_local(|it| self.enrolled(it)));
        self.own_token().map_or_else(|| enrol().map(|number| self.token_of(number)), Ok)
    }

    /// Whether the process with this token is dead. It asks the kernel.
    pub(crate) fn has_token_died(&self, token: u64) -> bool {
        !self.is_token_alive(token) || self.has_died(&self.members()[self.number_of(token)])
    }

    /// A descriptor that turns readable when the process with this token ends, unless it has.
    pub(crate) fn watch_token(&self, token: u64) -> Option<OwnedFd> {
        let pid = self.members()[self.number_of(token)].pid.load(Acquire);
        let watch = process::pidfd(pid as u32).ok()?;
        // Asked afterwards, since the id may have gone to another process.
        let is_over = self.has_token_died(token) || poll::is_ready_by(watch.as_fd(), Deadline::Now);
        (!is_over).then_some(watch)
    }

    /// Whether the process with this token is not yet known to be dead.
    pub(crate) fn is_token_alive(&self, token: u64) -> bool {
        let number = self.number_of(token);
        self.members()[number].is_alive() && self.token_of(number) == token
    }

    fn number_of(&self, token: u64) -> usize {
        (token & (self.layout.members - 1)) as usize
    }

    fn token_of(&self, number: usize) -> u64 {
        (self.members()[number].id.load(Relaxed) & !BY_PID) * self.layout.members + number as u64
    }

    /// This process's place among the members, taken now if it had none.
    #[inline]
    pub(super) fn enrolled(&self, local: &mut Local) -> Result<usize, MemoryError> {
        local.number.map_or_else(|| self.enrol(local), Ok)
    }

    #[cold]
    fn enrol(&self, local: &mut Local) -> Result<usize, MemoryError> {
        let id = self.new_member_id();
        let pin = Pin::new(&self.proof_on(id)?)?;
        let number = self.take_place(id)?;
        self.members()[number].pid.store(std::process::id().into(), Release);
        // An unrecorded child holds blocks already.
        self.inherit(number, local.held());
        local.pin = Some(pin);
        self.set_number(local, Some(number));
        Ok(number)
    }

    fn set_number(&self, local: &mut Local, number: Option<usize>) {
        local.number = number;
        self.membership.token.store(number.map_or(0, |number| self.token_of(number)), Relaxed);
    }

    fn new_member_id(&self) -> u64 {
        self.header().last_member.fetch_add(1, Relaxed) + 1
    }

    /// A new description of the file, with a lock on `byte`.
    pub(super) fn proof_on(&self, byte: u64) -> Result<Memfd, MemoryError> {
        let proof = self.file.reopen()?;
        proof.lock_byte(byte)?;
        Ok(proof)
    }

    fn take_place(&self, id: u64) -> Result<usize, MemoryError> {
        let members = self.members().iter().enumerate();
        for (number, member) in members.filter(|(_, member)| member.id.load(Relaxed) == 0) {
            // Dropping a lease cannot fail, so all of the tile is mapped now.
            self.try_tile(number / TILE, 0)?;
            self.try_tile(number / TILE, self.groups().len() - 1)?;
            self.notices().members_used.fetch_max(number as u64 + 1, AcqRel);
            if member.id.replace(0, id) {
                crash::point("lease: place taken");
                return Ok(number);
            }
        }
        Err(MemoryError::Processes { processes: self.members().len() })
    }

    /// Asks the kernel. In doubt, it has not.
    pub(super) fn has_died(&self, member: &Member) -> bool {
        match (member.id.load(Acquire), member.pid.load(Acquire)) {
            (0, _) => false,
            (id, pid) if id & BY_PID != 0 => pid != 0 && !process::exists(pid as u32),
            (id, _) => !self.file.is_locked_elsewhere(id),
        }
    }

    pub(super) fn has_unrecorded_children(&self) -> bool {
        self.file.is_locked_elsewhere(UNRECORDED_BYTE)
    }

    /// Counts one more lease on a block that something holds throughout.
    #[inline]
    pub(super) fn add_lease(&self, block: BlockId) -> Result<(), MemoryError> {
        self.with_local(|local| {
            let count = local.count(block);
            if count == 0 {
                self.join(self.enrolled(local)?, block);
            }
            let too_many = MemoryError::Leases { leases: u32::MAX as usize };
            local.set_count(block, count.checked_add(1).ok_or(too_many)?);
            Ok(())
        })
    }

    /// Counts one more lease on a block, if it can be moved from state `old` to `new`.
    #[inline]
    pub(super) fn seize_lease(
        &self,
        block: BlockId,
        old: State,
        new: State,
    ) -> Result<bool, MemoryError> {
        self.with_local(|local| {
            let (member, count) = (self.enrolled(local)?, local.count(block));
            let seized = self.seize(member, block, old, new);
            if seized {
                local.set_count(block, count.saturating_add(1));
                local.is_winding_down &= new.kind() != BlockKind::Data;
            } else if count == 0 {
                self.leave(member, block);
                // Our bit may have made a collector pass it over.
                self.suspect(block);
            }
            Ok(seized)
        })
    }

    #[inline]
    pub(super) fn drop_lease(&self, block: BlockId) {
        // Read first, since the record may be someone else's afterwards.
        let is_writable = self.state(block).kind() == BlockKind::Writable;
        let size = self.record(block).size.load(Relaxed);
        let gives_back = self.with_local(|local| {
            let count = local.count(block) - 1;
            local.set_count(block, count);
            let member = local.number.filter(|_| count == 0)?;
            self.leave(member, block);
            // With no queue open, or with every reader asleep for good, no later call may come to give
            // the pages back.
            if self.is_idle(time::coarse_millis()) {
                local.dropped_idle += size;
            }
            let is_much = local.dropped_idle >= LITTLE;
            local.dropped_idle *= u64::from(!is_much);
            Some(is_much || local.is_winding_down || (is_writable && local.open_ends == 0))
        });
        let Some(gives_back) = gives_back else { return };
        // If a ticket has it, its reader will do this.
        if self.record(block).claim.load(Acquire) == 0 {
            self.suspect(block);
        }
        self.announce_room();
        if gives_back {
            self.give_back_now();
        }
    }

    /// This process's place, if it has exactly one lease on `block`.
    pub(super) fn number_if_one_lease(&self, block: BlockId) -> Option<usize> {
        self.with_local(|local| local.number.filter(|_| local.count(block) == 1))
    }

    pub(super) fn count_open_end(&self) {
        self.with_local(|local| {
            local.open_ends += 1;
            local.is_winding_down = false;
        });
    }

    /// Returns how many are left.
    pub(super) fn count_closed_end(&self) -> usize {
        self.with_local(|local| {
            local.open_ends -= 1;
            local.open_ends
        })
    }

    /// Until this process allocates or opens a queue, what it drops goes back to the kernel at once.
    pub(super) fn stop_caching(&self) {
        self.with_local(|local| local.is_winding_down = local.open_ends == 0);
    }

    /// Gives the child that is about to be forked a hold on all that this process holds.
    pub(super) fn prepare_child(&self, registry: &Registry) -> ChildMembership {
        let mut local = self.local(registry);
        let not_isolated = local.windows.retire().err();
        if local.held().next().is_none() {
            return ChildMembership { number: None, proof: None, not_isolated };
        }
        // A process that only forks must clean up after its children too.
        self.tidy_if_due();
        let id = self.new_member_id();
        let proof = self.proof_on(id).ok();
        let take_place = || self.take_place(if proof.is_some() { id } else { id | BY_PID });
        let Ok(number) = self.with_collection(Deadline::after(Duration::ZERO), take_place) else {
            let proof = proof.filter(|proof| proof.lock_byte(UNRECORDED_BYTE).is_ok());
            self.count_fork(if proof.is_some() { UNRECORDED } else { UNRECORDED_FOR_GOOD });
            return ChildMembership { number: None, proof, not_isolated };
        };
        self.inherit(number, local.held());
        ChildMembership { number: Some(number), proof, not_isolated }
    }

    /// Makes a forked child the member that was prepared for it.
    pub(super) fn become_child(&self, registry: &Registry, child: ChildMembership) {
        if let Some(error) = child.not_isolated {
            process::abort_with(&format!(
                "pickling-queue: ending a forked child, which would share its parent's arrays: \
                 {error}; raise vm.max_map_count\n"
            ));
        }
        let mut local = self.local(registry);
        self.set_number(&mut local, child.number);
        local.pin = child.proof.as_ref().and_then(|proof| Pin::new(proof).ok());
        if local.pin.is_none() {
            // The open descriptor keeps the lock instead, at worst for too long.
            std::mem::forget(child.proof);
        }
        // Anywhere else, its id would be taken for some other process's.
        let is_here = || limits::pid_namespace().is_ok_and(|it| it == self.layout.pid_namespace);
        if let Some(member) = child.number.map(|number| &self.members()[number])
            && (member.id.load(Relaxed) & BY_PID == 0 || is_here())
        {
            member.pid.store(std::process::id().into(), Release);
        }
    }
}
