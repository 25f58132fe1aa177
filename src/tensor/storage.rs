//! The bytes under a tensor: on the heap if few, in the arena if many.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::{Deserialize, Deserializer};

use super::{DType, TensorError, element};
use crate::pickle::{self, Buffer, Memory, ReducerError, scope};
use crate::shm::{self, Exclusive, Lease, MemoryError, Patience};
use crate::sys::time::Deadline;

/// From this many bytes, passing a handle is quicker than passing a copy.
pub const SHARED_FROM: usize = 8 << 10;

pub(super) const UNHURRIED: Patience = Patience::Lock(Deadline::Never);

/// Bytes on the heap, aligned for any element.
pub(super) struct Aligned {
    words: Box<[u128]>,
    len: usize,
}

impl Aligned {
    fn zeroed(len: usize) -> Self {
        Self { words: vec![0; len.div_ceil(size_of::<u128>())].into(), len }
    }

    fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

/// Storage with one holder, who may write it.
pub(super) enum StorageMut {
    Heap(Aligned),
    Arena(Exclusive),
}

impl StorageMut {
    /// `len` bytes, which are zeros on the heap and leftovers in the arena.
    pub(super) fn new(len: usize, patience: Patience) -> Result<Self, MemoryError> {
        if len < SHARED_FROM {
            return Ok(Self::Heap(Aligned::zeroed(len)));
        }
        shm::home()?.allocate(len, patience).map(Self::Arena)
    }

    pub(super) fn copy_of(bytes: &[u8]) -> Result<Self, MemoryError> {
        let mut storage = Self::new(bytes.len(), UNHURRIED)?;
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
            Self::Heap(heap) => &mut bytemuck::cast_slice_mut(&mut heap.words)[..heap.len],
            Self::Arena(block) => block.bytes_mut(),
        }
    }

    pub(super) fn freeze(self) -> Arc<Storage> {
        Storage::new(match self {
            Self::Heap(heap) => Place::Heap(heap),
            Self::Arena(block) => Place::Arena(block.freeze()),
        })
    }

    /// Makes it writable by every holder, which takes the arena whatever the size.
    pub(super) fn share(self) -> Result<Arc<Storage>, MemoryError> {
        let block = match self {
            Self::Arena(block) => block,
            Self::Heap(heap) => {
                let mut block = shm::home()?.allocate(heap.len, UNHURRIED)?;
                block.bytes_mut().copy_from_slice(heap.bytes());
                block
            }
        };
        Ok(Storage::leased(block.share()))
    }
}

/// Storage with any number of holders. Either none of them writes it, or any may.
pub(crate) struct Storage {
    place: Place,
    /// Whether it has been found to hold only zeros and ones.
    holds_bools: AtomicBool,
}

enum Place {
    Heap(Aligned),
    Arena(Lease),
    #[cfg(feature = "named-segments")]
    Named(super::segment::Segment),
    /// Stands for what a forked child's parent may still be writing.
    Forked,
}

impl Storage {
    fn new(place: Place) -> Arc<Self> {
        Arc::new(Self { place, holds_bools: AtomicBool::new(false) })
    }

    pub(crate) fn leased(lease: Lease) -> Arc<Self> {
        Self::new(Place::Arena(lease))
    }

    /// `len` bytes, which `fill` writes.
    #[cfg(feature = "files")]
    pub(crate) fn filled<E: From<MemoryError>>(
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<Buffer, E> {
        let mut storage = StorageMut::new(len, UNHURRIED)?;
        fill(storage.bytes_mut())?;
        Ok(Buffer::new(storage.freeze()))
    }

    /// Like that, a part at a time. Memory is taken only as the parts come, so a `len` that a
    /// damaged file has claimed costs nothing.
    #[cfg(feature = "files")]
    pub(crate) fn streamed<E: From<MemoryError>>(
        len: usize,
        mut fill: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<Buffer, E> {
        if len < SHARED_FROM {
            return Self::filled(len, fill);
        }
        let mut block = shm::home()?.reserve(len, UNHURRIED)?;
        block.fill_in_parts(&mut fill)?;
        Ok(Buffer::new(Self::leased(block.freeze())))
    }

    #[cfg(feature = "named-segments")]
    pub(super) fn named(segment: super::segment::Segment) -> Arc<Self> {
        Self::new(Place::Named(segment))
    }

    pub(super) fn forked() -> Arc<Self> {
        Self::new(Place::Forked)
    }

    /// The bytes, if this process may read them.
    #[inline]
    pub(super) fn readable(&self) -> Result<&[u8], TensorError> {
        if matches!(self.place, Place::Forked) {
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
        if let Place::Arena(lease) = &self.place { Some(lease) } else { None }
    }

    /// How many bytes there are, found without a look at them.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.lease().map_or_else(|| self.bytes().len(), Lease::len)
    }

    /// Where the bytes start. They may be written through it unless they are frozen.
    pub(super) fn as_ptr(&self) -> *mut u8 {
        match &self.place {
            Place::Arena(lease) => lease.as_ptr(),
            #[cfg(feature = "named-segments")]
            Place::Named(segment) => segment.as_ptr(),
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
        match Arc::try_unwrap(self)?.place {
            Place::Heap(heap) => Ok(StorageMut::Heap(heap)),
            Place::Arena(lease) => {
                lease.into_exclusive().map(StorageMut::Arena).map_err(Self::leased)
            }
            other => Err(Self::new(other)),
        }
    }
}

impl Memory for Storage {
    #[inline]
    fn bytes(&self) -> &[u8] {
        match &self.place {
            Place::Heap(heap) => heap.bytes(),
            Place::Arena(lease) => lease.bytes(),
            #[cfg(feature = "named-segments")]
            Place::Named(segment) => segment.bytes(),
            Place::Forked => &[],
        }
    }

    fn is_frozen(&self) -> bool {
        match &self.place {
            Place::Heap(_) | Place::Forked => true,
            Place::Arena(lease) => !lease.is_writable(),
            #[cfg(feature = "named-segments")]
            Place::Named(_) => false,
        }
    }
}

/// Storage as it comes out of a pickle.
///
/// It is recognised by the address of its bytes, the one thing that survives serde's buffering. So
/// a block in the arena is not copied, and views that shared a storage share one again.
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
            let copy = StorageMut::copy_of(bytes)?.freeze();
            scope::remember(bytes, || Buffer::new(copy.clone()));
            Ok::<_, ReducerError>(Self(copy))
        })
    }
}
