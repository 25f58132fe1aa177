//! The parent's side of a pool's engine.

use std::sync::Arc;
use std::time::Duration;

use pickling_queue::__binding::{
    self as core, Arrival, Deadline, Failed, KeptJob, MAX_INLINE, Messages, RawQueue,
};
use pickling_queue::PutError;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::FxHashMap;

use crate::block::Block;
use crate::codec::{Encoder, untracked};
use crate::descriptor::Descriptor;
use crate::error::Failure;
use crate::gil_cell::GilCell;
use crate::message::{Delivery, Message};
use crate::queue::Queue;
use crate::wait;

/// The crate's `Event`, which documents the variants. Results, being far the commonest, are a dict.
#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) enum Event {
    Start { seat: usize },
    Ended { seat: usize },
    Failed { number: u64, error: Py<PyBaseException> },
    Woken {},
}

/// The crate's `Death`, and the number of the job that the worker had.
#[pyclass(frozen, get_all, module = "pickling_queue._native")]
pub(crate) struct Death {
    number: u64,
    is_last: bool,
    place: Option<u64>,
    tries: u32,
    timeout: Option<f64>,
}

/// The fields of the package's `JobLimits`.
type Limits = (u32, Option<f64>, bool);

fn job_limits((retries, timeout, retries_timeouts): Limits) -> core::JobLimits {
    let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    core::JobLimits { retries, timeout, retries_timeouts }
}

/// The methods are those of the crate's `Pool`, which documents them. But they know a job by the
/// caller's number.
#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Engine {
    pool: core::Pool,
    jobs: Arc<RawQueue>,
    /// The tags of the jobs that the pool has, by their numbers.
    tags: GilCell<FxHashMap<u64, u64>>,
}

impl Engine {
    fn tag(&self, py: Python<'_>, number: u64) -> Option<u64> {
        self.tags.borrow(py).get(&number).copied()
    }

    fn forget(&self, py: Python<'_>, number: u64) -> u64 {
        self.tags.borrow(py).remove(&number);
        number
    }

    fn errors_by_number(&self, py: Python<'_>, failed: Vec<Failed<KeptJob>>) -> Vec<(u64, PyErr)> {
        failed.into_iter().map(|it| (self.forget(py, it.job.number), it.raise())).collect()
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, seats: usize, jobs: &Queue, results: &Queue) -> PyResult<Self> {
        let (jobs, results) = (jobs.handle.get(py)?, results.handle.get(py)?);
        let pool = py.detach(|| core::Pool::new(seats, &jobs, &results)).map_err(Failure::raise)?;
        Ok(Self { pool, jobs, tags: GilCell::default() })
    }

    fn board(&self, py: Python<'_>) -> PyResult<Block> {
        Block::received(py, self.pool.board().map_err(Failure::raise)?, false)
    }

    fn room(&self) -> usize {
        self.pool.room()
    }

    fn unfinished(&self) -> usize {
        self.pool.unfinished()
    }

    fn want(&self, workers: usize) {
        self.pool.want(workers);
    }

    fn ready_workers(&self) -> Vec<u32> {
        self.pool.ready_workers()
    }

    /// Submits a short pickle, unless there is no room or anything else hinders that. Says whether it did.
    #[pyo3(signature = (number, pickle, limits, /))]
    fn offer(&self, py: Python<'_>, number: u64, pickle: &[u8], limits: Limits) -> bool {
        let fits = pickle.len() <= MAX_INLINE && self.pool.room() > 0;
        let mut messages = Messages::default();
        if !fits || messages.push(&*self.jobs, core::Message::plain(pickle), false).is_err() {
            return false;
        }
        let outcome =
            self.pool.submit(number, &mut messages, job_limits(limits), wait::at_once(py));
        outcome.and_then(Result::ok).map(|tag| self.tags.borrow(py).insert(number, tag)).is_some()
    }

    /// Like `offer`, for a `job` that `encoder` may make such a pickle of.
    #[pyo3(signature = (number, encoder, job, limits, /))]
    fn encode_and_offer(
        &self,
        number: u64,
        encoder: &Encoder,
        job: &Bound<'_, PyAny>,
        limits: Limits,
    ) -> PyResult<bool> {
        let offer = |pickle: &[u8]| Ok(self.offer(job.py(), number, pickle, limits));
        Ok(encoder.with_pickle(job, offer)? == Some(true))
    }

    fn submit(&self, number: u64, message: &Bound<'_, Message>, limits: Limits) -> PyResult<()> {
        let (py, mut messages) = (message.py(), Messages::default());
        message.get().move_into(py, &mut messages, &*self.jobs, Deadline::Never, Delivery::Kept)?;
        let mut attempt = |turn| self.pool.submit(number, &mut messages, job_limits(limits), turn);
        let outcome = match attempt(wait::at_once(py)) {
            Some(outcome) => outcome,
            None => {
                wait::for_locks(py, Deadline::Never, |turn| attempt(turn).ok_or(PutError::Busy))?
            }
        };
        let tag = outcome.map_err(Failure::raise)?;
        self.tags.borrow(py).insert(number, tag);
        Ok(())
    }

    fn has(&self, py: Python<'_>, number: u64) -> bool {
        self.tag(py, number).is_some()
    }

    fn has_started(&self, py: Python<'_>, number: u64) -> bool {
        self.tag(py, number).is_some_and(|tag| self.pool.has_started(tag))
    }

    /// Only if it `kills` can a job be taken back once it has started.
    fn take_back(&self, py: Python<'_>, number: u64, kills: bool) -> bool {
        let take = |&tag: &u64| if kills { self.pool.kill(tag) } else { self.pool.cancel(tag) };
        self.tag(py, number).filter(take).map(|_| self.forget(py, number)).is_some()
    }

    fn purge(&self, py: Python<'_>) -> Vec<(u64, PyErr)> {
        self.errors_by_number(py, py.detach(|| self.pool.purge()))
    }

    fn wait_for(&self, py: Python<'_>, number: Option<u64>) {
        self.pool.wait_for(number.and_then(|number| self.tag(py, number)));
    }

    fn stop_waiting(&self) {
        self.pool.stop_waiting();
    }

    fn failed_set_up(&self) -> Option<String> {
        self.pool.failed_set_up()
    }

    fn wake(&self) {
        self.pool.wake();
    }

    fn drain(&self) {
        self.pool.drain();
    }

    fn stop(&self) {
        self.pool.stop();
    }

    /// An [`Event`], or `None` after the last. Results are each job's message by its number, with the
    /// first last. A message that cannot be mapped is its exception, which fails that job alone. A
    /// notice has a pair for its key, which begins with its job's number or `None`.
    #[pyo3(signature = (deadline, /))]
    fn next(&self, py: Python<'_>, deadline: Option<f64>) -> PyResult<Py<PyAny>> {
        let deadline = wait::deadline(deadline);
        let Some(event) = py.detach(|| self.pool.next(deadline)) else { return Ok(py.None()) };
        let event = match event {
            core::Event::Start(seat) => Event::Start { seat },
            core::Event::Ended(seat, _) => Event::Ended { seat },
            core::Event::Failed(failed) => {
                let number = self.forget(py, failed.job.number);
                Event::Failed { number, error: failed.raise().into_value(py) }
            }
            core::Event::Woken => Event::Woken {},
            core::Event::Results(messages) => {
                let take = |result: core::Message<'_>, is_failure| {
                    let message = Message::arrived(py, result).map(|it| it.of_job(is_failure));
                    // Those of a map may wait in any number, and would make for many collections.
                    let message = message.and_then(|it| Bound::new(py, it)).map(untracked);
                    message.unwrap_or_else(|error| error.into_value(py).into_bound(py).into_any())
                };
                let results = PyDict::new(py);
                for (arrival, message) in self.pool.finish(messages, take).rev() {
                    match arrival {
                        Arrival::Result(job) => results.set_item(self.forget(py, job), message)?,
                        Arrival::Notice(job) => results.set_item((job, results.len()), message)?,
                    }
                }
                return Ok(results.into_any().unbind());
            }
        };
        event.into_py_any(py)
    }

    fn started(&self, seat: usize, pid: u32, sentinel: &mut Descriptor) -> PyResult<()> {
        self.pool.started(seat, Ok((pid, sentinel.take()?)));
        Ok(())
    }

    fn not_started(&self, seat: usize, why: String) {
        self.pool.started(seat, Err(why));
    }

    fn ended(
        &self,
        py: Python<'_>,
        seat: usize,
        why: String,
        signal: Option<i32>,
    ) -> Option<Death> {
        let (number, death) = py.detach(|| self.pool.ended(seat, why, signal))?;
        let core::Death { lost, place, tries, timeout } = death;
        if lost.is_some() {
            self.forget(py, number);
        }
        let timeout = timeout.map(|timeout| timeout.as_secs_f64());
        Some(Death { number, is_last: lost.is_some(), place, tries, timeout })
    }

    fn abandon(&self, py: Python<'_>) -> Vec<(u64, PyErr)> {
        self.errors_by_number(py, py.detach(|| self.pool.abandon()))
    }
}

#[pyfunction]
pub(crate) fn usable_memory() -> PyResult<u64> {
    Ok(core::usable_memory()?)
}

/// The cores that this process may use, by its affinity and its control group's quota.
#[pyfunction]
pub(crate) fn usable_cores() -> PyResult<usize> {
    Ok(std::thread::available_parallelism()?.get())
}
