//! Blocks of the arena, as plain memory.

use std::fmt;
use std::sync::Arc;

use crate::shm::{self, Arena, Lease, MemoryError, Patience};
use crate::sys::mmap::CopyOnWrite;
use crate::sys::time::Deadline;

/// This process's hold on a block.
pub struct Block(pub(super) Lease);

impl Block {
    /// A block in this process's own arena, with whatever was there before. All who come to hold
    /// it may write it if it is `shared`.
    pub fn new(len: usize, shared: bool, deadline: Deadline) -> Result<Self, MemoryError> {
        let block = shm::home()?.allocate(len, Patience::Lock(deadline))?;
        Ok(Self(if shared { block.share() } else { block.freeze() }))
    }

    pub(super) fn filled(
        arena: &Arc<Arena>,
        len: usize,
        deadline: Deadline,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Self, MemoryError> {
        let mut block = arena.allocate(len, Patience::Lock(deadline))?;
        fill(block.bytes_mut());
        Ok(Self(block.freeze()))
    }

    /// Its memory, which stays valid as long as `self`, and is aligned for any element.
    #[inline]
    pub fn memory(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.0.as_ptr(), self.0.len())
    }

    /// Whether any holder may write it.
    pub fn is_shared(&self) -> bool {
        self.0.is_writable()
    }

    /// Whether nobody else, in any process, holds it. This may say no when a copy costs less than
    /// finding out.
    pub fn is_sole(&self) -> bool {
        self.0.is_sole()
    }

    /// Lets all who come to hold it write it. It is copied unless it [is sole](Self::is_sole).
    pub fn into_shared(self) -> Result<Self, MemoryError> {
        let block = self.0.into_exclusive().or_else(|held| {
            let mut copy = held.arena().allocate(held.len(), Patience::Lock(Deadline::Never))?;
            copy.bytes_mut().copy_from_slice(held.bytes());
            Ok::<_, MemoryError>(copy)
        })?;
        Ok(Self(block.share()))
    }

    /// Another hold on the same block.
    pub fn duplicate(&self) -> Result<Self, MemoryError> {
        self.0.duplicate().map(Self)
    }

    /// A copy for this process alone, which costs memory only for the pages that are written.
    pub fn private_view(&self) -> Result<PrivateView, MemoryError> {
        Ok(PrivateView { mapping: self.0.copy_on_write()?, _source: self.0.duplicate()? })
    }
}

/// See [`Block::private_view`].
pub struct PrivateView {
    mapping: CopyOnWrite,
    _source: Lease,
}

impl PrivateView {
    /// Its memory, which stays valid as long as `self`.
    pub fn memory(&self) -> *mut [u8] {
        self.mapping.memory()
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes)", self.0.len())
    }
}

impl fmt::Debug for PrivateView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PrivateView({} bytes)", self.memory().len())
    }
}
