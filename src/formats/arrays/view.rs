//! Elements at strides in a buffer, and the calls that stand for them.

use crate::formats::env::Env;
use crate::formats::error::{Error, Result, error};
use crate::pickle::{Buffer, Value};
use crate::tensor::numpy::{ARRAY, Arrangement, NumpyType};
use crate::tensor::{DType, ElementType, FROM_TORCH, RawView, Storage, TORCH_STORAGE};

/// The element type that torch calls `name`.
pub(crate) fn element_named(name: &str) -> Result<&'static ElementType> {
    ElementType::find(|element| element.name == name)
        .ok_or_else(|| error!(Unsupported, "the dtype {name} is unknown"))
}

/// Little-endian elements at strides, which are known to lie inside `data`.
#[derive(Clone)]
pub(crate) struct View {
    pub element: &'static ElementType,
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
        element: &'static ElementType,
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
        element: &'static ElementType,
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

    /// A NumPy array's elements.
    pub(crate) fn arranged(
        dtype: DType,
        shape: &[usize],
        arrangement: &Arrangement,
        data: Buffer,
    ) -> Result<Self> {
        let layout = arrangement.layout(dtype, shape, data.len())?;
        let layout = (layout.shape().to_vec(), layout.strides().to_vec(), layout.offset());
        Self::new(dtype.element_type(), layout, data)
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

    /// Whether the view is all of its data, in that order.
    pub(crate) fn is_dense(&self, is_fortran: bool) -> bool {
        let dense = Self::dense(self.element, self.shape.clone(), is_fortran, self.data.clone());
        let agrees = |(axis, &len): (usize, &usize), dense: &Self| {
            len < 2 || self.strides[axis] == dense.strides[axis]
        };
        dense.is_ok_and(|dense| self.shape.iter().enumerate().all(|axis| agrees(axis, &dense)))
    }

    /// The same elements in row-major order with nothing else, copied if need be.
    pub(crate) fn compact(&self, env: &Env) -> Result<Self> {
        let gather = |out: &mut [u8]| Ok::<_, Error>(self.raw().gather(&self.data, out)?);
        let data = if self.is_dense(false) {
            self.data.clone()
        } else {
            Storage::filled(self.byte_len(), env.placement, gather)?
        };
        Self::dense(self.element, self.shape.clone(), false, data)
    }

    /// The elements with no gaps, copied if need be, and whether they are in column-major order.
    pub(crate) fn in_either_order(&self, env: &Env) -> Result<(Buffer, bool)> {
        let is_fortran = !self.is_dense(false) && self.is_dense(true);
        Ok((if is_fortran { self.data.clone() } else { self.compact(env)?.data }, is_fortran))
    }

    pub(crate) fn to_array(&self) -> Value {
        self.to_array_on(self.data.clone().into())
    }

    /// With `data` in the place of its own.
    pub(crate) fn to_array_on(&self, data: Value) -> Value {
        let dtype = self.element.dtype.expect("only NumPy's types and bfloat16 become arrays");
        let (size, dtype) = (dtype.size(), NumpyType::of(dtype).to_value());
        let strides =
            Value::tuple(self.strides.iter().map(|&stride| stride.wrapping_mul(size as isize)));
        let shape = Value::tuple(self.shape.iter().copied());
        Value::object(ARRAY, [shape, dtype, data, (self.offset * size).into(), strides], None)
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

    /// The view must be all of its data.
    pub(crate) fn to_storage(&self) -> Value {
        Value::object(
            TORCH_STORAGE,
            [Value::from(self.element.name), self.data.clone().into()],
            None,
        )
    }
}
