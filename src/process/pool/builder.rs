//! Options for a new pool.

use std::fmt;
use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Pool;
use super::board::{Board, MAX_SLOTS};
use super::serve::{Stateful, Stateless, WorkerKit};
use super::supervisor::{Seat, Start, Supervisor, Worker};
use super::table::Shared;
use crate::pickle::{ReducerError, ReducerSet, Standard};
use crate::process::{SpawnBuilder, SpawnError};
use crate::queue::{EncodedMessage, PicklingQueue, Transport};
use crate::shm::MemoryError;
use crate::sys::fork;
use crate::tensor::TensorError;

/// The least and the most of the default backlog, for each worker.
const BACKLOG: (usize, usize) = (2, 256);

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
    jobs_per_worker: Option<u64>,
    backlog: Option<usize>,
}

impl PoolBuilder {
    pub(super) fn new() -> Self {
        let workers = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let options =
            Options { workers, retries: 1, timeout: None, jobs_per_worker: None, backlog: None };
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
    /// once. Give zero if a job must never run twice.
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

    /// Sets each worker's environment, folder and streams.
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
        self.launch(move |process, kit| process.enter::<Stateless<J, O, R>>(work, kit))
    }

    /// Like [`build`](Self::build), for workers that each have a state.
    ///
    /// `args` is encoded once, and its tensors are not copied for each worker. The workers call
    /// `setup` side by side, and this does not wait for them. If it keeps failing, so do the jobs.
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
        self.launch(move |process, kit| {
            let (sender, receiver) = queue::<A, R>()?.split();
            args.send(&sender).map_err(SpawnError::Arguments)?;
            process.enter::<Stateful<A, S, J, O, R>>((setup, work), (kit, receiver))
        })
    }

    fn launch<J, O>(
        self,
        spawn: impl Fn(SpawnBuilder<R>, WorkerKit<R>) -> Result<Worker<R>, SpawnError> + Send + 'static,
    ) -> Result<Pool<J, O, R>, SpawnError>
    where
        J: Serialize + Send + 'static,
        O: DeserializeOwned + Send + 'static,
    {
        let Options { workers, retries, timeout, jobs_per_worker: quota, backlog } = self.options;
        let each = |jobs: usize| jobs.saturating_mul(workers).min(MAX_SLOTS);
        let limits = backlog.map_or((each(BACKLOG.0), each(BACKLOG.1)), |jobs| (jobs, jobs));
        let board = Board::new(workers.min(MAX_SLOTS), limits.1).map_err(|error| match error {
            TensorError::Memory(error) => error,
            other => MemoryError::Incompatible(other.to_string()),
        })?;
        let (jobs, (result_sender, results)) = (queue::<(), R>()?, queue::<(), R>()?.split());
        let (job_sender, job_receiver) = jobs.clone().split();
        let (bell, listener) = UnixStream::pair()?;
        bell.set_nonblocking(true).and_then(|()| listener.set_nonblocking(true))?;

        let shared =
            Arc::new(Shared::new((board.clone(), workers), job_sender, bell, limits, timeout));
        let (configure, is_timed) = (self.configure, timeout.is_some());
        let start: Start<R> = Box::new(move |seat| {
            let (board, jobs, results) =
                (board.clone(), job_receiver.clone(), result_sender.clone());
            let process = configure.iter().fold(SpawnBuilder::new(), |process, with| with(process));
            spawn(process.reducers(), WorkerKit { seat, board, jobs, results, is_timed, quota })
        });
        // If a start fails, dropping this ends those that came before it.
        let mut supervisor = Supervisor {
            shared: shared.clone(),
            jobs,
            results,
            bell: listener,
            start,
            seats: Vec::new(),
            retries,
        };
        for seat in 0..workers {
            let worker = (supervisor.start)(seat)?;
            shared.table.lock().pids[seat] = Some(worker.pid());
            supervisor.seats.push(Seat::new(worker));
        }
        // It decodes results, so it needs a stack as large as a main thread's.
        let thread = std::thread::Builder::new().name("pool".into()).stack_size(8 << 20);
        let supervisor = Some(thread.spawn(move || supervisor.run())?);
        Ok(Pool { shared, supervisor, generation: fork::generation() })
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
