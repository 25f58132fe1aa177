//! Checks on short runs of bytes, a word at a time. The standard library's are tuned for long ones,
//! and go through the last few bytes singly.

/// As [`str::from_utf8`].
#[inline]
pub(super) fn to_text(bytes: &[u8]) -> Option<&str> {
    if bytes.len() <= 64 && is_ascii(bytes) {
        // SAFETY: ASCII is UTF-8.
        return Some(unsafe { str::from_utf8_unchecked(bytes) });
    }
    str::from_utf8(bytes).ok()
}

#[inline]
fn is_ascii(bytes: &[u8]) -> bool {
    const HIGH_BITS: u64 = u64::from_ne_bytes([0x80; 8]);
    let Some(last) = bytes.last_chunk() else { return bytes.iter().all(u8::is_ascii) };
    let is_low = |word: &[u8; 8]| u64::from_ne_bytes(*word) & HIGH_BITS == 0;
    is_low(last) && bytes.as_chunks().0.iter().all(is_low)
}

/// As `==`.
#[inline(always)]
pub(super) fn are_equal(a: &[u8], b: &[u8]) -> bool {
    #[inline(always)]
    fn ends_match<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
    }
    a.len() == b.len()
        && match a.len() {
            4..=8 => ends_match::<4>(a, b),
            9..=16 => ends_match::<8>(a, b),
            2..=3 => ends_match::<2>(a, b),
            _ => a == b,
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
            assert!(are_equal(&plain, &plain.clone()) && !are_equal(&plain, &vec![b'a'; len + 1]));
            for place in 0..len {
                let mut odd = plain.clone();
                odd[place] = 0x80;
                assert_eq!(to_text(&odd), None);
                assert!(!are_equal(&plain, &odd));
            }
        }
        assert_eq!(to_text("größer als acht".as_bytes()), Some("größer als acht"));
    }
}
