//! Handing a container's items to a visitor.

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, IntoDeserializer, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};
use serde::forward_to_deserialize_any;
use smallvec::SmallVec;

use super::cursor::Cursor;
use super::tape::{Chain, Container, Data, Id, Items, Span};
use crate::pickle::Error;
use crate::pickle::object::{ARGS, CLASS, ENTRIES, ITEMS, KWARGS, PERSISTENT_ID, STATE};

pub(super) struct Sequence<'t, 'de> {
    inside: Cursor<'t, 'de>,
    items: Items<'t>,
    len: u32,
}

impl<'t, 'de> Sequence<'t, 'de> {
    #[inline]
    pub(super) fn visit<V: Visitor<'de>>(
        outer: Cursor<'t, 'de>,
        chain: Chain,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let mut this = Self {
            inside: outer.inside(chain.len)?,
            items: outer.source.tape.items(chain),
            len: chain.len,
        };
        let value = visitor.visit_seq(&mut this)?;
        match this.items.len() {
            0 => Ok(value),
            left => Err(too_many(chain.len as usize, left)),
        }
    }
}

#[cold]
fn too_many(len: usize, left: usize) -> Error {
    de::Error::invalid_length(len, &format!("{} items", len - left).as_str())
}

impl<'de> SeqAccess<'de> for Sequence<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S>(&mut self, seed: S) -> Result<Option<S::Value>, Error>
    where
        S: DeserializeSeed<'de>,
    {
        let item = self.items.next().map(|item| self.inside.read(item, seed)).transpose();
        item.map_err(|error| error.under(self.len as usize - self.items.len() - 1))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.items.len())
    }
}

/// A dict's entries, from nodes that are keys and values in turn.
pub(super) struct Entries<'t, 'de, I> {
    inside: Cursor<'t, 'de>,
    items: I,
    /// The last key, for an error in its value.
    key: Id,
    /// The fields of a struct that have not come yet.
    fields: std::slice::Iter<'static, &'static str>,
}

impl<'t, 'de> Entries<'t, 'de, Items<'t>> {
    #[inline]
    pub(super) fn visit<V: Visitor<'de>>(
        outer: Cursor<'t, 'de>,
        chain: Chain,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let (inside, items) = (outer.inside(chain.len)?, outer.source.tape.items(chain));
        visitor.visit_map(Self { inside, items, key: 0, fields: fields.iter() })
    }

    /// Visits a sequence of pairs as a map.
    #[inline(never)]
    pub(super) fn visit_pairs<V: Visitor<'de>>(
        outer: Cursor<'t, 'de>,
        chain: Chain,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let (inside, tape) = (outer.inside(chain.len.saturating_mul(2))?, outer.source.tape);
        let mut items = Vec::new();
        for pair in tape.items(chain) {
            match tape.data(pair) {
                Data::Container(Container::List | Container::Tuple, pair) if pair.len == 2 => {
                    items.extend(tape.items(pair));
                }
                _ => return Err(super::cursor::mismatch(&outer.describe(), &visitor)),
            }
        }
        visitor.visit_map(Entries { inside, items: items.into_iter(), key: 0, fields: [].iter() })
    }
}

impl<'de, I: ExactSizeIterator<Item = Id>> MapAccess<'de> for Entries<'_, 'de, I> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S>(&mut self, seed: S) -> Result<Option<S::Value>, Error>
    where
        S: DeserializeSeed<'de>,
    {
        let Some(key) = self.items.next() else { return Ok(None) };
        self.key = key;
        // Fields nearly always come in order, and a match needs no check for UTF-8.
        if let Some(field) = self.fields.next()
            && let Data::Str(span @ Span::Input(_)) = *self.inside.at(key).data()
            && self.inside.source.bytes(span) == field.as_bytes()
        {
            return seed.deserialize(BorrowedStrDeserializer::new(field)).map(Some);
        }
        self.inside.read(key, seed).map(Some)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let value = self.inside.read(self.items.next().ok_or_else(no_value)?, seed);
        value.map_err(|error| error.under(self.inside.at(self.key).as_key()))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.items.len() / 2)
    }
}

#[cold]
fn no_value() -> Error {
    Error::data("a value was asked for before its key")
}

/// An enum's variant with data: a name, and then a value.
pub(super) struct Variant<'t, 'de> {
    inside: Cursor<'t, 'de>,
    pair: Chain,
}

impl<'t, 'de> Variant<'t, 'de> {
    pub(super) fn new(outer: Cursor<'t, 'de>, pair: Chain) -> Result<Self, Error> {
        Ok(Self { inside: outer.inside(2)?, pair })
    }

    fn under(&self, error: Error) -> Error {
        error.under(self.inside.at(self.pair.first).as_key())
    }
}

impl<'de> EnumAccess<'de> for Variant<'_, 'de> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        // serde would take a number for a variant's index.
        match self.inside.at(self.pair.first).data() {
            Data::Str(_) | Data::Legacy(_) => Ok((self.inside.read(self.pair.first, seed)?, self)),
            _ => Err(Error::data("an enum's variant must be named by a string")),
        }
    }
}

impl<'de> VariantAccess<'de> for Variant<'_, 'de> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.newtype_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        self.inside.read(self.pair.last, seed).map_err(|error| self.under(error))
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.inside.at(self.pair.last).deserialize_seq(visitor).map_err(|error| self.under(error))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.inside
            .at(self.pair.last)
            .deserialize_struct("", fields, visitor)
            .map_err(|error| self.under(error))
    }
}

/// An object or a persistent id, as the map that [`object`](crate::pickle::object) describes.
pub(super) struct Parts<'t, 'de> {
    inside: Cursor<'t, 'de>,
    /// Last first.
    parts: SmallVec<[(&'static str, Part); 3]>,
}

#[derive(Clone, Copy)]
enum Part {
    Node(Id),
    NoArguments,
    Items(Chain),
    Entries(Chain),
}

impl<'t, 'de> Parts<'t, 'de> {
    #[inline(never)]
    pub(super) fn visit<V: Visitor<'de>>(
        outer: Cursor<'t, 'de>,
        visitor: V,
    ) -> Result<V::Value, Error> {
        // Where it lies among a call's arguments means nothing to whoever made the object.
        let parts = Self { inside: outer.inside(4)?, parts: Self::of(outer) };
        visitor.visit_map(parts).map_err(Error::without_path)
    }

    fn of(outer: Cursor<'_, '_>) -> SmallVec<[(&'static str, Part); 3]> {
        let mut parts = SmallVec::new();
        if let Data::Persistent(id) = *outer.data() {
            parts.push((PERSISTENT_ID, Part::Node(id)));
        } else if let Some(object) = outer.object() {
            let (class, args) = outer.source.class_and_args(object);
            parts.extend(object.state.map(|state| (STATE, Part::Node(state))));
            parts.extend(
                (object.entries.len > 0).then_some((ENTRIES, Part::Entries(object.entries))),
            );
            parts.extend((object.items.len > 0).then_some((ITEMS, Part::Items(object.items))));
            parts.extend(object.kwargs.map(|kwargs| (KWARGS, Part::Node(kwargs))));
            parts.push((ARGS, args.map_or(Part::NoArguments, Part::Node)));
            parts.push((CLASS, Part::Node(class)));
        }
        parts
    }
}

impl<'de> MapAccess<'de> for Parts<'_, 'de> {
    type Error = Error;

    fn next_key_seed<S>(&mut self, seed: S) -> Result<Option<S::Value>, Error>
    where
        S: DeserializeSeed<'de>,
    {
        let key = self.parts.last().map(|(key, _)| BorrowedStrDeserializer::new(key));
        key.map(|key| seed.deserialize(key)).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        match self.parts.pop().ok_or_else(no_value)?.1 {
            Part::Node(id) => self.inside.read(id, seed),
            Part::NoArguments => seed.deserialize(().into_deserializer()),
            Part::Items(chain) => seed.deserialize(BareChain(self.inside, chain, false)),
            Part::Entries(chain) => seed.deserialize(BareChain(self.inside, chain, true)),
        }
    }
}

/// A chain that has no node of its own, and whether it holds a dict's entries.
struct BareChain<'t, 'de>(Cursor<'t, 'de>, Chain, bool);

impl<'de> Deserializer<'de> for BareChain<'_, 'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Self(outer, chain, true) => Entries::visit(outer, chain, &[], visitor),
            Self(outer, chain, false) => Sequence::visit(outer, chain, visitor),
        }
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}
