//! A parsed pickle: nodes in one vector, each container's items linked in a chain.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

pub(crate) use crate::pickle::ops::Container;

pub(in crate::pickle) type Id = u32;

#[derive(Clone, Copy)]
pub(in crate::pickle) struct Node {
    pub data: Data,
    /// The offset of the opcode that made the node.
    pub at: usize,
    /// The next item of the container that the node is in.
    pub next: Id,
    /// Whether some [`Data::Ref`] points to the node.
    pub shared: bool,
}

#[derive(Clone, Copy)]
pub(in crate::pickle) enum Data {
    /// `None`, inside this many of Rust's `Some`.
    None(u32),
    Bool(bool),
    Int(i64),
    Float(f64),
    /// An integer beyond `i64`, in little-endian two's complement.
    Big(Span),
    /// Not yet checked to be UTF-8.
    Str(Span),
    /// Python 2's `str`, which may be text or bytes.
    Legacy(Span),
    Bytes(Span),
    ByteArray(Span),
    /// A dict's chain has each key followed by its value.
    Container(Container, Chain),
    /// The nodes of the module and the name.
    Global(Id, Id),
    /// An index into [`Tape::objects`].
    Object(u32),
    Persistent(Id),
    /// Another mention of a node, which is never itself a reference.
    Ref(Id),
}

/// Where a run of bytes lies.
#[derive(Clone, Copy)]
pub(in crate::pickle) enum Span {
    Input(Extent),
    Scratch(Extent),
    Buffer(u32),
}

/// A range, packed so that a node stays small.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub(in crate::pickle) struct Extent {
    pub start: usize,
    pub end: usize,
}

#[derive(Clone, Copy, Default)]
pub(in crate::pickle) struct Chain {
    pub first: Id,
    pub last: Id,
    pub len: u32,
}

/// How an object is made from its class and arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Making {
    /// `class(*args)`
    #[default]
    Call,
    /// `class.__new__(class, *args, **kwargs)`
    New,
    /// `class(owner, *args)`, for its effect. It stands as the state of an object, its owner, that
    /// has a state setter.
    SetState,
}

#[derive(Clone, Copy)]
pub(in crate::pickle) struct Object {
    pub making: Making,
    pub class: Id,
    /// A tuple.
    pub args: Id,
    pub kwargs: Option<Id>,
    /// What was appended to the object, as to a list.
    pub items: Chain,
    /// What was set in the object, as in a dict.
    pub entries: Chain,
    pub state: Option<Id>,
}

#[derive(Default)]
pub(in crate::pickle) struct Tape {
    pub nodes: Vec<Node>,
    pub objects: Vec<Object>,
    /// Whether any node is shared. If none is, the value cannot outgrow its pickle.
    pub has_refs: bool,
    /// By a class's node, that of its [note](super::fields).
    pub(super) notes: BTreeMap<Id, Id>,
    /// Bytes that had to be unescaped or converted.
    pub(super) scratch: Vec<u8>,
    pub(super) stack: Vec<Id>,
    pub(super) marks: Vec<usize>,
    /// Picklers number the memo from zero without gaps. Any other index goes in the map.
    pub(super) memo: Vec<Id>,
    pub(super) sparse_memo: BTreeMap<u64, Id>,
}

impl Tape {
    /// This thread's tape, emptied, so that its vectors are not allocated for each pickle.
    #[inline]
    pub(in crate::pickle) fn borrow() -> SpareTape {
        SpareTape(Some(SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default()))
    }

    #[inline]
    pub(in crate::pickle) fn scratch(&self) -> &[u8] {
        &self.scratch
    }

    #[cfg(feature = "files")]
    pub(in crate::pickle) fn top(&self) -> Option<Id> {
        self.stack.last().copied()
    }

    #[inline]
    pub(in crate::pickle) fn resolve(&self, id: Id) -> Id {
        match self.nodes[id as usize].data {
            Data::Ref(target) => target,
            _ => id,
        }
    }

    #[inline]
    pub(in crate::pickle) fn data(&self, id: Id) -> Data {
        self.nodes[self.resolve(id) as usize].data
    }

    #[inline]
    pub(in crate::pickle) fn items(&self, chain: Chain) -> Items<'_> {
        Items { nodes: &self.nodes, next: chain.first, left: chain.len }
    }

    /// The items of a tuple that has exactly `N`.
    pub(super) fn tuple<const N: usize>(&self, id: Id) -> Option<[Id; N]> {
        let Data::Container(Container::Tuple, chain) = self.data(id) else { return None };
        let mut items = self.items(chain);
        (items.len() == N).then(|| std::array::from_fn(|_| items.next().unwrap_or_default()))
    }
}

#[derive(Clone)]
pub(in crate::pickle) struct Items<'t> {
    nodes: &'t [Node],
    next: Id,
    left: u32,
}

impl Iterator for Items<'_> {
    type Item = Id;

    #[inline]
    fn next(&mut self) -> Option<Id> {
        self.left = self.left.checked_sub(1)?;
        let id = self.next;
        self.next = self.nodes[id as usize].next;
        Some(id)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left as usize, Some(self.left as usize))
    }
}

impl ExactSizeIterator for Items<'_> {}

thread_local! {
    /// Only a cache of memory. `from_slice` has no argument in which a caller could keep one.
    static SPARE: Cell<Option<Box<Tape>>> = const { Cell::new(None) };
}

pub(in crate::pickle) struct SpareTape(Option<Box<Tape>>);

impl Deref for SpareTape {
    type Target = Tape;

    #[inline]
    fn deref(&self) -> &Tape {
        self.0.as_ref().expect("taken only on drop")
    }
}

impl DerefMut for SpareTape {
    #[inline]
    fn deref_mut(&mut self) -> &mut Tape {
        self.0.as_mut().expect("taken only on drop")
    }
}

impl Drop for SpareTape {
    #[inline]
    fn drop(&mut self) {
        /// One huge pickle should not leave its thread holding a huge tape.
        const KEEP: usize = 16 << 10;
        let Some(mut tape) = self.0.take() else { return };
        if tape.nodes.len() + tape.scratch.len() + tape.marks.capacity() + tape.memo.len() > KEEP {
            return;
        }
        tape.nodes.clear();
        tape.objects.clear();
        tape.has_refs = false;
        tape.scratch.clear();
        tape.stack.clear();
        tape.marks.clear();
        tape.memo.clear();
        if !tape.sparse_memo.is_empty() {
            tape.sparse_memo.clear();
        }
        if !tape.notes.is_empty() {
            tape.notes.clear();
        }
        let _ = SPARE.try_with(|spare| spare.set(Some(tape)));
    }
}
