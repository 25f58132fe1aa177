//! The calls that make an array.

use std::marker::PhantomData;

use serde::de::{IgnoredAny, MapAccess};
use serde::{Deserialize, Deserializer};

use super::ARRAY;
use crate::pickle::object::{self, ARGS, STATE};
use crate::tensor::DType;
use crate::tensor::TensorError;
use crate::tensor::error::bad_shape;
use crate::tensor::layout::{Layout, Shape, Strides};

/// A function or class that a pickle calls to make an array.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ArrayMaker {
    /// `numpy.ndarray(shape, dtype, data, offset, strides)`, which is what we write.
    Ndarray,
    /// `_reconstruct(class, (0,), b"b")`, with the state `(1, shape, dtype, is_fortran, data)`.
    Reconstruct,
    /// `_frombuffer(data, dtype, shape, order)`, in protocol 5. NumPy 2.3 may add the axes.
    FromBuffer,
    /// `scalar(dtype, data)`.
    Scalar,
}

/// The parts of an array. The caller chooses what its dtype, data and class are read as.
pub(crate) struct Array<T, D, C> {
    pub dtype: T,
    pub data: D,
    /// The array's class, or `None` if its maker only makes plain arrays.
    #[cfg_attr(not(feature = "files"), allow(dead_code))]
    pub class: Option<C>,
    pub shape: Shape,
    pub arrangement: Arrangement,
}

/// Where an array's elements lie in its data.
pub(crate) enum Arrangement {
    /// The elements fill the data, in row-major order.
    C,
    /// The elements fill the data, in column-major order.
    Fortran,
    /// The elements fill the data. The shape is that in memory, and these are the array's axes within it.
    Permuted(Shape),
    /// The offset and the strides count bytes.
    Strided { offset: usize, strides: Strides },
}

impl ArrayMaker {
    pub(crate) fn named(name: &str) -> Option<Self> {
        if name == ARRAY {
            return Some(Self::Ndarray);
        }
        // NumPy 2 renamed the module.
        match name.strip_prefix("numpy.core.").or_else(|| name.strip_prefix("numpy._core."))? {
            "multiarray._reconstruct" | "_internal._reconstruct" => Some(Self::Reconstruct),
            "numeric._frombuffer" => Some(Self::FromBuffer),
            "multiarray.scalar" => Some(Self::Scalar),
            _ => None,
        }
    }

    /// Reads the rest of an object, whose class has been read and names this maker.
    #[inline]
    pub(crate) fn read<'de, T, D, C, M>(self, mut parts: M) -> Result<Array<T, D, C>, M::Error>
    where
        T: Deserialize<'de>,
        D: Deserialize<'de>,
        C: Deserialize<'de>,
        M: MapAccess<'de>,
    {
        let parts = &mut parts;
        Ok(match self {
            Self::Ndarray => {
                let (shape, dtype, data, offset, strides) = object::part(parts, ARGS, PhantomData)?;
                let arrangement = Arrangement::Strided { offset, strides };
                Array { dtype, data, class: None, shape, arrangement }
            }
            Self::Reconstruct => {
                let ReconstructArgs(class, ..) = object::part(parts, ARGS, PhantomData)?;
                let (IgnoredAny, shape, dtype, Flag(is_fortran), data) =
                    object::part(parts, STATE, PhantomData)?;
                let arrangement = if is_fortran { Arrangement::Fortran } else { Arrangement::C };
                Array { dtype, data, class: Some(class), shape, arrangement }
            }
            Self::FromBuffer => {
                let FromBufferArgs(data, dtype, shape, order, axes) =
                    object::part(parts, ARGS, PhantomData)?;
                let arrangement = match (order, axes) {
                    (_, Some(axes)) => Arrangement::Permuted(axes),
                    ('F', None) => Arrangement::Fortran,
                    _ => Arrangement::C,
                };
                Array { dtype, data, class: None, shape, arrangement }
            }
            Self::Scalar => {
                let (dtype, data) = object::part(parts, ARGS, PhantomData)?;
                Array { dtype, data, class: None, shape: Shape::new(), arrangement: Arrangement::C }
            }
        })
    }
}

#[derive(Deserialize)]
struct ReconstructArgs<C>(C, #[serde(default)] IgnoredAny, #[serde(default)] IgnoredAny);

#[derive(Deserialize)]
struct FromBufferArgs<T, D>(D, T, Shape, char, #[serde(default)] Option<Shape>);

/// A bool, which old files write as a number.
struct Flag(bool);

impl<'de> Deserialize<'de> for Flag {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a bool")]
        enum Spelling {
            Bool(bool),
            Number(u8),
        }
        Ok(Self(match Spelling::deserialize(deserializer)? {
            Spelling::Bool(flag) => flag,
            Spelling::Number(flag) => flag != 0,
        }))
    }
}

impl Arrangement {
    /// Where the elements of an array of this `shape` lie in `data_len` bytes, checked to fit.
    #[inline]
    pub(crate) fn layout(
        &self,
        dtype: DType,
        shape: &[usize],
        data_len: usize,
    ) -> Result<Layout, TensorError> {
        let filling = |shape: &[usize]| Layout::row_major(dtype, shape)?.filling(data_len);
        match self {
            Self::C => filling(shape),
            Self::Fortran => {
                let reversed = Shape::from_iter(shape.iter().rev().copied());
                filling(&reversed)?.permute(&Shape::from_iter((0..shape.len()).rev()))
            }
            Self::Permuted(axes) => filling(shape)?.permute(axes),
            Self::Strided { offset, strides } => {
                let size = dtype.size();
                if offset % size != 0 || strides.iter().any(|stride| stride % size as isize != 0) {
                    return Err(bad_shape!(
                        "an array's offset and strides must be whole elements of {dtype}"
                    ));
                }
                let strides = Strides::from_iter(strides.iter().map(|it| it / size as isize));
                Layout::strided(dtype, shape, &strides, offset / size, data_len)
            }
        }
    }
}
