//! The unfinished tasks of Python's `JoinableQueue`.
//!
//! They are the messages ever put, less a tally of those that are done. So a task is counted by the
//! very store that publishes it, and no kill can leave the two apart. Both counts wrap around.

use std::sync::atomic::AtomicU32;

use super::Channel;
use crate::queue::PutError;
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

    /// Counts one as done, unless all are. Returns whether it did.
    pub fn finish_task(&self, deadline: Deadline) -> Result<bool, PutError> {
        let added = self.queue().for_users().tally.add_one(|| self.tasks_begun(), deadline);
        added.map_err(PutError::Io)?.ok_or(PutError::Busy)
    }
}
