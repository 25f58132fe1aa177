//! Waiting for a peer in steps, between which Python can run its signal handlers.

use std::fmt;

use super::{Channel, Messages};
use crate::queue::protocol::Stop;
use crate::queue::raw::RawQueue;
use crate::queue::wait::{Awaited, Next, Sleeper, Wait};
use crate::queue::{GetError, PutError};
use crate::sys::poll::Woken;
use crate::sys::time::Deadline;

/// One wait for a message or for room, which fails with an `E`.
pub struct Waiting<'a, E> {
    wait: Wait<'a, RawQueue>,
    sleeper: Option<Sleeper<'a, RawQueue>>,
    error: fn(Stop) -> E,
}

impl Channel {
    /// A wait for a message, which the caller will try to take unless it `only_looks`.
    pub fn wait_for_message(&self, only_looks: bool, deadline: Deadline) -> Waiting<'_, GetError> {
        let awaited = if only_looks { Awaited::SightOfMessage } else { Awaited::Message };
        Waiting { wait: Wait::new(&self.raw, awaited, deadline), sleeper: None, error: Into::into }
    }

    /// A wait for room for the first of `messages`.
    pub fn wait_for_room(
        &self,
        messages: &mut Messages,
        deadline: Deadline,
    ) -> Waiting<'_, PutError> {
        let room =
            Awaited::Room(messages.0.get().envelopes.front().map_or(0, |first| first.weight));
        Waiting { wait: Wait::new(&self.raw, room, deadline), sleeper: None, error: Into::into }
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
