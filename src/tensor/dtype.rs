//! Element types, as values.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident: $name:literal, $size:literal, $code:literal;)+) => {
        /// The type of a tensor's elements. It prints and serializes as NumPy's name for it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* #[serde(rename = $name)] $variant,)+
        }

        impl DType {
            pub(super) const ALL: &[Self] = &[$(Self::$variant),+];

            /// The bytes in one element.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)+ }
            }

            /// The name that NumPy and torch use, such as `float32`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            /// NumPy's code for the same bits, little-endian.
            pub(super) const fn numpy_code(self) -> &'static str {
                match self { $(Self::$variant => $code,)+ }
            }
        }
    };
}

dtypes! {
    /// `bool`
    Bool: "bool", 1, "|b1";
    /// `u8`
    U8: "uint8", 1, "|u1";
    /// `u16`
    U16: "uint16", 2, "<u2";
    /// `u32`
    U32: "uint32", 4, "<u4";
    /// `u64`
    U64: "uint64", 8, "<u8";
    /// `i8`
    I8: "int8", 1, "|i1";
    /// `i16`
    I16: "int16", 2, "<i2";
    /// `i32`
    I32: "int32", 4, "<i4";
    /// `i64`
    I64: "int64", 8, "<i8";
    /// `half::f16`
    F16: "float16", 2, "<f2";
    /// `half::bf16`
    BF16: "bfloat16", 2, "<u2";
    /// `f32`
    F32: "float32", 4, "<f4";
    /// `f64`
    F64: "float64", 8, "<f8";
    /// `num_complex::Complex<f32>`
    Complex64: "complex64", 8, "<c8";
    /// `num_complex::Complex<f64>`
    Complex128: "complex128", 16, "<c16";
}

impl DType {
    /// The bytes in each number of an element, of which a complex one has two.
    pub(super) const fn word(self) -> usize {
        match self {
            Self::Complex64 | Self::Complex128 => self.size() / 2,
            _ => self.size(),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
