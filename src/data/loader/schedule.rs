//! Which places of an epoch's order a rank takes at each step.
//!
//! The remaining places are dealt out like cards: step by step, and within a step to each rank in
//! turn. So whatever the number of ranks, what is left after any step is simply the rest.

use std::collections::BTreeSet;
use std::ops::Range;

use super::options::Options;

pub(super) struct Schedule {
    remaining: Vec<(u64, u64)>,
    total: u64,
    len: u64,
    options: Options,
}

impl Schedule {
    pub(super) fn new(len: u64, remaining: Vec<(u64, u64)>, options: Options) -> Self {
        Self {
            total: remaining.iter().map(|(start, end)| end - start).sum(),
            remaining,
            len,
            options,
        }
    }

    /// The cards that all ranks take in one step.
    fn stride(&self) -> u64 {
        (self.options.batch_size as u64).saturating_mul(self.options.ranks as u64)
    }

    /// How many cards this rank gets.
    fn hand(&self) -> u64 {
        let Options { rank, ranks, drop_last, is_evaluation, .. } = self.options;
        match (is_evaluation, drop_last) {
            (true, _) => self.total.saturating_sub(rank as u64).div_ceil(ranks as u64),
            (false, true) => self.total / ranks as u64,
            (false, false) => self.total.div_ceil(ranks as u64),
        }
    }

    pub(super) fn steps(&self) -> u64 {
        let (hand, size) = (self.hand(), self.options.batch_size as u64);
        if self.options.drop_last { hand / size } else { hand.div_ceil(size) }
    }

    fn cards(&self, step: u64) -> impl Iterator<Item = u64> {
        let Options { rank, ranks, batch_size, .. } = self.options;
        let first = step * batch_size as u64;
        let own = first..self.hand().min(first.saturating_add(batch_size as u64));
        own.map(move |card| card * ranks as u64 + rank as u64)
    }

    pub(super) fn places(&self, step: u64) -> Vec<u64> {
        self.cards(step).map(|card| self.place(card)).collect()
    }

    /// How many of those places come a second time.
    pub(super) fn repeats(&self, step: u64) -> usize {
        self.cards(step).filter(|&card| card >= self.total).count()
    }

    /// Beyond the last card, the order starts again, so that no rank is left short.
    fn place(&self, mut card: u64) -> u64 {
        for (start, end) in &self.remaining {
            match card.checked_sub(end - start) {
                Some(beyond) => card = beyond,
                None => return start + card,
            }
        }
        card % self.len
    }

    /// What remains once the first `steps` are done, and also those in `ahead`.
    pub(super) fn remaining_after(&self, steps: u64, ahead: &BTreeSet<u64>) -> Vec<(u64, u64)> {
        let card = |step: u64| step.saturating_mul(self.stride());
        let starts = std::iter::once(steps).chain(ahead.iter().map(|step| step + 1));
        let ends = ahead.iter().copied().chain([u64::MAX]);
        starts.zip(ends).flat_map(|(from, to)| self.ranges(card(from)..card(to))).collect()
    }

    fn ranges(&self, cards: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        let mut before = 0;
        self.remaining.iter().filter_map(move |&(start, end)| {
            let within = |card: u64| start + card.saturating_sub(before).min(end - start);
            let range = (within(cards.start), within(cards.end));
            before += end - start;
            (range.0 < range.1).then_some(range)
        })
    }
}
