//! Pickling and unpickling the commonest messages without the interpreter.
//!
//! The codec takes only what it knows exactly: built-in data, [classes](classes) that leave their
//! pickling to `object`, [names](names) of classes and functions, [NumPy](numpy)'s arrays and scalars,
//! and [torch](torch)'s tensors. At anything else it *declines* the whole message, having changed
//! nothing, and the package has CPython's pickler do the work. So the codec raises no error of its
//! own, and either side may decline what the other has taken: the bytes are an ordinary pickle.
//!
//! No Python code runs below these frames. That code could change what is being walked, or be a signal
//! handler whose exception we would take for a refusal, and CPython ends a daemon thread by unwinding
//! from within it. So the codec calls only functions that are written in C, and looks names up in the
//! dicts of classes and modules itself. The garbage collector, which runs finalisers, is paused.

mod classes;
mod decode;
#[allow(unsafe_code)]
mod dlpack;
mod encode;
mod encoder;
mod memo;
mod names;
mod numpy;
#[allow(unsafe_code)]
mod objects;
mod output;
mod texts;
mod torch;

use pyo3::prelude::*;
use pyo3::{CastError, CastIntoError};

pub(crate) use classes::Known;
pub(crate) use decode::decode;
pub(crate) use encoder::Encoder;
pub(crate) use objects::{integer_at, untracked};
pub(crate) use torch::know_torch;

/// The message is left to CPython.
struct Declined;

type Attempt<T = ()> = Result<T, Declined>;

/// CPython meets any such error again, and raises it with its own words.
impl From<PyErr> for Declined {
    fn from(_: PyErr) -> Self {
        Self
    }
}

impl From<CastError<'_, '_>> for Declined {
    fn from(_: CastError<'_, '_>) -> Self {
        Self
    }
}

impl From<CastIntoError<'_>> for Declined {
    fn from(_: CastIntoError<'_>) -> Self {
        Self
    }
}

#[inline(always)]
fn require(holds: bool) -> Attempt {
    if holds { Ok(()) } else { Err(Declined) }
}
