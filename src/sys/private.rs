//! Ordinary memory, for bytes that no other process is to see.

use std::alloc::{self, Layout};
use std::io;
use std::ptr::NonNull;

use super::mmap::LARGEST_PAGE;

/// Enough for any element. Asked for more, the allocator would write every zero itself.
const ALIGN: usize = 16;
/// What the widest vector loads like, and from which size it is worth the padding.
const WIDE_ALIGN: usize = 64;
const WIDE_FROM: usize = 4 << 10;
/// From this size NumPy asks for huge pages too, which are several times quicker to fill.
const HUGE_FROM: usize = 4 << 20;

/// Bytes on the heap. Unlike a `Box`, it lends an address through which they may be written.
#[derive(Debug)]
pub struct PrivateBytes {
    allocation: NonNull<u8>,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the value owns its bytes as a `Box` would.
unsafe impl Send for PrivateBytes {}
// SAFETY: as above.
unsafe impl Sync for PrivateBytes {}

fn layout_for(len: usize) -> Option<Layout> {
    let padding = if len < WIDE_FROM { 0 } else { WIDE_ALIGN };
    Layout::from_size_align(len.max(ALIGN).checked_add(padding)?, ALIGN).ok()
}

impl PrivateBytes {
    /// `len` zeros, if there is room. Many of them take memory only as they are touched.
    pub(crate) fn zeroed(len: usize) -> Option<Self> {
        let layout = layout_for(len)?;
        // SAFETY: the layout's size is not zero.
        let allocation = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        if len >= HUGE_FROM {
            let lead = allocation.align_offset(LARGEST_PAGE as usize);
            let start = allocation.as_ptr().wrapping_add(lead).cast();
            // SAFETY: the range lies in the allocation, and this advice changes no contents.
            unsafe { libc::madvise(start, len - lead, libc::MADV_HUGEPAGE) };
        }
        let lead = if len < WIDE_FROM { 0 } else { allocation.align_offset(WIDE_ALIGN) };
        // SAFETY: the layout has this much padding.
        Some(Self { allocation, start: unsafe { allocation.add(lead) }, len })
    }

    /// The bytes' address. Whoever writes through it must see to it that nobody reads meanwhile.
    #[inline]
    pub fn memory(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start.as_ptr(), self.len)
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and live as long as `self`.
        unsafe { &*self.memory() }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed exclusively.
        unsafe { &mut *self.memory() }
    }
}

impl Drop for PrivateBytes {
    fn drop(&mut self) {
        let layout = layout_for(self.len).expect("it was allocated");
        // SAFETY: `zeroed` allocated it with this layout.
        unsafe { alloc::dealloc(self.allocation.as_ptr(), layout) };
    }
}

/// The cause inside an I/O error of the kind `OutOfMemory`: the bytes that could not be had.
#[derive(Debug, thiserror::Error)]
#[error("there is no memory for {0} bytes")]
pub(crate) struct NoMemory(pub u64);

impl From<NoMemory> for io::Error {
    fn from(cause: NoMemory) -> Self {
        Self::new(io::ErrorKind::OutOfMemory, cause)
    }
}

/// An empty vector with room for `len` bytes, where `Vec::with_capacity` would abort.
pub(crate) fn vec_with_room(len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| NoMemory(len as u64))?;
    Ok(bytes)
}
