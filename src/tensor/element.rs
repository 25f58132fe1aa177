//! Element types, as types, and bytes seen as elements.
//!
//! Every bit pattern is a valid element, except for `bool`. So the one invariant of this layer is
//! that the whole storage under a `Tensor` or `TensorMut` of bools holds only zeros and ones.

use bytemuck::{NoUninit, Zeroable};

use super::{DType, TensorError};

/// A type that a tensor can hold: `bool`, the integers up to 64 bits, `f32` and `f64`; `f16` and
/// `bf16` with the feature `half-2`; and `Complex` with the feature `num-complex-0_4`.
pub trait Element: Copy + Send + Sync + 'static + sealed::Sealed {
    /// This type as a value.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: super::NoUninit + super::Zeroable {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(bool => Bool, f32 => F32, f64 => F64);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
#[cfg(feature = "half-2")]
elements!(half::f16 => F16, half::bf16 => BF16);
#[cfg(feature = "num-complex-0_4")]
elements!(num_complex::Complex<f32> => Complex64, num_complex::Complex<f64> => Complex128);

#[inline]
pub(super) fn expect<T: Element>(held: DType) -> Result<(), TensorError> {
    if held == T::DTYPE { Ok(()) } else { Err(TensorError::WrongType { held, asked: T::DTYPE }) }
}

/// Checks bytes from outside before they become elements of `dtype`.
pub(super) fn validate(dtype: DType, bytes: &[u8]) -> Result<(), TensorError> {
    // A fold has no early exit, so it runs on whole vectors.
    if dtype == DType::Bool && bytes.iter().fold(0, |bits, byte| bits | byte) > 1 {
        return Err(TensorError::InvalidBool);
    }
    Ok(())
}

/// The elements in aligned bytes that belong to a tensor of `held`.
#[inline]
pub(super) fn cast<T: Element>(held: DType, bytes: &[u8]) -> Result<&[T], TensorError> {
    expect::<T>(held)?;
    let first = bytes.as_ptr().cast::<T>();
    assert!(first.is_aligned(), "storage is aligned for every dtype");
    // SAFETY: the bytes are aligned, and by this layer's invariant they are valid for their dtype.
    Ok(unsafe { std::slice::from_raw_parts(first, bytes.len() / size_of::<T>()) })
}

/// Like [`cast`]. Only valid elements can be written through the result.
#[inline]
pub(super) fn cast_mut<T: Element>(held: DType, bytes: &mut [u8]) -> Result<&mut [T], TensorError> {
    let len = cast::<T>(held, bytes)?.len();
    // SAFETY: as in `cast`, and the borrow is exclusive.
    Ok(unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), len) })
}

/// A vector of `len` elements, whose bytes `fill` writes.
pub(super) fn collect<T: Element>(
    len: usize,
    fill: impl FnOnce(&mut [u8]),
) -> Result<Vec<T>, TensorError> {
    let too_large = || TensorError::Shape(format!("cannot allocate a vector of {len} elements"));
    let mut elements = bytemuck::try_zeroed_vec::<T>(len).map_err(|()| too_large())?;
    let size = size_of_val(&elements[..]);
    // SAFETY: these are the vector's initialised bytes. They are not seen as elements again until
    // they are validated, and dropping the vector does not look at them.
    let bytes = unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size) };
    fill(bytes);
    validate(T::DTYPE, bytes)?;
    Ok(elements)
}
