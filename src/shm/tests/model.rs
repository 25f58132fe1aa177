//! Holds changing hands, under every interleaving and weak ordering that loom can find.
//!
//! There is one block. Freeing or reusing it writes to its memory, and each holder reads that. So a
//! block that is taken from under a holder shows as a race, even where no assertion fails.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::Mutex;
use loom::sync::atomic::{AtomicBool, AtomicU64};
use loom::thread::{self, JoinHandle};

use crate::shm::holds::{
    BlockId, BlockKind, Claim, HoldCheck, Holds, Record, State, TILE, Tables, TrustAllHolds, bit_of,
};
use crate::shm::{Ledger, Mark, Word};

const BLOCK: BlockId = 1;
const ANCHOR: BlockId = 2;
const MEMBERS: usize = 3;

#[derive(Default)]
struct Model {
    record: Record<AtomicU64>,
    bits: [AtomicU64; TILE],
    forks: AtomicU64,
    ledger: Ledger<AtomicU64>,
    is_dead: [AtomicBool; MEMBERS],
    /// The kernel's table of locks.
    has_voucher: Mutex<bool>,
    memory: UnsafeCell<()>,
}

impl Tables for Model {
    type Word = AtomicU64;

    fn record(&self, _: BlockId) -> &Record<AtomicU64> {
        &self.record
    }

    fn members_used(&self) -> usize {
        MEMBERS
    }

    fn tile(&self, _: usize, _: usize) -> Option<&[AtomicU64; TILE]> {
        Some(&self.bits)
    }

    fn forks(&self) -> &AtomicU64 {
        &self.forks
    }
}

/// As the collector judges.
impl HoldCheck for Model {
    const FOLLOWS_LINKS: bool = true;

    fn claim_counts(&self, claim: Claim) -> bool {
        self.ledger.honours(BLOCK, claim, |member| !self.is_dead[member].load(SeqCst))
    }

    fn voucher_counts(&self) -> bool {
        *self.has_voucher.lock().unwrap()
    }
}

impl Model {
    fn read(&self) {
        self.memory.with(|_| ());
    }

    /// Sends the block, and lets go of it unless it `keeps` it.
    fn put(&self, member: usize, keeps: bool) {
        let ticket = self.ledger.tail.number();
        self.ledger.set_claimant(Some(member));
        assert!(self.claim(BLOCK, Claim::new(ANCHOR, ticket)));
        if !keeps {
            self.leave(member, BLOCK);
        }
        self.ledger.tail.set(Mark { number: ticket + 1, ..Mark::default() });
        self.ledger.set_claimant(None);
    }

    /// Takes a message, if one is there.
    fn try_get(&self, member: usize) -> bool {
        let ticket = self.ledger.head.number();
        let is_there = ticket < self.ledger.tail.number();
        if is_there {
            self.join(member, BLOCK);
            self.ledger.head.set(Mark { number: ticket + 1, ..Mark::default() });
            self.unclaim(BLOCK, Claim::new(ANCHOR, ticket));
            self.read();
        }
        is_there
    }

    /// Takes the block of message 0 as a subscriber does, while the head may be passing it.
    fn take_if_kept(&self, member: usize) -> bool {
        let (old, is_held) = (self.state(BLOCK), || self.ledger.head.number() == 0);
        let is_taken = is_held() && self.seize(member, BLOCK, old, old.stamped()) && is_held();
        if is_taken {
            self.read();
        }
        self.leave(member, BLOCK);
        is_taken
    }

    /// Drops message 0 as a publisher does, who keeps its lease.
    fn expire(&self, member: usize) {
        self.join(member, BLOCK);
        self.ledger.head.set(Mark { number: 1, ..Mark::default() });
        self.stamp(BLOCK);
        self.unclaim(BLOCK, Claim::new(ANCHOR, 0));
    }

    /// Frees the block if it is garbage.
    fn collect(&self) -> bool {
        let free = |old: State| self.record.state.replace(old.0, old.becoming(BlockKind::Free).0);
        let freed =
            self.examine(BLOCK, self).filter(|old| old.kind() == BlockKind::Data).is_some_and(free);
        if freed {
            self.memory.with_mut(|_| ());
        }
        freed
    }

    /// Takes the block over if it is garbage, as an allocation does without the lock.
    fn reuse(&self, member: usize) -> bool {
        let old = self.examine(BLOCK, &TrustAllHolds).filter(|old| old.kind() == BlockKind::Data);
        let Some(old) = old else { return false };
        let seized = self.seize(member, BLOCK, old, old.becoming(BlockKind::Data));
        if seized {
            self.memory.with_mut(|_| ())
        } else {
            self.leave(member, BLOCK)
        }
        seized
    }

    fn spawn<T: 'static>(self: &Rc<Self>, work: fn(&Self) -> T) -> JoinHandle<T> {
        let model = self.clone();
        thread::spawn(move || work(&model))
    }
}

/// The two ways in which a block could be taken from its holder.
const THIEVES: [fn(&Model) -> bool; 2] = [Model::collect, |arena| arena.reuse(2)];

/// Explores `scenario`, in which member `holder` starts with the block.
fn check(holder: usize, preemptions: usize, scenario: impl Fn(Rc<Model>) + Send + Sync + 'static) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(preemptions);
    checker.check(move || {
        let model = Model::default();
        model.record.state.store(State(0).born(0, BlockKind::Data).0, Relaxed);
        model.bits[holder].store(bit_of(BLOCK), Relaxed);
        scenario(Rc::new(model));
    });
}

#[test]
fn a_block_on_its_way_is_neither_freed_nor_reused() {
    for thief in THIEVES {
        check(1, 3, move |arena| {
            let (thief, reader) = (arena.spawn(thief), arena.spawn(|arena| arena.try_get(0)));
            arena.put(1, false);
            reader.join().unwrap();
            assert!(!thief.join().unwrap());
        });
    }
}

#[test]
fn a_block_that_is_received_and_sent_on_is_not_freed() {
    check(1, 3, |arena| {
        arena.put(1, false);
        let collector = arena.spawn(Model::collect);
        assert!(arena.try_get(0));
        arena.put(0, false);
        assert!(!collector.join().unwrap());
    });
}

#[test]
fn reading_one_ticket_leaves_the_claim_of_the_next() {
    check(1, 3, |arena| {
        arena.put(1, true);
        let writer = arena.spawn(|arena| arena.put(1, false));
        assert!(arena.try_get(0));
        arena.leave(0, BLOCK);
        writer.join().unwrap();
        assert!(!arena.reuse(2) && !arena.collect() && arena.try_get(0));
        arena.leave(0, BLOCK);
        assert!(arena.reuse(2));
    });
}

#[test]
fn a_forked_child_keeps_what_its_parent_drops() {
    // The child's bits are looked at first, and so may be passed before they are copied.
    for thief in THIEVES {
        check(1, 4, move |arena| {
            let thief = arena.spawn(thief);
            arena.inherit(0, [(0, bit_of(BLOCK))].into_iter());
            arena.leave(1, BLOCK);
            arena.read();
            assert!(!thief.join().unwrap());
        });
    }
}

#[test]
fn a_voucher_keeps_its_block_from_one_process_to_the_next() {
    check(1, 4, |arena| {
        let collector = arena.spawn(Model::collect);
        *arena.has_voucher.lock().unwrap() = true;
        arena.vouch(BLOCK);
        arena.leave(1, BLOCK);
        arena.join(0, BLOCK);
        *arena.has_voucher.lock().unwrap() = false;
        arena.read();
        assert!(!collector.join().unwrap());
    });
}

#[test]
fn garbage_goes_to_one_taker_and_only_after_its_last_reader() {
    check(0, 3, |arena| {
        let takers = [arena.spawn(|arena| arena.reuse(1)), arena.spawn(|arena| arena.reuse(2))];
        arena.read();
        arena.leave(0, BLOCK);
        let freed = arena.collect();
        let reused = takers.map(|taker| taker.join().unwrap());
        assert_eq!(u8::from(freed) + u8::from(reused[0]) + u8::from(reused[1]), 1);
    });
}

#[test]
fn a_dead_writers_block_is_freed_exactly_if_its_ticket_was_not_published() {
    for publishes in [false, true] {
        check(1, 3, move |arena| {
            let collector = arena.spawn(Model::collect);
            arena.ledger.set_claimant(Some(1));
            assert!(arena.claim(BLOCK, Claim::new(ANCHOR, 0)));
            arena.leave(1, BLOCK);
            if publishes {
                arena.ledger.tail.set(Mark { number: 1, ..Mark::default() });
            }
            arena.is_dead[1].store(true, SeqCst);
            assert_eq!(collector.join().unwrap() || arena.collect(), !publishes);
        });
    }
}

#[test]
fn a_subscriber_reads_no_block_that_has_been_freed_or_reused() {
    for thief in THIEVES {
        check(1, 3, move |arena| {
            arena.put(1, false);
            let (thief, subscriber) = (arena.spawn(thief), arena.spawn(|it| it.take_if_kept(0)));
            arena.expire(1);
            arena.leave(1, BLOCK);
            let _ = (subscriber.join().unwrap(), thief.join().unwrap());
        });
    }
}

#[test]
fn a_subscriber_reads_no_block_whose_last_holder_writes_it() {
    struct AllBut(usize);
    impl HoldCheck for AllBut {
        const FOLLOWS_LINKS: bool = true;

        fn member_counts(&self, member: usize) -> bool {
            member != self.0
        }
    }

    check(1, 4, |arena| {
        arena.put(1, false);
        let subscriber = arena.spawn(|arena| arena.take_if_kept(0));
        arena.expire(1);
        if arena.examine(BLOCK, &AllBut(1)).is_some_and(|state| arena.state(BLOCK) == state) {
            arena.memory.with_mut(|_| ());
        }
        subscriber.join().unwrap();
    });
}

#[test]
fn ticket_numbers_compare_across_their_wrapping() {
    for ticket in [0, 1, (1 << 42) - 1, 1 << 42, u64::MAX - 1] {
        let claim = Claim::new((1 << 22) - 1, ticket);
        assert!(!claim.is_before(ticket) && claim.is_before(ticket + 1));
        assert!(!claim.is_before(ticket.wrapping_sub(1)) && claim.anchor() == (1 << 22) - 1);
    }
}
