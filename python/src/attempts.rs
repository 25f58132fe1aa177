//! Putting and getting for an event loop: attempts that never wait, not even for a lock.
//!
//! One that would have had to wait says for what: a descriptor to become readable, some seconds to
//! pass, or whichever is first.

use std::sync::Arc;

use pickling_queue::__binding::{self as core, Deadline, Messages, Pause};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::channel::Channel;
use crate::descriptor::Descriptor;
use crate::error::{Failure, Obstacle};
use crate::message::{self, Kind};
use crate::wait::at_once;

/// The first descriptor is the one to wait for. Any other must stay open meanwhile.
type Awaited = (Vec<Descriptor>, Option<f64>);

/// `None` if the attempt succeeded.
fn awaited<E: Failure>(
    outcome: Result<(), E>,
    pause: impl FnOnce() -> Result<Pause, E>,
) -> PyResult<Option<Awaited>> {
    const NAP: f64 = 0.001;

    let Err(error) = outcome else { return Ok(None) };
    let pause = match error.obstacle() {
        Some(Obstacle::Peer) => pause().map_err(E::raise)?,
        Some(Obstacle::Lock) => Pause::Nap,
        None => return Err(error.raise()),
    };
    Ok(Some(match pause {
        Pause::None => (Vec::new(), Some(0.0)),
        Pause::Nap => (Vec::new(), Some(NAP)),
        Pause::Until { fd, patience, kept } => {
            let descriptors = [fd?].into_iter().chain(kept).map(Into::into).collect();
            (descriptors, patience.map(|time| time.as_secs_f64()))
        }
    }))
}

/// Appends a message to `taken`, if one is there.
#[pyfunction]
pub(crate) fn attempt_get(
    channel: &Channel,
    taken: &Bound<'_, PyList>,
) -> PyResult<Option<Awaited>> {
    let py = taken.py();
    let Some(handle) = channel.give_returned(taken, 1)? else { return Ok(None) };
    let mut messages = Messages::default();
    let outcome = handle.get(&mut messages, 1, at_once(py));
    if outcome.is_ok() && handle.needs_settling() && handle.status().waiting() == 0 {
        handle.settle(at_once(py));
    }
    message::pop(py, &mut messages).map(|message| taken.append(message?)).transpose()?;
    awaited(outcome, || handle.pause_for_message())
}

/// A message that has not been put yet.
#[pyclass(module = "pickling_queue._native")]
pub(crate) struct Unsent {
    handle: Arc<core::Channel>,
    message: Messages,
}

#[pymethods]
impl Unsent {
    #[new]
    fn new(channel: &Channel, message: &Bound<'_, PyAny>) -> PyResult<Self> {
        let handle = channel.handle_if(message.py(), core::Channel::can_send)?;
        let mut messages = Messages::default();
        message::push(&mut messages, &handle, message, Deadline::Never, Kind::Ordinary)?;
        Ok(Self { handle, message: messages })
    }

    fn attempt_put(&mut self, py: Python<'_>) -> PyResult<Option<Awaited>> {
        let outcome = self.handle.put(&mut self.message, at_once(py));
        awaited(outcome, || self.handle.pause_for_room(&mut self.message))
    }
}
