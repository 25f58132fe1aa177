//! A value in serde. With our own codec it goes around serde; with any other it is a plain tree.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::ser::{self, Serialize, SerializeMap, Serializer};

use super::expansion::Expansion;
use super::{Index, Kind, Node, NodeRef, Value};
use crate::pickle::int;
use crate::pickle::object::{
    ARGS, CLASS, Dual, ENTRIES, ITEMS, KWARGS, PARCEL, PERSISTENT_ID, STATE, unguard,
};
use crate::pickle::scope::{self, Parcel};

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.serialize_dual(serializer)
    }
}

impl Dual for Value {
    fn serialize_pickled<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        scope::send(Parcel::Value(self.clone()));
        serializer.serialize_unit_struct(PARCEL)
    }

    fn serialize_plain<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Tree { view: self.view(), depth: 0, limits: &Expansion::default() }.serialize(serializer)
    }
}

#[derive(Clone, Copy)]
struct Tree<'a> {
    view: NodeRef<'a>,
    depth: usize,
    limits: &'a Expansion,
}

/// The items of a tree, or its entries.
struct Items<'a>(Tree<'a>);
struct Entries<'a>(Tree<'a>);

impl<'a> Tree<'a> {
    fn inner(self, view: NodeRef<'a>) -> Self {
        Self { view, depth: self.depth + 1, ..self }
    }

    fn child(self, index: Index) -> Self {
        self.inner(self.view.child(index))
    }

    #[inline(never)]
    fn object<S: Serializer>(self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        if let (Some(object), Some((class, args))) =
            (self.view.object(), self.view.class_and_args())
        {
            map.serialize_entry(CLASS, &self.inner(class))?;
            match args {
                Some(args) => map.serialize_entry(ARGS, &self.inner(args))?,
                None => map.serialize_entry(ARGS, &[(); 0])?,
            }
            if let Some(kwargs) = object.kwargs {
                map.serialize_entry(KWARGS, &self.child(kwargs))?;
            }
            if !object.items.is_empty() {
                map.serialize_entry(ITEMS, &Items(self))?;
            }
            if !object.entries.is_empty() {
                map.serialize_entry(ENTRIES, &Entries(self))?;
            }
            if let Some(state) = object.state {
                map.serialize_entry(STATE, &self.child(state))?;
            }
        }
        map.end()
    }

    #[inline(never)]
    fn leaf<S: Serializer>(self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.view.node() {
            Node::Bool(value) => serializer.serialize_bool(*value),
            Node::Int(value) => serializer.serialize_i64(*value),
            Node::Big(bytes) => match (int::to_u128(bytes), int::to_i128(bytes)) {
                (Some(value), _) if value <= u64::MAX.into() => {
                    serializer.serialize_u64(value as u64)
                }
                (Some(value), _) => serializer.serialize_u128(value),
                (_, Some(value)) => serializer.serialize_i128(value),
                _ => Err(ser::Error::custom("serde has no integers of over 128 bits")),
            },
            Node::Float(value) => serializer.serialize_f64(*value),
            Node::Str(text) | Node::LegacyStr(text) | Node::Global(text, _) => {
                serializer.serialize_str(text)
            }
            _ => match self.view.raw() {
                Some(bytes) => serializer.serialize_bytes(bytes),
                None => serializer.serialize_unit(),
            },
        }
    }
}

impl Serialize for Tree<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.limits.visit(self.view, self.depth).map_err(ser::Error::custom)?;
        match self.view.node() {
            _ if self.view.kind() == Kind::Dict => Entries(*self).serialize(serializer),
            Node::Container(..) => Items(*self).serialize(serializer),
            Node::Object(_) => self.object(serializer),
            Node::Persistent(id) => serializer.collect_map([(PERSISTENT_ID, self.child(*id))]),
            _ => self.leaf(serializer),
        }
    }
}

impl Serialize for Items<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.view.items().iter().map(|&item| self.0.child(item)))
    }
}

impl Serialize for Entries<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (tree, view) = (self.0, self.0.view);
        serializer
            .collect_map(view.pairs(view.entries()).map(|(k, v)| (tree.inner(k), tree.inner(v))))
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_newtype_struct(PARCEL, Any)
    }
}

struct Any;

macro_rules! scalars {
    ($($method:ident: $type:ty),+) => {$(
        fn $method<E: de::Error>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )+};
}

impl<'de> Visitor<'de> for Any {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    scalars! {
        visit_bool: bool, visit_i64: i64, visit_i128: i128, visit_u64: u64, visit_u128: u128,
        visit_f64: f64, visit_str: &str, visit_string: String
    }

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        match scope::receive() {
            Some(Parcel::Value(value)) => Ok(value),
            _ => Ok(Value::none()),
        }
    }

    fn visit_none<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::none())
    }

    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<Value, D::Error> {
        inner.deserialize_any(self)
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<Value, D::Error> {
        inner.deserialize_any(self)
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Value, E> {
        Ok(Value::bytes(bytes))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| items.next_element::<Value>().transpose());
        items.collect::<Result<Vec<_>, _>>().map(Value::list)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let entries = std::iter::from_fn(|| entries.next_entry::<Value, Value>().transpose());
        let plain = |key: Value| key.as_str().and_then(unguard).map(Value::from).unwrap_or(key);
        let entries = entries.map(|entry| entry.map(|(key, value)| (plain(key), value)));
        entries.collect::<Result<Vec<_>, _>>().map(Value::dict)
    }
}
