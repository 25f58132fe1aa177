//! What the [protocol](super::protocol) runs on: its words and locks in shared memory, and its bells.

use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;

use crate::shm::{Ledger, Mark, Word};
use crate::sys::time::Deadline;

/// What the protocol runs on: the operating system, or a model of it.
pub(super) trait Host {
    type Word: Word;
    type Lock: Lock;

    fn ledger(&self) -> &Ledger<Self::Word>;
    fn control(&self) -> &Control<Self::Word, Self::Lock>;

    /// The [places](super::crowd) of sleeping readers.
    fn places(&self) -> &[Self::Word];
    /// A number above zero and below 2^63 that stands for this process, if it has one.
    fn own_token(&self) -> Option<u64>;
    /// False only if the process with this token is dead.
    fn is_alive(&self, token: u64) -> bool;

    /// Rings a bell that is silent, or that a dead process left in an unknown state.
    fn ring(&self, bell: Bell, silent: bool) -> Result<(), Stop>;
    /// A sender alone cannot.
    fn can_ring_for_room(&self) -> bool {
        true
    }
    /// Wakes one more of the readers who sleep in turn. The message bell is rung already.
    fn ring_again(&self) -> Result<(), Stop>;
    fn drain(&self, bell: Bell) -> Result<(), Stop>;
    fn set_alarm(&self, alarm: Alarm) -> Result<(), Stop>;
    /// Whether all who could ring the bell are gone.
    fn is_hung_up(&self, bell: Bell) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Alarm {
    Off,
    /// After long enough for a reader that was woken to take its message.
    Soon,
    Now,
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
    /// Every sender is gone, and one has died.
    SenderDied,
    Shutdown,
    /// The program has closed the queue's descriptors.
    Closed,
    Os(nix::Error),
}

#[repr(C)]
#[derive(Default, Zeroable)]
pub(super) struct Control<W, L> {
    /// The most messages, and the most bytes, that may wait. Neither changes.
    pub capacity: W,
    pub capacity_bytes: W,
    /// Set once, under both locks.
    pub shut: W,
    /// Set once the message bell's descriptor is in a user's hands.
    pub watched: W,
    /// Set from before the alarm is set until after it is off, under the write lock.
    pub is_alarm_set: W,
    pub write: Side<W, L>,
    pub read: Side<W, L>,
    /// How many more messages will each wake a reader, under the write lock.
    pub wakes_left: W,
    /// How many [places](super::crowd) have ever been taken.
    pub places_used: W,
}

/// A lock, and what only its holder touches.
#[repr(C, align(64))]
#[derive(Default, Zeroable)]
pub(super) struct Side<W, L> {
    pub lock: L,
    /// The state of the bell that this side rings.
    pub bell: W,
    /// The other side's cursor when last looked at, which saves most trips to its cache line.
    /// Each only grows, so any mix of old and new values errs on the safe side.
    pub seen_number: W,
    pub seen_weight: W,
    pub seen_position: W,
}

impl<W: Word, L> Side<W, L> {
    /// As much of the other side's cursor as decides whether a message fits.
    #[inline]
    pub(super) fn seen(&self) -> Mark {
        let (number, weight) = (self.seen_number.load(Relaxed), self.seen_weight.load(Relaxed));
        Mark { number, weight, ..Mark::default() }
    }
}
