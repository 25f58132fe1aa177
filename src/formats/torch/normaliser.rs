//! Giving every array and tensor in a value its [one form](crate::formats::arrays).
//!
//! Any pickle may hold torch's tensors, so the other pickle formats go through this too.

use std::collections::HashMap;

use crate::formats::arrays::{Form, Forms, View};
use crate::formats::env::Env;
use crate::formats::error::Result;
use crate::pickle::Value;

/// What a persistent id stands for.
#[derive(Clone)]
pub(crate) enum Stored {
    /// A storage, or a window on one, as a view with one axis.
    Storage(View),
    Tensor(View),
    Class(Value),
}

pub(crate) type Resolve<'a> = &'a dyn Fn(&Value) -> Result<Stored>;

pub(crate) struct Normaliser<'a> {
    pub forms: Forms<'a>,
    /// Nothing if persistent ids are to stay as they are.
    pub(super) resolve: Option<Resolve<'a>>,
    /// The storage in each blob, by its address.
    pub(super) blobs: HashMap<usize, (Value, View)>,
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
            None => super::normalise(self, object)?
                .or_else(|| object.as_modern_ordered_dict(&self.forms.env.limits)),
        })
    }
}
