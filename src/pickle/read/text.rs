//! The arguments of protocol 0, which are lines of text.

use std::str::FromStr;

use num_bigint::BigInt;

use crate::pickle::{Error, ErrorKind};

/// Reading decimal digits takes quadratic time. This is CPython's own limit on them.
const MAX_DIGITS: usize = 4300;

pub(super) fn number<T: FromStr>(line: &[u8]) -> Result<T, Error> {
    let number = str::from_utf8(line).ok().and_then(|text| text.trim().parse().ok());
    number.ok_or_else(|| {
        Error::damaged(format_args!(
            "\"{}\" is not a number",
            line[..line.len().min(40)].escape_ascii()
        ))
    })
}

/// An integer of any size, in little-endian two's complement.
pub(super) fn big_integer(line: &[u8]) -> Result<Vec<u8>, Error> {
    if line.strip_prefix(b"-").unwrap_or(line).len() > MAX_DIGITS {
        let message =
            format_args!("an integer has over {MAX_DIGITS} digits; save it with protocol 2");
        return Err(Error::new(ErrorKind::Limit, message));
    }
    Ok(number::<BigInt>(line)?.to_signed_bytes_le())
}

/// Appends the bytes of a Python 2 string literal to `out`.
pub(super) fn unquote(line: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
    let ([b'\'', rest @ .., b'\''] | [b'"', rest @ .., b'"']) = line else {
        return Err(Error::damaged("a string is not in quotes"));
    };
    let mut rest = rest;
    while let Some((&byte, after)) = rest.split_first() {
        let (byte, used) = match (byte, after) {
            (b'\\', []) => return Err(Error::damaged("a string ends in a backslash")),
            (b'\\', [b'x', digits @ ..]) => (hex(digits, 2)? as u8, 3),
            (b'\\', [b'0'..=b'7', ..]) => {
                let digits = after.iter().take(3).take_while(|digit| matches!(digit, b'0'..=b'7'));
                digits.fold((0u8, 0), |(value, n), digit| (value << 3 | (digit - b'0'), n + 1))
            }
            (b'\\', [escape, ..]) => match escape {
                b'\\' | b'\'' | b'"' => (*escape, 1),
                b'a' => (0x07, 1),
                b'b' => (0x08, 1),
                b't' => (b'\t', 1),
                b'n' => (b'\n', 1),
                b'v' => (0x0b, 1),
                b'f' => (0x0c, 1),
                b'r' => (b'\r', 1),
                _ => (b'\\', 0),
            },
            _ => (byte, 0),
        };
        out.push(byte);
        rest = &after[used..];
    }
    Ok(())
}

/// Appends `raw-unicode-escape` text to `out` as UTF-8.
pub(super) fn unescape_unicode(mut rest: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
    while !rest.is_empty() {
        let (point, used) = match rest {
            [b'\\', b'u', digits @ ..] => (hex(digits, 4)?, 6),
            [b'\\', b'U', digits @ ..] => (hex(digits, 8)?, 10),
            [b'\\', b'\\', ..] => {
                out.push(b'\\');
                (b'\\'.into(), 2)
            }
            _ => (rest[0].into(), 1),
        };
        match char::from_u32(point) {
            Some(letter) => out.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes()),
            // A lone surrogate, spelled as the binary protocols spell it.
            None if point <= 0xffff => {
                out.extend([0xed, 0x80 | (point >> 6) as u8 & 0x3f, 0x80 | point as u8 & 0x3f]);
            }
            None => return Err(Error::damaged(format_args!("U+{point:X} is not a character"))),
        }
        rest = &rest[used..];
    }
    Ok(())
}

fn hex(digits: &[u8], count: usize) -> Result<u32, Error> {
    let add = |value: u32, &digit: &u8| Some(value << 4 | char::from(digit).to_digit(16)?);
    let value = digits.get(..count).and_then(|digits| digits.iter().try_fold(0, add));
    value.ok_or_else(|| Error::damaged(format_args!("an escape needs {count} hexadecimal digits")))
}
