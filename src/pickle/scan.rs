//! Finding where a pickle ends in a stream, without decoding it and without reading past its end.

use std::io::{self, BufRead, Read};

use super::opcode::{self, Argument, BINBYTES, BINBYTES8, BYTEARRAY8, STOP};
use crate::sys::private::NoMemory;

/// Why [`copy_opcodes`] returned.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "files"), allow(dead_code))]
pub(super) enum End {
    /// The pickle is whole.
    Stop,
    /// The caller asked for it.
    Paused,
    /// The last opcode that was copied is of a long run of bytes, none of which has been read.
    Run { code: u8, len: usize },
    /// The stream ended, or a byte is no opcode. Decoding what was copied says which.
    Lost,
}

/// Appends whole opcodes from `reader` to `pickle`.
///
/// `pauses_after` is shown each opcode. If that has an argument of a fixed size, it may change it.
/// A `bytes` or `bytearray` of `runs_from` bytes or more is left to the caller.
pub(super) fn copy_opcodes(
    reader: &mut impl BufRead,
    pickle: &mut Vec<u8>,
    runs_from: Option<usize>,
    mut pauses_after: impl FnMut(u8, &mut [u8]) -> bool,
) -> io::Result<End> {
    // Where the next opcode starts, which may be past what has been copied.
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
        let end = skip_opcodes(pickle, &mut next, runs_from, &mut pauses_after);
        if end.is_some() {
            pickle.truncate(next);
        }
        reader.consume(pickle.len() - copied);
        if let Some(end) = end {
            return Ok(end);
        }

        if let Some(missing) = next.checked_sub(pickle.len()) {
            copy_bytes(reader, pickle, missing)?;
        } else if matches!(opcode::argument(pickle[next]), Some(Argument::Lines(_))) {
            reader.read_until(b'\n', pickle)?;
        }
    }
}

/// A whole pickle, in which each out-of-band buffer has become a `bytearray` that lacks only its
/// bytes. With it come the offsets at which those belong. `lens` are the buffers' lengths.
#[cfg(feature = "files")]
pub(crate) fn with_buffers_in_band(
    mut pickle: &[u8],
    mut lens: impl Iterator<Item = usize>,
) -> Result<(Vec<u8>, Vec<usize>), super::Error> {
    use opcode::{FRAME, NEXT_BUFFER, READONLY_BUFFER};

    let (mut out, mut holes, mut last) = (Vec::with_capacity(pickle.len()), Vec::new(), STOP);
    while copy_opcodes(&mut pickle, &mut out, None, |code, _| {
        last = code;
        matches!(code, FRAME | NEXT_BUFFER | READONLY_BUFFER)
    })? == End::Paused
    {
        // A frame's length would be wrong, and frames may be left out.
        out.truncate(out.len() - if last == FRAME { 9 } else { 1 });
        if last == NEXT_BUFFER {
            let len = lens.next().ok_or_else(super::Error::no_buffer)? as u64;
            out.extend([BYTEARRAY8].into_iter().chain(len.to_le_bytes()));
            holes.push(out.len());
        }
    }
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

/// Moves `next` over the opcodes whose length can be told. Returns nothing if more bytes are needed.
fn skip_opcodes(
    pickle: &mut [u8],
    next: &mut usize,
    runs_from: Option<usize>,
    pauses_after: &mut impl FnMut(u8, &mut [u8]) -> bool,
) -> Option<End> {
    loop {
        let (&mut code, rest) = pickle.get_mut(*next..)?.split_first_mut()?;
        let (len, fixed) = match opcode::argument(code) {
            None => {
                *next += 1;
                return Some(End::Lost);
            }
            Some(Argument::Fixed(size)) => (size.into(), rest.get_mut(..size.into())?),
            Some(Argument::Counted(size)) => {
                let digits = rest.get(..size.into())?.iter().rev();
                let count = digits.fold(0, |count, &digit| count << 8 | usize::from(digit));
                if runs_from.is_some_and(|from| count >= from)
                    && matches!(code, BINBYTES | BINBYTES8 | BYTEARRAY8)
                {
                    *next += 1 + usize::from(size);
                    return Some(End::Run { code, len: count });
                }
                (count.saturating_add(size.into()), &mut [][..])
            }
            Some(Argument::Lines(lines)) => {
                let mut ends = rest.iter().enumerate().filter(|&(_, &byte)| byte == b'\n');
                (ends.nth(usize::from(lines) - 1)?.0 + 1, &mut [][..])
            }
        };
        *next = next.saturating_add(1).saturating_add(len);
        if code == STOP {
            return Some(End::Stop);
        }
        if pauses_after(code, fixed) {
            return Some(End::Paused);
        }
    }
}
