//! Finding where a pickle ends in a stream, without decoding it and without reading past its end.

use std::io::{self, BufRead, Read};

use super::opcode::{BINBYTES, BINBYTES8, BYTEARRAY8};
use super::ops::{Fault, Lexer, Op};
use crate::sys::private::NoMemory;

/// Why [`copy_opcodes`] returned.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "files"), allow(dead_code))]
pub(super) enum End {
    /// The pickle is whole.
    Stop,
    /// The caller asked for a pause.
    Paused,
    /// The last opcode that was copied is of a long run of bytes, none of which has been read.
    Run { code: u8, len: usize },
    /// The stream ended, or a byte is no opcode. Decoding what was copied says which.
    Lost,
}

/// Appends whole opcodes from `reader` to `pickle`.
///
/// `pauses_after` is shown each operation. A `bytes` or `bytearray` of `runs_from` bytes or more is
/// left to the caller instead.
pub(super) fn copy_opcodes(
    reader: &mut impl BufRead,
    pickle: &mut Vec<u8>,
    runs_from: Option<usize>,
    mut pauses_after: impl FnMut(Op<'_>) -> bool,
) -> io::Result<End> {
    // Where the first opcode starts that has not been copied whole.
    let (start, mut next) = (pickle.len(), pickle.len());
    loop {
        let copied = pickle.len();
        let buffer = match reader.fill_buf() {
            Ok([]) => return Ok(End::Lost),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            buffer => buffer?,
        };
        // The end may be near, so little is copied at first.
        let part = &buffer[..buffer.len().min((copied - start).clamp(256, 64 << 10))];
        pickle.try_reserve(part.len()).map_err(|_| NoMemory((copied + part.len()) as u64))?;
        pickle.extend_from_slice(part);

        let mut lexer = Lexer::new(pickle, next);
        let outcome = loop {
            next = lexer.position;
            let end = lexer.lex(
                false,
                #[cfg_attr(not(debug_assertions), inline(always))]
                |op| match op {
                    Op::Stop => Some(End::Stop),
                    op => pauses_after(op).then_some(End::Paused),
                },
            );
            match end {
                Ok(None) => {}
                Ok(Some(end)) => break Ok(end),
                Err(Fault::NoOpcode(_)) => break Ok(End::Lost),
                Err(Fault::OpenRun(len))
                    if runs_from.is_some_and(|from| len >= from as u64)
                        && matches!(pickle[next], BINBYTES | BINBYTES8 | BYTEARRAY8) =>
                {
                    break Ok(End::Run { code: pickle[next], len: len as usize });
                }
                Err(fault) => break Err(fault),
            }
        };
        let (position, left) = (lexer.position, lexer.rest().len());
        pickle.truncate(if outcome.is_ok() { position } else { pickle.len() });
        reader.consume(pickle.len() - copied);
        match outcome {
            Ok(end) => return Ok(end),
            Err(Fault::OpenRun(len)) => copy_bytes(reader, pickle, len as usize - left)?,
            Err(Fault::OpenLine) => reader.read_until(b'\n', pickle).map(drop)?,
            Err(_) => {}
        }
    }
}

/// A whole pickle, in which each out-of-band buffer has become a `bytearray` that lacks only its
/// bytes. With it come the offsets at which those belong. `lens` are the buffers' lengths.
#[cfg(feature = "files")]
pub(crate) fn with_buffers_in_band(
    pickle: &[u8],
    mut lens: impl Iterator<Item = usize>,
) -> Result<(Vec<u8>, Vec<usize>), super::Error> {
    let (mut out, mut holes) = (Vec::with_capacity(pickle.len()), Vec::new());
    let (mut lexer, mut copied) = (Lexer::new(pickle, 0), 0);
    while lexer.position < pickle.len() {
        let start = lexer.position;
        // A frame's length would be wrong, and frames may be left out.
        let op @ (Op::Frame | Op::Buffer { .. } | Op::ReadOnly) = lexer.read()? else {
            continue;
        };
        out.extend_from_slice(&pickle[copied..start]);
        copied = lexer.position;
        if let Op::Buffer { .. } = op {
            let len = lens.next().ok_or_else(super::Error::no_buffer)? as u64;
            out.extend([BYTEARRAY8].into_iter().chain(len.to_le_bytes()));
            holes.push(out.len());
        }
    }
    out.extend_from_slice(&pickle[copied..]);
    Ok((out, holes))
}

/// Appends `len` bytes, or as many as there are. Memory grows with those that really come.
pub(super) fn copy_bytes(
    reader: &mut impl Read,
    pickle: &mut Vec<u8>,
    len: usize,
) -> io::Result<()> {
    let wanted = pickle.len().saturating_add(len) as u64;
    reader.take(len as u64).read_to_end(pickle).map(drop).map_err(|error| match error.kind() {
        io::ErrorKind::OutOfMemory => NoMemory(wanted).into(),
        _ => error,
    })
}
