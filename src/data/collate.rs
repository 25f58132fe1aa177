//! Turning samples into a batch.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Result;
use crate::pickle::Value;
use crate::tensor::{Element, Tensor, TensorMut};

/// A sample that can be put in a batch with others.
///
/// | Sample | Batch |
/// | --- | --- |
/// | `Tensor`; a `Vec` or an array of [`Element`]s | A tensor with one more axis |
/// | A number or a `bool` | A tensor with one axis. A `usize` is an `i64`, as torch wants labels |
/// | A tuple, or a `BTreeMap` | The same, of its parts' batches |
/// | `String`, `PathBuf`, [`Value`], [`Listed<T>`] | A `Vec` |
/// | A struct inside [`collate!`](crate::collate) | A struct of its fields' batches |
/// | [`Padded`](super::Padded) | A [`PaddedBatch`](super::PaddedBatch) |
/// | An `Option` | An [`Optional`](super::Optional) |
/// | A `Vec` of anything but numbers | A [`Ragged`](super::Ragged) |
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a sample, since there is no way to join several in a batch",
    label = "this needs `Collate`",
    note = "define a struct inside `pickling_queue::collate!`, or wrap any serde type in `data::Listed`"
)]
pub trait Collate: Sized + 'static {
    /// What a worker sends.
    type Batch: Serialize + DeserializeOwned + Send + 'static;

    /// How this sample differs from `other`, if the two cannot be in one batch. The loader uses
    /// this to name the odd one out.
    fn mismatch(&self, _other: &Self) -> Option<String> {
        None
    }

    /// Joins samples, of which there is at least one, and among which there is no mismatch.
    fn collate(samples: Vec<Self>) -> Result<Self::Batch>;
}

/// A part of a sample that is not stacked, such as an image's boxes. Its batch is a `Vec<T>`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Listed<T>(pub T);

impl<T: Serialize + DeserializeOwned + Send + 'static> Collate for Listed<T> {
    type Batch = Vec<T>;

    fn collate(samples: Vec<Self>) -> Result<Vec<T>> {
        Ok(samples.into_iter().map(|sample| sample.0).collect())
    }
}

macro_rules! listed {
    ($($type:ty),+) => {$(
        impl Collate for $type {
            type Batch = Vec<Self>;

            fn collate(samples: Vec<Self>) -> Result<Vec<Self>> {
                Ok(samples)
            }
        }
    )+};
}

listed!(String, PathBuf, Value);

pub(super) fn differs<T: PartialEq + Debug>(what: &str, ours: T, theirs: T) -> Option<String> {
    (ours != theirs).then(|| format!("its {what} is {ours:?}, and the batch's is {theirs:?}"))
}

impl Collate for Tensor {
    type Batch = Self;

    fn mismatch(&self, other: &Self) -> Option<String> {
        differs("shape", self.shape(), other.shape())
            .or_else(|| differs("dtype", self.dtype().name(), other.dtype().name()))
    }

    fn collate(samples: Vec<Self>) -> Result<Self> {
        Ok(Self::stack(&samples)?)
    }
}

impl<T: Element> Collate for T {
    type Batch = Tensor;

    fn collate(samples: Vec<T>) -> Result<Tensor> {
        Ok(Tensor::from_slice(&samples, &[samples.len()])?)
    }
}

impl Collate for usize {
    type Batch = Tensor;

    fn collate(samples: Vec<Self>) -> Result<Tensor> {
        i64::collate(samples.into_iter().map(i64::try_from).collect::<Result<_, _>>()?)
    }
}

impl<T: Element, const N: usize> Collate for [T; N] {
    type Batch = Tensor;

    fn collate(samples: Vec<Self>) -> Result<Tensor> {
        Ok(Tensor::from_slice(samples.as_flattened(), &[samples.len(), N])?)
    }
}

/// What a `Vec` in a sample may hold. [`collate!`](crate::collate) implements it for a struct.
#[doc(hidden)]
pub trait VecItem: Sized + 'static {
    type Rows: Serialize + DeserializeOwned + Send + 'static;

    fn row_mismatch(row: &[Self], other: &[Self]) -> Option<String>;

    fn collate_rows(rows: Vec<Vec<Self>>) -> Result<Self::Rows>;
}

impl<T: VecItem> Collate for Vec<T> {
    type Batch = T::Rows;

    fn mismatch(&self, other: &Self) -> Option<String> {
        T::row_mismatch(self, other)
    }

    fn collate(samples: Vec<Self>) -> Result<T::Rows> {
        T::collate_rows(samples)
    }
}

impl<T: Element> VecItem for T {
    type Rows = Tensor;

    fn row_mismatch(row: &[T], other: &[T]) -> Option<String> {
        differs("length", row.len(), other.len())
    }

    fn collate_rows(samples: Vec<Vec<T>>) -> Result<Tensor> {
        let len = samples.first().map_or(0, Vec::len);
        check_alike(&samples)?;
        let mut batch = TensorMut::empty::<T>(&[samples.len(), len])?;
        let rows = batch.as_mut_slice()?.chunks_exact_mut(len.max(1));
        rows.zip(&samples).for_each(|(row, sample)| row.copy_from_slice(sample));
        Ok(batch.freeze())
    }
}

impl VecItem for usize {
    type Rows = Tensor;

    fn row_mismatch(row: &[Self], other: &[Self]) -> Option<String> {
        differs("length", row.len(), other.len())
    }

    fn collate_rows(rows: Vec<Vec<Self>>) -> Result<Tensor> {
        let signed = |row: Vec<Self>| row.into_iter().map(i64::try_from).collect();
        i64::collate_rows(rows.into_iter().map(signed).collect::<Result<_, _>>()?)
    }
}

pub(super) fn check_alike<T: Collate>(samples: &[T]) -> Result<()> {
    samples
        .iter()
        .find_map(|sample| sample.mismatch(&samples[0]))
        .map_or(Ok(()), |why| Err(why.into()))
}

impl<K, V> Collate for BTreeMap<K, V>
where
    K: Ord + Debug + Serialize + DeserializeOwned + Send + 'static,
    V: Collate,
{
    type Batch = BTreeMap<K, V::Batch>;

    fn mismatch(&self, other: &Self) -> Option<String> {
        if !self.keys().eq(other.keys()) {
            return differs(
                "list of keys",
                Vec::from_iter(self.keys()),
                Vec::from_iter(other.keys()),
            );
        }
        let mut pairs = self.iter().zip(other.values());
        pairs.find_map(|((key, ours), theirs)| {
            Some(format!("under {key:?}, {}", ours.mismatch(theirs)?))
        })
    }

    fn collate(samples: Vec<Self>) -> Result<Self::Batch> {
        let mut columns = BTreeMap::<K, Vec<V>>::new();
        for (key, value) in samples.into_iter().flatten() {
            columns.entry(key).or_default().push(value);
        }
        columns.into_iter().map(|(key, column)| Ok((key, V::collate(column)?))).collect()
    }
}

macro_rules! tuples {
    ($(($($part:ident $index:tt),+))+) => {$(
        impl<$($part: Collate),+> Collate for ($($part,)+) {
            type Batch = ($($part::Batch,)+);

            fn mismatch(&self, other: &Self) -> Option<String> {
                $(if let Some(why) = self.$index.mismatch(&other.$index) {
                    return Some(format!("in part {}, {why}", $index));
                })+
                None
            }

            fn collate(samples: Vec<Self>) -> Result<Self::Batch> {
                let columns: ($(Vec<$part>,)+) = samples.into_iter().collect();
                Ok(($($part::collate(columns.$index)?,)+))
            }
        }

        crate::__ragged!(impl<$($part: Collate),+> for ($($part,)+));
    )+};
}

tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
