//! Writing a plain pickle, or joblib's variant of one.

use std::collections::HashMap;

use super::arrays::{Form, WritableArrays, identity};
use super::error::Result;
use super::torch::Normaliser;
use super::{joblib, torch};
use crate::pickle::Value;

/// Turns a normal value into one that needs only NumPy and torch to load, or joblib too.
pub(crate) fn lower(value: &Value, is_joblib: bool) -> Result<Value> {
    let (mut normaliser, mut uses) = (Normaliser::saving(), HashMap::<_, usize>::new());
    for object in value.objects().filter(|_| is_joblib) {
        if let Some(Form::Array(view)) = normaliser.forms.form(&object)? {
            *uses.entry(identity(&view.data)).or_default() += 1;
        }
    }
    let mut arrays = WritableArrays::default();
    let mut tensors = torch::Lowering::new(torch::Storages::Blobs);
    value.rewrite(&mut |object| match normaliser.forms.form(object)? {
        // joblib's own form cannot share a storage, and has no bfloat16.
        Some(Form::Array(view))
            if uses.get(&identity(&view.data)) == Some(&1) && !view.element.code.is_empty() =>
        {
            joblib::wrap(&view).map(Some)
        }
        Some(Form::Array(view)) => Ok(Some(arrays.lower(&view))),
        form => tensors.lower(form, object, &mut normaliser),
    })
}
