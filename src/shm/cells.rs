//! Small blocks, several to a page.
//!
//! ```text
//! | a bit for each cell | cell 1 | cell 2 | ... | cell 63 |
//! ```
//!
//! Larger blocks take whole pages, so the two never share one, and a small block that lives long
//! pins no page but its own. New cells come from one *open* page.

use std::sync::atomic::Ordering::{Relaxed, Release};

use super::MemoryError;
use super::heap::Heap;
use super::layout::{ALIGN, PAGE};
use super::runs::{mask, runs_of};

/// The largest block of which a page holds two.
const LARGEST: u64 = (PAGE - ALIGN) / 2 / ALIGN * ALIGN;

/// The bytes that a block of `len` takes. It saturates.
#[inline]
pub(super) fn size_for(len: u64) -> u64 {
    let unit = if len <= LARGEST { ALIGN } else { PAGE };
    len.max(1).checked_next_multiple_of(unit).unwrap_or(u64::MAX)
}

#[inline]
pub(super) fn is_small(size: u64) -> bool {
    size <= LARGEST
}

fn bits(start: u64, size: u64) -> u64 {
    mask(start % PAGE / ALIGN..(start % PAGE + size) / ALIGN)
}

impl Heap<'_> {
    /// Where `size` bytes are free in the open page.
    pub(super) fn find_cells(&self, size: u64) -> Option<u64> {
        let page = self.state.open_page.load(Relaxed).checked_sub(1)?;
        let free = !(self.arena.cells_in_use(page).ok()?.load(Relaxed) | 1);
        let run = runs_of(free).find(|run| size <= (run.end - run.start) * ALIGN)?;
        Some(page * PAGE + run.start * ALIGN)
    }

    /// Readies a free page for cells, and gives the place of the first.
    pub(super) fn first_cell(&self, page: u64) -> Result<u64, MemoryError> {
        self.arena.cells_in_use(page)?.store(0, Release);
        Ok(page * PAGE + ALIGN)
    }

    pub(super) fn take_cells(&self, start: u64, size: u64) -> Result<(), MemoryError> {
        let page = start / PAGE;
        if self.arena.cells_in_use(page)?.fetch_or(bits(start, size), Release) == 0 {
            self.arena.page_runs().take(page..page + 1);
        }
        self.state.open_page.store(page + 1, Release);
        Ok(())
    }

    /// This call may be repeated, and may follow any part of [`take_cells`](Self::take_cells).
    pub(super) fn free_cells(&self, start: u64, size: u64, now: u64) -> Result<(), MemoryError> {
        let (page, bits) = (start / PAGE, bits(start, size));
        let left = self.arena.cells_in_use(page)?.fetch_and(!bits, Release) & !bits;
        if left == 0 {
            let _ = self.state.open_page.compare_exchange(page + 1, 0, Release, Relaxed);
            self.arena.page_runs().free(page..page + 1, now);
        } else if self.find_cells(size).is_none() {
            self.state.open_page.store(page + 1, Release);
        }
        Ok(())
    }
}
