//! The blocks that a log lies in.
//!
//! ```text
//! | first position | size | padding | ring of `size` words, a power of two ...
//! ```

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::shm::{Arena, BlockId, Lease, Mark, MemoryError, WaitFor};
use crate::sys::time::Deadline;

pub(super) const WORD: usize = size_of::<u64>();

/// The sizes of rings, in words. They double from the first up to the second.
const FIRST_RING: u64 = 4 << 10;
const LARGEST_RING: u64 = 128 << 10;
const SEGMENT_HEADER: usize = 8;

/// A ring of words, addressed by position in the log.
#[derive(Clone, Copy)]
pub(super) struct Ring<'a> {
    /// Where its segment starts in the arena's heap.
    place: u64,
    first: u64,
    words: &'a [AtomicU64],
}

impl<'a> Ring<'a> {
    /// # Safety
    ///
    /// `segment` must be a segment of `arena` that stays allocated for as long as the ring is used.
    #[inline(always)]
    pub(super) unsafe fn at(arena: &'a Arena, segment: BlockId) -> Result<Self, MemoryError> {
        let place = arena.start_of(segment);
        let start = arena.address(place)?.cast::<AtomicU64>().as_ptr();
        // SAFETY: a segment starts with these two words, which never change.
        let [first, size] = unsafe { &*start.cast::<[AtomicU64; 2]>() };
        let (ring, size) = (start.wrapping_add(SEGMENT_HEADER), size.load(Relaxed) as usize);
        // SAFETY: `new_segment` made it so. Knowing it spares each word a check of its bounds.
        unsafe { std::hint::assert_unchecked(size >= FIRST_RING as usize) };
        // SAFETY: `new_segment` made the block with room for a ring of this size.
        let words = unsafe { std::slice::from_raw_parts(ring, size) };
        Ok(Self { place, first: first.load(Relaxed), words })
    }

    #[inline]
    pub(super) fn word(self, position: u64) -> &'a AtomicU64 {
        &self.words[position as usize & (self.words.len() - 1)]
    }

    /// The `count` words from `position`, unless they wrap around.
    #[inline(always)]
    pub(super) fn in_one_piece(self, position: u64, count: usize) -> Option<&'a [AtomicU64]> {
        let start = position as usize & (self.words.len() - 1);
        self.words.get(start..)?.get(..count)
    }

    /// The `count` words from `position`, in two parts if they wrap around.
    #[inline]
    fn span(self, position: u64, count: usize) -> (&'a [AtomicU64], &'a [AtomicU64]) {
        let rest = &self.words[position as usize & (self.words.len() - 1)..];
        let before_end = count.min(rest.len());
        (&rest[..before_end], &self.words[..count - before_end])
    }

    #[inline]
    pub(super) fn has_room(self, tail: u64, read_up_to: u64, words: u64) -> bool {
        tail - read_up_to.max(self.first) + words <= self.words.len() as u64
    }

    /// Where a position lies in the arena's heap.
    #[inline]
    pub(super) fn offset(self, position: u64) -> u64 {
        self.place + ((SEGMENT_HEADER + (position as usize & (self.words.len() - 1))) * WORD) as u64
    }

    /// The size of the ring that takes over from this one, for a ticket of `words`.
    pub(super) fn next_size(self, words: u64) -> u64 {
        (2 * self.words.len() as u64).min(LARGEST_RING).max((2 * words).next_power_of_two())
    }

    /// Copies `bytes` into the words from `position` on.
    ///
    /// # Safety
    ///
    /// Nobody else may be using those words.
    #[inline]
    pub(super) unsafe fn write(self, position: u64, bytes: &[u8]) {
        let (front, back) = self.span(position, bytes.len().div_ceil(WORD));
        let (first, second) = bytes.split_at(bytes.len().min(size_of_val(front)));
        // SAFETY: the caller rules out others.
        unsafe { write(front, first) };
        if !back.is_empty() {
            // SAFETY: as above.
            unsafe { write(back, second) };
        }
    }

    /// Appends the bytes of `count` words from `position` on to `out`.
    ///
    /// # Safety
    ///
    /// Nobody may be writing those words.
    #[inline]
    pub(super) unsafe fn read(self, position: u64, count: usize, out: &mut Vec<u8>) {
        let (front, back) = self.span(position, count);
        let mut copy = |words: &[AtomicU64]| {
            // SAFETY: the caller rules out writers.
            out.extend_from_slice(unsafe {
                std::slice::from_raw_parts(words.as_ptr().cast(), size_of_val(words))
            });
        };
        copy(front);
        if !back.is_empty() {
            copy(back);
        }
    }
}

/// Copies `bytes` to the start of `words`.
///
/// # Safety
///
/// Nobody else may be using the words.
#[inline]
pub(super) unsafe fn write(words: &[AtomicU64], bytes: &[u8]) {
    assert!(bytes.len() <= size_of_val(words));
    let to = words.as_ptr().cast::<u8>().cast_mut();
    // SAFETY: they fit, and atomics may be written through a reference.
    unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
}

/// Fills `room` from the start of `words`.
///
/// # Safety
///
/// Nobody may be writing the words.
#[inline]
pub(super) unsafe fn read<'r>(words: &[AtomicU64], room: &'r mut [MaybeUninit<u8>]) -> &'r [u8] {
    assert!(room.len() <= size_of_val(words));
    let to = room.as_mut_ptr().cast::<u8>();
    // SAFETY: the words hold that much, and the caller rules out writers.
    unsafe { to.copy_from_nonoverlapping(words.as_ptr().cast(), room.len()) };
    // SAFETY: all of it has just been written.
    unsafe { std::slice::from_raw_parts(to, room.len()) }
}

/// A segment whose ring has `size` words, and takes over at `position`.
pub(super) fn new_segment(
    arena: &Arc<Arena>,
    position: u64,
    size: u64,
    deadline: Deadline,
) -> Result<Lease, MemoryError> {
    assert!(size >= FIRST_RING && size.is_power_of_two());
    let mut block =
        arena.allocate((SEGMENT_HEADER + size as usize) * WORD, WaitFor::Lock(deadline))?;
    block.bytes_mut()[..2 * WORD].copy_from_slice(bytemuck::bytes_of(&[position, size]));
    Ok(block.freeze())
}

/// The segment that a log starts in, and the mark of that start.
pub(super) fn first_segment(
    arena: &Arc<Arena>,
    deadline: Deadline,
) -> Result<(Lease, Mark), MemoryError> {
    let segment = new_segment(arena, 0, FIRST_RING, deadline)?;
    let mark = Mark { segment: segment.block(), ..Mark::default() };
    Ok((segment, mark))
}
