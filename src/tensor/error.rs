//! Why a tensor could not be made, viewed or accessed.

use super::DType;
use crate::shm::MemoryError;

/// An operation on a tensor failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TensorError {
    /// The elements were asked for as another type.
    #[error("the tensor holds {held}, not {asked}")]
    #[non_exhaustive]
    WrongType {
        /// The tensor's type.
        held: DType,
        /// The type asked for.
        asked: DType,
    },
    /// A strided view was asked for as a slice.
    #[error("the tensor is not contiguous; call contiguous() or to_vec() for a copy that is")]
    NotContiguous,
    /// A shape, axis or range does not fit.
    #[error("{0}")]
    Shape(String),
    /// An element has no value in the type that it was to be cast to.
    #[error("cannot cast {value} to {to}")]
    #[non_exhaustive]
    Cast {
        /// The element, as text.
        value: String,
        /// The type asked for.
        to: DType,
    },
    /// Bytes other than 0 and 1 were offered as bools.
    #[error("a tensor of bools may hold only the bytes 0 and 1")]
    InvalidBool,
    /// A [`TensorMut`](super::TensorMut) was used in a child that inherited it through `fork`.
    #[error("this TensorMut belongs to the process that forked this one; freeze it before forking")]
    Forked,
    /// A named segment could not be created or opened.
    #[cfg(feature = "named-segments")]
    #[error("cannot use the shared-memory segment {name:?}: {cause}")]
    #[non_exhaustive]
    Segment {
        /// The segment's name.
        name: String,
        /// What the system said.
        cause: std::io::Error,
    },
    /// Shared memory could not be had.
    #[error(transparent)]
    Memory(#[from] MemoryError),
}

macro_rules! bad_shape {
    ($($message:tt)+) => { $crate::tensor::TensorError::Shape(format!($($message)+)) };
}
pub(super) use bad_shape;
