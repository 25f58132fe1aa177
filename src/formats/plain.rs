//! Writing a plain pickle.

use super::arrays::{Form, View, WritableArrays};
use super::env::Env;
use super::error::Result;
use super::torch::{Lowering, Normaliser, Storages};
use crate::pickle::Value;

/// Turns a normalised value into one that needs only NumPy and torch to load.
pub(crate) fn lower(value: &Value, env: &Env) -> Result<Value> {
    lower_with(value, env, |_| Ok(None))
}

/// Like [`lower`], but `own_form` may say what is to stand for an array.
pub(super) fn lower_with(
    value: &Value,
    env: &Env,
    own_form: impl Fn(&View) -> Result<Option<Value>>,
) -> Result<Value> {
    let (mut normaliser, mut arrays) = (Normaliser::saving(env), WritableArrays::default());
    let mut tensors = Lowering::new(Storages::Blobs, env);
    value.rewrite(&env.limits, &mut |object| match normaliser.forms.form(object)? {
        Some(Form::Array(view)) => Ok(own_form(&view)?.or_else(|| Some(arrays.lower(&view)))),
        form => tensors.lower(form, object, &mut normaliser),
    })
}
