//! Any Python value.
//!
//! A value is a node in an immutable graph whose edges are indices, so cycles need no care and
//! cannot leak. A value that is built from others links to their graphs instead of copying them.

mod build;
mod compare;
mod debug;
#[cfg(feature = "files")]
mod detach;
mod expansion;
pub(crate) mod graph;
#[cfg(feature = "files")]
mod in_place;
mod read;
#[cfg(feature = "files")]
mod rewrite;
mod serde;
#[cfg(feature = "serde-pickle-1")]
mod serde_pickle;
mod walk;
mod write;

use std::sync::Arc;

pub(super) use read::read;
pub(crate) use walk::Walk;
pub(super) use write::write;

use self::graph::{Graph, Index, Node, NodeRef, Object};
use super::int;

/// Anything that a pickle can hold. It is immutable, and cheap to clone.
///
/// It keeps the order of keys, integers of any size, shared references and cycles. An object of an
/// unknown class is kept as its [`name`](Self::name), [`args`](Self::args) and
/// [`state`](Self::state), and is written back as it came. `Debug` prints it much as Python would.
///
/// Behind `#[serde(flatten)]`, `untagged` or `tag`, and in other formats, a value passes through
/// serde's narrower model: tuples and sets become lists, objects become dicts or plain values, and
/// nothing is shared.
///
/// ```
/// use pickling_queue::pickle::{self, Kind, Value};
///
/// let date: Value = pickle::from_slice(b"cdatetime\ndate\n(I2026\nI12\nI25\ntR.")?;
/// assert_eq!(date.kind(), Kind::Object);
/// assert_eq!(date.name(), Some("datetime.date"));
/// assert_eq!(date.args(), Some(Value::tuple([2026, 12, 25])));
/// # Ok::<(), pickle::Error>(())
/// ```
#[derive(Clone)]
pub struct Value {
    graph: Arc<Graph>,
    /// Never a link.
    index: Index,
}

/// What a [`Value`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// `None`.
    None,
    /// `bool`.
    Bool,
    /// `int`, of any size.
    Int,
    /// `float`.
    Float,
    /// `str`. One of Python 2 counts as `Bytes` unless it is valid UTF-8.
    Str,
    /// `bytes`, or an out-of-band buffer.
    Bytes,
    /// `bytearray`.
    ByteArray,
    /// `list`.
    List,
    /// `tuple`.
    Tuple,
    /// `set`.
    Set,
    /// `frozenset`.
    FrozenSet,
    /// `dict`.
    Dict,
    /// A class or function, by name.
    Global,
    /// What a call would have made.
    Object,
    /// A reference to something outside the pickle.
    PersistentId,
}

impl Value {
    /// The value at `index` among `nodes`, whose edges must all lead to each other.
    pub(crate) fn of_nodes(nodes: Vec<Node>, index: Index) -> Self {
        Self { graph: Arc::new(Graph(nodes)), index }
    }

    pub(crate) fn view(&self) -> NodeRef<'_> {
        NodeRef { graph: &self.graph, index: self.index }
    }

    fn node(&self) -> &Node {
        self.view().node()
    }

    fn child(&self, index: Index) -> Self {
        self.view().child(index).to_value()
    }

    /// What this is.
    pub fn kind(&self) -> Kind {
        self.view().kind()
    }

    /// Whether both are the very same object, as with Python's `is`.
    pub fn is(&self, other: &Self) -> bool {
        self.view().identity() == other.view().identity()
    }

    /// A `bool`.
    pub fn as_bool(&self) -> Option<bool> {
        if let Node::Bool(value) = self.node() { Some(*value) } else { None }
    }

    /// An `int`, if it fits.
    pub fn as_i64(&self) -> Option<i64> {
        self.as_i128()?.try_into().ok()
    }

    /// An `int`, if it fits.
    pub fn as_u64(&self) -> Option<u64> {
        self.as_i128()?.try_into().ok()
    }

    /// An `int`, if it fits.
    pub fn as_i128(&self) -> Option<i128> {
        match self.node() {
            Node::Int(value) => Some((*value).into()),
            Node::Big(bytes) => int::to_i128(bytes),
            _ => None,
        }
    }

    /// An `int` of any size, in the shortest little-endian two's complement.
    pub fn to_int_bytes(&self) -> Option<Vec<u8>> {
        match self.node() {
            Node::Int(value) => Some(int::trim(&value.to_le_bytes()).to_vec()),
            Node::Big(bytes) => Some(bytes.to_vec()),
            _ => None,
        }
    }

    /// A `float`.
    pub fn as_f64(&self) -> Option<f64> {
        if let Node::Float(value) = self.node() { Some(*value) } else { None }
    }

    /// A `str`, unless it has lone surrogates.
    pub fn as_str(&self) -> Option<&str> {
        if let Node::Str(text) | Node::LegacyStr(text) = self.node() { Some(text) } else { None }
    }

    /// The contents of `bytes` or a `bytearray`, or those of a `str` as UTF-8.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        self.view().raw().filter(|_| !matches!(self.kind(), Kind::Int | Kind::Global))
    }

    /// The items of a list, tuple or set, or those appended to an object. Anything else has none.
    pub fn items(&self) -> impl ExactSizeIterator<Item = Self> {
        self.view().children(self.view().items()).map(NodeRef::to_value)
    }

    /// The item at `index` of [`items`](Self::items).
    pub fn item(&self, index: usize) -> Option<Self> {
        self.view().items().get(index).map(|&item| self.child(item))
    }

    /// The keys and values of a dict, or those set in an object such as an `OrderedDict`, in
    /// order. Anything else has none.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = (Self, Self)> {
        self.view().pairs(self.view().entries()).map(|(k, v)| (k.to_value(), v.to_value()))
    }

    /// The value under `key` in [`entries`](Self::entries), found by a linear search.
    pub fn get(&self, key: impl Into<Self>) -> Option<Self> {
        let (key, view) = (key.into(), self.view());
        // As in Python, the last of several equal keys counts.
        let entry = view.entries().rchunks_exact(2).find(|pair| view.child(pair[0]) == key.view());
        entry.map(|pair| self.child(pair[1]))
    }

    /// The `module.name` of a global, or of the class or function that makes an object.
    pub fn name(&self) -> Option<&str> {
        self.view().class_and_args().map_or(self.view(), |(class, _)| class).global()
    }

    /// What makes an object: nearly always a global.
    pub fn class(&self) -> Option<Self> {
        Some(self.view().class_and_args()?.0.to_value())
    }

    /// An object's tuple of arguments.
    pub fn args(&self) -> Option<Self> {
        let (_, args) = self.view().class_and_args()?;
        Some(args.map_or_else(|| Self::tuple::<Self>([]), NodeRef::to_value))
    }

    /// An object's dict of keyword arguments, if it has one.
    pub fn kwargs(&self) -> Option<Self> {
        Some(self.child(self.view().object()?.kwargs?))
    }

    /// An object's state, if it has one. For most classes that is a dict of attributes.
    pub fn state(&self) -> Option<Self> {
        Some(self.child(self.view().object()?.state?))
    }

    /// The id inside a persistent id.
    pub fn persistent_id(&self) -> Option<Self> {
        if let Node::Persistent(id) = self.node() { Some(self.child(*id)) } else { None }
    }
}
