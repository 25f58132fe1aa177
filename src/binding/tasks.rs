//! The unfinished tasks of Python's `JoinableQueue`.
//!
//! They are the messages ever put, less a tally of those that are done. So a task is counted by the
//! very store that publishes it, and no kill can leave the two apart. Both counts wrap around.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::Messages;
use crate::queue::{GetError, PutError, RawQueue};
use crate::sys::time::Deadline;

impl RawQueue {
    /// How many tasks there have ever been.
    fn tasks_begun(&self) -> u32 {
        self.status().sent() as u32
    }

    /// How many are done. It is a futex, which is woken when all are.
    fn tasks_done(&self) -> &AtomicU32 {
        self.for_users().tally.word()
    }

    /// From now on, its messages are tasks.
    pub fn follow_tasks(&self) {
        self.for_users().holders.start();
    }

    /// Gets messages, and notes that this process holds what it gets.
    pub(super) fn get_tasks(
        &self,
        messages: &mut Messages,
        limit: usize,
        deadline: Deadline,
    ) -> Result<(), GetError> {
        let token = self.arena().token(deadline)?;
        let (before, mut outcome) = (messages.count(), Ok(()));
        self.for_users().holders.during(token, self.has_died(), || {
            outcome = self.get_if_any(messages.0.get(), limit, deadline);
            (messages.count() - before) as u64
        });
        outcome
    }

    /// Counts one as done, unless all are. Returns whether it did.
    pub fn finish_task(&self, deadline: Deadline) -> Result<bool, PutError> {
        let (tally, holders) = (&self.for_users().tally, &self.for_users().holders);
        let add_one = || tally.add_one(|| self.tasks_begun(), deadline);
        let mut added = Ok(None);
        if holders.is_following() {
            let token = self.arena().token(deadline)?;
            holders.during(token, self.has_died(), || {
                added = add_one();
                if matches!(added, Ok(Some(true))) {
                    holders.finished(token, self.has_died());
                }
                0
            });
        } else {
            added = add_one();
        }
        added.map_err(PutError::Io)?.ok_or(PutError::Busy)
    }

    /// What a join sleeps on next: a futex, its value, and for how long at most. It must then look
    /// once more whether the tasks are done or lost, before it sleeps.
    pub fn rest_for_join(&self) -> (&AtomicU32, u32, Duration) {
        const LOOK_EVERY: Duration = Duration::from_millis(200);
        const LONGEST: Duration = Duration::from_secs(3600);

        let (holders, done) = (&self.for_users().holders, self.tasks_done());
        match holders.quiet_bell(self.has_died()) {
            Some((bell, value)) => (bell, value, LONGEST),
            None if holders.is_following() => (done, done.load(SeqCst), LOOK_EVERY),
            None => (done, done.load(SeqCst), LONGEST),
        }
    }

    /// Whether every task is done.
    pub fn is_joined(&self) -> bool {
        let all_are_done = || self.tasks_done().load(SeqCst) == self.tasks_begun();
        let is_joined = all_are_done();
        if is_joined {
            self.for_users().holders.acquit(all_are_done, self.has_died());
        }
        is_joined
    }

    /// How many tasks have died with their readers, if any has, and the id of one such process.
    pub fn lost_tasks(&self) -> Option<(u32, u32)> {
        let (taken, done) = (self.status().taken() as u32, || self.tasks_done().load(SeqCst));
        self.for_users().holders.lost(taken, done, self.has_died())
    }

    fn has_died(&self) -> impl Fn(u64) -> bool {
        |token| self.arena().has_token_died(token)
    }
}
