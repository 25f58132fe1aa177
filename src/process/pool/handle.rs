//! A caller's hold on one job.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::JobError;
use super::job::{self, Awaiter, Finished, TypedJobs};
use crate::pickle::Standard;
use crate::process::engine::{Failed, Tag};

/// A job that was [submitted](crate::Pool::submit). Dropping the handle lets the job run on, unless
/// it has had [`cancel_on_drop`](Self::cancel_on_drop).
///
/// With the feature `tokio` it is a future, which gives what [`wait`](Self::wait) does.
pub struct JobHandle<J, O, R = Standard> {
    pub(super) jobs: Arc<TypedJobs<J, O, R>>,
    pub(super) tag: Option<Tag>,
    pub(super) outcome: Receiver<Finished<J, O>>,
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    pub(super) awaiter: Awaiter,
    pub(super) cancels_on_drop: bool,
}

impl<J, O, R> JobHandle<J, O, R> {
    /// Waits for the job's result.
    pub fn wait(self) -> Result<O, JobError<J>> {
        self.outcome.recv().expect(job::ANSWERED).1
    }

    /// Like [`wait`](Self::wait), but gives the handle back if `timeout` passes first.
    pub fn wait_timeout(self, timeout: Duration) -> Result<Result<O, JobError<J>>, Self> {
        match self.outcome.recv_timeout(timeout) {
            Err(RecvTimeoutError::Timeout) => Err(self),
            outcome => Ok(outcome.expect(job::ANSWERED).1),
        }
    }

    /// Whether waiting would return at once.
    pub fn is_finished(&self) -> bool {
        !self.outcome.is_empty()
    }

    /// Makes the job fail with [`Cancelled`](crate::Cause::Cancelled), unless it has finished. If it is running, its
    /// worker is killed and replaced.
    pub fn cancel(&self) {
        self.tag.and_then(|tag| self.jobs.kill(tag)).into_iter().for_each(Failed::report);
    }

    /// Makes dropping this handle [`cancel`](Self::cancel) the job, so that a caller who stops
    /// waiting, as under `tokio::time::timeout`, also frees the worker.
    pub fn cancel_on_drop(mut self) -> Self {
        self.cancels_on_drop = true;
        self
    }

    /// Something to cancel the job with while this handle is being waited on.
    pub fn canceller(&self) -> Canceller
    where
        J: Send + 'static,
        O: Send + 'static,
        R: 'static,
    {
        let (jobs, tag) = (Arc::downgrade(&self.jobs), self.tag);
        Canceller(Arc::new(move || {
            let failed = jobs.upgrade().zip(tag).and_then(|(jobs, tag)| jobs.kill(tag));
            failed.into_iter().for_each(Failed::report);
        }))
    }

    /// Gives this job a timeout of its own, in place of [the pool's](crate::pool::PoolBuilder::timeout).
    /// It too counts from the job's start.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        self.tag.into_iter().for_each(|tag| self.jobs.set_timeout(tag, timeout));
        self
    }
}

impl<J, O, R> Drop for JobHandle<J, O, R> {
    fn drop(&mut self) {
        if self.cancels_on_drop {
            self.cancel();
        }
    }
}

impl<J, O, R> fmt::Debug for JobHandle<J, O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobHandle").field("is_finished", &self.is_finished()).finish()
    }
}

/// Cancels one job, from any thread. [`JobHandle::canceller`] makes one.
#[derive(Clone)]
pub struct Canceller(Arc<dyn Fn() + Send + Sync>);

impl Canceller {
    /// Like [`JobHandle::cancel`].
    pub fn cancel(&self) {
        (self.0)()
    }
}

impl fmt::Debug for Canceller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}

#[cfg(feature = "tokio")]
impl<J, O, R> Future for JobHandle<J, O, R> {
    type Output = Result<O, JobError<J>>;

    fn poll(
        self: std::pin::Pin<&mut Self>,
        task: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Self::Output> {
        // The waker is stored first, so that an outcome which comes after the look finds it.
        self.awaiter.replace(Some(task.waker().clone()));
        self.outcome.try_recv().map_or(std::task::Poll::Pending, |(_, outcome)| outcome.into())
    }
}
