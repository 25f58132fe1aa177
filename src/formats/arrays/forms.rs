//! Reading an array or a tensor that has its [one form](super) already.

use std::collections::HashMap;

use super::{View, element_named};
use crate::formats::env::Env;
use crate::formats::error::{Error, Result, error};
use crate::formats::parts::{malformed, number, numbers, parts};
use crate::pickle::{Buffer, Value};
use crate::tensor::numpy::values::AnyArray;
use crate::tensor::numpy::{ARRAY, Array, NumpyType};
use crate::tensor::{ElementType, FROM_TORCH, Storage, TORCH_STORAGE};

/// Recognises the three forms, and gives each run of bytes in them one buffer.
pub(crate) struct Forms<'a> {
    pub env: &'a Env,
    /// Whether data goes to shared memory, rather than staying where it is.
    is_loading: bool,
    /// The buffer for each run of bytes, by its address, its length, and how it was swapped.
    buffers: HashMap<(usize, usize, usize), (Value, Buffer)>,
}

/// A value in one of the three forms.
pub(crate) enum Form {
    Array(View),
    /// With `requires_grad`.
    Tensor(View, bool),
    Storage(View),
}

impl Form {
    pub(crate) fn into_view(self) -> View {
        let (Self::Array(view) | Self::Tensor(view, _) | Self::Storage(view)) = self;
        view
    }
}

impl<'a> Forms<'a> {
    pub(crate) fn loading(env: &'a Env) -> Self {
        Self { env, is_loading: true, buffers: HashMap::new() }
    }

    pub(crate) fn saving(env: &'a Env) -> Self {
        Self { is_loading: false, ..Self::loading(env) }
    }

    /// What `object` is, if it has one of the forms already.
    pub(crate) fn form(&mut self, object: &Value) -> Result<Option<Form>> {
        let (Some(name @ (ARRAY | FROM_TORCH | TORCH_STORAGE)), Some(args)) =
            (object.name(), object.args())
        else {
            return Ok(None);
        };
        if name == FROM_TORCH {
            return self
                .tensor(&args)
                .map(|(view, requires_grad)| Some(Form::Tensor(view, requires_grad)));
        }
        if name == TORCH_STORAGE {
            let [dtype, data] = parts(&args).ok_or_else(|| malformed(name))?;
            let (element, data) =
                (element_named(dtype.as_str().unwrap_or("?"))?, self.buffer(&data, None)?);
            return View::dense(element, vec![data.len() / element.size], false, data)
                .map(|all| Some(Form::Storage(all)));
        }
        let Some((_, array)) = AnyArray::read(object, &self.env.limits) else { return Ok(None) };
        let Array { dtype, data, shape, arrangement, .. } = array.map_err(|_| malformed(name))?;
        let Some(plain) = NumpyType::read(&dtype, &self.env.limits).filter(|it| !it.is_big_endian)
        else {
            return Ok(None);
        };
        let view = View::arranged(plain.dtype, &shape, &arrangement, self.buffer(&data, None)?)?;
        Ok(Some(Form::Array(view)))
    }

    /// Reads the arguments of a tensor's form.
    pub(crate) fn tensor(&mut self, args: &Value) -> Result<(View, bool)> {
        let read = || {
            let [shape, dtype, data, offset, strides, requires_grad] = parts(args)?;
            Some((
                dtype,
                (numbers(&shape)?, numbers(&strides)?, number(&offset)?),
                data,
                requires_grad.as_bool()?,
            ))
        };
        let (dtype, layout, data, requires_grad) = read().ok_or_else(|| malformed(FROM_TORCH))?;
        let element = element_named(dtype.as_str().unwrap_or("?"))?;
        Ok((View::new(element, layout, self.buffer(&data, None)?)?, requires_grad))
    }

    /// The buffer for `bytes`, with its elements `swapped` if there are any to swap.
    pub(crate) fn buffer(
        &mut self,
        bytes: &Value,
        swapped: Option<&ElementType>,
    ) -> Result<Buffer> {
        // What is loaded must be aligned, as only a storage is.
        let will_do = |buffer: &&Buffer| !self.is_loading || buffer.downcast::<Storage>().is_some();
        if let Some(buffer) = bytes.as_buffer().filter(will_do).filter(|_| swapped.is_none()) {
            return Ok(buffer.clone());
        }
        let raw =
            bytes.as_bytes().ok_or_else(|| error!(Damaged, "an array's data is not bytes"))?;
        let key = (raw.as_ptr().addr(), raw.len(), swapped.map_or(0, ElementType::number_size));
        if let Some((_, known)) = self.buffers.get(&key) {
            return Ok(known.clone());
        }
        let fill = |out: &mut [u8]| {
            out.copy_from_slice(raw);
            swapped.into_iter().for_each(|element| element.swap(out));
            Ok::<_, Error>(())
        };
        let buffer = if self.is_loading {
            Storage::filled(raw.len(), self.env.placement, fill)?
        } else {
            let mut copy = vec![0; raw.len()];
            fill(&mut copy).map(|()| copy.into())?
        };
        self.buffers.insert(key, (bytes.clone(), buffer.clone()));
        Ok(buffer)
    }
}
