//! Why shared memory could not be had.

use std::{fmt, io};

/// Shared memory could not be allocated or attached.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MemoryError {
    /// The arena's limit would be passed.
    #[error(
        "cannot allocate {} of shared memory: {} of {} are in use; drop some tensors or raise the limit",
        Size(*requested), Size(*in_use), Size(*limit)
    )]
    #[non_exhaustive]
    Limit {
        /// The bytes asked for.
        requested: u64,
        /// The bytes that all processes hold.
        in_use: u64,
        /// The most that they may hold.
        limit: u64,
    },
    /// The arena's file cannot grow far enough.
    #[error(
        "cannot allocate {} of shared memory: the arena would need a file of {}, and {} is allowed; \
         raise `ulimit -f`",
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
        /// The size of the arena's table of leases.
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
    /// A system call failed.
    #[error("cannot set up shared memory: {0}")]
    Os(#[from] io::Error),
}

struct Size(u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = (self.0.max(1).ilog2() / 10) as usize;
        match ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][unit] {
            "B" => write!(f, "{} B", self.0),
            name => write!(f, "{:.1} {name}", self.0 as f64 / (1u64 << (10 * unit)) as f64),
        }
    }
}
