//! Tensors over POSIX shared memory that other programs open by name.

use std::io;

use shared_memory::{Shmem, ShmemConf, ShmemError};

use super::error::bad_shape;
use super::layout::Layout;
use super::{Element, SharedTensor, Storage, TensorError};
use crate::sys::{fork, memfd};

pub(super) struct Segment {
    memory: Shmem,
    generation: u32,
}

// SAFETY: `Shmem` is a descriptor and a mapping, which belong to the process and not to a thread.
unsafe impl Send for Segment {}
// SAFETY: as above, and `&Shmem` only reports them.
unsafe impl Sync for Segment {}

impl Segment {
    pub(super) fn as_ptr(&self) -> *mut u8 {
        self.memory.as_ptr()
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: it is mapped as long as `self`, and its writers have promised, as for any
        // `SharedTensor`, that nobody reads meanwhile.
        unsafe { self.memory.as_slice() }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if self.generation != fork::generation() {
            self.memory.set_owner(false); // The name is the parent's to remove.
        }
    }
}

impl SharedTensor {
    /// A tensor of zeros in a new segment, which Python opens with `SharedMemory(name)`.
    ///
    /// The name is removed when the last view in this process is dropped. Unlike the arena, a
    /// segment counts against `/dev/shm`, takes a descriptor, and is left behind by a kill. The
    /// tensor does not travel on a queue: send its name.
    pub fn create_named<T: Element>(name: &str, shape: &[usize]) -> Result<Self, TensorError> {
        let layout = Layout::row_major(T::DTYPE, shape)?;
        let size = layout.byte_len().max(1);
        let segment = Segment::get(name, |conf| conf.size(size).create())?;
        // Otherwise a full `/dev/shm` would show as a bus error on some later write.
        memfd::reserve_named(segment.memory.get_os_id(), size as u64).map_err(failed(name))?;
        Ok(Self { layout, storage: Storage::named(segment) })
    }

    /// A row-major tensor over the start of an existing segment, such as one that Python's
    /// `SharedMemory(create=True)` made. The name stays its creator's to remove.
    pub fn open_named<T: Element>(name: &str, shape: &[usize]) -> Result<Self, TensorError> {
        let layout = Layout::row_major(T::DTYPE, shape)?;
        let segment = Segment::get(name, ShmemConf::open)?;
        let (needed, size) = (layout.byte_len(), segment.memory.len());
        if needed > size {
            return Err(bad_shape!(
                "shape {shape:?} needs {needed} bytes, and {name:?} has {size}"
            ));
        }
        Ok(Self { layout, storage: Storage::named(segment) })
    }
}

impl Segment {
    fn get(
        name: &str,
        get: impl FnOnce(ShmemConf) -> Result<Shmem, ShmemError>,
    ) -> Result<Self, TensorError> {
        crate::shm::watch_forks();
        let conf = ShmemConf::new().os_id(format!("/{}", name.trim_start_matches('/')));
        let memory = get(conf).map_err(|error| match error {
            ShmemError::MappingIdExists => io::ErrorKind::AlreadyExists.into(),
            ShmemError::MapCreateFailed(code)
            | ShmemError::MapOpenFailed(code)
            | ShmemError::UnknownOsError(code) => io::Error::from_raw_os_error(code as i32),
            other => io::Error::other(other),
        });
        Ok(Self { memory: memory.map_err(failed(name))?, generation: fork::generation() })
    }
}

fn failed(name: &str) -> impl FnOnce(io::Error) -> TensorError {
    move |cause| TensorError::Segment { name: name.into(), cause }
}
