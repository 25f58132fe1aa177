//! Getting one message's large buffers into the arena.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::pickle::{self, Buffer};
use crate::shm::{Arena, Lease, MemoryError};
use crate::sys::time::Deadline;
use crate::tensor::Storage;

pub(super) struct Placer<'a> {
    arena: &'a Arc<Arena>,
    deadline: Deadline,
    pub leases: SmallVec<[Lease; 4]>,
    pub weight: u64,
    /// The lease for each owner met so far, by its address, which the clone keeps from reuse.
    placed: Option<BTreeMap<usize, (usize, Buffer)>>,
    /// Kept whole here, since an error that passes through serde is only text.
    pub failure: Option<MemoryError>,
}

impl<'a> Placer<'a> {
    #[inline]
    pub(super) fn new(arena: &'a Arc<Arena>, deadline: Deadline) -> Self {
        Self { arena, deadline, leases: SmallVec::new(), weight: 0, placed: None, failure: None }
    }

    pub(super) fn place(
        &mut self,
        bytes: &[u8],
        owner: Option<&Buffer>,
    ) -> Result<(), pickle::Error> {
        let placed = match owner {
            Some(owner) => self.share(owner),
            None => self.copy(bytes),
        };
        placed.map_err(|failure| pickle::Error::data(self.failure.insert(failure)))
    }

    fn share(&mut self, owner: &Buffer) -> Result<(), MemoryError> {
        let (address, placed) = (owner.as_ptr().addr(), self.placed.get_or_insert_default());
        if let Some(&(index, _)) = placed.get(&address) {
            self.leases.push(self.leases[index].duplicate()?);
            return Ok(());
        }
        placed.insert(address, (self.leases.len(), owner.clone()));
        let storage = owner.downcast::<Storage>();
        match storage.as_ref().and_then(|storage| storage.lease()) {
            Some(lease) if Arc::ptr_eq(lease.arena(), self.arena) => {
                self.keep(lease.duplicate()?);
                Ok(())
            }
            _ if owner.is_frozen() => self.copy(owner),
            _ => Err(MemoryError::Incompatible(
                "a SharedTensor travels only on queues of the arena that holds it; \
                 for a named segment, send the name"
                    .into(),
            )),
        }
    }

    pub(super) fn copy(&mut self, bytes: &[u8]) -> Result<(), MemoryError> {
        self.keep(self.arena.copy_in(bytes, self.deadline)?);
        Ok(())
    }

    fn keep(&mut self, lease: Lease) {
        self.weight += lease.len() as u64;
        self.leases.push(lease);
    }
}
