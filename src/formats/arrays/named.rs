//! Taking a value apart for the formats that hold nothing but arrays.

use super::{Form, Forms};
use crate::formats::error::{Result, error};
use crate::pickle::{Kind, Value};

/// The entries of a dict whose keys are all strings, such as a module's `state_dict`.
pub(crate) fn named(value: &Value) -> Result<Vec<(String, Value)>> {
    // torch notes its layers' versions in an attribute, and loads a `state_dict` without them.
    let is_versions = |state: Value| state.entries().len() == 1 && state.get("_metadata").is_some();
    let is_ordered =
        value.name() == Some("collections.OrderedDict") && value.state().is_none_or(is_versions);
    if value.kind() != Kind::Dict && !is_ordered {
        return Err(error!(Data, "it is not a dict"));
    }
    let entry = |(key, value): (Value, Value)| match key.as_str() {
        Some(name) => Ok((name.into(), value)),
        None => Err(error!(Data, "one of its keys is not a string")),
    };
    value.entries().map(entry).collect()
}

impl Forms<'_> {
    /// Like [`form`](Self::form), but a parameter counts as its tensor, and a storage as nothing.
    pub(crate) fn array_or_tensor(&mut self, value: &Value) -> Result<Option<Form>> {
        let is_parameter = value.name() == Some("torch._utils._rebuild_parameter");
        let tensor = value.args().filter(|_| is_parameter).and_then(|args| args.item(0));
        let form = self.form(tensor.as_ref().unwrap_or(value))?;
        Ok(form.filter(|form| !matches!(form, Form::Storage(_))))
    }
}
