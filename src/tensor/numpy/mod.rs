//! NumPy's pickle forms. This is their one reader, for messages, files and the Python package.
//!
//! [`array`](mod@array) knows the calls that make an array, and [`dtype`] the ways to spell its
//! type. Both read through serde, so that a message becomes a tensor with no step between. A file's
//! arrays lie in a [`Value`](crate::pickle::Value), and `values` points the same code at those.
//!
//! A tensor is written as `numpy.ndarray(shape, dtype, buffer, offset, strides)`. Unlike the forms
//! that NumPy writes, that one keeps a view on a shared buffer, and has never changed its name.

mod array;
mod dtype;
#[cfg(feature = "files")]
pub(crate) mod values;

use serde::ser::SerializeTuple;
use serde::{Serialize, Serializer};

pub(crate) use array::{Arrangement, Array, ArrayMaker};
pub(crate) use dtype::NumpyType;
pub(super) use dtype::OtherType;

use super::layout::{Layout, Strides};
use crate::pickle::object::{AnyBuffer, Call};

/// The class that a tensor is written as a call of.
pub(crate) const ARRAY: &str = "numpy.ndarray";

pub(super) fn write<D: Serialize, S: Serializer>(
    layout: &Layout,
    data: &D,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let (dtype, size) = (layout.dtype(), layout.dtype().size());
    let strides: Strides = layout.strides().iter().map(|stride| stride * size as isize).collect();
    let dtype = NumpyType::of(dtype);
    let args =
        (Tuple(layout.shape()), dtype, AnyBuffer(data), layout.offset() * size, Tuple(&strides));
    Call { name: ARRAY, args: &args, state: None::<&()> }.serialize(serializer)
}

struct Tuple<'a, T>(&'a [T]);

impl<T: Serialize> Serialize for Tuple<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut tuple = serializer.serialize_tuple(self.0.len())?;
        self.0.iter().try_for_each(|item| tuple.serialize_element(item))?;
        tuple.end()
    }
}
