//! Writable blocks that behave as ordinary memory does across a fork.
//!
//! A process may write a block that it has been given, and a child that it forks later must not see
//! that, nor the other way round. So such blocks are reached through a *window*: a second mapping
//! of a piece of the heap. Just before a fork, each window that is in use is *retired*: made
//! copy-on-write where it lies. Later blocks get a new window, and the old one goes with its last
//! block. Between forks, none of this costs a system call.

use std::io;
use std::sync::{Arc, Weak};

use super::layout::FIRST_PIECE;
use super::tuning::{WINDOWS, WINDOWS_FOR_SMALL};
use super::{Arena, Lease, pieces};
use crate::sys::limits;
use crate::sys::mmap::Detachable;

/// Below this size, a copy costs too little to be worth one more mapping when there are many.
const SMALL: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Windows {
    /// The windows that are still shared, with the piece that each shows.
    current: Vec<(usize, Arc<Detachable>)>,
    retired: Vec<Weak<Detachable>>,
}

impl Windows {
    /// Runs just before a fork. After an error, the child would share some of the blocks.
    pub(super) fn retire(&mut self) -> io::Result<()> {
        self.retired.retain(|window| window.strong_count() > 0);
        while let Some(at) = self.current.iter().position(|(_, it)| Arc::strong_count(it) > 1) {
            self.current[at].1.detach()?;
            self.retired.push(Arc::downgrade(&self.current.swap_remove(at).1));
        }
        Ok(())
    }

    fn onto(&mut self, arena: &Arena, index: usize, len: usize) -> Option<Arc<Detachable>> {
        let most = if len < SMALL { WINDOWS_FOR_SMALL.get() } else { WINDOWS.get() };
        if self.retired.len() >= most {
            self.retired.retain(|window| window.strong_count() > 0);
        }
        if self.retired.len() >= most {
            return None;
        }
        if let Some((_, window)) = self.current.iter().find(|(piece, _)| *piece == index) {
            return Some(window.clone());
        }
        let (piece, heap) = (pieces::piece(FIRST_PIECE, index), arena.at.heap);
        let len = (heap + piece.end).min(arena.layout.len) - (heap + piece.start);
        // Each window is mapped twice, and under `ulimit -v` the program needs the room more.
        let windows = (self.current.len() + self.retired.len() + 1) as u64;
        if len.saturating_mul(2 * windows) > limits::address_space() / 8 {
            return None;
        }
        let window = Arc::new(Detachable::new(&arena.file, heap + piece.start, len as usize).ok()?);
        self.current.push((index, window.clone()));
        Some(window)
    }
}

/// A block that no other process uses, at an address that a forked child does not share.
pub(crate) struct Isolated {
    window: Arc<Detachable>,
    offset: usize,
    lease: Lease,
}

impl Isolated {
    /// Gives the lease back if no window can be had, and the caller must make a copy.
    #[inline]
    pub(crate) fn new(lease: Lease) -> Result<Self, Lease> {
        let (arena, start) = (lease.arena(), lease.arena().start_of(lease.block()));
        let index = pieces::piece_of(FIRST_PIECE, start);
        let offset = (start - pieces::piece(FIRST_PIECE, index).start) as usize;
        match arena.with_local(|local| local.windows.onto(arena, index, lease.len())) {
            Some(window) => Ok(Self { window, offset, lease }),
            None => Err(lease),
        }
    }

    #[inline]
    pub(crate) fn memory(&self) -> *mut [u8] {
        let start = self.window.start().wrapping_add(self.offset);
        std::ptr::slice_from_raw_parts_mut(start, self.lease.len())
    }

    /// The block as it is in the arena, without what has been written since a fork.
    pub(crate) fn lease(&self) -> &Lease {
        &self.lease
    }
}

impl Drop for Isolated {
    #[inline]
    fn drop(&mut self) {
        if self.window.is_detached() {
            let size = super::cells::size_for(self.lease.len() as u64) as usize;
            self.window.discard(self.offset..self.offset + size);
        }
    }
}
