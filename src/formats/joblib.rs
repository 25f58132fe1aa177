//! joblib's files: a pickle in which each array is a wrapper, whose `BUILD` is followed by its data.
//!
//! Before the data comes padding, if the wrapper names an alignment: a byte that counts it, and
//! that many bytes. An array of objects is followed by a whole pickle instead.

use std::io::{Read, Write};

use super::arrays::numpy::{self, element_of, item_size};
use super::arrays::{ARRAY, View};
use super::error::{Error, Result, error};
use super::input::{Budget, Input};
use super::parts::{malformed, number, numbers};
use super::torch::Normaliser;
use crate::pickle::{Kind, Pause, Piecewise, Value};

const MODULES: [&str; 2] = ["joblib.numpy_pickle", "sklearn.externals.joblib.numpy_pickle"];
const WRAPPER: &str = "NumpyArrayWrapper";
const ALIGNMENT: usize = 16;

pub(super) fn too_old() -> Error {
    let advice = "convert it in Python with joblib.dump(joblib.load(old), new)";
    error!(Unsupported, "it was saved by joblib before 0.10; {advice}")
}

/// A pickle that has been read to its end, and the arrays that were spliced into it.
pub(super) struct Spliced {
    pub pickle: Piecewise,
    arrays: Vec<Value>,
}

impl Spliced {
    /// A plain pickle is one with no arrays.
    pub(super) fn read(input: &mut Input<'_>) -> Result<Self> {
        let (mut pickle, mut arrays) = (Piecewise::default(), Vec::new());
        while pickle.gather(input)? == Pause::Built {
            if let Some(state) =
                pickle.built(|module, name| name == WRAPPER && MODULES.contains(&module))?
            {
                pickle.mark(arrays.len() as u32);
                arrays.push(read_array(input, &state)?);
            }
        }
        Ok(Self { pickle, arrays })
    }

    pub(super) fn finish(self) -> Result<(Value, Vec<Value>)> {
        Ok((self.pickle.finish()?, self.arrays))
    }
}

/// Puts each of `arrays` in its wrapper's place, and normalises the rest.
pub(super) fn assemble(value: &Value, arrays: &[Value], budget: &Budget) -> Result<Value> {
    let mut normaliser = Normaliser::loading(budget, None);
    value.rewrite(&mut |object| {
        let class = object.name().and_then(|name| name.rsplit_once('.'));
        match class.filter(|(module, _)| module.contains("joblib.numpy_pickle")) {
            Some((_, WRAPPER)) => {
                let array = object.item(0).and_then(|mark| arrays.get(number::<usize>(&mark)?));
                let array = array.ok_or_else(|| malformed(WRAPPER))?;
                Ok(Some(normaliser.replace(array)?.unwrap_or_else(|| array.clone())))
            }
            Some((_, "NDArrayWrapper" | "ZNDArrayWrapper")) => Err(too_old()),
            _ => normaliser.replace(object),
        }
    })
}

fn read_array(input: &mut Input<'_>, state: &Value) -> Result<Value> {
    let field = |name| state.get(name).ok_or_else(|| malformed(WRAPPER));
    let (class, shape, dtype) = (field("subclass")?, field("shape")?, field("dtype")?);
    let Some(size) = item_size(&dtype)? else { return Ok(Piecewise::read(input)?) };
    if state.get("numpy_array_alignment_bytes").is_some_and(|bytes| bytes.kind() != Kind::None) {
        let [padding] = input.array()?;
        input.read_exact(&mut [0; 256][..padding.into()])?;
    }

    let lengths: Vec<usize> = numbers(&shape).ok_or_else(|| malformed(WRAPPER))?;
    let count = lengths.iter().fold(1usize, |count, &len| count.saturating_mul(len));
    let is_fortran = field("order")?.as_str() == Some("F");
    // What was mapped from a file is an ordinary array once it is loaded.
    let is_plain = class.name().is_some_and(|name| name == ARRAY || name.ends_with(".memmap"));
    let Some((element, is_big)) = element_of(&dtype).filter(|_| is_plain) else {
        let class = if is_plain { Value::global(ARRAY) } else { class };
        let data = input.storage((count, size), |_| ())?;
        return Ok(numpy::reconstruct(class, shape, dtype, is_fortran, data.into()));
    };
    let data = input.storage((count, element.size), |part| {
        if is_big {
            element.swap(part)
        }
    })?;
    Ok(View::dense(element, lengths, is_fortran, data)?.to_array())
}

/// The wrapper for an array, with its data as a trailer.
pub(super) fn wrap(view: &View) -> Result<Value> {
    let is_fortran = !view.is_dense(false) && view.is_dense(true);
    let data = if is_fortran { view.data.clone() } else { view.compact()?.data };
    let state = Value::dict([
        ("subclass", Value::global(ARRAY)),
        ("shape", Value::tuple(view.shape.iter().copied())),
        ("order", if is_fortran { "F" } else { "C" }.into()),
        ("dtype", numpy::dtype_of(view.element)),
        ("allow_mmap", true.into()),
        ("numpy_array_alignment_bytes", ALIGNMENT.into()),
    ]);
    Ok(Value::with_trailer(&format!("{}.{WRAPPER}", MODULES[0]), state, data))
}

/// Pads so that the data which follows is aligned. Returns how many bytes that took.
pub(super) fn pad(out: &mut dyn Write, position: usize) -> std::io::Result<usize> {
    let padding = ALIGNMENT - (position + 1) % ALIGNMENT;
    out.write_all(&[padding as u8])?;
    out.write_all(&[0xff; ALIGNMENT][..padding])?;
    Ok(1 + padding)
}
