//! Giving every array and tensor in a value its [one form](crate::formats::arrays).
//!
//! Any pickle may hold torch's tensors, so the other pickle formats go through this too.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::legacy;
use super::storage::{Stored, element_of, element_of_dtype};
use crate::formats::arrays::{Form, Forms, View};
use crate::formats::env::Env;
use crate::formats::error::{Error, Result, error};
use crate::formats::input::{Input, Whole};
use crate::formats::parts::{malformed, number, numbers, parts};
use crate::pickle::Value;
use crate::tensor::{DType, FROM_TORCH, Storage};

const FROM_STORAGE: &str = "torch._utils._rebuild_tensor";
const FROM_TYPE: &str = "torch._tensor._rebuild_from_type_v2";
/// How tensors are saved on devices with no storages, such as XLA's.
const FROM_DEVICE: [&str; 3] = [
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_xla_tensor",
];
pub(super) const FROM_BYTES: &str = "torch.storage._load_from_bytes";

pub(crate) type Resolve<'a> = &'a dyn Fn(&Value) -> Result<Stored>;

pub(crate) struct Normaliser<'a> {
    pub forms: Forms<'a>,
    /// Nothing if persistent ids are to stay as they are.
    resolve: Option<Resolve<'a>>,
    /// The storage in each blob, by its address.
    blobs: HashMap<usize, (Value, View)>,
}

impl<'a> Normaliser<'a> {
    pub(in crate::formats) fn loading(env: &'a Env, resolve: Option<Resolve<'a>>) -> Self {
        Self { forms: Forms::loading(env), resolve, blobs: HashMap::new() }
    }

    pub(crate) fn saving(env: &'a Env) -> Self {
        Self { forms: Forms::saving(env), resolve: None, blobs: HashMap::new() }
    }

    pub(crate) fn run(mut self, value: &Value) -> Result<Value> {
        value.rewrite(&self.forms.env.limits, &mut |object| self.replace(object))
    }

    pub(crate) fn replace(&mut self, object: &Value) -> Result<Option<Value>> {
        Ok(match self.forms.form(object)? {
            Some(Form::Array(view)) => Some(view.to_array()),
            Some(Form::Tensor(view, requires_grad)) => Some(view.to_tensor(requires_grad)),
            Some(Form::Storage(view)) => Some(view.to_storage()),
            None if object.name().is_some_and(|name| name.starts_with("numpy")) => {
                self.forms.normalise_numpy(object)?
            }
            None => normalise(self, object)?
                .or_else(|| object.as_modern_ordered_dict(&self.forms.env.limits)),
        })
    }
}

/// The normal value of a [`legacy`] stream, whose magic has been read.
pub(in crate::formats) fn read_legacy(input: &mut Input<'_>, env: &Env) -> Result<Value> {
    let (object, data) = legacy::read_parts(input, env)?;
    Normaliser::loading(env, Some(&|id| legacy::Id::resolve(id, &data))).run(&object)
}

/// A tensor of a subclass, or one with attributes, in its normal form.
pub(crate) struct Subclass {
    pub view: View,
    pub(super) requires_grad: bool,
    class: Value,
    state: Value,
}

impl Subclass {
    /// Nothing if `object` is something else, or wraps something other than a dense tensor.
    pub(crate) fn of(object: &Value, normaliser: &mut Normaliser<'_>) -> Result<Option<Self>> {
        let args = object.args().filter(|_| object.name() == Some(FROM_TYPE));
        let Some([function, class, args, state]) = args.as_ref().and_then(parts) else {
            return Ok(None);
        };
        let tensor = rebuild(normaliser, function.name().unwrap_or_default(), &args)?;
        Ok(tensor.map(|(view, requires_grad)| Self { view, requires_grad, class, state }))
    }

    /// The same, with `view` as its elements.
    pub(crate) fn on(&self, view: &View) -> Value {
        self.made_by(FROM_TORCH, Value::tuple(view.to_arguments(self.requires_grad)))
    }

    pub(super) fn made_by(&self, function: &str, args: Value) -> Value {
        Value::object(
            FROM_TYPE,
            [Value::global(function), self.class.clone(), args, self.state.clone()],
            None,
        )
    }
}

fn normalise(normaliser: &mut Normaliser<'_>, object: &Value) -> Result<Option<Value>> {
    if let Some((view, requires_grad)) = tensor(normaliser, object)? {
        return Ok(Some(view.to_tensor(requires_grad)));
    }
    match stored(normaliser, object)? {
        Some(Stored::Class(class)) => return Ok(Some(class)),
        Some(Stored::Storage(view) | Stored::Tensor(view)) => {
            let env = normaliser.forms.env;
            env.budget.spend(if view.is_dense(false) { 0 } else { view.byte_len() as u64 })?;
            return Ok(Some(view.compact(env)?.to_storage()));
        }
        None => {}
    }
    let name = object.name().unwrap_or_default();
    let (Some(state), "torch.nn.parameter.Parameter" | "torch.autograd.variable.Variable") =
        (object.state(), name)
    else {
        return Ok(Subclass::of(object, normaliser)?.map(|subclass| subclass.on(&subclass.view)));
    };
    // Until early 2017 the state had five items with the tensor first, and then three without it.
    let (data, requires_grad) = match state.items().len() {
        5 => (state.item(0), state.item(3)),
        _ => (object.args().and_then(|args| args.item(0)), state.item(0)),
    };
    let requires_grad = requires_grad.and_then(|flag| flag.as_bool()).unwrap_or(true);
    let (view, _) =
        tensor(normaliser, &data.unwrap_or_default())?.ok_or_else(|| malformed(name))?;
    if name.ends_with("Variable") {
        return Ok(Some(view.to_tensor(requires_grad)));
    }
    let args = [view.to_tensor(false), requires_grad.into(), no_hooks()];
    Ok(Some(Value::object("torch._utils._rebuild_parameter", args, None)))
}

pub(super) fn no_hooks() -> Value {
    Value::object::<Value>("collections.OrderedDict", [], None)
}

/// What a persistent id, a blob or a storage's own form stands for.
fn stored(normaliser: &mut Normaliser<'_>, object: &Value) -> Result<Option<Stored>> {
    if let Some(id) = object.persistent_id() {
        return normaliser.resolve.map(|resolve| resolve(&id)).transpose();
    }
    if let Some(Form::Storage(view)) = normaliser.forms.form(object)? {
        return Ok(Some(Stored::Storage(view)));
    }
    let Some(args) = object.args().filter(|_| object.name() == Some(FROM_BYTES)) else {
        return Ok(None);
    };
    let env = normaliser.forms.env;
    let blob = args.item(0).unwrap_or_default();
    let bytes = blob.as_bytes().ok_or_else(|| malformed(FROM_BYTES))?;
    let (_, storage) = match normaliser.blobs.entry(bytes.as_ptr().addr()) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => {
            let storage = legacy::read_blob(&mut Whole::bytes(bytes, env).part(0, u64::MAX), env)?;
            new.insert((blob.clone(), storage))
        }
    };
    Ok(Some(Stored::Storage(storage.clone())))
}

/// A dense tensor in any of its forms, with `requires_grad`.
fn tensor(normaliser: &mut Normaliser<'_>, object: &Value) -> Result<Option<(View, bool)>> {
    if let (Some(id), Some(resolve)) = (object.persistent_id(), normaliser.resolve) {
        return Ok(if let Stored::Tensor(view) = resolve(&id)? {
            Some((view, false))
        } else {
            None
        });
    }
    match (object.class().and_then(|class| element_of(&class, "Tensor")), object.state()) {
        (Some(element), Some(state)) if state.item(0) == Some(Value::none()) => {
            Ok(Some((View::dense(element, vec![0], false, Vec::new().into())?, false)))
        }
        (Some(_), Some(state)) => rebuild(normaliser, FROM_STORAGE, &state),
        _ => match (object.name(), object.args()) {
            (Some(name), Some(args)) => rebuild(normaliser, name, &args),
            _ => Ok(None),
        },
    }
}

/// What `name(*args)` would give, if that is one of the functions that make a dense tensor.
fn rebuild(
    normaliser: &mut Normaliser<'_>,
    name: &str,
    args: &Value,
) -> Result<Option<(View, bool)>> {
    let flags_at = match name.strip_prefix(FROM_STORAGE) {
        Some("" | "_v2") => 6,
        Some("_v3") => 7,
        _ if FROM_DEVICE.contains(&name) => return from_device(normaliser, name, args).map(Some),
        _ => return (name == FROM_TORCH).then(|| normaliser.forms.tensor(args)).transpose(),
    };
    let arg = |place| args.item(place).unwrap_or_default();
    let storage = match stored(normaliser, &arg(0))? {
        Some(Stored::Storage(storage)) => storage,
        _ if normaliser.resolve.is_none() && arg(0).persistent_id().is_some() => return Ok(None),
        _ => return Err(malformed(name)),
    };
    let element = match flags_at {
        7 => element_of_dtype(&arg(6))?,
        _ => storage.element,
    };
    let layout = || {
        let start = storage.offset * storage.element.size / element.size;
        Some((numbers(&arg(2))?, numbers(&arg(3))?, number::<usize>(&arg(1))?.checked_add(start)?))
    };
    let mut view = View::new(element, layout().ok_or_else(|| malformed(name))?, storage.data)?;
    let (env, flags) = (normaliser.forms.env, arg(flags_at));
    // Each look at the flags is a linear search, and every tensor may share one large dict of them.
    env.limits.note_steps(flags.entries().len() / 4);
    let is_set = |flag| flags.get(flag).and_then(|flag| flag.as_bool()) == Some(true);
    if is_set("conj") || is_set("neg") {
        env.budget.spend(view.data.len() as u64)?;
        view = flip_signs(view, [is_set("neg"), is_set("neg") != is_set("conj")], env)?;
    }
    Ok(Some((view, arg(4).as_bool() == Some(true))))
}

/// The arguments are a copy on the CPU, as an array or a tensor, then the dtype, the device and
/// `requires_grad`.
fn from_device(normaliser: &mut Normaliser<'_>, name: &str, args: &Value) -> Result<(View, bool)> {
    let [copy, dtype, _, requires_grad] = parts(args).ok_or_else(|| malformed(name))?;
    let is_direct = copy.name().is_some_and(|it| it == FROM_TORCH || it.starts_with(FROM_STORAGE));
    let view = if is_direct {
        tensor(normaliser, &copy)?.map(|(view, _)| view)
    } else {
        let array = normaliser.forms.normalise_numpy(&copy)?.unwrap_or(copy);
        normaliser.forms.form(&array)?.map(Form::into_view)
    };
    let (view, element) = (view.ok_or_else(|| malformed(name))?, element_of_dtype(&dtype)?);
    let view = match (view.element.dtype, element.dtype) {
        _ if view.element == element => view,
        // NumPy has no bfloat16, so it was widened. It is the upper half of each number.
        (Some(DType::F32), Some(DType::BF16)) => {
            let strides = view.strides.iter().map(|stride| stride.wrapping_mul(2)).collect();
            let halves = View::new(element, (view.shape, strides, 2 * view.offset + 1), view.data)?;
            normaliser.forms.env.budget.spend(halves.byte_len() as u64)?;
            halves.compact(normaliser.forms.env)?
        }
        _ => return Err(malformed(name)),
    };
    Ok((view, requires_grad.as_bool() == Some(true)))
}

/// Does what torch has only noted: negates the real parts, the imaginary ones, or both.
fn flip_signs(view: View, flips: [bool; 2], env: &Env) -> Result<View> {
    let (element, name) = (view.element, view.element.name);
    if !name.contains("float") && !name.contains("complex") {
        return Err(error!(Unsupported, "a tensor of {name} is marked as negated"));
    }
    let data = Storage::filled(view.data.len(), env.placement, |out| {
        out.copy_from_slice(&view.data);
        let flips = flips.into_iter().take(element.size / element.number_size()).cycle();
        for (number, flips) in out.chunks_exact_mut(element.number_size()).zip(flips) {
            number[element.number_size() - 1] ^= u8::from(flips) << 7;
        }
        Ok::<_, Error>(())
    })?;
    Ok(View { data, ..view })
}
