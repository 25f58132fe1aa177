//! Any Python value.
//!
//! A value is a node in an immutable graph whose edges are indices, so cycles need no care and
//! cannot leak. A value that is built from others links to their graphs instead of copying them.

mod build;
#[cfg(feature = "fingerprint")]
pub(crate) mod canonical;
mod compare;
mod debug;
mod expansion;
mod read;
#[cfg(feature = "files")]
mod rewrite;
mod serde;
#[cfg(feature = "serde-pickle-1")]
mod serde_pickle;
mod write;

use std::sync::Arc;

pub(super) use read::read;
pub(super) use write::write;

use super::read::tape::{Container, Making};
use super::write::Identity;
use super::{Buffer, int};

/// Anything that a pickle can hold. It is immutable, and cheap to clone.
///
/// It keeps the order of keys, integers of any size, shared references and cycles. An object of an
/// unknown class is kept as its [`name`](Self::name), [`args`](Self::args) and
/// [`state`](Self::state), and is written back as it came. `Debug` prints it much as Python would.
///
/// Behind `#[serde(flatten)]`, `untagged` or `tag`, and in other formats, a value passes through
/// serde's narrower model: tuples and sets become lists, objects become dicts, and nothing is shared.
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

type Index = u32;

struct Graph(Vec<Node>);

#[derive(Clone)]
enum Node {
    None,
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
    ByteArray(Box<[u8]>),
    /// A dict has each key followed by its value.
    Container(Container, Box<[Index]>),
    /// `module.name`, and the length of the module.
    Global(Box<str>, u32),
    Object(Box<Object>),
    Persistent(Index),
    Link(Value),
}

#[derive(Clone, Default)]
struct Object {
    making: Making,
    class: Index,
    args: Index,
    kwargs: Option<Index>,
    items: Box<[Index]>,
    entries: Box<[Index]>,
    state: Option<Index>,
    /// Bytes that follow its `BUILD`, outside the pickle, as an array's do in joblib's files.
    trailer: Option<Buffer>,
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
struct View<'a> {
    graph: &'a Arc<Graph>,
    index: Index,
}

impl<'a> View<'a> {
    fn node(self) -> &'a Node {
        &self.graph.0[self.index as usize]
    }

    fn child(self, index: Index) -> Self {
        match &self.graph.0[index as usize] {
            Node::Link(value) => value.view(),
            _ => Self { index, ..self },
        }
    }

    fn children(self, indices: &'a [Index]) -> impl ExactSizeIterator<Item = Self> + Clone {
        indices.iter().map(move |&index| self.child(index))
    }

    fn pairs(self, indices: &'a [Index]) -> impl ExactSizeIterator<Item = (Self, Self)> + Clone {
        indices.chunks_exact(2).map(move |pair| (self.child(pair[0]), self.child(pair[1])))
    }

    fn identity(self) -> Identity {
        // No run of bytes has this length, so it is no buffer's identity.
        (std::ptr::from_ref(self.node()).addr(), usize::MAX)
    }

    fn to_value(self) -> Value {
        Value { graph: self.graph.clone(), index: self.index }
    }

    fn kind(self) -> Kind {
        match self.node() {
            Node::None => Kind::None,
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
    fn raw(self) -> Option<&'a [u8]> {
        match self.node() {
            Node::Str(text) | Node::LegacyStr(text) | Node::Global(text, _) => {
                Some(text.as_bytes())
            }
            Node::Big(bytes)
            | Node::Surrogates(bytes)
            | Node::LegacyBytes(bytes)
            | Node::Bytes(bytes)
            | Node::ByteArray(bytes) => Some(bytes),
            Node::Buffer(buffer) => Some(buffer),
            _ => None,
        }
    }

    fn object(self) -> Option<&'a Object> {
        if let Node::Object(object) = self.node() { Some(object) } else { None }
    }

    fn items(self) -> &'a [Index] {
        match self.node() {
            Node::Container(Container::Dict, _) => &[],
            Node::Container(_, items) => items,
            _ => self.object().map_or(&[], |object| &object.items),
        }
    }

    fn entries(self) -> &'a [Index] {
        match self.node() {
            Node::Container(Container::Dict, entries) => entries,
            _ => self.object().map_or(&[], |object| &object.entries),
        }
    }

    fn global(self) -> Option<&'a str> {
        if let Node::Global(name, _) = self.node() { Some(name) } else { None }
    }

    /// An object's class, and its arguments if it has any. Protocols 0 and 1 hide both in a call
    /// to a helper.
    fn class_and_args(self) -> Option<(Self, Option<Self>)> {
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

impl Value {
    fn view(&self) -> View<'_> {
        View { graph: &self.graph, index: self.index }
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
        self.view().children(self.view().items()).map(View::to_value)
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
        Some(args.map_or_else(|| Self::tuple::<Self>([]), View::to_value))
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
