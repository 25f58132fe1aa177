//! A pickle of protocol 5 as it is written. It has no frames, by which a decoder tells it at once
//! from one of CPython's.

use pickling_queue::__binding::MAX_INLINE;
use pickling_queue::__binding::opcode::*;

use super::objects::Memory;
use crate::block::Block;
use crate::copy::Exported;

/// From this length, text and bytes are left where they lie until the message has a place for them.
pub(super) const LONG_FROM: usize = 64 << 10;

/// Such text or bytes.
pub(super) enum Long<'py> {
    Fixed(Memory<'py>),
    /// A `bytearray`. No other thread may run while it is exported, since resizing it would fail.
    Exported(Exported),
}

/// What an out-of-band buffer is to be made of.
pub(super) enum OutOfBand<'py> {
    Copy(Memory<'py>),
    Loan(Block),
}

pub(super) struct Output<'py> {
    pub bytes: Vec<u8>,
    /// Each with the place in `bytes` that it belongs at.
    pub long: Vec<(usize, Long<'py>)>,
    pub out_of_band: Vec<OutOfBand<'py>>,
}

impl<'py> Output<'py> {
    #[inline(always)]
    pub(super) fn op(&mut self, code: u8) {
        self.bytes.push(code);
    }

    #[inline(always)]
    pub(super) fn op_with<const N: usize>(&mut self, code: u8, argument: [u8; N]) {
        self.bytes.push(code);
        self.bytes.extend(argument);
    }

    #[inline(always)]
    pub(super) fn int(&mut self, value: i64) {
        match value {
            0..=0xff => self.op_with(BININT1, [value as u8]),
            0x100..=0xffff => self.op_with(BININT2, (value as u16).to_le_bytes()),
            _ if i32::try_from(value).is_ok() => self.op_with(BININT, (value as i32).to_le_bytes()),
            _ => {
                self.op(LONG1);
                self.op_with(8, value.to_le_bytes());
            }
        }
    }

    /// Starts a run of `len` bytes with the shortest of the `codes`, which take a length of one, four
    /// and eight bytes.
    #[inline(always)]
    pub(super) fn length(&mut self, codes: [u8; 3], len: usize) {
        match (u8::try_from(len), i32::try_from(len)) {
            (Ok(len), _) => self.op_with(codes[0], [len]),
            (_, Ok(len)) => self.op_with(codes[1], len.to_le_bytes()),
            _ => self.op_with(codes[2], (len as u64).to_le_bytes()),
        }
    }

    #[inline]
    pub(super) fn text(&mut self, text: &str) {
        self.length(TEXT, text.len());
        self.bytes.extend_from_slice(text.as_bytes());
    }

    pub(super) fn global(&mut self, module: &str, name: &str) {
        self.text(module);
        self.text(name);
        self.op(STACK_GLOBAL);
    }

    pub(super) fn bytearray(&mut self, bytes: &[u8]) {
        self.op_with(BYTEARRAY8, (bytes.len() as u64).to_le_bytes());
        self.bytes.extend_from_slice(bytes);
    }

    /// Comes before the `len` values of a tuple.
    #[inline(always)]
    pub(super) fn begin_tuple(&mut self, len: usize) {
        if len > 3 {
            self.op(MARK);
        }
    }

    #[inline(always)]
    pub(super) fn end_tuple(&mut self, len: usize) {
        self.op(*[EMPTY_TUPLE, TUPLE1, TUPLE2, TUPLE3].get(len).unwrap_or(&TUPLE));
    }

    /// A shape, or strides.
    #[inline]
    pub(super) fn numbers(&mut self, numbers: &[isize]) {
        self.begin_tuple(numbers.len());
        numbers.iter().for_each(|&number| self.int(number as i64));
        self.end_tuple(numbers.len());
    }

    pub(super) fn leave_out(&mut self, long: Long<'py>) {
        self.long.push((self.bytes.len(), long));
    }

    pub(super) fn next_buffer(&mut self, buffer: OutOfBand<'py>) {
        self.op(NEXT_BUFFER);
        self.out_of_band.push(buffer);
    }

    /// Whether `bytes` is the whole message, and fits in a ticket.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.long.is_empty() && self.out_of_band.is_empty() && self.bytes.len() <= MAX_INLINE
    }

    /// The whole pickle, in order.
    pub(super) fn parts(&self) -> Vec<&[u8]> {
        let (mut parts, mut start) = (Vec::new(), 0);
        for (place, long) in &self.long {
            parts.push(&self.bytes[std::mem::replace(&mut start, *place)..*place]);
            parts.push(match long {
                Long::Fixed(memory) => memory.bytes(),
                Long::Exported(export) => export.as_ref(),
            });
        }
        parts.push(&self.bytes[start..]);
        parts
    }
}

pub(super) const TEXT: [u8; 3] = [SHORT_BINUNICODE, BINUNICODE, BINUNICODE8];
pub(super) const BYTES: [u8; 3] = [SHORT_BINBYTES, BINBYTES, BINBYTES8];
