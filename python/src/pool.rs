//! The pool's engine: the parent's side, and a worker's.

use std::sync::Arc;
use std::time::Duration;

use pickling_queue::__binding::{self as core, Deadline, JobFailure, Messages, PoolEvent};
use pickling_queue::PutError;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyEOFError, PyValueError};
use pyo3::prelude::*;

use crate::block::Block;
use crate::channel::{self, Channel};
use crate::descriptor::Descriptor;
use crate::error::{Failure, ShutDown};
use crate::message::{self, Kind};
use crate::wait;

/// What kind of failure it is, the words or the seconds that go with that, and the worker.
type Why = (&'static str, String, f64, Option<u32>);

/// A job's number, whether that was its last try, its place, the tries there, and its timeout.
type Loss = (u64, bool, Option<u64>, u32, Option<f64>);

fn describe(failure: JobFailure) -> Why {
    match failure {
        JobFailure::Cancelled => ("cancelled", String::new(), 0.0, None),
        JobFailure::TimedOut(pid, time) => ("timed out", String::new(), time.as_secs_f64(), pid),
        JobFailure::Unsent(why) => ("unsent", why, 0.0, None),
        JobFailure::NoWorkers(why) => ("no workers", why, 0.0, None),
    }
}

fn describe_all(failed: Vec<(u64, JobFailure)>) -> Vec<(u64, Why)> {
    failed.into_iter().map(|(number, why)| (number, describe(why))).collect()
}

/// The methods are those of the crate's `Pool`, which documents them.
#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Engine {
    pool: core::Pool,
    jobs: Arc<core::Channel>,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, seats: usize, jobs: &Channel, results: &Channel) -> PyResult<Self> {
        let (jobs, results) = (jobs.handle(py)?, results.handle(py)?);
        let pool = py.detach(|| core::Pool::new(seats, &jobs, &results)).map_err(Failure::raise)?;
        Ok(Self { pool, jobs })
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

    /// Returns the job's tag, or else why it has failed already.
    fn submit<'py>(
        &self,
        number: u64,
        message: &Bound<'py, PyAny>,
        limits: (u32, Option<f64>, bool),
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, mut messages) = (message.py(), Messages::default());
        message::push(&mut messages, &self.jobs, message, Deadline::Never, Kind::Kept)?;
        let (retries, timeout, retries_timeouts) = limits;
        let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let terms = core::JobLimits { retries, timeout, retries_timeouts };
        let mut attempt = |turn| self.pool.submit(number, &mut messages, terms, turn);
        let outcome = match attempt(wait::at_once(py)) {
            Some(outcome) => outcome,
            None => {
                wait::for_locks(py, Deadline::Never, |turn| attempt(turn).ok_or(PutError::Busy))?
            }
        };
        match outcome {
            Ok(tag) => tag.into_bound_py_any(py),
            Err(failure) => describe(failure).into_bound_py_any(py),
        }
    }

    fn has_started(&self, tag: u64) -> bool {
        self.pool.has_started(tag)
    }

    fn cancel(&self, tag: u64) -> bool {
        self.pool.cancel(tag)
    }

    fn kill(&self, tag: u64) -> bool {
        self.pool.kill(tag)
    }

    fn purge(&self, py: Python<'_>) -> Vec<(u64, Why)> {
        describe_all(py.detach(|| self.pool.purge()))
    }

    fn wait_for(&self, tag: Option<u64>) {
        self.pool.wait_for(tag);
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

    /// The next event, as its kind and what goes with it. `None` after the last.
    fn next<'py>(
        &self,
        py: Python<'py>,
        deadline: Option<f64>,
    ) -> PyResult<Option<(&'static str, Bound<'py, PyAny>)>> {
        let deadline = wait::deadline(deadline);
        let Some(event) = py.detach(|| self.pool.next(deadline)) else { return Ok(None) };
        Ok(Some(match event {
            PoolEvent::Start(seat) => ("start", seat.into_bound_py_any(py)?),
            PoolEvent::Ended(seat) => ("ended", seat.into_bound_py_any(py)?),
            PoolEvent::Failed(number, why) => {
                ("failed", (number, describe(why)).into_bound_py_any(py)?)
            }
            PoolEvent::Woken => ("woken", py.None().into_bound(py)),
            PoolEvent::Results(results) => {
                // A result that cannot be mapped is its exception, which fails that job alone.
                let or_error = |error: PyErr| error.into_value(py).into_bound(py).into_any();
                let take = |result: core::Message<'_>| {
                    message::to_python(py, result).unwrap_or_else(or_error)
                };
                ("results", Vec::from_iter(self.pool.finish(results, take)).into_bound_py_any(py)?)
            }
        }))
    }

    fn started(&self, seat: usize, pid: u32, sentinel: &mut Descriptor) -> PyResult<()> {
        self.pool.started(seat, Ok((pid, sentinel.take()?)));
        Ok(())
    }

    fn not_started(&self, seat: usize, why: String) {
        self.pool.started(seat, Err(why));
    }

    fn ended(&self, py: Python<'_>, seat: usize, why: String, signal: Option<i32>) -> Option<Loss> {
        let (number, death) = py.detach(|| self.pool.ended(seat, why, signal))?;
        let seconds = death.timeout.map(|timeout| timeout.as_secs_f64());
        Some((number, death.lost.is_some(), death.place, death.tries, seconds))
    }

    fn abandon(&self, py: Python<'_>) -> Vec<(u64, Why)> {
        describe_all(py.detach(|| self.pool.abandon()))
    }
}

/// A worker's place in a pool.
#[pyclass(module = "pickling_queue._native")]
pub(crate) struct Seat {
    seat: core::Seat,
    jobs: Arc<core::Channel>,
    results: Arc<core::Channel>,
    has_job: bool,
}

#[pymethods]
impl Seat {
    #[new]
    #[pyo3(signature = (jobs, results, board, *, seats, number, max_jobs))]
    fn new(
        jobs: &Bound<'_, Channel>,
        results: &Channel,
        board: &Block,
        seats: usize,
        number: usize,
        max_jobs: Option<u64>,
    ) -> PyResult<Self> {
        let (py, board) = (jobs.py(), board.in_arena()?.duplicate().map_err(Failure::raise)?);
        let (jobs, results) = (jobs.get().handle(py)?, results.handle(py)?);
        let seat = core::Seat::take(board, seats, number, max_jobs);
        let seat = seat.ok_or_else(|| PyValueError::new_err("that is not this pool's board"))?;
        Ok(Self { seat, jobs, results, has_job: false })
    }

    fn time_set_up(&self) {
        self.seat.time_set_up();
    }

    fn declare_ready(&mut self) {
        self.seat.declare_ready();
    }

    fn restart_clock(&self) {
        self.seat.restart_clock();
    }

    fn set_place(&self, place: Option<u32>) {
        self.seat.set_place(place);
    }

    fn wait_for_room(&self, py: Python<'_>) -> bool {
        py.detach(|| self.seat.wait_for_room())
    }

    /// Lets go of the last job, and waits for the next. `None` if the worker is to exit.
    fn next_job<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.has_job = false;
        while self.seat.release() {
            let message = match channel::take(py, &self.jobs, 1, None) {
                Err(error) if error.is_instance_of::<ShutDown>(py) => break,
                Err(error) if error.is_instance_of::<PyEOFError>(py) => break,
                message => message?,
            };
            if let Some(mut job) = self.seat.claim(message) {
                self.has_job = true;
                return message::pop(py, &mut job).transpose();
            }
        }
        Ok(None)
    }

    /// Sends the job's result, or the exception that takes its place.
    fn reply(&self, message: &Bound<'_, PyAny>, is_failure: bool) -> PyResult<()> {
        if !self.has_job {
            return Err(PyValueError::new_err("this worker has no job"));
        }
        let mut messages = Messages::default();
        message::push(&mut messages, &self.results, message, Deadline::Never, Kind::Ordinary)?;
        let send = || self.seat.reply(&self.results, messages, is_failure);
        message.py().detach(send).map_err(Failure::raise)
    }
}

#[pyfunction]
pub(crate) fn end_with_parent(parent: u32, sentinel: &mut Descriptor) -> PyResult<()> {
    Ok(core::end_with_parent(parent, sentinel.take()?)?)
}

#[pyfunction]
pub(crate) fn shield_from_ctrl_c() -> PyResult<()> {
    Ok(core::shield_from_ctrl_c()?)
}

/// The cores that this process may use, by its affinity and its control group's quota.
#[pyfunction]
pub(crate) fn usable_cores() -> PyResult<usize> {
    Ok(std::thread::available_parallelism()?.get())
}
