//! Why shared memory could not be had.

use std::{fmt, io};

use crate::sys::limits;

/// Shared memory could not be allocated or attached.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MemoryError {
    /// The arena's limit would be passed.
    #[error(
        "cannot allocate {} of shared memory: {} of {} are in use; drop some tensors or raise the limit, \
         with set_memory_limit or PICKLING_QUEUE_MEMORY_LIMIT{}{holders}",
        Size(*requested), Size(*in_use), Size(*limit),
        if holders.is_empty() { "" } else { ". The largest holders are " }
    )]
    #[non_exhaustive]
    Limit {
        /// The bytes asked for.
        requested: u64,
        /// The bytes that all processes hold.
        in_use: u64,
        /// The most that they may hold.
        limit: u64,
        /// The processes and queues that hold the most, in words.
        holders: String,
    },
    /// This process has too little address space left.
    #[error(
        "cannot map {} of memory: this process has mapped {}, and {} is allowed; raise `ulimit -v`",
        Size(*requested), Size(*in_use), Size(*allowed)
    )]
    #[non_exhaustive]
    AddressSpace {
        /// The bytes to be mapped. The arena is mapped in pieces, so this may be more than one block.
        requested: u64,
        /// The bytes that the process has mapped.
        in_use: u64,
        /// The most that it may map.
        allowed: u64,
    },
    /// The system would not give this process more memory of its own.
    #[error("cannot allocate {}: the system has no more memory for this process", Size(*requested))]
    #[non_exhaustive]
    OutOfMemory {
        /// The bytes asked for.
        requested: u64,
    },
    /// Too many processes use the arena at once.
    #[error(
        "{processes} processes share this memory already, which is the most that can; end some"
    )]
    #[non_exhaustive]
    Processes {
        /// The size of the arena's table of processes.
        processes: usize,
    },
    /// The arena's file is too short, because its creator's files were limited.
    #[error(
        "cannot allocate {} of shared memory: the arena would need a file of {}, and {} is allowed; \
         raise `ulimit -f` in the first process",
        Size(*requested), Size(*needed), Size(*allowed)
    )]
    #[non_exhaustive]
    FileSize {
        /// The bytes asked for.
        requested: u64,
        /// The size that the file would have.
        needed: u64,
        /// The size that it may have.
        allowed: u64,
    },
    /// Too many blocks are held or in flight at once.
    #[error("all {leases} shared-memory leases are taken; drop or receive some tensors")]
    #[non_exhaustive]
    Leases {
        /// The size of the arena's table of blocks.
        leases: usize,
    },
    /// The allocator's lock stayed held past the deadline.
    #[error("the shared-memory allocator stayed locked past the deadline; a peer may be stopped")]
    Busy,
    /// `PICKLING_QUEUE_MEMORY_LIMIT` holds something other than a size.
    #[error("PICKLING_QUEUE_MEMORY_LIMIT is {0:?}; write a size such as 4096, 512M or 2GiB")]
    BadLimit(String),
    /// Another process's arena cannot be used from this one.
    #[error("cannot attach to shared memory: {0}")]
    Incompatible(String),
    /// A broadcast takes no such subscriber: it has too many, or has dropped messages.
    #[error("cannot subscribe: {0}")]
    Subscription(String),
    /// A system call failed.
    #[error("cannot set up shared memory: {0}")]
    Os(#[from] io::Error),
}

impl MemoryError {
    /// A [`Limit`](Self::Limit) that does not name the holders yet.
    pub(super) fn limit(requested: u64, in_use: u64, limit: u64) -> Self {
        Self::Limit { requested, in_use, limit, holders: String::new() }
    }

    /// Why `requested` bytes could not be mapped or allocated.
    #[cold]
    pub(crate) fn out_of_memory(requested: u64) -> Self {
        let (in_use, allowed) =
            (limits::address_space_in_use().unwrap_or(0), limits::address_space());
        if in_use.saturating_add(requested) > allowed {
            Self::AddressSpace { requested, in_use, allowed }
        } else {
            Self::OutOfMemory { requested }
        }
    }

    #[cold]
    pub(super) fn of_mapping(error: io::Error, len: usize) -> Self {
        match error.kind() {
            io::ErrorKind::OutOfMemory => Self::out_of_memory(len as u64),
            _ => Self::Os(error),
        }
    }
}

/// A number of bytes, as people read them.
pub(super) struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = (self.0.max(1).ilog2() / 10) as usize;
        match ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][unit] {
            "B" => write!(f, "{} B", self.0),
            name => write!(f, "{:.1} {name}", self.0 as f64 / (1u64 << (10 * unit)) as f64),
        }
    }
}
