//! Where a tensor's elements lie in its storage, with the one check for all shapes.

use std::ops::{Bound, Range, RangeBounds};

use smallvec::SmallVec;

use super::error::bad_shape;
use super::{DType, ElementType, TensorError};

/// As in NumPy.
const MAX_AXES: usize = 64;

pub(crate) type Shape = SmallVec<[usize; 4]>;
pub(crate) type Strides = SmallVec<[isize; 4]>;

/// A view whose every element is known to lie inside its storage. It counts in elements.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    dtype: DType,
    shape: Shape,
    strides: Strides,
    offset: usize,
}

impl Layout {
    /// Row-major from the start of a storage that is just large enough.
    pub(super) fn row_major(dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        if shape.len() > MAX_AXES {
            return Err(bad_shape!("a tensor may have {MAX_AXES} axes, not {}", shape.len()));
        }
        let mut strides = Strides::from_elem(0, shape.len());
        let mut stride = 1isize;
        // An empty axis counts as one, so that no part of any shape can overflow.
        for (slot, &len) in strides.iter_mut().zip(shape).rev() {
            *slot = stride;
            stride = isize::try_from(len.max(1))
                .ok()
                .and_then(|len| stride.checked_mul(len))
                .filter(|elements| elements.checked_mul(dtype.size() as isize).is_some())
                .ok_or_else(|| {
                    bad_shape!("the size of a {dtype} tensor of shape {shape:?} overflows")
                })?;
        }
        Ok(Self { dtype, shape: shape.into(), strides, offset: 0 })
    }

    /// Any view, checked against a storage of `storage` bytes.
    pub(super) fn strided(
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
        offset: usize,
        storage: usize,
    ) -> Result<Self, TensorError> {
        let mut layout = Self::row_major(dtype, shape)?;
        if strides.len() != shape.len() {
            return Err(bad_shape!("shape {shape:?} does not go with {} strides", strides.len()));
        }
        if layout.len() == 0 {
            return Ok(layout);
        }
        let (mut first, mut last) = (offset as i128, offset as i128);
        for ((slot, &len), &stride) in layout.strides.iter_mut().zip(shape).zip(strides) {
            *(if stride < 0 { &mut first } else { &mut last }) +=
                (len as i128 - 1) * stride as i128;
            // The stride of an axis of one is never used, so it may be anything.
            *slot = if len == 1 { *slot } else { stride };
        }
        let available = storage / dtype.size();
        if first < 0 || last >= available as i128 {
            return Err(bad_shape!(
                "shape {shape:?} with strides {strides:?} and offset {offset} reaches past a \
                 storage of {available} elements"
            ));
        }
        Ok(Self { offset, ..layout })
    }

    /// Fails unless a row-major layout takes exactly `bytes`.
    pub(super) fn filling(self, bytes: usize) -> Result<Self, TensorError> {
        let (shape, size) = (&self.shape, self.dtype.size());
        match self.len() {
            needed if needed * size == bytes => Ok(self),
            needed => {
                let given = bytes as f64 / size as f64;
                Err(bad_shape!("shape {shape:?} needs {needed} elements, but there are {given}"))
            }
        }
    }

    pub(super) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn strides(&self) -> &[isize] {
        &self.strides
    }

    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn byte_len(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// The axes that have more than one element, each with its stride.
    fn long_axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).filter(|(len, _)| *len != 1)
    }

    /// The same elements in as few axes as will do, innermost first.
    fn merged(&self) -> SmallVec<[(usize, isize); 4]> {
        let mut merged = SmallVec::<[(usize, isize); 4]>::new();
        for (len, stride) in self.long_axes().rev() {
            match merged.last_mut() {
                Some((inner, step)) if step.checked_mul(*inner as isize) == Some(stride) => {
                    *inner *= len
                }
                _ => merged.push((len, stride)),
            }
        }
        merged
    }

    /// The bytes that the view covers, if it is row-major with no gaps.
    #[inline]
    pub(super) fn contiguous_bytes(&self) -> Option<Range<usize>> {
        let next = |elements: usize, (len, stride)| {
            (stride == elements as isize).then_some(elements * len)
        };
        let len =
            if self.shape.contains(&0) { 0 } else { self.long_axes().rev().try_fold(1, next)? };
        Some(self.offset * self.dtype.size()..(self.offset + len) * self.dtype.size())
    }

    /// The lowest element that the view reaches.
    #[cfg(feature = "ndarray-0_17")]
    pub(super) fn lowest(&self) -> usize {
        let back = self.long_axes().map(|(len, stride)| (len as isize - 1) * stride.min(0));
        self.offset.wrapping_add_signed(back.sum())
    }

    fn axis(&self, axis: usize) -> Result<usize, TensorError> {
        let missing = || bad_shape!("shape {:?} has no axis {axis}", self.shape);
        self.shape.get(axis).copied().ok_or_else(missing)
    }

    /// Every `step`th element in `range` along `axis`. A negative step starts from the far end.
    pub(super) fn slice(
        &self,
        axis: usize,
        range: impl RangeBounds<usize>,
        step: isize,
    ) -> Result<Self, TensorError> {
        let len = self.axis(axis)?;
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        if start > end || end > len {
            return Err(bad_shape!("{start}..{end} is outside axis {axis}, of length {len}"));
        }
        if step == 0 {
            return Err(bad_shape!("a slice's step cannot be zero"));
        }
        let mut view = self.clone();
        view.shape[axis] = (end - start).div_ceil(step.unsigned_abs());
        if view.len() == 0 {
            return Self::row_major(self.dtype, &view.shape);
        }
        let first = if step > 0 { start } else { end - 1 };
        view.offset = self.offset.wrapping_add_signed(first as isize * self.strides[axis]);
        if view.shape[axis] > 1 {
            view.strides[axis] *= step;
        }
        Ok(view)
    }

    pub(super) fn select(&self, axis: usize, index: usize) -> Result<Self, TensorError> {
        let mut view = self.slice(axis, index..=index, 1)?;
        view.shape.remove(axis);
        view.strides.remove(axis);
        Ok(view)
    }

    pub(super) fn permute(&self, axes: &[usize]) -> Result<Self, TensorError> {
        let count = self.shape.len();
        if axes.len() != count || !(0..count).all(|axis| axes.contains(&axis)) {
            return Err(bad_shape!(
                "{axes:?} is not an order of the axes of shape {:?}",
                self.shape
            ));
        }
        let shape = axes.iter().map(|&axis| self.shape[axis]).collect();
        let strides = axes.iter().map(|&axis| self.strides[axis]).collect();
        Ok(Self { shape, strides, ..*self })
    }

    /// The same elements under another shape, or `None` if no strides can give that.
    pub(super) fn reshape(&self, shape: &[usize]) -> Result<Option<Self>, TensorError> {
        let mut view = Self::row_major(self.dtype, shape)?.filling(self.byte_len())?;
        if view.len() == 0 {
            return Ok(Some(view));
        }
        view.offset = self.offset;
        // Each new axis must divide what is left of one merged axis.
        let mut runs = self.merged().into_iter();
        let (mut left, mut stride) = (1, 1);
        for (slot, &len) in view.strides.iter_mut().zip(shape).rev().filter(|(_, len)| **len != 1) {
            if left == 1 {
                (left, stride) = runs.next().unwrap_or((1, 1));
            }
            if left % len != 0 {
                return Ok(None);
            }
            *slot = stride;
            (left, stride) = (left / len, stride * len as isize);
        }
        Ok(Some(view))
    }

    /// Copies the elements out of `storage` in row-major order, filling `out`.
    pub(super) fn gather(&self, storage: &[u8], out: &mut [u8]) {
        if let Some(bytes) = self.contiguous_bytes() {
            return out.copy_from_slice(&storage[bytes]);
        }
        match self.dtype.size() {
            1 => self.gather_as::<1>(storage, out),
            2 => self.gather_as::<2>(storage, out),
            4 => self.gather_as::<4>(storage, out),
            8 => self.gather_as::<8>(storage, out),
            _ => self.gather_as::<16>(storage, out),
        }
    }

    fn gather_as<const N: usize>(&self, storage: &[u8], out: &mut [u8]) {
        let (storage, out) = (storage.as_chunks::<N>().0, out.as_chunks_mut::<N>().0);
        let axes = self.merged();
        let Some((&(len, step), outer)) = axes.split_first() else { return };
        let (mut counters, mut start) = (Shape::from_elem(0, outer.len()), self.offset as isize);
        for row in out.chunks_exact_mut(len) {
            if step == 1 {
                row.copy_from_slice(&storage[start as usize..][..len]);
            } else {
                for (index, slot) in row.iter_mut().enumerate() {
                    *slot = storage[(start + index as isize * step) as usize];
                }
            }
            for (counter, &(len, stride)) in counters.iter_mut().zip(outer) {
                (*counter, start) = (*counter + 1, start + stride);
                if *counter < len {
                    break;
                }
                (*counter, start) = (0, start - stride * len as isize);
            }
        }
    }
}

/// A view of elements that are known only by their size. It counts in elements.
#[derive(Clone, Copy, Debug)]
pub struct RawView<'a> {
    /// The bytes in an element.
    pub size: usize,
    /// The length of each axis.
    pub shape: &'a [usize],
    /// The step along each axis.
    pub strides: &'a [isize],
    /// Where the first element lies.
    pub offset: usize,
}

impl RawView<'_> {
    fn layout(self, storage: usize) -> Result<Layout, TensorError> {
        let like = ElementType::find(|it| it.size == self.size).and_then(|it| it.dtype);
        let dtype = like.ok_or_else(|| bad_shape!("no element has {} bytes", self.size))?;
        Layout::strided(dtype, self.shape, self.strides, self.offset, storage)
    }

    /// How many bytes its elements have, if it fits a storage of this many.
    pub fn check(self, storage: usize) -> Result<usize, TensorError> {
        self.layout(storage).map(|layout| layout.byte_len())
    }

    /// Fills `out` with its elements in row-major order.
    pub fn gather(self, storage: &[u8], out: &mut [u8]) -> Result<(), TensorError> {
        self.layout(storage.len())?.filling(out.len())?.gather(storage, out);
        Ok(())
    }
}
