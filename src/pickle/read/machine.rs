//! The pickle machine, which records what the opcodes describe, and calls nothing.

use std::ops::Range;

use super::tape::{Chain, Container, Data, Extent, Id, Making, Node, Span, Tape};
use super::text;
use crate::pickle::limits::Limits;
use crate::pickle::ops::{Items, Lexer, OldOp, Op};
use crate::pickle::value::Walk;
use crate::pickle::{Error, ErrorKind, opcode};

/// Runs `input` into an empty tape, and returns the node of its value. `buffers` is how many
/// out-of-band buffers came with the input.
pub(in crate::pickle) fn parse(
    tape: &mut Tape,
    input: &[u8],
    buffers: usize,
    limits: &Limits,
) -> Result<Id, Error> {
    let mut machine = Machine::new(tape, input, 0..buffers as u32, limits);
    machine.run(&mut Lexer::new(input, 0)).map_err(|error| error.at(machine.at))
}

/// Runs the operations of a value into an empty tape, whose scratch space gets all its text and
/// bytes. Returns the node of the value, and about how long a pickle of it would be.
pub(in crate::pickle) fn parse_value(
    tape: &mut Tape,
    walk: &mut Walk,
    limits: &Limits,
) -> Result<(Id, usize), Error> {
    let mut machine = Machine::new(tape, &[], 0..u32::MAX, limits);
    machine.tells_bytearrays = true;
    loop {
        machine.size += 1;
        match walk.read(limits)? {
            Op::Stop => return Ok((machine.top()?, machine.size)),
            op => machine.apply(op)?,
        }
    }
}

/// Where a machine had got to when its input ran out.
#[cfg(feature = "files")]
#[derive(Default)]
pub(in crate::pickle) struct Checkpoint {
    position: usize,
    floor: usize,
    crlf: bool,
    next_buffer: u32,
}

/// Runs what has been added to `input`. Returns nothing if that ends between two opcodes.
///
/// The `buffers` are runs of bytes that were taken out of the input. One that is not read-only was
/// a
/// `bytearray`.
#[cfg(feature = "files")]
pub(in crate::pickle) fn resume(
    tape: &mut Tape,
    input: &[u8],
    buffers: usize,
    checkpoint: &mut Checkpoint,
    limits: &Limits,
) -> Result<Option<Id>, Error> {
    let Checkpoint { position, floor, crlf, next_buffer } = *checkpoint;
    let mut lexer = Lexer { bytes: input, position, crlf };
    let mut machine = Machine::new(tape, input, next_buffer..buffers as u32, limits);
    (machine.floor, machine.tells_bytearrays) = (floor, true);
    let outcome = machine.run(&mut lexer);
    let Machine { at, floor, buffers, .. } = machine;
    *checkpoint = Checkpoint { position: at, floor, crlf: lexer.crlf, next_buffer: buffers.start };
    match outcome {
        Err(_) if at == input.len() => Ok(None),
        outcome => outcome.map(Some).map_err(|error| error.at(at)),
    }
}

pub(super) struct Machine<'a> {
    pub tape: &'a mut Tape,
    pub input: &'a [u8],
    pub limits: &'a Limits,
    /// How long the pickle is, which limits what its calls may expand to.
    pub size: usize,
    /// The offset of the opcode being run.
    at: usize,
    /// The stack's height at the last mark. Nothing below that can be reached.
    floor: usize,
    buffers: Range<u32>,
    tells_bytearrays: bool,
}

impl<'a> Machine<'a> {
    #[inline]
    fn new(tape: &'a mut Tape, input: &'a [u8], buffers: Range<u32>, limits: &'a Limits) -> Self {
        Self {
            tape,
            input,
            limits,
            size: input.len(),
            at: 0,
            floor: 0,
            buffers,
            tells_bytearrays: false,
        }
    }

    fn run(&mut self, from: &mut Lexer<'_>) -> Result<Id, Error> {
        // A lexer of its own can stay in registers.
        let mut lexer = *from;
        loop {
            self.at = lexer.position;
            let is_end = lexer.read_with(
                #[cfg_attr(not(debug_assertions), inline(always))]
                |op| self.apply(op).map(|()| matches!(op, Op::Stop)),
            )??;
            from.crlf = lexer.crlf;
            if is_end {
                return self.stop(lexer.position);
            }
        }
    }

    #[inline(always)]
    fn apply(&mut self, op: Op<'_>) -> Result<(), Error> {
        match op {
            Op::None => self.push(Data::None(0)),
            Op::Bool(value) => self.push(Data::Bool(value)),
            Op::Int(value) => self.push(Data::Int(value)),
            Op::Float(value) => self.push(Data::Float(value)),
            Op::Big(digits) => self.push_run(Data::Big, digits),
            Op::Str(text) => self.push_run(Data::Str, text),
            Op::Bytes(bytes) => self.push_run(Data::Bytes, bytes),
            Op::ByteArray(bytes) => self.push_run(Data::ByteArray, bytes),
            Op::Buffer { is_writable } => self.buffer(is_writable),
            Op::ReadOnly => self.top().map(drop),

            Op::Empty(container) => self.push(Data::Container(container, Chain::default())),
            Op::Gather(container, items) => self.push_gathered(container, items),
            Op::Fill(container, items) => self.fill(container, items),
            Op::Mark => {
                self.tape.marks.push(self.floor);
                self.floor = self.tape.stack.len();
                Ok(())
            }
            Op::Pop if self.tape.stack.len() > self.floor => {
                self.pop().and_then(|[popped]| self.discard(popped))
            }
            Op::Pop | Op::PopMark => self.discard_marked(),
            Op::Some => self.top().map(|top| {
                if let Data::None(somes) = &mut self.tape.nodes[top as usize].data {
                    *somes = somes.saturating_add(1);
                }
            }),
            Op::Put(None) => self.put((self.tape.memo.len() + self.tape.sparse_memo.len()) as u64),
            Op::Put(Some(index)) => self.put(index.into()),
            Op::Get(index) => self.get(index.into()),

            Op::Global => self.combine(|this, [module, name]| this.global(module, name)),
            Op::Reduce => self.combine(|this, [class, args]| this.reduce(class, args)),
            Op::New { has_keywords: false } => {
                self.combine(|this, [class, args]| this.object(Making::New, class, args, None))
            }
            Op::New { has_keywords: true } => self.combine(|this, [class, args, kwargs]| {
                this.object(Making::New, class, args, Some(kwargs))
            }),
            Op::Persistent => self.combine(|_, [id]| Ok(Data::Persistent(id))),
            Op::Build => self.pop().and_then(|[state]| self.build(state)),
            Op::Protocol | Op::Frame | Op::Stop => Ok(()),
            Op::Old(old, argument) => self.apply_old(old, argument),
        }
    }

    #[inline(never)]
    fn apply_old(&mut self, op: OldOp, argument: &[u8]) -> Result<(), Error> {
        let data = match op {
            OldOp::Get => return self.get(text::number(argument)?),
            OldOp::Put => return self.put(text::number(argument)?),
            OldOp::Int if argument == b"00" => Data::Bool(false),
            OldOp::Int if argument == b"01" => Data::Bool(true),
            OldOp::Int | OldOp::Long => {
                self.decimal(argument.strip_suffix(b"L").unwrap_or(argument))?
            }
            OldOp::Float => Data::Float(text::number(argument)?),
            OldOp::String => Data::Legacy(self.convert(|out| text::unquote(argument, out))?),
            OldOp::Unicode => Data::Str(self.convert(|out| text::unescape_unicode(argument, out))?),
            OldOp::Persistent => Data::Persistent(self.add_text(argument)?),
            OldOp::BinString => Data::Legacy(self.span(argument)),
            OldOp::List => return self.push_gathered(Container::List, Items::Marked),
            OldOp::Dict => return self.push_gathered(Container::Dict, Items::Marked),
            OldOp::Dup => self.top().map(|top| self.refer_to(top))?,
            OldOp::Global => self.global_from_lines(argument)?,
            OldOp::Inst => self.instance(Some(argument))?,
            OldOp::Obj => self.instance(None)?,
            OldOp::Extension => {
                let message = "the pickle uses a copyreg extension code, which names nothing here";
                return Err(Error::data(message));
            }
        };
        self.push(data)
    }

    /// The pickle ends at the offset `end`.
    #[inline]
    fn stop(&mut self, end: usize) -> Result<Id, Error> {
        let root = self.top()?;
        if self.tape.stack.len() > 1 || !self.tape.marks.is_empty() {
            return Err(self.misuse("comes before the value is complete"));
        }
        // An editor or `print` may have left a line end.
        match self.input[end..].iter().position(|byte| !byte.is_ascii_whitespace()) {
            Some(gap) => Err(Error::trailing_bytes().at(end + gap)),
            None => Ok(root),
        }
    }

    /// Where `bytes` lie in the input. If they are no part of it, they are copied.
    #[inline(always)]
    fn span(&mut self, bytes: &[u8]) -> Span {
        match bytes.as_ptr().addr().wrapping_sub(self.input.as_ptr().addr()) {
            start if start < self.input.len() => {
                Span::Input(Extent { start, end: start + bytes.len() })
            }
            _ => self.copy(bytes),
        }
    }

    #[inline(never)]
    fn copy(&mut self, bytes: &[u8]) -> Span {
        let start = self.tape.scratch.len();
        self.tape.scratch.extend_from_slice(bytes);
        self.size += bytes.len();
        Span::Scratch(Extent { start, end: start + bytes.len() })
    }

    #[inline(always)]
    fn push_run(&mut self, wrap: impl FnOnce(Span) -> Data, bytes: &[u8]) -> Result<(), Error> {
        let span = self.span(bytes);
        self.push(wrap(span))
    }

    pub(super) fn add_text(&mut self, text: &[u8]) -> Result<Id, Error> {
        let span = self.span(text);
        self.add(Data::Str(span))
    }

    #[inline(never)]
    fn buffer(&mut self, is_writable: bool) -> Result<(), Error> {
        let span = Span::Buffer(self.buffers.next().ok_or_else(Error::no_buffer)?);
        let is_bytearray = is_writable && self.tells_bytearrays;
        self.push(if is_bytearray { Data::ByteArray(span) } else { Data::Bytes(span) })
    }

    /// Replaces the top `N` values of the stack with what `make` makes of them.
    #[inline(never)]
    fn combine<const N: usize>(
        &mut self,
        make: impl FnOnce(&mut Self, [Id; N]) -> Result<Data, Error>,
    ) -> Result<(), Error> {
        let parts = self.pop()?;
        make(self, parts).and_then(|data| self.push(data))
    }

    #[inline(never)]
    fn discard_marked(&mut self) -> Result<(), Error> {
        let from = self.pop_mark()?;
        self.tape.stack.split_off(from).into_iter().for_each(|it| self.take_notes(it));
        Ok(())
    }

    #[inline(always)]
    pub(super) fn add(&mut self, data: Data) -> Result<Id, Error> {
        let Ok(id) = Id::try_from(self.tape.nodes.len()) else {
            return Err(Error::new(ErrorKind::Limit, "a pickle may hold up to 2^32 values"));
        };
        self.tape.nodes.push(Node { data, at: self.at, next: 0, shared: false });
        Ok(id)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn push(&mut self, data: Data) -> Result<(), Error> {
        let id = self.add(data)?;
        self.tape.stack.push(id);
        Ok(())
    }

    /// Where the top `count` values start on the stack.
    #[inline]
    fn reach(&self, count: usize) -> Result<usize, Error> {
        let from = self.tape.stack.len().checked_sub(count).filter(|&from| from >= self.floor);
        from.ok_or_else(|| self.misuse("finds too few values on the stack"))
    }

    #[inline]
    pub(super) fn top(&self) -> Result<Id, Error> {
        Ok(self.tape.resolve(self.tape.stack[self.reach(1)?]))
    }

    fn pop<const N: usize>(&mut self) -> Result<[Id; N], Error> {
        let from = self.reach(N)?;
        let values = std::array::from_fn(|index| self.tape.stack[from + index]);
        self.tape.stack.truncate(from);
        Ok(values)
    }

    /// Removes the last mark, and returns where it was.
    #[inline]
    pub(super) fn pop_mark(&mut self) -> Result<usize, Error> {
        let outer = self.tape.marks.pop().ok_or_else(|| self.misuse("has no MARK before it"))?;
        Ok(std::mem::replace(&mut self.floor, outer))
    }

    /// Moves the stack's values, starting at `from`, to the end of `chain`.
    #[inline]
    fn link(&mut self, mut chain: Chain, from: usize, pairs: bool) -> Result<Chain, Error> {
        let Tape { nodes, stack, .. } = &mut *self.tape;
        let items = &stack[from..];
        if pairs && items.len() % 2 != 0 {
            return Err(self.misuse("has a key without a value"));
        }
        if let Some((&first, rest)) = items.split_first() {
            match chain.len {
                0 => chain.first = first,
                _ => nodes[chain.last as usize].next = first,
            }
            chain.last = first;
            for &item in rest {
                nodes[chain.last as usize].next = item;
                chain.last = item;
            }
            chain.len += items.len() as u32;
        }
        stack.truncate(from);
        Ok(chain)
    }

    pub(super) fn gather(&mut self, container: Container, from: usize) -> Result<Data, Error> {
        let chain = self.link(Chain::default(), from, container == Container::Dict)?;
        Ok(Data::Container(container, chain))
    }

    /// Where `items` start on the stack. Their mark is removed.
    #[inline]
    fn start_of(&mut self, items: Items) -> Result<usize, Error> {
        if let Items::Last(count) = items { self.reach(count.into()) } else { self.pop_mark() }
    }

    #[inline(never)]
    fn push_gathered(&mut self, container: Container, items: Items) -> Result<(), Error> {
        let from = self.start_of(items)?;
        self.gather(container, from).and_then(|data| self.push(data))
    }

    /// Moves `items` into the value below them, as into a container of the kind `wanted`.
    #[inline(always)]
    fn fill(&mut self, wanted: Container, items: Items) -> Result<(), Error> {
        let from = self.start_of(items)?;
        if from <= self.floor {
            return Err(self.misuse("has nothing to add to"));
        }
        let target = self.tape.resolve(self.tape.stack[from - 1]) as usize;
        match (wanted, self.tape.nodes[target].data) {
            (_, Data::Container(container, chain)) if container == wanted => {
                let chain = self.link(chain, from, wanted == Container::Dict)?;
                self.tape.nodes[target].data = Data::Container(container, chain);
            }
            (Container::Dict, Data::Object(index)) => {
                let chain = self.link(self.tape.objects[index as usize].entries, from, true)?;
                self.tape.objects[index as usize].entries = chain;
            }
            (Container::List, Data::Object(index)) => {
                let chain = self.link(self.tape.objects[index as usize].items, from, false)?;
                self.tape.objects[index as usize].items = chain;
            }
            _ => return Err(self.misuse("adds to the wrong kind of value")),
        }
        Ok(())
    }

    fn put(&mut self, index: u64) -> Result<(), Error> {
        let top = self.top()?;
        let Tape { memo, sparse_memo, .. } = &mut *self.tape;
        if let Some(known) = memo.get_mut(index as usize) {
            *known = top;
        } else if index == memo.len() as u64 && sparse_memo.is_empty() {
            memo.push(top);
        } else {
            sparse_memo.insert(index, top);
        }
        Ok(())
    }

    fn get(&mut self, index: u64) -> Result<(), Error> {
        match self.tape.memo.get(index as usize).or_else(|| self.tape.sparse_memo.get(&index)) {
            Some(&target) => {
                let data = self.refer_to(target);
                self.push(data)
            }
            None => Err(self.misuse(&format!(
                "asks for memo entry {index}, which was never set, as when one Pickler writes \
                 several values with no clear_memo between them"
            ))),
        }
    }

    pub(super) fn refer_to(&mut self, id: Id) -> Data {
        let target = self.tape.resolve(id);
        self.tape.nodes[target as usize].shared = true;
        self.tape.has_refs = true;
        Data::Ref(target)
    }

    fn decimal(&mut self, digits: &[u8]) -> Result<Data, Error> {
        text::number(digits).map(Data::Int).or_else(|_| {
            self.convert(|out| text::big_integer(digits).map(|it| out.extend(it))).map(Data::Big)
        })
    }

    /// The bytes that `write` appends to the scratch space.
    pub(super) fn convert(
        &mut self,
        write: impl FnOnce(&mut Vec<u8>) -> Result<(), Error>,
    ) -> Result<Span, Error> {
        let start = self.tape.scratch.len();
        write(&mut self.tape.scratch)?;
        Ok(Span::Scratch(Extent { start, end: self.tape.scratch.len() }))
    }

    /// An error that names the opcode being run.
    #[cold]
    pub(super) fn misuse(&self, problem: &str) -> Error {
        let name = self.input.get(self.at).copied().and_then(opcode::name).unwrap_or("an opcode");
        Error::damaged(format_args!("{name} {problem}"))
    }
}
