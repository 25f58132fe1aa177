//! Putting messages on a queue or a broadcast.

use std::sync::Arc;

use pickling_queue::__binding::{Deadline, Messages, Sink};
use pyo3::prelude::*;

use crate::block::{self, Block};
use crate::error::Failure;
use crate::message::{Delivery, Message};
use crate::pause::Pause;
use crate::wait::{self, at_once};

/// Waits for room, and publishes `messages`. After an error, the rest are still in it.
#[inline]
pub(crate) fn publish(
    py: Python<'_>,
    sink: &dyn Sink,
    messages: &mut Messages,
    deadline: Deadline,
) -> PyResult<()> {
    if sink.has_room_for(messages) {
        match sink.try_put(messages, at_once(py)) {
            Err(error) if error.obstacle().is_some() => {}
            outcome => return outcome.map_err(Failure::raise),
        }
    }
    let begin = |messages: &mut Messages| sink.room_wait(messages, deadline);
    wait::for_peer(py, deadline, messages, begin, |messages, turn| sink.try_put(messages, turn))
}

#[inline]
pub(crate) fn put(
    sink: &dyn Sink,
    message: &Bound<'_, Message>,
    deadline: Option<f64>,
    delivery: Delivery,
) -> PyResult<()> {
    let (py, deadline, mut messages) =
        (message.py(), wait::deadline(deadline), Messages::default());
    message.get().move_into(py, &mut messages, sink, deadline, delivery)?;
    publish(py, sink, &mut messages, deadline)
}

/// A block for a message on `sink`.
pub(crate) fn allocate(
    py: Python<'_>,
    sink: &dyn Sink,
    len: usize,
    deadline: Option<f64>,
) -> PyResult<Block> {
    let attempt = |turn| sink.allocate(len, turn, &|_| ());
    block::allocate(py, len, wait::deadline(deadline), attempt).map(Block::passing)
}

/// A message that a task of an event loop has yet to put.
#[pyclass(module = "pickling_queue._native")]
pub(crate) struct Unsent {
    sink: Arc<dyn Sink>,
    messages: Messages,
}

impl Unsent {
    pub(crate) fn new(sink: Arc<impl Sink>, message: &Bound<'_, Message>) -> PyResult<Self> {
        let (py, mut messages) = (message.py(), Messages::default());
        message.get().move_into(py, &mut messages, &*sink, Deadline::Never, Delivery::Ordinary)?;
        Ok(Self { sink, messages })
    }
}

#[pymethods]
impl Unsent {
    fn attempt_put(&mut self, py: Python<'_>) -> PyResult<Option<Pause>> {
        let outcome = self.sink.try_put(&mut self.messages, at_once(py));
        Pause::after(py, outcome, || self.sink.room_pause(&mut self.messages))
    }
}
