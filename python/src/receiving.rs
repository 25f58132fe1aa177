//! Getting messages from a queue or a subscriber.
//!
//! A result would be lost if a signal handler raised as the call returns. So a get appends to the
//! caller's list. One message can also be had by a subscript, after which CPython runs no handler.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pickling_queue::__binding::{self as core, Messages, SHORT_PICKLE, Source, fork_generation};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyEllipsis, PyList};

use crate::error::Failure;
use crate::gil_cell::GilCell;
use crate::handle::Handle;
use crate::message::{Message, Opener};
use crate::pause::Pause;
use crate::wait::{self, at_once};

/// Waits for a message, and takes up to `limit`.
#[inline]
pub(crate) fn take(
    py: Python<'_>,
    source: &impl Source,
    limit: usize,
    deadline: Option<f64>,
) -> PyResult<Messages> {
    let mut messages = Messages::default();
    let is_done = source.is_worth_trying()
        && match source.try_get(&mut messages, limit, at_once(py)) {
            Err(error) if error.obstacle().is_none() => return Err(error.raise()),
            outcome => outcome.is_ok(),
        };
    if !is_done {
        let deadline = wait::deadline(deadline);
        let attempt = |messages: &mut Messages, turn| {
            source.try_get(messages, limit, turn).inspect(|()| source.tidy(deadline))
        };
        wait::for_peer(py, deadline, &mut messages, |_| source.message_wait(deadline), attempt)?;
    }
    Ok(messages)
}

#[inline]
fn append_all<'py>(
    taken: &Bound<'py, PyList>,
    mut messages: Messages,
    convert: impl Fn(Python<'py>, core::Message<'_>) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<()> {
    while let Some(message) = messages.pop() {
        taken.append(convert(taken.py(), message)?)?;
    }
    Ok(())
}

/// What one reader has besides its source.
#[derive(Default)]
pub(crate) struct Inbox {
    /// The messages that interrupted gets have given back. The next gets take these first.
    returned: GilCell<Returned>,
    wants_torch: AtomicBool,
}

#[derive(Default)]
struct Returned {
    messages: VecDeque<Py<Message>>,
    /// A forked child must not get them too.
    generation: u32,
}

impl Inbox {
    /// Leaves Rust's messages to the package, which makes tensors of their arrays.
    pub(crate) fn want_torch(&self) {
        self.wants_torch.store(true, Relaxed);
    }

    /// The object that `message` stands for, or a `Message` if the codec declines it.
    #[inline]
    pub(crate) fn open<'py>(
        &self,
        py: Python<'py>,
        message: core::Message<'_>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let wants_torch = self.wants_torch.load(Relaxed);
        let opener = if wants_torch { Opener::ReaderOfTensors } else { Opener::Reader };
        Message::opened(py, message, opener)
    }

    #[inline]
    pub(crate) fn len(&self, py: Python<'_>) -> usize {
        let returned = self.returned.borrow(py);
        if returned.generation == fork_generation() { returned.messages.len() } else { 0 }
    }

    /// Puts `messages` in front of all others.
    pub(crate) fn give_back(&self, py: Python<'_>, messages: Vec<Py<Message>>) {
        let (mut messages, generation) = (VecDeque::from(messages), fork_generation());
        let mut old = std::mem::take(&mut *self.returned.borrow(py));
        if old.generation == generation {
            messages.append(&mut old.messages);
        }
        *self.returned.borrow(py) = Returned { messages, generation };
    }

    pub(crate) fn clear(&self, py: Python<'_>) {
        let old = std::mem::take(&mut *self.returned.borrow(py));
        drop(old); // Outside the lock, since that may run a finaliser.
    }

    /// Appends up to `limit` of its own, and returns whether it had any.
    #[inline]
    fn hand_out(&self, taken: &Bound<'_, PyList>, limit: usize) -> PyResult<bool> {
        let count = self.len(taken.py()).min(limit);
        if count > 0 {
            let first = Vec::from_iter(self.returned.borrow(taken.py()).messages.drain(..count));
            first.into_iter().try_for_each(|message| taken.append(message))?;
        }
        Ok(count > 0)
    }

    /// Waits for a message, and appends up to `limit` to `taken`.
    #[inline]
    pub(crate) fn get<'py>(
        &self,
        source: Arc<impl Source>,
        taken: &Bound<'py, PyList>,
        limit: usize,
        deadline: Option<f64>,
        convert: impl Fn(Python<'py>, core::Message<'_>) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        if self.hand_out(taken, limit)? {
            return Ok(());
        }
        append_all(taken, take(taken.py(), &*source, limit, deadline)?, convert)
    }

    /// What a channel's subscript gives: one message, [opened](Self::open). The `key` is a deadline,
    /// or else `...` for a [`Pause`] in place of any wait, even for a lock.
    #[inline]
    pub(crate) fn get_one<'py, S: Source>(
        &self,
        handle: &Handle<S>,
        can_receive: impl Fn(&S) -> bool,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, room) = (key.py(), &mut [MaybeUninit::uninit(); SHORT_PICKLE]);
        if self.len(py) == 0
            && let Some(pickle) =
                handle.with(py, |it| can_receive(it).then(|| it.get_plain(room, at_once(py)))?)
        {
            return self.open(py, core::Message::plain(pickle));
        }
        let source = handle.get_if(py, can_receive)?;
        if self.len(py) > 0
            && let Some(first) = self.returned.borrow(py).messages.pop_front()
        {
            return Ok(first.into_bound(py).into_any());
        }
        let mut messages = Messages::default();
        if key.is_exact_instance_of::<PyEllipsis>() {
            let outcome = source.try_get(&mut messages, 1, at_once(py));
            let outcome = outcome.inspect(|()| source.tidy(at_once(py)));
            if let Some(pause) = Pause::after(py, outcome, || source.message_pause())? {
                return pause.into_bound_py_any(py);
            }
        } else {
            messages = take(py, &*source, 1, key.extract()?)?;
        }
        self.open(py, messages.pop().expect("a get gives a message"))
    }
}
