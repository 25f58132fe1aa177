//! Random streams and orders. A saved [`State`](super::State) relies on them, so they never change.

use std::fmt;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

/// What a stream is for, so that no two purposes share one.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Order = 1,
    Sample = 2,
    Shuffle = 3,
    Author = 4,
    Sampler = 5,
}

/// A random stream that depends only on the loader's seed, the epoch, and the sample or shard.
///
/// With the feature `rand_core-0_9` it is an `RngCore`, and works with the `rand` crate.
#[derive(Clone)]
pub struct Rng(ChaCha8Rng);

impl Rng {
    /// A stream for calling a [`Dataset`](super::Dataset) without a loader.
    pub fn new(seed: u64) -> Self {
        Self::of(seed, 0, Purpose::Sample, [0, 0])
    }

    pub(super) fn of(seed: u64, epoch: u64, purpose: Purpose, [what, which]: [u64; 2]) -> Self {
        let key = [seed, epoch, purpose as u64, what].map(u64::to_le_bytes);
        let mut stream = ChaCha8Rng::from_seed(bytemuck::cast(key));
        stream.set_stream(which);
        Self(stream)
    }

    /// 64 random bits, such as to seed another generator with.
    pub fn bits(&mut self) -> u64 {
        self.0.next_u64()
    }

    /// A number from 0 up to, but not including, 1.
    pub fn uniform(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A number from 0 up to, but not including, `end`. It is 0 if `end` is.
    pub fn below(&mut self, end: usize) -> usize {
        // Favours no number by more than `end` parts in 2⁶⁴.
        ((u128::from(self.bits()) * end as u128) >> 64) as usize
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).rev().for_each(|last| items.swap(last, self.below(last + 1)));
    }
}

#[cfg(feature = "rand_core-0_9")]
impl RngCore for Rng {
    fn next_u32(&mut self) -> u32 {
        self.0.next_u32()
    }

    fn next_u64(&mut self) -> u64 {
        self.0.next_u64()
    }

    fn fill_bytes(&mut self, bytes: &mut [u8]) {
        self.0.fill_bytes(bytes);
    }
}

impl fmt::Debug for Rng {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rng").finish_non_exhaustive()
    }
}

/// A shuffled order of `0..len` that takes no memory, and in which any place can be looked up.
///
/// It is the swap-or-not shuffle. Each round pairs every number with its reflection about a pivot,
/// and a hash of the pair decides whether the two change places.
pub(super) struct Permutation {
    len: u64,
    /// Each round's pivot and salt.
    rounds: Vec<(u64, u64)>,
}

impl Permutation {
    pub(super) fn new(len: usize, seed: u64, epoch: u64) -> Self {
        let mut rng = Rng::of(seed, epoch, Purpose::Order, [0, 0]);
        // Each round halves the chance that a number has not moved, or two have moved together.
        let count = 32 + 4 * len.max(1).ilog2();
        let rounds = (0..count).map(|_| (rng.below(len) as u64, rng.bits())).collect();
        Self { len: len as u64, rounds }
    }

    /// Replaces each place with the number that stands there.
    pub(super) fn apply(&self, places: &mut [u64]) {
        for &(pivot, salt) in &self.rounds {
            for place in &mut *places {
                let mirror =
                    if pivot >= *place { pivot - *place } else { self.len - (*place - pivot) };
                let hash = (mirror.max(*place) ^ salt).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                let swaps = (hash ^ hash >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 63 == 1;
                *place = if swaps { mirror } else { *place };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::Permutation;

    fn order(len: u64, epoch: u64) -> Vec<u64> {
        let mut places: Vec<u64> = (0..len).collect();
        Permutation::new(len as usize, 7, epoch).apply(&mut places);
        places
    }

    #[test]
    fn every_number_appears_once() {
        for len in [0, 1, 2, 3, 64, 1000] {
            let mut numbers = order(len, 0);
            numbers.sort_unstable();
            assert!(numbers.into_iter().eq(0..len));
        }
    }

    #[test]
    fn all_orders_are_about_as_likely() {
        let mut counts = BTreeMap::<_, f64>::new();
        (0..12_000).for_each(|epoch| *counts.entry(order(5, epoch)).or_default() += 1.0);
        let chi_squared: f64 = counts.values().map(|count| (count - 100.0).powi(2) / 100.0).sum();
        // With 119 degrees of freedom, a fair shuffle passes 185 once in ten thousand seeds.
        assert!(counts.len() == 120 && chi_squared < 185.0, "{chi_squared}");
    }

    #[test]
    fn neighbours_end_up_as_far_apart_as_any_two() {
        let numbers = order(100_000, 0);
        let distance: u64 = numbers.windows(2).map(|pair| pair[0].abs_diff(pair[1])).sum();
        assert!((distance / 100_000).abs_diff(33_333) < 400, "{distance}");
    }
}
