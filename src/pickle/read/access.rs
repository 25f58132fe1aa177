//! Handing a container's items to a visitor.

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::cursor::Cursor;
use super::tape::{Chain, Container, Data, Id, Items, Span};
use crate::pickle::Error;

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
        let (tape, mut items) = (outer.source.tape, Vec::new());
        for pair in tape.items(chain) {
            match tape.data(pair) {
                Data::Container(Container::List | Container::Tuple, pair) if pair.len == 2 => {
                    items.extend(tape.items(pair));
                }
                _ => return Err(super::cursor::mismatch(&outer.describe(), &visitor)),
            }
        }
        Self::visit_listed(outer, items, visitor)
    }

    /// Visits keys and values that lie in no one chain.
    pub(super) fn visit_listed<V: Visitor<'de>>(
        outer: Cursor<'t, 'de>,
        items: Vec<Id>,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let inside = outer.inside(items.len().try_into().unwrap_or(u32::MAX))?;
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
pub(super) fn no_value() -> Error {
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

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        let contents = self.inside.at(self.pair.last).deserialize_tuple(len, visitor);
        contents.map_err(|error| self.under(self.inside.place(self.pair.last, error)))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let contents = self.inside.at(self.pair.last).deserialize_struct("", fields, visitor);
        contents.map_err(|error| self.under(self.inside.place(self.pair.last, error)))
    }
}
