//! The pool's engine: the parent's side, and a worker's.

use std::sync::Arc;
use std::time::Duration;

use pickling_queue::__binding::{self as core, Deadline, Failed, KeptJob, Messages, RawQueue};
use pickling_queue::PutError;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyBaseException, PyEOFError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::block::Block;
use crate::descriptor::Descriptor;
use crate::error::{Failure, ShutDown};
use crate::message::{Delivery, Message};
use crate::queue::Queue;
use crate::{receiving, wait};

/// The crate's `Event`, which documents the variants.
#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) enum Event {
    Start {
        seat: usize,
    },
    /// For each job: its number, whether it has failed, and its message. A message that cannot be
    /// mapped is its exception, which fails that job alone.
    Results {
        results: Py<PyList>,
    },
    Ended {
        seat: usize,
    },
    Failed {
        number: u64,
        error: Py<PyBaseException>,
    },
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

fn errors_by_number(failed: Vec<Failed<KeptJob>>) -> Vec<(u64, PyErr)> {
    failed.into_iter().map(|failed| (failed.job.number, failed.raise())).collect()
}

/// The methods are those of the crate's `Pool`, which documents them.
#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Engine {
    pool: core::Pool,
    jobs: Arc<RawQueue>,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, seats: usize, jobs: &Queue, results: &Queue) -> PyResult<Self> {
        let (jobs, results) = (jobs.handle.get(py)?, results.handle.get(py)?);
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

    /// Returns the job's tag.
    fn submit(
        &self,
        number: u64,
        message: &Bound<'_, Message>,
        limits: (u32, Option<f64>, bool),
    ) -> PyResult<u64> {
        let (py, mut messages) = (message.py(), Messages::default());
        message.get().move_into(py, &mut messages, &*self.jobs, Deadline::Never, Delivery::Kept)?;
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
        outcome.map_err(Failure::raise)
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

    fn purge(&self, py: Python<'_>) -> Vec<(u64, PyErr)> {
        errors_by_number(py.detach(|| self.pool.purge()))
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

    /// `None` after the last.
    fn next(&self, py: Python<'_>, deadline: Option<f64>) -> PyResult<Option<Event>> {
        let deadline = wait::deadline(deadline);
        let Some(event) = py.detach(|| self.pool.next(deadline)) else { return Ok(None) };
        Ok(Some(match event {
            core::Event::Start(seat) => Event::Start { seat },
            core::Event::Ended(seat, _) => Event::Ended { seat },
            core::Event::Failed(failed) => {
                Event::Failed { number: failed.job.number, error: failed.raise().into_value(py) }
            }
            core::Event::Woken => Event::Woken {},
            core::Event::Results(results) => {
                let take = |result: core::Message<'_>| {
                    let message = Message::arrived(py, result).and_then(|it| it.into_py_any(py));
                    message.unwrap_or_else(|error| error.into_value(py).into_any())
                };
                let results = Vec::from_iter(self.pool.finish(results, take));
                Event::Results { results: PyList::new(py, results)?.unbind() }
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

    fn ended(
        &self,
        py: Python<'_>,
        seat: usize,
        why: String,
        signal: Option<i32>,
    ) -> Option<Death> {
        let (number, death) = py.detach(|| self.pool.ended(seat, why, signal))?;
        let core::Death { lost, place, tries, timeout } = death;
        let timeout = timeout.map(|timeout| timeout.as_secs_f64());
        Some(Death { number, is_last: lost.is_some(), place, tries, timeout })
    }

    fn abandon(&self, py: Python<'_>) -> Vec<(u64, PyErr)> {
        errors_by_number(py.detach(|| self.pool.abandon()))
    }
}

/// A worker's place in a pool.
#[pyclass(module = "pickling_queue._native")]
pub(crate) struct Seat {
    seat: core::Seat,
    jobs: Arc<RawQueue>,
    results: Arc<RawQueue>,
    has_job: bool,
}

#[pymethods]
impl Seat {
    #[new]
    #[pyo3(signature = (jobs, results, board, *, seats, number, max_jobs))]
    fn new(
        jobs: &Bound<'_, Queue>,
        results: &Queue,
        board: &Block,
        seats: usize,
        number: usize,
        max_jobs: Option<u64>,
    ) -> PyResult<Self> {
        let (py, board) = (jobs.py(), board.in_arena()?.duplicate().map_err(Failure::raise)?);
        let (jobs, results) = (jobs.get().handle.get(py)?, results.handle.get(py)?);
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
    fn next_job(&mut self, py: Python<'_>) -> PyResult<Option<Message>> {
        self.has_job = false;
        while self.seat.release() {
            let message = match receiving::take(py, &*self.jobs, 1, None) {
                Err(error) if error.is_instance_of::<ShutDown>(py) => break,
                Err(error) if error.is_instance_of::<PyEOFError>(py) => break,
                message => message?,
            };
            if let Some(mut job) = self.seat.claim(message) {
                self.has_job = true;
                return job.pop().map(|job| Message::arrived(py, job)).transpose();
            }
        }
        Ok(None)
    }

    /// Sends the job's result, or the exception that takes its place.
    fn reply(&self, message: &Bound<'_, Message>, is_failure: bool) -> PyResult<()> {
        if !self.has_job {
            return Err(PyValueError::new_err("this worker has no job"));
        }
        let (py, results, mut messages) = (message.py(), &*self.results, Messages::default());
        message.get().move_into(py, &mut messages, results, Deadline::Never, Delivery::Ordinary)?;
        py.detach(|| self.seat.reply(results, messages, is_failure)).map_err(Failure::raise)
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
