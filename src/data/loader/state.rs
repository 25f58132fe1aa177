//! Where a loader is. This is a stored format: `tests/data/resume.rs` pins it.

use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// Where a loader is in an epoch. It is a few numbers, in any serde format.
///
/// With an indexed dataset it suits a loader with any number of workers, ranks or samples in a
/// batch, and is the same on all ranks after the same number of steps. A stream must go on with
/// the same three numbers. Where ranks do not keep in step, each must go on from its own state:
/// when batches come as completed, and when evaluating on a stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    version: u32,
    pub(super) seed: u64,
    pub(super) shuffle: bool,
    pub(super) epoch: u64,
    pub(super) progress: EpochProgress,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "Progress")] // As stored states have it, in formats that keep the names of enums.
#[serde(rename_all = "lowercase")]
pub(super) enum EpochProgress {
    Indexed {
        len: u64,
        /// The places in the epoch's order that are still to come, as sorted ranges.
        remaining: Vec<(u64, u64)>,
        only_for: Option<Sharding>,
    },
    Stream {
        /// For each worker, the batches that are behind it.
        taken: Vec<u64>,
        /// The worker whose turn is next.
        turn: usize,
        only_for: Option<Sharding>,
    },
    /// Progress that holds only for the stream or the sampler's order with this [`digest`]. It is
    /// a variant, and not a field, so that older states still read in formats with no names.
    Of { digest: u64, progress: Box<EpochProgress> },
    /// A stream's progress, with the [checksum](super::checksum) of what each of one rank's workers has
    /// given.
    Checked { rank: usize, sums: Vec<Option<u64>>, progress: Box<EpochProgress> },
}

impl EpochProgress {
    pub(super) fn of(self, digest: Option<u64>) -> Self {
        digest
            .into_iter()
            .fold(self, |progress, digest| Self::Of { digest, progress: progress.into() })
    }

    /// The digest that [`of`](Self::of) was given, and the progress without that or any checksums.
    pub(super) fn parts(&self) -> (Option<u64>, &Self) {
        match self {
            Self::Of { digest, progress } => (Some(*digest), progress.parts().1),
            Self::Checked { progress, .. } => progress.parts(),
            _ => (None, self),
        }
    }

    /// The checksum of a worker's batches, unless the state is another rank's or has none.
    pub(super) fn sum(&self, own_rank: usize, worker: usize) -> Option<u64> {
        match self {
            Self::Of { progress, .. } => progress.sum(own_rank, worker),
            Self::Checked { rank, sums, .. } if *rank == own_rank => *sums.get(worker)?,
            _ => None,
        }
    }
}

/// Tells one row of numbers from another. It is stored, so it never changes, and it has 52 bits, so
/// that it suits formats whose integers are floats.
pub(super) fn digest(numbers: impl Iterator<Item = u64>) -> u64 {
    let mix =
        |sum: u64, number: u64| (sum.rotate_left(29) ^ number).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    numbers.chain([0]).fold(1, mix) >> 12
}

/// What a state may be tied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "Seat")] // As stored states have it, in formats that keep the names of structs.
pub(super) struct Sharding {
    /// The one rank that the state suits, or `None` if any will do.
    pub rank: Option<usize>,
    pub ranks: usize,
    pub batch_size: usize,
}

impl Sharding {
    pub(super) fn check(self, rank: usize, ranks: usize, batch_size: usize) -> Result<(), String> {
        if (self.ranks, self.batch_size) != (ranks, batch_size) {
            let (theirs, size) = (self.ranks, self.batch_size);
            return Err(format!(
                "the state is for {theirs} ranks with batches of {size}, and this loader has \
                 {ranks} with batches of {batch_size}"
            ));
        }
        match self.rank {
            Some(own) if own != rank => {
                Err(format!("the state is rank {own}'s, and this is {rank}"))
            }
            _ => Ok(()),
        }
    }
}

impl State {
    pub(super) fn new(seed: u64, shuffle: bool, progress: EpochProgress) -> Self {
        Self { version: VERSION, seed, shuffle, epoch: 0, progress }
    }

    /// The epoch. If it was at its very end, going on with it yields nothing.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(super) fn check(&self) -> Result<(), String> {
        match self.version {
            VERSION => Ok(()),
            other => {
                Err(format!("the state has version {other}, and this release reads {VERSION}"))
            }
        }
    }
}
