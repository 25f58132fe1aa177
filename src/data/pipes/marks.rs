//! Sharding and shuffling, where they are marked.

use std::iter::Fuse;

use super::Plan;
use crate::data::Rng;
use crate::data::random::Purpose;

pub(super) struct Shard<I> {
    items: I,
    plan: Plan,
    /// How many items have been asked of the whole stream.
    place: usize,
}

impl<I> Shard<I> {
    pub(super) fn new(items: I, plan: &Plan) -> Self {
        Self { items, plan: plan.clone(), place: 0 }
    }

    /// How many items come before the next one that is this shard's.
    fn gap(&self, (index, count): (usize, usize)) -> usize {
        index
            .checked_sub(self.place % count)
            .unwrap_or_else(|| count - (self.place % count - index))
    }
}

impl<I: Iterator> Iterator for Shard<I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        let (index, count) = self.plan.claim_shard();
        if index >= count {
            return None;
        }
        let gap = self.gap((index, count));
        self.place = self.place.wrapping_add(gap + 1);
        self.plan.as_whole(|| self.items.nth(gap))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((index, count), (least, most)) =
            (self.plan.shard(), self.plan.as_whole(|| self.items.size_hint()));
        if index >= count {
            return (0, Some(0));
        }
        let ours = |all: usize| all.saturating_sub(self.gap((index, count))).div_ceil(count);
        (ours(least), most.map(ours))
    }
}

/// Shards a stream at its end, unless its first item came through a mark.
pub(in crate::data) struct ShardUnlessMarked<I> {
    shard: Shard<Fuse<I>>,
    is_marked: Option<bool>,
}

impl<I: Iterator> ShardUnlessMarked<I> {
    pub(in crate::data) fn new(items: I, plan: &Plan) -> Self {
        Self { shard: Shard::new(items.fuse(), plan), is_marked: None }
    }
}

impl<I: Iterator> Iterator for ShardUnlessMarked<I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        match self.is_marked {
            Some(true) => self.shard.items.next(),
            Some(false) => self.shard.next(),
            None => {
                let (first, plan) = (self.shard.items.next(), &self.shard.plan);
                let is_marked = *self.is_marked.insert(plan.has_sharded());
                self.shard.place = 1;
                if is_marked || plan.shard().0 == 0 { first } else { self.shard.next() }
            }
        }
    }
}

pub(super) struct Shuffle<I: Iterator> {
    items: Fuse<I>,
    plan: Plan,
    buffer: Vec<I::Item>,
    size: usize,
    number: u64,
    /// The generator is made once items have come, which shows on which side of the shard mark we are.
    rng: Option<Rng>,
}

impl<I: Iterator> Shuffle<I> {
    pub(super) fn new(items: I, plan: &Plan, size: usize) -> Self {
        let (items, number) = (items.fuse(), plan.next_stream());
        Self { items, plan: plan.clone(), buffer: Vec::new(), size, number, rng: None }
    }
}

impl<I: Iterator> Iterator for Shuffle<I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        if !self.plan.shuffles || self.size < 2 {
            return self.items.next();
        }
        // One at a time, since a size hint says nothing about how much memory is wise.
        while self.buffer.len() < self.size
            && let Some(item) = self.items.next()
        {
            self.buffer.push(item);
        }
        let stream = || self.plan.stream(Purpose::Shuffle, self.number, self.plan.has_sharded());
        let place = self.rng.get_or_insert_with(stream).below(self.buffer.len());
        (!self.buffer.is_empty()).then(|| self.buffer.swap_remove(place))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((least, most), more) = (self.items.size_hint(), self.buffer.len());
        (least.saturating_add(more), most.and_then(|most| most.checked_add(more)))
    }
}
