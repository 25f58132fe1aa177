//! serde's data model, as pickles. These forms are stored by users, so they never change.

use serde::ser::SerializeSeq;
use serde::{Serialize, Serializer};

use super::Pickler;
use super::compound::Compound;
use crate::pickle::object::{self, ANY_BUFFER, NATIVE, OBJECT, PARCEL};
use crate::pickle::opcode::{ADDITEMS, DUP, EMPTY_SET, FROZENSET, MARK, NONE, POP};
use crate::pickle::scope::{self, Parcel};
use crate::pickle::{Error, int, value};

macro_rules! small_integers {
    ($($method:ident: $type:ty),+) => {$(
        #[inline(always)]
        fn $method(self, value: $type) -> Result<(), Error> {
            self.int(value.into())
        }
    )+};
}

fn is_set(type_name: &str) -> bool {
    let outermost = type_name.split('<').next().unwrap_or_default();
    outermost.ends_with("::HashSet") || outermost.ends_with("::BTreeSet")
}

impl Pickler<'_> {
    /// Inside a key or another set, where it must be hashable, it is a `frozenset`.
    #[cold]
    fn set(&mut self, items: impl IntoIterator<Item: Serialize>) -> Result<(), Error> {
        self.descend()?;
        let is_frozen = std::mem::replace(&mut self.in_key, true);
        self.out.extend_from_slice(if is_frozen { &[MARK] } else { &[EMPTY_SET, MARK] });
        items.into_iter().try_for_each(|item| item.serialize(&mut *self))?;
        self.op(if is_frozen { FROZENSET } else { ADDITEMS });
        self.in_key = is_frozen;
        self.ascend();
        Ok(())
    }
}

impl<'p, 'a> Serializer for &'p mut Pickler<'a> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Compound<'p, 'a>;
    type SerializeTuple = Compound<'p, 'a>;
    type SerializeTupleStruct = Compound<'p, 'a>;
    type SerializeTupleVariant = Compound<'p, 'a>;
    type SerializeMap = Compound<'p, 'a>;
    type SerializeStruct = Compound<'p, 'a>;
    type SerializeStructVariant = Compound<'p, 'a>;

    small_integers! {
        serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64,
        serialize_u8: u8, serialize_u16: u16, serialize_u32: u32
    }

    #[inline(always)]
    fn serialize_u64(self, value: u64) -> Result<(), Error> {
        match i64::try_from(value) {
            Ok(value) => self.int(value),
            Err(_) => self.serialize_u128(value.into()),
        }
    }

    fn serialize_i128(self, value: i128) -> Result<(), Error> {
        match i64::try_from(value) {
            Ok(value) => self.int(value),
            Err(_) => self.long(&value.to_le_bytes()),
        }
    }

    fn serialize_u128(self, value: u128) -> Result<(), Error> {
        match i64::try_from(value) {
            Ok(value) => self.int(value),
            Err(_) => self.long(&int::from_u128(value)),
        }
    }

    #[inline(always)]
    fn serialize_bool(self, value: bool) -> Result<(), Error> {
        self.bool(value);
        Ok(())
    }

    #[inline(always)]
    fn serialize_f32(self, value: f32) -> Result<(), Error> {
        self.serialize_f64(value.into())
    }

    #[inline(always)]
    fn serialize_f64(self, value: f64) -> Result<(), Error> {
        self.float(value);
        Ok(())
    }

    fn serialize_char(self, value: char) -> Result<(), Error> {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline(always)]
    fn serialize_str(self, value: &str) -> Result<(), Error> {
        if self.naming {
            self.naming = false;
            let (module, name) = object::split_name(value);
            return self.global(module, name);
        }
        self.text(value.as_bytes())
    }

    #[inline(always)]
    fn serialize_bytes(self, value: &[u8]) -> Result<(), Error> {
        self.bytes(value)
    }

    #[inline(always)]
    fn serialize_none(self) -> Result<(), Error> {
        self.serialize_unit()
    }

    #[inline(always)]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        let start = self.out.len();
        value.serialize(&mut *self)?;
        // `Some(None)` and `Some(())` would read back as `None`. These opcodes do nothing in
        // Python, and tell our reader of the `Some`.
        if let [NONE, rest @ ..] = &self.out[start..]
            && rest.chunks(2).all(|pair| pair == [DUP, POP])
        {
            self.out.extend_from_slice(&[DUP, POP]);
        }
        Ok(())
    }

    #[inline(always)]
    fn serialize_unit(self) -> Result<(), Error> {
        self.op(NONE);
        Ok(())
    }

    fn serialize_unit_struct(self, name: &'static str) -> Result<(), Error> {
        match (name == PARCEL).then(scope::receive).flatten() {
            Some(Parcel::Buffer(buffer)) => self.buffer(&buffer),
            Some(Parcel::Value(root)) => {
                self.keep(Parcel::Value(root.clone()));
                value::write(self, &root)
            }
            None => self.serialize_unit(),
        }
    }

    #[inline(always)]
    fn serialize_unit_variant(self, _: &str, _: u32, variant: &'static str) -> Result<(), Error> {
        self.name(variant)
    }

    #[inline(always)]
    fn serialize_newtype_struct<T>(self, name: &'static str, value: &T) -> Result<(), Error>
    where
        T: Serialize + ?Sized,
    {
        if name == NATIVE {
            scope::set_native(true);
        } else if name == ANY_BUFFER {
            self.takes_any_buffer = true;
        }
        value.serialize(self)
    }

    #[inline(always)]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        let close = self.open_variant(variant)?;
        value.serialize(&mut *self)?;
        self.close_variant(close);
        Ok(())
    }

    #[inline(always)]
    fn serialize_seq(self, len: Option<usize>) -> Result<Compound<'p, 'a>, Error> {
        Compound::list(self, len)
    }

    #[inline(always)]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<(), Error> {
        // serde has no sets. The name of what it iterates over is all that tells one from a list.
        if self.tells_sets && is_set(std::any::type_name::<I>()) {
            return self.set(items);
        }
        let mut items = items.into_iter();
        let (least, most) = items.size_hint();
        let mut list = Compound::list(self, most.filter(|&most| most == least))?;
        items.try_for_each(|item| list.serialize_element(&item))?;
        SerializeSeq::end(list)
    }

    #[inline(always)]
    fn serialize_tuple(self, len: usize) -> Result<Compound<'p, 'a>, Error> {
        Compound::tuple(self, len)
    }

    #[inline(always)]
    fn serialize_tuple_struct(self, _: &str, len: usize) -> Result<Compound<'p, 'a>, Error> {
        Compound::tuple(self, len)
    }

    #[inline(always)]
    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Compound<'p, 'a>, Error> {
        let close = self.open_variant(variant)?;
        Ok(Compound::tuple(self, len)?.in_variant(close))
    }

    #[inline(always)]
    fn serialize_map(self, len: Option<usize>) -> Result<Compound<'p, 'a>, Error> {
        Compound::dict(self, len)
    }

    #[inline(always)]
    fn serialize_struct(self, name: &'static str, len: usize) -> Result<Compound<'p, 'a>, Error> {
        if name == OBJECT { Compound::object(self) } else { Compound::dict(self, Some(len)) }
    }

    #[inline(always)]
    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Compound<'p, 'a>, Error> {
        let close = self.open_variant(variant)?;
        Ok(Compound::dict(self, Some(len))?.in_variant(close))
    }
}
