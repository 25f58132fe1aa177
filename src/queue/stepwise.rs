//! Waiting for a peer in steps, for a caller that has signal handlers to run in between.

use std::fmt;
use std::os::fd::BorrowedFd;

use super::protocol::{Bell, Protocol, Stop};
use super::raw::RawQueue;
use super::wait::{Awaited, Next, Sleeper, Wait};
use super::{GetError, PutError};
use crate::sys::poll::Woken;
use crate::sys::time::Deadline;

/// One wait for a message or for room, which fails with an `E`.
pub struct Waiting<'a, E> {
    wait: Wait<'a, RawQueue>,
    sleeper: Option<Sleeper<'a, RawQueue>>,
    error: fn(Stop) -> E,
}

impl RawQueue {
    /// A wait for a message, which the caller will try to take unless it `only_looks`.
    pub(crate) fn wait_for_message(
        &self,
        only_looks: bool,
        deadline: Deadline,
    ) -> Waiting<'_, GetError> {
        let awaited = if only_looks { Awaited::SightOfMessage } else { Awaited::Message };
        Waiting { wait: Wait::new(self, awaited, deadline), sleeper: None, error: Into::into }
    }

    /// A wait for room for a message of `weight` bytes.
    pub(crate) fn wait_for_room(&self, weight: u64, deadline: Deadline) -> Waiting<'_, PutError> {
        let wait = Wait::new(self, Awaited::Room(weight), deadline);
        Waiting { wait, sleeper: None, error: Into::into }
    }

    /// A descriptor that is readable while a message is pending, for a caller that polls it itself.
    pub(crate) fn readiness_fd(&self) -> BorrowedFd<'_> {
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
        if let Some(sleeper) = self.sleeper.take()
            && self.wait.sleep(sleeper).map_err(self.error)? == Woken::Signal
        {
            return Ok(false);
        }
        match self.wait.prepare(Some(turn())).map_err(self.error)? {
            Next::Attempt => return Ok(true),
            Next::Prepare => {}
            Next::Sleep(sleeper) => self.sleeper = Some(sleeper),
        }
        Ok(false)
    }
}

impl<E> fmt::Debug for Waiting<'_, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waiting").finish_non_exhaustive()
    }
}
