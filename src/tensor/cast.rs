//! From one dtype to another.

use super::number::Number;
use super::{DType, Tensor, TensorError, TensorMut};

impl Tensor {
    /// The same numbers as another dtype. It is this tensor if that is its own.
    ///
    /// Floats are rounded to the nearest, or towards zero to become integers. Whatever is not zero
    /// becomes `true`. It is an error if an element is out of range, is a NaN that must become an
    /// integer, or has an imaginary part that would be lost.
    ///
    /// ```
    /// use pickling_queue::{DType, Tensor};
    ///
    /// let pixels = Tensor::from_slice(&[0u8, 128, 255], &[3])?;
    /// assert_eq!(pixels.cast(DType::F32)?.as_slice::<f32>()?, [0.0, 128.0, 255.0]);
    /// assert!(pixels.cast(DType::I8).is_err());
    /// # Ok::<(), pickling_queue::tensor::TensorError>(())
    /// ```
    pub fn cast(&self, to: DType) -> Result<Self, TensorError> {
        if self.dtype() == to {
            return Ok(self.clone());
        }
        let (from, source, mut outcome) = (self.dtype(), self.contiguous()?, Ok(()));
        let bytes = source.as_bytes()?;
        let cast = TensorMut::filled(to, self.shape(), |out| {
            outcome = convert(from, bytes, to, out);
            if outcome.is_err() {
                out.fill(0);
            }
        })?;
        outcome.map_err(|number| TensorError::Cast { value: number.to_string(), to })?;
        Ok(cast.freeze())
    }
}

/// Fails with the first number that does not fit.
fn convert(from: DType, bytes: &[u8], to: DType, out: &mut [u8]) -> Result<(), Number> {
    #[inline(always)]
    fn each(from: DType, bytes: &[u8], to: DType, out: &mut [u8]) -> Result<(), Number> {
        let pairs = bytes.chunks_exact(from.size()).zip(out.chunks_exact_mut(to.size()));
        pairs
            .map(|(element, out)| (Number::read(from, element), out))
            .try_for_each(|(number, out)| number.write(to, out).ok_or(number))
    }
    // The pairs that training uses get loops of their own, in which no dtype is looked at.
    macro_rules! own_loops {
        ($($from:ident to $to:ident),+) => {
            match (from, to) {
                $((DType::$from, DType::$to) => each(DType::$from, bytes, DType::$to, out),)+
                _ => each(from, bytes, to, out),
            }
        };
    }
    own_loops!(U8 to F32, F64 to F32, F16 to F32, BF16 to F32, F32 to F16, F32 to BF16, I32 to I64)
}
