//! The opcodes for each kind of value, in each protocol.

use super::{Hole, Pickler};
use crate::pickle::opcode::*;
use crate::pickle::scope::{self, Identity, Parcel};
use crate::pickle::{Buffer, Error};

/// From this size, a buffer is not copied into a pickle that may have holes.
const HOLE_FROM: usize = 64 << 10;

impl Pickler<'_> {
    #[inline(always)]
    pub(in crate::pickle) fn op(&mut self, code: u8) {
        self.out.extend_from_slice(&[code]);
    }

    #[inline(always)]
    fn op_with<const N: usize>(&mut self, code: u8, argument: [u8; N]) {
        let mut bytes = [code; 9];
        bytes[1..=N].copy_from_slice(&argument);
        self.out.extend_from_slice(&bytes[..=N]);
    }

    /// Writes `bytes` after the shortest length that fits. `codes` are the opcodes that take a
    /// length of one, four and eight bytes, where the protocol has them.
    #[inline(always)]
    fn counted(&mut self, codes: (Option<u8>, u8, Option<u8>), bytes: &[u8]) -> Result<(), Error> {
        match (codes.0, u8::try_from(bytes.len())) {
            (Some(code), Ok(len)) => self.op_with(code, [len]),
            _ => self.long_count(codes.1, codes.2, bytes.len())?,
        }
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    #[inline(never)]
    fn long_count(&mut self, four: u8, eight: Option<u8>, len: usize) -> Result<(), Error> {
        match (i32::try_from(len), eight) {
            (Ok(len), _) => self.op_with(four, len.to_le_bytes()),
            (_, Some(code)) => self.op_with(code, (len as u64).to_le_bytes()),
            _ => {
                let protocol = self.protocol;
                let message = format_args!("{len} bytes are too many for protocol {protocol}");
                return Err(Error::data(message));
            }
        }
        Ok(())
    }

    /// `code`, if the protocol is at least `protocol`.
    #[inline]
    fn since(&self, protocol: u8, code: u8) -> Option<u8> {
        (self.protocol >= protocol).then_some(code)
    }

    #[inline]
    pub(in crate::pickle) fn bool(&mut self, value: bool) {
        self.op(if value { NEWTRUE } else { NEWFALSE });
    }

    #[inline(always)]
    pub(in crate::pickle) fn int(&mut self, value: i64) -> Result<(), Error> {
        match value {
            0..=0xff => self.op_with(BININT1, [value as u8]),
            0x100..=0xffff => self.op_with(BININT2, (value as u16).to_le_bytes()),
            _ if i32::try_from(value).is_ok() => self.op_with(BININT, (value as i32).to_le_bytes()),
            _ => self.wide_int(value),
        }
        Ok(())
    }

    #[inline(never)]
    fn wide_int(&mut self, value: i64) {
        let bytes = value.to_le_bytes();
        let bytes = crate::pickle::int::trim(&bytes);
        self.op_with(LONG1, [bytes.len() as u8]);
        self.out.extend_from_slice(bytes);
    }

    /// Writes an integer given in little-endian two's complement.
    #[inline(never)]
    pub(in crate::pickle) fn long(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.counted((Some(LONG1), LONG4, None), crate::pickle::int::trim(bytes))
    }

    #[inline(always)]
    pub(in crate::pickle) fn float(&mut self, value: f64) {
        self.op_with(BINFLOAT, value.to_be_bytes());
    }

    /// Writes a `str` given as UTF-8.
    #[inline(always)]
    pub(in crate::pickle) fn text(&mut self, text: &[u8]) -> Result<(), Error> {
        if self.protocol < 4 {
            return self.text_before_protocol_4(text);
        }
        self.counted((Some(SHORT_BINUNICODE), BINUNICODE, Some(BINUNICODE8)), text)
    }

    #[inline(never)]
    fn text_before_protocol_4(&mut self, text: &[u8]) -> Result<(), Error> {
        self.counted((None, BINUNICODE, None), text)
    }

    /// Writes a name from the program's source. When inlined, that is a store or two.
    #[inline(always)]
    pub(super) fn name(&mut self, name: &'static str) -> Result<(), Error> {
        let mut bytes = [SHORT_BINUNICODE; 32];
        if self.protocol < 4 || name.len() + 2 > bytes.len() {
            return self.any_name(name);
        }
        bytes[1] = name.len() as u8;
        bytes[2..][..name.len()].copy_from_slice(name.as_bytes());
        self.out.extend_from_slice(&bytes[..name.len() + 2]);
        Ok(())
    }

    #[inline(never)]
    fn any_name(&mut self, name: &str) -> Result<(), Error> {
        self.text(name.as_bytes())
    }

    /// Writes a `str` of Python 2.
    pub(in crate::pickle) fn legacy_text(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.counted((Some(SHORT_BINSTRING), BINSTRING, None), bytes)
    }

    #[inline]
    pub(in crate::pickle) fn bytes(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let takes_any_buffer = std::mem::take(&mut self.takes_any_buffer);
        if self.leaves_out(bytes) {
            if takes_any_buffer {
                return self.next_buffer(bytes, None);
            }
            // Python would otherwise get a buffer for long bytes, and `bytes` for short ones.
            return self.call("builtins", "bytes", |this| this.next_buffer(bytes, None));
        }
        self.bytes_in_band(bytes)
    }

    #[inline]
    fn bytes_in_band(&mut self, bytes: &[u8]) -> Result<(), Error> {
        if self.protocol < 3 {
            return self.bytes_as_latin1(bytes);
        }
        self.counted((Some(SHORT_BINBYTES), BINBYTES, self.since(4, BINBYTES8)), bytes)
    }

    /// Protocol 2 has no opcode for bytes.
    fn bytes_as_latin1(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.global("_codecs", "encode")?;
        let mut text = String::with_capacity(bytes.len());
        for part in bytes.chunks(HOLE_FROM) {
            // Steps let Ctrl-C end the save of a large array.
            self.limits.take_steps(part.len() >> 8)?;
            text.extend(part.iter().copied().map(char::from));
        }
        self.text(text.as_bytes())?;
        self.text(b"latin1")?;
        self.out.extend_from_slice(&[TUPLE2, REDUCE]);
        Ok(())
    }

    pub(in crate::pickle) fn bytearray(&mut self, bytes: &Buffer) -> Result<(), Error> {
        if self.leaves_out(bytes) {
            self.call("builtins", "bytearray", |this| this.next_buffer(bytes, Some(bytes)))
        } else if self.protocol < 5 {
            self.call("builtins", "bytearray", |this| this.bytes_in_band(bytes))
        } else {
            self.op_with(BYTEARRAY8, (bytes.len() as u64).to_le_bytes());
            if bytes.len() >= HOLE_FROM {
                self.leave_hole(Hole::Bytes(bytes.clone()));
            } else {
                self.out.extend_from_slice(bytes);
            }
            Ok(())
        }
    }

    /// Writes a buffer out of band, or else as bytes that later mentions refer to.
    pub(in crate::pickle) fn buffer(&mut self, buffer: &Buffer) -> Result<(), Error> {
        let takes_any_buffer = std::mem::take(&mut self.takes_any_buffer);
        let keeps_type =
            self.out_of_band.as_ref().is_some_and(|out_of_band| out_of_band.keeps_type);
        if keeps_type && !takes_any_buffer && self.leaves_out(buffer) && buffer.is_frozen() {
            return self.call("builtins", "bytes", |this| this.next_buffer(buffer, Some(buffer)));
        }
        if self.leaves_out(buffer) || (self.out_of_band.is_some() && !buffer.is_frozen()) {
            return self.next_buffer(buffer, Some(buffer));
        }
        let identity = scope::key(buffer);
        if !self.refer_to(identity) {
            if self.protocol >= 3 && buffer.len() >= HOLE_FROM {
                self.long_count(BINBYTES, self.since(4, BINBYTES8), buffer.len())?;
                self.leave_hole(Hole::Bytes(buffer.clone()));
            } else {
                self.bytes_in_band(buffer)?;
            }
            self.memoize(identity);
            self.keep(Parcel::Buffer(buffer.clone()));
        }
        Ok(())
    }

    #[inline]
    fn leaves_out(&self, bytes: &[u8]) -> bool {
        self.out_of_band.as_ref().is_some_and(|out_of_band| bytes.len() >= out_of_band.threshold)
    }

    fn next_buffer(&mut self, bytes: &[u8], owner: Option<&Buffer>) -> Result<(), Error> {
        if let Some(out_of_band) = &mut self.out_of_band {
            (out_of_band.place)(bytes, owner)?;
        }
        self.op(NEXT_BUFFER);
        if owner.is_none_or(Buffer::is_frozen) {
            self.op(READONLY_BUFFER);
        }
        Ok(())
    }

    pub(in crate::pickle) fn global(&mut self, module: &str, name: &str) -> Result<(), Error> {
        self.takes_any_buffer |=
            self.out_of_band.as_ref().is_some_and(|it| (it.views_its_buffer)(module, name));
        if self.protocol >= 4 {
            self.text(module.as_bytes())?;
            self.text(name.as_bytes())?;
            self.op(STACK_GLOBAL);
        } else if let Some((outer, inner)) = name.split_once('.') {
            // `GLOBAL` finds only what is at the top of a module.
            let attributes = inner.split('.');
            attributes.clone().try_for_each(|_| self.global("builtins", "getattr"))?;
            self.global(module, outer)?;
            for attribute in attributes {
                self.text(attribute.as_bytes())?;
                self.out.extend_from_slice(&[TUPLE2, REDUCE]);
            }
        } else if module.contains('\n') || name.contains('\n') {
            return Err(Error::data(format_args!("{module:?}.{name:?} is not a Python name")));
        } else {
            // Python 3 knows Python 2's names for these modules too.
            let module = match module {
                "builtins" if self.protocol == 2 => "__builtin__",
                "copyreg" if self.protocol == 2 => "copy_reg",
                module => module,
            };
            self.op(GLOBAL);
            for line in [module, name] {
                self.out.extend_from_slice(line.as_bytes());
                self.op(b'\n');
            }
        }
        Ok(())
    }

    /// Writes a call with the one argument that `argument` writes.
    pub(in crate::pickle) fn call(
        &mut self,
        module: &str,
        name: &str,
        argument: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.global(module, name)?;
        argument(self)?;
        self.out.extend_from_slice(&[TUPLE1, REDUCE]);
        Ok(())
    }

    /// Opens a tuple of `len` items, and returns the opcode that closes it.
    #[inline]
    pub(in crate::pickle) fn open_tuple(&mut self, len: usize) -> u8 {
        match len {
            0 => EMPTY_TUPLE,
            1 => TUPLE1,
            2 => TUPLE2,
            3 => TUPLE3,
            _ => {
                self.op(MARK);
                TUPLE
            }
        }
    }

    /// Remembers the value just written as `identity`.
    pub(in crate::pickle) fn memoize(&mut self, identity: Identity) {
        let indices = &mut self.memo.get_or_insert_default().indices;
        let index = indices.len() as u32;
        indices.insert(identity, index);
        match u8::try_from(index) {
            _ if self.protocol >= 4 => self.op(MEMOIZE),
            Ok(index) => self.op_with(BINPUT, [index]),
            Err(_) => self.op_with(LONG_BINPUT, index.to_le_bytes()),
        }
    }

    pub(in crate::pickle) fn knows(&self, identity: Identity) -> Option<u32> {
        self.memo.as_ref()?.indices.get(&identity).copied()
    }

    /// Writes a reference to `identity`, if it has been written before.
    pub(in crate::pickle) fn refer_to(&mut self, identity: Identity) -> bool {
        let Some(index) = self.knows(identity) else { return false };
        match u8::try_from(index) {
            Ok(index) => self.op_with(BINGET, [index]),
            Err(_) => self.op_with(LONG_BINGET, index.to_le_bytes()),
        }
        true
    }
}
