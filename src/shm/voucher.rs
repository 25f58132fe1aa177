//! Descriptors that hold blocks, for a process that has no queue of their arena to get them on.
//!
//! A voucher is a description of the arena's file with a lock on one byte for each block. It holds
//! them until it is closed everywhere, wherever it has travelled.

use std::os::fd::{BorrowedFd, OwnedFd};

use super::holds::{BlockId, BlockKind, Holds};
use super::{Arena, Lease, MemoryError, registry};
use crate::sys::checked::Checked;
use crate::sys::memfd::Memfd;

/// Block zero's byte. No member's id gets this high.
const FIRST_BYTE: u64 = 1 << 62;

#[derive(Debug)]
pub(crate) struct Voucher(Memfd);

impl Voucher {
    pub(crate) fn new(lease: &Lease) -> Result<Self, MemoryError> {
        let voucher = Self(lease.arena().file.reopen()?);
        voucher.add(lease).map(|_| voucher)
    }

    /// Makes it hold another block too. Returns false if that lies in another arena.
    pub(crate) fn add(&self, lease: &Lease) -> Result<bool, MemoryError> {
        let is_same_arena = lease.arena().file.identity() == self.0.identity();
        if is_same_arena {
            self.0.lock_byte(FIRST_BYTE + u64::from(lease.block()))?;
            lease.arena().vouch(lease.block());
        }
        Ok(is_same_arena)
    }

    /// Undoes [`add`](Self::add), for this voucher's copies too.
    pub(crate) fn remove(&self, lease: &Lease) -> Result<(), MemoryError> {
        Ok(self.0.unlock_byte(FIRST_BYTE + u64::from(lease.block()))?)
    }

    pub(crate) fn from_fd(fd: OwnedFd) -> Result<Self, MemoryError> {
        Memfd::from_fd(fd).map(Self).ok_or_else(refusal)
    }

    pub(crate) fn descriptor(&self) -> &Checked {
        self.0.descriptor()
    }

    fn into_fd(self) -> OwnedFd {
        self.0.into_descriptor().into_inner()
    }

    /// The voucher's descriptor, and then copies of `others`.
    pub(crate) fn followed_by(
        self,
        others: Vec<BorrowedFd<'_>>,
    ) -> Result<Vec<OwnedFd>, MemoryError> {
        let copies = others.into_iter().map(|one| Ok(one.try_clone_to_owned()?));
        std::iter::once(Ok(self.into_fd())).chain(copies).collect()
    }

    fn last_added(&self) -> Result<u64, MemoryError> {
        Ok(self.0.locked_byte()?.wrapping_sub(FIRST_BYTE))
    }

    /// A lease on the anchor that it was made for.
    pub(super) fn redeem_anchor(&self) -> Result<Lease, MemoryError> {
        self.redeem_if(self.last_added()?, |kind| kind == BlockKind::Anchor)
    }

    /// A lease on the one frozen or writable block that it was made for.
    pub(crate) fn redeem_only(&self) -> Result<Lease, MemoryError> {
        self.redeem(self.last_added()?.try_into().map_err(|_| refusal())?)
    }

    /// A lease on one of the frozen or writable blocks that it holds.
    pub(crate) fn redeem(&self, block: BlockId) -> Result<Lease, MemoryError> {
        self.redeem_if(block.into(), |kind| matches!(kind, BlockKind::Data | BlockKind::Writable))
    }

    fn redeem_if(
        &self,
        number: u64,
        fits: impl Fn(BlockKind) -> bool,
    ) -> Result<Lease, MemoryError> {
        let (arena, block) = (registry::attach(&self.0)?, number as BlockId);
        let lease = (number < arena.layout.blocks).then(|| Lease::if_vouched(&arena, block));
        lease.transpose()?.flatten().filter(|_| fits(arena.state(block).kind())).ok_or_else(refusal)
    }
}

fn refusal() -> MemoryError {
    MemoryError::Incompatible("the descriptor is not a queue's, and holds no shared memory".into())
}

impl Arena {
    /// Asks the kernel. In doubt, it has.
    pub(super) fn has_voucher(&self, block: BlockId) -> bool {
        self.file.is_locked_elsewhere(FIRST_BYTE + u64::from(block))
    }
}
