//! Writing a plain pickle, or joblib's variant of one.

use std::collections::HashMap;
use std::io::{self, Write};

use super::error::Result;
use super::input::Budget;
use super::normal::{Form, Normaliser};
use super::view::View;
use super::{joblib, torch};
use crate::pickle::{Buffer, Encoder, Hole, Value};

/// A pickle, and the large buffers that belong in it.
pub(super) struct Pieces(pub Vec<u8>, pub Vec<Hole>);

impl Pieces {
    pub(super) fn new(value: &Value, protocol: u8) -> Result<Self> {
        let (pickle, holes) = Encoder::new().protocol(protocol).to_pieces(value)?;
        Ok(Self(pickle, holes))
    }

    /// Without any padding.
    pub(super) fn len(&self) -> usize {
        self.0.len() + self.1.iter().map(|hole| hole.bytes.len()).sum::<usize>()
    }

    pub(super) fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let (mut done, mut added) = (0, 0);
        for Hole { at, bytes, is_trailer } in &self.1 {
            out.write_all(&self.0[done..*at])?;
            if *is_trailer {
                added += joblib::pad(out, at + added)?;
            }
            out.write_all(bytes)?;
            (done, added) = (*at, added + bytes.len());
        }
        out.write_all(&self.0[done..])
    }

    pub(super) fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len());
        self.write(&mut bytes).expect("a vector takes any write");
        bytes
    }
}

pub(super) fn identity(data: &Buffer) -> (usize, usize) {
    (data.as_ptr().addr(), data.len())
}

/// Arrays as calls that give writable ones, with each storage written once.
#[derive(Default)]
pub(super) struct Arrays(HashMap<(usize, usize), Value>);

impl Arrays {
    pub(super) fn lower(&mut self, view: &View) -> Value {
        let writable = || Value::object("builtins.bytearray", [view.data.clone()], None);
        view.to_array_on(self.0.entry(identity(&view.data)).or_insert_with(writable).clone())
    }
}

/// Turns a normal value into one that needs only NumPy and torch to load, or joblib too.
pub(super) fn lower(value: &Value, is_joblib: bool) -> Result<Value> {
    let budget = Budget::new(u64::MAX);
    let (mut forms, mut uses) = (Normaliser::saving(&budget), HashMap::<_, usize>::new());
    for object in value.objects().filter(|_| is_joblib) {
        if let Some(Form::Array(view)) = forms.form(&object)? {
            *uses.entry(identity(&view.data)).or_default() += 1;
        }
    }
    let mut arrays = Arrays::default();
    let mut tensors = torch::Lowering::new(torch::Storages::Blobs);
    value.rewrite(&mut |object| match forms.form(object)? {
        // joblib's own form cannot share a storage, and has no bfloat16.
        Some(Form::Array(view))
            if uses.get(&identity(&view.data)) == Some(&1) && !view.element.code.is_empty() =>
        {
            joblib::wrap(&view).map(Some)
        }
        Some(Form::Array(view)) => Ok(Some(arrays.lower(&view))),
        form => tensors.lower(form, object, &mut forms),
    })
}
