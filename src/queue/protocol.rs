//! Who may write or read, and who sleeps and is woken. This code is model-checked as it stands.
//!
//! Writers hold the write lock and move the ledger's tail. Readers hold the read lock and move its
//! head. Each move is one store, so a holder that is killed leaves nothing to repair.
//!
//! Sleepers wait on a *bell*: a descriptor that stays readable from when it is rung until it is
//! drained. Two rules keep anyone from sleeping through what they wait for.
//!
//! 1. **Ring, then commit.** Under its lock, a side makes sure that the other's bell is rung before
//!    it moves its cursor. A kill in between wakes someone for nothing, which is harmless.
//! 2. **Drain only with nothing to do.** A bell is drained only under the lock of the side that
//!    rings it, by someone who has just found there that they must wait.
//!
//! So the message bell is rung whenever a message is pending, and while nobody has to wait, both
//! bells stay rung and cost no system call. Whoever needs both locks takes the read lock first.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::Zeroable;

use crate::shm::{Ledger, Mark, Word};
use crate::sys::crash;
use crate::sys::poll::Woken;
use crate::sys::time::Deadline;

/// What the protocol runs on: the operating system, or a model of it.
pub(super) trait Host {
    type Word: Word;
    type Lock: Lock;

    fn ledger(&self) -> &Ledger<Self::Word>;
    fn control(&self) -> &Control<Self::Word, Self::Lock>;

    /// Rings a bell that is silent, or that a dead process left in an unknown state.
    fn ring(&self, bell: Bell, silent: bool);
    fn drain(&self, bell: Bell);
    fn sleep(&self, bell: Bell, deadline: Deadline) -> Woken;
    /// Whether all who could ring the bell are gone.
    fn is_hung_up(&self, bell: Bell) -> bool;
    /// Watches `ready` for a moment, if that has been paying.
    fn spin(&self, bell: Bell, deadline: Deadline, ready: impl Fn() -> bool) -> bool;
    /// Whether a dead writer may have left something that draining the message bell clears.
    fn has_litter(&self) -> bool;
}

pub(super) trait Lock {
    type Guard<'a>
    where
        Self: 'a;

    /// Takes the lock, unless the deadline passes or `wanted` turns false first.
    fn lock(&self, deadline: Deadline, wanted: impl Fn() -> bool) -> Option<Self::Guard<'_>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bell {
    /// Writers ring it, and readers sleep on it.
    Message,
    /// Readers ring it, and writers sleep on it.
    Room,
}

/// Why a call ended without its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    WouldWait,
    Timeout,
    Busy,
    Disconnected,
    Shutdown,
}

#[repr(C)]
#[derive(Default, Zeroable)]
pub(super) struct Control<W, L> {
    /// The most messages, and the most bytes, that may wait. Neither changes.
    pub capacity: W,
    pub capacity_bytes: W,
    /// Set once, under both locks.
    shut: W,
    /// Set once the message bell's descriptor is in a user's hands.
    watched: W,
    pub write: Side<W, L>,
    pub read: Side<W, L>,
}

/// A lock, and what only its holder touches.
#[repr(C, align(64))]
#[derive(Default, Zeroable)]
pub(super) struct Side<W, L> {
    pub lock: L,
    /// The state of the bell that this side rings.
    bell: W,
    /// The other side's cursor when last looked at, which saves most trips to its cache line.
    /// Each only grows, so any mix of old and new values errs on the safe side.
    seen_number: W,
    seen_weight: W,
    seen_position: W,
}

impl<W: Word, L> Side<W, L> {
    /// As much of the other side's cursor as decides whether a message fits.
    #[inline]
    fn seen(&self) -> Mark {
        let (number, weight) = (self.seen_number.load(Relaxed), self.seen_weight.load(Relaxed));
        Mark { number, weight, ..Mark::default() }
    }
}

const SILENT: u64 = 0;
const CHANGING: u64 = 1;
const RUNG: u64 = 2;

type Guard<'a, H> = <<H as Host>::Lock as Lock>::Guard<'a>;

/// The write lock, held.
pub(super) struct Writing<'a, H: Host> {
    host: &'a H,
    pub tail: Mark,
    _guard: Guard<'a, H>,
}

/// The read lock, held.
pub(super) struct Reading<'a, H: Host> {
    host: &'a H,
    pub head: Mark,
    _guard: Guard<'a, H>,
}

impl<H: Host> Writing<'_, H> {
    /// Whether a message of `weight` bytes may go in now.
    #[inline]
    pub(super) fn has_room(&self, weight: u64) -> bool {
        let side = &self.host.control().write;
        let fits = || self.host.fits(self.tail, side.seen(), weight);
        fits() || {
            self.look_at_head();
            fits()
        }
    }

    /// A position in the log that the readers have reached.
    #[inline]
    pub(super) fn read_up_to(&self) -> u64 {
        self.host.control().write.seen_position.load(Relaxed)
    }

    pub(super) fn look_at_head(&self) {
        let (side, head) = (&self.host.control().write, self.host.ledger().head.snapshot());
        side.seen_position.store(head.position, Relaxed);
        side.seen_weight.store(head.weight, Relaxed);
        side.seen_number.store(head.number, Relaxed);
    }

    /// Publishes the ticket that ends at `tail`.
    #[inline]
    pub(super) fn commit(&mut self, tail: Mark) {
        self.host.ledger().tail.set(tail);
        self.tail = tail;
        crash::point("put: committed");
    }
}

impl<H: Host> Reading<'_, H> {
    #[inline]
    pub(super) fn has_message(&self) -> bool {
        let seen = &self.host.control().read.seen_number;
        self.head.number < seen.load(Relaxed) || {
            let tail = self.host.ledger().tail.number();
            seen.store(tail, Relaxed);
            self.head.number < tail
        }
    }

    /// How many tickets are known to be published, from the head on.
    #[inline]
    pub(super) fn known_messages(&self) -> u64 {
        self.host.control().read.seen_number.load(Relaxed).saturating_sub(self.head.number)
    }

    /// Consumes the ticket that ends at `head`.
    #[inline]
    pub(super) fn commit(&mut self, head: Mark) {
        self.host.ledger().head.set(head);
        self.head = head;
        crash::point("get: committed");
    }

    /// Releases the lock. A watched descriptor stops being readable with the last message.
    #[inline]
    pub(super) fn finish(self, deadline: Deadline) {
        if self.host.is_watched() && !self.has_message() {
            self.silence(deadline.one_turn());
        }
    }

    /// Drains the message bell, unless there is a reason to stay awake. Returns whether it did.
    fn silence(&self, deadline: Deadline) -> bool {
        let (host, write) = (self.host, &self.host.control().write);
        let idle = || !host.is_shut() && !self.has_message();
        let Some(_guard) = write.lock.lock(deadline, idle).filter(|_| idle()) else { return false };
        host.silence(Bell::Message, write);
        true
    }
}

/// The protocol's steps, which every host has.
pub(super) trait Protocol: Host + Sized {
    /// Waits for the write lock and for room, and rings the message bell.
    #[inline]
    fn begin_put(&self, weight: u64, deadline: Deadline) -> Result<Writing<'_, Self>, Stop> {
        let write = &self.control().write;
        loop {
            let guard = write.lock.lock(deadline, || !self.is_shut());
            if self.is_shut() {
                return Err(Stop::Shutdown);
            }
            let guard = guard.ok_or(Stop::Busy)?;
            crash::point("put: locked");
            let writing = Writing { host: self, tail: self.ledger().tail.get(), _guard: guard };
            if writing.has_room(weight) {
                self.make_rung(Bell::Message, write);
                return Ok(writing);
            }
            drop(writing);
            let ready = || self.is_shut() || self.has_room(weight);
            self.wait(Bell::Room, deadline, ready, |until| self.silence_room(weight, until))?;
        }
    }

    /// Waits for the read lock and for a message, and rings the room bell.
    #[inline]
    fn begin_get(&self, deadline: Deadline) -> Result<Reading<'_, Self>, Stop> {
        loop {
            // Looked at first: once the queue is shut, what is empty stays empty.
            let shut = self.is_shut();
            let was_empty = Cell::new(false);
            let wanted = || {
                was_empty.set(!self.has_message());
                !was_empty.get()
            };
            match self.lock_read(deadline, wanted) {
                Some(reading) if reading.has_message() => {
                    crash::point("get: locked");
                    if self.is_bounded() {
                        self.make_rung(Bell::Room, &self.control().read);
                    }
                    return Ok(reading);
                }
                None if !was_empty.get() => return Err(Stop::Busy),
                _ => {}
            }
            if shut {
                return Err(Stop::Shutdown);
            }
            self.wait_for_message(deadline)?;
        }
    }

    /// Returns once a message may be pending, or the queue is shut.
    #[inline]
    fn wait_for_message(&self, deadline: Deadline) -> Result<(), Stop> {
        let ready = || self.is_shut() || self.has_message();
        self.wait(Bell::Message, deadline, ready, |until| self.silence_messages(until))
    }

    /// Returns once `ready` may hold. `silence` drains the bell if there is nothing to do.
    #[inline(never)]
    fn wait(
        &self,
        bell: Bell,
        deadline: Deadline,
        ready: impl Fn() -> bool,
        silence: impl Fn(Deadline) -> bool,
    ) -> Result<(), Stop> {
        if deadline == Deadline::Now {
            if bell == Bell::Message && (self.is_watched() || self.has_litter()) {
                silence(deadline);
            }
        } else if self.spin(bell, deadline, &ready) {
            return Ok(());
        }
        let mut hung_up = false;
        while !hung_up && !deadline.has_passed() {
            if ready() {
                return Ok(());
            }
            // In turns, so that a stopped lock holder cannot hide that the other side is gone.
            if silence(deadline.one_turn()) {
                crash::point("wait: about to sleep");
                hung_up = self.sleep(bell, deadline) == Woken::HungUp;
                crash::point("wait: woken");
            } else if !ready() {
                hung_up = self.is_hung_up(bell);
            }
        }
        // Looked at first: once the other side is gone, nothing more can come from it.
        let hung_up = hung_up || self.is_hung_up(bell);
        match (ready(), hung_up, deadline) {
            (true, ..) => Ok(()),
            (_, true, _) => Err(Stop::Disconnected),
            (_, _, Deadline::Now) => Err(Stop::WouldWait),
            _ => Err(Stop::Timeout),
        }
    }

    /// Drains the message bell if there is nothing to read. Returns whether it may be slept on.
    fn silence_messages(&self, deadline: Deadline) -> bool {
        let reading = self.lock_read(deadline, || !self.is_shut() && !self.has_message());
        reading.is_some_and(|reading| reading.silence(deadline))
    }

    /// Drains the room bell if `weight` does not fit. Returns whether it may be slept on.
    fn silence_room(&self, weight: u64, deadline: Deadline) -> bool {
        let stuck = || !self.is_shut() && !self.has_room(weight);
        let Some(_reading) = self.lock_read(deadline, stuck).filter(|_| stuck()) else {
            return false;
        };
        self.silence(Bell::Room, &self.control().read);
        true
    }

    /// Refuses further puts, and wakes everyone for good.
    fn shut_down(&self) {
        let control = self.control();
        let _reading = self.lock_read(Deadline::Never, || true);
        let _writing = control.write.lock.lock(Deadline::Never, || true);
        self.make_rung(Bell::Message, &control.write);
        self.make_rung(Bell::Room, &control.read);
        crash::point("shutdown: bells rung");
        control.shut.store(1, Release);
    }

    /// From now on, the message bell is rung only while a message is pending.
    fn watch(&self) {
        if !self.is_watched() {
            self.control().watched.store(1, Relaxed);
            self.silence_messages(Deadline::Now);
        }
    }

    #[inline]
    fn lock_read(
        &self,
        deadline: Deadline,
        wanted: impl Fn() -> bool,
    ) -> Option<Reading<'_, Self>> {
        let guard = self.control().read.lock.lock(deadline, wanted)?;
        Some(Reading { host: self, head: self.ledger().head.get(), _guard: guard })
    }

    #[inline]
    fn make_rung(&self, bell: Bell, side: &Side<Self::Word, Self::Lock>) {
        let state = side.bell.load(Relaxed);
        if state != RUNG {
            side.bell.store(CHANGING, Relaxed);
            crash::point("bell: about to ring");
            self.ring(bell, state == SILENT);
            crash::point("bell: rung");
            side.bell.store(RUNG, Relaxed);
        }
    }

    fn silence(&self, bell: Bell, side: &Side<Self::Word, Self::Lock>) {
        if side.bell.load(Relaxed) != SILENT {
            side.bell.store(CHANGING, Relaxed);
            crash::point("bell: about to drain");
            self.drain(bell);
            crash::point("bell: drained");
            side.bell.store(SILENT, Relaxed);
        }
    }

    #[inline]
    fn is_shut(&self) -> bool {
        self.control().shut.load(Acquire) != 0
    }

    #[inline]
    fn is_watched(&self) -> bool {
        self.control().watched.load(Relaxed) != 0
    }

    #[inline]
    fn is_bounded(&self) -> bool {
        let control = self.control();
        control.capacity.load(Relaxed).min(control.capacity_bytes.load(Relaxed)) != u64::MAX
    }

    /// The messages that wait. Without a lock, it may be stale as soon as it is returned.
    #[inline]
    fn len(&self) -> u64 {
        loop {
            let head = self.ledger().head.number();
            let tail = self.ledger().tail.number();
            // Both held at one moment, so the count is never above the capacity.
            if self.ledger().head.number() == head {
                return tail.saturating_sub(head);
            }
        }
    }

    /// False only if the queue was empty at some moment during the call.
    #[inline]
    fn has_message(&self) -> bool {
        self.ledger().head.number() < self.ledger().tail.number()
    }

    /// Like `has_message`, but it leaves the writers' cache line alone if it can.
    #[inline]
    fn likely_has_message(&self) -> bool {
        self.ledger().head.number() < self.control().read.seen_number.load(Relaxed)
            || self.has_message()
    }

    /// Like `has_room`, but it leaves the readers' cache lines alone if it can.
    #[inline]
    fn likely_has_room(&self, weight: u64) -> bool {
        let tail = self.ledger().tail.snapshot();
        self.fits(tail, self.control().write.seen(), weight) || self.has_room(weight)
    }

    /// False only if there was no room at some moment during the call.
    fn has_room(&self, weight: u64) -> bool {
        let tail = self.ledger().tail.snapshot();
        self.fits(tail, self.ledger().head.snapshot(), weight)
    }

    /// An empty queue takes a message of any size, which could otherwise never be sent.
    #[inline]
    fn fits(&self, tail: Mark, head: Mark, weight: u64) -> bool {
        let (control, waiting) = (self.control(), tail.number.saturating_sub(head.number));
        let bytes = tail.weight.wrapping_sub(head.weight).saturating_add(weight);
        waiting == 0
            || weight == 0
            || (waiting < control.capacity.load(Relaxed)
                && bytes <= control.capacity_bytes.load(Relaxed))
    }
}

impl<H: Host> Protocol for H {}
