//! A tensor that every holder may write.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::layout::Layout;
use super::view::{debug_as_shape, shape_methods, view_methods};
use super::{DType, Element, Storage, Tensor, TensorError, TensorMut, element};
use crate::pickle::Memory;
use crate::shm::Lease;

/// A tensor whose memory stays shared and writable wherever it is sent, whatever its size.
///
/// It suits weights that one process updates and others read. Nothing orders their accesses, so
/// getting at the data is `unsafe`; a message on a queue is enough to order two of them.
///
/// Received as a [`Tensor`], or saved outside a queue, it is copied. Either counts as a read.
///
/// ```
/// use pickling_queue::{PicklingQueue, SharedTensor};
///
/// let mut weights = SharedTensor::zeros::<f32>(&[4])?;
/// let queue = PicklingQueue::<SharedTensor>::new()?;
/// queue.put(&weights)?;
/// let elsewhere = queue.get()?;
///
/// // SAFETY: the write is over before the read begins.
/// unsafe {
///     weights.as_mut_slice::<f32>()?[0] = 1.5;
///     assert_eq!(elsewhere.as_slice::<f32>()?[0], 1.5);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct SharedTensor {
    pub(super) layout: Layout,
    /// The storage is not frozen.
    pub(super) storage: Arc<Storage>,
}

debug_as_shape!(SharedTensor);

impl SharedTensor {
    /// A tensor of zeros.
    pub fn zeros<T: Element>(shape: &[usize]) -> Result<Self, TensorError> {
        TensorMut::zeros::<T>(shape)?.share()
    }

    /// A copy of `data`, which must fill `shape` exactly, in row-major order.
    pub fn from_slice<T: Element>(data: &[T], shape: &[usize]) -> Result<Self, TensorError> {
        TensorMut::from_slice(data, shape)?.share()
    }

    shape_methods!();
    view_methods!();

    /// A view of the same elements under another shape. Fails if no strides can give one.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self, TensorError> {
        Ok(self.view(self.layout.reshape(shape)?.ok_or(TensorError::NotContiguous)?))
    }

    /// The address of the first element, for atomic access or for foreign code. It is valid as
    /// long as this tensor is.
    pub fn as_ptr<T: Element>(&self) -> Result<*mut T, TensorError> {
        element::expect::<T>(self.dtype())?;
        Ok(self.storage.as_ptr().cast::<T>().wrapping_add(self.layout.offset()))
    }

    /// The elements in row-major order. Fails unless the tensor is contiguous.
    ///
    /// # Safety
    ///
    /// No thread of any process may write these elements while the slice is in use.
    pub unsafe fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        // SAFETY: the caller rules out writers.
        let bytes = unsafe { &*self.raw_bytes()? };
        element::validate(self.dtype(), bytes)?;
        element::cast(self.dtype(), bytes)
    }

    /// The elements in row-major order. Fails unless the tensor is contiguous.
    ///
    /// # Safety
    ///
    /// No thread of any process may read or write these elements in any other way while the slice
    /// is in use.
    pub unsafe fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T], TensorError> {
        // SAFETY: the caller rules out all other access.
        let bytes = unsafe { &mut *self.raw_bytes()? };
        element::validate(self.dtype(), bytes)?;
        element::cast_mut(self.dtype(), bytes)
    }

    /// A frozen, contiguous copy of the elements as they are now.
    ///
    /// # Safety
    ///
    /// No thread of any process may write these elements during the call.
    pub unsafe fn snapshot(&self) -> Result<Tensor, TensorError> {
        self.copy()
    }

    /// The words of a block that all its holders may write. Nothing for any other block.
    pub(crate) fn of_words(lease: Lease) -> Option<Self> {
        let layout = Layout::row_major(DType::U64, &[lease.len() / size_of::<u64>()]).ok()?;
        lease.is_writable().then(|| Self { layout, storage: Storage::leased(lease) })
    }

    /// The block that it lies in, unless that is a named segment.
    pub(crate) fn lease(&self) -> Option<&Lease> {
        self.storage.lease()
    }

    /// All of the storage, for a tensor that this crate made and reads in no other way.
    #[inline]
    pub(crate) fn atomics(&self) -> &[AtomicU64] {
        let len = self.storage.len() / size_of::<u64>();
        // SAFETY: storage is aligned and lasts as long as `self`, and any holder may write it.
        unsafe { std::slice::from_raw_parts(self.storage.as_ptr().cast(), len) }
    }

    pub(super) fn copy(&self) -> Result<Tensor, TensorError> {
        let gather = |out: &mut [u8]| self.layout.gather(self.storage.bytes(), out);
        Ok(TensorMut::filled(self.dtype(), self.shape(), gather)?.freeze())
    }

    /// The view's bytes. Another holder may see them as another type, so bools need checking.
    fn raw_bytes(&self) -> Result<*mut [u8], TensorError> {
        let range = self.layout.contiguous_bytes().ok_or(TensorError::NotContiguous)?;
        let start = self.storage.as_ptr().wrapping_add(range.start);
        Ok(std::ptr::slice_from_raw_parts_mut(start, range.len()))
    }
}
