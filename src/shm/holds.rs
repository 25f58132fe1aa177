//! Who holds a block, and how holds change hands without a lock. This code is model-checked as it
//! stands.
//!
//! ```text
//! each member, for each group:  | one bit for each of 64 blocks |
//! each block:                   | stamp, kind | claim: queue, last ticket | next | ...
//! a link, for each further queue:             | claim: queue, last ticket | next |
//! ```
//!
//! A new hold is always made from an old one that outlasts the making. [`Holds::examine`] looks at
//! all of a block's holds in turn, while they may be moving. It misses none, because:
//!
//! 1. **From a member to a claim or a voucher.** Members are looked at first. Whoever sees the bit
//!    cleared also sees what was made before that.
//! 2. **From a claim or a voucher to a member.** The new holder sets its bit and then changes the
//!    block's *stamp*. A verdict is acted on only by replacing the state that it began with.
//! 3. **From a member to its forked child.** The parent copies its bits and then counts the fork,
//!    and drops nothing in between. A look during which the count changed starts again.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use bytemuck::Zeroable;

use super::word::Word;
use crate::sys::crash;

/// A block's number. Zero stands for none.
pub(crate) type BlockId = u32;

/// The members whose words for one group share a cache line.
pub(super) const TILE: usize = 8;

pub(super) const BLOCK_BITS: u32 = 22;

#[inline]
pub(super) fn group_of(block: BlockId) -> usize {
    block as usize / 64
}

#[inline]
pub(super) fn bit_of(block: BlockId) -> u64 {
    1 << (block % 64)
}

#[inline]
pub(super) fn blocks_in(group: usize, bits: u64) -> impl Iterator<Item = BlockId> {
    super::word::ones(bits).map(move |place| (group * 64 + place) as BlockId)
}

#[repr(C, align(64))]
#[derive(Default, Zeroable)]
pub(super) struct Record<W> {
    /// A [`State`].
    pub state: W,
    /// A [`Claim`], or zero.
    pub claim: W,
    /// The link that has room for one more claim, or zero.
    pub next: W,
    /// Where the block lies in the heap. A link has the block that it belongs to here.
    pub start: W,
    /// The bytes that it takes, which are fixed while it lives.
    pub size: W,
    /// The bytes that were asked for.
    pub len: W,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BlockKind {
    /// The record stands for no block.
    Free,
    /// Written by one holder, and shared only once it is frozen.
    Data,
    /// Any holder may write the block at any time.
    Writable,
    /// The block starts with a queue's ledger.
    Anchor,
    /// A record with no memory, which lends its `claim` to another block.
    Link,
}

/// A block's kind, whether a voucher was ever made for it, and its stamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct State(pub u64);

impl State {
    const KIND: u64 = 0b111;
    const VOUCHED: u64 = 1 << 3;
    const STAMP: u64 = 1 << 4;

    #[inline]
    pub(super) fn kind(self) -> BlockKind {
        match self.0 & Self::KIND {
            1 => BlockKind::Data,
            2 => BlockKind::Writable,
            3 => BlockKind::Anchor,
            4 => BlockKind::Link,
            _ => BlockKind::Free,
        }
    }

    #[inline]
    pub(super) fn is_vouched(self) -> bool {
        self.0 & Self::VOUCHED != 0
    }

    #[inline]
    pub(super) fn stamped(self) -> Self {
        Self(self.0.wrapping_add(Self::STAMP))
    }

    /// The next state, of a block that is put to a new use.
    #[inline]
    pub(super) fn becoming(self, kind: BlockKind) -> Self {
        Self(self.stamped().0 & !(Self::KIND | Self::VOUCHED) | kind as u64)
    }

    /// The first state of the arena's `nth` block. Unused records are given back to the kernel and
    /// read as zeros, so a stamp that started from zero could repeat.
    pub(super) fn born(self, nth: u64, kind: BlockKind) -> Self {
        Self(self.0.max(nth << 28)).becoming(kind)
    }
}

/// A queue's hold on a block: its anchor, and the last of its tickets that names the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Claim(u64);

impl Claim {
    #[inline]
    pub(super) fn new(anchor: BlockId, ticket: u64) -> Self {
        Self(ticket << BLOCK_BITS | u64::from(anchor))
    }

    #[inline]
    pub(super) fn anchor(self) -> BlockId {
        (self.0 % (1 << BLOCK_BITS)) as BlockId
    }

    /// Whether its ticket comes before `ticket`. Only the low bits are kept, so they wrap around.
    pub(super) fn is_before(self, ticket: u64) -> bool {
        (self.0.wrapping_sub(ticket << BLOCK_BITS) as i64) < 0
    }
}

/// In the count of forks: some child holds blocks that no bit records, so everything is held.
pub(super) const UNRECORDED: u64 = 1;
/// Likewise, and there is no telling when that child has gone.
pub(super) const UNRECORDED_FOR_GOOD: u64 = 2;
const FORK: u64 = 4;

/// Which of the holds that an examination finds are real. By default, all are.
pub(super) trait HoldCheck {
    /// Whether the block's links stay as they are, because the caller holds the block or the
    /// arena's lock. Otherwise a block that has any is taken to be held.
    const FOLLOWS_LINKS: bool;

    fn member_counts(&self, _member: usize) -> bool {
        true
    }

    fn claim_counts(&self, _claim: Claim) -> bool {
        true
    }

    fn voucher_counts(&self) -> bool {
        true
    }
}

/// The check that needs no lock and no system call.
pub(super) struct TrustAllHolds;

impl HoldCheck for TrustAllHolds {
    const FOLLOWS_LINKS: bool = false;
}

/// What the protocol runs on: the arena's tables, or a model of them.
pub(super) trait Tables {
    type Word: Word;

    fn record(&self, block: BlockId) -> &Record<Self::Word>;
    /// No member has ever had this number, or a higher one.
    fn members_used(&self) -> usize;
    /// The words for `group` of one tile of members, if this process can map them.
    fn tile(&self, tile: usize, group: usize) -> Option<&[Self::Word; TILE]>;
    fn forks(&self) -> &Self::Word;
}

/// The protocol's steps. Only one thread at a time may take them for any one member.
pub(super) trait Holds: Tables {
    #[inline]
    fn state(&self, block: BlockId) -> State {
        State(self.record(block).state.load(Acquire))
    }

    /// The word for `group` of a member that this process has enrolled.
    #[inline]
    fn bits(&self, member: usize, group: usize) -> &Self::Word {
        &self.tile(member / TILE, group).expect("enrolling maps the tile")[member % TILE]
    }

    /// Makes `member` a holder of a block that a claim or a voucher holds throughout.
    #[inline]
    fn join(&self, member: usize, block: BlockId) {
        self.bits(member, group_of(block)).fetch_or(bit_of(block), AcqRel);
        crash::point("lease: bit set");
        self.stamp(block);
    }

    /// Voids the verdicts and the seizures that are under way on a block that the caller holds.
    #[inline]
    fn stamp(&self, block: BlockId) {
        self.record(block).state.fetch_add(State::STAMP, AcqRel);
    }

    /// Makes `member` a holder of a block that nothing may be holding, if it is still in state
    /// `old`. After a failure, the caller must [`leave`](Self::leave) unless it held the block.
    #[inline]
    fn seize(&self, member: usize, block: BlockId, old: State, new: State) -> bool {
        self.bits(member, group_of(block)).fetch_or(bit_of(block), AcqRel);
        crash::point("allocate: bit set");
        self.record(block).state.replace(old.0, new.0)
    }

    #[inline]
    fn leave(&self, member: usize, block: BlockId) {
        self.bits(member, group_of(block)).fetch_and(!bit_of(block), AcqRel);
        crash::point("release: bit cleared");
    }

    /// Gives a new member the blocks of a process that drops none of them meanwhile.
    fn inherit(&self, member: usize, groups: impl Iterator<Item = (usize, u64)>) {
        groups.for_each(|(group, bits)| self.bits(member, group).store(bits, Release));
        crash::point("fork: bits copied");
        self.count_fork(0);
    }

    fn count_fork(&self, flags: u64) {
        self.forks().fetch_add(FORK, AcqRel);
        self.forks().fetch_or(flags, AcqRel);
    }

    /// Notes that a block, which the caller holds, has been given a voucher.
    fn vouch(&self, block: BlockId) {
        self.record(block).state.fetch_or(State::VOUCHED, AcqRel);
    }

    /// The record of `block`, and then its links.
    #[inline]
    fn chain(&self, block: BlockId) -> impl Iterator<Item = (BlockId, &Record<Self::Word>)> {
        let with_record = move |block| (block, self.record(block));
        std::iter::successors(Some(with_record(block)), move |(_, record)| {
            Some(record.next.load(Acquire) as BlockId).filter(|&next| next != 0).map(with_record)
        })
    }

    /// Enters `claim` on a block that the caller holds, in place of any earlier one of its queue,
    /// whose write lock the caller has. Returns false if the block needs another link.
    #[inline]
    fn claim(&self, block: BlockId, claim: Claim) -> bool {
        loop {
            let places = || self.chain(block).map(|(_, at)| (&at.claim, at.claim.load(Acquire)));
            let own = places().find(|&(_, old)| Claim(old).anchor() == claim.anchor());
            match own.or_else(|| places().find(|&(_, old)| old == 0)) {
                Some((place, old)) if place.replace(old, claim.0) => return true,
                Some(_) => {}
                None => return false,
            }
        }
    }

    /// Removes the claim of a ticket that has been read, unless a later ticket has taken it over.
    /// The caller holds the block. Without this the claim is void too, but only a collector, which
    /// may read ledgers, can tell.
    #[inline]
    fn unclaim(&self, block: BlockId, claim: Claim) {
        let is_it =
            |place: &Self::Word| place.load(Relaxed) == claim.0 && place.replace(claim.0, 0);
        self.chain(block).any(|(_, record)| is_it(&record.claim));
    }

    /// The block's state, if nothing holds it. That stays so for as long as the state does.
    #[inline]
    fn examine<J: HoldCheck>(&self, block: BlockId, check: &J) -> Option<State> {
        loop {
            let (state, forks) = (self.state(block), self.forks().load(Acquire));
            let record = self.record(block);
            let is_claimed = |(_, record): (BlockId, &Record<Self::Word>)| {
                let claim = record.claim.load(Acquire);
                claim != 0 && check.claim_counts(Claim(claim))
            };
            let is_held = forks % FORK != 0
                || self.is_leased(block, check)
                || if J::FOLLOWS_LINKS {
                    self.chain(block).any(is_claimed)
                } else {
                    is_claimed((block, record)) || record.next.load(Acquire) != 0
                }
                || (state.is_vouched() && check.voucher_counts());
            if is_held {
                return None;
            }
            if self.forks().load(Acquire) == forks {
                return Some(state);
            }
        }
    }

    #[inline]
    fn is_leased(&self, block: BlockId, check: &impl HoldCheck) -> bool {
        let members = self.members_used();
        (0..members.div_ceil(TILE)).any(|tile| {
            self.tile(tile, group_of(block)).is_none_or(|words| {
                (tile * TILE..members).zip(words).any(|(member, word)| {
                    word.load(Acquire) & bit_of(block) != 0 && check.member_counts(member)
                })
            })
        })
    }
}

impl<T: Tables> Holds for T {}
