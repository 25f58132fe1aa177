//! Containers under construction.
//!
//! Python cannot hash a list or a dict, so inside a key a list is written as a tuple, a dict as a
//! tuple of pairs, and an enum's variant as one pair.

use serde::Serialize;
use serde::ser::{
    SerializeMap, SerializeSeq, SerializeStruct, SerializeStructVariant, SerializeTuple,
    SerializeTupleStruct, SerializeTupleVariant,
};

use super::Pickler;
use crate::pickle::Error;
use crate::pickle::cold::cold_path;
use crate::pickle::object::{ARGS, CLASS, PERSISTENT_ID, STATE};
use crate::pickle::opcode::*;

pub(in crate::pickle) struct Compound<'p, 'a> {
    pickler: &'p mut Pickler<'a>,
    /// Where it starts, if it is written as a tuple.
    tuple_start: Option<usize>,
    is_object: bool,
    /// The opcodes that close it, and the variant around it.
    close: Option<u8>,
    close_variant: Option<u8>,
}

impl Pickler<'_> {
    /// Opens `{variant: ...}`, and returns the opcode that closes it.
    #[inline(always)]
    pub(super) fn open_variant(&mut self, variant: &'static str) -> Result<u8, Error> {
        self.descend()?;
        if !self.in_key {
            self.op(EMPTY_DICT);
        }
        self.name(variant)?;
        Ok(if self.in_key { TUPLE2 } else { SETITEM })
    }

    #[inline(always)]
    pub(super) fn close_variant(&mut self, close: u8) {
        self.op(close);
        self.ascend();
    }

    #[inline(never)]
    fn object_part<T: Serialize + ?Sized>(&mut self, key: &str, value: &T) -> Result<(), Error> {
        let start = self.out.len();
        self.naming = key == CLASS;
        // An object is hashed by its own rules, whatever it is made from.
        let in_key = std::mem::take(&mut self.in_key);
        value.serialize(&mut *self)?;
        self.in_key = in_key;
        match key {
            // Rust's empty tuple is the unit, which is otherwise `None`.
            ARGS if self.out[start..] == [NONE] => {
                self.out[start] = EMPTY_TUPLE;
                self.op(REDUCE);
            }
            ARGS if self.last_tuple == (start..self.out.len()) => self.op(REDUCE),
            ARGS => return Err(Error::data("a reducer must return a tuple, such as `(text,)`")),
            STATE => self.op(BUILD),
            PERSISTENT_ID => self.op(BINPERSID),
            _ => {}
        }
        Ok(())
    }
}

impl<'p, 'a> Compound<'p, 'a> {
    #[inline(always)]
    fn open(pickler: &'p mut Pickler<'a>, close: Option<u8>) -> Result<Self, Error> {
        pickler.descend()?;
        Ok(Self { pickler, tuple_start: None, is_object: false, close, close_variant: None })
    }

    #[inline(always)]
    fn growing(
        pickler: &'p mut Pickler<'a>,
        len: Option<usize>,
        (empty, fill): (u8, u8),
    ) -> Result<Self, Error> {
        if pickler.in_key {
            cold_path();
            return Self::tuple(pickler, len.unwrap_or(usize::MAX));
        }
        if len == Some(0) {
            return Self::open(pickler, Some(empty));
        }
        pickler.out.extend_from_slice(&[empty, MARK]);
        Self::open(pickler, Some(fill))
    }

    #[inline(always)]
    pub(super) fn list(pickler: &'p mut Pickler<'a>, len: Option<usize>) -> Result<Self, Error> {
        Self::growing(pickler, len, (EMPTY_LIST, APPENDS))
    }

    #[inline(always)]
    pub(super) fn dict(pickler: &'p mut Pickler<'a>, len: Option<usize>) -> Result<Self, Error> {
        Self::growing(pickler, len, (EMPTY_DICT, SETITEMS))
    }

    #[inline(always)]
    pub(super) fn tuple(pickler: &'p mut Pickler<'a>, len: usize) -> Result<Self, Error> {
        let (tuple_start, close) = (Some(pickler.out.len()), pickler.open_tuple(len));
        Ok(Self { tuple_start, ..Self::open(pickler, Some(close))? })
    }

    pub(super) fn object(pickler: &'p mut Pickler<'a>) -> Result<Self, Error> {
        Ok(Self { is_object: true, ..Self::open(pickler, None)? })
    }

    #[inline(always)]
    pub(super) fn in_variant(self, close: u8) -> Self {
        Self { close_variant: Some(close), ..self }
    }

    #[inline(always)]
    fn item<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        value.serialize(&mut *self.pickler)
    }

    #[inline(always)]
    fn entry_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.item(value)?;
        if self.pickler.in_key {
            self.pickler.op(TUPLE2);
        }
        Ok(())
    }

    #[inline(always)]
    fn field<T: Serialize + ?Sized>(&mut self, key: &'static str, value: &T) -> Result<(), Error> {
        if self.is_object {
            return self.pickler.object_part(key, value);
        }
        self.pickler.name(key)?;
        self.entry_value(value)
    }

    #[inline(always)]
    fn finish(self) -> Result<(), Error> {
        let Self { pickler, tuple_start, close, close_variant, .. } = self;
        if let Some(close) = close {
            pickler.op(close);
        }
        if let Some(start) = tuple_start {
            pickler.last_tuple = start..pickler.out.len();
        }
        pickler.ascend();
        if let Some(close) = close_variant {
            pickler.close_variant(close);
        }
        Ok(())
    }
}

macro_rules! forward {
    ($($trait:ident::$method:ident($($key:ident)?) => $target:ident;)+) => {$(
        impl $trait for Compound<'_, '_> {
            type Ok = ();
            type Error = Error;

            #[inline(always)]
            fn $method<T>(&mut self, $($key: &'static str,)? value: &T) -> Result<(), Error>
            where
                T: Serialize + ?Sized,
            {
                self.$target($($key,)? value)
            }

            #[inline(always)]
            fn end(self) -> Result<(), Error> {
                self.finish()
            }
        }
    )+};
}

forward! {
    SerializeSeq::serialize_element() => item;
    SerializeTuple::serialize_element() => item;
    SerializeTupleStruct::serialize_field() => item;
    SerializeTupleVariant::serialize_field() => item;
    SerializeStruct::serialize_field(key) => field;
    SerializeStructVariant::serialize_field(key) => field;
}

impl SerializeMap for Compound<'_, '_> {
    type Ok = ();
    type Error = Error;

    #[inline(always)]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        let in_key = std::mem::replace(&mut self.pickler.in_key, true);
        let written = self.item(key);
        self.pickler.in_key = in_key;
        written
    }

    #[inline(always)]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.entry_value(value)
    }

    #[inline(always)]
    fn end(self) -> Result<(), Error> {
        self.finish()
    }
}
