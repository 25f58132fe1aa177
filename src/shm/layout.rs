//! What lies where in the arena's file.
//!
//! ```text
//! | Header | owner of each page | pages of leases | last use of each chunk | heap ...
//! ```
//!
//! The heap holds blocks, each 64-byte aligned and preceded by a [`BlockHeader`], in a list sorted
//! by address. It is mapped in pieces that double in size, and no block straddles two.
//!
//! A new file is all zeros, and zero is the right first value of every field but the
//! [`Preamble`], the limit and the lock.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

use crate::sys::mmap::PAGE;
use crate::sys::mutex::RobustMutex;

pub(super) const MAGIC: [u8; 8] = *b"pq-arena";

/// Processes share memory only if they agree on this. It covers the queues in the arena too.
pub(crate) const LAYOUT_VERSION: u64 = 1;

/// The alignment of blocks, and the size of their headers.
pub(super) const ALIGN: u64 = 64;

/// The unit in which idle memory is tracked and given back.
pub(super) const CHUNK: u64 = 256 << 10;

pub(super) const LEASES_PER_PAGE: usize = 128;
const MAX_PAGES: u64 = 32 << 10;

const FIRST_PIECE: u64 = 32 << 20;
pub(super) const PIECES: usize = 24;

/// A block, named by where its data starts in the heap. Zero stands for none.
pub(crate) type Block = u64;

/// The start of the file. It never changes, and is checked before anything is mapped.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Preamble {
    pub magic: [u8; 8],
    pub version: u64,
    /// Robust locks name their holder by thread id, which means nothing in another namespace.
    pub pid_namespace: u64,
    /// The number of pages of leases.
    pub pages: u64,
    /// How far the heap can ever reach.
    pub span: u64,
}

impl Preamble {
    /// A layout for a machine with `memory` bytes, whose tables take a small part of `room`.
    pub(super) fn new(pid_namespace: u64, memory: u64, room: u64) -> Self {
        Self {
            magic: MAGIC,
            version: LAYOUT_VERSION,
            pid_namespace,
            pages: (room / 16 / size_of::<Page>() as u64).clamp(16, MAX_PAGES),
            // The rule against straddling can leave three quarters of the span unused.
            span: (memory.next_power_of_two() * 8).min(piece(PIECES - 1).end),
        }
    }

    pub(super) fn chunks(&self) -> u64 {
        self.span / CHUNK
    }

    pub(super) fn owners_at(&self) -> u64 {
        size_of::<Header>() as u64
    }

    pub(super) fn pages_at(&self) -> u64 {
        (self.owners_at() + self.pages * size_of::<AtomicU64>() as u64).next_multiple_of(ALIGN)
    }

    pub(super) fn chunks_at(&self) -> u64 {
        self.pages_at() + self.pages * size_of::<Page>() as u64
    }

    pub(super) fn heap_at(&self) -> u64 {
        (self.chunks_at() + self.chunks() * size_of::<AtomicU32>() as u64).next_multiple_of(PAGE)
    }
}

#[repr(C)]
pub(super) struct Header {
    pub preamble: Preamble,
    pub limit: AtomicU64,
    /// When, in coarse milliseconds, someone last looked for dead members and idle pages.
    pub tidied_at: AtomicU64,
    /// Set while an allocation sleeps for room; a futex.
    pub room_wanted: AtomicU32,
    pub leases: LeaseState,
    pub heap: HeapState,
}

/// What is changed without the lock.
#[repr(C, align(64))]
pub(super) struct LeaseState {
    /// Ticks when a collection begins.
    pub clock: AtomicU64,
    /// The clock when a fork last copied a process's leases.
    pub copied_at: AtomicU64,
    /// The last member id given out.
    pub last_member: AtomicU64,
    /// No page from this one on has ever had an owner.
    pub pages_used: AtomicU64,
    /// Work done since the last collection, in units of one lease scanned.
    pub debt: AtomicU64,
    /// The leases that the last collection scanned.
    pub cost: AtomicU64,
}

/// What is changed only under the lock. The list of blocks is the truth, and the rest is derived
/// from it by each collection.
#[repr(C, align(64))]
pub(super) struct HeapState {
    pub lock: RobustMutex,
    pub first: AtomicU64,
    /// The block after which the search for a gap goes on.
    pub rover: AtomicU64,
    /// The bytes in blocks, garbage included.
    pub in_use: AtomicU64,
    /// At most the length of the file, less the tables.
    pub top: AtomicU64,
    /// The chunks that may hold pages.
    pub warm_chunks: AtomicU64,
    /// Changes whenever pages are given back.
    pub trims: AtomicU32,
}

/// The leases of one member. Only it fills them, and it empties its own; a collection empties
/// those that were handed to a ticket, and those of the dead.
pub(super) type Page = [Entry; LEASES_PER_PAGE];

#[repr(C)]
pub(super) struct Entry {
    /// The block that is leased. The entry is free if there is none.
    pub block: AtomicU64,
    /// None if the page's owner is the holder; else the ledger that the holding ticket is in.
    pub ledger: AtomicU64,
    /// That ticket's number.
    pub ticket: AtomicU64,
}

#[repr(C, align(64))]
pub(super) struct BlockHeader {
    pub next: AtomicU64,
    /// The bytes asked for.
    pub len: AtomicU64,
    /// The clock when the block last gained a lease.
    pub leased_at: AtomicU64,
    /// A [`Kind`].
    pub kind: AtomicU32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Written by one holder, and shared only once it is frozen.
    Data,
    /// Any holder may write it at any time.
    Writable,
    /// Starts with a [`Ledger`](super::Ledger).
    Ledger,
}

/// The part of the heap that a block of `len` bytes takes, header and padding included.
pub(super) fn extent(block: Block, len: u64) -> Range<u64> {
    block - ALIGN..block + padded(len)
}

/// Never zero, so that a block's address lies in the same piece as its header.
pub(super) fn padded(len: u64) -> u64 {
    len.max(1).next_multiple_of(ALIGN)
}

#[inline]
pub(super) fn piece_of(offset: u64) -> usize {
    (u64::BITS - (offset / FIRST_PIECE).leading_zeros()) as usize
}

#[inline]
pub(super) fn piece(index: usize) -> Range<u64> {
    let end = FIRST_PIECE << index;
    if index == 0 { 0..end } else { end / 2..end }
}
