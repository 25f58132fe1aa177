//! Which processes hold a joinable queue's unfinished tasks, so that a join can tell if any is lost.
//!
//! ```text
//! seat:  | its process's token, or 0 |   | process id | calls under way | tasks held |
//! ```
//!
//! A reader may be killed between taking a task and counting it. So the dead's counts are only a
//! sign. The lost tasks are those that have been taken, less the finished and those of the living.
//! Each step is ordered so that a look from outside can only find too few.
//!
//! A death wakes nobody, so a join looks now and then while a live process is busy with tasks.
//! Otherwise it sleeps on the *bell*, which whoever turns busy rings before it changes anything.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Zeroable;

use crate::sys::futex::{self, Change};

/// The most readers that can be followed at a time.
const SEATS: usize = 256;

const HELD: u64 = (1 << 32) - 1;
const IN_A_CALL: u64 = 1 << 32;
const PID_SHIFT: u32 = 42;
const BUSY: u64 = (1 << PID_SHIFT) - 1;

const UNUSED: u64 = 0;
const FOLLOWING: u64 = 1;
/// A task has been handed to another process, or has had no seat, so the counts mean nothing.
const LOST_TRACK: u64 = 2;

#[repr(C)]
#[derive(Zeroable)]
pub(crate) struct Holders {
    mode: AtomicU64,
    /// A futex, which is odd while a join may be asleep on it.
    bell: AtomicU32,
    seats: [Seat; SEATS],
}

#[repr(C)]
#[derive(Zeroable)]
struct Seat {
    owner: AtomicU64,
    state: AtomicU64,
}

impl Seat {
    fn owner(&self) -> u64 {
        self.owner.load(SeqCst)
    }

    /// Takes away a task, or else all that a dead owner was doing.
    fn release(&self, is_dead: bool) -> bool {
        let less = |state: u64| match state & HELD {
            0 => (is_dead && state & BUSY != 0).then_some(state & !BUSY),
            _ => Some(state - 1),
        };
        self.state.fetch_update(SeqCst, SeqCst, less).is_ok()
    }
}

impl Holders {
    pub(crate) fn start(&self) {
        let _ = self.mode.compare_exchange(UNUSED, FOLLOWING, SeqCst, SeqCst);
    }

    #[inline]
    pub(crate) fn is_following(&self) -> bool {
        self.mode.load(Relaxed) == FOLLOWING
    }

    /// All the seats, from where this process's is likely to be.
    fn seats_from(&self, token: u64) -> impl Iterator<Item = &Seat> {
        let (before, after) = self.seats.split_at(token as usize % SEATS);
        after.iter().chain(before)
    }

    fn seat_for(&self, token: u64, has_died: impl Fn(u64) -> bool) -> Option<&Seat> {
        let claim = |seat: &&Seat| {
            let (owner, state) = (seat.owner(), seat.state.load(SeqCst));
            let is_free = owner == 0 || (has_died(owner) && seat.state.load(SeqCst) & BUSY == 0);
            if !is_free || seat.owner.compare_exchange(owner, token, SeqCst, SeqCst).is_err() {
                return false;
            }
            // Another thread may be using it already.
            let pid = u64::from(std::process::id());
            seat.state.fetch_xor((state >> PID_SHIFT ^ pid) << PID_SHIFT, SeqCst);
            true
        };
        let own = self.seats_from(token).find(|seat| seat.owner() == token);
        own.or_else(|| self.seats_from(token).find(claim))
    }

    /// Runs a `call` that gets or finishes tasks. It must not wait for a message, and it returns how
    /// many it has taken.
    pub(crate) fn during(
        &self,
        token: u64,
        has_died: impl Fn(u64) -> bool,
        call: impl FnOnce() -> u64,
    ) {
        let seat = self.seat_for(token, has_died);
        match seat {
            Some(seat) => _ = seat.state.fetch_add(IN_A_CALL, SeqCst),
            None => self.mode.store(LOST_TRACK, SeqCst),
        }
        if self.bell.load(SeqCst) % 2 == 1 {
            // The call fails only for an address that is not mapped.
            let _ = futex::change_and_wake_all(&self.bell, Change::Increment);
        }
        let taken = call();
        if let Some(seat) = seat {
            seat.state.fetch_add(taken.wrapping_sub(IN_A_CALL), SeqCst);
        }
    }

    /// The bell and its value, if no task can be finished or lost before that changes.
    pub(crate) fn quiet_bell(&self, has_died: impl Fn(u64) -> bool) -> Option<(&AtomicU32, u32)> {
        let value = self.bell.fetch_or(1, SeqCst) | 1;
        let is_busy = |seat: &Seat| seat.state.load(SeqCst) & BUSY != 0 && !has_died(seat.owner());
        let is_quiet = !self.seats.iter().any(is_busy) && self.mode.load(SeqCst) == FOLLOWING;
        is_quiet.then_some((&self.bell, value))
    }

    /// Follows the finishing of a task. A process that holds none answers for a dead one's.
    pub(crate) fn finished(&self, token: u64, has_died: impl Fn(u64) -> bool) {
        let is_own = |seat: &Seat| seat.owner() == token && seat.release(false);
        let is_orphan =
            |seat: &Seat| seat.owner() != 0 && has_died(seat.owner()) && seat.release(true);
        if !self.seats_from(token).any(is_own) && !self.seats.iter().any(is_orphan) {
            self.mode.store(LOST_TRACK, SeqCst);
        }
    }

    /// Clears what the dead have left, if `all_are_done`, so that none is blamed for a later loss.
    pub(crate) fn acquit(&self, all_are_done: impl Fn() -> bool, has_died: impl Fn(u64) -> bool) {
        for seat in &self.seats {
            let state = seat.state.load(SeqCst);
            if state & BUSY != 0 && has_died(seat.owner()) && all_are_done() {
                let _ = seat.state.compare_exchange(state, state & !BUSY, SeqCst, SeqCst);
            }
        }
    }

    /// How many of the tasks that have been `taken` are lost, and the id of a process that died with
    /// one. `done` gives the count of the finished, and both wrap around.
    pub(crate) fn lost(
        &self,
        taken: u32,
        done: impl FnOnce() -> u32,
        has_died: impl Fn(u64) -> bool,
    ) -> Option<(u32, u32)> {
        let (mut held, mut suspect) = (0, None);
        for seat in &self.seats {
            match seat.state.load(SeqCst) {
                state if state & BUSY == 0 => {}
                state if has_died(seat.owner()) => suspect = Some((state >> PID_SHIFT) as u32),
                state if state & BUSY >= IN_A_CALL => return None,
                state => held += (state & HELD) as u32,
            }
        }
        let lost = taken.wrapping_sub(done()).wrapping_sub(held);
        Some((lost, suspect?)).filter(|_| lost as i32 > 0 && self.mode.load(SeqCst) == FOLLOWING)
    }
}
