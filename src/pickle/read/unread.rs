//! What is left of a pickle that is known to end in `STOP`.
//!
//! That byte is never taken, so there is always an opcode to look at. Looking needs no check of
//! bounds, and moving on changes one pointer, where a slice would change a pointer and a length.

use std::marker::PhantomData;

use crate::pickle::opcode::STOP;

/// `next` and `stop` point into one `&'a [u8]`, `next <= stop`, and `stop` points to a `STOP`.
#[derive(Clone, Copy)]
pub(super) struct Unread<'a> {
    next: *const u8,
    stop: *const u8,
    input: PhantomData<&'a [u8]>,
}

impl<'a> Unread<'a> {
    /// Input that starts with a byte that is no opcode. It is always at the same place.
    pub(super) const UNREADABLE: Self = {
        static BYTES: [u8; 2] = [0, STOP];
        Self::new(&BYTES).unwrap()
    };

    #[inline]
    pub(super) const fn new(input: &'a [u8]) -> Option<Self> {
        let [before @ .., STOP] = input else { return None };
        let next = input.as_ptr();
        Some(Self { next, stop: next.wrapping_add(before.len()), input: PhantomData })
    }

    /// The next byte, which at the end is `STOP`.
    #[inline(always)]
    pub(super) fn peek(self) -> u8 {
        // SAFETY: `next` points into the input.
        unsafe { *self.next }
    }

    /// The bytes before the last.
    #[inline(always)]
    pub(super) fn before_stop(self) -> &'a [u8] {
        // SAFETY: they lie in the input.
        unsafe { std::slice::from_raw_parts(self.next, self.stop.addr() - self.next.addr()) }
    }

    #[inline(always)]
    pub(super) fn is_at(self, other: Self) -> bool {
        self.next == other.next
    }

    /// Takes the next byte if it is `code`, and that is not `STOP`.
    #[inline(always)]
    pub(super) fn skip(&mut self, code: u8) -> bool {
        let is_there = code != STOP && self.peek() == code;
        if is_there {
            self.next = self.next.wrapping_add(1);
        }
        is_there
    }

    /// The same for two bytes, both or neither.
    #[inline(always)]
    pub(super) fn skip_pair(&mut self, first: u8, second: u8) -> bool {
        let mut ahead = *self;
        let are_there = ahead.skip(first) && ahead.skip(second);
        if are_there {
            *self = ahead;
        }
        are_there
    }

    #[inline(always)]
    fn take(&mut self, len: u32) -> Option<&'a [u8]> {
        let (start, len) = (self.next, len as usize);
        // The sum cannot overflow, since Linux keeps the top of the address space for itself.
        let end = start.wrapping_add(len);
        if end > self.stop {
            return None;
        }
        self.next = end;
        // SAFETY: they lie in the input.
        Some(unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// Takes the next opcode, whatever it is, and gives the `N` bytes after it.
    #[inline(always)]
    pub(super) fn argument<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(1 + N as u32)?.last_chunk().copied()
    }

    /// Takes `code`, a length of one byte and that many bytes, all or nothing. Gives those bytes.
    #[inline(always)]
    pub(super) fn short_run(&mut self, code: u8) -> Option<&'a [u8]> {
        let mut ahead = *self;
        let len = ahead.skip(code).then(|| ahead.peek())?;
        self.take(2 + u32::from(len))?.get(2..)
    }

    /// The same with a length of four bytes. It also gives what is left after them.
    #[cold]
    #[inline(never)]
    pub(super) fn long_run(mut self, code: u8) -> Option<(&'a [u8], Self)> {
        let len = (self.peek() == code).then(|| self.argument())??;
        Some((self.take(u32::from_le_bytes(len))?, self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_moves_past_the_last_byte() {
        assert!(Unread::new(b"").is_none() && Unread::new(b"N.N").is_none());
        let mut unread = Unread::new(b"K.ab.").unwrap();
        assert_eq!((unread.argument::<4>(), unread.argument()), (None, Some([STOP])));
        assert_eq!((unread.take(3), unread.take(u32::MAX)), (None, None));
        assert_eq!(unread.short_run(b'a'), None);
        assert!(!unread.skip_pair(b'a', b'a'));
        assert!(!unread.skip(b'b') && unread.skip(b'a'));
        assert!(!unread.skip_pair(b'b', STOP));
        assert_eq!(unread.take(1), Some(&b"b"[..]));
        assert!(!unread.skip(STOP) && unread.argument::<0>().is_none());
        assert_eq!((unread.peek(), unread.before_stop()), (STOP, &[][..]));
    }
}
