//! The bytes under a tensor: on the heap if few, in the arena if many.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::{Deserialize, Deserializer};

use super::{DType, TensorError, element};
use crate::pickle::{self, Buffer, Memory, ReducerError, scope};
use crate::shm::{self, Exclusive, Lease, MemoryError, WaitFor};
use crate::sys::private::PrivateBytes;
use crate::sys::time::Deadline;

/// From this many bytes, passing a handle is quicker than passing a copy.
pub const SHARED_FROM: usize = 8 << 10;

pub(super) const UNHURRIED: WaitFor = WaitFor::Lock(Deadline::Never);

/// Where large storage is put.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "files"), allow(dead_code, reason = "only Python's files choose"))]
pub(crate) enum Placement {
    /// In the arena.
    Arena,
    /// In the arena, whose lock is given a second each time.
    ArenaOrBusy,
    /// In ordinary memory.
    Private,
}

impl Placement {
    /// What an allocation of `len` bytes in the arena waits for, if that is where they go.
    #[inline]
    fn in_arena(self, len: usize, wait: WaitFor) -> Option<WaitFor> {
        match (len >= SHARED_FROM).then_some(self)? {
            Self::Arena => Some(wait),
            Self::ArenaOrBusy => Some(WaitFor::Lock(Deadline::Now)),
            Self::Private => None,
        }
    }
}

fn private_zeros(len: usize) -> Result<PrivateBytes, MemoryError> {
    PrivateBytes::zeroed(len).ok_or_else(|| MemoryError::out_of_memory(len as u64))
}

pub(crate) fn private_copy(bytes: &[u8]) -> Result<PrivateBytes, MemoryError> {
    let mut copy = private_zeros(bytes.len())?;
    copy.bytes_mut().copy_from_slice(bytes);
    Ok(copy)
}

/// Storage with one holder, who may write it.
pub(super) enum StorageMut {
    Heap(PrivateBytes),
    Arena(Exclusive),
}

impl StorageMut {
    /// `len` bytes, which are zeros on the heap and leftovers in the arena.
    pub(super) fn new(
        len: usize,
        placement: Placement,
        wait: WaitFor,
    ) -> Result<Self, MemoryError> {
        match placement.in_arena(len, wait) {
            Some(wait) => shm::at_home(|arena| arena.allocate(len, wait)).map(Self::Arena),
            None => private_zeros(len).map(Self::Heap),
        }
    }

    pub(super) fn copy_of(bytes: &[u8], placement: Placement) -> Result<Self, MemoryError> {
        let mut storage = Self::new(bytes.len(), placement, UNHURRIED)?;
        storage.bytes_mut().copy_from_slice(bytes);
        Ok(storage)
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(heap) => heap.bytes(),
            Self::Arena(block) => block.bytes(),
        }
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(heap) => heap.bytes_mut(),
            Self::Arena(block) => block.bytes_mut(),
        }
    }

    pub(super) fn freeze(self) -> Arc<Storage> {
        Storage::new(match self {
            Self::Heap(heap) => Backing::Heap(heap),
            Self::Arena(block) => Backing::Arena(block.freeze()),
        })
    }

    /// Makes it writable by every holder, which takes the arena whatever the size.
    pub(super) fn share(self) -> Result<Arc<Storage>, MemoryError> {
        self.into_writable_block().map(Storage::leased)
    }

    fn into_writable_block(self) -> Result<Lease, MemoryError> {
        let block = match self {
            Self::Arena(block) => block,
            Self::Heap(heap) => {
                let mut block =
                    shm::at_home(|arena| arena.allocate(heap.bytes().len(), UNHURRIED))?;
                block.bytes_mut().copy_from_slice(heap.bytes());
                block
            }
        };
        Ok(block.share())
    }
}

/// Storage with any number of holders. Either none of them writes it, or any may.
pub(crate) struct Storage {
    backing: Backing,
    /// Whether the storage has been found to hold only zeros and ones.
    holds_bools: AtomicBool,
}

enum Backing {
    Heap(PrivateBytes),
    Arena(Lease),
    #[cfg(feature = "named-segments")]
    Named(super::segment::Segment),
    /// Stands for what a forked child's parent may still be writing.
    Forked,
}

impl Storage {
    fn new(backing: Backing) -> Arc<Self> {
        Arc::new(Self { backing, holds_bools: AtomicBool::new(false) })
    }

    pub(crate) fn leased(lease: Lease) -> Arc<Self> {
        Self::new(Backing::Arena(lease))
    }

    /// `len` bytes, which `fill` writes.
    pub(crate) fn filled<E: From<MemoryError>>(
        len: usize,
        placement: Placement,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<Buffer, E> {
        let mut storage = StorageMut::new(len, placement, UNHURRIED)?;
        fill(storage.bytes_mut())?;
        Ok(Buffer::new(storage.freeze()))
    }

    /// Like that, a part at a time. Memory is taken only as the parts come, so a `len` that a
    /// damaged file has claimed costs nothing.
    #[cfg(feature = "files")]
    pub(crate) fn streamed<E: From<MemoryError>>(
        len: usize,
        placement: Placement,
        mut fill: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<Buffer, E> {
        /// Small enough to stay in the processor's cache, and a multiple of any element's size.
        const PART: usize = 512 << 10;

        let Some(wait) = placement.in_arena(len, UNHURRIED) else {
            return Self::filled(len, placement, |bytes| bytes.chunks_mut(PART).try_for_each(fill));
        };
        let mut block = shm::at_home(|arena| arena.reserve(len, wait))?;
        block.fill_in_parts(PART, &mut fill)?;
        Ok(Buffer::new(Self::leased(block.freeze())))
    }

    #[cfg(feature = "named-segments")]
    pub(super) fn named(segment: super::segment::Segment) -> Arc<Self> {
        Self::new(Backing::Named(segment))
    }

    pub(super) fn forked() -> Arc<Self> {
        Self::new(Backing::Forked)
    }

    /// The bytes, if this process may read them.
    #[inline]
    pub(super) fn readable(&self) -> Result<&[u8], TensorError> {
        if matches!(self.backing, Backing::Forked) {
            Err(TensorError::Forked)
        } else {
            Ok(self.bytes())
        }
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        match (self.lease(), other.lease()) {
            (Some(ours), Some(theirs)) => ours.as_ptr() == theirs.as_ptr(),
            _ => std::ptr::eq(self, other),
        }
    }

    pub(crate) fn lease(&self) -> Option<&Lease> {
        if let Backing::Arena(lease) = &self.backing { Some(lease) } else { None }
    }

    #[cfg(feature = "files")]
    pub(crate) fn copy_of(bytes: &[u8], placement: Placement) -> Result<Arc<Self>, MemoryError> {
        StorageMut::copy_of(bytes, placement).map(StorageMut::freeze)
    }

    /// The bytes as ordinary memory, copied unless they are that and have no other holder.
    #[cfg(feature = "files")]
    pub(crate) fn into_private(self: Arc<Self>) -> Result<PrivateBytes, MemoryError> {
        match self.thaw() {
            Ok(StorageMut::Heap(bytes)) => Ok(bytes),
            Ok(block) => private_copy(block.bytes()),
            Err(held) => private_copy(held.bytes()),
        }
    }

    /// The bytes as a block that all may write, copied unless they have no other holder.
    #[cfg(feature = "files")]
    pub(crate) fn into_writable_block(
        self: Arc<Self>,
        placement: Placement,
    ) -> Result<Lease, MemoryError> {
        self.thaw()
            .or_else(|held| StorageMut::copy_of(held.bytes(), placement))?
            .into_writable_block()
    }

    /// How many bytes there are, found without a look at them.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.lease().map_or_else(|| self.bytes().len(), Lease::len)
    }

    /// Where the bytes start. They may be written through it unless they are frozen.
    pub(super) fn as_ptr(&self) -> *mut u8 {
        match &self.backing {
            Backing::Arena(lease) => lease.as_ptr(),
            #[cfg(feature = "named-segments")]
            Backing::Named(segment) => segment.as_ptr(),
            _ => self.bytes().as_ptr().cast_mut(),
        }
    }

    /// Checks frozen bytes from outside, once however many views there are.
    pub(super) fn validate(&self, dtype: DType) -> Result<(), TensorError> {
        if dtype == DType::Bool && !self.holds_bools.load(Relaxed) {
            element::validate(dtype, self.bytes())?;
            self.holds_bools.store(true, Relaxed);
        }
        Ok(())
    }

    /// Takes the storage for writing, if nobody in any process holds it too.
    pub(super) fn thaw(self: Arc<Self>) -> Result<StorageMut, Arc<Self>> {
        match Arc::try_unwrap(self)?.backing {
            Backing::Heap(heap) => Ok(StorageMut::Heap(heap)),
            Backing::Arena(lease) => {
                lease.into_exclusive().map(StorageMut::Arena).map_err(Self::leased)
            }
            other => Err(Self::new(other)),
        }
    }
}

impl Memory for Storage {
    #[inline]
    fn bytes(&self) -> &[u8] {
        match &self.backing {
            Backing::Heap(heap) => heap.bytes(),
            Backing::Arena(lease) => lease.bytes(),
            #[cfg(feature = "named-segments")]
            Backing::Named(segment) => segment.bytes(),
            Backing::Forked => &[],
        }
    }

    fn is_frozen(&self) -> bool {
        match &self.backing {
            Backing::Heap(_) | Backing::Forked => true,
            Backing::Arena(lease) => !lease.is_writable(),
            #[cfg(feature = "named-segments")]
            Backing::Named(_) => false,
        }
    }
}

/// Storage as it comes out of a pickle.
///
/// A storage is recognised by the address of its bytes, the one thing that survives serde's
/// buffering. So a block in the arena is not copied, and views that shared a storage share one
/// again.
pub(super) struct Received(pub Arc<Storage>);

impl AsRef<[u8]> for Received {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl<'de> Deserialize<'de> for Received {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        pickle::deserialize_buffer(deserializer, |bytes| {
            if let Some(known) = scope::recall(bytes).and_then(|buffer| buffer.downcast()) {
                return Ok(Self(known));
            }
            scope::spend(bytes.len() as u64)?;
            let copy = StorageMut::copy_of(bytes, Placement::Arena)?.freeze();
            scope::remember(bytes, || Buffer::new(copy.clone()));
            Ok::<_, ReducerError>(Self(copy))
        })
    }
}
