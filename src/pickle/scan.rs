//! Finding where a pickle ends in a stream, without decoding it and without reading past its end.

use std::io::{self, BufRead, Read};

use super::opcode::{self, Argument, STOP};
use crate::sys::private::NoMemory;

/// Why [`copy_opcodes`] returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    /// The pickle is whole.
    Stop,
    /// The caller asked for it.
    Paused,
    /// The stream ended, or a byte is no opcode. Decoding what was copied says which.
    Lost,
}

/// Appends whole opcodes from `reader` to `pickle`.
///
/// `pauses_after` is shown each opcode. If that has an argument of a fixed size, it may change it.
pub(super) fn copy_opcodes(
    reader: &mut impl BufRead,
    pickle: &mut Vec<u8>,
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
        pickle.extend_from_slice(&buffer[..buffer.len().min(256.max(copied - start))]);
        let end = skip_opcodes(pickle, &mut next, &mut pauses_after);
        if end.is_some() {
            pickle.truncate(next);
        }
        reader.consume(pickle.len() - copied);
        if let Some(end) = end {
            return Ok(end);
        }

        if let Some(missing) = next.checked_sub(pickle.len()) {
            // Memory grows with the bytes that really come, not with the length that was claimed.
            reader.take(missing as u64).read_to_end(pickle).map_err(|error| {
                match error.kind() {
                    io::ErrorKind::OutOfMemory => NoMemory(next as u64).into(),
                    _ => error,
                }
            })?;
        } else if matches!(opcode::argument(pickle[next]), Some(Argument::Lines(_))) {
            reader.read_until(b'\n', pickle)?;
        }
    }
}

/// Moves `next` over the opcodes whose length can be told. Returns nothing if more bytes are needed.
fn skip_opcodes(
    pickle: &mut [u8],
    next: &mut usize,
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
