//! A pool of workers, in which a death costs one job at most one try.
//!
//! All workers read one queue of jobs and write one queue of results. Which job each one has is on
//! the [`board`], in shared memory, so it is known even if the worker dies while decoding the job.
//! The parent keeps each job in its [`table`] until a result comes, and a [`supervisor`] thread
//! collects the results, enforces timeouts and replaces the dead.

mod board;
mod builder;
mod error;
mod framing;
mod map;
mod serve;
mod supervisor;
mod table;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};
use serde::Serialize;

pub use builder::PoolBuilder;
pub use error::{Cause, JobError};
pub use map::Map;
pub(crate) use table::{Finished, Reply};

use self::table::{Shared, Stage};
use crate::pickle::{ReducerSet, Standard};
use crate::sys::fork;

/// Worker processes that run one function on many jobs, and finish them whichever is killed.
///
/// A worker that dies is replaced. Its job is tried again, and fails only once it has used up its
/// [retries](PoolBuilder::retries). No other job is affected. Dropping the pool kills its workers,
/// and [`join`](Self::join) lets them finish first.
///
/// ```
/// use pickling_queue::Pool;
///
/// pickling_queue::init();
///
/// let pool = Pool::builder().workers(2).retries(1).build(|job: u64| job * 2)?;
/// let doubled: Result<Vec<u64>, _> = pool.map(0..4).collect();
/// assert_eq!(doubled?, [0, 2, 4, 6]);
/// assert_eq!(pool.submit(21).wait()?, 42);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Pool<J, O, R = Standard> {
    shared: Arc<Shared<J, O, R>>,
    supervisor: Option<std::thread::JoinHandle<()>>,
    generation: u32,
}

impl Pool<(), ()> {
    /// Starts on a pool with a worker for each core.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::new()
    }
}

impl<J: Serialize, O, R: ReducerSet> Pool<J, O, R> {
    /// Hands over a job. It waits while the pool's [backlog](PoolBuilder::backlog) is full.
    pub fn submit(&self, job: J) -> JobHandle<J, O, R> {
        let (reply, outcome) = crossbeam_channel::bounded(1);
        let number = self.shared.next_number();
        let tag = self.shared.submit(job, number, reply);
        JobHandle { shared: self.shared.clone(), tag, outcome }
    }

    /// Runs each of `jobs`, and yields the results in the same order.
    ///
    /// It is lazy: it takes a job only when asked for a result, and stays no more than the
    /// [backlog](PoolBuilder::backlog) ahead. Dropping it cancels the jobs that have not started.
    pub fn map<I: IntoIterator<Item = J>>(&self, jobs: I) -> Map<'_, I::IntoIter, O, R> {
        Map::new(&self.shared, jobs.into_iter(), true)
    }

    /// Like [`map`](Self::map), but yields each result as soon as it is there.
    pub fn map_unordered<I: IntoIterator<Item = J>>(&self, jobs: I) -> Map<'_, I::IntoIter, O, R> {
        Map::new(&self.shared, jobs.into_iter(), false)
    }

    /// Hands over a job whose outcome goes to `reply`, with `number`.
    pub(crate) fn submit_to(&self, job: J, number: u64, reply: Reply<J, O>) {
        self.shared.submit(job, number, reply);
    }
}

impl<J, O, R> Pool<J, O, R> {
    /// The process ids of the workers. Any of them may be replaced at any moment.
    pub fn pids(&self) -> Vec<u32> {
        self.shared.pids()
    }

    /// Waits for all jobs to finish, and then for the workers to drop their state and exit.
    pub fn join(mut self) {
        self.end(Stage::Draining);
    }

    /// Cancels the jobs for `reply` that have not started.
    pub(crate) fn withdraw(&self, reply: &Reply<J, O>) {
        self.shared.withdraw(reply);
    }

    fn end(&mut self, stage: Stage) {
        let Some(supervisor) = self.supervisor.take() else { return };
        if self.generation != fork::generation() {
            // A forked child has neither the thread nor the workers.
            return std::mem::forget(supervisor);
        }
        self.shared.enter(stage);
        let _ = supervisor.join();
    }
}

impl<J, O, R> Drop for Pool<J, O, R> {
    fn drop(&mut self) {
        self.end(Stage::Dropped);
    }
}

impl<J, O, R> fmt::Debug for Pool<J, O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("pids", &self.pids()).finish_non_exhaustive()
    }
}

/// A job that was [submitted](Pool::submit). Dropping the handle lets the job run on.
pub struct JobHandle<J, O, R = Standard> {
    shared: Arc<Shared<J, O, R>>,
    tag: Option<board::Tag>,
    outcome: Receiver<Finished<J, O>>,
}

impl<J, O, R> JobHandle<J, O, R> {
    /// Waits for the job's result.
    pub fn wait(self) -> Result<O, JobError<J>> {
        self.outcome.recv().expect(table::ANSWERED).1
    }

    /// Like [`wait`](Self::wait), but gives the handle back if `timeout` passes first.
    pub fn wait_timeout(self, timeout: Duration) -> Result<Result<O, JobError<J>>, Self> {
        match self.outcome.recv_timeout(timeout) {
            Err(RecvTimeoutError::Timeout) => Err(self),
            outcome => Ok(outcome.expect(table::ANSWERED).1),
        }
    }

    /// Whether waiting would return at once.
    pub fn is_finished(&self) -> bool {
        !self.outcome.is_empty()
    }

    /// Makes the job fail with [`Cause::Cancelled`], unless it has finished. If it is running, its
    /// worker is killed and replaced.
    pub fn cancel(&self) {
        self.tag.into_iter().for_each(|tag| self.shared.cancel(tag));
    }
}

impl<J, O, R> fmt::Debug for JobHandle<J, O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobHandle").field("is_finished", &self.is_finished()).finish()
    }
}
