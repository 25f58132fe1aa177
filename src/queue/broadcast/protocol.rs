//! Who may publish, what a subscriber may read, and who is woken. This code, and
//! [`wait`](super::wait), is model-checked as it stands.
//!
//! ```text
//! signal:  | the process whose put is under way, or 0 | NAPPERS | SLEEPERS |
//! place:   | its subscriber's process, or 0 |   | the next message's number | AWAITED |   | a past tail |
//! ```
//!
//! Publishers hold one lock, and commit with one store. Subscribers take that lock only to join, so
//! one that is stopped or killed cannot delay a put, except by being slow.
//!
//! 1. **Copy, then check.** A slot may be reused while a subscriber copies it. So that trusts the
//!    copy only if the tail has not come round to the slot or, where puts wait, if its place has
//!    not moved.
//! 2. **Ring, then commit.** A publisher wakes the sleepers first, since it may be killed next.
//! 3. **Only nap during a put.** Whoever goes to sleep after that ring may get no other. So while
//!    the signal names a live publisher, a subscriber wakes by the clock as well.
//! 4. **A full broadcast waits for one subscriber at a time.** The publisher marks the slowest
//!    one's place, and the store that moves that on finds the mark. A death rings no bell, so the
//!    publisher naps, or watches that subscriber's process.
//! 5. **Leave the tail alone.** Each look at it takes a cache line from the publisher. Unless the
//!    broadcast overwrites, a subscriber that is behind can tell all that it needs from its place.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use bytemuck::Zeroable;

use crate::queue::host::{Bell, Lock, Stop};
use crate::shm::{Ledger, Line, Mark, Word};
use crate::sys::crash;
use crate::sys::time::Deadline;

const SLEEPERS: u64 = 1;
const NAPPERS: u64 = 2;
const WAITERS: u64 = SLEEPERS | NAPPERS;
const TOKEN_SHIFT: u32 = 2;

const AWAITED: u64 = 1;
/// What the place of a subscriber that has left wants next: a message that never comes.
const NEVER: u64 = 1 << 62;

/// What the protocol runs on: the operating system, or a model of it.
pub(super) trait Host {
    type Word: Word;
    type Lock: Lock;

    fn ledger(&self) -> &Ledger<Self::Word>;
    fn control(&self) -> &Control<Self::Word, Self::Lock>;
    fn places(&self) -> &[SubscriberPlace<Self::Word>];
    /// More than the capacity, so that a new message is written while the kept ones stay whole.
    fn slot_count(&self) -> u64;

    /// True only if the process with this token is dead.
    fn has_died(&self, token: u64) -> bool;
    /// Wakes all who are listening.
    fn ring(&self, bell: Bell) -> Result<(), Stop>;
}

#[repr(C)]
#[derive(Default, Zeroable)]
pub(super) struct Control<W, L> {
    /// How many messages are kept, and whether a put may drop an unread one. Neither changes.
    pub capacity: W,
    pub overwrites: W,
    /// Set once, under the lock.
    shut: W,
    /// How many places have ever been taken.
    places_used: W,
    pub lock: Line<L>,
    /// Messages with lower numbers are known to have room. It is kept under the lock.
    room_below: Line<W>,
    signal: Line<W>,
}

#[repr(C, align(64))]
#[derive(Default, Zeroable)]
pub(super) struct SubscriberPlace<W> {
    owner: W,
    next: W,
    /// What the tail was at some earlier look. Only subscribers use it.
    past_tail: W,
}

impl<W: Word> SubscriberPlace<W> {
    #[inline]
    pub(super) fn next(&self) -> u64 {
        self.next.load(Acquire) >> 1
    }
}

/// A subscriber's try at one message.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub number: u64,
    /// How many earlier messages were dropped unread.
    pub skipped: u64,
}

/// How one may sleep, having asked to be woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rest {
    /// Until the bell rings.
    Sleep,
    /// Only for a while, since whoever should ring the bell may be killed.
    Nap,
}

/// The lock, held while there is room.
pub(super) struct Writing<'a, H: Host> {
    host: &'a H,
    pub tail: Mark,
    _guard: <H::Lock as Lock>::Guard<'a>,
}

impl<H: Host> Writing<'_, H> {
    /// The oldest message that the ledger holds, if it is no longer kept. The holder must move the
    /// head past it before it writes a slot, and should do so again once it has committed.
    #[inline]
    pub(super) fn expired(&self) -> Option<Mark> {
        let head = self.host.ledger().head.get();
        (head.number < self.host.oldest_kept(self.tail.number)).then_some(head)
    }

    /// Publishes the message in the tail's slot, as the process with this `token`.
    #[inline]
    pub(super) fn commit(&mut self, token: u64, weight: u64) -> Result<(), Stop> {
        let weight = self.tail.weight.wrapping_add(weight);
        let tail = Mark { number: self.tail.number + 1, weight, ..self.tail };
        self.host.announcing(token, || self.host.ledger().tail.set(tail))?;
        self.tail = tail;
        Ok(())
    }
}

/// The protocol's steps, which wait for nothing but the lock.
pub(super) trait Protocol: Host + Sized {
    /// Takes the lock, if there is room.
    #[inline]
    fn try_begin_put(&self, deadline: Deadline) -> Result<Option<Writing<'_, Self>>, Stop> {
        let control = self.control();
        let guard = control.lock.0.lock(deadline, || !self.is_shut());
        if self.is_shut() {
            return Err(Stop::Shutdown);
        }
        let guard = guard.ok_or(Stop::Busy)?;
        crash::point("broadcast: locked");
        let (tail, room_below) = (self.ledger().tail.get(), &control.room_below.0);
        if tail.number >= room_below.load(Relaxed) {
            let slowest = self.slowest().map_or(NEVER, |(_, next)| next);
            room_below.store(slowest + self.capacity(), Relaxed);
        }
        let has_room = tail.number < room_below.load(Relaxed);
        Ok(has_room.then(|| Writing { host: self, tail, _guard: guard }))
    }

    /// Runs `commit` so that no subscriber sleeps through it. The caller holds the lock.
    #[inline]
    fn announcing(&self, token: u64, commit: impl FnOnce()) -> Result<(), Stop> {
        self.signal_put(token)?;
        commit();
        crash::point("broadcast: committed");
        if self.control().signal.0.fetch_and(0, AcqRel) & NAPPERS != 0 {
            // Without it they wake a little later.
            let _ = self.ring(Bell::Message);
        }
        Ok(())
    }

    /// Says that a put is under way, and wakes all who do not know of it.
    #[inline]
    fn signal_put(&self, token: u64) -> Result<(), Stop> {
        let signal = &self.control().signal.0;
        let waiters = loop {
            let old = signal.load(Relaxed);
            if signal.replace(old, token << TOKEN_SHIFT | old & WAITERS) {
                break old & WAITERS;
            }
        };
        crash::point("broadcast: signalled");
        if waiters != 0 {
            self.ring(Bell::Message).inspect_err(|_| _ = signal.fetch_and(WAITERS, AcqRel))?;
            crash::point("broadcast: rung");
        }
        Ok(())
    }

    /// Refuses further puts, and wakes everyone.
    fn shut_down(&self, token: u64, deadline: Deadline) -> Result<(), Stop> {
        let control = self.control();
        let _guard = control.lock.0.lock(deadline, || true).ok_or(Stop::Busy)?;
        self.announcing(token, || control.shut.store(1, Release))?;
        self.ring(Bell::Room)
    }

    /// Gives the process with this `token` a place at the oldest kept message, if one is free.
    fn join(&self, token: u64, deadline: Deadline) -> Result<Option<usize>, Stop> {
        let control = self.control();
        let guard = control.lock.0.lock(deadline, || true).ok_or(Stop::Busy)?;
        let used = self.used_places();
        let is_free = |place| self.is_vacant(place) || self.vacate_if_dead(place);
        let index = used.iter().position(is_free).unwrap_or(used.len());
        let Some(place) = self.places().get(index) else { return Ok(None) };
        control.room_below.0.store(0, Relaxed);
        control.places_used.store(used.len().max(index + 1) as u64, Release);
        place.next.store(self.oldest_kept(self.ledger().tail.number()) << 1, Release);
        crash::point("subscribe: place filled");
        place.owner.store(token, Release);
        crash::point("subscribe: joined");
        drop(guard);
        // This ring wakes whoever waits for subscribers.
        let _ = self.ring(Bell::Room);
        Ok(Some(index))
    }

    /// Gives up a place of this process's own.
    fn leave(&self, place: &SubscriberPlace<Self::Word>) {
        while !self.move_on(place, place.next(), NEVER) {}
        crash::point("unsubscribe: moved on");
        place.owner.store(0, Release);
    }

    /// The message to try next, if there is one.
    #[inline]
    fn turn(&self, place: &SubscriberPlace<Self::Word>) -> Result<Option<Turn>, Stop> {
        let wanted = place.next();
        if !self.overwrites() && wanted < place.past_tail.load(Acquire) {
            return Ok(Some(Turn { number: wanted, skipped: 0 }));
        }
        // Looked at first: once it is shut, the tail stays where it is.
        let shut = self.is_shut();
        let tail = self.ledger().tail.number();
        if wanted >= tail {
            return if shut { Err(Stop::Shutdown) } else { Ok(None) };
        }
        place.past_tail.store(tail, Release);
        let number = wanted.max(self.oldest_kept(tail));
        Ok(Some(Turn { number, skipped: number - wanted }))
    }

    /// Whether what has been read from the turn's slot so far was its message.
    #[inline]
    fn is_intact(&self, place: &SubscriberPlace<Self::Word>, turn: Turn) -> bool {
        if self.overwrites() {
            self.ledger().tail.number() < turn.number + self.slot_count()
        } else {
            // Publishers wait for the place, which only another thread of its subscriber can move.
            place.next() == turn.number
        }
    }

    /// Whether the ledger still holds a message's blocks.
    #[inline]
    fn holds_blocks_of(&self, number: u64) -> bool {
        self.ledger().head.number() <= number
    }

    /// Counts the turn's message as read, unless another thread of its subscriber was first.
    #[inline]
    fn finish(&self, place: &SubscriberPlace<Self::Word>, turn: Turn) -> bool {
        self.move_on(place, turn.number - turn.skipped, turn.number + 1)
    }

    #[inline]
    fn move_on(&self, place: &SubscriberPlace<Self::Word>, from: u64, to: u64) -> bool {
        place.next.replace(from << 1, to << 1)
            || place.next.replace(from << 1 | AWAITED, to << 1) && {
                crash::point("subscriber: about to ring");
                // Without it the publisher wakes a little later.
                let _ = self.ring(Bell::Room);
                true
            }
    }

    /// Has the next put ring the message bell. The caller is listening, and looks once more.
    fn ask_for_message(&self) -> Rest {
        let signal = &self.control().signal.0;
        loop {
            let old = signal.load(Relaxed);
            let (new, rest) = match old >> TOKEN_SHIFT {
                token if token != 0 && !self.has_died(token) => (old | NAPPERS, Rest::Nap),
                _ => (SLEEPERS, Rest::Sleep),
            };
            if signal.replace(old, new) {
                return rest;
            }
        }
    }

    /// Has the subscriber that is in the way ring the room bell, and returns its token. The caller
    /// is listening. There is none if that one has moved on already.
    fn ask_for_room(&self) -> Option<u64> {
        let (place, next) = self.in_the_way()?;
        let marked = next << 1 | AWAITED;
        let is_marked = place.next.replace(next << 1, marked) || place.next.replace(marked, marked);
        is_marked.then(|| place.owner.load(Acquire))
    }

    /// Frees the places of dead subscribers, until there is room or a live one is in the way.
    fn clear_the_way(&self) {
        while self.in_the_way().is_some_and(|(place, _)| self.vacate_if_dead(place)) {}
    }

    /// A subscriber that has yet to read the message which the next put would drop.
    fn in_the_way(&self) -> Option<(&SubscriberPlace<Self::Word>, u64)> {
        let tail = self.ledger().tail.number();
        self.slowest().filter(|(_, next)| next + self.capacity() <= tail)
    }

    /// Of the subscribers that a put must wait for, the one furthest behind, and what it wants next.
    fn slowest(&self) -> Option<(&SubscriberPlace<Self::Word>, u64)> {
        let places = if self.overwrites() { &[] } else { self.used_places() };
        let taken = places.iter().filter(|place| !self.is_vacant(place));
        taken.map(|place| (place, place.next())).min_by_key(|&(_, next)| next)
    }

    /// How many subscribers live. It asks the kernel about each.
    fn subscribers(&self) -> usize {
        let is_live =
            |place: &&SubscriberPlace<_>| !self.is_vacant(place) && !self.vacate_if_dead(place);
        self.used_places().iter().filter(is_live).count()
    }

    fn is_vacant(&self, place: &SubscriberPlace<Self::Word>) -> bool {
        place.owner.load(Acquire) == 0
    }

    /// Returns whether its owner was dead. A token is never used again, so this needs no lock.
    fn vacate_if_dead(&self, place: &SubscriberPlace<Self::Word>) -> bool {
        let owner = place.owner.load(Acquire);
        let is_dead = owner != 0 && self.has_died(owner);
        if is_dead {
            place.owner.replace(owner, 0);
        }
        is_dead
    }

    fn used_places(&self) -> &[SubscriberPlace<Self::Word>] {
        &self.places()[..self.control().places_used.load(Acquire) as usize]
    }

    /// How many messages a subscriber could get now.
    #[inline]
    fn unread(&self, place: &SubscriberPlace<Self::Word>) -> u64 {
        let next = place.next();
        self.ledger().tail.number().saturating_sub(next).min(self.capacity())
    }

    #[inline]
    fn oldest_kept(&self, tail: u64) -> u64 {
        tail.saturating_sub(self.capacity())
    }

    #[inline]
    fn capacity(&self) -> u64 {
        self.control().capacity.load(Relaxed)
    }

    #[inline]
    fn overwrites(&self) -> bool {
        self.control().overwrites.load(Relaxed) != 0
    }

    #[inline]
    fn is_shut(&self) -> bool {
        self.control().shut.load(Acquire) != 0
    }
}

impl<H: Host> Protocol for H {}
