//! The lexer: a pickle's bytes as a row of operations.
//!
//! Everything that reads opcodes does so through [`Lexer`], except the shortcut for plain data in
//! `read/direct.rs`. An [`Op`] borrows its argument from the pickle, and lexing allocates nothing.

use super::opcode::*;
use super::{Error, int};

/// What an opcode asks for.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the rest are named as their opcodes are")]
pub enum Op<'a> {
    None,
    Bool(bool),
    Int(i64),
    /// Beyond `i64`, in little-endian two's complement.
    Big(&'a [u8]),
    Float(f64),
    /// Not yet checked to be UTF-8.
    Str(&'a [u8]),
    Bytes(&'a [u8]),
    ByteArray(&'a [u8]),
    /// The next out-of-band buffer.
    Buffer {
        is_writable: bool,
    },
    /// Follows a buffer that is not writable.
    ReadOnly,
    /// A list, dict or set that is yet to be filled.
    Empty(Container),
    /// A tuple or frozenset of values from the stack.
    Gather(Container, Items),
    /// Moves values from the stack into the list, dict, set or object below them.
    Fill(Container, Items),
    Mark,
    Pop,
    PopMark,
    /// `DUP` and then `POP`, which is our writer's mark of a Rust `Some` around `None`.
    Some,
    /// Remembers the top of the stack, under this number or the next.
    Put(Option<u32>),
    Get(u32),
    Global,
    Reduce,
    New {
        has_keywords: bool,
    },
    Build,
    Persistent,
    Protocol(u8),
    Frame(u64),
    Stop,
    Old(OldOp<'a>),
}

/// What an opcode asks for, if protocols 4 and 5 are not written with it.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the rest are named as their opcodes are")]
pub enum OldOp<'a> {
    /// An opcode of protocol 0, and the line of text that is its argument.
    Line(Line, &'a [u8]),
    /// Python 2's `str`, which may be text or bytes.
    Str(&'a [u8]),
    /// A list or dict of the values since the last mark.
    Gather(Container),
    Dup,
    Global(Name<'a>),
    Inst(Name<'a>),
    Obj,
    Extension,
}

/// What a line of protocol 0 spells.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "they are named as their opcodes are")]
pub enum Line {
    Int,
    Long,
    Float,
    String,
    Unicode,
    Get,
    Put,
    Persistent,
}

/// Where a class or function is found.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Name<'a> {
    pub module: &'a [u8],
    pub name: &'a [u8],
}

/// One of Python's built-in containers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Container {
    List,
    Tuple,
    Set,
    FrozenSet,
    Dict,
}

/// Which values of the stack an operation takes.
#[derive(Clone, Copy, Debug)]
pub enum Items {
    /// This many.
    Last(u8),
    /// Those since the last mark.
    Marked,
}

/// Why some bytes are not an operation. A reader of a stream meets this at the end of every part, so
/// it costs less than an [`Error`].
#[derive(Clone, Copy)]
pub(super) enum Fault {
    /// The bytes end before an opcode, or within an argument of a fixed size.
    Ended,
    /// The bytes end within a line.
    OpenLine,
    /// The bytes end within a run of this length, at whose start the lexer is.
    OpenRun(u64),
    NoOpcode(u8),
}

/// A position in a pickle, from which to read operations.
#[derive(Clone, Copy, Debug)]
pub struct Lexer<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) position: usize,
    /// Whether lines end in CRLF, as in a protocol 0 file that was written or checked out as text.
    pub(super) crlf: bool,
}

impl<'a> Lexer<'a> {
    /// An opcode must start at `position`.
    #[inline]
    pub fn new(bytes: &'a [u8], position: usize) -> Self {
        Self { bytes, position, crlf: false }
    }

    /// Where the next opcode starts.
    #[inline]
    pub fn position(&self) -> usize {
        self.position
    }

    /// Reads an operation of a whole pickle.
    #[inline(always)]
    pub fn read(&mut self) -> Result<Op<'a>, Error> {
        let start = self.position;
        let fault = match self.lex() {
            Ok(Op::Protocol(newer @ 6..)) => return Err(no_protocol(newer).at(start)),
            Ok(Op::Frame(len)) if len > self.rest().len() as u64 => Fault::OpenRun(len),
            Ok(op) => return Ok(op),
            Err(fault) => fault,
        };
        Err(fault.into_error(self.rest().len()).at(start))
    }

    /// Reads an operation, whatever its argument says and whatever follows.
    #[inline(always)]
    pub(super) fn lex(&mut self) -> Result<Op<'a>, Fault> {
        let long = |digits| int::to_i64(digits).map_or(Op::Big(digits), Op::Int);
        let [code] = self.array()?;
        Ok(match code {
            NONE => Op::None,
            NEWTRUE => Op::Bool(true),
            NEWFALSE => Op::Bool(false),
            BININT1 => Op::Int(self.unsigned::<1>()? as i64),
            BININT2 => Op::Int(self.unsigned::<2>()? as i64),
            BININT => Op::Int(i32::from_le_bytes(self.array()?).into()),
            LONG1 => long(self.run::<1>()?),
            LONG4 => long(self.run::<4>()?),
            BINFLOAT => Op::Float(f64::from_be_bytes(self.array()?)),
            SHORT_BINUNICODE => Op::Str(self.run::<1>()?),
            BINUNICODE => Op::Str(self.run::<4>()?),
            BINUNICODE8 => Op::Str(self.run::<8>()?),
            SHORT_BINBYTES => Op::Bytes(self.run::<1>()?),
            BINBYTES => Op::Bytes(self.run::<4>()?),
            BINBYTES8 => Op::Bytes(self.run::<8>()?),
            BYTEARRAY8 => Op::ByteArray(self.run::<8>()?),
            NEXT_BUFFER => Op::Buffer { is_writable: !self.is_before(READONLY_BUFFER) },
            READONLY_BUFFER => Op::ReadOnly,

            EMPTY_LIST => Op::Empty(Container::List),
            EMPTY_DICT => Op::Empty(Container::Dict),
            EMPTY_SET => Op::Empty(Container::Set),
            EMPTY_TUPLE => Op::Gather(Container::Tuple, Items::Last(0)),
            TUPLE1..=TUPLE3 => Op::Gather(Container::Tuple, Items::Last(code - TUPLE1 + 1)),
            TUPLE => Op::Gather(Container::Tuple, Items::Marked),
            FROZENSET => Op::Gather(Container::FrozenSet, Items::Marked),
            APPEND => Op::Fill(Container::List, Items::Last(1)),
            APPENDS => Op::Fill(Container::List, Items::Marked),
            SETITEM => Op::Fill(Container::Dict, Items::Last(2)),
            SETITEMS => Op::Fill(Container::Dict, Items::Marked),
            ADDITEMS => Op::Fill(Container::Set, Items::Marked),

            MARK => Op::Mark,
            POP => Op::Pop,
            POP_MARK => Op::PopMark,
            DUP if self.is_before(POP) => self.array::<1>().map(|_| Op::Some)?,
            MEMOIZE => Op::Put(None),
            BINPUT => Op::Put(Some(self.unsigned::<1>()? as u32)),
            LONG_BINPUT => Op::Put(Some(self.unsigned::<4>()? as u32)),
            BINGET => Op::Get(self.unsigned::<1>()? as u32),
            LONG_BINGET => Op::Get(self.unsigned::<4>()? as u32),

            STACK_GLOBAL => Op::Global,
            REDUCE => Op::Reduce,
            NEWOBJ | NEWOBJ_EX => Op::New { has_keywords: code == NEWOBJ_EX },
            BUILD => Op::Build,
            BINPERSID => Op::Persistent,
            PROTO => Op::Protocol(self.unsigned::<1>()? as u8),
            FRAME => Op::Frame(self.unsigned::<8>()?),
            STOP => Op::Stop,
            _ => {
                // A copy is lent, so that the lexer itself can stay in registers.
                let mut lexer = *self;
                let old = lexer.lex_old(code);
                (self.position, self.crlf) = (lexer.position, lexer.crlf);
                Op::Old(old?)
            }
        })
    }

    #[inline(never)]
    fn lex_old(&mut self, code: u8) -> Result<OldOp<'a>, Fault> {
        Ok(match code {
            INT => OldOp::Line(Line::Int, self.line()?),
            LONG => OldOp::Line(Line::Long, self.line()?),
            FLOAT => OldOp::Line(Line::Float, self.line()?),
            STRING => OldOp::Line(Line::String, self.line()?),
            UNICODE => OldOp::Line(Line::Unicode, self.text_line()?),
            GET => OldOp::Line(Line::Get, self.line()?),
            PUT => OldOp::Line(Line::Put, self.line()?),
            PERSID => OldOp::Line(Line::Persistent, self.line()?),
            SHORT_BINSTRING => OldOp::Str(self.run::<1>()?),
            BINSTRING => OldOp::Str(self.run::<4>()?),
            LIST => OldOp::Gather(Container::List),
            DICT => OldOp::Gather(Container::Dict),
            DUP => OldOp::Dup,
            GLOBAL => OldOp::Global(Name { module: self.line()?, name: self.line()? }),
            INST => OldOp::Inst(Name { module: self.line()?, name: self.line()? }),
            OBJ => OldOp::Obj,
            EXT1 => self.array::<1>().map(|_| OldOp::Extension)?,
            EXT2 => self.array::<2>().map(|_| OldOp::Extension)?,
            EXT4 => self.array::<4>().map(|_| OldOp::Extension)?,
            _ => return Err(Fault::NoOpcode(code)),
        })
    }

    #[inline]
    pub(super) fn rest(&self) -> &'a [u8] {
        &self.bytes[self.position..]
    }

    #[inline]
    fn is_before(&self, code: u8) -> bool {
        self.bytes.get(self.position) == Some(&code)
    }

    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let array = self.bytes.get(self.position..self.position + N).and_then(|b| b.first_chunk());
        let array = *array.ok_or(Fault::Ended)?;
        self.position += N;
        Ok(array)
    }

    /// A little-endian number of `N` bytes.
    #[inline(always)]
    fn unsigned<const N: usize>(&mut self) -> Result<u64, Fault> {
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(&self.array::<N>()?);
        Ok(u64::from_le_bytes(wide))
    }

    /// A length of `N` bytes, and as many bytes as it says.
    #[inline(always)]
    fn run<const N: usize>(&mut self) -> Result<&'a [u8], Fault> {
        let len = self.unsigned::<N>()?;
        let run = self.rest().get(..len as usize).ok_or(Fault::OpenRun(len))?;
        self.position += run.len();
        Ok(run)
    }

    /// A line that cannot itself end in a carriage return.
    fn line(&mut self) -> Result<&'a [u8], Fault> {
        let line = self.text_line()?;
        self.crlf |= line.ends_with(b"\r");
        Ok(line.strip_suffix(b"\r").unwrap_or(line))
    }

    /// A line of text, in which old picklers left a carriage return as it was.
    fn text_line(&mut self) -> Result<&'a [u8], Fault> {
        let rest = self.rest();
        let line = &rest[..rest.iter().position(|&byte| byte == b'\n').ok_or(Fault::OpenLine)?];
        self.position += line.len() + 1;
        // A string that is the whole pickle has only its memo opcode to show the line ends.
        let crlf = self.crlf || self.rest().starts_with(b"p0\r\n");
        Ok(line.strip_suffix(b"\r").filter(|_| crlf).unwrap_or(line))
    }
}

impl Fault {
    /// `left` is how many bytes the lexer has left.
    #[cold]
    pub(super) fn into_error(self, left: usize) -> Error {
        match self {
            Self::Ended => Error::truncated("the input ends too soon"),
            Self::OpenLine => Error::truncated("a line has no end"),
            Self::OpenRun(len) => Error::truncated(format_args!(
                "a length of {len} bytes is more than the {left} that are left"
            )),
            Self::NoOpcode(code) => Error::damaged(format_args!("{code:#04x} is not an opcode")),
        }
    }
}

#[cold]
fn no_protocol(protocol: u8) -> Error {
    Error::damaged(format_args!("no protocol {protocol}"))
}
