//! Tensors over a named [`Segment`].

use super::error::bad_shape;
use super::layout::Layout;
use super::segment::Segment;
use super::{Element, SharedTensor, Storage, TensorError};

impl SharedTensor {
    /// A tensor of zeros in a new segment, which Python opens with `SharedMemory(name)`.
    ///
    /// The name is removed when the last view in this process is dropped. Unlike the arena, a
    /// segment counts against `/dev/shm`, takes a descriptor, and is left behind by a kill. The
    /// tensor does not travel on a queue: send its name.
    pub fn create_named<T: Element>(name: &str, shape: &[usize]) -> Result<Self, TensorError> {
        let layout = Layout::row_major(T::DTYPE, shape)?;
        let segment = Segment::create(name, layout.byte_len().max(1))?;
        Ok(Self { layout, storage: Storage::named(segment) })
    }

    /// A row-major tensor over the start of an existing segment, such as one that Python's
    /// `SharedMemory(create=True)` made. The name stays its creator's to remove.
    pub fn open_named<T: Element>(name: &str, shape: &[usize]) -> Result<Self, TensorError> {
        let layout = Layout::row_major(T::DTYPE, shape)?;
        let segment = Segment::open(name)?;
        let (needed, size) = (layout.byte_len(), segment.len());
        if needed > size {
            return Err(bad_shape!(
                "shape {shape:?} needs {needed} bytes, and {name:?} has {size}"
            ));
        }
        Ok(Self { layout, storage: Storage::named(segment) })
    }
}
