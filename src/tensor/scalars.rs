//! The elements of an array or a tensor in a pickle, for a Rust type that wants numbers or strings.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::incoming::Incoming;
use super::layout::{Layout, Shape, Strides};
use super::number::Number;
use super::numpy::{Arrangement, Array, ArrayMaker, OtherType};
use super::{DType, torch};
use crate::pickle::object::{self, CLASS, Called, NATIVE};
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

    fn read_unless_tensor<'de, D: Deserializer<'de> + Copy>(object: D) -> Option<Elements> {
        let Called(class, IgnoredAny) = Called::deserialize(object).ok()?;
        match ArrayMaker::named(&class)? {
            ArrayMaker::Scalar => Self::read(object).ok(),
            _ => others(object),
        }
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

/// An array of text or bytes, or one of objects with one axis.
fn others<'de, D: Deserializer<'de> + Copy>(object: D) -> Option<Elements> {
    let Array { dtype, shape, arrangement, .. } = parts::<IgnoredAny, _>(object)?;
    let (size, big) = match dtype {
        OtherType::Object => return (shape.len() == 1).then_some(Elements::Objects),
        OtherType::Text { chars, is_big_endian } => (chars.checked_mul(4)?, Some(is_big_endian)),
        OtherType::Bytes(len) => (len, None),
    };
    let stored = parts::<Buffer, _>(object)?.data;
    let layout = in_bytes(&arrangement, &shape, size, stored.len())?;
    let shape = layout.shape().split_last()?.1.to_vec();
    crate::pickle::scope::spend(layout.byte_len() as u64).ok()?;
    let mut data = vec![0; layout.byte_len()];
    layout.gather(&stored, &mut data);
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
    Some(Elements::Scalars(shape, Box::new(scalar)))
}

/// Where elements of `size` bytes lie in `len` bytes, with one more axis for each one's own.
fn in_bytes(arrangement: &Arrangement, shape: &[usize], size: usize, len: usize) -> Option<Layout> {
    let (mut shape, mut strides, offset) = match arrangement {
        // Only a scalar may be empty text, since any number of such elements would cost nothing.
        _ if size == 0 => (Shape::from(shape.is_empty().then_some(shape)?), Strides::new(), 0),
        Arrangement::Strided { offset, strides } => (shape.into(), strides.clone(), *offset),
        dense => {
            let count = len.is_multiple_of(size).then(|| len / size)?;
            let elements = dense.layout(DType::U8, shape, count).ok()?;
            let strides = elements.strides().iter().map(|it| it.checked_mul(size.try_into().ok()?));
            (elements.shape().into(), strides.collect::<Option<_>>()?, 0)
        }
    };
    shape.push(size);
    strides.push(1);
    Layout::strided(DType::U8, &shape, &strides, offset, len).ok()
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
