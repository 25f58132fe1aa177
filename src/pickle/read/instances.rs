//! Python objects that can stand for a Rust map, sequence or struct.

use serde::de::Visitor;

use super::access::{Entries, Parts, Sequence};
use super::cursor::{Cursor, mismatch};
use super::tape::{Chain, Container, Data, Id, Object};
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
            Some(("collections", "deque")) => Some(Contents::Items(Chain::default())),
            Some(("collections", "OrderedDict" | "defaultdict" | "Counter")) => match argument() {
                Some(Data::Container(Container::Dict, chain)) => Some(Contents::Entries(chain)),
                Some(Data::Container(Container::List, chain)) => Some(Contents::Pairs(chain)),
                _ => Some(Contents::Entries(Chain::default())),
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
        match (self.contents(object), wanted) {
            (Some(Contents::Items(chain)), _) => Sequence::visit(self, chain, visitor),
            (Some(Contents::Entries(chain)), _) => Entries::visit(self, chain, &[], visitor),
            (Some(Contents::Pairs(chain)), _) => Entries::visit_pairs(self, chain, visitor),
            (None, Wanted::Any) => Parts::visit(self, visitor),
            (None, Wanted::Fields) => match self.fields(object) {
                Some(Data::Container(Container::Dict, chain)) => {
                    Entries::visit(self, chain, &[], visitor)
                }
                Some(Data::Container(_, chain)) => Sequence::visit(self, chain, visitor),
                _ => Err(mismatch(&self.describe(), &visitor)),
            },
        }
    }

    /// An instance's attributes, or else a named tuple's values.
    fn fields(self, object: &Object) -> Option<Data> {
        let tape = self.source.tape;
        let Some(state) = object.state else {
            return self.source.class_and_args(object).1.map(|args| tape.data(args));
        };
        // A class with `__slots__` has the state `(None, slots)`.
        match tape.tuple(state).map(|pair: [Id; 2]| pair.map(|id| tape.data(id))) {
            Some([Data::None(_), slots @ Data::Container(Container::Dict, _)]) => Some(slots),
            _ => Some(tape.data(state)),
        }
    }
}
