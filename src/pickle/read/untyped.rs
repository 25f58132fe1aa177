//! Values that are read before their type is known.
//!
//! Under `flatten`, `tag` and `untagged`, serde asks for anything, keeps that in a tree of its own,
//! and fits the tree to the type later. So each value must take one form, which no type can misread:
//!
//! | Value | Form |
//! | --- | --- |
//! | A NumPy scalar, a path, a date and the like | The plain value that it stands for |
//! | An object whose fields have names | A map of those |
//! | Any other object | Its [parts](crate::pickle::object), under a first key that no struct accepts |
//!
//! A value that could have taken another form is noted, so that an error in the tree can name it.
//! So is a float that an `f32` cannot hold. serde would narrow that to infinity with no error, and
//! the only trace is the processor's flag.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use super::cursor::Cursor;
use super::tape::{Chain, Container, Data, Id};
use crate::pickle::Error;
use crate::sys::float;

/// An error names no more values than this, and none that lies deeper.
const MOST_NAMED: usize = 3;
const DEEPEST_NAMED: usize = 16;

/// The form that a value was given in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Bytes,
    Map,
    Parts,
    Scalar,
    Tensor,
    Text,
    WideFloat,
}

impl Form {
    fn what_reads_it(self) -> &'static str {
        match self {
            Self::Bytes => "bytes, such as a Vec<u8> with the buffer attribute",
            Self::Map => "a struct or a map",
            Self::Parts => "a pickle::Value, or through a reducer",
            Self::Scalar => "a plain value",
            Self::Tensor => "a tensor, or a Vec with the buffer attribute",
            Self::Text => "text",
            Self::WideFloat => "an f64",
        }
    }
}

/// What has been noted of one pickle.
#[derive(Default)]
pub(super) struct Untyped {
    forms: RefCell<Vec<(Id, Form)>>,
    has_wide_float: Cell<bool>,
}

/// Whether it is finite, and would not be as an `f32`. It leaves the processor's flag alone.
#[inline]
pub(super) fn is_too_wide_for_f32(value: f64) -> bool {
    /// Half a step past the greatest.
    const ROUNDS_TO_INFINITY: f64 = f32::MAX as f64 + (1u128 << 103) as f64;
    (ROUNDS_TO_INFINITY..f64::INFINITY).contains(&value.abs())
}

/// `value`, unless an `f32` cannot hold it.
#[inline]
pub(super) fn fit_for_f32(value: f64) -> Result<f64, Error> {
    if is_too_wide_for_f32(value) {
        return Err(Error::data(format_args!("{value:e} is too large for an f32")));
    }
    Ok(value)
}

impl Cursor<'_, '_> {
    pub(super) fn note_form(self, form: Form) {
        self.source.untyped.forms.borrow_mut().push((self.id, form));
    }

    /// Is told of each float that this node gives to a type that takes anything.
    #[inline]
    pub(super) fn note_float(self, value: f64) {
        if is_too_wide_for_f32(value) {
            self.note_form(Form::WideFloat);
            if !self.source.untyped.has_wide_float.replace(true) {
                float::forget_overflow();
            }
        }
    }

    /// Fails if a float in this node has become infinite on its way into `value`.
    #[inline]
    pub(super) fn check_floats<T>(self, value: T) -> Result<T, Error> {
        if self.source.untyped.has_wide_float.get() && float::has_overflowed_for(&value) {
            self.source.untyped.forms.borrow_mut().retain(|&(_, form)| form == Form::WideFloat);
            return Err(self.with_suspects(Error::data("a number is too large for an f32")));
        }
        Ok(value)
    }

    /// Names the noted values that lie in this node, in an error that has arisen here.
    #[cold]
    pub(super) fn with_suspects(self, error: Error) -> Error {
        let forms = self.source.untyped.forms.borrow();
        if forms.is_empty() || error.offset().is_some() {
            return error;
        }
        let (forms, seen, found) = (forms.iter().copied().collect(), HashSet::new(), Vec::new());
        let mut search = Search { forms, seen, path: Vec::new(), found };
        search.look_in(self);
        match search.found.join("; ") {
            none if none.is_empty() => error,
            all => error.with_advice(format_args!("under flatten, tag or untagged, {all}")),
        }
    }
}

struct Search {
    forms: HashMap<Id, Form>,
    seen: HashSet<Id>,
    path: Vec<String>,
    found: Vec<String>,
}

impl Search {
    fn look_in(&mut self, node: Cursor<'_, '_>) {
        let is_done = self.found.len() == MOST_NAMED || self.path.len() > DEEPEST_NAMED;
        if is_done || !self.seen.insert(node.id) {
            return;
        }
        if let Some(&form) = self.forms.get(&node.id) {
            let place = if self.path.is_empty() { "it".into() } else { self.path.concat() };
            let (what, readers) = (node.describe(), form.what_reads_it());
            self.found.push(format!("{place} ({what}) reads only as {readers}"));
            if form != Form::Map {
                return;
            }
        }
        let tape = node.source.tape;
        match (*node.data(), node.object()) {
            (Data::Container(Container::Dict, chain), _) => self.entries(node, tape.items(chain)),
            (Data::Container(_, chain), _) => self.items(node, chain),
            (_, Some(object)) => {
                self.items(node, object.items);
                self.entries(node, tape.items(object.entries));
                let fields = node.fields(object).and_then(|fields| fields.by_name(tape));
                self.entries(node, fields.into_iter().flatten());
            }
            _ => {}
        }
    }

    fn items(&mut self, outer: Cursor<'_, '_>, items: Chain) {
        for (index, item) in outer.source.tape.items(items).enumerate() {
            self.look_under(index.to_string(), outer.at(item));
        }
    }

    fn entries(&mut self, outer: Cursor<'_, '_>, mut entries: impl Iterator<Item = Id>) {
        while let Some((key, value)) = entries.next().zip(entries.next()) {
            self.look_under(outer.at(key).as_key(), outer.at(value));
        }
    }

    fn look_under(&mut self, key: String, node: Cursor<'_, '_>) {
        self.path.push(format!("[{key}]"));
        self.look_in(node);
        self.path.pop();
    }
}
