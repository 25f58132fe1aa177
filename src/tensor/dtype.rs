//! The one table of element types. Tensors, files and the Python package all read it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A row of the table. Files can hold more types than a [`DType`] can name.
#[derive(Debug, PartialEq, Eq)]
pub struct ElementType {
    /// What torch calls it, and NumPy too if NumPy has it.
    pub name: &'static str,
    /// The bytes in one element.
    pub size: usize,
    /// NumPy's code for it, little-endian, such as `<f4`.
    pub numpy_code: Option<&'static str>,
    /// The `X` of `torch.XStorage`, if there is such a class.
    pub torch_class: Option<&'static str>,
    /// The type's variant, if a [`Tensor`](crate::Tensor) can hold it.
    pub dtype: Option<DType>,
}

macro_rules! table {
    (
        in_tensors { $($(#[$doc:meta])* $variant:ident: $name:literal, $($column:expr),+;)+ }
        only_in_files { $($other:literal, $($other_column:expr),+;)+ }
    ) => {
        /// The type of a tensor's elements. It prints and serializes as NumPy's name for it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* #[serde(rename = $name)] $variant,)+
        }

        /// Every element type. Those of [`DType`] come first, in the order of its variants.
        pub const ELEMENT_TYPES: &[ElementType] = &[
            $(row(Some(DType::$variant), $name, $($column),+),)+
            $(row(None, $other, $($other_column),+),)+
        ];
    };
}

const fn row(
    dtype: Option<DType>,
    name: &'static str,
    size: usize,
    numpy_code: Option<&'static str>,
    torch_class: Option<&'static str>,
) -> ElementType {
    ElementType { name, size, numpy_code, torch_class, dtype }
}

// The columns are those of `ElementType`: name, size, NumPy's code, and torch's storage class.
table! {
    in_tensors {
        /// `bool`
        Bool: "bool", 1, Some("|b1"), Some("Bool");
        /// `u8`
        U8: "uint8", 1, Some("|u1"), Some("Byte");
        /// `u16`
        U16: "uint16", 2, Some("<u2"), None;
        /// `u32`
        U32: "uint32", 4, Some("<u4"), None;
        /// `u64`
        U64: "uint64", 8, Some("<u8"), None;
        /// `i8`
        I8: "int8", 1, Some("|i1"), Some("Char");
        /// `i16`
        I16: "int16", 2, Some("<i2"), Some("Short");
        /// `i32`
        I32: "int32", 4, Some("<i4"), Some("Int");
        /// `i64`
        I64: "int64", 8, Some("<i8"), Some("Long");
        /// `half::f16`
        F16: "float16", 2, Some("<f2"), Some("Half");
        /// `half::bf16`
        BF16: "bfloat16", 2, None, Some("BFloat16");
        /// `f32`
        F32: "float32", 4, Some("<f4"), Some("Float");
        /// `f64`
        F64: "float64", 8, Some("<f8"), Some("Double");
        /// `num_complex::Complex<f32>`
        Complex64: "complex64", 8, Some("<c8"), Some("ComplexFloat");
        /// `num_complex::Complex<f64>`
        Complex128: "complex128", 16, Some("<c16"), Some("ComplexDouble");
        /// A float of 8 bits, up to 448. It has no Rust type: [`cast`](crate::Tensor::cast) it.
        F8E4M3: "float8_e4m3fn", 1, None, None;
        /// A float of 8 bits, up to 57,344. It has no Rust type either.
        F8E5M2: "float8_e5m2", 1, None, None;
    }
    only_in_files {
        "complex32", 4, None, None;
        "bcomplex32", 4, None, None;
        "qint8", 1, None, Some("QInt8");
        "quint8", 1, None, Some("QUInt8");
        "qint32", 4, None, Some("QInt32");
        "quint4x2", 1, None, Some("QUInt4x2");
        "quint2x4", 1, None, Some("QUInt2x4");
        "float8_e4m3fnuz", 1, None, None;
        "float8_e5m2fnuz", 1, None, None;
        "float8_e5m3fnu", 1, None, None;
        "float8_e8m0fnu", 1, None, None;
        "float4_e2m1fn_x2", 1, None, None;
        "bits8", 1, None, None;
        "bits16", 2, None, None;
        "bits1x8", 1, None, None;
        "bits2x4", 1, None, None;
        "bits4x2", 1, None, None;
        "int1", 1, None, None;
        "int2", 1, None, None;
        "int3", 1, None, None;
        "int4", 1, None, None;
        "int5", 1, None, None;
        "int6", 1, None, None;
        "int7", 1, None, None;
        "uint1", 1, None, None;
        "uint2", 1, None, None;
        "uint3", 1, None, None;
        "uint4", 1, None, None;
        "uint5", 1, None, None;
        "uint6", 1, None, None;
        "uint7", 1, None, None;
    }
}

impl DType {
    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        self.element_type().size
    }

    /// The name that NumPy and torch use, such as `float32`.
    pub const fn name(self) -> &'static str {
        self.element_type().name
    }

    #[inline]
    pub(crate) const fn element_type(self) -> &'static ElementType {
        &ELEMENT_TYPES[self as usize]
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl ElementType {
    pub(crate) fn find(is_it: impl Fn(&Self) -> bool) -> Option<&'static Self> {
        ELEMENT_TYPES.iter().find(|element| is_it(element))
    }

    /// The bytes in each number of an element, of which a complex one has two.
    pub(crate) fn number_size(&self) -> usize {
        if self.name.contains("complex") { self.size / 2 } else { self.size }
    }

    /// Turns big-endian elements into little-endian ones.
    pub(crate) fn swap(&self, bytes: &mut [u8]) {
        bytes.chunks_exact_mut(self.number_size()).for_each(<[u8]>::reverse);
    }
}
