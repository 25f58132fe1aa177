//! A running checksum of a shard's batches, by which a replay is known to be exact.
//!
//! It covers every value in a batch, but not the order of a map or of a `HashSet`, which differs
//! between processes. States store it, so it never changes.

use serde::ser::{self, Serialize, Serializer};
use twox_hash::XxHash3_64;

use crate::pickle::Error;
use crate::tensor::with_elements_alone;

/// The checksum with `batch` added. It has 52 bits, to suit formats whose integers are floats.
pub(super) fn after<B: Serialize>(batch: Option<&B>, so_far: u64) -> u64 {
    mix(so_far, with_elements_alone(|| sum(&batch))) >> 12
}

fn mix(so_far: u64, number: u64) -> u64 {
    let mixed =
        (so_far.rotate_left(29) ^ number).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ mixed >> 32
}

/// What only a queue can carry, such as a descriptor, counts for nothing.
fn sum<T: Serialize + ?Sized>(value: &T) -> u64 {
    value.serialize(Summer::default()).unwrap_or(0)
}

#[derive(Default)]
struct Summer {
    so_far: u64,
    /// In a map, the sum of the key whose value comes next.
    key: u64,
}

type Sum = Result<u64, Error>;

macro_rules! numbers {
    ($($method:ident: $type:ty),+) => {$(
        fn $method(self, number: $type) -> Sum {
            Ok(number as u64)
        }
    )+};
}

impl Serializer for Summer {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    numbers!(serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64);
    numbers!(serialize_u8: u8, serialize_u16: u16, serialize_u32: u32, serialize_u64: u64);
    numbers!(serialize_bool: bool, serialize_char: char);

    fn serialize_i128(self, number: i128) -> Sum {
        self.serialize_bytes(&number.to_le_bytes())
    }

    fn serialize_u128(self, number: u128) -> Sum {
        self.serialize_bytes(&number.to_le_bytes())
    }

    fn serialize_f32(self, number: f32) -> Sum {
        Ok(number.to_bits().into())
    }

    fn serialize_f64(self, number: f64) -> Sum {
        Ok(number.to_bits())
    }

    fn serialize_str(self, text: &str) -> Sum {
        self.serialize_bytes(text.as_bytes())
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Sum {
        Ok(XxHash3_64::oneshot(bytes))
    }

    fn serialize_none(self) -> Sum {
        Ok(0)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Sum {
        Ok(mix(1, sum(value)))
    }

    fn serialize_unit(self) -> Sum {
        Ok(0)
    }

    fn serialize_unit_struct(self, _: &str) -> Sum {
        Ok(0)
    }

    fn serialize_unit_variant(self, _: &str, index: u32, _: &str) -> Sum {
        Ok(index.into())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Sum {
        Ok(sum(value))
    }

    fn serialize_newtype_variant<T>(self, _: &str, index: u32, _: &str, value: &T) -> Sum
    where
        T: Serialize + ?Sized,
    {
        Ok(mix(index.into(), sum(value)))
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Sum {
        let sums = items.into_iter().map(|item| sum(&item));
        // serde tells a set from a list by nothing else.
        let outer_type = std::any::type_name::<I>().split('<').next().unwrap_or_default();
        if outer_type.ends_with("HashSet") {
            return Ok(sums.fold(0, |so_far, item| so_far.wrapping_add(mix(0, item))));
        }
        Ok(sums.fold(0, mix))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        index: u32,
        _: &str,
        _: usize,
    ) -> Result<Self, Error> {
        Ok(Self { so_far: index.into(), ..self })
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        index: u32,
        _: &str,
        _: usize,
    ) -> Result<Self, Error> {
        Ok(Self { so_far: index.into(), ..self })
    }
}

macro_rules! in_order {
    ($($trait:ident: $method:ident($($name:ty)?)),+) => {$(
        impl ser::$trait for Summer {
            type Ok = u64;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Result<(), Error> {
                self.so_far = mix(self.so_far, sum(value));
                Ok(())
            }

            fn end(self) -> Sum {
                Ok(self.so_far)
            }
        }
    )+};
}

in_order!(
    SerializeSeq: serialize_element(),
    SerializeTuple: serialize_element(),
    SerializeTupleStruct: serialize_field(),
    SerializeTupleVariant: serialize_field(),
    SerializeStruct: serialize_field(&str),
    SerializeStructVariant: serialize_field(&str)
);

impl ser::SerializeMap for Summer {
    type Ok = u64;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.key = sum(key);
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.so_far = self.so_far.wrapping_add(mix(mix(0, self.key), sum(value)));
        Ok(())
    }

    fn end(self) -> Sum {
        Ok(self.so_far)
    }
}
