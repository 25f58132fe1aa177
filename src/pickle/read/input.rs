//! A position in the pickle's bytes.

use super::tape::Extent;
use crate::pickle::Error;

pub(in crate::pickle) struct Input<'a> {
    pub bytes: &'a [u8],
    pub position: usize,
    /// Whether lines end in CRLF, as in a protocol 0 file that was written or checked out as text.
    pub crlf: bool,
}

impl<'a> Input<'a> {
    #[inline]
    pub(in crate::pickle) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0, crlf: false }
    }

    #[inline]
    pub(in crate::pickle) fn rest(&self) -> &'a [u8] {
        &self.bytes[self.position..]
    }

    #[inline]
    pub(in crate::pickle) fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let array = self.bytes.get(self.position..self.position + N).and_then(|b| b.first_chunk());
        let array = *array.ok_or_else(|| Error::truncated("the input ends too soon"))?;
        self.position += N;
        Ok(array)
    }

    /// A little-endian number of `N` bytes.
    #[inline]
    pub(in crate::pickle) fn unsigned<const N: usize>(&mut self) -> Result<u64, Error> {
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(&self.array::<N>()?);
        Ok(u64::from_le_bytes(wide))
    }

    /// A length of `N` bytes, which is checked against the input.
    #[inline]
    pub(in crate::pickle) fn length<const N: usize>(&mut self) -> Result<usize, Error> {
        let len = self.unsigned::<N>()?;
        let left = self.bytes.len() - self.position;
        if len > left as u64 {
            return Err(too_long(len, left));
        }
        Ok(len as usize)
    }

    /// A length of `N` bytes, and as many bytes as it says.
    #[inline]
    pub(in crate::pickle) fn counted<const N: usize>(&mut self) -> Result<Extent, Error> {
        let len = self.length::<N>()?;
        self.position += len;
        Ok(Extent { start: self.position - len, end: self.position })
    }

    /// A line that cannot itself end in a carriage return.
    pub(in crate::pickle) fn line(&mut self) -> Result<Extent, Error> {
        let line = self.text_line()?;
        let stray = self.get(line).ends_with(b"\r");
        self.crlf |= stray;
        Ok(Extent { start: line.start, end: line.end - usize::from(stray) })
    }

    /// A line of text, in which old picklers left a carriage return as it was.
    pub(in crate::pickle) fn text_line(&mut self) -> Result<Extent, Error> {
        let (start, rest) = (self.position, self.rest());
        let len = rest.iter().position(|&byte| byte == b'\n');
        let len = len.ok_or_else(|| Error::truncated("a line has no end"))?;
        self.position += len + 1;
        // A string that is the whole pickle has only its memo opcode to show the line ends.
        let crlf = self.crlf || self.rest().starts_with(b"p0\r\n");
        let stray = crlf && rest[..len].ends_with(b"\r");
        Ok(Extent { start, end: start + len - usize::from(stray) })
    }

    #[inline]
    pub(in crate::pickle) fn get(&self, extent: Extent) -> &'a [u8] {
        &self.bytes[extent.start..extent.end]
    }
}

#[cold]
fn too_long(len: u64, left: usize) -> Error {
    Error::truncated(format_args!("a length of {len} bytes is more than the {left} that are left"))
}
