//! What a loader has decided about a stream.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::data::Rng;
use crate::data::random::Purpose;

/// Whether a stream is shuffled, with which seed, and which shard of it is wanted.
///
/// A loader makes one for each worker of each rank. A plan serves one pass over one stream, and its
/// clones belong to the same pass.
#[derive(Clone, Debug)]
pub struct Plan {
    seed: u64,
    epoch: u64,
    pub(super) shuffles: bool,
    index: usize,
    count: usize,
    pass: Arc<Pass>,
}

/// How the marks in one stream learn of each other.
#[derive(Debug, Default)]
struct Pass {
    /// Set while a shard mark asks for an item, so that all before it act for the whole stream.
    is_whole: AtomicBool,
    has_sharded: AtomicBool,
    streams: AtomicU64,
}

impl Plan {
    /// The whole stream, in its own order.
    pub fn new() -> Self {
        Self { seed: 0, epoch: 0, shuffles: false, index: 0, count: 1, pass: Arc::default() }
    }

    /// Sets what the random streams depend on.
    #[must_use]
    pub fn seeded(self, seed: u64, epoch: u64) -> Self {
        Self { seed, epoch, pass: Arc::default(), ..self }
    }

    /// Sets whether to shuffle where that is marked.
    #[must_use]
    pub fn shuffled(self, shuffles: bool) -> Self {
        Self { shuffles, pass: Arc::default(), ..self }
    }

    /// Asks for shard `index` of `count`. One that is not below `count` is empty.
    #[must_use]
    pub fn sharded(self, index: usize, count: usize) -> Self {
        Self { index, count: count.max(1), pass: Arc::default(), ..self }
    }

    /// The epoch.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// A random stream that no other shard, epoch or call has. Use it only after the shard mark.
    pub fn rng(&self) -> Rng {
        self.stream(Purpose::Author, self.next_stream(), true)
    }

    /// Which shard is wanted, and of how many, for a source that does its own sharding. Asking
    /// counts as a mark, so a loader does not shard the stream again.
    pub fn claim_shard(&self) -> (usize, usize) {
        self.pass.has_sharded.store(true, Relaxed);
        self.shard()
    }

    /// The shard as it is at this point of the stream.
    pub(super) fn shard(&self) -> (usize, usize) {
        if self.pass.is_whole.load(Relaxed) { (0, 1) } else { (self.index, self.count) }
    }

    pub(super) fn has_sharded(&self) -> bool {
        self.pass.has_sharded.load(Relaxed) && !self.pass.is_whole.load(Relaxed)
    }

    /// Runs `ask`, in which the stream is not sharded.
    pub(in crate::data) fn as_whole<T>(&self, ask: impl FnOnce() -> T) -> T {
        struct Restore<'a>(&'a AtomicBool, bool);

        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.store(self.1, Relaxed);
            }
        }

        let _restore = Restore(&self.pass.is_whole, self.pass.is_whole.swap(true, Relaxed));
        ask()
    }

    pub(super) fn next_stream(&self) -> u64 {
        self.pass.streams.fetch_add(1, Relaxed)
    }

    pub(super) fn stream(&self, purpose: Purpose, number: u64, is_own: bool) -> Rng {
        let shard = if is_own { self.index as u64 + 1 } else { 0 };
        Rng::of(self.seed, self.epoch, purpose, [number, shard])
    }
}

impl Default for Plan {
    fn default() -> Self {
        Self::new()
    }
}
