//! joblib's files: a pickle in which each array is a wrapper, whose `BUILD` is followed by its data.
//!
//! Before the data comes padding, if the wrapper names an alignment: a byte that counts it, and
//! that many bytes. An array of objects is followed by a whole pickle instead.

use std::collections::HashMap;
use std::io::Read;

use super::arrays::{Form, Forms, View, identity};
use super::error::{Error, Result, error};
use super::input::{Budget, Input};
use super::output::Pieces;
use super::parts::{malformed, number, numbers};
use super::plain;
use super::torch::Normaliser;
use crate::pickle::{Buffer, Encoder, Hole, Kind, Pause, Piecewise, Value};
use crate::tensor::numpy::values::{self, AnyDType};
use crate::tensor::numpy::{ARRAY, NumpyType};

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
                pickle.append_to_built(arrays.len() as u32);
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
    if AnyDType::has_objects(&dtype) {
        return Ok(Piecewise::read(input)?);
    }
    let size = AnyDType::read(&dtype).and_then(|dtype| dtype.ok()?.size());
    let size =
        size.ok_or_else(|| error!(Unsupported, "an array has a dtype whose size is unknown"))?;
    if state.get("numpy_array_alignment_bytes").is_some_and(|bytes| bytes.kind() != Kind::None) {
        let [padding] = input.array()?;
        input.read_exact(&mut [0; 256][..padding.into()])?;
    }

    let lengths: Vec<usize> = numbers(&shape).ok_or_else(|| malformed(WRAPPER))?;
    let count = lengths.iter().fold(1usize, |count, &len| count.saturating_mul(len));
    let is_fortran = field("order")?.as_str() == Some("F");
    // What was mapped from a file is an ordinary array once it is loaded.
    let is_plain = class.name().is_some_and(|name| name == ARRAY || name.ends_with(".memmap"));
    let Some(plain) = NumpyType::read(&dtype).filter(|_| is_plain) else {
        let class = if is_plain { Value::global(ARRAY) } else { class };
        let data = input.storage((count, size), |_| ())?;
        return Ok(values::reconstruct(class, &lengths, dtype, is_fortran, data.into()));
    };
    let element = plain.dtype.element_type();
    let data = input.storage((count, element.size), |part| {
        if plain.is_big_endian {
            element.swap(part)
        }
    })?;
    Ok(View::dense(element, lengths, is_fortran, data)?.to_array())
}

/// While a file is written, an array is this call, of its wrapper and its data. It is not a name
/// that Python could have, and it never reaches the file.
const WRAPPED: &str = "(joblib).wrapped";

/// Pickles a normalised value, with each array's data spliced in after its wrapper.
pub(super) fn prepare(value: &Value, protocol: u8) -> Result<Pieces> {
    let (mut forms, mut uses) = (Forms::saving(), HashMap::<_, usize>::new());
    for object in value.objects() {
        if let Some(Form::Array(view)) = forms.form(&object)? {
            *uses.entry(identity(&view.data)).or_default() += 1;
        }
    }
    // A wrapper cannot share a storage with another, and has no bfloat16.
    let lowered = plain::lower_with(value, |view| {
        let code = view.element.numpy_code.filter(|_| uses.get(&identity(&view.data)) == Some(&1));
        code.map(|code| wrap(view, code)).transpose()
    })?;

    let wrapper_of = |it: &Value| it.args().filter(|_| it.name() == Some(WRAPPED))?.item(0);
    let (pickle, holes) =
        Encoder::new().protocol(protocol).to_pieces(&lowered, Some(wrapper_of))?;
    let (mut inserts, mut inserted) = (Vec::new(), 0);
    for (at, hole) in holes {
        let parts = match hole {
            Hole::Bytes(bytes) => vec![bytes],
            Hole::AfterStandIn(wrapped) => {
                let data = wrapped.args().and_then(|args| args.item(1)?.as_buffer().cloned());
                vec![padding(at + inserted), data.ok_or_else(|| malformed(WRAPPED))?]
            }
        };
        inserted += parts.iter().map(|part| part.len()).sum::<usize>();
        inserts.extend(parts.into_iter().map(|part| (at, part)));
    }
    Ok(Pieces { pickle, inserts })
}

fn wrap(view: &View, code: &str) -> Result<Value> {
    let is_fortran = !view.is_dense(false) && view.is_dense(true);
    let data = if is_fortran { view.data.clone() } else { view.compact()?.data };
    let state = Value::dict([
        ("subclass", Value::global(ARRAY)),
        ("shape", Value::tuple(view.shape.iter().copied())),
        ("order", if is_fortran { "F" } else { "C" }.into()),
        ("dtype", values::dtype_call(code)),
        ("allow_mmap", true.into()),
        ("numpy_array_alignment_bytes", ALIGNMENT.into()),
    ]);
    let wrapper = Value::instance(&format!("{}.{WRAPPER}", MODULES[0]), state);
    Ok(Value::object(WRAPPED, [wrapper, data.into()], None))
}

/// What goes at this position of the file, so that the data which follows is aligned.
fn padding(position: usize) -> Buffer {
    let len = ALIGNMENT - (position + 1) % ALIGNMENT;
    [&[len as u8], &[0xff; ALIGNMENT][..len]].concat().into()
}
