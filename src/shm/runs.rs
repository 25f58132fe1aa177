//! Finding a run of free units, in time that grows with the logarithm of their number.
//!
//! The units are the heap's pages, or the records of blocks. Each *leaf* has a bit for 64 of them.
//! Over the leaves of each piece stands a binary tree, whose *nodes* sum up what lies below:
//!
//! ```text
//! node 1           | longest run | free at the start | free at the end | used | cached |
//! nodes 2 and 3    |      the first half      |      the second half      |
//! ...              one node for each leaf
//! ```
//!
//! The leaves are the truth. The range that is being changed is noted first, so after a kill the
//! nodes above it are simply worked out again. Everything here needs the arena's lock.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Zeroable;

use super::pieces::{piece, piece_of};
use crate::sys::crash;

/// The units in a leaf.
pub(super) const LEAF: u64 = 64;

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct Leaf {
    pub used: AtomicU64,
    /// The units that may take memory. A kernel's page that has one, and none in use, is *cached*.
    warm: AtomicU64,
    /// When one of its units was last freed, in coarse milliseconds.
    pub freed_at: AtomicU64,
}

/// A [`Summary`]. Each run is stored as what it lacks of the whole, so that zeros mean all free.
#[repr(C)]
#[derive(Zeroable)]
pub(super) struct Node([AtomicU32; 5]);

#[derive(Clone, Copy)]
struct Summary {
    longest: u64,
    at_start: u64,
    at_end: u64,
    used: u64,
    cached: u64,
}

impl Node {
    fn get(&self, units: u64) -> Summary {
        let [longest, at_start, at_end, used, cached] =
            self.0.each_ref().map(|field| u64::from(field.load(Relaxed)));
        let [longest, at_start, at_end] = [longest, at_start, at_end].map(|lack| units - lack);
        Summary { longest, at_start, at_end, used, cached }
    }

    fn set(&self, units: u64, Summary { longest, at_start, at_end, used, cached }: Summary) {
        let fields = [units - longest, units - at_start, units - at_end, used, cached];
        self.0.iter().zip(fields).for_each(|(field, value)| field.store(value as u32, Release));
    }
}

impl Summary {
    fn of_leaf(leaf: &Leaf, runs: Runs<'_>) -> Self {
        let used = leaf.used.load(Relaxed);
        Self {
            longest: runs_of(!used).map(|run| run.end - run.start).max().unwrap_or(0),
            at_start: used.trailing_zeros().into(),
            at_end: used.leading_zeros().into(),
            used: runs.whole_pages(used).count_ones().into(),
            cached: runs.cached(leaf).count_ones().into(),
        }
    }

    /// Of two neighbours with `half` units each.
    fn join(left: Self, right: Self, half: u64) -> Self {
        Self {
            longest: left.longest.max(right.longest).max(left.at_end + right.at_start),
            at_start: left.at_start + if left.at_start == half { right.at_start } else { 0 },
            at_end: right.at_end + if right.at_end == half { left.at_end } else { 0 },
            used: left.used + right.used,
            cached: left.cached + right.cached,
        }
    }
}

/// The runs of set bits in a word, lowest first.
pub(super) fn runs_of(mut bits: u64) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let start = u64::from((bits != 0).then(|| bits.trailing_zeros())?);
        let run = start..start + u64::from((bits >> start).trailing_ones());
        bits &= !mask(run.clone());
        Some(run)
    })
}

/// The word with these bits set. There is at least one.
pub(super) fn mask(bits: Range<u64>) -> u64 {
    (u64::MAX >> (LEAF - (bits.end - bits.start))) << bits.start
}

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct Totals {
    /// `used` and `cached` may be read without the lock.
    pub used: AtomicU64,
    pub cached: AtomicU64,
    /// No piece from this one on has ever been used.
    pieces: AtomicU64,
    /// The first leaf that is being changed in the high half, and the end of them in the low half.
    changing: AtomicU64,
}

#[derive(Clone, Copy)]
pub(super) struct Runs<'a> {
    /// The leaves in the first piece.
    pub first: u64,
    /// How many units make one of the kernel's pages. The totals count whole ones.
    pub grain: u64,
    pub leaves: &'a [Leaf],
    /// Two for each leaf.
    pub nodes: &'a [Node],
    pub totals: &'a Totals,
}

/// One piece's tree.
struct Tree<'a> {
    leaves: Range<u64>,
    nodes: &'a [Node],
}

impl Tree<'_> {
    fn width(&self) -> u64 {
        self.leaves.end - self.leaves.start
    }

    fn units(&self, node: u64) -> u64 {
        (self.width() * LEAF) >> node.ilog2()
    }

    fn get(&self, node: u64) -> Summary {
        self.nodes[node as usize].get(self.units(node))
    }

    /// The last leaf under `node` that has cached units, and lies below `end`.
    fn last_cached(&self, node: u64, end: u64) -> Option<u64> {
        let first = self.leaves.start + node * (self.units(node) / LEAF) - self.width();
        if first >= end || self.get(node).cached == 0 {
            None
        } else if node >= self.width() {
            Some(first)
        } else {
            self.last_cached(2 * node + 1, end).or_else(|| self.last_cached(2 * node, end))
        }
    }
}

impl<'a> Runs<'a> {
    /// All the units of each kernel's page that has one of these.
    #[inline]
    fn whole_pages(self, bits: u64) -> u64 {
        if self.grain == 1 {
            return bits;
        }
        let pages = (0..LEAF).step_by(self.grain as usize).map(|at| mask(at..at + self.grain));
        pages.filter(|page| bits & page != 0).sum()
    }

    /// The units that the kernel could take back.
    pub(super) fn cached(self, leaf: &Leaf) -> u64 {
        self.whole_pages(leaf.warm.load(Relaxed)) & !self.whole_pages(leaf.used.load(Relaxed))
    }

    fn tree(self, index: usize) -> Tree<'a> {
        let leaves = piece(self.first, index);
        Tree { nodes: &self.nodes[2 * leaves.start as usize..2 * leaves.end as usize], leaves }
    }

    fn trees_used(self) -> impl DoubleEndedIterator<Item = Tree<'a>> {
        (0..self.totals.pieces.load(Relaxed) as usize).map(move |index| self.tree(index))
    }

    /// The lowest run of `count` free units within one piece. Taking the lowest uses the same few
    /// pages again and again, whatever the sizes.
    pub(super) fn find(self, count: u64) -> Option<u64> {
        let mut trees = (0..piece_of(self.first, self.leaves.len() as u64)).map(|at| self.tree(at));
        let tree = trees.find(|tree| count <= tree.units(1) && count <= tree.get(1).longest)?;
        let (mut node, mut start) = (1, tree.leaves.start * LEAF);
        while node < tree.width() {
            let (left, half) = (tree.get(2 * node), tree.units(2 * node));
            if count <= left.longest {
                node *= 2;
            } else if count <= left.at_end + tree.get(2 * node + 1).at_start {
                return Some(start + half - left.at_end);
            } else {
                (node, start) = (2 * node + 1, start + half);
            }
        }
        let free = !self.leaves[(start / LEAF) as usize].used.load(Relaxed);
        runs_of(free).find(|run| count <= run.end - run.start).map(|run| start + run.start)
    }

    pub(super) fn take(self, units: Range<u64>) {
        self.change(units, |leaf, bits| {
            leaf.warm.store(leaf.warm.load(Relaxed) | bits, Release);
            leaf.used.store(leaf.used.load(Relaxed) | bits, Release);
        });
    }

    pub(super) fn free(self, units: Range<u64>, now: u64) {
        self.change(units, |leaf, bits| {
            leaf.freed_at.store(now, Release);
            leaf.used.store(leaf.used.load(Relaxed) & !bits, Release);
        });
    }

    /// Notes that a leaf's free units take no memory.
    pub(super) fn cool(self, leaf: u64) {
        self.change(leaf * LEAF..(leaf + 1) * LEAF, |leaf, _| {
            leaf.warm.store(leaf.used.load(Relaxed), Release);
        });
    }

    /// The last leaf below `end` that has cached units.
    pub(super) fn last_cached(self, end: u64) -> Option<u64> {
        self.trees_used().rev().find_map(|tree| tree.last_cached(1, end))
    }

    /// Calls `apply` on each leaf of a range within one piece, with the range's bits in it.
    fn change(self, units: Range<u64>, apply: impl Fn(&Leaf, u64)) {
        let leaves = units.start / LEAF..units.end.div_ceil(LEAF);
        self.totals.changing.store(leaves.start << 32 | leaves.end, Release);
        for leaf in leaves {
            let first = leaf * LEAF;
            let bits = units.start.max(first) - first..(units.end - first).min(LEAF);
            apply(&self.leaves[leaf as usize], mask(bits));
        }
        crash::point("heap: leaves changed");
        self.finish_change();
    }

    /// Brings the nodes and totals up to date, if a change is under way.
    #[inline]
    pub(super) fn finish_change(self) {
        let changing = self.totals.changing.load(Relaxed);
        if changing != 0 {
            self.sum_up(changing >> 32..changing & u64::from(u32::MAX));
            self.totals.changing.store(0, Release);
        }
    }

    fn sum_up(self, leaves: Range<u64>) {
        let index = piece_of(self.first, leaves.start);
        let (tree, totals) = (self.tree(index), self.totals);
        let node_of = |leaf| leaf - tree.leaves.start + tree.width();
        let (mut low, mut high) = (node_of(leaves.start), node_of(leaves.end - 1));
        for leaf in leaves {
            let summary = Summary::of_leaf(&self.leaves[leaf as usize], self);
            tree.nodes[node_of(leaf) as usize].set(LEAF, summary);
        }
        while low > 1 {
            (low, high) = (low / 2, high / 2);
            for node in low..=high {
                let units = tree.units(node);
                let summary = Summary::join(tree.get(2 * node), tree.get(2 * node + 1), units / 2);
                tree.nodes[node as usize].set(units, summary);
            }
        }
        totals.pieces.store(totals.pieces.load(Relaxed).max(index as u64 + 1), Release);
        let roots = self.trees_used().map(|tree| tree.get(1));
        let (used, cached) =
            roots.fold((0, 0), |sum, root| (sum.0 + root.used, sum.1 + root.cached));
        totals.used.store(used, Release);
        totals.cached.store(cached, Release);
    }
}
