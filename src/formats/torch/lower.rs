//! Writing tensors as torch does.

use std::collections::HashMap;

use super::legacy;
use super::normaliser::{FROM_BYTES, Normaliser, Subclass, no_hooks};
use super::storage::storage_class;
use crate::formats::arrays::{Form, View, WritableArrays, identity};
use crate::formats::env::Env;
use crate::formats::error::{Result, error};
use crate::pickle::Value;
use crate::tensor::DType;

/// Where storages go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::formats) enum Storages {
    /// Into the pickle.
    Blobs,
    Zip,
    /// A tar's members, and the tensors too.
    Tar,
}

/// A buffer's identity, and the dtype that it is seen as.
type Typed = ((usize, usize), &'static str);

pub(in crate::formats) struct Lowering<'a> {
    env: &'a Env,
    place: Storages,
    /// Each one's key is its place here. In a tar, it is twice that.
    pub(super) storages: Vec<View>,
    /// For a tar, each with its storage's place. Each one's key is twice its own, plus one.
    pub(super) tensors: Vec<(View, usize)>,
    known: HashMap<Typed, (usize, Value)>,
}

impl<'a> Lowering<'a> {
    pub(in crate::formats) fn new(place: Storages, env: &'a Env) -> Self {
        Self { env, place, storages: Vec::new(), tensors: Vec::new(), known: HashMap::new() }
    }

    /// Lowers all of a normal value, for one of torch's files.
    pub(super) fn run(&mut self, value: &Value, keeps_arrays: bool) -> Result<Value> {
        if value.objects().any(|object| object.persistent_id().is_some()) {
            return Err(error!(
                Data,
                "torch's files cannot hold persistent ids other than their own"
            ));
        }
        if value.has_nested_none() {
            let advice = "save a .pkl, or use an enum in place of the outer Option";
            return Err(error!(Data, "torch's files cannot tell Some(None) from None; {advice}"));
        }
        let (mut normaliser, mut arrays) =
            (Normaliser::saving(self.env), WritableArrays::default());
        value.rewrite(&self.env.limits, &mut |object| match normaliser.forms.form(object)? {
            Some(Form::Array(view)) if keeps_arrays => Ok(Some(arrays.lower(&view))),
            form => self.lower(form, object, &mut normaliser),
        })
    }

    pub(in crate::formats) fn lower(
        &mut self,
        form: Option<Form>,
        object: &Value,
        normaliser: &mut Normaliser<'_>,
    ) -> Result<Option<Value>> {
        let (view, requires_grad) = match form {
            Some(Form::Array(view)) => (view, false),
            Some(Form::Tensor(view, requires_grad)) => (view, requires_grad),
            Some(Form::Storage(view)) => return Ok(Some(self.storage(&view)?.1)),
            None => {
                let Some(subclass) = Subclass::of(object, normaliser)? else { return Ok(None) };
                let (function, args) = self.call(&subclass.view, subclass.requires_grad)?;
                return Ok(Some(subclass.made_by(function, Value::tuple(args))));
            }
        };
        if self.place == Storages::Tar && !requires_grad && view.element.torch_class.is_some() {
            let view = forwards(&view, self.env)?;
            let (storage, _) = self.storage(&view)?;
            self.tensors.push((view, storage));
            return Ok(Some(Value::persistent((2 * self.tensors.len() - 1).to_string())));
        }
        let (function, args) = self.call(&view, requires_grad)?;
        Ok(Some(Value::object(function, args, None)))
    }

    fn call(&mut self, view: &View, requires_grad: bool) -> Result<(&'static str, Vec<Value>)> {
        let view = forwards(view, self.env)?;
        let [shape, _, _, offset, strides, requires_grad] = view.to_arguments(requires_grad);
        let mut args =
            vec![self.storage(&view)?.1, offset, shape, strides, requires_grad, no_hooks()];
        if view.element.torch_class.is_some() {
            return Ok(("torch._utils._rebuild_tensor_v2", args));
        }
        args.push(Value::global(&format!("torch.{}", view.element.name)));
        Ok(("torch._utils._rebuild_tensor_v3", args))
    }

    /// The place of the storage under `view`, and what stands for it in the pickle.
    fn storage(&mut self, view: &View) -> Result<(usize, Value)> {
        // Outside a zip, torch cannot read the untyped storages that it writes. Bytes do as well.
        let is_untyped = view.element.torch_class.is_none();
        let element = if is_untyped { DType::U8.element_type() } else { view.element };
        let key = (identity(&view.data), view.element.name);
        if let Some(known) = self.known.get(&key) {
            return Ok(known.clone());
        }
        let (place, count) = (self.storages.len(), view.data.len() / element.size);
        let all = View::new(element, (vec![count], vec![1], 0), view.data.clone())?;
        let value = match self.place {
            Storages::Blobs => Value::object(FROM_BYTES, [legacy::blob(&all)?], None),
            Storages::Tar => Value::persistent((2 * place).to_string()),
            Storages::Zip => {
                let (class, name) = (storage_class(view.element), place.to_string().into());
                Value::persistent(Value::tuple([
                    "storage".into(),
                    class,
                    name,
                    "cpu".into(),
                    count.into(),
                ]))
            }
        };
        self.storages.push(all);
        Ok(self.known.entry(key).or_insert((place, value)).clone())
    }
}

/// torch has no negative strides.
fn forwards(view: &View, env: &Env) -> Result<View> {
    if view.strides.iter().any(|&stride| stride < 0) { view.compact(env) } else { Ok(view.clone()) }
}
