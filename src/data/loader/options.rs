//! What a loader's builder has settled, as both kinds of loader read it.

use super::state::Sharding;

#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub batch_size: usize,
    pub drop_last: bool,
    pub workers: usize,
    pub prefetch: usize,
    pub keeps_workers: bool,
    pub is_ordered: bool,
    pub skips: bool,
    pub is_evaluation: bool,
    pub cuts_long_shards: bool,
    pub rank: usize,
    pub ranks: usize,
}

impl Options {
    pub(super) fn in_flight(self) -> usize {
        self.workers.saturating_mul(self.prefetch)
    }

    /// Whether a rank that took a step fewer would leave the others waiting for it.
    pub(super) fn has_equal_steps(self) -> bool {
        self.ranks > 1 && !self.is_evaluation
    }

    pub(super) fn seat(self) -> Sharding {
        Sharding { rank: None, ranks: self.ranks, batch_size: self.batch_size }
    }

    pub(super) fn check(self, seat: Sharding) -> Result<(), String> {
        seat.check(self.rank, self.ranks, self.batch_size)
    }

    pub(super) fn local_shards(self) -> usize {
        self.workers.max(1)
    }

    pub(super) fn shards(self) -> usize {
        self.local_shards().saturating_mul(self.ranks)
    }
}
