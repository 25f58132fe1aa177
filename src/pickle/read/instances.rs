//! Python objects that can stand for a Rust value.

use serde::de::{Deserializer, Visitor};

use super::access::{Entries, Sequence};
use super::arrays::{Arrays, Elements, ReadArrays, Subarray};
use super::cursor::{Cursor, mismatch};
use super::fields::Fields;
use super::parts::Parts;
use super::tape::{Chain, Container, Data, Id, Object};
use super::untyped::Form;
use crate::pickle::{Error, scope};

enum Contents {
    Items(Chain),
    Entries(Chain),
    Pairs(Chain),
}

/// What the Rust type asks of an object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wanted {
    /// See [`untyped`](super::untyped).
    Any,
    /// An integer, a bool or a string.
    Scalar,
    F32,
    F64,
    /// Any number of items.
    Items,
    Tuple,
    /// A struct or a map.
    Fields,
    SystemTime,
}

impl Wanted {
    fn is_scalar(self) -> bool {
        matches!(self, Self::Scalar | Self::F32 | Self::F64)
    }
}

impl<'de> Cursor<'_, 'de> {
    /// What holds the contents of an object that is a dict or a list at heart.
    fn contents(self, object: &Object) -> Option<Contents> {
        let tape = self.source.tape;
        let argument = || tape.tuple(object.args).map(|[only]| tape.data(only));
        match tape.global(self.source.input, object.class) {
            _ if object.entries.len > 0 => Some(Contents::Entries(object.entries)),
            _ if object.items.len > 0 => Some(Contents::Items(object.items)),
            // Before Python 3.5, its items were its first argument.
            Some(("collections", "deque")) => match self.first_argument(object) {
                Some(Data::Container(Container::List, chain)) => Some(Contents::Items(chain)),
                _ => Some(Contents::Items(Chain::default())),
            },
            Some(("collections", "OrderedDict" | "defaultdict" | "Counter")) => match argument() {
                Some(Data::Container(Container::Dict, chain)) => Some(Contents::Entries(chain)),
                Some(Data::Container(Container::List, chain)) => Some(Contents::Pairs(chain)),
                _ => Some(Contents::Entries(Chain::default())),
            },
            Some(("torch", "Size")) => match argument() {
                Some(Data::Container(Container::Tuple, chain)) => Some(Contents::Items(chain)),
                _ => None,
            },
            _ => None,
        }
    }

    #[inline(never)]
    pub(super) fn visit_object<V: Visitor<'de>>(
        self,
        wanted: Wanted,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let object = match self.object() {
            Some(object) if wanted != Wanted::Any || !self.has_constructor(object) => object,
            _ => return Parts::visit_guarded(self, visitor),
        };
        if let Some(contents) = self.contents(object).filter(|_| !wanted.is_scalar()) {
            return match contents {
                Contents::Items(chain) => Sequence::visit(self, chain, visitor),
                Contents::Entries(chain) => Entries::visit(self, chain, &[], visitor),
                Contents::Pairs(chain) => Entries::visit_pairs(self, chain, visitor),
            };
        }
        if self.array_kind().is_some() {
            return self.visit_array(object, wanted, visitor);
        }
        if let Some(plain) = self.plain(object)? {
            return self.visit_plain(plain, wanted, visitor);
        }
        match self.fields(object) {
            Some(fields) if !wanted.is_scalar() => self.visit_fields(fields, wanted, visitor),
            _ => self.refuse(wanted, visitor),
        }
    }

    /// Whether the reducer table reads it, for which it must stay a call.
    fn has_constructor(self, object: &Object) -> bool {
        let name = self.source.name(self.source.class_and_args(object).0);
        name.zip(scope::table()).is_some_and(|(name, table)| table.reducers().constructs(&name))
    }

    pub(super) fn refuse<V: Visitor<'de>>(
        self,
        wanted: Wanted,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match wanted {
            Wanted::Any => Parts::visit_guarded(self, visitor),
            _ => Err(mismatch(&self.describe(), &visitor)),
        }
    }

    fn visit_fields<V: Visitor<'de>>(
        self,
        fields: Fields,
        wanted: Wanted,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Fields { values, are_arguments, names, .. } = fields;
        // A subclass of `int`, `str` or `tuple` is made from one argument, as is a named tuple of one.
        let is_named_tuple = are_arguments && (values.len > 1 || names.is_some());
        match (wanted, self.by_name(&fields)?) {
            (Wanted::Items, _) if is_named_tuple => Sequence::visit(self, values, visitor),
            (Wanted::Tuple, _) if values.len > 0 || fields.attributes.is_empty() => {
                Sequence::visit(self, values, visitor)
            }
            (Wanted::Fields | Wanted::Any, Some(entries)) => {
                if wanted == Wanted::Any && values.len > 0 {
                    self.note_form(Form::Map);
                }
                Entries::visit_listed(self, entries, visitor)
            }
            (Wanted::Fields, None) => Err(mismatch(&self.describe(), &visitor).with_advice(
                "the pickle does not name its fields, so read it as a tuple or a tuple struct",
            )),
            _ => self.refuse(wanted, visitor),
        }
    }

    fn first_argument(self, object: &Object) -> Option<Data> {
        let tape = self.source.tape;
        let Data::Container(_, args) = tape.data(object.args) else { return None };
        tape.items(args).next().map(|first| tape.data(first))
    }

    /// What to call it, if it is an array or a tensor.
    pub(super) fn array_kind(self) -> Option<&'static str> {
        Arrays::describe(&self.source.name(self.object()?.class)?)
    }

    /// Nothing if the array is to be given as a tensor.
    fn untyped_elements(self) -> Option<Elements> {
        let numbers_left = &self.source.untyped.numbers_left;
        let as_numbers = || {
            let (left, elements) = (numbers_left.get()?, Arrays::read(self).ok()?);
            let Elements::Scalars(shape, _) = &elements else { return None };
            let count = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len.max(1)));
            numbers_left.set(Some(left.checked_sub(count?)?));
            Some(elements)
        };
        let elements = Arrays::read_unless_tensor(self).or_else(as_numbers);
        if elements.is_none() {
            self.note_form(Form::Tensor);
        }
        elements
    }

    fn visit_array<V: Visitor<'de>>(
        self,
        array: &Object,
        wanted: Wanted,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let (tape, kind) = (self.source.tape, self.array_kind().unwrap_or_default());
        let elements = match wanted {
            Wanted::Any => self.untyped_elements(),
            _ => Some(Arrays::read(self)?),
        };
        match elements {
            Some(Elements::Scalars(shape, scalar)) => {
                let all = Subarray { array: self, shape: &shape, first: 0, scalar: &scalar };
                match wanted {
                    Wanted::Any if shape.is_empty() => self.note_form(Form::Scalar),
                    Wanted::Any => {}
                    _ if shape.is_empty() == wanted.is_scalar() => {}
                    _ => return Err(mismatch(&format!("{kind} of shape {shape:?}"), &visitor)),
                }
                match wanted {
                    Wanted::Any => all.deserialize_any(visitor),
                    Wanted::F32 => all.deserialize_f32(visitor),
                    _ => all.visit(visitor),
                }
            }
            Some(Elements::Objects) if !wanted.is_scalar() => {
                let state = array.state.and_then(|state| tape.tuple(state));
                match state.map(|it: [Id; 5]| tape.data(it[4])) {
                    Some(Data::Container(Container::List, list)) => {
                        Sequence::visit(self, list, visitor)
                    }
                    _ => self.refuse(wanted, visitor),
                }
            }
            _ => self.refuse(wanted, visitor),
        }
    }
}
