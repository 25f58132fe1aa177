//! Making a message of a walk, or putting it at once.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use pickling_queue::__binding::{
    self as core, Deadline, HeldBlock, MAX_INLINE, Messages, Pickle, Readers, Sink,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use super::Known;
use super::encode::{Outside, Rules, Walk};
use super::objects::{Memory, new_bytes};
use super::output::{Long, OutOfBand, Output};
use crate::block::{self, Block};
use crate::broadcast::Broadcast;
use crate::error::Failure;
use crate::message::{Message, copy_into_block, fill, total_len};
use crate::queue::Queue;
use crate::{sending, wait};

#[derive(FromPyObject)]
enum Channel {
    Queue(Py<Queue>),
    Broadcast(Py<Broadcast>),
}

impl Channel {
    #[inline(always)]
    fn put_plain(&self, py: Python<'_>, pickle: &[u8]) -> bool {
        let now = wait::at_once(py);
        let sent = match self {
            Self::Queue(queue) => {
                queue.get().handle.with(py, |it| Some(it.can_send() && it.put_plain(pickle, now)))
            }
            Self::Broadcast(one) => one.get().0.with(py, |it| Some(it.put_plain(pickle, now))),
        };
        sent == Some(true)
    }

    #[inline]
    fn sink(&self, py: Python<'_>) -> PyResult<Arc<dyn Sink>> {
        Ok(match self {
            Self::Queue(queue) => queue.get().sink(py)?,
            Self::Broadcast(broadcast) => broadcast.get().sink(py)?,
        })
    }
}

/// A declined walk is wasted. So after each one in a row, more messages are not tried at all.
#[derive(Default)]
struct Backoff {
    declined: AtomicU32,
    to_skip: AtomicU32,
}

/// The GIL orders all these loads and stores.
impl Backoff {
    const MOST_SKIPPED: u32 = 32;

    #[inline]
    fn skips(&self) -> bool {
        let left = self.to_skip.load(Relaxed).checked_sub(1);
        left.inspect(|&left| self.to_skip.store(left, Relaxed)).is_some()
    }

    #[inline]
    fn note(&self, is_taken: bool) {
        let declined = if is_taken { 0 } else { self.declined.load(Relaxed) + 1 };
        self.declined.store(declined.min(Self::MOST_SKIPPED), Relaxed);
        self.to_skip.store(declined.saturating_sub(1), Relaxed);
    }
}

#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Encoder {
    channel: Option<Channel>,
    rules: Rules,
    backoff: Backoff,
}

impl Encoder {
    /// Gives what `then` makes of the walk over `object`, unless that is declined.
    #[inline(always)]
    fn with_walk<'py, T>(
        &self,
        object: &Bound<'py, PyAny>,
        outside: Outside,
        then: impl FnOnce(&mut Output<'py>) -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        let Some(known) = Known::get(object.py()).ok().filter(|_| !self.backoff.skips()) else {
            return Ok(None);
        };
        let mut walk = Walk::new(object.py(), known, &self.rules, outside);
        let is_taken = walk.message(object).is_ok();
        self.backoff.note(is_taken);
        is_taken.then(|| then(&mut walk.out)).transpose()
    }

    /// The same, for an object whose pickle refers to nothing.
    #[inline]
    pub(crate) fn with_pickle<T>(
        &self,
        object: &Bound<'_, PyAny>,
        then: impl FnOnce(&[u8]) -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        self.with_walk(object, Outside::Nothing, |out| then(&out.bytes))
    }

    /// Copies the arrays into blocks, and takes the loans. It may give up the GIL.
    #[inline]
    fn blocks(
        &self,
        py: Python<'_>,
        out: &Output<'_>,
        sink: &dyn Sink,
        deadline: Deadline,
    ) -> PyResult<Vec<HeldBlock>> {
        if out.out_of_band.is_empty() {
            return Ok(Vec::new());
        }
        let place = |buffer: &OutOfBand<'_>| match buffer {
            OutOfBand::Copy(memory) => copy_into_block(py, sink, &[memory.bytes()], deadline),
            OutOfBand::Loan(loan) => {
                self.rules
                    .loans
                    .iter()
                    .try_for_each(|loans| loans.bind(py).append(loan.clone()))?;
                block::take_loan(py, loan.memory().addr(), usize::MAX);
                loan.in_arena()?.duplicate().map_err(Failure::raise)
            }
        };
        out.out_of_band.iter().map(place).collect()
    }

    /// The walk's message, ready to be published on `sink`.
    #[inline]
    fn messages(
        &self,
        py: Python<'_>,
        out: &mut Output<'_>,
        sink: &dyn Sink,
        deadline: Deadline,
    ) -> PyResult<Messages> {
        let (spilled, mut messages) = (spill(py, out, sink, deadline)?, Messages::default());
        let blocks = self.blocks(py, out, sink, deadline)?;
        let pickle = spilled.map_or(Pickle::Inline(&out.bytes), Pickle::Spilled);
        let message =
            core::Message { pickle, blocks, descriptors: Vec::new(), readers: Readers::None };
        messages.push(sink, message, false).map(|()| messages).map_err(Failure::raise)
    }

    /// The message for `object`, unless that is declined. `sink` is this encoder's channel.
    #[inline]
    pub(crate) fn encode_for(
        &self,
        object: &Bound<'_, PyAny>,
        sink: &dyn Sink,
    ) -> PyResult<Option<Messages>> {
        let ready = |out: &mut Output<'_>| self.messages(object.py(), out, sink, Deadline::Never);
        self.with_walk(object, Outside::LongParts, ready)
    }
}

/// Copies a pickle that is too long for a ticket into a block. This comes before all else that may
/// give up the GIL.
#[inline]
fn spill(
    py: Python<'_>,
    out: &mut Output<'_>,
    sink: &dyn Sink,
    deadline: Deadline,
) -> PyResult<Option<HeldBlock>> {
    if out.long.is_empty() && out.bytes.len() <= MAX_INLINE {
        return Ok(None);
    }
    if out.long.iter().any(|(_, long)| matches!(long, Long::Exported(_))) {
        let parts = out.parts();
        let block =
            sink.allocate(total_len(&parts), wait::at_once(py), &|block| fill(block, &parts)).ok();
        if block.is_none() {
            out.bytes = parts.concat();
        }
        out.long.clear();
        if block.is_some() {
            return Ok(block);
        }
    }
    copy_into_block(py, sink, &out.parts(), deadline).map(Some)
}

#[pymethods]
impl Encoder {
    #[new]
    fn new(channel: Option<Channel>, rules: Rules) -> Self {
        Self { channel, rules, backoff: Backoff::default() }
    }

    /// A message for the channel, or with none, a pickle that refers to nothing. `None` if declined.
    #[pyo3(signature = (object, deadline, /))]
    fn encode(
        &self,
        object: &Bound<'_, PyAny>,
        deadline: Option<f64>,
    ) -> PyResult<Option<Py<PyAny>>> {
        let py = object.py();
        let Some(channel) = &self.channel else {
            return self.with_pickle(object, |pickle| Ok(new_bytes(py, pickle)?.unbind()));
        };
        self.with_walk(object, Outside::LongParts, |out| {
            let (sink, deadline) = (channel.sink(py)?, wait::deadline(deadline));
            let spilled = spill(py, out, &*sink, deadline)?;
            let blocks = self.blocks(py, out, &*sink, deadline)?.into_iter().map(Block::passing);
            Message::leaving(
                py,
                spilled.map_or(Pickle::Inline(&out.bytes), Pickle::Spilled),
                blocks,
            )?
            .into_py_any(py)
        })
    }

    /// A pickle, and for each of its out-of-band buffers the owner, the address and the size of what
    /// the caller is to copy. `None` if declined.
    #[pyo3(signature = (object, /))]
    fn encode_apart<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = object.py();
        self.with_walk(object, Outside::Buffers, |out| {
            let source = |buffer| match buffer {
                OutOfBand::Copy(memory) => Ok(Memory::into_parts(memory)),
                OutOfBand::Loan(_) => Err(PyValueError::new_err("a loan needs a channel")),
            };
            let sources = out.out_of_band.drain(..).map(source).collect::<PyResult<Vec<_>>>()?;
            (new_bytes(py, &out.bytes)?, sources).into_bound_py_any(py)
        })
    }

    /// Encodes `object`, and puts it on the channel. Returns false if it is declined.
    #[pyo3(signature = (object, deadline, /))]
    fn put(&self, object: &Bound<'_, PyAny>, deadline: Option<f64>) -> PyResult<bool> {
        let (py, Some(channel)) = (object.py(), &self.channel) else { return Ok(false) };
        let unsent = self.with_walk(object, Outside::LongParts, |out| {
            if out.is_plain() && channel.put_plain(py, &out.bytes) {
                return Ok(None);
            }
            let (sink, deadline) = (channel.sink(py)?, wait::deadline(deadline));
            let messages = self.messages(py, out, &*sink, deadline)?;
            Ok(Some((sink, messages, deadline)))
        })?;
        let Some(Some((sink, mut messages, deadline))) = unsent else {
            return Ok(unsent.is_some());
        };
        // The walk is over by now, so other threads may resize or drop its parts while we wait.
        sending::publish(py, &*sink, &mut messages, deadline).map(|()| true)
    }

    /// A reducer may refer to the queue that has this encoder.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Rules { by_type, by_name, standard, .. } = &self.rules;
        by_type.iter().chain(by_name).chain(standard).try_for_each(|table| visit.call(table))
    }
}
