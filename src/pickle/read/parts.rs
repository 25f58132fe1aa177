//! Handing an object to a visitor as the call that makes it.

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, Visitor};
use serde::forward_to_deserialize_any;
use smallvec::SmallVec;

use super::access::{Entries, Sequence, no_value};
use super::cursor::Cursor;
use super::tape::{Chain, Data, Id};
use super::untyped::Form;
use crate::pickle::Error;
use crate::pickle::object::{ARGS, CLASS, ENTRIES, GUARD, ITEMS, KWARGS, PERSISTENT_ID, STATE};

/// An object or a persistent id, as the map that [`object`](crate::pickle::object) describes.
pub(super) struct Parts<'t, 'de> {
    inside: Cursor<'t, 'de>,
    /// Last first.
    parts: SmallVec<[(&'static str, Part); 3]>,
    /// Whether the next key is a [`Guard`].
    is_guarded: bool,
}

#[derive(Clone, Copy)]
enum Part {
    Node(Id),
    NoArguments,
    Items(Chain),
    Entries(Chain),
}

impl<'t, 'de> Parts<'t, 'de> {
    /// For a type that has asked for an object.
    pub(super) fn visit<V: Visitor<'de>>(
        outer: Cursor<'t, 'de>,
        visitor: V,
    ) -> Result<V::Value, Error> {
        Self::visit_with(outer, false, visitor)
    }

    /// For a type that has asked for anything.
    pub(super) fn visit_guarded<V: Visitor<'de>>(
        outer: Cursor<'t, 'de>,
        visitor: V,
    ) -> Result<V::Value, Error> {
        Self::visit_with(outer, true, visitor)
    }

    #[inline(never)]
    fn visit_with<V: Visitor<'de>>(
        outer: Cursor<'t, 'de>,
        is_guarded: bool,
        visitor: V,
    ) -> Result<V::Value, Error> {
        // Where it lies among a call's arguments means nothing to whoever made the object.
        let parts = Self { inside: outer.inside(4)?, parts: Self::of(outer), is_guarded };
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
        let Some(&(key, _)) = self.parts.last() else { return Ok(None) };
        match std::mem::take(&mut self.is_guarded) {
            true => seed.deserialize(Guard { object: self.inside, key }).map(Some),
            false => seed.deserialize(BorrowedStrDeserializer::new(key)).map(Some),
        }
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

/// A key that is text to whoever asks for that, and is never a struct's field. Without it, a struct
/// would pass over all of an object's parts as unknown, and take the defaults for its own fields.
struct Guard<'t, 'de> {
    object: Cursor<'t, 'de>,
    key: &'static str,
}

impl<'de> Deserializer<'de> for Guard<'_, 'de> {
    type Error = Error;

    /// serde's own tree keeps the newtype, and then refuses it as a field.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.object.array_kind().is_none() {
            self.object.note_form(Form::Parts);
        }
        self.object.source.untyped.guards.update(|count| count.saturating_add(1));
        visitor.visit_newtype_struct(format!("{GUARD}{}", self.key).into_deserializer())
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::data(format_args!("{} has no fields with names", self.object.describe())))
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_borrowed_str(self.key)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, v: V) -> Result<V::Value, Error> {
        v.visit_newtype_struct(self)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char bytes byte_buf option unit
        unit_struct seq tuple tuple_struct map struct enum ignored_any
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
