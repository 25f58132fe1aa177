//! A tensor with one holder, who may write it.

use std::time::Duration;

use super::layout::Layout;
use super::storage::{Placement, StorageMut, UNHURRIED};
use super::view::{debug_as_shape, shape_methods};
use super::{DType, Element, SharedTensor, Storage, Tensor, TensorError, element};
use crate::shm::{self, WaitFor};
use crate::sys::fork;
use crate::sys::time::Deadline;

/// A contiguous tensor that is being filled. A large one is made in shared memory, so that after
/// [`freeze`](Self::freeze) it is sent without a copy.
///
/// It has one holder. In a child that inherits it through `fork`, its accessors fail.
///
/// ```
/// use pickling_queue::TensorMut;
///
/// let mut image = TensorMut::zeros::<f32>(&[3, 224, 224])?;
/// image.as_mut_slice::<f32>()?.fill(0.5);
/// let image = image.freeze();
/// assert_eq!(image.select(0, 2)?.shape(), [224, 224]);
/// # Ok::<(), pickling_queue::tensor::TensorError>(())
/// ```
///
/// ```compile_fail
/// # use pickling_queue::{PicklingQueue, Tensor, TensorMut};
/// let queue = PicklingQueue::<Tensor>::new().unwrap();
/// queue.put(TensorMut::zeros::<f32>(&[3]).unwrap()); // it must be frozen
/// ```
pub struct TensorMut {
    /// Row-major and contiguous.
    pub(super) layout: Layout,
    storage: StorageMut,
    generation: u32,
}

debug_as_shape!(TensorMut);

impl TensorMut {
    /// A tensor of zeros.
    pub fn zeros<T: Element>(shape: &[usize]) -> Result<Self, TensorError> {
        Self::zeros_of(T::DTYPE, shape)
    }

    /// Like [`zeros`](Self::zeros), for a type that is known only at run time.
    pub fn zeros_of(dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        Self::filled(dtype, shape, |bytes| bytes.fill(0))
    }

    /// A tensor whose elements are valid but arbitrary, which saves a pass over them. Reused
    /// memory still holds what this program's processes last put there.
    pub fn empty<T: Element>(shape: &[usize]) -> Result<Self, TensorError> {
        Self::unfilled(T::DTYPE, shape, UNHURRIED)
    }

    /// Like [`empty`](Self::empty), but at the memory limit it waits up to `timeout` for some
    /// process to drop a tensor.
    pub fn empty_timeout<T: Element>(
        shape: &[usize],
        timeout: Duration,
    ) -> Result<Self, TensorError> {
        Self::unfilled(T::DTYPE, shape, WaitFor::Room(Deadline::after(timeout)))
    }

    /// A copy of `data`, which must fill `shape` exactly, in row-major order.
    pub fn from_slice<T: Element>(data: &[T], shape: &[usize]) -> Result<Self, TensorError> {
        Self::copy_of(T::DTYPE, bytemuck::cast_slice(data), shape)
    }

    pub(super) fn copy_of(
        dtype: DType,
        valid: &[u8],
        shape: &[usize],
    ) -> Result<Self, TensorError> {
        let layout = Layout::row_major(dtype, shape)?.filling(valid.len())?;
        Ok(Self::new(layout, StorageMut::copy_of(valid, Placement::Arena)?))
    }

    fn unfilled(dtype: DType, shape: &[usize], wait: WaitFor) -> Result<Self, TensorError> {
        let layout = Layout::row_major(dtype, shape)?;
        let mut storage = StorageMut::new(layout.byte_len(), Placement::Arena, wait)?;
        if dtype == DType::Bool {
            storage.bytes_mut().fill(0);
        }
        Ok(Self::new(layout, storage))
    }

    /// A tensor whose bytes `fill` writes, and which are checked afterwards.
    pub(super) fn filled(
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Self, TensorError> {
        let layout = Layout::row_major(dtype, shape)?;
        let mut storage = StorageMut::new(layout.byte_len(), Placement::Arena, UNHURRIED)?;
        fill(storage.bytes_mut());
        element::validate(dtype, storage.bytes())?;
        Ok(Self::new(layout, storage))
    }

    pub(super) fn new(layout: Layout, storage: StorageMut) -> Self {
        shm::watch_forks();
        Self { layout, storage, generation: fork::generation() }
    }

    shape_methods!();

    /// The elements, in row-major order.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        element::cast(self.dtype(), self.as_bytes()?)
    }

    /// The elements, in row-major order.
    #[inline]
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T], TensorError> {
        let (dtype, range) = (self.dtype(), self.range()?);
        element::cast_mut(dtype, &mut self.storage.bytes_mut()[range])
    }

    /// The elements' bytes, little-endian.
    #[inline]
    pub fn as_bytes(&self) -> Result<&[u8], TensorError> {
        Ok(&self.storage.bytes()[self.range()?])
    }

    /// The elements' bytes, little-endian. Fails for bools, since most bytes are not one.
    pub fn as_mut_bytes(&mut self) -> Result<&mut [u8], TensorError> {
        if self.dtype() == DType::Bool {
            return Err(TensorError::InvalidBool);
        }
        let range = self.range()?;
        Ok(&mut self.storage.bytes_mut()[range])
    }

    #[inline]
    fn range(&self) -> Result<std::ops::Range<usize>, TensorError> {
        if self.generation != fork::generation() {
            return Err(TensorError::Forked);
        }
        self.layout.contiguous_bytes().ok_or(TensorError::NotContiguous)
    }

    /// Ends the writing, without a copy.
    ///
    /// In a forked child the parent may still be writing, so the result's accessors fail too.
    pub fn freeze(self) -> Tensor {
        let storage = if self.range().is_ok() { self.storage.freeze() } else { Storage::forked() };
        Tensor { layout: self.layout, storage }
    }

    /// Makes the memory writable by every process that it is sent to.
    pub fn share(self) -> Result<SharedTensor, TensorError> {
        self.range()?;
        Ok(SharedTensor { layout: self.layout, storage: self.storage.share()? })
    }
}
