//! Reading a Rust type out of a value, without the copy that [`from_value`] makes. Any `Value` in
//! the result is the very part that it was read from.
//!
//! Cycles and shared parts are followed without limit, so this suits only types of a fixed depth.
//!
//! [`from_value`]: crate::pickle::from_value

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde::forward_to_deserialize_any;

use super::{Kind, Value};
use crate::pickle::limits::{Limits, STEP_COST};
use crate::pickle::object::{ARGS, CLASS, PARCEL, STATE};
use crate::pickle::reducers::Table;
use crate::pickle::scope::{self, Parcel, Scope};
use crate::pickle::{Error, Standard};

/// An object's parts, under the keys of [`object`](crate::pickle::object).
type Parts<'a> = MapDeserializer<'static, std::vec::IntoIter<(&'static str, InPlace<'a>)>, Error>;

impl Value {
    pub(crate) fn read_in_place<T: DeserializeOwned>(&self, limits: &Limits) -> Result<T, Error> {
        let _scope = Scope::enter(Table::of::<Standard>(), false, None);
        T::deserialize(InPlace { value: self.clone(), depth: 0, limits })
    }

    /// Gives `read` an object's arguments, and then its state.
    pub(crate) fn read_call<T>(&self, limits: &Limits, read: impl FnOnce(Parts<'_>) -> T) -> T {
        let _scope = Scope::enter(Table::of::<Standard>(), false, None);
        read(InPlace { value: self.clone(), depth: 0, limits }.parts(None))
    }
}

pub(crate) struct InPlace<'a> {
    value: Value,
    depth: u8,
    limits: &'a Limits,
}

/// Enough for any type that is read this way. A recursive one ends here, and not the stack.
const DEEPEST: u8 = 16;

impl<'a> InPlace<'a> {
    fn parts(&self, class: Option<Value>) -> Parts<'a> {
        let parts = [(CLASS, class), (ARGS, self.value.args()), (STATE, self.value.state())];
        let present = parts.into_iter().filter_map(|(key, part)| Some((key, self.inner(part?))));
        MapDeserializer::new(Vec::from_iter(present).into_iter())
    }

    fn inner(&self, part: Value) -> Self {
        Self { value: part, depth: self.depth + 1, limits: self.limits }
    }
}

impl IntoDeserializer<'_, Error> for InPlace<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for InPlace<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let value = &self.value;
        if self.depth > DEEPEST {
            Err(Error::too_deep())
        } else if let Some(flag) = value.as_bool() {
            visitor.visit_bool(flag)
        } else if let Some(number) = value.as_i64() {
            visitor.visit_i64(number)
        } else if let Some(text) = value.as_str().or(value.view().global()) {
            self.limits.note_steps(text.len() / STEP_COST);
            visitor.visit_str(text)
        } else if matches!(value.kind(), Kind::List | Kind::Tuple) {
            self.limits.note_steps(value.items().len() / 4);
            SeqDeserializer::new(value.items().map(|it| self.inner(it))).deserialize_any(visitor)
        } else if value.kind() == Kind::Object {
            visitor.visit_map(self.parts(value.class()))
        } else {
            let found = format!("a value of the kind {:?}", value.kind());
            Err(de::Error::invalid_type(de::Unexpected::Other(&found), &visitor))
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.value.kind() == Kind::None {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name != PARCEL {
            return visitor.visit_newtype_struct(self);
        }
        scope::send(Parcel::Value(self.value));
        visitor.visit_unit()
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(self.value.as_str().unwrap_or_default().into_deserializer())
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map struct identifier
    }
}
