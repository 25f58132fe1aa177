//! Elements at strides in a buffer, and the calls that stand for them.

use crate::formats::error::{Error, Result, error};
use crate::pickle::{Buffer, Value};
use crate::tensor::{FROM_TORCH, RawView, Storage, TORCH_STORAGE};

pub(crate) const ARRAY: &str = "numpy.ndarray";

/// A type of element. There are more than a [`Tensor`](crate::Tensor) can hold.
#[derive(PartialEq, Eq)]
pub(crate) struct Element {
    /// What torch calls it.
    pub name: &'static str,
    pub size: usize,
    /// The `X` of `torch.XStorage`, if there is such a class.
    pub class: &'static str,
    /// NumPy's code for it, if there is one.
    pub code: &'static str,
}

macro_rules! elements {
    ($($name:literal $size:literal $class:literal $code:literal,)+) => {
        const ELEMENTS: &[Element] = &[$(Element { name: $name, size: $size, class: $class, code: $code }),+];
    };
}

elements! {
    "uint8" 1 "Byte" "u1", "bool" 1 "Bool" "b1", "int8" 1 "Char" "i1", "int16" 2 "Short" "i2",
    "int32" 4 "Int" "i4", "int64" 8 "Long" "i8", "uint16" 2 "" "u2", "uint32" 4 "" "u4",
    "uint64" 8 "" "u8", "float16" 2 "Half" "f2", "bfloat16" 2 "BFloat16" "", "float32" 4 "Float" "f4",
    "float64" 8 "Double" "f8", "complex32" 4 "" "", "complex64" 8 "ComplexFloat" "c8",
    "complex128" 16 "ComplexDouble" "c16", "qint8" 1 "QInt8" "", "quint8" 1 "QUInt8" "",
    "qint32" 4 "QInt32" "", "quint4x2" 1 "QUInt4x2" "", "quint2x4" 1 "QUInt2x4" "",
    "float8_e4m3fn" 1 "" "", "float8_e4m3fnuz" 1 "" "", "float8_e5m2" 1 "" "",
    "float8_e5m2fnuz" 1 "" "", "float8_e8m0fnu" 1 "" "", "float4_e2m1fn_x2" 1 "" "",
    "bits8" 1 "" "", "bits16" 2 "" "", "bits1x8" 1 "" "", "bits2x4" 1 "" "", "bits4x2" 1 "" "",
}

impl Element {
    pub(crate) const BYTE: &'static Self = &ELEMENTS[0];

    fn find(wanted: &str, field: fn(&Self) -> &str) -> Option<&'static Self> {
        ELEMENTS.iter().find(|element| !wanted.is_empty() && field(element) == wanted)
    }

    pub(crate) fn named(name: &str) -> Result<&'static Self> {
        Self::find(name, |element| element.name)
            .ok_or_else(|| error!(Unsupported, "the dtype {name} is unknown"))
    }

    pub(crate) fn of_class(class: &str) -> Option<&'static Self> {
        Self::find(class, |element| element.class)
    }

    pub(crate) fn of_code(code: &str) -> Option<&'static Self> {
        Self::find(code, |element| element.code)
    }

    /// The bytes in each number, of which a complex element has two.
    pub(crate) fn word(&self) -> usize {
        if self.name.starts_with("complex") { self.size / 2 } else { self.size }
    }

    pub(crate) fn swap(&self, bytes: &mut [u8]) {
        bytes.chunks_exact_mut(self.word()).for_each(<[u8]>::reverse);
    }

    /// Its dtype in an array's form.
    pub(crate) fn spelled(&self) -> Value {
        match self.code {
            "" => Value::list([Value::tuple([self.name, "<u2"])]),
            code => format!("{}{code}", if self.size == 1 { '|' } else { '<' }).into(),
        }
    }
}

/// Little-endian elements at strides, which are known to lie inside `data`.
#[derive(Clone)]
pub(crate) struct View {
    pub element: &'static Element,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    pub offset: usize,
    pub data: Buffer,
}

fn dense_strides<'a>(shape: impl Iterator<Item = &'a usize>) -> Vec<isize> {
    let step = |stride: &mut isize, &len: &usize| {
        Some(std::mem::replace(stride, stride.saturating_mul(len.max(1) as isize)))
    };
    shape.scan(1, step).collect()
}

impl View {
    pub(crate) fn new(
        element: &'static Element,
        (shape, strides, offset): (Vec<usize>, Vec<isize>, usize),
        data: Buffer,
    ) -> Result<Self> {
        let mut view = Self { element, shape, strides, offset, data };
        if view.raw().check(view.data.len())? == 0 {
            view.offset = 0;
        }
        Ok(view)
    }

    /// All of `data`, in row-major order, or in column-major if `is_fortran`.
    pub(crate) fn dense(
        element: &'static Element,
        shape: Vec<usize>,
        is_fortran: bool,
        data: Buffer,
    ) -> Result<Self> {
        let strides = match is_fortran {
            true => dense_strides(shape.iter()),
            false => dense_strides(shape.iter().rev()).into_iter().rev().collect(),
        };
        let view = Self::new(element, (shape, strides, 0), data)?;
        let (len, given) = (view.byte_len(), view.data.len());
        if len != given {
            return Err(error!(
                Damaged,
                "an array of shape {:?} needs {len} bytes, and has {given}", view.shape
            ));
        }
        Ok(view)
    }

    fn raw(&self) -> RawView<'_> {
        RawView {
            size: self.element.size,
            shape: &self.shape,
            strides: &self.strides,
            offset: self.offset,
        }
    }

    pub(crate) fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.element.size
    }

    /// Whether it is all of its data, in that order.
    pub(crate) fn is_dense(&self, is_fortran: bool) -> bool {
        let dense = Self::dense(self.element, self.shape.clone(), is_fortran, self.data.clone());
        let agrees = |(axis, &len): (usize, &usize), dense: &Self| {
            len < 2 || self.strides[axis] == dense.strides[axis]
        };
        dense.is_ok_and(|dense| self.shape.iter().enumerate().all(|axis| agrees(axis, &dense)))
    }

    /// The same elements in row-major order with nothing else, copied if need be.
    pub(crate) fn compact(&self) -> Result<Self> {
        let gather = |out: &mut [u8]| Ok::<_, Error>(self.raw().gather(&self.data, out)?);
        let data = if self.is_dense(false) {
            self.data.clone()
        } else {
            Storage::filled(self.byte_len(), gather)?
        };
        Self::dense(self.element, self.shape.clone(), false, data)
    }

    pub(crate) fn to_array(&self) -> Value {
        self.to_array_on(self.data.clone().into())
    }

    /// With `data` in the place of its own.
    pub(crate) fn to_array_on(&self, data: Value) -> Value {
        let size = self.element.size;
        let strides =
            Value::tuple(self.strides.iter().map(|&stride| stride.wrapping_mul(size as isize)));
        let shape = Value::tuple(self.shape.iter().copied());
        Value::object(
            ARRAY,
            [shape, self.element.spelled(), data, (self.offset * size).into(), strides],
            None,
        )
    }

    /// The arguments of a tensor's form.
    pub(crate) fn to_arguments(&self, requires_grad: bool) -> [Value; 6] {
        let (shape, strides) = (self.shape.iter().copied(), self.strides.iter().copied());
        let (dtype, data) = (self.element.name.into(), self.data.clone().into());
        [
            Value::tuple(shape),
            dtype,
            data,
            self.offset.into(),
            Value::tuple(strides),
            requires_grad.into(),
        ]
    }

    pub(crate) fn to_tensor(&self, requires_grad: bool) -> Value {
        Value::object(FROM_TORCH, self.to_arguments(requires_grad), None)
    }

    /// It must be all of its data.
    pub(crate) fn to_storage(&self) -> Value {
        Value::object(
            TORCH_STORAGE,
            [Value::from(self.element.name), self.data.clone().into()],
            None,
        )
    }
}
