//! Who may write or read, and who is woken. This code, and [`wait`](super::wait), is model-checked
//! as it stands.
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
//!
//! A crowd of readers sleeps *in turn*: each message wakes only one of them. That one may be killed
//! or stopped before it takes the message, so a third rule covers the rest.
//!
//! 3. **Set the alarm, then ring.** The *alarm* is a timer in the kernel that wakes all who sleep in
//!    turn. It runs from when the message bell is rung until it is drained.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::crowd;
use super::host::{Alarm, Bell, Host, Lock, Side, Stop};
use crate::shm::{Mark, Word};
use crate::sys::crash;
use crate::sys::time::Deadline;

/// After this many messages with no pause, all who still sleep in turn are woken at once.
const MOST_WAKES: u64 = 32;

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

    #[inline(always)]
    pub(super) fn look_at_head(&self) {
        let (side, head) = (&self.host.control().write, self.host.ledger().head.snapshot());
        side.seen_position.store(head.position, Relaxed);
        side.seen_weight.store(head.weight, Relaxed);
        side.seen_number.store(head.number, Relaxed);
    }

    /// Wakes a reader for the message that is about to be published.
    #[inline]
    pub(super) fn announce(&self) -> Result<(), Stop> {
        let control = self.host.control();
        let is_settled =
            control.write.bell.load(Relaxed) == RUNG && control.wakes_left.load(Relaxed) == 0;
        if is_settled { Ok(()) } else { Self::wake_a_reader(self.host) }
    }

    #[cold]
    fn wake_a_reader(host: &H) -> Result<(), Stop> {
        let control = host.control();
        if control.write.bell.load(Relaxed) != RUNG {
            let in_turn = crowd::count_in_turn(host);
            if in_turn > 0 {
                host.start_alarm(Alarm::Soon)?;
            }
            control.wakes_left.store(in_turn.saturating_sub(1).min(MOST_WAKES), Relaxed);
            return host.make_rung(Bell::Message, &control.write);
        }
        let left = control.wakes_left.load(Relaxed) - 1;
        if left == 0 { host.start_alarm(Alarm::Now) } else { host.ring_again() }?;
        control.wakes_left.store(left, Relaxed);
        Ok(())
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

    /// Releases the lock. With the last message, a watched descriptor stops being readable, and the
    /// alarm is called off.
    #[inline(always)]
    pub(super) fn finish(self, deadline: Deadline) {
        if self.host.wants_prompt_silence() && !self.has_message() {
            self.finish_in_silence(deadline);
        }
    }

    #[cold]
    fn finish_in_silence(self, deadline: Deadline) {
        // The message has been taken, so a failure is left for the next call to report.
        let _ = self.silence(deadline.one_turn(), || ());
    }

    /// Drains the message bell unless there is a reason to stay awake, and then calls `silenced`
    /// under both locks.
    pub(super) fn silence<T>(
        &self,
        deadline: Deadline,
        silenced: impl FnOnce() -> T,
    ) -> Result<Option<T>, Stop> {
        let (host, control) = (self.host, self.host.control());
        let idle = || !host.is_shut() && !self.has_message();
        let Some(_guard) = control.write.lock.lock(deadline, idle).filter(|_| idle()) else {
            return Ok(None);
        };
        host.silence(Bell::Message, &control.write)?;
        if control.is_alarm_set.load(Relaxed) != 0 {
            host.set_alarm(Alarm::Off)?;
            control.is_alarm_set.store(0, Relaxed);
        }
        Ok(Some(silenced()))
    }
}

/// The protocol's steps that wait for nothing but locks, which every host has.
pub(super) trait Protocol: Host + Sized {
    /// Takes the write lock and wakes a reader, if there is room.
    #[inline(always)]
    fn try_begin_put(
        &self,
        weight: u64,
        deadline: Deadline,
    ) -> Result<Option<Writing<'_, Self>>, Stop> {
        let guard = self.control().write.lock.lock(deadline, || !self.is_shut());
        if self.is_shut() {
            return Err(Stop::Shutdown);
        }
        let guard = guard.ok_or(Stop::Busy)?;
        crash::point("put: locked");
        let writing = Writing { host: self, tail: self.ledger().tail.get(), _guard: guard };
        if !writing.has_room(weight) {
            return Ok(None);
        }
        writing.announce().map(|()| Some(writing))
    }

    /// Takes the read lock and rings the room bell, if there is a message.
    #[inline(always)]
    fn try_begin_get(&self, deadline: Deadline) -> Result<Option<Reading<'_, Self>>, Stop> {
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
                    self.make_rung(Bell::Room, &self.control().read)?;
                }
                Ok(Some(reading))
            }
            None if !was_empty.get() => Err(Stop::Busy),
            _ if shut => Err(Stop::Shutdown),
            _ => Ok(None),
        }
    }

    /// Drains the message bell if there is nothing to read, and then calls `silenced` under both
    /// locks.
    fn silence_messages_and<T>(
        &self,
        deadline: Deadline,
        silenced: impl FnOnce() -> T,
    ) -> Result<Option<T>, Stop> {
        let reading = self.lock_read(deadline, || !self.is_shut() && !self.has_message());
        reading.map_or(Ok(None), |reading| reading.silence(deadline, silenced))
    }

    /// Drains the message bell if there is nothing to read. Returns whether it may be slept on.
    fn silence_messages(&self, deadline: Deadline) -> Result<bool, Stop> {
        self.silence_messages_and(deadline, || ()).map(|silenced| silenced.is_some())
    }

    /// Drains the room bell if `weight` does not fit. Returns whether it may be slept on.
    fn silence_room(&self, weight: u64, deadline: Deadline) -> Result<bool, Stop> {
        let stuck = || !self.is_shut() && !self.has_room(weight);
        let Some(_reading) = self.lock_read(deadline, stuck).filter(|_| stuck()) else {
            return Ok(false);
        };
        self.silence(Bell::Room, &self.control().read).map(|()| true)
    }

    /// Refuses further puts, and wakes everyone for good.
    fn shut_down(&self, deadline: Deadline) -> Result<(), Stop> {
        let control = self.control();
        let _reading = self.lock_read(deadline, || true).ok_or(Stop::Busy)?;
        let _writing = control.write.lock.lock(deadline, || true).ok_or(Stop::Busy)?;
        self.start_alarm(Alarm::Now)?;
        self.make_rung(Bell::Message, &control.write)?;
        if self.can_ring_for_room() {
            self.make_rung(Bell::Room, &control.read)?;
        }
        crash::point("shutdown: bells rung");
        control.shut.store(1, Release);
        Ok(())
    }

    /// From now on, the message bell is rung only while a message is pending.
    fn watch(&self) {
        if !self.is_watched() {
            self.control().watched.store(1, Relaxed);
            let _ = self.silence_messages(Deadline::Now);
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
    fn make_rung(&self, bell: Bell, side: &Side<Self::Word, Self::Lock>) -> Result<(), Stop> {
        let state = side.bell.load(Relaxed);
        if state != RUNG {
            side.bell.store(CHANGING, Relaxed);
            crash::point("bell: about to ring");
            self.ring(bell, state == SILENT)?;
            crash::point("bell: rung");
            side.bell.store(RUNG, Relaxed);
        }
        Ok(())
    }

    fn silence(&self, bell: Bell, side: &Side<Self::Word, Self::Lock>) -> Result<(), Stop> {
        if side.bell.load(Relaxed) != SILENT {
            side.bell.store(CHANGING, Relaxed);
            crash::point("bell: about to drain");
            self.drain(bell)?;
            crash::point("bell: drained");
            side.bell.store(SILENT, Relaxed);
        }
        Ok(())
    }

    /// The caller holds the write lock.
    fn start_alarm(&self, alarm: Alarm) -> Result<(), Stop> {
        self.control().is_alarm_set.store(1, Relaxed);
        self.set_alarm(alarm)?;
        crash::point("alarm: set");
        Ok(())
    }

    /// Whether the message bell must not stay rung once the queue is empty.
    #[inline]
    fn wants_prompt_silence(&self) -> bool {
        self.is_watched() || self.control().is_alarm_set.load(Relaxed) != 0
    }

    /// Whether room for one message need not be room for another.
    fn has_byte_capacity(&self) -> bool {
        self.control().capacity_bytes.load(Relaxed) != u64::MAX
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
            // The head and the tail are of one moment, so the count is never above the capacity.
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
