//! Which nodes each of serde's requests accepts.

use serde::de::value::{SeqDeserializer, StrDeserializer};
use serde::de::{self, Visitor};

use super::access::{Entries, Sequence, Variant};
use super::cursor::Cursor;
use super::instances::Wanted;
use super::parts::Parts;
use super::tape::{Chain, Container, Data};
use super::untyped::{Form, fit_for_f32};
use crate::pickle::object::{BUFFER, NATIVE, OBJECT, PARCEL};
use crate::pickle::scope::{self, Parcel};
use crate::pickle::{Error, Value, value};

macro_rules! leaves {
    ($($method:ident)+) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.visit_leaf(visitor)
        }
    )+};
}

impl<'de> de::Deserializer<'de> for Cursor<'_, 'de> {
    type Error = Error;

    leaves! {
        deserialize_bool deserialize_char deserialize_str deserialize_string deserialize_identifier
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
    }

    #[inline]
    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match *self.data() {
            Data::Float(value) => visitor.visit_f64(fit_for_f32(value)?),
            Data::Object(_) => self.visit_object(Wanted::F32, visitor),
            _ => self.visit_leaf(visitor),
        }
    }

    #[inline]
    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match *self.data() {
            Data::Object(_) => self.visit_object(Wanted::F64, visitor),
            _ => self.visit_leaf(visitor),
        }
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match *self.data() {
            Data::Container(Container::Dict, chain) => Entries::visit(self, chain, &[], visitor),
            Data::Container(_, chain) => Sequence::visit(self, chain, visitor),
            Data::Object(_) | Data::Persistent(_) => self.visit_object(Wanted::Any, visitor),
            Data::Float(value) => {
                self.note_float(value);
                visitor.visit_f64(value)
            }
            Data::Bytes(_) | Data::ByteArray(_) => {
                self.note_form(Form::Bytes);
                self.visit_leaf(visitor)
            }
            _ => self.visit_leaf(visitor),
        }
    }

    #[inline]
    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match *self.data() {
            Data::Bytes(span) | Data::ByteArray(span) | Data::Legacy(span) => {
                self.visit_bytes(self.charged(span)?, visitor)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    #[inline]
    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match *self.data() {
            Data::None(somes) if somes <= self.somes.into() => visitor.visit_none(),
            _ => visitor.visit_some(self.some()?),
        }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match *self.data() {
            Data::None(_) | Data::Container(Container::Tuple, Chain { len: 0, .. }) => {
                visitor.visit_unit()
            }
            _ => self.visit_leaf(visitor),
        }
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, v: V) -> Result<V::Value, Error> {
        self.deserialize_unit(v)
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match (name, *self.data()) {
            (BUFFER, Data::Bytes(span) | Data::ByteArray(span) | Data::Legacy(span)) => {
                self.visit_bytes(span, visitor)
            }
            (BUFFER, Data::Object(_)) if self.array_kind().is_some() => Parts::visit(self, visitor),
            (NATIVE, Data::Object(_)) => Parts::visit(self, visitor),
            (PARCEL, Data::None(somes)) => {
                scope::send(Parcel::Value(Value::none_in(somes.saturating_sub(self.somes.into()))));
                visitor.visit_unit()
            }
            (PARCEL, _) => {
                scope::send(Parcel::Value(value::read(self.source, self.id, self.depth.into())?));
                visitor.visit_unit()
            }
            _ => visitor.visit_newtype_struct(self.unwrapped()?),
        }
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match *self.data() {
            Data::Container(container, chain) if container != Container::Dict => {
                Sequence::visit(self, chain, visitor)
            }
            Data::Bytes(span) | Data::ByteArray(span) | Data::Legacy(span) => {
                let bytes = self.source.bytes(self.charged(span)?).iter().copied();
                SeqDeserializer::new(bytes).deserialize_any(visitor)
            }
            Data::Object(_) => self.visit_object(Wanted::Items, visitor),
            _ => self.reject(visitor),
        }
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        match *self.data() {
            Data::Object(_) => self.visit_object(Wanted::Tuple, visitor),
            _ => self.deserialize_seq(visitor),
        }
    }

    #[inline]
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(len, visitor)
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match *self.data() {
            Data::Container(Container::Dict, chain) => Entries::visit(self, chain, &[], visitor),
            Data::Container(Container::Tuple, chain) => Entries::visit_pairs(self, chain, visitor),
            Data::Object(_) => self.visit_object(Wanted::Fields, visitor),
            _ => self.reject(visitor),
        }
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match *self.data() {
            Data::Container(Container::Dict, chain) => Entries::visit(self, chain, fields, visitor),
            Data::Object(_) | Data::Persistent(_) if name == OBJECT => Parts::visit(self, visitor),
            Data::Object(_) if name == "SystemTime" => {
                self.visit_object(Wanted::SystemTime, visitor)
            }
            Data::Object(_) => self.visit_object(Wanted::Fields, visitor),
            Data::Container(Container::Tuple, chain) if name != OBJECT => {
                if self.is_struct_as_pairs(chain, fields) {
                    Entries::visit_pairs(self, chain, visitor)
                } else {
                    Sequence::visit(self, chain, visitor)
                }
            }
            _ => self.reject(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match *self.data() {
            Data::Str(span) | Data::Legacy(span) => {
                let name = String::from_utf8_lossy(self.source.bytes(self.charged(span)?));
                visitor.visit_enum(StrDeserializer::new(&name))
            }
            Data::Container(Container::Dict | Container::Tuple, chain) if chain.len == 2 => {
                visitor.visit_enum(Variant::new(self, chain)?)
            }
            Data::Object(_) if self.array_kind().is_some() => visitor
                .visit_enum(StrDeserializer::new(&<String as de::Deserialize>::deserialize(self)?)),
            Data::Object(index) => {
                self.visit_member(&self.source.tape.objects[index as usize], variants, visitor)
            }
            _ => self.reject(visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }
}
