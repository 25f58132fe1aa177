//! What lies where in the arena's file.
//!
//! ```text
//! | Header | members | summary of suspects | groups | records | free records | free pages |
//! | the members' bits ... | heap ...
//! ```
//!
//! The first line is mapped at once. The bits and the heap are mapped as they are needed, in
//! pieces that double in size, and no block straddles two.
//!
//! The file has its full length from the start, and takes memory only where it is touched. Zero is
//! the right first value of every field but the [`Preamble`], the limit and the lock.

use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};

use super::holds::{BLOCK_BITS, Record, TILE};
use super::rhythm::Rhythm;
use super::runs::{LEAF, Leaf, Node, Totals};
use super::tuning::{MAX_BLOCKS, MAX_MEMBERS};
use super::word::Line;
use crate::sys::mmap;
use crate::sys::mutex::RobustMutex;

pub(super) const MAGIC: [u8; 8] = *b"pq-arena";

/// Processes share memory only if they agree on this. It covers the queues in the arena too.
pub(crate) const LAYOUT_VERSION: u64 = 7;

/// The unit in which the heap is handed out. It is counted and given back in the kernel's pages.
pub(super) const PAGE: u64 = 4 << 10;

/// The alignment of every block.
pub(super) const ALIGN: u64 = 64;

pub(super) const FIRST_PIECE: u64 = 32 << 20;
const LARGEST_HEAP: u64 = 16 << 40;

/// The groups in the first piece of the records, whose memory is never given back.
pub(super) const FIRST_GROUPS: usize = 16;

const FEWEST_BLOCKS: u64 = FIRST_GROUPS as u64 * LEAF;
const FEWEST_MEMBERS: u64 = 128;

const _: () = assert!(MAX_BLOCKS.real <= 1 << BLOCK_BITS);

/// The start of the file. It never changes, and is checked before anything is mapped.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Preamble {
    pub magic: [u8; 8],
    pub version: u64,
    /// Robust locks name their holder by thread id, which means nothing in another namespace.
    pub pid_namespace: u64,
    /// How many blocks and members the tables have room for. Both are powers of two.
    pub blocks: u64,
    pub members: u64,
    /// The heap's bytes, if nothing limited the file. It is a power of two.
    pub span: u64,
    /// The file's length.
    pub len: u64,
}

/// Where each table starts in the file.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offsets {
    pub members: u64,
    pub summary: u64,
    pub groups: u64,
    pub records: u64,
    pub record_runs: (u64, u64),
    pub page_runs: (u64, u64),
    pub bits: u64,
    pub heap: u64,
}

impl Preamble {
    /// A layout for a machine with `memory` bytes, whose tables take a small part of what
    /// `ulimit -f` and `ulimit -v` allow.
    pub(super) fn new(pid_namespace: u64, memory: u64, file_size: u64, address_space: u64) -> Self {
        let room = file_size.min(address_space);
        // The rule against straddling can leave three quarters of the span unused.
        let span = memory.saturating_mul(8).min(room.saturating_mul(4));
        let mut layout = Self {
            magic: MAGIC,
            version: LAYOUT_VERSION,
            pid_namespace,
            blocks: MAX_BLOCKS.get(),
            members: MAX_MEMBERS.get(),
            span: span.clamp(FIRST_PIECE, LARGEST_HEAP).next_power_of_two(),
            len: 0,
        };
        while layout.offsets().heap > room / 8 && layout.blocks > FEWEST_BLOCKS {
            layout.blocks /= 2;
            layout.members = (layout.members / 2).max(FEWEST_MEMBERS);
        }
        layout.len = (layout.offsets().heap + layout.span).min(file_size / PAGE * PAGE);
        layout
    }

    #[inline]
    pub(super) fn groups(&self) -> u64 {
        self.blocks / LEAF
    }

    pub(super) fn heap_leaves(&self) -> u64 {
        self.span / PAGE / LEAF
    }

    /// The bytes of one tile of members. The spare line keeps the tiles' words for one group from
    /// competing for one set of the processor's cache.
    #[inline]
    pub(super) fn tile_size(&self) -> u64 {
        (self.groups() + 1) * size_of::<[AtomicU64; TILE]>() as u64
    }

    /// The first piece of the members' bits, which holds the first tiles.
    pub(super) fn first_bits(&self) -> u64 {
        (self.groups() * FEWEST_MEMBERS * size_of::<AtomicU64>() as u64).max(mmap::LARGEST_PAGE)
    }

    pub(super) fn offsets(&self) -> Offsets {
        let mut end = size_of::<Header>() as u64;
        let mut place = |count: u64, size: usize, align: u64| {
            let start = end.next_multiple_of(align);
            end = start + count * size as u64;
            start
        };
        let (groups, leaves) = (self.groups(), self.heap_leaves());
        Offsets {
            members: place(self.members, size_of::<Member>(), ALIGN),
            summary: place(groups.div_ceil(64), size_of::<AtomicU64>(), ALIGN),
            groups: place(groups, size_of::<Group>(), ALIGN),
            records: place(self.blocks, size_of::<Record<AtomicU64>>(), mmap::LARGEST_PAGE),
            record_runs: (
                place(groups, size_of::<Leaf>(), ALIGN),
                place(2 * groups, size_of::<Node>(), ALIGN),
            ),
            page_runs: (
                place(leaves, size_of::<Leaf>(), ALIGN),
                place(2 * leaves, size_of::<Node>(), ALIGN),
            ),
            bits: place(self.members / TILE as u64, self.tile_size() as usize, mmap::LARGEST_PAGE),
            heap: place(0, 0, mmap::LARGEST_PAGE),
        }
    }
}

#[repr(C)]
pub(super) struct Header {
    pub preamble: Preamble,
    pub notices: Line<Notices>,
    /// The last member id, and the last queue id, that was given out.
    pub last_member: AtomicU64,
    pub last_queue: AtomicU64,
    pub heap: Line<HeapState>,
}

/// What every call may read, and few write.
#[repr(C)]
pub(super) struct Notices {
    pub limit: AtomicU64,
    /// When housekeeping was last up to date, in coarse milliseconds, or zero if it is behind.
    pub tidied_at: AtomicU64,
    /// When a block was last allocated, to within a tick.
    pub allocated_at: AtomicU64,
    /// See [`Tables`](super::holds::Tables) for these two.
    pub forks: AtomicU64,
    pub members_used: AtomicU64,
    /// No group from this one on has ever had a block.
    pub groups_used: AtomicU64,
    /// Set while an allocation sleeps for room; a futex.
    pub room_wanted: AtomicU32,
    /// Changes whenever pages are given back.
    pub trims: AtomicU32,
    pub rhythm: Rhythm,
}

/// What is changed only under the lock.
#[repr(C)]
pub(super) struct HeapState {
    pub lock: RobustMutex,
    /// The block that is being made or freed, which the next holder finishes after a kill.
    pub changing: AtomicU64,
    /// How many blocks have been made.
    pub births: AtomicU64,
    /// One more than the number of the page that new cells are taken from, or zero.
    pub open_page: AtomicU64,
    pub records: Totals,
    pub pages: Totals,
    /// The sweeps that have been finished in the high half, and the next group in the low half.
    pub sweep: AtomicU64,
    /// Sweeping cannot wait until this many have been finished.
    pub sweeps_due: AtomicU64,
    /// The next member to be asked about.
    pub roll_call: AtomicU64,
    /// When the last tick was, in coarse milliseconds.
    pub ticked_at: AtomicU64,
    /// The leaves of the heap below this one have yet to be searched for idle pages.
    pub trim_below: AtomicU64,
}

#[repr(C)]
pub(super) struct Member {
    /// Zero if the place is free. No id is used twice.
    pub id: AtomicU64,
    /// Zero until the process has started.
    pub pid: AtomicU64,
    /// Zero unless it is known to be dead. Then its bits are gone once this many sweeps are over.
    pub gone_after: AtomicU64,
}

/// One bit for each of a group's blocks.
#[repr(C)]
pub(super) struct Group {
    pub suspects: AtomicU64,
    pub anchors: AtomicU64,
}

/// The tables' places in a sample arena.
#[cfg(test)]
pub(crate) fn describe_layout() -> String {
    let sample = Preamble { blocks: 1 << 15, members: 128, span: 1 << 34, ..Zeroable::zeroed() };
    let pieces = (FIRST_PIECE, FIRST_GROUPS, sample.first_bits(), sample.tile_size());
    format!("{:?} {pieces:?}", sample.offsets())
}
