//! A pickle as a row of operations, for the binding that makes Python's objects of it.
//!
//! It knows only the opcodes that protocols 4 and 5 are written with. Any other pickle is read as a
//! [`Value`](super::Value) first, and written again.

use super::Error;
use super::opcode::{self, *};
use super::read::input::Input;
pub use super::read::tape::Container;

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
    /// A list, dict or set that is yet to be filled.
    Empty(Container),
    /// A tuple or frozenset of values from the stack.
    Gather(Container, Items),
    /// Moves values from the stack into the list, dict, set or object below them.
    Fill(Container, Items),
    Mark,
    Pop,
    PopMark,
    /// Remembers the top of the stack, under this number or the next.
    Put(Option<u32>),
    Get(u32),
    Global,
    Reduce,
    New {
        has_keywords: bool,
    },
    Build,
    Stop,
}

/// Which values of the stack an operation takes.
#[derive(Clone, Copy, Debug)]
pub enum Items {
    /// This many.
    Last(u8),
    /// Those since the last mark.
    Marked,
}

/// Whether [`Op::read`] knows this opcode.
#[inline]
pub(super) fn is_modern(code: u8) -> bool {
    const IS_OLD: [bool; 256] = {
        let old = [
            INT,
            LONG,
            FLOAT,
            STRING,
            UNICODE,
            GET,
            PUT,
            GLOBAL,
            INST,
            OBJ,
            LIST,
            DICT,
            DUP,
            PERSID,
            BINPERSID,
            BINSTRING,
            SHORT_BINSTRING,
            EXT1,
            EXT2,
            EXT4,
        ];
        let (mut table, mut next) = ([false; 256], 0);
        while next < old.len() {
            table[old[next] as usize] = true;
            next += 1;
        }
        table
    };
    !IS_OLD[usize::from(code)]
}

impl<'a> Op<'a> {
    /// Reads the operation at `position`, and moves that past it.
    #[inline(always)]
    pub fn read(pickle: &'a [u8], position: &mut usize) -> Result<Self, Error> {
        let mut input = Input { bytes: pickle, position: *position, crlf: false };
        let op = Self::next(&mut input).map_err(|error| error.at(*position));
        *position = input.position;
        op
    }

    #[inline(always)]
    fn next(input: &mut Input<'a>) -> Result<Self, Error> {
        #[inline(always)]
        fn run<'a, const N: usize>(input: &mut Input<'a>) -> Result<&'a [u8], Error> {
            input.counted::<N>().map(|extent| input.get(extent))
        }
        let long = |digits| super::int::to_i64(digits).map_or(Self::Big(digits), Self::Int);
        loop {
            let [code] = input.array()?;
            return Ok(match code {
                NONE => Self::None,
                NEWTRUE | NEWFALSE => Self::Bool(code == NEWTRUE),
                BININT1 => Self::Int(input.unsigned::<1>()? as i64),
                BININT2 => Self::Int(input.unsigned::<2>()? as i64),
                BININT => Self::Int(i32::from_le_bytes(input.array()?).into()),
                LONG1 => long(run::<1>(input)?),
                LONG4 => long(run::<4>(input)?),
                BINFLOAT => Self::Float(f64::from_be_bytes(input.array()?)),
                SHORT_BINUNICODE => Self::Str(run::<1>(input)?),
                BINUNICODE => Self::Str(run::<4>(input)?),
                BINUNICODE8 => Self::Str(run::<8>(input)?),
                SHORT_BINBYTES => Self::Bytes(run::<1>(input)?),
                BINBYTES => Self::Bytes(run::<4>(input)?),
                BINBYTES8 => Self::Bytes(run::<8>(input)?),
                BYTEARRAY8 => Self::ByteArray(run::<8>(input)?),
                NEXT_BUFFER => {
                    Self::Buffer { is_writable: input.rest().first() != Some(&READONLY_BUFFER) }
                }

                EMPTY_LIST => Self::Empty(Container::List),
                EMPTY_DICT => Self::Empty(Container::Dict),
                EMPTY_SET => Self::Empty(Container::Set),
                EMPTY_TUPLE => Self::Gather(Container::Tuple, Items::Last(0)),
                TUPLE1..=TUPLE3 => Self::Gather(Container::Tuple, Items::Last(code - TUPLE1 + 1)),
                TUPLE => Self::Gather(Container::Tuple, Items::Marked),
                FROZENSET => Self::Gather(Container::FrozenSet, Items::Marked),
                APPEND => Self::Fill(Container::List, Items::Last(1)),
                APPENDS => Self::Fill(Container::List, Items::Marked),
                SETITEM => Self::Fill(Container::Dict, Items::Last(2)),
                SETITEMS => Self::Fill(Container::Dict, Items::Marked),
                ADDITEMS => Self::Fill(Container::Set, Items::Marked),

                MARK => Self::Mark,
                POP => Self::Pop,
                POP_MARK => Self::PopMark,
                MEMOIZE => Self::Put(None),
                BINPUT => Self::Put(Some(input.unsigned::<1>()? as u32)),
                LONG_BINPUT => Self::Put(Some(input.unsigned::<4>()? as u32)),
                BINGET => Self::Get(input.unsigned::<1>()? as u32),
                LONG_BINGET => Self::Get(input.unsigned::<4>()? as u32),

                STACK_GLOBAL => Self::Global,
                REDUCE => Self::Reduce,
                NEWOBJ | NEWOBJ_EX => Self::New { has_keywords: code == NEWOBJ_EX },
                BUILD => Self::Build,
                STOP => Self::Stop,
                PROTO => match input.array()? {
                    [0..=5] => continue,
                    [newer] => return Err(Error::damaged(format_args!("no protocol {newer}"))),
                },
                FRAME => {
                    input.length::<8>()?;
                    continue;
                }
                READONLY_BUFFER => continue,
                // Our writer's mark of a `Some` around `None`.
                DUP if input.rest().first() == Some(&POP) => {
                    input.position += 1;
                    continue;
                }
                _ => return Err(unknown(code)),
            });
        }
    }
}

#[cold]
fn unknown(code: u8) -> Error {
    match code {
        BINPERSID => Error::data("it has a persistent id, which stands for something outside it"),
        _ => {
            Error::damaged(format_args!("{} is unexpected", opcode::name(code).unwrap_or("a byte")))
        }
    }
}
