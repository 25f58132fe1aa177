//! POSIX shared memory that other programs open by name.

use std::io;

use shared_memory::{Shmem, ShmemConf, ShmemError};

use super::TensorError;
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

    pub(super) fn len(&self) -> usize {
        self.memory.len()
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

impl Segment {
    pub(super) fn create(name: &str, size: usize) -> Result<Self, TensorError> {
        let segment = Self::get(name, |conf| conf.size(size).create())?;
        // Otherwise a full `/dev/shm` would show as a bus error on some later write.
        memfd::reserve_named(segment.memory.get_os_id(), size as u64).map_err(failed(name))?;
        Ok(segment)
    }

    pub(super) fn open(name: &str) -> Result<Self, TensorError> {
        Self::get(name, ShmemConf::open)
    }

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
