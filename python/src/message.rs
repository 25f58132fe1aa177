//! Messages as the package has them.
//!
//! A short pickle that refers to nothing is `bytes`. Any other goes in as
//! `(parts of the pickle, blocks, descriptors)`, and comes out as
//! `(pickle, blocks, descriptors, whether its blocks are given up)`. One that is given back to its channel may
//! also be `[the object that it was decoded to]`.

use std::collections::HashMap;

use pickling_queue::__binding::{
    self as core, Deadline, MAX_INLINE, Message, Messages, Pickle, Readers,
};
use pyo3::IntoPyObjectExt;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::block::{self, Block};
use crate::copy::bytes_of;
use crate::descriptor::Descriptor;
use crate::error::Failure;

type Parts<'py> = (Vec<Bound<'py, PyAny>>, Bound<'py, PyList>, Vec<Bound<'py, Descriptor>>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Ordinary,
    /// It does not wait for room.
    Urgent,
    /// It may be sent again, so its receiver must leave its blocks as they are.
    Kept,
}

/// Adds `message` to `messages`, and takes its blocks and descriptors from it.
#[inline]
pub(crate) fn push(
    messages: &mut Messages,
    channel: &core::Channel,
    message: &Bound<'_, PyAny>,
    deadline: Deadline,
    kind: Kind,
) -> PyResult<()> {
    let py = message.py();
    let joined;
    let (mut blocks, mut descriptors) = (Vec::new(), Vec::new());
    let pickle = if let Ok(bytes) = message.cast_exact::<PyBytes>() {
        place(py, channel, &[bytes.as_bytes()], deadline)?
            .unwrap_or(Pickle::Inline(bytes.as_bytes()))
    } else {
        let (parts, held, attached): Parts<'_> = message.extract()?;
        for block in held.iter() {
            blocks.push(
                block.cast::<Block>()?.get().in_arena()?.duplicate().map_err(Failure::raise)?,
            );
        }
        // A receiver in Rust may write what nobody else holds.
        held.del_slice(0, held.len())?;
        for descriptor in attached {
            descriptors.push(descriptor.try_borrow_mut()?.take()?);
        }
        let exports = parts.iter().map(PyUntypedBuffer::get).collect::<PyResult<Vec<_>>>()?;
        let parts = exports.iter().map(bytes_of).collect::<PyResult<Vec<_>>>()?;
        match place(py, channel, &parts, deadline)? {
            Some(spilled) => spilled,
            None => {
                joined = parts.concat();
                Pickle::Inline(&joined)
            }
        }
    };
    let readers =
        if kind == Kind::Kept && !blocks.is_empty() { Readers::Sender } else { Readers::None };
    let message = Message { pickle, blocks, descriptors, readers };
    messages.push(channel, message, kind == Kind::Urgent).map_err(Failure::raise)
}

/// Copies a pickle into a block, if it is too long for a ticket.
#[inline]
fn place(
    py: Python<'_>,
    channel: &core::Channel,
    parts: &[&[u8]],
    deadline: Deadline,
) -> PyResult<Option<Pickle<'static>>> {
    let len = parts.iter().map(|part| part.len()).sum();
    if len <= MAX_INLINE {
        return Ok(None);
    }
    let fill = |mut rest: &mut [u8]| {
        for part in parts {
            let (here, after) = rest.split_at_mut(part.len());
            here.copy_from_slice(part);
            rest = after;
        }
    };
    let block = block::allocate(py, len, deadline, |turn| channel.allocate(len, turn, fill))?;
    Ok(Some(Pickle::Spilled(block)))
}

#[inline]
pub(crate) fn pop<'py>(
    py: Python<'py>,
    messages: &mut Messages,
) -> Option<PyResult<Bound<'py, PyAny>>> {
    messages.pop().map(|message| to_python(py, message))
}

#[inline]
pub(crate) fn to_python<'py>(py: Python<'py>, message: Message<'_>) -> PyResult<Bound<'py, PyAny>> {
    let Message { pickle, blocks, descriptors, readers } = message;
    let given = readers != Readers::Sender;
    let pickle = match pickle {
        Pickle::Inline(bytes) if given && blocks.is_empty() && descriptors.is_empty() => {
            return Ok(PyBytes::new(py, bytes).into_any());
        }
        Pickle::Inline(bytes) => PyBytes::new(py, bytes).into_any(),
        Pickle::Spilled(block) => Block::passing(block).into_bound_py_any(py)?,
    };
    let (list, mut seen) = (PyList::empty(py), HashMap::<usize, Bound<'py, Block>>::new());
    for block in blocks {
        let address = block.memory().addr();
        // Rust names a block once for each view of it. One hold on it can be the only one.
        match seen.get(&address) {
            Some(known) => list.append(known)?,
            None => {
                let mut block = Block::received(py, block, readers == Readers::None)?;
                if readers == Readers::Subscribers {
                    block = block.writable(py)?;
                }
                let block = Bound::new(py, block)?;
                list.append(&block)?;
                if !given {
                    seen.insert(address, block);
                }
            }
        }
    }
    let descriptors: Vec<Descriptor> = descriptors.into_iter().map(Into::into).collect();
    (pickle, list, descriptors, given).into_bound_py_any(py)
}
