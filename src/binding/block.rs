//! Blocks of the arena, as plain memory.

use std::fmt;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::shm::{self, Arena, Isolated, Lease, MemoryError, WaitFor};
use crate::sys::mmap::CopyOnWrite;
use crate::sys::private::PrivateBytes;
use crate::sys::time::Deadline;
use crate::tensor::private_copy;

/// This process's hold on a block.
pub struct HeldBlock(pub(crate) Lease);

impl HeldBlock {
    /// A block in this process's own arena, with whatever was there before. All who come to hold
    /// it may write it if it is `shared`.
    pub fn new(len: usize, shared: bool, deadline: Deadline) -> Result<Self, MemoryError> {
        let block = shm::at_home(|arena| arena.allocate(len, WaitFor::Lock(deadline)))?;
        Ok(Self(if shared { block.share() } else { block.freeze() }))
    }

    pub(super) fn filled(
        arena: &Arc<Arena>,
        len: usize,
        deadline: Deadline,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Self, MemoryError> {
        let mut block = arena.allocate(len, WaitFor::Lock(deadline))?;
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

    /// Whether nobody else, in any process, holds it.
    pub fn is_sole(&self) -> bool {
        self.0.is_sole()
    }

    /// Another hold on the same block.
    pub fn duplicate(&self) -> Result<Self, MemoryError> {
        self.0.duplicate().map(Self)
    }

    /// For a block that nobody writes: a writable copy, whose pages are copied only as they are
    /// written if it is large.
    pub fn private_copy(&self) -> Result<OwnMemory, MemoryError> {
        /// Below this, a mapping costs more than a copy.
        const MAPPED_FROM: usize = 256 << 10;

        match (self.0.len() >= MAPPED_FROM).then(|| self.0.copy_on_write()) {
            Some(Ok(mapping)) => {
                Ok(OwnMemory(Own::CopyOnWrite { mapping, _source: self.0.duplicate()? }))
            }
            // A process may have only about 65,000 mappings.
            _ => private_copy(self.0.bytes()).map(Into::into),
        }
    }

    /// For a block that nobody else uses: its bytes as memory that a fork does not share.
    #[inline]
    pub fn into_own(self) -> Result<OwnMemory, MemoryError> {
        match Isolated::new(self.0) {
            Ok(isolated) => Ok(OwnMemory(Own::Isolated(isolated))),
            Err(lease) => private_copy(lease.bytes()).map(Into::into),
        }
    }
}

/// Writable memory that behaves as ordinary memory does across a fork.
pub struct OwnMemory(Own);

enum Own {
    Isolated(Isolated),
    CopyOnWrite { mapping: CopyOnWrite, _source: Lease },
    Heap(PrivateBytes),
}

impl OwnMemory {
    /// Its memory, which stays valid as long as `self`, and is aligned for any element.
    #[inline]
    pub fn memory(&self) -> *mut [u8] {
        match &self.0 {
            Own::Isolated(isolated) => isolated.memory(),
            Own::CopyOnWrite { mapping, .. } => mapping.memory(),
            Own::Heap(bytes) => bytes.memory(),
        }
    }

    /// For a block that other processes were given too, and that has not been written: a copy that
    /// costs memory only for the pages that are. There is none if this is such a copy already.
    pub fn private_view(&self) -> Result<Option<Self>, MemoryError> {
        let Own::Isolated(isolated) = &self.0 else { return Ok(None) };
        let (mapping, source) = (isolated.lease().copy_on_write()?, isolated.lease().duplicate()?);
        Ok(Some(Self(Own::CopyOnWrite { mapping, _source: source })))
    }
}

impl From<PrivateBytes> for OwnMemory {
    fn from(bytes: PrivateBytes) -> Self {
        Self(Own::Heap(bytes))
    }
}

/// A descriptor that keeps a queue, or blocks of one arena, alive on their way to another
/// process.
#[derive(Debug)]
pub struct Voucher(pub(super) shm::Voucher);

impl Voucher {
    /// One for the arena that `block` lies in.
    pub fn new(block: &HeldBlock) -> Result<Self, MemoryError> {
        shm::Voucher::new(&block.0).map(Self)
    }

    /// Takes one that has arrived.
    pub fn from_fd(fd: OwnedFd) -> Result<Self, MemoryError> {
        shm::Voucher::from_fd(fd).map(Self)
    }

    /// Its descriptor, unless the program has closed that.
    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        self.0.descriptor().get()
    }

    /// Makes it and its copies hold `block`, and gives the number to [`redeem`](Self::redeem) that
    /// by. There is none if the block lies in another arena.
    pub fn add(&self, block: &HeldBlock) -> Result<Option<u32>, MemoryError> {
        Ok(self.0.add(&block.0)?.then(|| block.0.block()))
    }

    /// A hold on one of its blocks.
    pub fn redeem(&self, number: u32) -> Result<HeldBlock, MemoryError> {
        self.0.redeem(number).map(HeldBlock)
    }
}

impl fmt::Debug for HeldBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HeldBlock({} bytes)", self.0.len())
    }
}

impl fmt::Debug for OwnMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OwnMemory({} bytes)", self.memory().len())
    }
}
