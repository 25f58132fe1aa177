//! A shortcut for plain data: one pass, straight from the opcodes, with no tape.
//!
//! The type being read says what should come next, so the usual spelling of it can be checked as
//! it is read. At the first surprise, be it an object, a shared reference or any error, the
//! shortcut gives up and the tape starts afresh. It succeeds only by reaching `STOP` at the very
//! end, and then it has read what the tape would have.

use std::fmt;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{
    self, Deserialize, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

use super::short;
use crate::pickle::int;
use crate::pickle::opcode::*;

/// Deeper data is left to the tape, which has the real limit.
const MAX_DIRECT_DEPTH: u8 = 32;

/// The value in `input`, if that is a valid pickle of plain data in its usual spelling.
#[inline]
pub(crate) fn read_plain<'de, T: Deserialize<'de>>(input: &'de [u8]) -> Option<T> {
    let rest = match input {
        [PROTO, 4 | 5, FRAME, rest @ ..] => {
            let (len, rest) = rest.split_first_chunk()?;
            (u64::from_le_bytes(*len) == rest.len() as u64).then_some(rest)?
        }
        [PROTO, 4 | 5, rest @ ..] => rest,
        _ => return None,
    };
    let mut direct = Direct { rest, depth: 0 };
    T::deserialize(&mut direct).ok().filter(|_| direct.rest == [STOP])
}

/// Says nothing, so that it costs nothing. The tape will find the words.
#[derive(Debug)]
struct NotPlain;

impl fmt::Display for NotPlain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("not plain data")
    }
}

impl std::error::Error for NotPlain {}

impl de::Error for NotPlain {
    #[inline]
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self
    }
}

type Outcome<T> = Result<T, NotPlain>;

struct Direct<'de> {
    rest: &'de [u8],
    depth: u8,
}

impl<'de> Direct<'de> {
    /// Empties the input, so that a type that swallows the error cannot read on from a wrong place.
    #[inline]
    fn give_up<T>(&mut self) -> Outcome<T> {
        self.rest = &[];
        Err(NotPlain)
    }

    #[inline]
    fn skip(&mut self, code: u8) -> bool {
        self.rest.strip_prefix(&[code]).map(|rest| self.rest = rest).is_some()
    }

    #[inline]
    fn expect(&mut self, code: u8) -> Outcome<()> {
        if self.skip(code) { Ok(()) } else { self.give_up() }
    }

    /// Takes an opcode that makes something, and the note that CPython adds after each.
    #[inline]
    fn expect_object(&mut self, code: u8) -> Outcome<()> {
        self.expect(code)?;
        self.skip(MEMOIZE);
        Ok(())
    }

    #[inline]
    fn counted(&mut self, short: u8, long: u8) -> Outcome<&'de [u8]> {
        let (len, rest) = match *self.rest {
            [code, len, ref rest @ ..] if code == short => (len.into(), rest),
            [code, a, b, c, d, ref rest @ ..] if code == long => {
                (u32::from_le_bytes([a, b, c, d]), rest)
            }
            _ => return self.give_up(),
        };
        let Some((bytes, rest)) = rest.split_at_checked(len as usize) else {
            return self.give_up();
        };
        self.rest = rest;
        self.skip(MEMOIZE);
        Ok(bytes)
    }

    #[inline]
    fn text(&mut self) -> Outcome<&'de str> {
        short::to_text(self.counted(SHORT_BINUNICODE, BINUNICODE)?)
            .map_or_else(|| self.give_up(), Ok)
    }

    fn long(&mut self) -> Outcome<i64> {
        int::to_i64(self.counted(LONG1, LONG4)?).map_or_else(|| self.give_up(), Ok)
    }

    /// Reads one value, which must use some input.
    #[inline]
    fn value<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<S::Value> {
        let before = self.rest.len();
        let value = seed.deserialize(&mut *self);
        if self.rest.len() == before { self.give_up() } else { value }
    }

    #[inline]
    fn inside<T>(&mut self, read: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        if self.depth == MAX_DIRECT_DEPTH {
            return self.give_up();
        }
        self.depth += 1;
        let value = read(self);
        self.depth -= 1;
        value.or_else(|_| self.give_up())
    }

    /// Reads a list or a dict: `empty`, and then its items between a `MARK` and `fill`.
    #[inline]
    fn growing<T>(
        &mut self,
        (empty, fill): (u8, u8),
        fields: &'static [&'static str],
        visit: impl FnOnce(&mut Batch<'_, 'de>) -> Outcome<T>,
    ) -> Outcome<T> {
        self.inside(|direct| {
            direct.expect_object(empty)?;
            let mut batch = Batch { open: direct.skip(MARK), direct, fill, fields: fields.iter() };
            let value = visit(&mut batch)?;
            if batch.has_next() { Err(NotPlain) } else { Ok(value) }
        })
    }
}

macro_rules! alike {
    ($target:ident: $($method:ident)+) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
            self.$target(visitor)
        }
    )+};
}

impl<'de> Deserializer<'de> for &mut Direct<'de> {
    type Error = NotPlain;

    alike!(deserialize_i64: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i128);
    alike!(deserialize_i64: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    alike!(deserialize_i64: deserialize_u128);
    alike!(deserialize_f64: deserialize_f32);
    alike!(deserialize_str: deserialize_char deserialize_string deserialize_identifier);
    alike!(deserialize_bytes: deserialize_byte_buf);
    alike!(deserialize_any: deserialize_ignored_any);

    /// Without a hint there is no telling a value from the start of a tuple.
    #[inline]
    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Outcome<V::Value> {
        self.give_up()
    }

    #[inline]
    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        let value = self.skip(NEWTRUE) || self.expect(NEWFALSE).map(|()| false)?;
        visitor.visit_bool(value)
    }

    #[inline]
    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        // The short forms are visited apart, so that the visitor's check of their range folds away.
        let value = match *self.rest {
            [BININT1, a, ref rest @ ..] => {
                self.rest = rest;
                return visitor.visit_u64(a.into());
            }
            [BININT2, a, b, ref rest @ ..] => {
                self.rest = rest;
                return visitor.visit_u64(u16::from_le_bytes([a, b]).into());
            }
            [BININT, a, b, c, d, ref rest @ ..] => {
                self.rest = rest;
                i32::from_le_bytes([a, b, c, d]).into()
            }
            _ => self.long()?,
        };
        match value {
            value @ 0.. => visitor.visit_u64(value as u64),
            value => visitor.visit_i64(value),
        }
    }

    #[inline]
    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        let Some(([BINFLOAT, bytes @ ..], rest)) = self.rest.split_first_chunk::<9>() else {
            return self.give_up();
        };
        self.rest = rest;
        visitor.visit_f64(f64::from_be_bytes(*bytes))
    }

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        visitor.visit_borrowed_str(self.text()?)
    }

    #[inline]
    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        visitor.visit_borrowed_bytes(self.counted(SHORT_BINBYTES, BINBYTES)?)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        if self.skip(NONE) {
            visitor.visit_none()
        } else {
            self.inside(|direct| visitor.visit_some(direct))
        }
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        self.expect(NONE).and_then(|()| visitor.visit_unit())
    }

    #[inline]
    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Outcome<V::Value> {
        self.deserialize_unit(visitor)
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Outcome<V::Value> {
        if is_special(name) {
            return self.give_up();
        }
        self.inside(|direct| visitor.visit_newtype_struct(direct))
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        self.growing((EMPTY_LIST, APPENDS), &[], |items| visitor.visit_seq(items))
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Outcome<V::Value> {
        self.inside(|direct| {
            let close = [EMPTY_TUPLE, TUPLE1, TUPLE2, TUPLE3].get(len).copied();
            let close = close.map_or_else(|| direct.expect(MARK).map(|()| TUPLE), Ok)?;
            let mut items = Fixed { direct, left: len };
            let value = visitor.visit_seq(&mut items)?;
            if items.left == 0 {
                direct.expect_object(close).map(|()| value)
            } else {
                Err(NotPlain)
            }
        })
    }

    #[inline]
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        len: usize,
        v: V,
    ) -> Outcome<V::Value> {
        self.deserialize_tuple(len, v)
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        self.deserialize_struct("", &[], visitor)
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Outcome<V::Value> {
        if is_special(name) {
            return self.give_up();
        }
        self.growing((EMPTY_DICT, SETITEMS), fields, |entries| visitor.visit_map(entries))
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Outcome<V::Value> {
        if self.rest.first() != Some(&EMPTY_DICT) {
            return visitor.visit_enum(BorrowedStrDeserializer::new(self.text()?));
        }
        self.inside(|direct| {
            direct.expect_object(EMPTY_DICT)?;
            let value = visitor.visit_enum(&mut *direct)?;
            direct.expect(SETITEM).map(|()| value)
        })
    }
}

/// Whether it is one of the names in [`object`](crate::pickle::object).
#[inline]
fn is_special(name: &str) -> bool {
    name.starts_with('$')
}

/// The items of a list or the entries of a dict.
struct Batch<'a, 'de> {
    direct: &'a mut Direct<'de>,
    open: bool,
    fill: u8,
    fields: std::slice::Iter<'static, &'static str>,
}

impl Batch<'_, '_> {
    #[inline]
    fn has_next(&mut self) -> bool {
        // CPython starts another batch after each thousand items.
        while self.open && self.direct.skip(self.fill) {
            self.open = self.direct.skip(MARK);
        }
        self.open
    }
}

impl<'de> SeqAccess<'de> for Batch<'_, 'de> {
    type Error = NotPlain;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<Option<S::Value>> {
        if self.has_next() { self.direct.value(seed).map(Some) } else { Ok(None) }
    }

    /// Counting a short list of numbers is quicker than growing its vector.
    #[inline]
    fn size_hint(&self) -> Option<usize> {
        /// The length of each opcode for a number, and zero for any other.
        const WIDTHS: [u8; 256] = {
            let mut widths = [0; 256];
            (widths[BININT1 as usize], widths[BININT2 as usize]) = (2, 3);
            (widths[BININT as usize], widths[BINFLOAT as usize]) = (5, 9);
            widths
        };
        let near = &self.direct.rest[..self.direct.rest.len().min(2048)];
        let (mut at, mut count) = (0, 0);
        loop {
            let code = *near.get(at)?;
            match WIDTHS[usize::from(code)] {
                0 => return (self.open && code == APPENDS).then_some(count),
                width => (at, count) = (at + usize::from(width), count + 1),
            }
        }
    }
}

impl<'de> MapAccess<'de> for Batch<'_, 'de> {
    type Error = NotPlain;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<Option<S::Value>> {
        if !self.has_next() {
            return Ok(None);
        }
        // Fields nearly always come in order, and a match needs no check for UTF-8.
        if let (Some(field), [SHORT_BINUNICODE, len, rest @ ..]) =
            (self.fields.next(), self.direct.rest)
            && let Some((name, rest)) = rest.split_at_checked(usize::from(*len))
            && short::are_equal(name, field.as_bytes())
        {
            self.direct.rest = rest;
            self.direct.skip(MEMOIZE);
            return seed.deserialize(BorrowedStrDeserializer::new(field)).map(Some);
        }
        self.direct.value(seed).map(Some)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<S::Value> {
        self.direct.value(seed)
    }
}

/// The items of a tuple.
struct Fixed<'a, 'de> {
    direct: &'a mut Direct<'de>,
    left: usize,
}

impl<'de> SeqAccess<'de> for Fixed<'_, 'de> {
    type Error = NotPlain;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<Option<S::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        self.direct.value(seed).map(Some)
    }
}

impl<'de> EnumAccess<'de> for &mut Direct<'de> {
    type Error = NotPlain;
    type Variant = Self;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Outcome<(S::Value, Self)> {
        Ok((seed.deserialize(BorrowedStrDeserializer::new(self.text()?))?, self))
    }
}

impl<'de> VariantAccess<'de> for &mut Direct<'de> {
    type Error = NotPlain;

    fn unit_variant(self) -> Outcome<()> {
        self.expect(NONE)
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Outcome<S::Value> {
        self.value(seed)
    }

    #[inline]
    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Outcome<V::Value> {
        self.deserialize_tuple(len, visitor)
    }

    #[inline]
    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&str],
        visitor: V,
    ) -> Outcome<V::Value> {
        self.deserialize_struct("", fields, visitor)
    }
}
