//! Reading an array or a tensor as a number or a sequence.
//!
//! The codec knows nothing of NumPy's or torch's forms. The layer above implements [`ReadArrays`].

use serde::de::value::SeqDeserializer;
use serde::de::{self, Deserializer, IntoDeserializer, Visitor};
use serde::forward_to_deserialize_any;

use super::cursor::{Cursor, ITEM_COST, mismatch};
use super::untyped::fit_for_f32;
use crate::pickle::{Error, scope};

/// The one type that has [`ReadArrays`].
pub(crate) enum Arrays {}

pub(crate) trait ReadArrays {
    /// What to call the objects that `module.name` makes, if they are arrays.
    fn describe(name: &str) -> Option<&'static str>;

    /// The elements of such an object.
    fn read<'de, D: Deserializer<'de> + Copy>(object: D) -> Result<Elements, D::Error>;

    /// The same, for a lone NumPy scalar or an array that no tensor can hold.
    fn read_unless_tensor<'de, D: Deserializer<'de> + Copy>(object: D) -> Option<Elements>;
}

pub(crate) enum Elements {
    /// With a function from a place in row-major order.
    Scalars(Vec<usize>, Box<dyn Fn(usize) -> Option<Scalar>>),
    /// The array has one axis, and the list of its objects is the last item of its state.
    Objects,
}

pub(crate) enum Scalar {
    Bool(bool),
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
}

/// An array, or what is left of it once its first axes have been indexed.
#[derive(Clone, Copy)]
pub(super) struct Subarray<'a, 'de> {
    pub array: Cursor<'a, 'de>,
    pub shape: &'a [usize],
    pub first: usize,
    pub scalar: &'a dyn Fn(usize) -> Option<Scalar>,
}

impl<'de> Subarray<'_, 'de> {
    fn as_float(self) -> Option<f64> {
        match self.shape.is_empty().then(|| (self.scalar)(self.first))? {
            Some(Scalar::Float(value)) => Some(value),
            _ => None,
        }
    }

    pub(super) fn visit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if let Some((&len, shape)) = self.shape.split_first() {
            let step = shape.iter().product::<usize>();
            // Elements were paid for as they were copied, but there may be any number of empty rows.
            scope::spend(if step == 0 { (len as u64).saturating_mul(ITEM_COST) } else { 0 })?;
            let rows = (0..len).map(|row| Self { shape, first: self.first + row * step, ..self });
            return SeqDeserializer::new(rows).deserialize_any(visitor);
        }
        match (self.scalar)(self.first) {
            Some(Scalar::Bool(value)) => visitor.visit_bool(value),
            Some(Scalar::Signed(value)) => visitor.visit_i64(value),
            Some(Scalar::Unsigned(value)) => visitor.visit_u64(value),
            Some(Scalar::Float(value)) => visitor.visit_f64(value),
            Some(Scalar::Text(value)) => visitor.visit_string(value),
            Some(Scalar::Bytes(value)) => visitor.visit_byte_buf(value),
            None => Err(mismatch("a complex number or broken text", &visitor)),
        }
    }
}

impl<'de> Deserializer<'de> for Subarray<'_, 'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Some(value) = self.as_float() else { return self.visit(visitor) };
        self.array.note_float(value);
        visitor.visit_f64(value)
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Some(value) = self.as_float() else { return self.visit(visitor) };
        visitor.visit_f64(fit_for_f32(value)?)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match name.starts_with("$pickle::") {
            true => Err(mismatch("a part of an array", &visitor)),
            false => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(<String as de::Deserialize>::deserialize(self)?.into_deserializer())
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct map struct identifier
    }
}

impl<'de> IntoDeserializer<'de, Error> for Subarray<'_, 'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
