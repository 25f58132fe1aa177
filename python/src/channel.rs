//! A queue or a broadcast of finished pickles.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex};

use pickling_queue::__binding::{self as core, Deadline, Messages};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::block::{self, Block};
use crate::descriptor::Descriptor;
use crate::error::Failure;
use crate::events::Tasks;
use crate::message::Kind;
use crate::wait::{self, at_once};
use crate::{lock, message};

#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Channel(Mutex<State>);

#[derive(Default)]
struct State {
    /// Until it is closed. Each call holds a clone, so closing never disturbs one.
    handle: Option<Arc<core::Channel>>,
    /// Made when a child is first started with the queue, and lent to each.
    voucher: Option<core::Voucher>,
    /// The messages of interrupted gets, for the next gets of the process of this generation.
    returned: VecDeque<Py<PyAny>>,
    generation: u32,
}

impl State {
    /// None of them, in a forked child.
    #[inline]
    fn returned_here(&self) -> usize {
        if self.generation == core::fork_generation() { self.returned.len() } else { 0 }
    }
}

impl Channel {
    fn wrap(handle: core::Channel) -> Self {
        Self(Mutex::new(State { handle: Some(Arc::new(handle)), ..State::default() }))
    }

    #[inline]
    pub(crate) fn handle_if(
        &self,
        py: Python<'_>,
        usable: impl FnOnce(&core::Channel) -> bool,
    ) -> PyResult<Arc<core::Channel>> {
        let handle = lock(py, &self.0).handle.clone();
        handle.filter(|handle| usable(handle)).ok_or_else(closed)
    }

    /// Appends up to `limit` of the messages that were given back. If there are none, returns the
    /// handle to get new ones with.
    #[inline]
    pub(crate) fn give_returned(
        &self,
        taken: &Bound<'_, PyList>,
        limit: usize,
    ) -> PyResult<Option<Arc<core::Channel>>> {
        let (handle, returned) = {
            let mut state = lock(taken.py(), &self.0);
            let count = state.returned_here().min(limit);
            (state.handle.clone(), Vec::from_iter(state.returned.drain(..count)))
        };
        if returned.is_empty() {
            return handle.filter(|handle| handle.can_receive()).ok_or_else(closed).map(Some);
        }
        returned.into_iter().try_for_each(|message| taken.append(message)).map(|()| None)
    }

    pub(crate) fn handle(&self, py: Python<'_>) -> PyResult<Arc<core::Channel>> {
        self.handle_if(py, |_| true)
    }
}

fn closed() -> PyErr {
    PyOSError::new_err("handle is closed")
}

#[inline]
pub(crate) fn take(
    py: Python<'_>,
    handle: &core::Channel,
    limit: usize,
    deadline: Option<f64>,
) -> PyResult<Messages> {
    let mut messages = Messages::default();
    let is_done = handle.is_worth_trying()
        && match handle.get(&mut messages, limit, at_once(py)) {
            Err(error) if error.obstacle().is_none() => return Err(error.raise()),
            outcome => outcome.is_ok(),
        };
    if !is_done {
        let deadline = wait::deadline(deadline);
        let attempt = |messages: &mut Messages, turn| {
            handle.get(messages, limit, turn).inspect(|()| {
                if handle.needs_settling() && handle.status().waiting() == 0 {
                    handle.settle(deadline);
                }
            })
        };
        let begin = |_: &mut Messages| handle.wait_for_message(false, deadline);
        wait::for_peer(py, deadline, &mut messages, begin, attempt)?;
    }
    Ok(messages)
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
            Err(error) if error.obstacle().is_some() => {}
            outcome => return outcome.map_err(Failure::raise),
        }
    }
    let begin = |messages: &mut Messages| handle.wait_for_room(messages, deadline);
    wait::for_peer(py, deadline, messages, begin, |messages, turn| handle.put(messages, turn))
}

#[pymethods]
impl Channel {
    #[new]
    #[pyo3(signature = (capacity=None, capacity_bytes=None, name=None))]
    fn new(
        py: Python<'_>,
        capacity: Option<usize>,
        capacity_bytes: Option<usize>,
        name: Option<&str>,
    ) -> PyResult<Self> {
        let attempt = |turn| core::Channel::new(capacity, capacity_bytes, name, turn);
        wait::for_locks(py, Deadline::Never, attempt).map(Self::wrap)
    }

    #[staticmethod]
    fn broadcast(
        py: Python<'_>,
        capacity: usize,
        overwrite: bool,
        name: Option<&str>,
    ) -> PyResult<Self> {
        let attempt = |turn| core::Channel::new_broadcast(capacity, overwrite, name, turn);
        wait::for_locks(py, Deadline::Never, attempt).map(Self::wrap)
    }

    #[staticmethod]
    #[pyo3(signature = (name, *, is_broadcast=false))]
    fn open(py: Python<'_>, name: &str, is_broadcast: bool) -> PyResult<Self> {
        let mut signals = Ok(());
        let mut goes_on = || {
            signals = Python::attach(|py| py.check_signals());
            signals.is_ok()
        };
        let opened = py.detach(|| core::Channel::open(name, is_broadcast, &mut goes_on));
        signals.and_then(|()| opened.map(Self::wrap).map_err(Failure::raise))
    }

    /// The handle whose `lend` gave these, which are taken.
    #[staticmethod]
    #[pyo3(signature = (descriptors, *, is_broadcast=false))]
    fn attach(descriptors: Vec<PyRefMut<'_, Descriptor>>, is_broadcast: bool) -> PyResult<Self> {
        let descriptors = descriptors.into_iter().map(|mut one| one.take());
        core::Channel::import(descriptors.collect::<PyResult<_>>()?, is_broadcast)
            .map(Self::wrap)
            .map_err(Failure::raise)
    }

    /// Descriptors that stand for this handle. They stay open until it is closed.
    fn lend(&self, py: Python<'_>) -> PyResult<Vec<RawFd>> {
        let handle = self.handle(py)?;
        let mut state = lock(py, &self.0);
        let voucher = match &mut state.voucher {
            Some(voucher) => voucher,
            none => none.insert(handle.voucher().map_err(Failure::raise)?),
        };
        let ends = handle.descriptors()?.into_iter().map(|one| one.as_raw_fd());
        Ok(std::iter::once(voucher.fd()?.as_raw_fd()).chain(ends).collect())
    }

    /// Makes the queue's arena the one in which this process allocates.
    fn adopt_arena(&self, py: Python<'_>) -> PyResult<()> {
        self.handle(py).map(|handle| handle.adopt_arena())
    }

    /// Whether `block` is of another arena, and can be sent by a `Voucher`.
    fn needs_voucher_for(&self, py: Python<'_>, block: &Block) -> PyResult<bool> {
        Ok(self.handle(py)?.needs_voucher_for(block.in_arena()?))
    }

    /// A block for a message on this queue.
    fn allocate(&self, py: Python<'_>, len: usize, deadline: Option<f64>) -> PyResult<Block> {
        let (handle, deadline) = (self.handle(py)?, wait::deadline(deadline));
        block::allocate(py, len, deadline, |turn| handle.allocate(len, turn, |_| ()))
            .map(Block::passing)
    }

    #[pyo3(signature = (message, deadline, urgent=false, /))]
    fn put(&self, message: &Bound<'_, PyAny>, deadline: Option<f64>, urgent: bool) -> PyResult<()> {
        let (py, deadline) = (message.py(), wait::deadline(deadline));
        let handle = self.handle_if(py, core::Channel::can_send)?;
        let mut messages = Messages::default();
        let kind = if urgent { Kind::Urgent } else { Kind::Ordinary };
        message::push(&mut messages, &handle, message, deadline, kind)?;
        publish(py, &handle, &mut messages, deadline)
    }

    /// Removes from `list` the messages that it publishes.
    fn put_many(&self, list: &Bound<'_, PyList>, deadline: Option<f64>) -> PyResult<()> {
        let (py, deadline) = (list.py(), wait::deadline(deadline));
        let handle = self.handle_if(py, core::Channel::can_send)?;
        let mut messages = Messages::default();
        for message in list.iter() {
            message::push(&mut messages, &handle, &message, deadline, Kind::Ordinary)?;
        }
        let count = messages.count();
        let outcome = publish(py, &handle, &mut messages, deadline);
        list.del_slice(0, count - messages.count()).and(outcome)
    }

    /// Waits for a message, and appends up to `limit` to `taken`. A result would be lost if a signal
    /// handler raised as the call returns.
    #[pyo3(signature = (taken, limit, deadline, /))]
    fn get(&self, taken: &Bound<'_, PyList>, limit: usize, deadline: Option<f64>) -> PyResult<()> {
        let py = taken.py();
        let Some(handle) = self.give_returned(taken, limit)? else { return Ok(()) };
        let mut messages = take(py, &handle, limit, deadline)?;
        std::iter::from_fn(|| message::pop(py, &mut messages)).try_for_each(|it| taken.append(it?))
    }

    /// Puts messages that `get` gave in front of all others, for this process alone.
    fn give_back(&self, py: Python<'_>, messages: Vec<Py<PyAny>>) {
        let mut state = lock(py, &self.0);
        let generation = std::mem::replace(&mut state.generation, core::fork_generation());
        let inherited =
            (generation != state.generation).then(|| std::mem::take(&mut state.returned));
        messages.into_iter().rev().for_each(|message| state.returned.push_front(message));
        drop(state);
        drop(inherited);
    }

    /// Waits as `get` does, and takes nothing.
    fn peek(&self, py: Python<'_>, deadline: Option<f64>) -> PyResult<()> {
        let handle = self.handle_if(py, core::Channel::can_receive)?;
        let deadline = wait::deadline(deadline);
        if lock(py, &self.0).returned_here() > 0 {
            return Ok(());
        }
        let begin = |(): &mut ()| handle.wait_for_message(true, deadline);
        wait::for_peer(py, deadline, &mut (), begin, |(), _| Ok(()))
    }

    /// A descriptor that is readable while a message is pending.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        let handle = self.handle_if(py, core::Channel::can_receive)?;
        Ok(py.detach(|| handle.readiness_fd().as_raw_fd()))
    }

    /// Gives up these ends in this process.
    fn close(&self, py: Python<'_>, send: bool, receive: bool) {
        let mut state = lock(py, &self.0);
        let rest = state.handle.as_ref().and_then(|handle| handle.with_ends(!send, !receive));
        let handle = rest.filter(|rest| rest.can_send() || rest.can_receive()).map(Arc::new);
        let voucher = state.voucher.take().filter(|_| handle.is_some());
        let old = std::mem::replace(&mut state.handle, handle);
        state.voucher = voucher;
        let returned = receive.then(|| std::mem::take(&mut state.returned));
        drop(state);
        drop(returned);
        // Closing the last queue gives its pages back, which can take a while.
        py.detach(|| drop(old));
    }

    /// Whether it has the sending end, and whether the receiving end.
    fn ends(&self, py: Python<'_>) -> (bool, bool) {
        self.handle(py).map_or((false, false), |handle| (handle.can_send(), handle.can_receive()))
    }

    fn shutdown(&self, py: Python<'_>) -> PyResult<()> {
        let handle = self.handle_if(py, core::Channel::can_shut_down)?;
        wait::for_locks(py, Deadline::Never, |turn| handle.shutdown(turn))
    }

    /// Throws away some messages, as `get` would take them, and counts each as one of `tasks` done.
    fn discard(&self, py: Python<'_>, tasks: Option<&Tasks>) -> PyResult<()> {
        let taken = PyList::empty(py);
        self.get(&taken, 1024, None)?;
        tasks
            .iter()
            .try_for_each(|tasks| taken.iter().try_for_each(|_| tasks.finish_one(py).map(drop)))
    }

    fn id(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle(py).map(|handle| handle.id())
    }

    fn lock_counts(&self, py: Python<'_>) -> PyResult<[u64; 4]> {
        self.handle(py).map(|handle| handle.status().lock_counts())
    }

    fn unlink(&self, py: Python<'_>) {
        self.handle(py).iter().for_each(|handle| handle.unlink());
    }

    fn may_reach_rust(&self, py: Python<'_>) -> bool {
        self.handle(py).is_ok_and(|handle| handle.may_reach_rust())
    }

    fn join_senders(&self, py: Python<'_>) {
        self.handle(py).iter().for_each(|handle| handle.join_senders());
    }

    fn leave_senders(&self, py: Python<'_>, has_failed: bool) {
        self.handle(py).iter().for_each(|handle| handle.leave_senders(has_failed));
    }

    fn tasks(&self, py: Python<'_>) -> PyResult<Tasks> {
        let handle = self.handle(py)?;
        handle.follow_tasks();
        handle.with_ends(false, false).map(Tasks).ok_or_else(closed)
    }

    fn waiting(&self, py: Python<'_>) -> PyResult<u64> {
        let returned = lock(py, &self.0).returned_here() as u64;
        self.handle(py).map(|handle| handle.waiting() + returned)
    }

    fn subscribe(&self, py: Python<'_>, late: bool) -> PyResult<Self> {
        let handle = self.handle(py)?;
        wait::for_locks(py, Deadline::Never, |turn| handle.subscribe(late, turn)).map(Self::wrap)
    }

    fn subscribers(&self, py: Python<'_>) -> PyResult<usize> {
        self.handle(py).map(|handle| handle.subscribers())
    }

    /// It raises `Full` if the deadline passes.
    fn wait_for_subscribers(
        &self,
        py: Python<'_>,
        count: usize,
        deadline: Option<f64>,
    ) -> PyResult<()> {
        let (handle, deadline) = (self.handle(py)?, wait::deadline(deadline));
        let begin = |(): &mut ()| handle.wait_for_subscribers(count, deadline);
        wait::for_peer(py, deadline, &mut (), begin, |(), _| Ok(()))
    }

    fn missed(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle(py).map(|handle| handle.missed())
    }

    /// How many messages have ever been taken.
    fn taken(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle(py).map(|handle| handle.status().taken())
    }

    fn dead_writers(&self, py: Python<'_>) -> PyResult<u64> {
        self.handle(py).map(|handle| handle.status().dead_writers())
    }

    fn is_full(&self, py: Python<'_>) -> PyResult<bool> {
        self.handle(py).map(|handle| handle.status().is_full())
    }

    fn capacity(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        self.handle(py).map(|handle| handle.status().capacity())
    }

    fn stats(&self, py: Python<'_>) -> PyResult<(usize, u64, u64, u64, usize, u64)> {
        let handle = self.handle(py)?;
        let all = py.detach(|| handle.stats());
        let bytes = (all.bytes_in_use, all.bytes_cached, all.bytes_limit);
        Ok((all.messages, bytes.0, bytes.1, bytes.2, all.processes, all.recoveries))
    }
}
