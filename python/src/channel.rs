//! The queue of finished pickles.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};

use pickling_queue::__binding::{self as core, Deadline, Messages};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::block::{self, Block};
use crate::descriptor::Descriptor;
use crate::error::{Empty, Failure};
use crate::signals::Tasks;
use crate::wait::{self, at_once, patiently};
use crate::{lock, message};

#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Channel(Mutex<State>);

#[derive(Default)]
struct State {
    /// Until it is closed. Each call holds a clone, so closing never disturbs one.
    handle: Option<Arc<core::Channel>>,
    /// Made when a child is first started with the queue, and lent to each.
    voucher: Option<OwnedFd>,
}

impl Channel {
    fn wrap<E: Failure>(handle: Result<core::Channel, E>) -> PyResult<Self> {
        let handle = Some(Arc::new(handle.map_err(E::raise)?));
        Ok(Self(Mutex::new(State { handle, voucher: None })))
    }

    #[inline]
    fn handle_if(
        &self,
        py: Python<'_>,
        usable: impl FnOnce(&core::Channel) -> bool,
    ) -> PyResult<Arc<core::Channel>> {
        let handle = lock(py, &self.0).handle.clone();
        handle.filter(|handle| usable(handle)).ok_or_else(|| PyOSError::new_err("handle is closed"))
    }

    fn handle(&self, py: Python<'_>) -> PyResult<Arc<core::Channel>> {
        self.handle_if(py, |_| true)
    }

    #[inline]
    fn take(&self, py: Python<'_>, limit: usize, deadline: Option<f64>) -> PyResult<Messages> {
        let handle = self.handle_if(py, core::Channel::can_receive)?;
        let mut messages = Messages::default();
        let is_quick = handle.has_message() && !handle.is_watched();
        if !is_quick || handle.get(&mut messages, limit, at_once(py)).is_err() {
            let deadline = wait::deadline(deadline);
            let attempt = |turn| {
                handle.get(&mut messages, limit, turn).inspect(|()| {
                    if handle.is_watched() && handle.waiting() == 0 {
                        handle.settle(deadline);
                    }
                })
            };
            patiently(py, deadline, attempt, |end| handle.sleep_for_message(end))?;
        }
        Ok(messages)
    }
}

#[inline]
fn publish(
    py: Python<'_>,
    handle: &core::Channel,
    messages: &mut Messages,
    deadline: Deadline,
) -> PyResult<()> {
    if handle.has_room_for(messages) {
        match handle.put(messages, at_once(py)) {
            Err(error) if error.awaited().is_some() => {}
            outcome => return outcome.map_err(Failure::raise),
        }
    }
    patiently(py, deadline, |turn| handle.put(messages, turn), |end| handle.sleep_for_room(end))
}

#[pymethods]
impl Channel {
    #[new]
    #[pyo3(signature = (capacity=None, capacity_bytes=None, name=None))]
    fn new(
        capacity: Option<usize>,
        capacity_bytes: Option<usize>,
        name: Option<&str>,
    ) -> PyResult<Self> {
        Self::wrap(core::Channel::new(capacity, capacity_bytes, name))
    }

    #[staticmethod]
    fn open(py: Python<'_>, name: &str) -> PyResult<Self> {
        Self::wrap(py.detach(|| core::Channel::open(name)))
    }

    /// The handle whose `lend` gave these, which are taken.
    #[staticmethod]
    fn attach(descriptors: Vec<PyRefMut<'_, Descriptor>>) -> PyResult<Self> {
        let descriptors = descriptors.into_iter().map(|mut one| one.take());
        Self::wrap(core::Channel::import(descriptors.collect::<PyResult<_>>()?))
    }

    /// Descriptors that stand for this handle. They stay open until it is closed.
    fn lend(&self, py: Python<'_>) -> PyResult<Vec<RawFd>> {
        let handle = self.handle(py)?;
        let mut state = lock(py, &self.0);
        let voucher = match &mut state.voucher {
            Some(voucher) => voucher,
            none => none.insert(handle.voucher().map_err(Failure::raise)?),
        };
        let ends = handle.descriptors().into_iter().map(|one| one.as_raw_fd());
        Ok(std::iter::once(voucher.as_raw_fd()).chain(ends).collect())
    }

    /// Makes the queue's arena the one in which this process allocates.
    fn adopt_arena(&self, py: Python<'_>) -> PyResult<()> {
        self.handle(py).map(|handle| handle.adopt_arena())
    }

    /// A block for a message on this queue.
    fn allocate(&self, py: Python<'_>, len: usize, deadline: Option<f64>) -> PyResult<Block> {
        let (handle, deadline) = (self.handle(py)?, wait::deadline(deadline));
        block::allocate(py, len, deadline, |turn| handle.allocate(len, turn, |_| ()))
            .map(Block::own)
    }

    #[pyo3(signature = (message, deadline, urgent=false, /))]
    fn put(&self, message: &Bound<'_, PyAny>, deadline: Option<f64>, urgent: bool) -> PyResult<()> {
        let (py, deadline) = (message.py(), wait::deadline(deadline));
        let handle = self.handle_if(py, core::Channel::can_send)?;
        let mut messages = Messages::default();
        message::push(&mut messages, &handle, message, deadline, urgent)?;
        publish(py, &handle, &mut messages, deadline)
    }

    /// Removes from `list` the messages that it publishes.
    fn put_many(&self, list: &Bound<'_, PyList>, deadline: Option<f64>) -> PyResult<()> {
        let (py, deadline) = (list.py(), wait::deadline(deadline));
        let handle = self.handle_if(py, core::Channel::can_send)?;
        let mut messages = Messages::default();
        for message in list.iter() {
            message::push(&mut messages, &handle, &message, deadline, false)?;
        }
        let count = messages.count();
        let outcome = publish(py, &handle, &mut messages, deadline);
        list.del_slice(0, count - messages.count()).and(outcome)
    }

    #[pyo3(signature = (deadline, /))]
    fn get<'py>(&self, py: Python<'py>, deadline: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        message::pop(py, &mut self.take(py, 1, deadline)?)
            .unwrap_or_else(|| Err(Empty::new_err(())))
    }

    fn get_many<'py>(
        &self,
        py: Python<'py>,
        limit: usize,
        deadline: Option<f64>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut messages = self.take(py, limit, deadline)?;
        std::iter::from_fn(|| message::pop(py, &mut messages)).collect()
    }

    /// Waits as `get` does, and takes nothing.
    fn peek(&self, py: Python<'_>, deadline: Option<f64>) -> PyResult<()> {
        let handle = self.handle_if(py, core::Channel::can_receive)?;
        let deadline = wait::deadline(deadline);
        patiently(py, deadline, |turn| handle.peek(turn), |end| handle.sleep_for_message(end))
    }

    /// A descriptor that is readable while a message is pending.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        let handle = self.handle_if(py, core::Channel::can_receive)?;
        Ok(py.detach(|| handle.watch().as_raw_fd()))
    }

    /// Gives up these ends in this process.
    fn close(&self, py: Python<'_>, send: bool, receive: bool) {
        let mut state = lock(py, &self.0);
        let rest = state.handle.as_ref().map(|handle| handle.with_ends(!send, !receive));
        let handle = rest.filter(|rest| rest.can_send() || rest.can_receive()).map(Arc::new);
        let voucher = state.voucher.take().filter(|_| handle.is_some());
        let old = std::mem::replace(&mut *state, State { handle, voucher });
        drop(state);
        drop(old);
    }

    /// Whether it has the sending end, and whether the receiving end.
    fn ends(&self, py: Python<'_>) -> (bool, bool) {
        self.handle(py).map_or((false, false), |handle| (handle.can_send(), handle.can_receive()))
    }

    fn shutdown(&self, py: Python<'_>) -> PyResult<()> {
        let handle = self.handle_if(py, |handle| handle.can_send() && handle.can_receive())?;
        py.detach(|| handle.shut_down());
        Ok(())
    }

    fn unlink(&self, py: Python<'_>) {
        self.handle(py).iter().for_each(|handle| handle.unlink());
    }

    fn tasks(&self, py: Python<'_>) -> PyResult<Tasks> {
        self.handle(py).map(|handle| Tasks(handle.with_ends(false, false)))
    }

    fn waiting(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle(py).map(|handle| handle.waiting())
    }

    fn dead_writers(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle(py).map(|handle| handle.dead_writers())
    }

    fn is_full(&self, py: Python<'_>) -> PyResult<bool> {
        self.handle(py).map(|handle| handle.is_full())
    }

    fn capacity(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        self.handle(py).map(|handle| handle.capacity())
    }

    fn stats(&self, py: Python<'_>) -> PyResult<(usize, u64, u64, u64, usize, u64)> {
        let handle = self.handle(py)?;
        let all = py.detach(|| handle.stats());
        let bytes = (all.bytes_in_use, all.bytes_cached, all.bytes_limit);
        Ok((all.messages, bytes.0, bytes.1, bytes.2, all.processes, all.recoveries))
    }
}
