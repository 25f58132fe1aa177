//! The pickle machine. It records what the opcodes describe, and calls nothing.

use super::input::Input;
use super::tape::{Chain, Container, Data, Extent, Id, Making, Node, Span, Tape};
use super::text;
use crate::pickle::opcode::{self, *};
use crate::pickle::{Error, ErrorKind, int};

/// Runs `input` into an empty tape, and returns the node of its value. It came with this many
/// out-of-band `buffers`.
pub(in crate::pickle) fn parse(tape: &mut Tape, input: &[u8], buffers: usize) -> Result<Id, Error> {
    let (input, buffers) = (Input::new(input), 0..buffers as u32);
    let mut machine = Machine { tape, input, at: 0, floor: 0, buffers, tells_bytearrays: false };
    machine.run().map_err(|error| error.at(machine.at))
}

/// Where a machine had got to when its input ran out.
#[cfg(feature = "files")]
#[derive(Default)]
pub(in crate::pickle) struct Progress {
    position: usize,
    floor: usize,
    crlf: bool,
    next_buffer: u32,
}

/// Runs what has been added to `input`. Returns nothing if that ends between two opcodes.
///
/// The `buffers` are runs of bytes that were taken out of it. One that is not read-only was a
/// `bytearray`.
#[cfg(feature = "files")]
pub(in crate::pickle) fn resume(
    tape: &mut Tape,
    input: &[u8],
    buffers: usize,
    progress: &mut Progress,
) -> Result<Option<Id>, Error> {
    let Progress { position, floor, crlf, next_buffer } = *progress;
    let input = Input { bytes: input, position, crlf };
    let buffers = next_buffer..buffers as u32;
    let mut machine = Machine { tape, input, at: position, floor, buffers, tells_bytearrays: true };
    let outcome = machine.run();
    let (crlf, next_buffer) = (machine.input.crlf, machine.buffers.start);
    *progress = Progress { position: machine.at, floor: machine.floor, crlf, next_buffer };
    match outcome {
        Err(_) if machine.at == machine.input.bytes.len() => Ok(None),
        outcome => outcome.map(Some).map_err(|error| error.at(machine.at)),
    }
}

pub(super) struct Machine<'a> {
    pub tape: &'a mut Tape,
    pub input: Input<'a>,
    /// The offset of the opcode being run.
    at: usize,
    /// The stack's height at the last mark. Nothing below that can be reached.
    floor: usize,
    buffers: std::ops::Range<u32>,
    tells_bytearrays: bool,
}

impl Machine<'_> {
    fn run(&mut self) -> Result<Id, Error> {
        loop {
            self.at = self.input.position;
            let [code] = self.input.array()?;
            // These are most of what is ever read, so they are kept apart from the rest.
            let data = match code {
                NONE => Data::None(0),
                NEWTRUE => Data::Bool(true),
                NEWFALSE => Data::Bool(false),
                BININT1 => Data::Int(self.input.unsigned::<1>()? as i64),
                BININT2 => Data::Int(self.input.unsigned::<2>()? as i64),
                BININT => Data::Int(i32::from_le_bytes(self.input.array()?).into()),
                BINFLOAT => Data::Float(f64::from_be_bytes(self.input.array()?)),
                SHORT_BINUNICODE => Data::Str(Span::Input(self.input.counted::<1>()?)),
                SHORT_BINBYTES => Data::Bytes(Span::Input(self.input.counted::<1>()?)),
                EMPTY_LIST => Data::Container(Container::List, Chain::default()),
                EMPTY_DICT => Data::Container(Container::Dict, Chain::default()),
                MARK => {
                    self.tape.marks.push(self.floor);
                    self.floor = self.tape.stack.len();
                    continue;
                }
                APPENDS | SETITEMS | ADDITEMS => {
                    let from = self.pop_mark()?;
                    self.extend(code, from)?;
                    continue;
                }
                PROTO => match self.input.array()? {
                    [0..=5] => continue,
                    [newer] => return Err(Error::damaged(format_args!("no protocol {newer}"))),
                },
                STOP => return self.stop(),
                _ => match self.step(code)? {
                    Some(data) => data,
                    None => continue,
                },
            };
            self.push(data)?;
        }
    }

    /// Runs one of the other opcodes, and returns what it pushes.
    #[inline(never)]
    fn step(&mut self, code: u8) -> Result<Option<Data>, Error> {
        Ok(Some(match code {
            BINUNICODE => Data::Str(Span::Input(self.input.counted::<4>()?)),
            BINUNICODE8 => Data::Str(Span::Input(self.input.counted::<8>()?)),
            SHORT_BINSTRING => Data::Legacy(Span::Input(self.input.counted::<1>()?)),
            BINSTRING => Data::Legacy(Span::Input(self.input.counted::<4>()?)),
            BINBYTES => Data::Bytes(Span::Input(self.input.counted::<4>()?)),
            BINBYTES8 => Data::Bytes(Span::Input(self.input.counted::<8>()?)),
            BYTEARRAY8 => Data::ByteArray(Span::Input(self.input.counted::<8>()?)),
            LONG1 => self.input.counted::<1>().map(|digits| self.integer(digits))?,
            LONG4 => self.input.counted::<4>().map(|digits| self.integer(digits))?,
            INT | LONG | FLOAT | STRING | UNICODE | PERSID => self.value_from_line(code)?,
            NEXT_BUFFER => {
                let span = Span::Buffer(self.buffers.next().ok_or_else(Error::no_buffer)?);
                match self.tells_bytearrays && self.input.rest().first() != Some(&READONLY_BUFFER) {
                    true => Data::ByteArray(span),
                    false => Data::Bytes(span),
                }
            }

            EMPTY_TUPLE => Data::Container(Container::Tuple, Chain::default()),
            EMPTY_SET => Data::Container(Container::Set, Chain::default()),
            TUPLE1 | TUPLE2 | TUPLE3 => {
                let from = self.reach(usize::from(code - TUPLE1) + 1)?;
                self.gather(Container::Tuple, from)?
            }
            TUPLE => self.gather_marked(Container::Tuple)?,
            LIST => self.gather_marked(Container::List)?,
            DICT => self.gather_marked(Container::Dict)?,
            FROZENSET => self.gather_marked(Container::FrozenSet)?,

            BINGET => self.input.unsigned::<1>().and_then(|index| self.get(index))?,
            LONG_BINGET => self.input.unsigned::<4>().and_then(|index| self.get(index))?,
            GET => self.index_from_line().and_then(|index| self.get(index))?,
            // How our writer marks a `Some` around `None`.
            DUP if self.input.rest().first() == Some(&POP) => {
                self.input.position += 1;
                let top = self.top()?;
                if let Data::None(somes) = &mut self.tape.nodes[top as usize].data {
                    *somes = somes.saturating_add(1);
                }
                return Ok(None);
            }
            DUP => self.top().map(|top| self.refer_to(top))?,

            GLOBAL => self.global_from_lines()?,
            STACK_GLOBAL => self.pop().and_then(|[module, name]| self.global(module, name))?,
            REDUCE => self.pop().and_then(|[class, args]| self.reduce(class, args))?,
            NEWOBJ => self.pop().and_then(|[c, args]| self.object(Making::New, c, args, None))?,
            NEWOBJ_EX => {
                let [class, args, kwargs] = self.pop()?;
                self.object(Making::New, class, args, Some(kwargs))?
            }
            INST | OBJ => self.instance(code)?,
            BINPERSID => self.pop().map(|[id]| Data::Persistent(id))?,
            _ => return self.change(code).map(|()| None),
        }))
    }

    /// Runs an opcode that pushes nothing.
    fn change(&mut self, code: u8) -> Result<(), Error> {
        match code {
            MEMOIZE => self.put((self.tape.memo.len() + self.tape.sparse_memo.len()) as u64),
            BINPUT => self.input.unsigned::<1>().and_then(|index| self.put(index)),
            LONG_BINPUT => self.input.unsigned::<4>().and_then(|index| self.put(index)),
            PUT => self.index_from_line().and_then(|index| self.put(index)),
            APPEND => self.reach(1).and_then(|from| self.extend(APPENDS, from)),
            SETITEM => self.reach(2).and_then(|from| self.extend(SETITEMS, from)),
            BUILD => self.pop().and_then(|[state]| self.build(state)),
            POP if self.tape.stack.len() > self.floor => {
                self.pop().and_then(|[it]| self.discard(it))
            }
            POP | POP_MARK => self.pop_mark().map(|from| {
                self.tape.stack.split_off(from).into_iter().for_each(|it| self.take_notes(it));
            }),
            FRAME => self.input.length::<8>().map(drop),
            READONLY_BUFFER => self.top().map(drop),
            EXT1 | EXT2 | EXT4 => Err(Error::data(
                "the pickle uses a copyreg extension code, which names nothing here",
            )),
            _ => Err(Error::damaged(format_args!("{code:#04x} is not an opcode"))),
        }
    }

    #[inline]
    fn stop(&mut self) -> Result<Id, Error> {
        let root = self.top()?;
        if self.tape.stack.len() > 1 || !self.tape.marks.is_empty() {
            return Err(self.misuse("comes before the value is complete"));
        }
        // An editor or `print` may have left a line end.
        match self.input.rest().iter().position(|byte| !byte.is_ascii_whitespace()) {
            Some(gap) => Err(super::trailing_bytes().at(self.input.position + gap)),
            None => Ok(root),
        }
    }

    #[inline]
    pub(super) fn add(&mut self, data: Data) -> Result<Id, Error> {
        let Ok(id) = Id::try_from(self.tape.nodes.len()) else {
            return Err(Error::new(ErrorKind::Limit, "a pickle may hold up to 2^32 values"));
        };
        self.tape.nodes.push(Node { data, at: self.at, next: 0, shared: false });
        Ok(id)
    }

    #[inline]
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

    fn gather_marked(&mut self, container: Container) -> Result<Data, Error> {
        self.pop_mark().and_then(|from| self.gather(container, from))
    }

    /// Moves the stack's values, starting at `from`, into the container below them.
    #[inline]
    fn extend(&mut self, code: u8, from: usize) -> Result<(), Error> {
        if from <= self.floor {
            return Err(self.misuse("has nothing to add to"));
        }
        let target = self.tape.resolve(self.tape.stack[from - 1]) as usize;
        match (code, self.tape.nodes[target].data) {
            (APPENDS, Data::Container(container @ Container::List, chain))
            | (SETITEMS, Data::Container(container @ Container::Dict, chain))
            | (ADDITEMS, Data::Container(container @ Container::Set, chain)) => {
                let chain = self.link(chain, from, code == SETITEMS)?;
                self.tape.nodes[target].data = Data::Container(container, chain);
            }
            (SETITEMS, Data::Object(index)) => {
                let chain = self.link(self.tape.objects[index as usize].entries, from, true)?;
                self.tape.objects[index as usize].entries = chain;
            }
            (APPENDS, Data::Object(index)) => {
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

    fn get(&mut self, index: u64) -> Result<Data, Error> {
        match self.tape.memo.get(index as usize).or_else(|| self.tape.sparse_memo.get(&index)) {
            Some(&target) => Ok(self.refer_to(target)),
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

    fn integer(&self, digits: Extent) -> Data {
        int::to_i64(self.input.get(digits)).map_or(Data::Big(Span::Input(digits)), Data::Int)
    }

    fn index_from_line(&mut self) -> Result<u64, Error> {
        self.input.line().and_then(|line| text::number(self.input.get(line)))
    }

    fn value_from_line(&mut self, code: u8) -> Result<Data, Error> {
        let extent = if code == UNICODE { self.input.text_line()? } else { self.input.line()? };
        let line = self.input.get(extent);
        Ok(match (code, line) {
            (INT, b"00") => Data::Bool(false),
            (INT, b"01") => Data::Bool(true),
            (INT | LONG, _) => {
                let digits = line.strip_suffix(b"L").unwrap_or(line);
                match text::number(digits) {
                    Ok(small) => Data::Int(small),
                    Err(_) => {
                        Data::Big(self.convert(|out| {
                            text::big_integer(digits).map(|bytes| out.extend(bytes))
                        })?)
                    }
                }
            }
            (FLOAT, _) => Data::Float(text::number(line)?),
            (STRING, _) => Data::Legacy(self.convert(|out| text::unquote(line, out))?),
            (UNICODE, _) => Data::Str(self.convert(|out| text::unescape_unicode(line, out))?),
            _ => Data::Persistent(self.add(Data::Str(Span::Input(extent)))?),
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
        let name = opcode::name(self.input.bytes[self.at]).unwrap_or("an opcode");
        Error::damaged(format_args!("{name} {problem}"))
    }
}
