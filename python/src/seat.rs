//! A worker's side of a pool's engine.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pickling_queue::__binding::{self as core, Deadline, Messages, RawQueue};
use pyo3::exceptions::{PyEOFError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::block::Block;
use crate::codec::Encoder;
use crate::descriptor::Descriptor;
use crate::error::{Failure, ShutDown};
use crate::message::{Delivery, Message, Opener};
use crate::queue::Queue;
use crate::receiving;

/// A worker's place in a pool.
#[pyclass(module = "pickling_queue._native")]
pub(crate) struct Seat {
    seat: core::Seat,
    jobs: Arc<RawQueue>,
    results: Arc<RawQueue>,
    has_job: bool,
    generation: u32,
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
        Ok(Self { seat, jobs, results, has_job: false, generation: core::fork_generation() })
    }

    /// Whether this is a child that a job has forked. Asking for its id would take a system call.
    fn is_inherited(&self) -> bool {
        self.generation != core::fork_generation()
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

    #[pyo3(signature = (items, /))]
    fn places(&self, items: Py<PyList>) -> Places {
        Places { places: self.seat.places(), items, next: AtomicUsize::new(0) }
    }

    fn wait_for_room(&self, py: Python<'_>) -> bool {
        py.detach(|| self.seat.wait_for_room())
    }

    /// Lets go of the last job, and waits for the next. Gives its object, or its `Message` if the
    /// codec declines that, or `None` if the worker is to exit.
    fn next_job<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.has_job = false;
        while self.seat.release() {
            let message = match receiving::take(py, &*self.jobs, 1, None) {
                Err(error) if error.is_instance_of::<ShutDown>(py) => break,
                Err(error) if error.is_instance_of::<PyEOFError>(py) => break,
                message => message?,
            };
            if let Some(mut job) = self.seat.claim(message) {
                self.has_job = true;
                return job.pop().map(|job| Message::opened(py, job, Opener::Worker)).transpose();
            }
        }
        Ok(None)
    }

    /// Sends the job's result, or the exception that takes its place.
    #[pyo3(signature = (message, is_failure=false, /))]
    fn reply(&self, message: &Bound<'_, Message>, is_failure: bool) -> PyResult<()> {
        self.send(message.py(), self.ready(message)?, is_failure)
    }

    fn notify(&self, message: &Bound<'_, Message>, is_failure: bool) -> PyResult<()> {
        let (py, messages) = (message.py(), self.ready(message)?);
        py.detach(|| self.seat.notify(&self.results, messages, is_failure)).map_err(Failure::raise)
    }

    /// Encodes `result`, and sends that. Returns false if `encoder` declines it.
    #[pyo3(signature = (encoder, result, /))]
    fn encode_and_reply(&self, encoder: &Encoder, result: &Bound<'_, PyAny>) -> PyResult<bool> {
        let Some(messages) = encoder.encode_for(result, &*self.results)? else { return Ok(false) };
        self.send(result.py(), messages, false).map(|()| true)
    }
}

impl Seat {
    /// `message`, ready to be published among the results.
    fn ready(&self, message: &Bound<'_, Message>) -> PyResult<Messages> {
        let (py, results, mut messages) = (message.py(), &*self.results, Messages::default());
        message.get().move_into(py, &mut messages, results, Deadline::Never, Delivery::Ordinary)?;
        Ok(messages)
    }

    fn send(&self, py: Python<'_>, messages: Messages, is_failure: bool) -> PyResult<()> {
        if !self.has_job {
            return Err(PyValueError::new_err("this worker has no job"));
        }
        py.detach(|| self.seat.reply(&self.results, messages, is_failure)).map_err(Failure::raise)
    }
}

/// Iterates over a list, and says that the worker is at each item's place as it gives that. After the
/// last, the worker is at none.
#[pyclass(frozen, module = "pickling_queue._native")]
struct Places {
    places: core::Places,
    items: Py<PyList>,
    next: AtomicUsize,
}

#[pymethods]
impl Places {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        let (items, place) = (self.items.bind(py), self.next.load(Relaxed));
        let item = (place < items.len()).then(|| items.get_item(place).ok()).flatten();
        self.next.store(place + 1, Relaxed);
        self.places.set(item.is_some().then_some(place as u64));
        item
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

#[pyfunction]
pub(crate) fn shield_from_sigterm(parent: u32) -> PyResult<()> {
    Ok(core::shield_from_sigterm(parent)?)
}
