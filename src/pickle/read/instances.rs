//! Python objects that can stand for a Rust value.

use serde::de::{Deserializer, Visitor};

use super::access::{Entries, Parts, Sequence};
use super::arrays::{Arrays, Elements, ReadArrays, Subarray};
use super::cursor::{Cursor, mismatch};
use super::tape::{Chain, Container, Data, Id, Making, Object};
use crate::pickle::Error;

enum Contents {
    Items(Chain),
    Entries(Chain),
    Pairs(Chain),
}

/// What the Rust type asks of an object.
#[derive(Clone, Copy)]
pub(super) enum Wanted {
    Any,
    /// A number, a bool or a string.
    Scalar,
    /// Any number of items.
    Items,
    /// A tuple, a struct or a map.
    Fields,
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
        let Some(object) = self.object() else { return Parts::visit(self, visitor) };
        let class = self.source.tape.global(self.source.input, object.class);
        match (self.contents(object), wanted) {
            (_, Wanted::Any) if class == Some(("torch", "Size")) => Parts::visit(self, visitor),
            (Some(_), Wanted::Scalar) => Err(mismatch(&self.describe(), &visitor)),
            (Some(Contents::Items(chain)), _) => Sequence::visit(self, chain, visitor),
            (Some(Contents::Entries(chain)), _) => Entries::visit(self, chain, &[], visitor),
            (Some(Contents::Pairs(chain)), _) => Entries::visit_pairs(self, chain, visitor),
            (None, Wanted::Any) => Parts::visit(self, visitor),
            _ if self.array_kind().is_some() => self.visit_array(object, wanted, visitor),
            (None, Wanted::Scalar) => match self.path(object)? {
                Some(path) => visitor.visit_string(path),
                None => Err(mismatch(&self.describe(), &visitor)),
            },
            _ if class == Some(("builtins", "range")) => self.visit_range(object, visitor),
            _ => match self.fields(object, wanted) {
                Some(Data::Container(Container::Dict, chain)) => {
                    Entries::visit(self, chain, &[], visitor)
                }
                Some(Data::Container(_, chain)) => Sequence::visit(self, chain, visitor),
                _ => Err(mismatch(&self.describe(), &visitor)),
            },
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

    fn visit_array<V: Visitor<'de>>(
        self,
        array: &Object,
        wanted: Wanted,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let (tape, is_scalar) = (self.source.tape, matches!(wanted, Wanted::Scalar));
        let kind = self.array_kind().unwrap_or_default();
        match Arrays::read(self)? {
            Elements::Scalars(shape, scalar) if shape.is_empty() == is_scalar => {
                Subarray { shape: &shape, first: 0, scalar: &scalar }.deserialize_any(visitor)
            }
            Elements::Scalars(shape, _) => {
                Err(mismatch(&format!("{kind} of shape {shape:?}"), &visitor))
            }
            Elements::Objects => {
                let list = array
                    .state
                    .and_then(|state| tape.tuple(state))
                    .map(|it: [Id; 5]| tape.data(it[4]));
                match list {
                    Some(Data::Container(Container::List, chain)) if !is_scalar => {
                        Sequence::visit(self, chain, visitor)
                    }
                    _ => Err(mismatch(kind, &visitor)),
                }
            }
        }
    }

    /// An instance's attributes, or else a named tuple's values. What any other call is given need
    /// have nothing to do with what it makes.
    fn fields(self, object: &Object, wanted: Wanted) -> Option<Data> {
        let (tape, has_fields) = (self.source.tape, matches!(wanted, Wanted::Fields));
        let (class, args) = self.source.class_and_args(object);
        let is_instance = object.making == Making::New || class != object.class;
        let Some(state) = object.state else {
            let values =
                args.map(|args| tape.data(args)).filter(|_| is_instance && object.kwargs.is_none());
            // A subclass of `int`, `str` or `tuple` is made from one argument, as is a named tuple of one.
            let is_ambiguous = |it: &Data| matches!(it, Data::Container(_, chain) if chain.len < 2);
            return values.filter(|values| has_fields || !is_ambiguous(values));
        };
        // A class with `__slots__` has the state `(None, slots)`.
        match tape.tuple(state).map(|pair: [Id; 2]| pair.map(|id| tape.data(id))) {
            Some([Data::None(_), slots @ Data::Container(Container::Dict, _)]) => Some(slots),
            _ => match tape.data(state) {
                attributes @ Data::Container(Container::Dict, _) => Some(attributes),
                // A frozen dataclass with slots has the list of its fields.
                values => (has_fields && is_instance).then_some(values),
            },
        }
    }
}
