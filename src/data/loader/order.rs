//! Which sample stands at each place of an indexed epoch.

use serde::{Deserialize, Serialize};

use super::State;
use super::options::Options;
use super::state::digest;
use crate::data::random::{Permutation, Purpose};
use crate::data::{Draw, Rng, Sampler};
use crate::process::with_causes;

/// A sample, as one epoch has it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Pick(pub u64, u64);

impl Pick {
    /// The sample's random stream. A sample that a sampler draws twice has another each time.
    pub(super) fn rng(self, seed: u64, epoch: u64) -> Rng {
        Rng::of(seed, epoch, Purpose::Sample, [self.0, self.1])
    }
}

pub(super) enum Order {
    Plain,
    Shuffled(Permutation),
    Sampled { indices: Vec<usize>, digest: u64 },
}

impl Order {
    pub(super) fn new(
        sampler: Option<&dyn Sampler>,
        samples: usize,
        state: &State,
        options: Options,
    ) -> Result<Self, String> {
        let &State { seed, epoch, shuffle, .. } = state;
        let Some(sampler) = sampler else {
            return Ok(if shuffle {
                Self::Shuffled(Permutation::new(samples, seed, epoch))
            } else {
                Self::Plain
            });
        };
        let draw = Draw {
            epoch,
            samples,
            step: options.batch_size.saturating_mul(options.ranks),
            shuffle,
        };
        let indices = sampler.order(draw, &mut Rng::of(seed, epoch, Purpose::Sampler, [0, 0]));
        let indices =
            indices.map_err(|error| format!("the sampler failed: {}", with_causes(error)))?;
        let (given, promised) = (indices.len(), sampler.len(samples));
        if given != promised {
            return Err(format!("the sampler gave {given} indices, and its len is {promised}"));
        }
        if let Some(index) = indices.iter().find(|&&index| index >= samples) {
            return Err(format!(
                "the sampler gave the index {index}, and there are {samples} samples"
            ));
        }
        let digest = digest(indices.iter().map(|&index| index as u64));
        Ok(Self::Sampled { indices, digest })
    }

    /// What a state needs, besides its seed and its epoch, to be known to have this order.
    pub(super) fn digest(&self) -> Option<u64> {
        if let Self::Sampled { digest, .. } = self { Some(*digest) } else { None }
    }

    pub(super) fn picks(&self, mut places: Vec<u64>) -> Vec<Pick> {
        if let Self::Shuffled(permutation) = self {
            permutation.apply(&mut places);
        }
        let pick = |place: u64| match self {
            Self::Sampled { indices, .. } => Pick(indices[place as usize] as u64, place),
            _ => Pick(place, 0),
        };
        places.into_iter().map(pick).collect()
    }
}
