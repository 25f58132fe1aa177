//! A pickle, with the blocks and the descriptors that it refers to.

use std::collections::HashMap;

use pickling_queue::__binding::{
    self as core, Deadline, MAX_INLINE, Messages, Pickle, Readers, Sink,
};
use pyo3::IntoPyObjectExt;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::block::{self, Block};
use crate::codec;
use crate::copy::bytes_of;
use crate::descriptor::{self, Descriptor};
use crate::error::Failure;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Delivery {
    Ordinary,
    /// The message does not wait for room.
    Urgent,
    /// The message may be sent again, so its receiver must leave its blocks as they are.
    Kept,
}

/// Who is to have a message's object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Opener {
    Reader,
    /// The package itself makes tensors of Rust's arrays for it.
    ReaderOfTensors,
    /// A pool's parent keeps a job's blocks for another try, so the object gets copies of them.
    Worker,
}

#[pyclass(frozen, module = "pickling_queue._native")]
pub(crate) struct Message {
    /// `bytes` or a block. On the way out it may be any buffer, and only the start of the pickle.
    #[pyo3(get)]
    pickle: Py<PyAny>,
    /// The pickler hands over long buffers as they are, so that they are copied only once.
    rest: Vec<Py<PyAny>>,
    blocks: Option<Py<PyList>>,
    #[pyo3(get)]
    descriptors: Vec<Py<Descriptor>>,
    /// Whether the sender has given up the blocks, as Python does. Rust may still be reading its own.
    #[pyo3(get)]
    is_given: bool,
    /// Whether it says why a pool's job has failed.
    #[pyo3(get)]
    is_failure: bool,
    /// Whether the codec has had its try, or is to have none.
    is_declined: bool,
}

#[pymethods]
impl Message {
    /// Takes the pickle in one or more `parts`. The lists are copied.
    #[new]
    #[pyo3(signature = (parts, blocks=None, descriptors=Vec::new(), /))]
    fn new(
        parts: &Bound<'_, PyList>,
        blocks: Option<&Bound<'_, PyList>>,
        descriptors: Vec<Py<Descriptor>>,
    ) -> PyResult<Self> {
        let pickle = parts.get_item(0)?.unbind();
        let rest = parts.iter().skip(1).map(Bound::unbind).collect();
        let blocks =
            blocks.filter(|it| !it.is_empty()).map(|it| it.get_slice(0, it.len()).unbind());
        Ok(Self::of(pickle, rest, blocks, descriptors))
    }

    /// The pickle's out-of-band buffers, in order.
    #[getter]
    fn blocks<'py>(&self, py: Python<'py>) -> Bound<'py, PyList> {
        self.blocks.as_ref().map_or_else(|| PyList::empty(py), |blocks| blocks.bind(py).clone())
    }

    /// The bytes in its blocks, in the files of its descriptors, and in its pickle.
    #[getter]
    fn sizes(&self, py: Python<'_>) -> PyResult<(usize, u64, usize)> {
        let in_blocks = self.blocks.iter().flat_map(|blocks| blocks.bind(py)).map(|it| it.len());
        let in_files = self.descriptors.iter().map(|it| it.try_borrow_mut(py)?.file_size());
        let in_pickle = self.pickle.bind(py).len()?;
        Ok((in_blocks.sum::<PyResult<_>>()?, in_files.sum::<PyResult<_>>()?, in_pickle))
    }

    /// The object that it stands for, or itself if the codec declines it.
    fn try_decode(this: Bound<'_, Self>) -> Bound<'_, PyAny> {
        this.get().decoded(this.py(), false).unwrap_or_else(|| this.into_any())
    }

    /// Whether `pickle.loads` needs nothing but the pickle.
    #[getter]
    fn is_plain(&self) -> bool {
        self.is_given && self.blocks.is_none() && self.descriptors.is_empty()
    }
}

impl Message {
    #[inline]
    fn of(
        pickle: Py<PyAny>,
        rest: Vec<Py<PyAny>>,
        blocks: Option<Py<PyList>>,
        descriptors: Vec<Py<Descriptor>>,
    ) -> Self {
        let (is_given, is_failure, is_declined) = (true, false, false);
        Self { pickle, rest, blocks, descriptors, is_given, is_failure, is_declined }
    }

    /// A job's result, or its failure. Whatever `try_decode` gives is so a result.
    #[inline]
    pub(crate) fn of_job(self, is_failure: bool) -> Self {
        Self { is_failure, is_declined: is_failure, ..self }
    }

    /// One that the codec has made.
    pub(crate) fn leaving(
        py: Python<'_>,
        pickle: Pickle<'_>,
        blocks: impl ExactSizeIterator<Item = Block>,
    ) -> PyResult<Self> {
        let blocks = (blocks.len() > 0).then(|| PyList::new(py, blocks).map(Bound::unbind));
        let (pickle, blocks, (rest, descriptors)) =
            (to_python(py, pickle)?, blocks.transpose()?, Default::default());
        Ok(Self::of(pickle, rest, blocks, descriptors))
    }

    /// Adds this to `messages`, which takes its blocks and descriptors from it.
    #[inline]
    pub(crate) fn move_into(
        &self,
        py: Python<'_>,
        messages: &mut Messages,
        sink: &dyn Sink,
        deadline: Deadline,
        delivery: Delivery,
    ) -> PyResult<()> {
        let mut blocks = Vec::new();
        if let Some(held) = self.blocks.as_ref().map(|list| list.bind(py)) {
            for block in held.iter() {
                let block = block.cast::<Block>()?.get().in_arena()?;
                blocks.push(block.duplicate().map_err(Failure::raise)?);
            }
            // A receiver in Rust may write what nobody else holds.
            held.del_slice(0, held.len())?;
        }
        let descriptors =
            descriptor::take_all(self.descriptors.iter().map(|it| it.bind(py).clone()))?;

        let joined;
        let first = self.pickle.bind(py);
        let pickle = match (first.cast_exact::<PyBytes>().map(|it| it.as_bytes()), &self.rest[..]) {
            (Ok(whole), []) if whole.len() <= MAX_INLINE => Pickle::Inline(whole),
            (_, []) if first.is_exact_instance_of::<Block>() => {
                let block = first.cast::<Block>()?.get().in_arena()?;
                Pickle::Spilled(block.duplicate().map_err(Failure::raise)?)
            }
            _ => {
                let all = std::iter::once(&self.pickle).chain(&self.rest);
                let exports = all.map(|part| PyUntypedBuffer::get(part.bind(py)));
                let exports = exports.collect::<PyResult<Vec<_>>>()?;
                let parts = exports.iter().map(bytes_of).collect::<PyResult<Vec<_>>>()?;
                if total_len(&parts) > MAX_INLINE {
                    Pickle::Spilled(copy_into_block(py, sink, &parts, deadline)?)
                } else {
                    joined = parts.concat();
                    Pickle::Inline(&joined)
                }
            }
        };
        let is_kept = delivery == Delivery::Kept && !blocks.is_empty();
        let readers = if is_kept { Readers::Sender } else { Readers::None };
        let message = core::Message { pickle, blocks, descriptors, readers };
        messages.push(sink, message, delivery == Delivery::Urgent).map_err(Failure::raise)
    }

    #[inline]
    pub(crate) fn arrived(py: Python<'_>, message: core::Message<'_>) -> PyResult<Self> {
        let core::Message { pickle, blocks, descriptors, readers } = message;
        let pickle = to_python(py, pickle)?;
        let blocks = (!blocks.is_empty()).then(|| receive(py, blocks, readers)).transpose()?;
        let descriptors = descriptors.into_iter().map(|fd| Py::new(py, Descriptor::from(fd)));
        let descriptors = descriptors.collect::<PyResult<_>>()?;
        let is_given = readers != Readers::Sender;
        Ok(Self { is_given, ..Self::of(pickle, Vec::new(), blocks, descriptors) })
    }

    pub(crate) fn unopened<'py>(
        py: Python<'py>,
        message: core::Message<'_>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::arrived(py, message)?.into_bound_py_any(py)
    }

    /// The object that `message` stands for, or a `Message` if the codec declines it.
    #[inline]
    pub(crate) fn opened<'py>(
        py: Python<'py>,
        message: core::Message<'_>,
        opener: Opener,
    ) -> PyResult<Bound<'py, PyAny>> {
        let wants_torch = opener == Opener::ReaderOfTensors;
        if !message.descriptors.is_empty() || (wants_torch && message.readers == Readers::Sender) {
            return Self::unopened(py, message);
        }
        let arrived = match message.pickle {
            Pickle::Inline(pickle) if message.blocks.is_empty() => {
                match codec::decode(py, pickle, None, false) {
                    Some(object) => return Ok(object),
                    None => Self::arrived(py, message)?,
                }
            }
            _ => {
                let arrived = Self::arrived(py, message)?;
                match arrived.decoded(py, opener == Opener::Worker) {
                    Some(object) => return Ok(object),
                    None => arrived,
                }
            }
        };
        Self { is_declined: true, ..arrived }.into_bound_py_any(py)
    }

    #[inline]
    fn decoded<'py>(&self, py: Python<'py>, are_blocks_kept: bool) -> Option<Bound<'py, PyAny>> {
        let whole = self.pickle.bind(py);
        let pickle = match whole.cast_exact::<PyBytes>() {
            _ if self.is_declined || !self.descriptors.is_empty() || !self.rest.is_empty() => None,
            Ok(bytes) => Some(bytes.as_bytes()),
            Err(_) => whole.cast_exact::<Block>().ok()?.get().as_pickle(),
        };
        codec::decode(py, pickle?, self.blocks.as_ref().map(|it| it.bind(py)), are_blocks_kept)
    }
}

#[inline]
fn to_python(py: Python<'_>, pickle: Pickle<'_>) -> PyResult<Py<PyAny>> {
    match pickle {
        Pickle::Inline(bytes) => Ok(PyBytes::new(py, bytes).into_any().unbind()),
        Pickle::Spilled(block) => Block::passing(block).into_py_any(py),
    }
}

/// A block for `sink` with all of `parts` in it.
pub(crate) fn copy_into_block(
    py: Python<'_>,
    sink: &dyn Sink,
    parts: &[&[u8]],
    deadline: Deadline,
) -> PyResult<core::HeldBlock> {
    let len = total_len(parts);
    block::allocate(py, len, deadline, |turn| sink.allocate(len, turn, &|block| fill(block, parts)))
}

pub(crate) fn total_len(parts: &[&[u8]]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

pub(crate) fn fill(mut block: &mut [u8], parts: &[&[u8]]) {
    for part in parts {
        let (here, after) = block.split_at_mut(part.len());
        here.copy_from_slice(part);
        block = after;
    }
}

fn receive(py: Python<'_>, blocks: Vec<core::HeldBlock>, readers: Readers) -> PyResult<Py<PyList>> {
    let (list, mut seen) = (PyList::empty(py), HashMap::<usize, Bound<'_, Block>>::new());
    for block in blocks {
        let address = block.memory().addr();
        // Rust names a block once for each view of it. One hold on it can be the only one.
        if let Some(known) = seen.get(&address) {
            list.append(known)?;
            continue;
        }
        let mut block = Block::received(py, block, readers == Readers::None)?;
        if readers == Readers::Subscribers {
            block = block.writable(py)?;
        }
        let block = Bound::new(py, block)?;
        list.append(&block)?;
        if readers == Readers::Sender {
            seen.insert(address, block);
        }
    }
    Ok(list.unbind())
}
