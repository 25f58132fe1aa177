//! A tensor that nobody can write.

use std::sync::Arc;

use super::error::bad_shape;
use super::layout::Layout;
use super::view::{debug_as_shape, shape_methods, view_methods};
use super::{DType, Element, Storage, TensorError, TensorMut, element};
use crate::pickle::Memory;

/// An immutable, strided view of shared storage. Cloning it copies no elements, and neither does
/// sending it, from 8 KiB of storage up.
///
/// A view keeps its whole storage alive, and takes all of it along when it is saved. Use
/// [`compact`](Self::compact) to keep only a small part of a large tensor.
///
/// It pickles as a NumPy array, and NumPy's pickles read as one. In other formats it is the struct
/// `{dtype, shape, strides, offset, data}`.
///
/// ```
/// use pickling_queue::Tensor;
///
/// let matrix = Tensor::from_slice(&[1, 2, 3, 4, 5, 6], &[2, 3])?;
/// let transposed = matrix.permute(&[1, 0])?;
/// assert!(transposed.shares_storage(&matrix));
/// assert_eq!(transposed.to_vec::<i32>()?, [1, 4, 2, 5, 3, 6]);
/// # Ok::<(), pickling_queue::tensor::TensorError>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(super) layout: Layout,
    /// Frozen.
    pub(super) storage: Arc<Storage>,
}

debug_as_shape!(Tensor);

impl Tensor {
    /// The bytes that every storage's start is a multiple of. From 4 KiB up, that is 64 too. A view's
    /// first element is aligned only for its dtype.
    pub const ALIGNMENT: usize = 16;

    /// A copy of `data`, which must fill `shape` exactly, in row-major order.
    pub fn from_slice<T: Element>(data: &[T], shape: &[usize]) -> Result<Self, TensorError> {
        Ok(TensorMut::from_slice(data, shape)?.freeze())
    }

    /// Like [`from_slice`](Self::from_slice), from the little-endian bytes of the elements.
    pub fn from_bytes(dtype: DType, bytes: &[u8], shape: &[usize]) -> Result<Self, TensorError> {
        element::validate(dtype, bytes)?;
        Ok(TensorMut::copy_of(dtype, bytes, shape)?.freeze())
    }

    shape_methods!();
    view_methods!();

    /// The same elements under another shape. It is a view unless no strides can give one.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self, TensorError> {
        match self.layout.reshape(shape)? {
            Some(layout) => Ok(self.view(layout)),
            None => self.contiguous()?.reshape(shape),
        }
    }

    /// The elements in row-major order. Fails unless the tensor is contiguous.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        element::cast(self.dtype(), self.as_bytes()?)
    }

    /// The elements' bytes, little-endian. Fails unless the tensor is contiguous.
    #[inline]
    pub fn as_bytes(&self) -> Result<&[u8], TensorError> {
        let range = self.layout.contiguous_bytes().ok_or(TensorError::NotContiguous)?;
        Ok(&self.storage.readable()?[range])
    }

    /// Where the first element lies, for a library that takes a pointer with a shape and
    /// [strides](Self::strides). It is valid while this tensor or a clone lives. Nothing may be
    /// written through it, since other processes may be reading.
    pub fn as_ptr(&self) -> Result<*const u8, TensorError> {
        Ok(self
            .storage
            .readable()?
            .as_ptr()
            .wrapping_add(self.layout.offset() * self.dtype().size()))
    }

    /// A copy of the elements in row-major order, whatever the strides.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>, TensorError> {
        element::expect::<T>(self.dtype())?;
        let storage = self.storage.readable()?;
        element::collect(self.len(), |out| self.layout.gather(storage, out))
    }

    /// This tensor if it is contiguous, and otherwise a copy that is.
    pub fn contiguous(&self) -> Result<Self, TensorError> {
        if self.is_contiguous() { Ok(self.clone()) } else { Ok(self.copy()?.freeze()) }
    }

    /// This tensor if it is contiguous and covers all of its storage, and otherwise a copy.
    pub fn compact(&self) -> Result<Self, TensorError> {
        let whole = self.layout.contiguous_bytes() == Some(0..self.storage.bytes().len());
        if whole { Ok(self.clone()) } else { Ok(self.copy()?.freeze()) }
    }

    /// Makes the tensor writable. It is copied if it is strided, or if anything else holds its
    /// storage: a clone, a view, an unread message or another process.
    pub fn into_mut(self) -> Result<TensorMut, TensorError> {
        if !self.is_contiguous() {
            return self.copy();
        }
        match self.storage.thaw() {
            Ok(storage) => Ok(TensorMut::new(self.layout, storage)),
            Err(storage) => Self { storage, ..self }.copy(),
        }
    }

    /// Joins tensors of one type and shape along a new first axis, with one copy of each.
    pub(crate) fn stack(parts: &[Self]) -> Result<Self, TensorError> {
        let Some(first) = parts.first() else { return Self::from_slice::<f32>(&[], &[0]) };
        let is_like = |part: &Self| (part.dtype(), part.shape()) == (first.dtype(), first.shape());
        if let Some(odd) = parts.iter().find(|part| !is_like(part)) {
            return Err(bad_shape!("cannot stack {odd:?} on {first:?}"));
        }
        let storages = parts.iter().map(|part| part.storage.readable());
        let storages = storages.collect::<Result<Vec<_>, _>>()?;
        let fill = |out: &mut [u8]| {
            let rows = out.chunks_exact_mut(first.layout.byte_len().max(1));
            for ((row, part), storage) in rows.zip(parts).zip(storages) {
                part.layout.gather(storage, row);
            }
        };
        Ok(TensorMut::filled(first.dtype(), &[&[parts.len()], first.shape()].concat(), fill)?
            .freeze())
    }

    /// Like [`stack`](Self::stack), for tensors that differ in their first axis alone. Each is made as
    /// long as the longest with the one element of the tensor beside it.
    pub(crate) fn stack_padded(parts: &[(&Self, &Self)]) -> Result<Self, TensorError> {
        let longest = parts.iter().map(|(part, _)| *part).max_by_key(|part| part.shape().first());
        let Some(longest) = longest else { return Self::from_slice::<f32>(&[], &[0, 0]) };
        let mut sources = Vec::new();
        for (part, padding) in parts {
            let is_like =
                part.shape().get(1..).is_some_and(|rest| Some(rest) == longest.shape().get(1..));
            if !is_like
                || [part.dtype(), padding.dtype()] != [longest.dtype(); 2]
                || padding.len() != 1
            {
                return Err(bad_shape!("cannot pad {part:?} with {padding:?} to {longest:?}"));
            }
            sources.push((&part.layout, part.storage.readable()?, padding.as_bytes()?));
        }
        let fill = |out: &mut [u8]| {
            let rows = out.chunks_exact_mut(longest.layout.byte_len().max(1));
            for (row, (layout, storage, padding)) in rows.zip(sources) {
                let (own, rest) = row.split_at_mut(layout.byte_len());
                layout.gather(storage, own);
                rest.chunks_exact_mut(padding.len()).for_each(|it| it.copy_from_slice(padding));
            }
        };
        let shape = [&[parts.len()], longest.shape()].concat();
        Ok(TensorMut::filled(longest.dtype(), &shape, fill)?.freeze())
    }

    fn copy(&self) -> Result<TensorMut, TensorError> {
        let storage = self.storage.readable()?;
        TensorMut::filled(self.dtype(), self.shape(), |out| self.layout.gather(storage, out))
    }
}

/// Tensors are equal if their dtypes, shapes and elements' bits are, whatever their strides.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        if (self.dtype(), self.shape()) != (other.dtype(), other.shape()) {
            return false;
        }
        if let (Ok(ours), Ok(theirs)) = (self.as_bytes(), other.as_bytes()) {
            return ours == theirs;
        }
        if self.storage.readable().and(other.storage.readable()).is_err() {
            return self.shares_storage(other);
        }
        // Part by part, so that comparing needs no memory in proportion to the tensors.
        let mut parts = vec![(self.layout.clone(), other.layout.clone())];
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        while let Some((a, b)) = parts.pop() {
            if let (Some([a0, a1]), Some([b0, b1])) = (a.halves(), b.halves()) {
                parts.extend([(a1, b1), (a0, b0)]);
                continue;
            }
            for (layout, tensor, out) in [(a, self, &mut ours), (b, other, &mut theirs)] {
                out.resize(layout.byte_len(), 0);
                layout.gather(tensor.storage.bytes(), out);
            }
            if ours != theirs {
                return false;
            }
        }
        true
    }
}

impl Eq for Tensor {}

impl Layout {
    /// The two halves of a view that is too large to gather at once.
    fn halves(&self) -> Option<[Self; 2]> {
        let axis = self.shape().iter().position(|&len| len > 1).filter(|_| self.len() > 1 << 14)?;
        let middle = self.shape()[axis] / 2;
        Some([self.slice(axis, ..middle, 1).ok()?, self.slice(axis, middle.., 1).ok()?])
    }
}
