//! Views for ndarray.

use ndarray::{ArrayRef, ArrayViewD, ArrayViewMutD, Dimension, IxDyn, ShapeBuilder};

use super::error::bad_shape;
use super::{Element, Tensor, TensorError, TensorMut, element};

impl Tensor {
    /// A copy of `array`.
    pub fn from_ndarray<T: Element, D: Dimension>(
        array: &ArrayRef<T, D>,
    ) -> Result<Self, TensorError> {
        let mut tensor = TensorMut::empty::<T>(array.shape())?;
        tensor.as_ndarray_mut()?.assign(array);
        Ok(tensor.freeze())
    }

    /// An ndarray view of the elements, whatever their strides.
    pub fn as_ndarray<T: Element>(&self) -> Result<ArrayViewD<'_, T>, TensorError> {
        let elements =
            &element::cast(self.dtype(), self.storage.readable()?)?[self.layout.lowest()..];
        let view = if self.is_contiguous() {
            ArrayViewD::from_shape(self.shape(), elements)
        } else {
            // ndarray takes a negative stride as its unsigned bits.
            let strides: Vec<usize> =
                self.strides().iter().map(|&stride| stride as usize).collect();
            ArrayViewD::from_shape(IxDyn(self.shape()).strides(IxDyn(&strides)), elements)
        };
        view.map_err(|cause| bad_shape!("{cause}"))
    }
}

impl TensorMut {
    /// A mutable ndarray view of the elements.
    pub fn as_ndarray_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>, TensorError> {
        let shape = IxDyn(self.shape());
        ArrayViewMutD::from_shape(shape, self.as_mut_slice()?)
            .map_err(|cause| bad_shape!("{cause}"))
    }
}
