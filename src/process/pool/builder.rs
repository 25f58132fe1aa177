//! Options for a new pool.

use std::fmt;
use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Pool;
use super::driver::{Driver, Start, Worker};
use super::ending::PoolEnd;
use super::serve::{Served, Stateful, Stateless, WorkerArgs};
use crate::pickle::{ReducerError, ReducerSet, Standard};
use crate::process::engine::{BACKLOG, JobLimits, MAX_SLOTS, Seat, Supervisor};
use crate::process::remote::{Fallible, Plain};
use crate::process::worker::Entry;
use crate::process::{JoinHandle, SpawnBuilder, SpawnError};
use crate::queue::{EncodedMessage, PicklingQueue, Receiver, Transport};
use crate::shm::MemoryError;
use crate::sys::fork;

type Configure = Arc<dyn Fn(SpawnBuilder) -> SpawnBuilder + Send + Sync>;

/// Options for a new pool. [`Pool::builder`] makes one.
#[must_use]
pub struct PoolBuilder<R = Standard> {
    options: Options,
    configure: Option<Configure>,
    table: PhantomData<fn() -> R>,
}

#[derive(Clone, Copy, Debug)]
struct Options {
    workers: usize,
    retries: u32,
    timeout: Option<Duration>,
    setup_timeout: Option<Duration>,
    jobs_per_worker: Option<u64>,
    backlog: Option<usize>,
    first_index: usize,
}

impl PoolBuilder {
    pub(super) fn new() -> Self {
        let workers = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let options = Options {
            workers,
            retries: 0,
            timeout: None,
            setup_timeout: None,
            jobs_per_worker: None,
            backlog: None,
            first_index: 0,
        };
        Self { options, configure: None, table: PhantomData }
    }
}

impl<R: ReducerSet> PoolBuilder<R> {
    /// Sets how many workers there are. Zero acts as one.
    pub fn workers(mut self, workers: usize) -> Self {
        self.options.workers = workers.max(1);
        self
    }

    /// Sets how often a job is started again after its worker was killed or exited. The default is
    /// zero, so that no job runs twice. The pool keeps each job, and may serialize it again for
    /// another try.
    pub fn retries(mut self, retries: u32) -> Self {
        self.options.retries = retries;
        self
    }

    /// Kills a worker that has spent this long on one job, and fails the job. The time counts from
    /// when the worker takes the job, so neither waiting nor setting up is part of it.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Kills a worker that has not started and set up within this time. That counts as a set-up that
    /// [has failed](Self::build_with). A worker that is being replaced has as long to drop its state.
    pub fn setup_timeout(mut self, timeout: Duration) -> Self {
        self.options.setup_timeout = Some(timeout);
        self
    }

    /// Replaces each worker after this many jobs, as for code that leaks. Zero acts as one.
    pub fn jobs_per_worker(mut self, jobs: u64) -> Self {
        self.options.jobs_per_worker = Some(jobs.max(1));
        self
    }

    /// Sets how many jobs may be unfinished before submitting waits, and how far a `map` runs ahead.
    /// It may be from one to about a million.
    ///
    /// The default is 2 for each worker. That grows to 256 while jobs and results are so small that
    /// all of them take under a MiB.
    pub fn backlog(mut self, jobs: usize) -> Self {
        self.options.backlog = Some(jobs.clamp(1, MAX_SLOTS));
        self
    }

    /// Sets each worker's name, environment, folder and streams.
    pub fn spawn_with(
        mut self,
        configure: impl Fn(SpawnBuilder) -> SpawnBuilder + Send + Sync + 'static,
    ) -> Self {
        self.configure = Some(Arc::new(configure));
        self
    }

    /// Sets the reducer table for jobs, results and the arguments of the set-up.
    pub fn reducers<S: ReducerSet>(self) -> PoolBuilder<S> {
        PoolBuilder { options: self.options, configure: self.configure, table: PhantomData }
    }

    /// Starts the workers, each of which calls `work` on one job after another. As with
    /// [`spawn`](crate::spawn), it cannot capture anything.
    pub fn build<J, O>(self, work: fn(J) -> O) -> Result<Pool<J, O, R>, SpawnError>
    where
        J: Serialize + DeserializeOwned + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
    {
        self.launch(move |process, worker_args| {
            process.enter::<Stateless<J, O, Plain, R>>(work, worker_args)
        })
    }

    /// Like [`build`](Self::build), for work that may fail with any error, such as `anyhow`'s. That
    /// job then fails with [`Cause::Failed`](crate::Cause::Failed), which has the whole chain of causes.
    pub fn build_fallible<J, O, E>(
        self,
        work: fn(J) -> Result<O, E>,
    ) -> Result<Pool<J, O, R>, SpawnError>
    where
        J: Serialize + DeserializeOwned + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>> + 'static,
    {
        self.launch(move |process, worker_args| {
            process.enter::<Stateless<J, O, Fallible<E>, R>>(work, worker_args)
        })
    }

    /// Like [`build`](Self::build), for workers that each have a state.
    ///
    /// `args` is encoded once, and its tensors are not copied for each worker. The workers call
    /// `setup` side by side, and this does not wait for them. One that fails is tried again. Once
    /// all have failed for three seconds, so do the jobs, until a later try succeeds.
    /// A worker whose job panics is replaced, so no job sees a state that is half changed.
    ///
    /// ```
    /// use pickling_queue::Pool;
    /// use regex::Regex;
    ///
    /// pickling_queue::init();
    ///
    /// let pool = Pool::builder().build_with(
    ///     "c.t".to_string(),
    ///     |pattern| Ok(Regex::new(&pattern)?),
    ///     |pattern, line: String| pattern.is_match(&line),
    /// )?;
    /// assert!(pool.submit("a cat".into()).wait()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn build_with<A, S, J, O>(
        self,
        args: A,
        setup: fn(A) -> Result<S, Box<dyn std::error::Error + Send + Sync>>,
        work: fn(&mut S, J) -> O,
    ) -> Result<Pool<J, O, R>, SpawnError>
    where
        A: Serialize + DeserializeOwned + 'static,
        S: 'static,
        J: Serialize + DeserializeOwned + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
    {
        let encoded = EncodedMessage::new::<A, R>(&args).map_err(SpawnError::Arguments)?;
        drop(args);
        self.build_encoded(Arc::new(encoded), setup, work)
    }

    /// Like [`build_with`](Self::build_with) and [`build_fallible`](Self::build_fallible) at once. The
    /// set-up fails with the same type of error as the work.
    pub fn build_fallible_with<A, S, J, O, E>(
        self,
        args: A,
        setup: fn(A) -> Result<S, E>,
        work: fn(&mut S, J) -> Result<O, E>,
    ) -> Result<Pool<J, O, R>, SpawnError>
    where
        A: Serialize + DeserializeOwned + 'static,
        S: 'static,
        J: Serialize + DeserializeOwned + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>> + 'static,
    {
        let encoded = EncodedMessage::new::<A, R>(&args).map_err(SpawnError::Arguments)?;
        drop(args);
        self.launch_with::<Stateful<A, S, E, J, O, Fallible<E>, R>, A, J, O>(
            Arc::new(encoded),
            (setup, work),
        )
    }

    /// Numbers the workers from `index`, for pools that share one job between them.
    pub(crate) fn first_index(mut self, index: usize) -> Self {
        self.options.first_index = index;
        self
    }

    /// Like [`build_with`](Self::build_with), for an `A` that is encoded already.
    pub(crate) fn build_encoded<A, S, J, O>(
        self,
        args: Arc<EncodedMessage>,
        setup: fn(A) -> Result<S, ReducerError>,
        work: fn(&mut S, J) -> O,
    ) -> Result<Pool<J, O, R>, SpawnError>
    where
        A: Serialize + DeserializeOwned + 'static,
        S: 'static,
        J: Serialize + DeserializeOwned + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
    {
        self.launch_with::<Stateful<A, S, ReducerError, J, O, Plain, R>, A, J, O>(
            args,
            (setup, work),
        )
    }

    fn launch_with<E, A, J, O>(
        self,
        args: Arc<EncodedMessage>,
        code: E::Code,
    ) -> Result<Pool<J, O, R>, SpawnError>
    where
        E: Entry<Code: Send + 'static, Args = (WorkerArgs<R>, Receiver<A, R>), Output = Served>,
        J: Serialize + Send + 'static,
        O: DeserializeOwned + Send + 'static,
    {
        self.launch(move |process, worker_args| {
            let (sender, receiver) = queue::<A, R>()?.split();
            args.send(&sender).map_err(SpawnError::Arguments)?;
            process.enter::<E>(code, (worker_args, receiver))
        })
    }

    fn launch<J, O>(
        self,
        spawn: impl Fn(SpawnBuilder<R>, WorkerArgs<R>) -> Result<JoinHandle<Served, R>, SpawnError>
        + Send
        + 'static,
    ) -> Result<Pool<J, O, R>, SpawnError>
    where
        J: Serialize + Send + 'static,
        O: DeserializeOwned + Send + 'static,
    {
        let Options { workers, retries, timeout, setup_timeout, backlog, .. } = self.options;
        let each = |jobs: usize| jobs.saturating_mul(workers).min(MAX_SLOTS);
        let bounds = backlog.map_or((each(BACKLOG.0), each(BACKLOG.1)), |jobs| (jobs, jobs));
        let (jobs, (result_sender, results)) = (queue::<(), R>()?, queue::<(), R>()?.split());
        let (queues, job_receiver) = ((jobs.raw().clone(), results.raw().clone()), jobs.split().1);
        let mut supervisor = Supervisor::new(queues, (workers.min(MAX_SLOTS), bounds.1), bounds)?;
        supervisor.setup_timeout = setup_timeout;

        let (jobs, Self { options, configure, .. }) = (supervisor.jobs().clone(), self);
        let board = jobs.board.clone();
        let start: Start<R> = Box::new(move |number| {
            let seat = Seat::new(board.clone(), number, options.jobs_per_worker);
            setup_timeout.inspect(|_| seat.time_set_up());
            let (jobs, results) = (job_receiver.clone(), result_sender.clone());
            let worker_args =
                WorkerArgs { seat, has_setup_timeout: setup_timeout.is_some(), jobs, results };
            let process = SpawnBuilder::new().ignore_ctrl_c(true).ignore_sigterm(true);
            let mut process = configure.iter().fold(process, |process, with| with(process));
            process.identity.index = Some(options.first_index + number);
            spawn(process.reducers(), worker_args).map(Worker)
        });
        // If a start fails, dropping this ends those that came before it.
        let end = Arc::<PoolEnd>::default();
        let mut driver = Driver { supervisor, start, end: end.clone() };
        for seat in 0..jobs.board.seats() {
            let worker = (driver.start)(seat)?;
            driver.supervisor.started(seat, Ok(worker));
        }
        // The driver decodes results, so it needs a stack as large as a main thread's.
        let thread = std::thread::Builder::new().name("pool".into()).stack_size(8 << 20);
        let driver = Some(thread.spawn(move || driver.run())?);
        let limits = JobLimits { retries, timeout, retries_timeouts: false };
        let generation = fork::generation();
        Ok(Pool { jobs, limits, submitted: 0.into(), driver, end, generation })
    }
}

fn queue<T, R: ReducerSet>() -> Result<PicklingQueue<T, R>, MemoryError> {
    PicklingQueue::builder().transport(Transport::Ring).reducers::<R>().build()
}

impl<R> Clone for PoolBuilder<R> {
    fn clone(&self) -> Self {
        Self { options: self.options, configure: self.configure.clone(), table: PhantomData }
    }
}

impl<R> fmt::Debug for PoolBuilder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PoolBuilder").field(&self.options).finish()
    }
}
