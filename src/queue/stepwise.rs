//! Waiting for a peer in steps, for a caller that has other things to do in between: signal
//! handlers to run, or the other tasks of an event loop.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use super::bells::Listener;
use super::broadcast::Waiter;
use super::host::{Bell, Host, Stop};
use super::protocol::Protocol;
use super::raw::RawQueue;
use super::wait::{Awaited, Next, Sleeper, Wait};
use super::{GetError, Pause, PutError};
use crate::sys::poll::Woken;
use crate::sys::time::Deadline;

/// One wait for a message or for room, which fails with an `E`.
pub struct Waiting<'a, E> {
    flavour: Flavour<'a>,
    error: fn(Stop) -> E,
}

enum Flavour<'a> {
    Queue(Wait<'a, RawQueue>, Option<Sleeper<'a, RawQueue>>),
    Broadcast(Waiter<'a>),
}

impl<'a, E: From<Stop>> From<Waiter<'a>> for Waiting<'a, E> {
    fn from(waiter: Waiter<'a>) -> Self {
        Self { flavour: Flavour::Broadcast(waiter), error: Into::into }
    }
}

impl Wait<'_, RawQueue> {
    /// `self` must not wait for [`Awaited::Message`]: a task may be cancelled once it is woken, so
    /// it must not use up another reader's turn.
    pub(super) fn pause(&mut self, queue: &RawQueue, bell: Bell) -> Result<Pause, Stop> {
        let sleeper = match self.prepare(Some(Deadline::At(Instant::now())))? {
            Next::Attempt => return Ok(Pause::None),
            Next::Prepare => return Ok(Pause::Nap),
            Next::Sleep(sleeper) => sleeper,
        };
        let fd = match &sleeper.listener {
            Listener::Bell => queue.bell(bell),
            Listener::ForNextRing(epoll) => epoll.as_fd(),
            _ => return Ok(Pause::Nap),
        };
        let patience = self.wake_to_tidy_at().and_then(Deadline::remaining);
        Ok(Pause::Until { fd: fd.try_clone_to_owned(), patience, kept: None })
    }
}

impl RawQueue {
    /// What to wait on for a message.
    pub(crate) fn pause_for_message(&self) -> Result<Pause, GetError> {
        Ok(self.pause(Awaited::SightOfMessage)?)
    }

    /// What to wait on for room for a message of `weight` bytes.
    pub(crate) fn pause_for_room(&self, weight: u64) -> Result<Pause, PutError> {
        Ok(self.pause(Awaited::Room(weight))?)
    }

    fn pause(&self, awaited: Awaited) -> Result<Pause, Stop> {
        let mut wait = Wait::new(self, awaited, Deadline::Never).without_spinning();
        if self.is_hung_up(awaited.bell()) {
            wait.note(Woken::HungUp);
        }
        wait.pause(self, awaited.bell())
    }

    /// A wait for a message, which the caller will try to take unless it `only_looks`.
    pub fn wait_for_message(&self, only_looks: bool, deadline: Deadline) -> Waiting<'_, GetError> {
        let awaited = if only_looks { Awaited::SightOfMessage } else { Awaited::Message };
        Waiting {
            flavour: Flavour::Queue(Wait::new(self, awaited, deadline), None),
            error: Into::into,
        }
    }

    /// A wait for room for a message of `weight` bytes.
    pub(crate) fn wait_for_room(&self, weight: u64, deadline: Deadline) -> Waiting<'_, PutError> {
        let wait = Wait::new(self, Awaited::Room(weight), deadline);
        Waiting { flavour: Flavour::Queue(wait, None), error: Into::into }
    }

    /// A descriptor that is readable while a message is pending, for a caller that polls it itself.
    pub fn readiness_fd(&self) -> BorrowedFd<'_> {
        self.watch();
        self.bell(Bell::Message)
    }

    /// Whether taking the last message must be followed by [`settle`](Self::settle).
    #[inline]
    pub(crate) fn needs_settling(&self) -> bool {
        self.wants_prompt_silence()
    }

    /// Drains the bell of an empty queue, which a get that would not wait for a lock leaves rung.
    pub(crate) fn settle(&self, deadline: Deadline) {
        let _ = self.silence_messages(deadline.one_turn());
    }
}

impl<E> Waiting<'_, E> {
    /// Returns whether it is time for an attempt.
    ///
    /// A step that sleeps does so first of all, and wakes for a signal. Locks are waited for until
    /// the deadline that `turn` gives.
    pub fn step(&mut self, turn: impl FnOnce() -> Deadline) -> Result<bool, E> {
        let (wait, next_sleeper) = match &mut self.flavour {
            Flavour::Queue(wait, sleeper) => (wait, sleeper),
            Flavour::Broadcast(waiter) => return waiter.step().map_err(self.error),
        };
        if let Some(sleeper) = next_sleeper.take()
            && wait.sleep(sleeper).map_err(self.error)? == Woken::Signal
        {
            return Ok(false);
        }
        match wait.prepare(Some(turn())).map_err(self.error)? {
            Next::Attempt => return Ok(true),
            Next::Prepare => {}
            Next::Sleep(sleeper) => *next_sleeper = Some(sleeper),
        }
        Ok(false)
    }
}

impl<E> fmt::Debug for Waiting<'_, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waiting").finish_non_exhaustive()
    }
}
