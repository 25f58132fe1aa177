//! Using a pool in a tokio task. The runtime must have time enabled.

use serde::Serialize;

use super::{JobHandle, LOOK_EVERY, Pool};
use crate::pickle::ReducerSet;
use crate::process::SpawnError;
use crate::process::engine::IfFull;
use crate::queue::{PutError, Unsent, at_once, nap};

impl<J: Serialize, O, R: ReducerSet> Pool<J, O, R> {
    /// Like [`submit`](Self::submit), but awaits room. The handle can then be awaited in its turn.
    ///
    /// If the future is dropped before it completes, the job is dropped and has not run.
    pub async fn submit_async(&self, mut job: J) -> JobHandle<J, O, R> {
        tokio::task::coop::consume_budget().await;
        loop {
            match self.hand_over(job, IfFull::Refuse(at_once())) {
                Ok(handle) => {
                    if self.jobs.unfinished() < self.jobs.backlog() {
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

    /// Like [`join`](Self::join). If the future is dropped, the jobs still finish.
    pub async fn join_async(self)
    where
        Self: Send + 'static,
    {
        // It fails only if the runtime is shutting down, which drops the pool.
        let _ = tokio::task::spawn_blocking(move || self.join()).await;
    }
}
