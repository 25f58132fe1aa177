//! joblib's files: a pickle in which each array is a wrapper, whose `BUILD` is followed by its data.
//!
//! Before the data comes padding, if the wrapper names an alignment: a byte that counts it, and
//! that many bytes. An array of objects is followed by a whole pickle instead.

use std::collections::HashMap;
use std::io::Read;

use super::arrays::{Dense, Form, Forms, View, identity};
use super::env::Env;
use super::error::{Error, Result, error};
use super::input::Input;
use super::libraries::{JOBLIB_MODULES, Libraries, Names};
use super::output::Pieces;
use super::parts::{malformed, number, numbers};
use super::plain;
use super::torch::Normaliser;
use crate::pickle::{Buffer, Encoder, Hole, Kind, Pause, Piecewise, Value};
use crate::tensor::Placement;
use crate::tensor::numpy::ARRAY;
use crate::tensor::numpy::values::{self, AnyDType};

const WRAPPER: &str = "NumpyArrayWrapper";
const ALIGNMENT: usize = 16;

pub(super) fn too_old() -> Error {
    let advice = "convert it in Python with joblib.dump(joblib.load(old), new)";
    error!(Unsupported, "it was saved by joblib before 0.10; {advice}")
}

/// A pickle that has been read to its end, and the arrays that were spliced into it.
#[derive(Default)]
pub(crate) struct Spliced {
    pub pickle: Piecewise,
    arrays: Vec<Value>,
    names: Names,
}

impl Spliced {
    /// A plain pickle is one with no arrays.
    pub(super) fn read(input: &mut Input<'_>, env: &Env) -> Result<Self> {
        let Self { mut pickle, mut arrays, mut names } = Self::default();
        let is_wrapper =
            |module: &str, name: &str| name == WRAPPER && JOBLIB_MODULES.contains(&module);
        loop {
            match pickle.gather(
                input,
                #[cfg_attr(not(debug_assertions), inline(always))]
                |op| names.follow(op),
            )? {
                Pause::Built if names.include(Libraries::JOBLIB) => {
                    if let Some(state) = pickle.built(is_wrapper, &env.limits)? {
                        pickle.append_to_built(arrays.len() as u32);
                        arrays.push(read_array(input, &state, env)?);
                    }
                }
                Pause::Built => {}
                // The run is read into the memory that it will stay in. Mere bytes stay out of the
                // arena.
                Pause::Before(run)
                    if names.include(Libraries::NUMPY) || env.placement == Placement::Private =>
                {
                    pickle.take_run(run, input.storage((run.len, 1), None, env)?);
                }
                Pause::Before(run) => pickle.keep_run(run, input)?,
                Pause::Ended => return Ok(Self { pickle, arrays, names }),
            }
        }
    }

    /// Whether normalising would change nothing, but for NumPy's arrays if the caller
    /// `takes_arrays` as they are, and the pickle has only the opcodes of today's Python.
    pub(crate) fn needs_no_change(&self, takes_arrays: bool) -> bool {
        let has_arrays = self.names.include(Libraries::NUMPY);
        self.pickle.is_modern() && !self.needs_normalising() && (takes_arrays || !has_arrays)
    }

    /// Whether the pickle may have tensors or joblib's arrays, which nothing reads as they are.
    pub(super) fn needs_normalising(&self) -> bool {
        self.names.include(Libraries::JOBLIB) || self.names.include(Libraries::TORCH)
    }

    /// The pickle's value, normalised.
    pub(super) fn finish(self, env: &Env) -> Result<Value> {
        assemble(&self.pickle.finish(&env.limits)?, &self.arrays, env)
    }
}

/// Puts each of `arrays` in its wrapper's place, and normalises the rest.
fn assemble(value: &Value, arrays: &[Value], env: &Env) -> Result<Value> {
    let mut normaliser = Normaliser::loading(env, None);
    value.rewrite(&env.limits, &mut |object| {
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

fn read_array(input: &mut Input<'_>, state: &Value, env: &Env) -> Result<Value> {
    let field = |name| state.get(name).ok_or_else(|| malformed(WRAPPER));
    let (class, shape, dtype) = (field("subclass")?, field("shape")?, field("dtype")?);
    if AnyDType::has_objects(&dtype, &env.limits) {
        return Ok(Piecewise::read(input, &env.limits)?);
    }
    let size = AnyDType::read(&dtype, &env.limits).and_then(|dtype| dtype.ok()?.size());
    let size =
        size.ok_or_else(|| error!(Unsupported, "an array has a dtype whose size is unknown"))?;
    if state.get("numpy_array_alignment_bytes").is_some_and(|bytes| bytes.kind() != Kind::None) {
        let [padding] = input.array()?;
        input.read_exact(&mut [0; 256][..padding.into()])?;
    }

    let lengths: Vec<usize> = numbers(&shape).ok_or_else(|| malformed(WRAPPER))?;
    let is_fortran = field("order")?.as_str() == Some("F");
    // What was mapped from a file is an ordinary array once it is loaded.
    let is_mapped = class.name().is_some_and(|name| name.ends_with(".memmap"));
    let class = if is_mapped { Value::global(ARRAY) } else { class };
    Dense { class, dtype, size, shape: lengths, is_fortran }.read(input, env)
}

/// While a file is written, an array is this call, of its wrapper and its data. It is not a name
/// that Python could have, and it never reaches the file.
const WRAPPED: &str = "(joblib).wrapped";

/// Pickles a normalised value, with each array's data spliced in after its wrapper.
pub(super) fn prepare(value: &Value, protocol: u8, env: &Env) -> Result<Pieces> {
    let (mut forms, mut uses) = (Forms::saving(env), HashMap::<_, usize>::new());
    for object in value.objects() {
        if let Some(Form::Array(view)) = forms.form(&object)? {
            *uses.entry(identity(&view.data)).or_default() += 1;
        }
    }
    // A wrapper cannot share a storage with another, and has no bfloat16.
    let lowered = plain::lower_with(value, env, |view| {
        let code = view.element.numpy_code.filter(|_| uses.get(&identity(&view.data)) == Some(&1));
        code.map(|code| wrap(view, code, env)).transpose()
    })?;

    let wrapper_of = |it: &Value| it.args().filter(|_| it.name() == Some(WRAPPED))?.item(0);
    let (pickle, holes) =
        Encoder::new().protocol(protocol).to_pieces(&lowered, Some(wrapper_of), &env.limits)?;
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

fn wrap(view: &View, code: &str, env: &Env) -> Result<Value> {
    let (data, is_fortran) = view.in_either_order(env)?;
    let state = Value::dict([
        ("subclass", Value::global(ARRAY)),
        ("shape", Value::tuple(view.shape.iter().copied())),
        ("order", if is_fortran { "F" } else { "C" }.into()),
        ("dtype", values::dtype_call(code)),
        ("allow_mmap", true.into()),
        ("numpy_array_alignment_bytes", ALIGNMENT.into()),
    ]);
    let wrapper = Value::instance(&format!("{}.{WRAPPER}", JOBLIB_MODULES[0]), state);
    Ok(Value::object(WRAPPED, [wrapper, data.into()], None))
}

/// What goes at this position of the file, so that the data which follows is aligned.
fn padding(position: usize) -> Buffer {
    let len = ALIGNMENT - (position + 1) % ALIGNMENT;
    [&[len as u8], &[0xff; ALIGNMENT][..len]].concat().into()
}
