//! Rust's pool: typed jobs and results, on the [`engine`](super::engine).
//!
//! A [`job`] stays with the parent, as it was given, until its result comes. Workers [`serve`], and
//! the [`driver`] thread starts them and decodes what they send.

mod builder;
mod driver;
mod ending;
mod error;
mod handle;
mod job;
mod map;
mod serve;
#[cfg(feature = "tokio")]
mod tokio;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::Serialize;

pub use builder::PoolBuilder;
pub use ending::ShutdownError;
pub use error::{Cause, JobError};
pub use handle::{Canceller, JobHandle};
pub(crate) use job::{Finished, Reply};
pub use map::Map;

use self::ending::PoolEnd;
use self::job::{Awaiter, TypedJob, TypedJobs};
use super::SpawnError;
use super::engine::{IfFull, JobLimits, Stage};
use crate::pickle::{ReducerSet, Standard};
use crate::queue::Unsent;
use crate::sys::fork;
use crate::sys::time::Deadline;

/// Workers say that they are ready in shared memory alone, where this is how often it is looked for.
const LOOK_EVERY: Duration = Duration::from_millis(2);

/// Worker processes that run one function on many jobs, and go on whichever is killed.
///
/// A worker that dies is replaced. Its job fails, unless it has been given
/// [retries](PoolBuilder::retries). No other job is affected. Dropping the pool kills its workers,
/// and [`join`](Self::join) and [`shutdown`](Self::shutdown) let them finish first.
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
    limits: JobLimits,
    submitted: AtomicU64,
    driver: Option<std::thread::JoinHandle<()>>,
    end: Arc<PoolEnd>,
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
        self.hand_over(job, IfFull::Wait).expect("only a job that does not wait is refused")
    }

    /// Like [`submit`](Self::submit), but gives the job back with [`Full`](crate::PutError::Full)
    /// rather than wait.
    pub fn try_submit(&self, job: J) -> Result<JobHandle<J, O, R>, Unsent<J>> {
        self.hand_over(job, IfFull::Refuse(Deadline::Now))
    }

    fn hand_over(&self, job: J, if_full: IfFull) -> Result<JobHandle<J, O, R>, Unsent<J>> {
        let ((reply, outcome), awaiter) = (crossbeam_channel::bounded(1), Awaiter::for_handle());
        let number = self.submitted.fetch_add(1, Relaxed);
        let sent = self.jobs.send(
            TypedJob::new(job, number, reply, awaiter.clone()),
            self.limits,
            if_full,
        );
        // A job that is refused gives its number back, unless a later one has been given out.
        let tag = sent.inspect_err(|_| {
            let _ = self.submitted.compare_exchange(number + 1, number, Relaxed, Relaxed);
        })?;
        Ok(JobHandle { jobs: self.jobs.clone(), tag, outcome, awaiter, cancels_on_drop: false })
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
        let job = TypedJob::new(job, number, reply, Awaiter::default());
        self.jobs
            .send(job, self.limits, IfFull::Wait)
            .expect("only a job that does not wait is refused");
    }
}

impl<J, O, R> Pool<J, O, R> {
    /// The process ids of the workers. Any of them may be replaced at any moment.
    pub fn pids(&self) -> Vec<u32> {
        self.jobs.pids()
    }

    /// Waits up to `timeout` until every worker has started and set up. Jobs need not wait for this.
    ///
    /// It fails with [`Setup`](SpawnError::Setup) once a worker has failed to for three seconds,
    /// or the pool has been shut down.
    pub fn wait_ready(&self, timeout: Duration) -> Result<(), SpawnError> {
        let deadline = Deadline::after(timeout);
        while !self.jobs.are_ready().map_err(SpawnError::Setup)? {
            if deadline.has_passed() {
                return Err(SpawnError::Timeout);
            }
            std::thread::sleep(deadline.slice(LOOK_EVERY));
        }
        Ok(())
    }

    /// Waits for all jobs to finish, and then for the workers to drop their state and exit.
    ///
    /// It fails if a worker has crashed as it dropped its state.
    pub fn join(self) -> Result<(), ShutdownError> {
        self.shutdown(Duration::MAX)
    }

    /// Like [`join`](Self::join), for a pool that is shared. After `timeout`, it kills the workers and
    /// cancels the jobs that are left.
    ///
    /// Any job that is submitted from now on is [cancelled](Cause::Cancelled). Each call gives the same
    /// outcome.
    pub fn shutdown(&self, timeout: Duration) -> Result<(), ShutdownError> {
        if !self.enter(Stage::Draining) {
            return Ok(());
        }
        if self.end.wait(Deadline::after(timeout)).is_none() {
            self.give_up_after(timeout);
        }
        self.end.wait(Deadline::Never).expect("it has waited for ever")
    }

    /// Cancels the jobs for `reply` that have not started.
    pub(crate) fn withdraw(&self, reply: &Reply<J, O>) {
        self.jobs.withdraw(reply);
    }

    /// Returns false in a forked child, which has neither the driver nor the workers.
    fn enter(&self, stage: Stage) -> bool {
        let is_ours = self.generation == fork::generation();
        if is_ours {
            self.jobs.enter(stage);
        }
        is_ours
    }

    fn give_up_after(&self, timeout: Duration) {
        self.end.report(ShutdownError::TimedOut { timeout, jobs: self.jobs.unfinished() });
        self.enter(Stage::Dropped);
    }
}

impl<J, O, R> Drop for Pool<J, O, R> {
    fn drop(&mut self) {
        match self.driver.take() {
            Some(driver) if self.enter(Stage::Dropped) => drop(driver.join()),
            inherited => std::mem::forget(inherited),
        }
    }
}

impl<J, O, R> fmt::Debug for Pool<J, O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("pids", &self.pids()).finish_non_exhaustive()
    }
}
