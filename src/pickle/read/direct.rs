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
use super::unread::Unread;
use super::untyped::is_too_wide_for_f32;
use crate::pickle::cold::cold_path;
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
    let mut direct = Direct { unread: Unread::new(rest)?, depth: 0 };
    T::deserialize(&mut direct).ok().filter(|_| direct.unread.before_stop().is_empty())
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
    unread: Unread<'de>,
    depth: u8,
}

impl<'de> Direct<'de> {
    /// Spoils the input, so that a type that swallows the error cannot read on from a wrong place.
    #[inline(always)]
    fn give_up<T>(&mut self) -> Outcome<T> {
        cold_path();
        self.unread = Unread::UNREADABLE;
        Err(NotPlain)
    }

    #[inline(always)]
    fn or_give_up<T>(&mut self, value: Option<T>) -> Outcome<T> {
        value.map_or_else(|| self.give_up(), Ok)
    }

    #[inline(always)]
    fn expect(&mut self, code: u8) -> Outcome<()> {
        if self.unread.skip(code) { Ok(()) } else { self.give_up() }
    }

    /// Takes an opcode that makes something, and the note that CPython adds after each.
    #[inline(always)]
    fn expect_object(&mut self, code: u8) -> Outcome<()> {
        self.expect(code)?;
        self.unread.skip(MEMOIZE);
        Ok(())
    }

    #[inline(always)]
    fn argument<const N: usize>(&mut self) -> Outcome<[u8; N]> {
        let argument = self.unread.argument();
        self.or_give_up(argument)
    }

    #[inline(always)]
    fn counted(&mut self, short: u8, long: u8) -> Outcome<&'de [u8]> {
        let bytes = match self.unread.short_run(short) {
            Some(bytes) => bytes,
            None => {
                let Some((bytes, after)) = self.unread.long_run(long) else {
                    return self.give_up();
                };
                self.unread = after;
                bytes
            }
        };
        self.unread.skip(MEMOIZE);
        Ok(bytes)
    }

    #[inline(always)]
    fn text(&mut self) -> Outcome<&'de str> {
        let bytes = self.counted(SHORT_BINUNICODE, BINUNICODE)?;
        self.or_give_up(short::to_text(bytes))
    }

    #[inline(always)]
    fn long(&mut self) -> Outcome<i64> {
        cold_path();
        let bytes = self.counted(LONG1, LONG4)?;
        self.or_give_up(int::to_i64(bytes))
    }

    #[inline(always)]
    fn float(&mut self) -> Outcome<f64> {
        if self.unread.peek() != BINFLOAT {
            return self.give_up();
        }
        self.argument().map(f64::from_be_bytes)
    }

    /// Reads one value, which must use some input.
    #[inline(always)]
    fn value<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<S::Value> {
        let before = self.unread;
        let value = seed.deserialize(&mut *self);
        if self.unread.is_at(before) { self.give_up() } else { value }
    }

    /// A reader for the parts of a value. It has a position of its own, which the compiler can keep
    /// in a register, and which the caller takes back afterwards.
    #[inline(always)]
    fn enter(&mut self) -> Outcome<Self> {
        if self.depth == MAX_DIRECT_DEPTH {
            return self.give_up();
        }
        Ok(Self { unread: self.unread, depth: self.depth + 1 })
    }

    #[inline(always)]
    fn inside<T>(&mut self, read: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        let mut inner = self.enter()?;
        let value = read(&mut inner);
        self.unread = inner.unread;
        value.or_else(|_| self.give_up())
    }

    /// Reads a list or a dict: `empty`, and then its items between a `MARK` and `FILL`.
    #[inline(always)]
    fn growing<const FILL: u8, T>(
        &mut self,
        empty: u8,
        visit: impl FnOnce(&mut Batch<'de, FILL>) -> Outcome<T>,
    ) -> Outcome<T> {
        let mut batch = Batch { direct: self.enter()? };
        // The first is our own spelling. CPython's has a note between the two.
        let has_items = batch.direct.unread.skip_pair(empty, MARK) || {
            self.expect_object(empty)?;
            let has_items = self.unread.skip(MARK);
            batch.direct.unread = if has_items { self.unread } else { Batch::<FILL>::NO_ITEMS };
            has_items
        };
        let value = visit(&mut batch);
        if !batch.direct.unread.skip(FILL) || value.is_err() {
            return self.give_up();
        }
        if has_items {
            self.unread = batch.direct.unread;
        }
        value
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
        let value = self.unread.skip(NEWTRUE) || self.expect(NEWFALSE).map(|()| false)?;
        visitor.visit_bool(value)
    }

    #[inline]
    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        // The short forms are visited apart, so that the visitor's check of their range folds away.
        let value = match self.unread.peek() {
            BININT1 => return visitor.visit_u64(u8::from_le_bytes(self.argument()?).into()),
            BININT2 => return visitor.visit_u64(u16::from_le_bytes(self.argument()?).into()),
            BININT => i32::from_le_bytes(self.argument()?).into(),
            _ => self.long()?,
        };
        match value {
            value @ 0.. => visitor.visit_u64(value as u64),
            value => visitor.visit_i64(value),
        }
    }

    #[inline]
    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        visitor.visit_f64(self.float()?)
    }

    #[inline]
    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        let value = self.float()?;
        if is_too_wide_for_f32(value) { self.give_up() } else { visitor.visit_f64(value) }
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
        if self.unread.skip(NONE) {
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
        self.growing(EMPTY_LIST, |items| visitor.visit_seq(items))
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
        self.growing(EMPTY_DICT, |entries| visitor.visit_map(entries))
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        _: &[&str],
        visitor: V,
    ) -> Outcome<V::Value> {
        if is_special(name) {
            return self.give_up();
        }
        self.growing(EMPTY_DICT, |entries| visitor.visit_map(Fields(entries)))
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Outcome<V::Value> {
        if self.unread.peek() != EMPTY_DICT {
            return visitor.visit_enum(BorrowedStrDeserializer::new(self.text()?));
        }
        self.inside(|direct| {
            direct.expect_object(EMPTY_DICT)?;
            let value = visitor.visit_enum(&mut *direct)?;
            direct.expect(SETITEM).map(|()| value)
        })
    }
}

/// Whether `name` is one of the names in [`object`](crate::pickle::object).
#[inline]
fn is_special(name: &str) -> bool {
    name.starts_with('$')
}

/// The items of a list or the entries of a dict, which `FILL` adds to it.
///
/// A batch stays at the last `FILL` once the items are read, and so needs no flag to say that they
/// are.
struct Batch<'de, const FILL: u8> {
    direct: Direct<'de>,
}

impl<'de, const FILL: u8> Batch<'de, FILL> {
    /// What an empty one reads instead of the input, which has no `FILL` for it.
    const NO_ITEMS: Unread<'static> = Unread::new(&[FILL, STOP]).unwrap();

    #[inline(always)]
    fn has_next(&mut self) -> bool {
        // CPython starts another batch after each thousand items.
        while self.direct.unread.skip_pair(FILL, MARK) {}
        self.direct.unread.peek() != FILL
    }

    #[inline(always)]
    fn next<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<Option<S::Value>> {
        if self.has_next() { self.direct.value(seed).map(Some) } else { Ok(None) }
    }
}

impl<'de> SeqAccess<'de> for Batch<'de, APPENDS> {
    type Error = NotPlain;

    #[inline(always)]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<Option<S::Value>> {
        self.next(seed)
    }

    /// Counting a short list of numbers is quicker than growing its vector.
    #[inline]
    fn size_hint(&self) -> Option<usize> {
        const SHORT: usize = 2048;
        /// What any other opcode counts for. It ends the loop, which then needs only one test.
        const OTHER: usize = 2 * SHORT;
        /// The length of each opcode for a number.
        const WIDTHS: [usize; 256] = {
            let mut widths = [OTHER; 256];
            (widths[BININT1 as usize], widths[BININT2 as usize]) = (2, 3);
            (widths[BININT as usize], widths[BINFLOAT as usize]) = (5, 9);
            widths
        };
        let rest = self.direct.unread.before_stop();
        let (near, mut at, mut opcodes) = (&rest[..rest.len().min(SHORT)], 0, 0);
        while let Some(&code) = near.get(at) {
            (at, opcodes) = (at + WIDTHS[usize::from(code)], opcodes + 1);
        }
        let end = rest.get(at.checked_sub(OTHER)?..)?;
        let is_whole = matches!(end, [APPENDS, after @ ..] if after.first() != Some(&MARK));
        is_whole.then(|| opcodes - 1)
    }
}

impl<'de> MapAccess<'de> for Batch<'de, SETITEMS> {
    type Error = NotPlain;

    #[inline(always)]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<Option<S::Value>> {
        self.next(seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<S::Value> {
        self.direct.value(seed)
    }
}

/// The entries of a dict that is read as a struct, whose keys must be text.
struct Fields<'a, 'de>(&'a mut Batch<'de, SETITEMS>);

impl<'de> MapAccess<'de> for Fields<'_, 'de> {
    type Error = NotPlain;

    #[inline(always)]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<Option<S::Value>> {
        if !self.0.has_next() {
            return Ok(None);
        }
        seed.deserialize(BorrowedStrDeserializer::new(self.0.direct.text()?)).map(Some)
    }

    #[inline(always)]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<S::Value> {
        self.0.direct.value(seed)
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
    fn struct_variant<V: Visitor<'de>>(self, _: &[&str], visitor: V) -> Outcome<V::Value> {
        self.deserialize_struct("", &[], visitor)
    }
}
