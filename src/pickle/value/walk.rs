//! A value as the operations that make it, for a machine that would otherwise be given its pickle.
//!
//! The operations are those that [`write`](super::write()) spells in protocol 5. A walk has a stack
//! of its own, so it can pause after any operation, and no depth overflows the thread's stack.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use super::Value;
use super::graph::{Container, Index, Making, Node, NodeRef};
use super::write::MEMOIZED_FROM;
use crate::pickle::limits::Limits;
use crate::pickle::ops::{Items, OldOp, Op};
use crate::pickle::{Buffer, Error};

pub(crate) struct Walk {
    /// A value in each graph that has been entered.
    graphs: Vec<Value>,
    /// What is left to do, with the next task last.
    tasks: Vec<Task>,
    /// The number in the machine's memo of what lies at each address.
    memo: HashMap<usize, u32, BuildHasherDefault<AddressHasher>>,
    is_out_of_band: fn(NodeRef<'_>) -> bool,
    /// The buffer for each [`Op::Buffer`] so far.
    pub buffers: Vec<Buffer>,
}

/// A node, and how many others it lies in.
#[derive(Clone, Copy)]
struct Position {
    graph: u32,
    index: Index,
    depth: u32,
}

#[derive(Clone, Copy)]
enum Task {
    Emit(Op<'static>),
    Visit(Position),
    /// Visits a node's items, or its entries, from the one at `next`.
    Each {
        owner: Position,
        are_entries: bool,
        next: u32,
    },
    /// Gives a global's name, which follows its module.
    Name(Position),
    /// Remembers what has just been made from its parts, and fills it if it is an object.
    Settle(Position),
    /// Follows an object's class with the note on its fields.
    Note(Position),
}

impl Walk {
    /// The `bytes` and `bytearray`s that are out of band become an [`Op::Buffer`] each.
    pub(crate) fn new(value: Value, is_out_of_band: fn(NodeRef<'_>) -> bool) -> Self {
        let tasks = vec![Task::Visit(Position { graph: 0, index: value.index, depth: 0 })];
        let (memo, buffers) = Default::default();
        Self { graphs: vec![value], tasks, memo, is_out_of_band, buffers }
    }

    /// The next operation. The last is [`Op::Stop`].
    #[inline(always)]
    pub(crate) fn read(&mut self, limits: &Limits) -> Result<Op<'_>, Error> {
        // Most operations are planned ones, or the numbers and short text in a container.
        match self.tasks.last_mut() {
            Some(&mut Task::Emit(op)) => {
                self.tasks.pop();
                return Ok(op);
            }
            Some(Task::Each { owner, are_entries, next }) => {
                let view = view_in(&self.graphs, *owner);
                let parts = if *are_entries { view.entries() } else { view.items() };
                let part = owner.part(parts[*next as usize]);
                *next += 1;
                if *next as usize == parts.len() {
                    self.tasks.pop();
                }
                limits.take_steps(1)?;
                return match *self.view(part).node() {
                    Node::Int(value) => Ok(Op::Int(value)),
                    Node::Float(value) => Ok(Op::Float(value)),
                    Node::Str(ref text) if text.len() < MEMOIZED_FROM => {
                        Ok(Op::Str(self.view(part).raw().unwrap_or_default()))
                    }
                    _ => self.visit(part, limits),
                };
            }
            _ => {}
        }
        self.run_task(limits)
    }

    #[inline(never)]
    fn run_task(&mut self, limits: &Limits) -> Result<Op<'_>, Error> {
        match self.tasks.pop() {
            Some(Task::Name(global)) => Ok(Op::Str(name_of(self.view(global)).1)),
            Some(Task::Visit(at)) => limits.take_steps(1).and_then(|()| self.visit(at, limits)),
            Some(Task::Settle(at)) => Ok(self.settle(at)),
            Some(Task::Note(object)) => Ok(self.note(object).unwrap_or(NOTHING)),
            _ => Ok(Op::Stop),
        }
    }

    /// The first operation for the node `at`. The others are planned.
    #[inline(never)]
    fn visit(&mut self, at: Position, limits: &Limits) -> Result<Op<'_>, Error> {
        let at = self.follow(at);
        let view = self.view(at);
        if !view.holds_others() {
            return Ok(self.leaf(at));
        }
        if let Some(&number) = self.memo.get(&view.identity().0) {
            return Ok(Op::Get(number));
        }
        limits.check_depth(at.depth as usize)?;
        Ok(self.open(at))
    }

    #[inline]
    fn view(&self, at: Position) -> NodeRef<'_> {
        view_in(&self.graphs, at)
    }

    fn address(&self, at: Position) -> usize {
        self.view(at).identity().0
    }

    /// Where `at` leads, if it is a link to another graph.
    #[inline(always)]
    fn follow(&mut self, at: Position) -> Position {
        let Node::Link(value) = self.view(at).node() else { return at };
        self.enter(value.clone(), at.depth)
    }

    fn enter(&mut self, value: Value, depth: u32) -> Position {
        let at = Position { graph: self.graphs.len() as u32, index: value.index, depth };
        self.graphs.push(value);
        at
    }

    /// Plans `tasks`, in this order, ahead of all the others.
    #[inline(always)]
    fn plan<const N: usize>(&mut self, tasks: [Task; N]) {
        self.tasks.extend(tasks.into_iter().rev());
    }

    /// Gives `address` the memo's next number, unless it has one. Returns the number that it had.
    fn remember(&mut self, address: usize) -> Option<u32> {
        let next = self.memo.len() as u32;
        Some(*self.memo.entry(address).or_insert(next)).filter(|&number| number != next)
    }

    fn leaf(&mut self, at: Position) -> Op<'_> {
        let leaf = self.view(at);
        let is_out_of_band =
            matches!(leaf.node(), Node::Bytes(_) | Node::Buffer(_) | Node::ByteArray(_))
                && (self.is_out_of_band)(leaf);
        let shared = match leaf.node() {
            Node::Buffer(_) if is_out_of_band => None,
            // Several nodes may hold one buffer.
            Node::Buffer(buffer) => Some(buffer.address()),
            Node::ByteArray(_) => Some(leaf.identity().0),
            _ => leaf.raw().filter(|raw| raw.len() >= MEMOIZED_FROM).map(|_| leaf.identity().0),
        };
        match shared.map(|address| self.remember(address)) {
            Some(Some(number)) => return Op::Get(number),
            Some(None) => self.tasks.push(Task::Emit(Op::Put(None))),
            None => {}
        }

        let leaf = view_in(&self.graphs, at);
        match leaf.node() {
            node if is_out_of_band => {
                self.buffers.push(match node {
                    Node::Buffer(buffer) | Node::ByteArray(buffer) => buffer.clone(),
                    _ => leaf.raw().unwrap_or_default().to_vec().into(),
                });
                Op::Buffer { is_writable: matches!(node, Node::ByteArray(_)) }
            }
            Node::Bool(value) => Op::Bool(*value),
            Node::Int(value) => Op::Int(*value),
            Node::Big(digits) => Op::Big(digits),
            Node::Float(value) => Op::Float(*value),
            Node::Str(text) => Op::Str(text.as_bytes()),
            Node::Surrogates(text) => Op::Str(text),
            Node::LegacyStr(text) => Op::Old(OldOp::BinString, text.as_bytes()),
            Node::LegacyBytes(bytes) => Op::Old(OldOp::BinString, bytes),
            Node::Bytes(bytes) => Op::Bytes(bytes),
            Node::Buffer(buffer) => Op::Bytes(buffer),
            Node::ByteArray(buffer) => Op::ByteArray(buffer),
            Node::Global(..) => {
                self.tasks.extend([Task::Emit(Op::Global), Task::Name(at)]);
                Op::Str(name_of(leaf).0)
            }
            Node::NestedNone(somes) => {
                self.tasks.extend((0..*somes).map(|_| Task::Emit(Op::Some)));
                Op::None
            }
            _ => Op::None,
        }
    }

    /// Plans the making of a node that holds others, and returns the first operation. What comes last
    /// is planned first.
    fn open(&mut self, at: Position) -> Op<'static> {
        use Task::{Emit, Settle, Visit};

        match *self.view(at).node() {
            Node::Container(kind @ (Container::Tuple | Container::FrozenSet), ref items) => {
                let items = match (kind, items.len()) {
                    (Container::Tuple, len @ 0..=3) => Items::Last(len as u8),
                    _ => Items::Marked,
                };
                self.plan([Emit(Op::Gather(kind, items)), Settle(at)]);
                self.plan_each(at, false);
                if let Items::Marked = items {
                    return Op::Mark;
                }
            }
            Node::Container(kind, _) => {
                self.remember(self.address(at));
                self.plan_fill(at, kind);
                self.tasks.push(Emit(Op::Put(None)));
                return Op::Empty(kind);
            }
            Node::Persistent(id) => {
                self.plan([Visit(at.part(id)), Emit(Op::Persistent), Settle(at)])
            }
            Node::Object(ref object) => {
                let (class, args) = (at.part(object.class), Visit(at.part(object.args)));
                let (kwargs, has_note) = (object.kwargs, object.note.is_some());
                if object.making != Making::New {
                    self.plan([Visit(class), args, Emit(Op::Reduce), Settle(at)]);
                    return NOTHING;
                }
                self.plan([Emit(Op::New { has_keywords: kwargs.is_some() }), Settle(at)]);
                self.tasks.extend(kwargs.map(|kwargs| Visit(at.part(kwargs))));
                self.tasks.push(args);
                match self.memo.get(&self.noted_class(at)) {
                    _ if !has_note || kwargs.is_some() => self.plan([Visit(class)]),
                    Some(&number) => return Op::Get(number),
                    None => self.plan([Visit(class), Task::Note(at)]),
                }
            }
            _ => {}
        }
        NOTHING
    }

    #[inline(always)]
    fn plan_each(&mut self, owner: Position, are_entries: bool) {
        let view = self.view(owner);
        if !if are_entries { view.entries() } else { view.items() }.is_empty() {
            self.tasks.push(Task::Each { owner, are_entries, next: 0 });
        }
    }

    /// Plans the filling of a node as a container of this `kind`, if it has anything to be filled
    /// with.
    #[inline(always)]
    fn plan_fill(&mut self, owner: Position, kind: Container) {
        let planned = self.tasks.len();
        self.plan_each(owner, kind == Container::Dict);
        if self.tasks.len() > planned {
            self.tasks.insert(planned, Task::Emit(Op::Fill(kind, Items::Marked)));
            self.tasks.push(Task::Emit(Op::Mark));
        }
    }

    fn settle(&mut self, at: Position) -> Op<'static> {
        use Task::{Emit, Visit};

        let number = self.memo.len() as u32;
        if let Some(first) = self.remember(self.address(at)) {
            // One of its parts led back to it, so it has been made in full on the way.
            self.plan([Emit(Op::Get(first))]);
            return Op::Pop;
        }
        let Some(object) = self.view(at).object() else { return Op::Put(None) };
        if let Some(state) = object.state {
            let state = self.follow(at.part(state));
            match self.view(state).object().filter(|it| it.making == Making::SetState) {
                None => self.plan([Visit(state), Emit(Op::Build)]),
                Some(setter) => {
                    let beside = |index| Position { index, ..state };
                    let (class, args) = (beside(setter.class), beside(setter.args));
                    let args = Position { depth: at.depth, ..self.follow(args) };
                    self.plan([PAIR, Emit(Op::Reduce), Emit(Op::Pop)]);
                    self.plan_each(args, false);
                    self.plan([Visit(class), Emit(Op::Get(number))]);
                }
            }
        }
        self.plan_fill(at, Container::Dict);
        self.plan_fill(at, Container::List);
        Op::Put(None)
    }

    /// What stands in the memo for an object's class, once that has its note. No node has this
    /// address.
    fn noted_class(&self, object: Position) -> usize {
        let view = self.view(object);
        view.object().map_or(view, |object| view.child(object.class)).identity().0 + 1
    }

    /// Nothing if the class got its note while it was being made.
    fn note(&mut self, object: Position) -> Option<Op<'static>> {
        let (note, number) = (self.view(object).object()?.note.clone()?, self.memo.len() as u32);
        self.remember(self.noted_class(object)).is_none().then(|| {
            let note = Task::Visit(self.enter(note, object.depth + 1));
            self.plan([Task::Emit(Op::Get(number)), note, PAIR, Task::Emit(Op::Pop)]);
            Op::Put(None)
        })
    }
}

/// Stands in where a task has only planned others. No machine does anything for it.
const NOTHING: Op<'static> = Op::Frame;
const PAIR: Task = Task::Emit(Op::Gather(Container::Tuple, Items::Last(2)));

impl Position {
    fn part(self, index: Index) -> Self {
        Self { index, depth: self.depth + 1, ..self }
    }
}

#[inline]
fn view_in(graphs: &[Value], at: Position) -> NodeRef<'_> {
    NodeRef { graph: &graphs[at.graph as usize].graph, index: at.index }
}

/// A global's module and name.
fn name_of(global: NodeRef<'_>) -> (&[u8], &[u8]) {
    let Node::Global(name, dot) = global.node() else { return Default::default() };
    (&name.as_bytes()[..*dot as usize], &name.as_bytes()[*dot as usize + 1..])
}

/// No input chooses an address, so one multiplication spreads them well enough.
#[derive(Default)]
struct AddressHasher(u64);

impl Hasher for AddressHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(byte.into()));
    }

    fn write_usize(&mut self, address: usize) {
        self.0 = (self.0 ^ address as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
