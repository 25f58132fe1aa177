//! Using a pool in a tokio task. The runtime must have time enabled.

use std::time::Duration;

use serde::Serialize;

use super::{JobHandle, LOOK_EVERY, Pool, ShutdownError};
use crate::pickle::ReducerSet;
use crate::process::SpawnError;
use crate::process::engine::{IfFull, Stage};
use crate::queue::{PutError, Unsent, at_once, nap};
use crate::sys::time::Deadline;

impl<J: Serialize, O, R: ReducerSet> Pool<J, O, R> {
    /// Like [`submit`](Self::submit), but awaits room. The handle can then be awaited in its turn.
    ///
    /// If the future is dropped before it completes, the job is dropped and has not run.
    pub async fn submit_async(&self, mut job: J) -> JobHandle<J, O, R> {
        tokio::task::coop::consume_budget().await;
        loop {
            match self.hand_over(job, IfFull::Refuse(at_once())) {
                Ok(handle) => {
                    if !self.jobs.is_full() {
                        self.jobs.room_for_tasks.notify_one();
                    }
                    return handle;
                }
                // Room that has come since the try is not missed, as a notice is kept for the next task.
                Err(Unsent { value, error: PutError::Full }) => {
                    job = value;
                    self.jobs.room_for_tasks.notified().await;
                }
                Err(Unsent { value, .. }) => {
                    job = value;
                    // This task may be dropped in its nap, and must not take a notice with it.
                    self.jobs.room_for_tasks.notify_one();
                    nap().await;
                }
            }
        }
    }
}

impl<J, O, R> Pool<J, O, R> {
    /// Like [`wait_ready`](Self::wait_ready), with no timeout of its own.
    pub async fn ready_async(&self) -> Result<(), SpawnError> {
        while !self.jobs.are_ready().map_err(SpawnError::Setup)? {
            tokio::time::sleep(LOOK_EVERY).await;
        }
        Ok(())
    }

    /// Like [`join`](Self::join). If the future is dropped, so is the pool, which kills its workers.
    pub async fn join_async(self) -> Result<(), ShutdownError> {
        self.shutdown_async(Duration::MAX).await
    }

    /// Like [`shutdown`](Self::shutdown). If the future is dropped, the jobs still finish.
    pub async fn shutdown_async(&self, timeout: Duration) -> Result<(), ShutdownError> {
        if !self.enter(Stage::Draining) {
            return Ok(());
        }
        if tokio::time::timeout(timeout, self.ended()).await.is_err() {
            self.give_up_after(timeout);
        }
        self.ended().await
    }

    async fn ended(&self) -> Result<(), ShutdownError> {
        loop {
            // The future is made first, so that it hears of an end that follows the look.
            let changed = self.end.changed_for_tasks.notified();
            match self.end.wait(Deadline::Now) {
                Some(outcome) => return outcome,
                None => changed.await,
            }
        }
    }
}
