//! The end of a vector, for many small writes.
//!
//! Each write to a `&mut Vec<u8>` loads the vector's address, length, capacity and pointer, since
//! the last write might have changed any of them. Here it loads two pointers.

use std::ops::{Deref, DerefMut};

/// `vec`'s buffer is initialised up to `next`, and ends at `end`. Its own length lags behind, and
/// catches up when this is dropped.
pub(super) struct Output<'a> {
    vec: &'a mut Vec<u8>,
    next: *mut u8,
    end: *mut u8,
}

impl<'a> Output<'a> {
    #[inline(always)]
    pub(super) fn new(vec: &'a mut Vec<u8>) -> Self {
        let (next, end) = spare_room(vec);
        Self { vec, next, end }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.next.addr() - self.vec.as_ptr().addr()
    }

    #[inline(always)]
    pub(super) fn extend_from_slice(&mut self, bytes: &[u8]) {
        let mut next = self.next;
        // The sum cannot overflow: on Linux, each term is less than half of the address space.
        if next.addr() + bytes.len() > self.end.addr() {
            next = self.grow(bytes.len());
        }
        // SAFETY: there is room, and `bytes` cannot lie in a vector that we have borrowed.
        unsafe { next.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.next = next.wrapping_add(bytes.len());
    }

    #[cold]
    fn grow(&mut self, by: usize) -> *mut u8 {
        self.catch_up();
        self.vec.reserve(by);
        (self.next, self.end) = spare_room(self.vec);
        self.next
    }

    #[inline(always)]
    fn catch_up(&mut self) {
        let len = self.len();
        // SAFETY: this much is initialised.
        unsafe { self.vec.set_len(len) };
    }
}

#[inline(always)]
fn spare_room(vec: &mut Vec<u8>) -> (*mut u8, *mut u8) {
    let start = vec.as_mut_ptr();
    (start.wrapping_add(vec.len()), start.wrapping_add(vec.capacity()))
}

impl Deref for Output<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: this much is initialised.
        unsafe { std::slice::from_raw_parts(self.vec.as_ptr(), self.len()) }
    }
}

impl DerefMut for Output<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.vec.as_mut_ptr(), self.len()) }
    }
}

impl Drop for Output<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.catch_up();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_appends_as_a_vector_does_from_any_capacity() {
        for capacity in 0..40 {
            let mut vec = Vec::with_capacity(capacity);
            vec.resize(capacity / 2, 9);
            let mut expected = vec.clone();
            let mut output = Output::new(&mut vec);
            for len in 0..20 {
                let bytes = vec![len; len.into()];
                output.extend_from_slice(&bytes);
                expected.extend_from_slice(&bytes);
                assert_eq!(*output, expected);
            }
            (output[0], expected[0]) = (7, 7);
            drop(output);
            assert_eq!(vec, expected);
        }
    }
}
