//! The descriptors of a queue, by the side that holds them.
//!
//! | | Senders hold | Receivers hold | Carries |
//! | --- | --- | --- | --- |
//! | Pipe | both ends | the read end | The message bell, and the pipe transport's records |
//! | Socket pair | one end | the other | Attachments one way, and the room bell the other |
//! | Timer | it | it | The alarm |
//!
//! The kernel counts who holds each end, through forks and kills. So the pipe hangs up when the
//! last sender goes, and the socket when the last receiver does. Senders hold the pipe's read end
//! so that no write can raise `SIGPIPE`.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crossbeam_utils::atomic::AtomicCell;

use super::senders::Presence;
use super::spin::Spinner;
use super::state::State;
use crate::shm::{Anchor, OpenEnd};
use crate::sys::checked::Checked;
use crate::sys::{epoll, fork, poll, time};

const ALL_GONE: u64 = 1 << 63;

/// What every handle has.
pub(super) struct Common {
    pub anchor: Anchor<State>,
    pub pipe: Checked,
    /// All timers look alike to the kernel, so it is taken to be ours for as long as the pipe is.
    pub alarm: Checked,
    /// When the pipe was last checked for a record's sake, and in which process.
    checked_at: AtomicU64,
    /// Making one costs as much as waking does, so it is kept between sleeps.
    spare_listener: AtomicCell<Option<Box<TurnListener>>>,
}

/// What one thread at a time sleeps in turn with.
pub(super) struct TurnListener {
    pub epoll: epoll::Listener,
    generation: u32,
}

#[derive(Clone, Copy)]
enum Role {
    Sender,
    Receiver,
}

/// Tells the other side at once that an end was dropped.
///
/// The kernel would tell too, but only when asked, and only once a child that some other thread is
/// starting has closed its passing copy of the descriptor.
pub(super) struct Departure {
    common: Arc<Common>,
    role: Role,
    /// Whether this end has been the only one, as far as sending it goes.
    alone: AtomicBool,
    forks: u32,
    _open: OpenEnd,
}

impl Departure {
    pub(super) fn note_copy(&self) {
        self.alone.store(false, Relaxed);
    }
}

impl Drop for Departure {
    fn drop(&mut self) {
        let last = *self.alone.get_mut() && self.forks == fork::count();
        let departures = &self.common.anchor.state.departures[self.role as usize];
        departures.fetch_add(if last { ALL_GONE } else { 1 }, Release);
    }
}

/// How an end came to be.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    /// With its queue, when the process had forked this many times.
    Made {
        forks: u32,
    },
    Received,
}

impl Origin {
    fn departure(self, common: &Arc<Common>, role: Role) -> Departure {
        let (alone, forks) =
            if let Self::Made { forks } = self { (true, forks) } else { (false, 0) };
        Departure {
            common: common.clone(),
            role,
            alone: alone.into(),
            forks,
            _open: OpenEnd::new(common.anchor.arena()),
        }
    }
}

pub(super) struct SendEnd {
    pub pipe: Checked,
    pub socket: Checked,
    pub spinner: Spinner,
    pub presence: Presence,
    /// When this process last looked for the receivers, in nanoseconds, and what it saw then.
    looked_at: AtomicU64,
    seen_head: AtomicU64,
    seen_departures: AtomicU64,
    /// Declared last, so it drops last: peers are told only after our descriptors have closed.
    pub departure: Departure,
}

/// How long a sign of life from a receiver is trusted. Dying takes a process longer than that.
const TRUST_NANOS: u64 = 25_000;

impl SendEnd {
    pub(super) fn new(
        common: &Arc<Common>,
        pipe: OwnedFd,
        socket: OwnedFd,
        origin: Origin,
    ) -> io::Result<Self> {
        let (pipe, socket) = (Checked::new(pipe)?, Checked::new(socket)?);
        let [looked_at, seen_head, seen_departures] = Default::default();
        let (spinner, departure) = (Spinner::new(), origin.departure(common, Role::Sender));
        let presence = Presence::new(&common.anchor);
        Ok(Self {
            pipe,
            socket,
            spinner,
            presence,
            looked_at,
            seen_head,
            seen_departures,
            departure,
        })
    }

    /// Whether every receiver is gone. The kernel is asked only if none has just taken a message.
    #[inline(always)]
    pub(super) fn is_deserted(&self, common: &Common) -> bool {
        let departures = common.anchor.state.departures[Role::Receiver as usize].load(Acquire);
        let now = time::nanos();
        let since = now.wrapping_sub(self.looked_at.load(Relaxed));
        let is_trusted = since < TRUST_NANOS && departures == self.seen_departures.load(Relaxed);
        !is_trusted && self.finds_no_receiver(common, departures, now)
    }

    #[cold]
    fn finds_no_receiver(&self, common: &Common, departures: u64, now: u64) -> bool {
        let since = now.wrapping_sub(self.looked_at.load(Relaxed));
        let unchanged = departures == self.seen_departures.load(Relaxed);
        let head = common.anchor.ledger.head.number();
        let active = unchanged && since < 2 * TRUST_NANOS && head != self.seen_head.load(Relaxed);
        if !active && (departures & ALL_GONE != 0 || poll::is_hung_up(self.socket.unchecked())) {
            self.looked_at.store(0, Relaxed);
            return true;
        }
        self.looked_at.store(now, Relaxed);
        self.seen_head.store(head, Relaxed);
        self.seen_departures.store(departures, Relaxed);
        false
    }
}

impl Drop for SendEnd {
    fn drop(&mut self) {
        // Whoever panics has not sent all that it meant to.
        self.presence.leave(&self.departure.common.anchor, std::thread::panicking());
    }
}

pub(super) struct ReceiveEnd {
    pub socket: Checked,
    pub spinner: Spinner,
    /// Declared last, as for a sender.
    pub departure: Departure,
}

impl ReceiveEnd {
    pub(super) fn new(common: &Arc<Common>, socket: OwnedFd, origin: Origin) -> io::Result<Self> {
        Ok(Self {
            socket: Checked::new(socket)?,
            spinner: Spinner::new(),
            departure: origin.departure(common, Role::Receiver),
        })
    }
}

impl Drop for Common {
    fn drop(&mut self) {
        if self.pipe.get().is_err() {
            self.alarm.disown();
            std::mem::forget(self.spare_listener.take());
        }
    }
}

impl Common {
    pub(super) fn new(anchor: Anchor<State>, pipe: OwnedFd, alarm: OwnedFd) -> io::Result<Self> {
        let (pipe, alarm) = (Checked::new(pipe)?, Checked::new(alarm)?);
        Ok(Self {
            anchor,
            pipe,
            alarm,
            checked_at: AtomicU64::new(0),
            spare_listener: AtomicCell::new(None),
        })
    }

    pub(super) fn alarm(&self) -> io::Result<BorrowedFd<'_>> {
        self.pipe.get().map(|_| self.alarm.unchecked())
    }

    pub(super) fn turn_listener(&self) -> io::Result<Box<TurnListener>> {
        let (pipe, generation) = (self.pipe.get()?, fork::generation());
        // A forked child's is its parent's too.
        match self.spare_listener.take().filter(|spare| spare.generation == generation) {
            Some(spare) => Ok(spare),
            None => {
                let epoll = epoll::Listener::in_turn(pipe, self.alarm.unchecked())?;
                Ok(Box::new(TurnListener { epoll, generation }))
            }
        }
    }

    pub(super) fn keep_for_next_sleep(&self, listener: Box<TurnListener>) {
        self.spare_listener.store(Some(listener));
    }

    /// Gives `end` of the pipe, for a record. A check for each would halve the pipe transport's
    /// speed, and only unsafe Rust can close a descriptor that it does not own. So one check serves
    /// for a tick of the coarse clock, or until a fork. Python's calls check for themselves.
    #[inline]
    pub(super) fn for_record<'a>(&self, end: &'a Checked, now: u64) -> io::Result<BorrowedFd<'a>> {
        let moment = now << 16 | u64::from(fork::generation() as u16);
        if self.checked_at.load(Relaxed) != moment {
            end.get()?;
            self.checked_at.store(moment, Relaxed);
        }
        Ok(end.unchecked())
    }

    pub(super) fn senders_are_gone(&self) -> bool {
        self.anchor.state.departures[Role::Sender as usize].load(Acquire) & ALL_GONE != 0
            || poll::is_hung_up(self.pipe.unchecked())
    }
}
