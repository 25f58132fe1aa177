//! Rust's pool: typed jobs and results, on the [`engine`](super::engine).
//!
//! A [`job`] stays with the parent, as it was given, until its result comes. Workers [`serve`], and
//! the [`driver`] thread starts them and decodes what they send.

mod builder;
mod driver;
mod error;
mod job;
mod map;
mod serve;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};
use serde::Serialize;

pub use builder::PoolBuilder;
pub use error::{Cause, JobError};
pub(crate) use job::{Finished, Reply};
pub use map::Map;

use self::job::TypedJobs;
use super::engine::{Failed, Stage, Tag, Terms};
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
    jobs: Arc<TypedJobs<J, O, R>>,
    terms: Terms,
    submitted: AtomicU64,
    driver: Option<std::thread::JoinHandle<()>>,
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
        let number = self.submitted.fetch_add(1, Relaxed);
        let tag = self.jobs.send(job, number, reply, self.terms);
        JobHandle { jobs: self.jobs.clone(), tag, outcome }
    }

    /// Runs each of `jobs`, and yields the results in the same order.
    ///
    /// It is lazy: it takes a job only when asked for a result, and stays no more than the
    /// [backlog](PoolBuilder::backlog) ahead. Dropping it cancels the jobs that have not started.
    pub fn map<I: IntoIterator<Item = J>>(&self, jobs: I) -> Map<'_, I::IntoIter, O, R> {
        Map::new(self, jobs.into_iter(), true)
    }

    /// Like [`map`](Self::map), but yields each result as soon as it is there.
    pub fn map_unordered<I: IntoIterator<Item = J>>(&self, jobs: I) -> Map<'_, I::IntoIter, O, R> {
        Map::new(self, jobs.into_iter(), false)
    }

    /// Hands over a job whose outcome goes to `reply`, with `number`.
    pub(crate) fn submit_to(&self, job: J, number: u64, reply: Reply<J, O>) {
        self.jobs.send(job, number, reply, self.terms);
    }
}

impl<J, O, R> Pool<J, O, R> {
    /// The process ids of the workers. Any of them may be replaced at any moment.
    pub fn pids(&self) -> Vec<u32> {
        self.jobs.pids()
    }

    /// Waits for all jobs to finish, and then for the workers to drop their state and exit.
    pub fn join(mut self) {
        self.end(Stage::Draining);
    }

    /// Cancels the jobs for `reply` that have not started.
    pub(crate) fn withdraw(&self, reply: &Reply<J, O>) {
        self.jobs.withdraw(reply);
    }

    fn end(&mut self, stage: Stage) {
        let Some(driver) = self.driver.take() else { return };
        if self.generation != fork::generation() {
            // A forked child has neither the thread nor the workers.
            return std::mem::forget(driver);
        }
        self.jobs.enter(stage);
        let _ = driver.join();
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
    jobs: Arc<TypedJobs<J, O, R>>,
    tag: Option<Tag>,
    outcome: Receiver<Finished<J, O>>,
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

    /// Makes the job fail with [`Cause::Cancelled`], unless it has finished. If it is running, its
    /// worker is killed and replaced.
    pub fn cancel(&self) {
        self.tag.and_then(|tag| self.jobs.kill(tag)).into_iter().for_each(Failed::report);
    }
}

impl<J, O, R> fmt::Debug for JobHandle<J, O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobHandle").field("is_finished", &self.is_finished()).finish()
    }
}
