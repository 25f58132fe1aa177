//! A broadcast of finished pickles, and its subscribers.

use std::os::fd::RawFd;
use std::sync::Arc;

use pickling_queue::__binding::{BroadcastOptions, Deadline, RawBroadcast, RawSubscriber, Sink};
use pyo3::prelude::*;

use crate::block::Block;
use crate::descriptor::{self, Descriptor};
use crate::error::Failure;
use crate::handle::Handle;
use crate::message::{Delivery, Message};
use crate::receiving::Inbox;
use crate::sending::{self, Unsent};
use crate::wait;

/// The methods are those of a `Queue`, or of the crate's `RawBroadcast`.
#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Broadcast(pub Handle<RawBroadcast>);

impl Broadcast {
    #[inline]
    pub(crate) fn sink(&self, py: Python<'_>) -> PyResult<Arc<RawBroadcast>> {
        self.0.get(py)
    }
}

#[pymethods]
impl Broadcast {
    #[new]
    fn new(py: Python<'_>, capacity: usize, overwrite: bool, name: Option<&str>) -> PyResult<Self> {
        let attempt = |turn| {
            let new = RawBroadcast::new(BroadcastOptions { capacity, overwrite }, turn)?;
            if let Some(name) = name { new.publish(name) } else { Ok(new) }
        };
        wait::for_locks(py, Deadline::Never, attempt).map(Handle::new).map(Self)
    }

    #[staticmethod]
    fn open(py: Python<'_>, name: &str) -> PyResult<Self> {
        Handle::open(py, |goes_on| RawBroadcast::open(name, goes_on)).map(Self)
    }

    #[staticmethod]
    fn attach(descriptors: Vec<Bound<'_, Descriptor>>) -> PyResult<Self> {
        let broadcast = RawBroadcast::import(descriptor::take_all(descriptors)?);
        broadcast.map(Handle::new).map(Self).map_err(Failure::raise)
    }

    fn lend(&self, py: Python<'_>) -> PyResult<Vec<RawFd>> {
        self.0.lend(py)
    }

    fn adopt_arena(&self, py: Python<'_>) -> PyResult<()> {
        self.0.get(py).map(|broadcast| broadcast.adopt_arena())
    }

    fn unlink(&self, py: Python<'_>) {
        self.0.get(py).iter().for_each(|broadcast| broadcast.unlink());
    }

    fn may_reach_rust(&self, py: Python<'_>) -> bool {
        self.0.get(py).is_ok_and(|broadcast| broadcast.may_reach_rust())
    }

    fn needs_voucher_for(&self, py: Python<'_>, block: &Block) -> PyResult<bool> {
        Ok(self.0.get(py)?.needs_voucher_for(block.in_arena()?))
    }

    fn allocate(&self, py: Python<'_>, len: usize, deadline: Option<f64>) -> PyResult<Block> {
        sending::allocate(py, &*self.0.get(py)?, len, deadline)
    }

    #[pyo3(signature = (message, deadline, /))]
    fn put(&self, message: &Bound<'_, Message>, deadline: Option<f64>) -> PyResult<()> {
        sending::put(&*self.0.get(message.py())?, message, deadline, Delivery::Ordinary)
    }

    fn begin_put(&self, message: &Bound<'_, Message>) -> PyResult<Unsent> {
        Unsent::new(self.0.get(message.py())?, message)
    }

    fn close(&self, py: Python<'_>) {
        self.0.close_but(py, |_| None);
    }

    fn shutdown(&self, py: Python<'_>) -> PyResult<()> {
        let broadcast = self.0.get(py)?;
        wait::for_locks(py, Deadline::Never, |turn| broadcast.shutdown(turn))
    }

    fn id(&self, py: Python<'_>) -> PyResult<u64> {
        self.0.get(py).map(|broadcast| broadcast.id())
    }

    fn subscribe(&self, py: Python<'_>, late: bool) -> PyResult<Subscriber> {
        let broadcast = self.0.get(py)?;
        let new = wait::for_locks(py, Deadline::Never, |turn| broadcast.subscribe(late, turn))?;
        Ok(Subscriber { handle: Handle::new(new), inbox: Inbox::default() })
    }

    fn subscribers(&self, py: Python<'_>) -> PyResult<usize> {
        self.0.get(py).map(|broadcast| broadcast.subscribers())
    }

    /// Raises `Full` if the deadline passes.
    fn wait_for_subscribers(
        &self,
        py: Python<'_>,
        count: usize,
        deadline: Option<f64>,
    ) -> PyResult<()> {
        let (broadcast, deadline) = (self.0.get(py)?, wait::deadline(deadline));
        let begin = |(): &mut ()| broadcast.wait_for_subscribers(count, deadline);
        wait::for_peer(py, deadline, &mut (), begin, |(), _| Ok(()))
    }
}

#[pyclass(frozen, mapping, module = "pickling_queue._native")]
pub(crate) struct Subscriber {
    handle: Handle<RawSubscriber>,
    inbox: Inbox,
}

#[pymethods]
impl Subscriber {
    fn __getitem__<'py>(&self, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.inbox.get_one(&self.handle, |_| true, key)
    }

    fn want_torch(&self) {
        self.inbox.want_torch();
    }

    fn give_back(&self, py: Python<'_>, messages: Vec<Py<Message>>) {
        self.inbox.give_back(py, messages);
    }

    fn close(&self, py: Python<'_>) {
        self.handle.close_but(py, |_| None);
        self.inbox.clear(py);
    }

    fn waiting(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle.get(py).map(|subscriber| subscriber.unread() + self.inbox.len(py) as u64)
    }

    fn missed(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle.get(py).map(|subscriber| subscriber.missed())
    }
}
