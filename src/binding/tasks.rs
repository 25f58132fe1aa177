//! The unfinished tasks of Python's `JoinableQueue`.
//!
//! They are the messages ever put, less a tally of those that are done. So a task is counted by the
//! very store that publishes it, and no kill can leave the two apart. Both counts wrap around.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::{Channel, Messages};
use crate::queue::{GetError, PutError};
use crate::shm::MemoryError;
use crate::sys::time::Deadline;

impl Channel {
    /// How many tasks there have ever been.
    pub fn tasks_begun(&self) -> u32 {
        self.status().sent() as u32
    }

    /// How many are done. It is a futex, which is woken when all are.
    pub fn tasks_done(&self) -> &AtomicU32 {
        self.queue().for_users().tally.word()
    }

    /// From now on, its messages are tasks.
    pub fn follow_tasks(&self) {
        self.queue().for_users().holders.start();
    }

    /// Like [`get`](Self::get), and notes that this process holds what it gets.
    pub(super) fn get_tasks(
        &self,
        messages: &mut Messages,
        limit: usize,
        deadline: Deadline,
    ) -> Result<(), GetError> {
        let token = self.arena().token(deadline).map_err(|error| match error {
            MemoryError::Busy => GetError::Busy,
            error => error.into(),
        })?;
        let (queue, before, mut outcome) = (self.queue(), messages.count(), Ok(()));
        queue.for_users().holders.taking(token, self.has_died(), || {
            outcome = queue.get_if_any(messages.0.get(), limit, deadline);
            (messages.count() - before) as u64
        });
        outcome
    }

    /// Counts one as done, unless all are. Returns whether it did.
    pub fn finish_task(&self, deadline: Deadline) -> Result<bool, PutError> {
        let (shared, token) = (self.queue().for_users(), self.arena().token(deadline)?);
        let added = shared.tally.add_one(|| self.tasks_begun(), deadline);
        let is_finished = added.map_err(PutError::Io)?.ok_or(PutError::Busy)?;
        if is_finished && shared.holders.is_following() {
            shared.holders.finished(token, self.has_died());
        }
        Ok(is_finished)
    }

    /// How many tasks have died with their readers, if any has, and the id of one such process.
    pub fn lost_tasks(&self) -> Option<(u32, u32)> {
        let (taken, done) = (self.status().taken() as u32, || self.tasks_done().load(SeqCst));
        self.queue().for_users().holders.lost(taken, done, self.has_died())
    }

    fn has_died(&self) -> impl Fn(u64) -> bool {
        |token| self.arena().has_token_died(token)
    }
}
