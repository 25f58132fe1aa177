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
//! Arrays are first given as tensors, and if that fails, all is read again with them as numbers.
//!
//! Two mistakes in the tree bring no error, and are found by their traces:
//!
//! - serde narrows a float that an `f32` cannot hold to infinity. That sets the processor's flag.
//! - `untagged` and a flattened `Option` drop an error, and go on without the value. But it was our
//!   type of error that they made, and its [`Traces`] are counted.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use serde::Deserialize;

use super::cursor::Cursor;
use super::tape::{Chain, Container, Data, Id};
use crate::pickle::Error;
use crate::pickle::scope::{self, Refusal, Traces};
use crate::sys::float;

/// Each takes 32 bytes of serde's tree, and any error at all leads to the second reading.
const MOST_NUMBERS: usize = 1 << 20;

/// An error names no more values than this, and none that lies deeper.
const MOST_NAMED: usize = 3;
const DEEPEST_NAMED: usize = 16;

/// The form that a value was given in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Bytes,
    Decimal,
    Map,
    Moment,
    Parts,
    Scalar,
    Span,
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
            Self::Span => "a Duration",
            Self::Tensor => "a tensor, unless all arrays there are small and read as numbers",
            Self::Decimal | Self::Moment | Self::Text => "text",
            Self::WideFloat => "an f64",
        }
    }

    /// What a type does if it would have read the value in another form.
    fn telling_refusal(self) -> Option<Refusal> {
        match self {
            Self::Parts | Self::Span | Self::Tensor => Some(Refusal::Map),
            Self::Map => Some(Refusal::MapForItems),
            Self::Decimal => Some(Refusal::TextForFloat),
            Self::Moment => Some(Refusal::TextForSystemTime),
            Self::Bytes => Some(Refusal::BytesForItems),
            Self::Scalar => Some(Refusal::NumberForTensor),
            Self::Text | Self::WideFloat => None,
        }
    }
}

/// What has been noted of one pickle.
#[derive(Default)]
pub(super) struct Untyped {
    forms: RefCell<Vec<(Id, Form)>>,
    has_wide_float: Cell<bool>,
    /// How many [guarded](crate::pickle::object::GUARD) keys have been given out.
    pub guards: Cell<u32>,
    /// On the second reading, how many more of the arrays' elements may be given as plain numbers.
    pub numbers_left: Cell<Option<usize>>,
}

impl Untyped {
    fn has(&self, form: Form) -> bool {
        self.forms.borrow().iter().any(|noted| noted.1 == form)
    }
}

/// Whether a float is finite, and would not be as an `f32`. The test leaves the processor's flag
/// alone.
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

impl<'de> Cursor<'_, 'de> {
    /// Reads this node, which is the pickle's whole value.
    #[inline]
    pub(super) fn read_all<T: Deserialize<'de>>(self) -> Result<T, Error> {
        let (untyped, mut first_error) = (&self.source.untyped, None);
        loop {
            let before = Traces::so_far();
            let error = match self.read(self.id, std::marker::PhantomData) {
                Ok(value) if untyped.forms.borrow().is_empty() => return Ok(value),
                Ok(value) => match self.find_mistake(&value, before) {
                    None => return Ok(value),
                    Some(mistake) => self.with_suspects(mistake),
                },
                Err(error) => error,
            };
            let error = first_error.take().unwrap_or(error);
            if !untyped.has(Form::Tensor)
                || untyped.numbers_left.replace(Some(MOST_NUMBERS)).is_some()
            {
                return Err(error);
            }
            untyped.forms.take();
            untyped.guards.take();
            untyped.has_wide_float.take();
            scope::with_extras(|extras| std::mem::take(&mut extras.steps));
            first_error = Some(error);
        }
    }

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

    fn find_mistake<T>(self, value: &T, before: Traces) -> Option<Error> {
        let (untyped, now) = (&self.source.untyped, Traces::so_far());
        let mut forms = untyped.forms.borrow_mut();
        if untyped.has_wide_float.get() && float::has_overflowed_for(value) {
            forms.retain(|&(_, form)| form == Form::WideFloat);
            return Some(Error::data("a number is too large for an f32"));
        }
        let are_guards_read =
            now.guards_read.wrapping_sub(before.guards_read) >= untyped.guards.get();
        let has_happened =
            |kind: Refusal| now.refusals[kind as usize] != before.refusals[kind as usize];
        forms.retain(|&(_, form)| {
            let is_read = are_guards_read && matches!(form, Form::Parts | Form::Tensor);
            !is_read && form.telling_refusal().is_some_and(has_happened)
        });
        let problem = "a type has refused a value, and serde may have gone on without it";
        (!forms.is_empty()).then(|| Error::data(problem))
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
                let fields = node.fields(object).and_then(|fields| node.by_name(&fields).ok()?);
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
