//! One process's view of an arena: the file, its mappings, and typed access to the tables.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Zeroable;

use super::layout::{self, ALIGN, BlockHeader, Header, MAGIC, PIECES, Page, Preamble};
use super::member::Member;
use super::{Block, LAYOUT_VERSION, MemoryError, limit};
use crate::sys::limits;
use crate::sys::memfd::Memfd;
use crate::sys::mmap::Mapping;

pub(crate) struct Arena {
    pub(super) file: Memfd,
    pub(super) identity: (u64, u64),
    pub(super) layout: Preamble,
    pub(super) member: Member,
    /// For each chunk, a sign of when this process last entered it in its page table.
    pub(super) populated: Box<[AtomicU32]>,
    start: NonNull<u8>,
    _tables: Mapping,
    pieces: [Mapping; PIECES],
}

// SAFETY: `start` points into `_tables`, which holds only atomics, a mutex and constants.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    pub(super) fn create() -> Result<Self, MemoryError> {
        let limit = limit::initial()?;
        let allowed = limits::file_size();
        let room = allowed.min(limits::address_space());
        let layout = Preamble::new(limits::pid_namespace()?, limits::machine_memory()?, room);
        let needed = layout.heap_at();
        if needed > allowed {
            return Err(MemoryError::FileSize { requested: needed, needed, allowed });
        }
        let file = Memfd::create("pickling-queue")?;
        file.grow_to(needed)?;

        let arena = Self::map(file, layout)?;
        // SAFETY: zeros are a valid header, and nobody else has seen the file yet.
        let header = unsafe { arena.start.cast::<Header>().as_mut() };
        header.preamble = layout;
        *header.limit.get_mut() = limit;
        header.heap.lock.init();
        Ok(arena)
    }

    /// Maps an arena that another process made, if this one can share it.
    pub(super) fn open(file: &Memfd) -> Result<Self, MemoryError> {
        let mut layout = Preamble::zeroed();
        let read = file.read_at(bytemuck::bytes_of_mut(&mut layout), 0);
        let refusal = if read.is_err() || layout.magic != MAGIC {
            "the descriptor is not an arena".into()
        } else if layout.version != LAYOUT_VERSION {
            let theirs = layout.version;
            format!("it has layout {theirs}, and this build has {LAYOUT_VERSION}; use one release")
        } else if layout.pid_namespace != limits::pid_namespace()? {
            "it was made in another PID namespace, where locks cannot be shared safely".into()
        } else if file.len()? < layout.heap_at() {
            "the arena is cut short".into()
        } else {
            // A mapping of the caller's description would keep that description's locks alive.
            return Self::map(file.reopen()?, layout);
        };
        Err(MemoryError::Incompatible(refusal))
    }

    fn map(file: Memfd, layout: Preamble) -> Result<Self, MemoryError> {
        let tables = Mapping::new(0, layout.heap_at() as usize);
        Ok(Self {
            identity: file.identity()?,
            member: Member::new(layout.pages as usize),
            populated: bytemuck::zeroed_slice_box(layout.chunks() as usize),
            start: tables.get(&file)?,
            _tables: tables,
            pieces: std::array::from_fn(|index| {
                let piece = layout::piece(index);
                Mapping::new(layout.heap_at() + piece.start, (piece.end - piece.start) as usize)
            }),
            layout,
            file,
        })
    }

    #[inline]
    pub(super) fn header(&self) -> &Header {
        // SAFETY: the tables start with a header, and stay mapped as long as `self`.
        unsafe { self.start.cast().as_ref() }
    }

    pub(super) fn owners(&self) -> &[AtomicU64] {
        // SAFETY: the layout puts this table here.
        unsafe { self.table(self.layout.owners_at(), self.layout.pages) }
    }

    #[inline]
    pub(super) fn pages(&self) -> &[Page] {
        // SAFETY: the layout puts this table here.
        unsafe { self.table(self.layout.pages_at(), self.layout.pages) }
    }

    pub(super) fn chunks(&self) -> &[AtomicU32] {
        // SAFETY: the layout puts this table here.
        unsafe { self.table(self.layout.chunks_at(), self.layout.chunks()) }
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

    /// Where a place in the heap lies in this process. Its piece is mapped if it was not yet.
    #[inline]
    pub(crate) fn address(&self, offset: u64) -> Result<NonNull<u8>, MemoryError> {
        let index = layout::piece_of(offset);
        let start = self.pieces[index].get(&self.file)?;
        // SAFETY: `offset` lies in this piece, all of which is mapped.
        Ok(unsafe { start.add((offset - layout::piece(index).start) as usize) })
    }

    /// The header of a block, which the caller keeps from being freed by holding a lease on it or
    /// the arena's lock. Blocks are private to this crate, and come only from its own tables.
    #[inline]
    pub(super) fn block(&self, block: Block) -> Result<&BlockHeader, MemoryError> {
        let header = self.address(block - ALIGN)?;
        // SAFETY: a block's header is aligned, lies inside the file, and is made of atomics.
        Ok(unsafe { header.cast().as_ref() })
    }
}
