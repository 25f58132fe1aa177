//! One process's view of an arena: the file, its mappings, and typed access to the tables.

use std::io::ErrorKind;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Zeroable;

use super::holds::{BlockId, Record, TILE, Tables};
use super::layout::{
    FIRST_GROUPS, FIRST_PIECE, Group, Header, MAGIC, Member, Notices, Offsets, PAGE, Preamble,
};
use super::ledger::Ledger;
use super::member::Membership;
use super::runs::{LEAF, Runs, Totals};
use super::{LAYOUT_VERSION, MemoryError, limit, pieces};
use crate::sys::limits;
use crate::sys::memfd::Memfd;
use crate::sys::mmap;
use crate::sys::mmap::LazyMapping;

pub(crate) struct Arena {
    pub(super) file: Memfd,
    pub(super) layout: Preamble,
    pub(super) at: Offsets,
    /// The process that made it, if that is this one or an ancestor by `fork`.
    pub(super) creator: Option<u32>,
    pub(super) membership: Membership,
    /// For each leaf of the heap, a sign of when this process last entered it in its page table.
    pub(super) populated: Box<[AtomicU32]>,
    start: NonNull<u8>,
    _tables: LazyMapping,
    bits: Pieces,
    heap: Pieces,
}

// SAFETY: `start` points into `_tables`, which holds only atomics, a mutex and constants.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

/// A part of the file that is mapped as it is needed, in pieces that double in size.
struct Pieces {
    first: u64,
    mappings: Box<[LazyMapping]>,
}

impl Pieces {
    fn new(first: u64, start: u64, end: u64) -> Self {
        let pieces = (0..).map(|index| pieces::piece(first, index));
        let mappings = pieces.take_while(|piece| start + piece.start < end).map(|piece| {
            LazyMapping::new(
                start + piece.start,
                (piece.end.min(end - start) - piece.start) as usize,
            )
        });
        Self { first, mappings: mappings.collect() }
    }

    #[inline]
    fn address(&self, file: &Memfd, offset: u64) -> Result<NonNull<u8>, MemoryError> {
        if let Some(first) = self.mappings.first().filter(|first| offset < first.len() as u64)
            && let Some(start) = first.get_if_mapped()
        {
            // SAFETY: the place lies in this piece, all of which is mapped.
            return Ok(unsafe { start.add(offset as usize) });
        }
        self.address_in_any(file, offset)
    }

    fn address_in_any(&self, file: &Memfd, offset: u64) -> Result<NonNull<u8>, MemoryError> {
        let index = pieces::piece_of(self.first, offset);
        let within = offset - pieces::piece(self.first, index).start;
        let mapping = self.mappings.get(index).filter(|mapping| within < mapping.len() as u64);
        let mapping = mapping.ok_or_else(|| MemoryError::Os(ErrorKind::UnexpectedEof.into()))?;
        let start =
            mapping.get(file).map_err(|error| MemoryError::of_mapping(error, mapping.len()))?;
        // SAFETY: the place lies in this piece, all of which is mapped.
        Ok(unsafe { start.add(within as usize) })
    }
}

impl Arena {
    pub(super) fn create() -> Result<Self, MemoryError> {
        let (namespace, memory) = (limits::pid_namespace()?, limits::machine_memory()?);
        let layout = Preamble::new(namespace, memory, limits::file_size(), limits::address_space());
        Self::with_layout(layout)
    }

    pub(super) fn with_layout(layout: Preamble) -> Result<Self, MemoryError> {
        let (limit, needed) = (limit::initial_limit()?, layout.offsets().heap);
        if needed > layout.len {
            return Err(MemoryError::FileSize { requested: needed, needed, allowed: layout.len });
        }
        let mut arena = Self::map(Memfd::create("pickling-queue", layout.len)?, layout)?;
        arena.creator = Some(std::process::id());
        // SAFETY: zeros are a valid header, and nobody else has seen the file yet.
        let header = unsafe { arena.start.cast::<Header>().as_mut() };
        header.preamble = layout;
        *header.notices.0.limit.get_mut() = limit;
        header.heap.0.lock.init();
        // Block zero stands for none.
        arena.record_runs().take(0..1);
        Ok(arena)
    }

    /// Maps an arena that another process made, if this one can share it.
    pub(super) fn open(file: &Memfd) -> Result<Self, MemoryError> {
        let mut layout = Preamble::zeroed();
        let read = file.read_start(bytemuck::bytes_of_mut(&mut layout))?;
        let refusal = if read < size_of::<Preamble>() || layout.magic != MAGIC {
            "the descriptor is not an arena".into()
        } else if layout.version != LAYOUT_VERSION {
            let theirs = layout.version;
            format!("it has layout {theirs}, and this build has {LAYOUT_VERSION}; use one release")
        } else if layout.pid_namespace != limits::pid_namespace()? {
            "it was made in another PID namespace, where locks cannot be shared safely".into()
        } else if file.len()? < layout.len {
            "the arena is cut short".into()
        } else {
            // A mapping of the caller's description would keep that description's locks alive.
            return Self::map(file.reopen()?, layout);
        };
        Err(MemoryError::Incompatible(refusal))
    }

    fn map(file: Memfd, layout: Preamble) -> Result<Self, MemoryError> {
        let at = layout.offsets();
        let tables = LazyMapping::new(0, at.bits as usize);
        let too_large = |error| MemoryError::of_mapping(error, tables.len());
        Ok(Self {
            start: tables.get(&file).map_err(too_large)?,
            populated: bytemuck::try_zeroed_slice_box(layout.heap_leaves() as usize)
                .map_err(|()| too_large(ErrorKind::OutOfMemory.into()))?,
            _tables: tables,
            bits: Pieces::new(layout.first_bits(), at.bits, at.heap),
            heap: Pieces::new(FIRST_PIECE, at.heap, layout.len),
            membership: Membership::default(),
            creator: None,
            layout,
            at,
            file,
        })
    }

    /// Whether the program has left the arena's descriptor open.
    pub(super) fn is_intact(&self) -> bool {
        self.file.fd().is_ok()
    }

    #[inline]
    pub(super) fn header(&self) -> &Header {
        // SAFETY: the tables start with a header, and stay mapped as long as `self`.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline]
    pub(super) fn notices(&self) -> &Notices {
        &self.header().notices.0
    }

    pub(super) fn members(&self) -> &[Member] {
        // SAFETY: the layout puts this table here.
        unsafe { self.table(self.at.members, self.layout.members) }
    }

    /// A bit for each group that may have suspects.
    #[inline]
    pub(super) fn summary(&self) -> &[AtomicU64] {
        // SAFETY: the layout puts this table here.
        unsafe { self.table(self.at.summary, self.layout.groups().div_ceil(64)) }
    }

    #[inline]
    pub(super) fn groups(&self) -> &[Group] {
        // SAFETY: the layout puts this table here.
        unsafe { self.table(self.at.groups, self.layout.groups()) }
    }

    #[inline]
    pub(super) fn groups_used(&self) -> usize {
        self.notices().groups_used.load(Acquire) as usize
    }

    pub(super) fn record_runs(&self) -> Runs<'_> {
        let (leaves, totals) = (self.layout.groups(), &self.header().heap.0.records);
        // SAFETY: the layout puts these tables here.
        unsafe { self.runs(self.at.record_runs, FIRST_GROUPS as u64, leaves, totals) }
    }

    pub(super) fn page_runs(&self) -> Runs<'_> {
        let (leaves, totals) = (self.layout.heap_leaves(), &self.header().heap.0.pages);
        // SAFETY: the layout puts these tables here.
        let runs =
            unsafe { self.runs(self.at.page_runs, FIRST_PIECE / PAGE / LEAF, leaves, totals) };
        Runs { grain: mmap::page_size() / PAGE, ..runs }
    }

    /// # Safety
    ///
    /// The tables must hold `count` leaves, and twice as many nodes, at these offsets.
    unsafe fn runs<'a>(
        &'a self,
        at: (u64, u64),
        first: u64,
        count: u64,
        totals: &'a Totals,
    ) -> Runs<'a> {
        // SAFETY: the caller vouches for it.
        let leaves = unsafe { self.table(at.0, count) };
        // SAFETY: as above.
        let nodes = unsafe { self.table(at.1, 2 * count) };
        Runs { first, grain: 1, leaves, nodes, totals }
    }

    /// # Safety
    ///
    /// The tables must hold `len` values of `T` at `offset`, and `T` must be made of atomics.
    #[inline]
    unsafe fn table<T>(&self, offset: u64, len: u64) -> &[T] {
        let first = self.start.as_ptr().wrapping_add(offset as usize);
        // SAFETY: the caller vouches for the range, which stays mapped as long as `self`.
        unsafe { std::slice::from_raw_parts(first.cast(), len as usize) }
    }

    #[inline]
    pub(super) fn try_tile(
        &self,
        tile: usize,
        group: usize,
    ) -> Result<&[AtomicU64; TILE], MemoryError> {
        let offset =
            tile as u64 * self.layout.tile_size() + (group * size_of::<[u64; TILE]>()) as u64;
        // SAFETY: this part of the file is all atomics, and pieces end on whole lines of them.
        Ok(unsafe { self.bits.address(&self.file, offset)?.cast().as_ref() })
    }

    /// Where a place in the heap lies in this process. Its piece is mapped if it was not yet.
    #[inline]
    pub(crate) fn address(&self, offset: u64) -> Result<NonNull<u8>, MemoryError> {
        self.heap.address(&self.file, offset)
    }

    /// Where in the heap a block starts. The caller keeps it from being freed.
    #[inline]
    pub(crate) fn start_of(&self, block: BlockId) -> u64 {
        self.record(block).start.load(Relaxed)
    }

    /// The first word of a page of [cells](super::cells). The caller holds the arena's lock.
    pub(super) fn cells_in_use(&self, page: u64) -> Result<&AtomicU64, MemoryError> {
        // SAFETY: no block covers that word, and only the lock's holder touches it.
        Ok(unsafe { self.address(page * PAGE)?.cast().as_ref() })
    }

    /// The ledger in an anchor, which the caller keeps alive by a lease or the arena's lock.
    pub(super) fn ledger(&self, anchor: BlockId) -> Result<&Ledger<AtomicU64>, MemoryError> {
        // SAFETY: an anchor starts with a ledger, and is never reused without being freed.
        Ok(unsafe { self.address(self.start_of(anchor))?.cast().as_ref() })
    }
}

impl Tables for Arena {
    type Word = AtomicU64;

    #[inline]
    fn record(&self, block: BlockId) -> &Record<AtomicU64> {
        // SAFETY: the layout puts this table here.
        let records = unsafe { self.table(self.at.records, self.layout.blocks) };
        &records[block as usize]
    }

    #[inline]
    fn members_used(&self) -> usize {
        self.notices().members_used.load(Acquire) as usize
    }

    #[inline]
    fn tile(&self, tile: usize, group: usize) -> Option<&[AtomicU64; TILE]> {
        self.try_tile(tile, group).ok()
    }

    #[inline]
    fn forks(&self) -> &AtomicU64 {
        &self.notices().forks
    }
}
