//! Batches of samples that differ in length, or lack a part.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::collate::{VecItem, check_alike, differs};
use super::{Collate, Result};
use crate::pickle::Value;
use crate::tensor::{Element, Tensor, TensorError, TensorMut};

/// The batch of a part that some samples lack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Optional<B> {
    /// The batch of those that have it, if any does.
    pub values: Option<B>,
    /// For each sample, a `bool` that says whether it does.
    pub present: Tensor,
}

impl<T: Collate> Collate for Option<T> {
    type Batch = Optional<T::Batch>;

    fn mismatch(&self, other: &Self) -> Option<String> {
        self.as_ref()?.mismatch(other.as_ref()?)
    }

    fn collate(samples: Vec<Self>) -> Result<Self::Batch> {
        let present = bool::collate(samples.iter().map(Option::is_some).collect())?;
        Ok(Optional { values: collate_any(samples.into_iter().flatten().collect())?, present })
    }
}

/// The batch of lists of any lengths, such as each image's objects.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ragged<B> {
    /// The batch of all their items, end to end, if there are any.
    pub values: Option<B>,
    /// For each sample, an `i64` that says how many are its own.
    pub lengths: Tensor,
}

impl<B> Ragged<B> {
    #[doc(hidden)]
    pub fn __of<T: Collate<Batch = B>>(rows: Vec<Vec<T>>) -> Result<Self> {
        let lengths = usize::collate(rows.iter().map(Vec::len).collect())?;
        Ok(Self { values: collate_any(rows.into_iter().flatten().collect())?, lengths })
    }
}

/// The loader's check misses a mismatch between two samples if it compares both with an empty one.
fn collate_any<T: Collate>(items: Vec<T>) -> Result<Option<T::Batch>> {
    check_alike(&items)?;
    (!items.is_empty()).then(|| T::collate(items)).transpose()
}

/// Makes a `Vec` of some type collate as a [`Ragged`].
#[doc(hidden)]
#[macro_export]
macro_rules! __ragged {
    (impl<$($parameter:ident: $bound:path),*> for $type:ty) => {
        impl<$($parameter: $bound),*> $crate::data::VecItem for $type {
            type Rows = $crate::data::Ragged<<Self as $crate::data::Collate>::Batch>;

            fn row_mismatch(row: &[Self], other: &[Self]) -> ::std::option::Option<::std::string::String> {
                let model = other.first()?;
                row.iter().find_map(|item| $crate::data::Collate::mismatch(item, model))
            }

            fn collate_rows(rows: ::std::vec::Vec<::std::vec::Vec<Self>>) -> $crate::data::Result<Self::Rows> {
                $crate::data::Ragged::__of(rows)
            }
        }
    };
}

__ragged!(impl<> for Tensor);
__ragged!(impl<> for Padded);
__ragged!(impl<> for String);
__ragged!(impl<> for PathBuf);
__ragged!(impl<> for Value);
__ragged!(impl<T: Collate> for Option<T>);
__ragged!(impl<T: VecItem> for Vec<T>);

impl<T: Element, const N: usize> VecItem for [T; N] {
    type Rows = Ragged<Tensor>;

    fn row_mismatch(_: &[Self], _: &[Self]) -> Option<String> {
        None
    }

    fn collate_rows(rows: Vec<Vec<Self>>) -> Result<Self::Rows> {
        Ragged::__of(rows)
    }
}

/// A sequence that is padded at its end, to the longest of its batch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Padded {
    sequence: Tensor,
    /// The value to pad with, as a tensor with no axes.
    padding: Tensor,
}

impl Padded {
    /// A sequence of numbers, such as tokens.
    pub fn new<T: Element>(sequence: &[T], padding: T) -> Result<Self, TensorError> {
        Self::tensor(Tensor::from_slice(sequence, &[sequence.len()])?, padding)
    }

    /// A tensor whose first axis is the sequence, such as frames of audio.
    pub fn tensor<T: Element>(sequence: Tensor, padding: T) -> Result<Self, TensorError> {
        if sequence.dtype() != T::DTYPE {
            return Err(TensorError::WrongType { held: sequence.dtype(), asked: T::DTYPE });
        }
        sequence.slice(0, ..)?;
        Ok(Self { sequence, padding: Tensor::from_slice(&[padding], &[])? })
    }
}

/// The batch of [`Padded`] sequences.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PaddedBatch {
    /// Samples, by the longest length, by any other axes.
    pub values: Tensor,
    /// For each sample, an `i64` that is its length.
    pub lengths: Tensor,
}

impl PaddedBatch {
    /// Samples by the longest length: a `bool` that is false where there is padding.
    pub fn mask(&self) -> Result<Tensor, TensorError> {
        let (lengths, longest) =
            (self.lengths.as_slice::<i64>()?, self.values.shape().get(1).map_or(0, |&it| it));
        let mut mask = TensorMut::zeros::<bool>(&[lengths.len(), longest])?;
        for (row, &len) in mask.as_mut_slice()?.chunks_exact_mut(longest.max(1)).zip(lengths) {
            row[..longest.min(len as usize)].fill(true);
        }
        Ok(mask.freeze())
    }
}

impl Collate for Padded {
    type Batch = PaddedBatch;

    fn mismatch(&self, other: &Self) -> Option<String> {
        let (ours, theirs) = (&self.sequence, &other.sequence);
        differs("shape after the first axis", ours.shape().get(1..), theirs.shape().get(1..))
            .or_else(|| differs("dtype", ours.dtype().name(), theirs.dtype().name()))
    }

    fn collate(samples: Vec<Self>) -> Result<PaddedBatch> {
        check_alike(&samples)?;
        let parts = Vec::from_iter(samples.iter().map(|it| (&it.sequence, &it.padding)));
        let values = Tensor::stack_padded(&parts)?;
        let lengths = usize::collate(samples.iter().map(|it| it.sequence.shape()[0]).collect())?;
        Ok(PaddedBatch { values, lengths })
    }
}
