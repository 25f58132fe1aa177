//! Making values.

use super::{Index, Node, Object, Value};
use crate::pickle::read::tape::{Container, Making};
use crate::pickle::{Buffer, int, object};

/// The nodes of a new graph, whose last is the value.
#[derive(Default)]
pub(super) struct Builder(Vec<Node>);

impl Builder {
    pub(super) fn add(&mut self, value: impl Into<Value>) -> Index {
        let value = value.into();
        self.0.push(match *value.node() {
            Node::None => Node::None,
            Node::Bool(value) => Node::Bool(value),
            Node::Int(value) => Node::Int(value),
            Node::Float(value) => Node::Float(value),
            _ => Node::Link(value),
        });
        self.0.len() as Index - 1
    }

    pub(super) fn finish(mut self, root: Node) -> Value {
        self.0.push(root);
        let index = self.0.len() as Index - 1;
        Value::of_nodes(self.0, index)
    }
}

impl Node {
    pub(super) fn int(bytes: &[u8]) -> Self {
        int::to_i64(bytes).map_or_else(|| Self::Big(int::trim(bytes).into()), Self::Int)
    }

    pub(super) fn global(module: &str, name: &str) -> Self {
        Self::Global(format!("{module}.{name}").into(), module.len() as u32)
    }
}

impl Value {
    fn leaf(node: Node) -> Self {
        Builder::default().finish(node)
    }

    fn container<T: Into<Self>>(container: Container, items: impl IntoIterator<Item = T>) -> Self {
        let mut builder = Builder::default();
        let items = items.into_iter().map(|item| builder.add(item)).collect();
        builder.finish(Node::Container(container, items))
    }

    /// `None`.
    pub fn none() -> Self {
        Self::leaf(Node::None)
    }

    pub(in crate::pickle) fn none_in(somes: u32) -> Self {
        Self::leaf(Node::none_in(somes))
    }

    /// An `int` of any size, from little-endian two's complement.
    pub fn from_int_bytes(bytes: &[u8]) -> Self {
        Self::leaf(Node::int(bytes))
    }

    /// A `str`, in which a lone surrogate stays one.
    #[cfg(feature = "files")]
    pub(crate) fn from_utf16(units: &[u16]) -> Self {
        let mut bytes = Vec::with_capacity(units.len());
        for letter in char::decode_utf16(units.iter().copied()) {
            match letter.map_err(|lone| lone.unpaired_surrogate()) {
                Ok(letter) => bytes.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
                Err(lone) => {
                    bytes.extend([0xed, 0x80 | (lone >> 6) as u8 & 0x3f, 0x80 | lone as u8 & 0x3f])
                }
            }
        }
        Self::leaf(match String::from_utf8(bytes) {
            Ok(text) => Node::Str(text.into()),
            Err(fault) => Node::Surrogates(fault.into_bytes().into()),
        })
    }

    /// `bytes`.
    pub fn bytes(bytes: impl Into<Vec<u8>>) -> Self {
        Self::leaf(Node::Bytes(bytes.into().into()))
    }

    /// A `bytearray`.
    pub fn bytearray(bytes: impl Into<Vec<u8>>) -> Self {
        Self::leaf(Node::ByteArray(bytes.into().into()))
    }

    /// A `list`.
    pub fn list<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::container(Container::List, items)
    }

    /// A `tuple`.
    pub fn tuple<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::container(Container::Tuple, items)
    }

    /// A `set`. Python can load it only if the items are hashable.
    pub fn set<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::container(Container::Set, items)
    }

    /// A `frozenset`. Python can load it only if the items are hashable.
    pub fn frozenset<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::container(Container::FrozenSet, items)
    }

    /// A `dict`. Python can load it only if the keys are hashable.
    pub fn dict<K: Into<Self>, V: Into<Self>>(entries: impl IntoIterator<Item = (K, V)>) -> Self {
        let items = entries.into_iter().flat_map(|(key, value)| [key.into(), value.into()]);
        Self::container(Container::Dict, items)
    }

    /// The class or function `module.name`, or `module:Outer.Inner`.
    pub fn global(name: &str) -> Self {
        let (module, name) = object::split_name(name);
        Self::leaf(Node::global(module, name))
    }

    /// What Python gets by calling `name(*args)`, and then setting `state` if there is one.
    pub fn object<T: Into<Self>>(
        name: &str,
        args: impl IntoIterator<Item = T>,
        state: Option<Self>,
    ) -> Self {
        let mut builder = Builder::default();
        let object = Object {
            making: Making::Call,
            class: builder.add(Self::global(name)),
            args: builder.add(Self::tuple(args)),
            state: state.map(|state| builder.add(state)),
            ..Object::default()
        };
        builder.finish(Node::Object(Box::new(object)))
    }

    /// A persistent id.
    pub fn persistent(id: impl Into<Self>) -> Self {
        let mut builder = Builder::default();
        let id = builder.add(id);
        builder.finish(Node::Persistent(id))
    }
}

impl Default for Value {
    fn default() -> Self {
        Self::none()
    }
}

macro_rules! conversions {
    ($($($type:ty),+ => |$value:ident| $node:expr;)+) => {$($(
        impl From<$type> for Value {
            fn from($value: $type) -> Self {
                Self::leaf($node)
            }
        }
    )+)+};
}

conversions! {
    bool => |value| Node::Bool(value);
    i8, i16, i32, i64, i128, isize => |value| Node::int(&value.to_le_bytes());
    u8, u16, u32, u64, usize => |value| Node::int(&int::from_u128(value as u128));
    u128 => |value| Node::int(&int::from_u128(value));
    f32 => |value| Node::Float(value.into());
    f64 => |value| Node::Float(value);
    &str, String => |value| Node::Str(value.into());
    Buffer => |value| Node::Buffer(value);
}

impl From<&Self> for Value {
    fn from(value: &Self) -> Self {
        value.clone()
    }
}
