//! The nodes that a value is made of, for code that walks a whole value.

use std::sync::Arc;

use super::{Kind, Value};
use crate::pickle::Buffer;
pub(crate) use crate::pickle::read::tape::{Container, Making};
pub(crate) use crate::pickle::scope::Identity;

/// A node's place in its graph.
pub(crate) type Index = u32;

pub(super) struct Graph(pub Vec<Node>);

#[derive(Clone)]
pub(crate) enum Node {
    None,
    /// `None` inside this many of Rust's `Some`, which only a Rust type tells from `None`.
    NestedNone(u8),
    Bool(bool),
    Int(i64),
    /// Beyond `i64`, in the shortest little-endian two's complement.
    Big(Box<[u8]>),
    Float(f64),
    Str(Box<str>),
    /// Text with lone surrogates, which Rust has no type for.
    Surrogates(Box<[u8]>),
    /// Python 2's `str`, when it is valid UTF-8 and when it is not.
    LegacyStr(Box<str>),
    LegacyBytes(Box<[u8]>),
    Bytes(Box<[u8]>),
    Buffer(Buffer),
    ByteArray(Buffer),
    /// A dict has each key followed by its value.
    Container(Container, Box<[Index]>),
    /// `module.name`, and the length of the module.
    Global(Box<str>, u32),
    Object(Box<Object>),
    Persistent(Index),
    Link(Value),
}

#[derive(Clone, Default)]
pub(crate) struct Object {
    pub making: Making,
    pub class: Index,
    pub args: Index,
    pub kwargs: Option<Index>,
    pub items: Box<[Index]>,
    pub entries: Box<[Index]>,
    pub state: Option<Index>,
    /// The note on its class's fields. It is no part of the value, and only helps to read it.
    pub note: Option<Value>,
}

impl Node {
    pub(in crate::pickle) fn none_in(somes: u32) -> Self {
        // No type may have as many options in a row.
        if somes == 0 { Self::None } else { Self::NestedNone(somes.min(u8::MAX.into()) as u8) }
    }
}

impl Drop for Graph {
    /// Unlinks graphs in a loop, since a chain of them may be longer than the stack.
    fn drop(&mut self) {
        let mut nodes = std::mem::take(&mut self.0);
        while let Some(node) = nodes.pop() {
            if let Node::Link(value) = node
                && let Some(mut graph) = Arc::into_inner(value.graph)
            {
                nodes.append(&mut graph.0);
            }
        }
    }
}

/// A borrowed [`Value`].
#[derive(Clone, Copy)]
pub(crate) struct NodeRef<'a> {
    pub(super) graph: &'a Arc<Graph>,
    pub(super) index: Index,
}

impl<'a> NodeRef<'a> {
    pub(crate) fn node(self) -> &'a Node {
        &self.graph.0[self.index as usize]
    }

    pub(crate) fn child(self, index: Index) -> Self {
        match &self.graph.0[index as usize] {
            Node::Link(value) => value.view(),
            _ => Self { index, ..self },
        }
    }

    pub(crate) fn children(
        self,
        indices: &'a [Index],
    ) -> impl ExactSizeIterator<Item = Self> + Clone {
        indices.iter().map(move |&index| self.child(index))
    }

    pub(crate) fn pairs(
        self,
        indices: &'a [Index],
    ) -> impl ExactSizeIterator<Item = (Self, Self)> + Clone {
        indices.chunks_exact(2).map(move |pair| (self.child(pair[0]), self.child(pair[1])))
    }

    pub(crate) fn identity(self) -> Identity {
        // No run of bytes has this length, so it is no buffer's identity.
        (std::ptr::from_ref(self.node()).addr(), usize::MAX)
    }

    pub(crate) fn to_value(self) -> Value {
        Value { graph: self.graph.clone(), index: self.index }
    }

    pub(crate) fn kind(self) -> Kind {
        match self.node() {
            Node::None | Node::NestedNone(_) => Kind::None,
            Node::Bool(_) => Kind::Bool,
            Node::Int(_) | Node::Big(_) => Kind::Int,
            Node::Float(_) => Kind::Float,
            Node::Str(_) | Node::Surrogates(_) | Node::LegacyStr(_) => Kind::Str,
            Node::LegacyBytes(_) | Node::Bytes(_) | Node::Buffer(_) => Kind::Bytes,
            Node::ByteArray(_) => Kind::ByteArray,
            Node::Container(Container::List, _) => Kind::List,
            Node::Container(Container::Tuple, _) => Kind::Tuple,
            Node::Container(Container::Set, _) => Kind::Set,
            Node::Container(Container::FrozenSet, _) => Kind::FrozenSet,
            Node::Container(Container::Dict, _) => Kind::Dict,
            Node::Global(..) => Kind::Global,
            Node::Object(_) => Kind::Object,
            Node::Persistent(_) => Kind::PersistentId,
            Node::Link(value) => value.kind(),
        }
    }

    /// The bytes of anything that is kept as a run of them.
    pub(crate) fn raw(self) -> Option<&'a [u8]> {
        match self.node() {
            Node::Str(text) | Node::LegacyStr(text) | Node::Global(text, _) => {
                Some(text.as_bytes())
            }
            Node::Big(bytes)
            | Node::Surrogates(bytes)
            | Node::LegacyBytes(bytes)
            | Node::Bytes(bytes) => Some(bytes),
            Node::Buffer(buffer) | Node::ByteArray(buffer) => Some(buffer),
            _ => None,
        }
    }

    pub(crate) fn object(self) -> Option<&'a Object> {
        if let Node::Object(object) = self.node() { Some(object) } else { None }
    }

    pub(crate) fn items(self) -> &'a [Index] {
        match self.node() {
            Node::Container(Container::Dict, _) => &[],
            Node::Container(_, items) => items,
            _ => self.object().map_or(&[], |object| &object.items),
        }
    }

    pub(crate) fn entries(self) -> &'a [Index] {
        match self.node() {
            Node::Container(Container::Dict, entries) => entries,
            _ => self.object().map_or(&[], |object| &object.entries),
        }
    }

    pub(crate) fn global(self) -> Option<&'a str> {
        if let Node::Global(name, _) = self.node() { Some(name) } else { None }
    }

    /// An object's class, and its arguments if it has any. Protocols 0 and 1 hide both in a call
    /// to a helper.
    pub(crate) fn class_and_args(self) -> Option<(Self, Option<Self>)> {
        let object = self.object()?;
        let (class, args) = (self.child(object.class), self.child(object.args));
        if let (Some("copyreg._reconstructor"), &[class, _, base]) = (class.global(), args.items())
        {
            match args.child(base).kind() {
                Kind::None => return Some((args.child(class), None)),
                Kind::Tuple => return Some((args.child(class), Some(args.child(base)))),
                _ => {}
            }
        }
        Some((class, Some(args)))
    }
}
