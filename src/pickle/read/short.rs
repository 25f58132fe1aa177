//! A check for UTF-8 that is quick on short runs of bytes. The standard library's is tuned for long
//! ones, and goes through the last few bytes singly.

/// As [`str::from_utf8`].
#[inline(always)]
pub(super) fn to_text(bytes: &[u8]) -> Option<&str> {
    if is_short_ascii(bytes) {
        // SAFETY: ASCII is UTF-8.
        return Some(unsafe { str::from_utf8_unchecked(bytes) });
    }
    str::from_utf8(bytes).ok()
}

#[inline(always)]
fn is_short_ascii(bytes: &[u8]) -> bool {
    /// Whether the first `N` bytes and the last `N` are ASCII, where `N` is at most eight.
    #[inline(always)]
    fn ends_are_ascii<const N: usize>(bytes: &[u8]) -> bool {
        let word = |chunk: &[u8]| {
            let mut word = [0; 8];
            word[..N].copy_from_slice(chunk);
            u64::from_le_bytes(word)
        };
        (word(&bytes[..N]) | word(&bytes[bytes.len() - N..])) & 0x8080_8080_8080_8080 == 0
    }
    match bytes.len() {
        4..=8 => ends_are_ascii::<4>(bytes),
        len @ 17..=32 => {
            ends_are_ascii::<8>(&bytes[..16]) & ends_are_ascii::<8>(&bytes[len - 16..])
        }
        2..=3 => ends_are_ascii::<2>(bytes),
        9..=16 => ends_are_ascii::<8>(bytes),
        1 => bytes[0].is_ascii(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_odd_byte_is_seen_at_every_place_of_every_length() {
        for len in 0..80 {
            let plain = vec![b'a'; len];
            assert_eq!(to_text(&plain), Some(&*"a".repeat(len)));
            for place in 0..len {
                let mut odd = plain.clone();
                odd[place] = 0x80;
                assert_eq!(to_text(&odd), None);
            }
        }
        assert_eq!(to_text("größer als acht".as_bytes()), Some("größer als acht"));
    }
}
