//! Copying a value with some of its objects replaced.

use std::collections::HashMap;

use super::build::Builder;
use super::{Index, Kind, Node, NodeRef, Object, Value};
use crate::pickle::limits::Limits;
use crate::pickle::read::tape::Making;
use crate::pickle::scope::Identity;
use crate::pickle::{Buffer, Error};

/// Shorter text and bytes are copied wherever they occur, which is quicker than looking them up.
const LOOKED_UP_FROM: usize = 32;

/// A replacement is made of many small graphs, and takes about as much memory as this many nodes.
const REPLACEMENT_STEPS: usize = 32;

/// Gives what is to stand for an object or a persistent id, if anything.
type Replace<'a, E> = dyn FnMut(&Value) -> Result<Option<Value>, E> + 'a;

impl Value {
    /// A copy in which `replace` has had its say on each object and persistent id, from the top
    /// down. The parts of a replacement are offered to it too. What was shared stays shared.
    pub(crate) fn rewrite<E: From<Error>>(
        &self,
        limits: &Limits,
        replace: &mut Replace<'_, E>,
    ) -> Result<Self, E> {
        let is_open =
            |node: &Node| matches!(node, Node::Object(_) | Node::Persistent(_) | Node::Link(_));
        if self.graph.0.iter().any(is_open) {
            self.copy_with(limits, replace, false)
        } else {
            Ok(self.clone())
        }
    }

    /// The same value, with Python 2's strings as `str` or `bytes`.
    pub(crate) fn modernise(&self, limits: &Limits) -> Result<Self, Error> {
        let is_old =
            |node: &Node| matches!(node, Node::LegacyStr(_) | Node::LegacyBytes(_) | Node::Link(_));
        if self.graph.0.iter().any(is_old) {
            self.copy_with(limits, &mut |_| Ok(None), true)
        } else {
            Ok(self.clone())
        }
    }

    /// A value that was just read, with a new module and name for each `module.name` in `renames`.
    #[cfg(feature = "fingerprint")]
    pub(crate) fn renamed(&self, renames: &HashMap<String, (String, String)>) -> Self {
        let mut nodes = self.graph.0.clone();
        for node in &mut nodes {
            if let Node::Global(old, _) = node
                && let Some((module, name)) = renames.get(&**old)
            {
                *node = Node::Global(format!("{module}.{name}").into(), module.len() as u32);
            }
        }
        Self::of_nodes(nodes, self.index)
    }

    fn copy_with<E: From<Error>>(
        &self,
        limits: &Limits,
        replace: &mut Replace<'_, E>,
        is_modern: bool,
    ) -> Result<Self, E> {
        let (nodes, known, kept) = Default::default();
        let mut copier = Copier { nodes, known, kept, limits, replace, is_modern };
        let index = copier.copy(self.view(), 0)?;
        Ok(Self::of_nodes(copier.nodes, index))
    }

    /// Each object and persistent id of a value that was read or rewritten, once.
    pub(crate) fn objects(&self) -> impl Iterator<Item = Self> {
        let nodes = self.graph.0.iter().zip(0..);
        let objects =
            nodes.filter(|(node, _)| matches!(node, Node::Object(_) | Node::Persistent(_)));
        objects.map(|(_, index)| self.child(index))
    }

    /// Whether a value that was read or rewritten has a `Some(None)` or a `Some(())` in it.
    pub(crate) fn has_nested_none(&self) -> bool {
        self.graph.0.iter().any(|node| matches!(node, Node::NestedNone(_)))
    }

    /// The buffer that this value is, if it is one. A `bytearray` has one too.
    pub(crate) fn as_buffer(&self) -> Option<&Buffer> {
        if let Node::Buffer(buffer) | Node::ByteArray(buffer) = self.node() {
            Some(buffer)
        } else {
            None
        }
    }

    /// An `OrderedDict` of Python 2, which has a list of pairs as its argument, in today's form.
    pub(crate) fn as_modern_ordered_dict(&self, limits: &Limits) -> Option<Self> {
        let args = self.args().filter(|_| self.name() == Some("collections.OrderedDict"))?;
        let (pairs, mut builder) = (args.item(0)?, Builder::default());
        limits.note_steps(pairs.items().len());
        let is_list = args.items().len() == 1 && pairs.kind() == Kind::List;
        if !is_list || self.entries().len() > 0 || pairs.items().any(|pair| pair.items().len() != 2)
        {
            return None;
        }
        let parts = pairs.items().flat_map(|pair| Vec::from_iter(pair.items()));
        let object = Object {
            making: Making::Call,
            entries: parts.map(|part| builder.add(part)).collect(),
            class: builder.add(self.class()?),
            args: builder.add(Self::tuple::<Self>([])),
            state: self.state().map(|state| builder.add(state)),
            ..Object::default()
        };
        Some(builder.finish(Node::Object(Box::new(object))))
    }

    /// An instance that is made by `__new__`, and then given `state`.
    pub(crate) fn instance(name: &str, state: Self) -> Self {
        let mut builder = Builder::default();
        let object = Object {
            making: Making::New,
            class: builder.add(Self::global(name)),
            args: builder.add(Self::tuple::<Self>([])),
            state: Some(builder.add(state)),
            ..Object::default()
        };
        builder.finish(Node::Object(Box::new(object)))
    }
}

struct Copier<'a, 'b, E> {
    nodes: Vec<Node>,
    known: HashMap<Identity, Index>,
    /// The replacements, whose addresses must not be used again.
    kept: Vec<Value>,
    limits: &'a Limits,
    replace: &'a mut Replace<'b, E>,
    is_modern: bool,
}

impl<E: From<Error>> Copier<'_, '_, E> {
    fn copy(&mut self, view: NodeRef<'_>, depth: usize) -> Result<Index, E> {
        let limits = self.limits;
        limits.take_steps(1)?;
        let index = self.nodes.len() as Index;
        let is_shared = match view.node() {
            Node::Container(..) | Node::Object(_) | Node::Persistent(_) | Node::ByteArray(_) => {
                true
            }
            _ => view.raw().is_some_and(|bytes| bytes.len() >= LOOKED_UP_FROM),
        };
        if is_shared && *self.known.entry(view.identity()).or_insert(index) != index {
            return Ok(self.known[&view.identity()]);
        }
        let replacement = match view.node() {
            Node::Object(_) | Node::Persistent(_) => (self.replace)(&view.to_value())?,
            _ => None,
        };
        if let Some(replacement) = &replacement {
            let known = *self.known.entry(replacement.view().identity()).or_insert(index);
            self.known.insert(view.identity(), known);
            if known != index {
                return Ok(known);
            }
            limits.take_steps(REPLACEMENT_STEPS)?;
            self.kept.push(replacement.clone());
        }

        self.nodes.push(Node::None);
        let view = replacement.as_ref().map_or(view, Value::view);
        let mut copy = || view.node().map(|child| self.copy(view.child(child), depth + 1));
        let node = if view.holds_others() { limits.deeper(depth, copy)? } else { copy()? };
        self.nodes[index as usize] = if self.is_modern { node.modern() } else { node };
        Ok(index)
    }
}

impl Node {
    /// A copy whose edges lead where `follow` says.
    pub(crate) fn map<E>(
        &self,
        mut follow: impl FnMut(Index) -> Result<Index, E>,
    ) -> Result<Self, E> {
        let all = |edges: &[Index], follow: &mut dyn FnMut(Index) -> Result<Index, E>| {
            edges.iter().map(|&edge| follow(edge)).collect::<Result<_, E>>()
        };
        Ok(match self {
            Self::Container(kind, items) => Self::Container(*kind, all(items, &mut follow)?),
            Self::Persistent(id) => Self::Persistent(follow(*id)?),
            Self::Object(object) => Self::Object(Box::new(Object {
                making: object.making,
                class: follow(object.class)?,
                args: follow(object.args)?,
                kwargs: object.kwargs.map(&mut follow).transpose()?,
                items: all(&object.items, &mut follow)?,
                entries: all(&object.entries, &mut follow)?,
                state: object.state.map(&mut follow).transpose()?,
                note: object.note.clone(),
            })),
            leaf => leaf.clone(),
        })
    }

    pub(crate) fn modern(self) -> Self {
        match self {
            Self::LegacyStr(text) => Self::Str(text),
            Self::LegacyBytes(bytes) => Self::Bytes(bytes),
            other => other,
        }
    }
}
