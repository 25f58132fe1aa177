//! What one load or save may use, and who follows it.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::error::Result;
use crate::pickle::limits::Limits;
use crate::sys::watch::Watch;
use crate::tensor::Placement;

/// The environment of one load, save or fingerprint. All the threads that work on it share one.
pub(crate) struct Env {
    pub budget: Budget,
    pub limits: Limits,
    pub placement: Placement,
}

impl Default for Env {
    fn default() -> Self {
        Self::new(Placement::Arena, Watch::default())
    }
}

impl Env {
    /// With no limit on size, and the default one on depth.
    pub(crate) fn new(placement: Placement, watch: Watch) -> Self {
        let limits = Limits::new(None, u64::MAX, watch);
        Self { budget: Budget::new(u64::MAX), limits, placement }
    }

    /// The same placement and watch, with a fresh budget and fresh limits on values.
    pub(super) fn limited(&self, budget: u64, depth: Option<usize>, size: u64) -> Self {
        let limits = Limits::new(depth, size, self.watch().clone());
        Self { budget: Budget::new(budget), limits, placement: self.placement }
    }

    pub(super) fn watch(&self) -> &Watch {
        &self.limits.watch
    }
}

/// How many more bytes a file may turn into.
pub(crate) struct Budget {
    pub(super) limit: u64,
    left: AtomicU64,
}

pub(super) fn too_large(limit: u64) -> io::Error {
    let message =
        format!("it expands past the limit of {limit} bytes; raise max_size if that is right");
    io::Error::new(io::ErrorKind::FileTooLarge, message)
}

impl Budget {
    pub(super) fn new(limit: u64) -> Self {
        Self { limit, left: limit.into() }
    }

    pub(super) fn left(&self) -> u64 {
        self.left.load(Relaxed)
    }

    pub(super) fn spend(&self, bytes: u64) -> Result<()> {
        let spent = self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes));
        spent.map(drop).map_err(|_| too_large(self.limit).into())
    }

    /// Fails if so many bytes are more than is left.
    pub(super) fn allows(&self, bytes: u64) -> Result<()> {
        if bytes > self.left() { Err(too_large(self.limit).into()) } else { Ok(()) }
    }
}
