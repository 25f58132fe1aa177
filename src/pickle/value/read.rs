//! From a tape to a value, with what was shared still shared.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::{Graph, Index, Node, Object, Value};
use crate::pickle::read::tape::{self, Chain, Data, Id, Span};
use crate::pickle::read::{ITEM_COST, Source};
use crate::pickle::{Buffer, Error};

/// Copies out the node `root`, which lies at `depth`, and all that it reaches.
pub(in crate::pickle) fn read(
    source: &Source<'_, '_>,
    root: Id,
    depth: usize,
) -> Result<Value, Error> {
    Reader::new(source, root, Some(HashMap::new())).read(depth)
}

struct Reader<'a> {
    source: &'a Source<'a, 'a>,
    root: Id,
    nodes: Vec<Node>,
    /// The nodes that may be reached again.
    known: HashMap<Id, Index>,
    /// The notes so far. One that lies in another is not kept.
    notes: Option<HashMap<Id, Value>>,
}

impl<'a> Reader<'a> {
    fn new(source: &'a Source<'a, 'a>, root: Id, notes: Option<HashMap<Id, Value>>) -> Self {
        Self { source, root, nodes: Vec::new(), known: HashMap::new(), notes }
    }

    fn read(mut self, depth: usize) -> Result<Value, Error> {
        let index = self.copy(self.root, depth)?;
        Ok(Value { graph: Arc::new(Graph(self.nodes)), index })
    }

    fn copy(&mut self, id: Id, depth: usize) -> Result<Index, Error> {
        let id = self.source.tape.resolve(id);
        let from = &self.source.tape.nodes[id as usize];
        let index = self.nodes.len() as Index;
        if self.source.tape.has_refs && (from.shared || id == self.root) {
            let known = *self.known.entry(id).or_insert(index);
            if known != index {
                return Ok(known);
            }
        }
        self.nodes.push(Node::None);
        let node = match from.data {
            Data::Container(container, chain) => self.source.limits.deeper(depth, || {
                self.chain(chain, depth + 1).map(|items| Node::Container(container, items))
            }),
            Data::Object(object) => self.source.limits.deeper(depth, || {
                self.object(&self.source.tape.objects[object as usize], depth + 1)
            }),
            Data::Persistent(inner) => self
                .source
                .limits
                .deeper(depth, || self.copy(inner, depth + 1).map(Node::Persistent)),
            _ => self.leaf(id),
        };
        self.nodes[index as usize] = node.map_err(|error| error.at(from.at))?;
        Ok(index)
    }

    fn chain(&mut self, chain: Chain, depth: usize) -> Result<Box<[Index]>, Error> {
        self.source.spend(u64::from(chain.len) * ITEM_COST)?;
        let mut items = Vec::with_capacity(chain.len as usize);
        for item in self.source.tape.items(chain) {
            self.source.limits.take_steps(1)?;
            items.push(self.copy(item, depth)?);
        }
        Ok(items.into())
    }

    fn object(&mut self, object: &tape::Object, depth: usize) -> Result<Node, Error> {
        self.source.spend(4 * ITEM_COST)?;
        Ok(Node::Object(Box::new(Object {
            making: object.making,
            class: self.copy(object.class, depth)?,
            args: self.copy(object.args, depth)?,
            kwargs: object.kwargs.map(|kwargs| self.copy(kwargs, depth)).transpose()?,
            items: self.chain(object.items, depth)?,
            entries: self.chain(object.entries, depth)?,
            state: object.state.map(|state| self.copy(state, depth)).transpose()?,
            note: self.note_on(object, depth)?,
        })))
    }

    fn note_on(&mut self, object: &tape::Object, depth: usize) -> Result<Option<Value>, Error> {
        let (Some(notes), Some(note)) = (&mut self.notes, self.source.tape.note_on(object)) else {
            return Ok(None);
        };
        Ok(Some(match notes.entry(note) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                new.insert(Reader::new(self.source, note, None).read(depth)?).clone()
            }
        }))
    }

    #[inline(never)]
    fn leaf(&self, id: Id) -> Result<Node, Error> {
        let source = self.source;
        let bytes =
            |span| source.spend(source.bytes(span).len() as u64).map(|()| source.bytes(span));
        let buffer = |index: u32| match &source.buffers[index as usize] {
            frozen if frozen.is_frozen() => Ok(frozen.clone()),
            changing => Buffer::share_or_copy(changing),
        };
        Ok(match source.tape.data(id) {
            Data::None(somes) => Node::none_in(somes),
            Data::Bool(value) => Node::Bool(value),
            Data::Int(value) => Node::Int(value),
            Data::Float(value) => Node::Float(value),
            Data::Big(span) => Node::int(bytes(span)?),
            Data::Str(span) => match str::from_utf8(bytes(span)?) {
                Ok(text) => Node::Str(text.into()),
                Err(_) if has_only_surrogate_faults(source.bytes(span)) => {
                    Node::Surrogates(source.bytes(span).into())
                }
                Err(_) => return Err(Error::damaged("text is not UTF-8")),
            },
            Data::Legacy(span) => match str::from_utf8(bytes(span)?) {
                Ok(text) => Node::LegacyStr(text.into()),
                Err(_) => Node::LegacyBytes(source.bytes(span).into()),
            },
            Data::Bytes(Span::Buffer(index)) => Node::Buffer(buffer(index)?),
            Data::ByteArray(Span::Buffer(index)) => Node::ByteArray(buffer(index)?),
            Data::Bytes(span) => Node::Bytes(copy_of(bytes(span)?)?.into()),
            Data::ByteArray(span) => Node::ByteArray(copy_of(bytes(span)?)?.into()),
            _ => match source.tape.global(source.input, id) {
                Some((module, name)) => {
                    source.spend((module.len() + name.len()) as u64)?;
                    Node::global(module, name)
                }
                None => Node::None,
            },
        })
    }
}

/// The bytes may be an array's data, and so too large for the memory that is left.
fn copy_of(bytes: &[u8]) -> Result<Vec<u8>, Error> {
    let mut copy = crate::sys::private::vec_with_room(bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

/// Whether Python's `surrogatepass` would decode `bytes`.
fn has_only_surrogate_faults(mut bytes: &[u8]) -> bool {
    while let Err(fault) = str::from_utf8(bytes) {
        let [0xed, 0xa0..=0xbf, 0x80..=0xbf, rest @ ..] = &bytes[fault.valid_up_to()..] else {
            return false;
        };
        bytes = rest;
    }
    true
}
