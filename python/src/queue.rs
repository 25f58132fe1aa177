//! A queue of finished pickles.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use pickling_queue::__binding::{Deadline, Messages, RawQueue, Sink};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::block::Block;
use crate::descriptor::{self, Descriptor};
use crate::error::Failure;
use crate::events::Tasks;
use crate::handle::Handle;
use crate::message::{Delivery, Message};
use crate::receiving::Inbox;
use crate::sending::{self, Unsent};
use crate::wait;

/// The methods that say no more are those of the crate's `RawQueue`, which documents them.
#[pyclass(frozen, mapping, module = "pickling_queue._native")]
pub(crate) struct Queue {
    pub handle: Handle<RawQueue>,
    inbox: Inbox,
}

impl Queue {
    fn on(handle: Handle<RawQueue>) -> Self {
        Self { handle, inbox: Inbox::default() }
    }

    #[inline]
    pub(crate) fn sink(&self, py: Python<'_>) -> PyResult<Arc<RawQueue>> {
        self.handle.get_if(py, RawQueue::can_send)
    }

    #[inline]
    fn source(&self, py: Python<'_>) -> PyResult<Arc<RawQueue>> {
        self.handle.get_if(py, RawQueue::can_receive)
    }
}

#[pymethods]
impl Queue {
    // Making, naming and passing on.

    #[new]
    #[pyo3(signature = (capacity=None, capacity_bytes=None, name=None))]
    fn new(
        py: Python<'_>,
        capacity: Option<usize>,
        capacity_bytes: Option<usize>,
        name: Option<&str>,
    ) -> PyResult<Self> {
        let attempt = |turn| RawQueue::for_python(capacity, capacity_bytes, name, turn);
        wait::for_locks(py, Deadline::Never, attempt).map(Handle::new).map(Self::on)
    }

    #[staticmethod]
    fn open(py: Python<'_>, name: &str) -> PyResult<Self> {
        Handle::open(py, |goes_on| RawQueue::open(name, goes_on)).map(Self::on)
    }

    /// The handle whose `lend` gave these, which are taken.
    #[staticmethod]
    fn attach(descriptors: Vec<Bound<'_, Descriptor>>) -> PyResult<Self> {
        let queue = RawQueue::import(descriptor::take_all(descriptors)?).map_err(Failure::raise)?;
        Ok(Self::on(Handle::new(queue)))
    }

    fn lend(&self, py: Python<'_>) -> PyResult<Vec<RawFd>> {
        self.handle.lend(py)
    }

    fn adopt_arena(&self, py: Python<'_>) -> PyResult<()> {
        self.handle.get(py).map(|queue| queue.adopt_arena())
    }

    fn unlink(&self, py: Python<'_>) {
        self.handle.get(py).iter().for_each(|queue| queue.unlink());
    }

    // Putting.

    fn may_reach_rust(&self, py: Python<'_>) -> bool {
        self.handle.get(py).is_ok_and(|queue| queue.may_reach_rust())
    }

    fn needs_voucher_for(&self, py: Python<'_>, block: &Block) -> PyResult<bool> {
        Ok(self.handle.get(py)?.needs_voucher_for(block.in_arena()?))
    }

    fn allocate(&self, py: Python<'_>, len: usize, deadline: Option<f64>) -> PyResult<Block> {
        sending::allocate(py, &*self.handle.get(py)?, len, deadline)
    }

    #[pyo3(signature = (message, deadline, urgent=false, /))]
    fn put(
        &self,
        message: &Bound<'_, Message>,
        deadline: Option<f64>,
        urgent: bool,
    ) -> PyResult<()> {
        let delivery = if urgent { Delivery::Urgent } else { Delivery::Ordinary };
        sending::put(&*self.sink(message.py())?, message, deadline, delivery)
    }

    /// Removes from `list` the messages that it publishes.
    fn put_many(&self, list: &Bound<'_, PyList>, deadline: Option<f64>) -> PyResult<()> {
        let (py, deadline) = (list.py(), wait::deadline(deadline));
        let (queue, mut messages) = (self.sink(py)?, Messages::default());
        for message in list.iter() {
            let message = message.cast::<Message>()?.get();
            message.move_into(py, &mut messages, &*queue, deadline, Delivery::Ordinary)?;
        }
        let count = messages.count();
        let outcome = sending::publish(py, &*queue, &mut messages, deadline);
        list.del_slice(0, count - messages.count()).and(outcome)
    }

    fn begin_put(&self, message: &Bound<'_, Message>) -> PyResult<Unsent> {
        Unsent::new(self.sink(message.py())?, message)
    }

    // Getting.

    #[pyo3(signature = (taken, limit, deadline, /))]
    fn get(&self, taken: &Bound<'_, PyList>, limit: usize, deadline: Option<f64>) -> PyResult<()> {
        self.inbox.get(self.source(taken.py())?, taken, limit, deadline, Message::unopened)
    }

    /// Like `get`, but each message that the codec takes is its object.
    #[pyo3(signature = (taken, limit, deadline, /))]
    fn get_objects(
        &self,
        taken: &Bound<'_, PyList>,
        limit: usize,
        deadline: Option<f64>,
    ) -> PyResult<()> {
        self.inbox
            .get(self.source(taken.py())?, taken, limit, deadline, |py, it| self.inbox.open(py, it))
    }

    fn __getitem__<'py>(&self, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.inbox.get_one(&self.handle, RawQueue::can_receive, key)
    }

    fn want_torch(&self) {
        self.inbox.want_torch();
    }

    fn give_back(&self, py: Python<'_>, messages: Vec<Py<Message>>) {
        self.inbox.give_back(py, messages);
    }

    /// Waits as `get` does, and takes nothing.
    fn peek(&self, py: Python<'_>, deadline: Option<f64>) -> PyResult<()> {
        let (queue, deadline) = (self.source(py)?, wait::deadline(deadline));
        if self.inbox.len(py) > 0 {
            return Ok(());
        }
        let begin = |(): &mut ()| queue.wait_for_message(true, deadline);
        wait::for_peer(py, deadline, &mut (), begin, |(), _| Ok(()))
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        let queue = self.source(py)?;
        Ok(py.detach(|| queue.readiness_fd().as_raw_fd()))
    }

    /// Throws away some messages, as `get` would take them, and counts each as one of `tasks` done.
    fn discard(&self, py: Python<'_>, tasks: Option<&Tasks>) -> PyResult<()> {
        let taken = PyList::empty(py);
        self.get(&taken, 1024, None)?;
        tasks
            .iter()
            .try_for_each(|tasks| taken.iter().try_for_each(|_| tasks.finish_one(py).map(drop)))
    }

    fn tasks(&self, py: Python<'_>) -> PyResult<Tasks> {
        let queue = self.handle.get(py)?;
        queue.follow_tasks();
        Ok(Tasks(queue.with_ends(false, false)))
    }

    // Ending.

    /// Gives up these ends in this process.
    #[pyo3(signature = (*, send=true, receive=true))]
    fn close(&self, py: Python<'_>, send: bool, receive: bool) {
        self.handle.close_but(py, |queue| {
            Some(queue.with_ends(!send, !receive)).filter(|it| it.can_send() || it.can_receive())
        });
        if receive {
            self.inbox.clear(py);
        }
    }

    fn shutdown(&self, py: Python<'_>) -> PyResult<()> {
        let queue = self.handle.get_if(py, |queue| queue.can_send() && queue.can_receive())?;
        wait::for_locks(py, Deadline::Never, |turn| queue.shutdown(turn))
    }

    fn join_senders(&self, py: Python<'_>) {
        self.handle.get(py).iter().for_each(|queue| queue.join_senders());
    }

    fn leave_senders(&self, py: Python<'_>, has_failed: bool) {
        self.handle.get(py).iter().for_each(|queue| queue.leave_senders(has_failed));
    }

    // Asking.

    fn can_send(&self, py: Python<'_>) -> bool {
        self.sink(py).is_ok()
    }

    fn can_receive(&self, py: Python<'_>) -> bool {
        self.source(py).is_ok()
    }

    fn id(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle.get(py).map(|queue| queue.status().id())
    }

    fn waiting(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle.get(py).map(|queue| queue.status().waiting() + self.inbox.len(py) as u64)
    }

    fn taken(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle.get(py).map(|queue| queue.status().taken())
    }

    fn dead_writers(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle.get(py).map(|queue| queue.status().dead_writers())
    }

    fn is_full(&self, py: Python<'_>) -> PyResult<bool> {
        self.handle.get(py).map(|queue| queue.status().is_full())
    }

    fn capacity(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        self.handle.get(py).map(|queue| queue.status().capacity())
    }

    fn lock_counts(&self, py: Python<'_>) -> PyResult<[u64; 4]> {
        self.handle.get(py).map(|queue| queue.status().lock_counts())
    }

    /// The fields of `Stats`, in order.
    fn stats(&self, py: Python<'_>) -> PyResult<(usize, u64, u64, u64, usize, u64)> {
        let queue = self.handle.get(py)?;
        let all = py.detach(|| queue.stats());
        let bytes = (all.bytes_in_use, all.bytes_cached, all.bytes_limit);
        Ok((all.messages, bytes.0, bytes.1, bytes.2, all.processes, all.recoveries))
    }
}
