//! The elements of an array or a tensor in a pickle, for a Rust type that wants numbers or strings.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::number::Number;
use super::numpy::{Arrangement, Array, ArrayMaker, OtherType};
use super::wire::Incoming;
use super::{DType, torch};
use crate::pickle::object::{self, CLASS, NATIVE};
use crate::pickle::{Arrays, Buffer, Elements, ReadArrays, Scalar};

impl ReadArrays for Arrays {
    fn describe(name: &str) -> Option<&'static str> {
        match ArrayMaker::named(name) {
            Some(ArrayMaker::Scalar) => Some("a NumPy scalar"),
            Some(_) => Some("a NumPy array"),
            None => torch::makes_tensors(name).then_some("a torch tensor"),
        }
    }

    fn read<'de, D: Deserializer<'de> + Copy>(object: D) -> Result<Elements, D::Error> {
        numbers(object).or_else(|error| others(object).ok_or(error))
    }
}

fn numbers<'de, D: Deserializer<'de>>(object: D) -> Result<Elements, D::Error> {
    let incoming = Incoming::<Buffer>::deserialize(object)?;
    incoming.spend().map_err(de::Error::custom)?;
    let (dtype, mut bytes) = (incoming.layout.dtype(), vec![0; incoming.layout.byte_len()]);
    incoming.gather(&mut bytes);
    let scalar = move |place: usize| match Number::read(
        dtype,
        &bytes[place * dtype.size()..][..dtype.size()],
    ) {
        Number::Whole(whole) if dtype == DType::Bool => Some(Scalar::Bool(whole != 0)),
        Number::Whole(whole @ 0..) => Some(Scalar::Unsigned(whole as u64)),
        Number::Whole(whole) => Some(Scalar::Signed(whole as i64)),
        Number::Real(real) => Some(Scalar::Float(real)),
        Number::Complex(..) => None,
    };
    Ok(Elements::Scalars(incoming.layout.shape().to_vec(), Box::new(scalar)))
}

/// An array of text, bytes or objects, with no more than one axis.
fn others<'de, D: Deserializer<'de> + Copy>(object: D) -> Option<Elements> {
    let Array { dtype, shape, arrangement, .. } = parts::<IgnoredAny, _>(object)?;
    let (size, big) = match dtype {
        _ if shape.len() > 1 || matches!(arrangement, Arrangement::Strided { .. }) => return None,
        OtherType::Object => return (shape.len() == 1).then_some(Elements::Objects),
        OtherType::Text { chars, is_big_endian } => (chars.checked_mul(4)?, Some(is_big_endian)),
        OtherType::Bytes(len) => (len, None),
    };
    let data = parts::<Buffer, _>(object)?.data;
    let count = shape.first().copied().unwrap_or(1);
    if count.checked_mul(size)? != data.len() || (size == 0 && count > 1) {
        return None;
    }
    crate::pickle::scope::spend(data.len() as u64).ok()?;
    // NumPy pads each with zeros.
    let scalar = move |place: usize| {
        let bytes = &data[place * size..][..size];
        let Some(is_big_endian) = big else {
            let len = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
            return Some(Scalar::Bytes(bytes[..len].into()));
        };
        let units = bytes.chunks_exact(4).map(bytemuck::pod_read_unaligned::<u32>);
        let units = units.map(|unit| if is_big_endian { unit.swap_bytes() } else { unit });
        let text: String = units.map(char::from_u32).collect::<Option<_>>()?;
        Some(Scalar::Text(text.trim_end_matches('\0').into()))
    };
    Some(Elements::Scalars(shape.to_vec(), Box::new(scalar)))
}

/// The parts of a NumPy array, with its data as a `T`.
fn parts<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    object: D,
) -> Option<Array<OtherType, T, IgnoredAny>> {
    struct Parts<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Parts<T> {
        type Value = Array<OtherType, T, IgnoredAny>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a NumPy array")
        }

        fn visit_map<M: MapAccess<'de>>(self, mut parts: M) -> Result<Self::Value, M::Error> {
            let class: String = object::part(&mut parts, CLASS, PhantomData)?;
            ArrayMaker::named(&class).ok_or_else(|| de::Error::custom(&class))?.read(parts)
        }
    }

    object.deserialize_newtype_struct(NATIVE, Parts(PhantomData)).ok()
}
