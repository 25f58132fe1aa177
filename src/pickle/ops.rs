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
    Protocol,
    Frame,
    Stop,
    /// With its argument, which is empty if it has none.
    Old(OldOp, &'a [u8]),
}

/// An opcode that protocols 4 and 5 are not written with. Up to `Persistent`, its argument is a
/// line of text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the rest are named as their opcodes are")]
pub enum OldOp {
    Int,
    Long,
    Float,
    String,
    Unicode,
    Get,
    Put,
    Persistent,
    /// Python 2's `str`, which may be text or bytes.
    BinString,
    /// The argument of these two has a [module and a name](module_and_name).
    Global,
    Inst,
    Obj,
    List,
    Dict,
    Dup,
    Extension,
}

/// The two lines of a `GLOBAL` or an `INST`.
pub(crate) fn module_and_name(argument: &[u8]) -> [&[u8]; 2] {
    let mut lexer = Lexer::new(argument, 0);
    [(); 2].map(|()| lexer.line().unwrap_or_default())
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
    /// The values since the last mark.
    Marked,
}

/// Why some bytes are not an operation. A reader of a stream meets this at the end of every part,
/// so it costs less than an [`Error`].
#[derive(Clone, Copy)]
pub(super) enum Fault {
    /// The bytes end before an opcode, or within an argument of a fixed size.
    Ended,
    /// The bytes end within a line.
    OpenLine,
    /// The bytes end within a run of this length, at whose start the lexer is.
    OpenRun(u64),
    NoOpcode(u8),
    NoProtocol(u8),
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
    #[cfg(feature = "files")]
    pub fn position(&self) -> usize {
        self.position
    }

    /// Like [`read_with`](Self::read_with), but returns the operation.
    #[inline(always)]
    #[cfg(feature = "files")]
    pub fn read(&mut self) -> Result<Op<'a>, Error> {
        self.read_with(|op| op)
    }

    /// Reads an operation of a whole pickle, and gives it to `then`.
    ///
    /// Each opcode has a call of its own. If `then` is inlined, its `match` folds away there, and
    /// an operation costs one jump and not two.
    #[inline(always)]
    pub fn read_with<T>(&mut self, then: impl FnOnce(Op<'a>) -> T) -> Result<T, Error> {
        let start = self.position;
        self.lex(true, then).map_err(|fault| fault.into_error(self.rest().len()).at(start))
    }

    /// Like [`read_with`](Self::read_with), for a caller that need not know what is wrong.
    #[inline(always)]
    #[cfg(feature = "files")]
    pub fn try_read_with<T>(&mut self, then: impl FnOnce(Op<'a>) -> T) -> Option<T> {
        self.lex(true, then).ok()
    }

    /// Unless the pickle `is_whole`, its protocol and the lengths of its frames are not checked.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn lex<T>(
        &mut self,
        is_whole: bool,
        then: impl FnOnce(Op<'a>) -> T,
    ) -> Result<T, Fault> {
        let long = |digits| int::to_i64(digits).map_or(Op::Big(digits), Op::Int);
        let &[code] = self.array()?;
        Ok(match code {
            NONE => then(Op::None),
            NEWTRUE => then(Op::Bool(true)),
            NEWFALSE => then(Op::Bool(false)),
            BININT1 => then(Op::Int(self.unsigned::<1>()? as i64)),
            BININT2 => then(Op::Int(self.unsigned::<2>()? as i64)),
            BININT => then(Op::Int(i32::from_le_bytes(*self.array()?).into())),
            LONG1 => then(long(self.run::<1>()?)),
            LONG4 => then(long(self.run::<4>()?)),
            BINFLOAT => then(Op::Float(f64::from_be_bytes(*self.array()?))),
            SHORT_BINUNICODE => then(Op::Str(self.run::<1>()?)),
            BINUNICODE => then(Op::Str(self.run::<4>()?)),
            BINUNICODE8 => then(Op::Str(self.run::<8>()?)),
            SHORT_BINBYTES => then(Op::Bytes(self.run::<1>()?)),
            BINBYTES => then(Op::Bytes(self.run::<4>()?)),
            BINBYTES8 => then(Op::Bytes(self.run::<8>()?)),
            BYTEARRAY8 => then(Op::ByteArray(self.run::<8>()?)),
            NEXT_BUFFER => then(Op::Buffer { is_writable: !self.is_before(READONLY_BUFFER) }),
            READONLY_BUFFER => then(Op::ReadOnly),

            EMPTY_LIST => then(Op::Empty(Container::List)),
            EMPTY_DICT => then(Op::Empty(Container::Dict)),
            EMPTY_SET => then(Op::Empty(Container::Set)),
            EMPTY_TUPLE => then(Op::Gather(Container::Tuple, Items::Last(0))),
            TUPLE1..=TUPLE3 => then(Op::Gather(Container::Tuple, Items::Last(code - TUPLE1 + 1))),
            TUPLE => then(Op::Gather(Container::Tuple, Items::Marked)),
            FROZENSET => then(Op::Gather(Container::FrozenSet, Items::Marked)),
            APPEND => then(Op::Fill(Container::List, Items::Last(1))),
            APPENDS => then(Op::Fill(Container::List, Items::Marked)),
            SETITEM => then(Op::Fill(Container::Dict, Items::Last(2))),
            SETITEMS => then(Op::Fill(Container::Dict, Items::Marked)),
            ADDITEMS => then(Op::Fill(Container::Set, Items::Marked)),

            MARK => then(Op::Mark),
            POP => then(Op::Pop),
            POP_MARK => then(Op::PopMark),
            DUP if self.is_before(POP) => then(self.array::<1>().map(|_| Op::Some)?),
            MEMOIZE => then(Op::Put(None)),
            BINPUT => then(Op::Put(Some(self.unsigned::<1>()? as u32))),
            LONG_BINPUT => then(Op::Put(Some(self.unsigned::<4>()? as u32))),
            BINGET => then(Op::Get(self.unsigned::<1>()? as u32)),
            LONG_BINGET => then(Op::Get(self.unsigned::<4>()? as u32)),

            STACK_GLOBAL => then(Op::Global),
            REDUCE => then(Op::Reduce),
            NEWOBJ | NEWOBJ_EX => then(Op::New { has_keywords: code == NEWOBJ_EX }),
            BUILD => then(Op::Build),
            BINPERSID => then(Op::Persistent),
            PROTO => match *self.array()? {
                [newer @ 6..=u8::MAX] if is_whole => return Err(Fault::NoProtocol(newer)),
                _ => then(Op::Protocol),
            },
            FRAME => match self.unsigned::<8>()? {
                len if is_whole && len > self.rest().len() as u64 => {
                    return Err(Fault::OpenRun(len));
                }
                _ => then(Op::Frame),
            },
            STOP => then(Op::Stop),
            _ => {
                // A copy is lent, so that the lexer itself can stay in registers.
                let mut lexer = *self;
                let old = lexer.lex_old(code);
                (self.position, self.crlf) = (lexer.position, lexer.crlf);
                let (op, argument) = old?;
                then(Op::Old(op, argument))
            }
        })
    }

    #[inline(never)]
    fn lex_old(&mut self, code: u8) -> Result<(OldOp, &'a [u8]), Fault> {
        Ok(match code {
            INT => (OldOp::Int, self.line()?),
            LONG => (OldOp::Long, self.line()?),
            FLOAT => (OldOp::Float, self.line()?),
            STRING => (OldOp::String, self.line()?),
            UNICODE => (OldOp::Unicode, self.text_line()?),
            GET => (OldOp::Get, self.line()?),
            PUT => (OldOp::Put, self.line()?),
            PERSID => (OldOp::Persistent, self.line()?),
            SHORT_BINSTRING => (OldOp::BinString, self.run::<1>()?),
            BINSTRING => (OldOp::BinString, self.run::<4>()?),
            GLOBAL => (OldOp::Global, self.two_lines()?),
            INST => (OldOp::Inst, self.two_lines()?),
            OBJ => (OldOp::Obj, &[]),
            LIST => (OldOp::List, &[]),
            DICT => (OldOp::Dict, &[]),
            DUP => (OldOp::Dup, &[]),
            EXT1 => (OldOp::Extension, self.array::<1>()?),
            EXT2 => (OldOp::Extension, self.array::<2>()?),
            EXT4 => (OldOp::Extension, self.array::<4>()?),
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
    fn array<const N: usize>(&mut self) -> Result<&'a [u8; N], Fault> {
        let array = self.bytes.get(self.position..).and_then(<[u8]>::first_chunk);
        let array = array.ok_or(Fault::Ended)?;
        self.position += N;
        Ok(array)
    }

    /// A little-endian number of `N` bytes.
    #[inline(always)]
    fn unsigned<const N: usize>(&mut self) -> Result<u64, Fault> {
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(self.array::<N>()?);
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

    fn two_lines(&mut self) -> Result<&'a [u8], Fault> {
        let start = self.position;
        self.line().and_then(|_| self.line()).map(|_| &self.bytes[start..self.position])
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
    fn into_error(self, left: usize) -> Error {
        match self {
            Self::Ended => Error::truncated("the input ends too soon"),
            Self::OpenLine => Error::truncated("a line has no end"),
            Self::OpenRun(len) => Error::truncated(format_args!(
                "a length of {len} bytes is more than the {left} that are left"
            )),
            Self::NoOpcode(code) => Error::damaged(format_args!("{code:#04x} is not an opcode")),
            Self::NoProtocol(newer) => Error::damaged(format_args!("no protocol {newer}")),
        }
    }
}
