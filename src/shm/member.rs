//! A process's membership of an arena: its proof of life, and its pages of the lease table.
//!
//! A member has an id that is never reused, and holds a lock on that byte of the arena's file. The
//! kernel drops the lock when the process dies. A *voucher* is a member that is only a descriptor:
//! it holds one lease until the descriptor is closed everywhere, wherever it has travelled.
//!
//! A process names its leases by *slot*, an index into its own pages. A forked child gets copies
//! of the pages, so the slots that it inherits keep their meaning.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::layout::{Entry, LEASES_PER_PAGE};
use super::registry::{self, Registry};
use super::{Arena, Block, MemoryError};
use crate::sys::crash;
use crate::sys::memfd::Memfd;
use crate::sys::mmap::Pin;

/// Set in a page's owner once that member is known to be dead.
pub(super) const DEAD: u64 = 1 << 63;
/// Set in the id of a voucher.
pub(super) const VOUCHER: u64 = 1 << 62;
/// The id of a forked child that could not get a proof of life. It is taken to live for ever.
pub(super) const IMMORTAL: u64 = VOUCHER - 1;

pub(super) struct Member {
    /// For each of this process's pages, one more than its index in the table. Dropping a lease
    /// reads this without a lock.
    pages: Box<[AtomicU32]>,
    /// Locked only inside the registry's lock, so a fork never finds it held.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Zero until the first lease is taken.
    id: u64,
    pin: Option<Pin>,
    pages: usize,
    /// Slots that were free when last looked at. Nothing but taking one from here fills it.
    free: Vec<u32>,
}

/// What a child will need, made before the fork so that no moment leaves its blocks unleased.
pub(super) struct Heir {
    id: u64,
    proof: Option<Memfd>,
    pages: Vec<u32>,
}

impl Member {
    pub(super) fn new(pages: usize) -> Self {
        Self { pages: bytemuck::zeroed_slice_box(pages), state: Mutex::default() }
    }

    fn state(&self, _outer: &Registry) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Arena {
    /// The entry behind a slot. A child whose pages could not be copied has none.
    #[inline]
    pub(super) fn entry(&self, slot: u32) -> Option<&Entry> {
        let slot = slot as usize;
        let page = self.member.pages[slot / LEASES_PER_PAGE].load(Acquire).checked_sub(1)?;
        Some(&self.pages()[page as usize][slot % LEASES_PER_PAGE])
    }

    /// Enters a lease of this process on `block`, and returns its slot.
    pub(super) fn enter_lease(&self, block: Block) -> Result<u32, MemoryError> {
        let registry = registry::lock();
        let mut state = self.member.state(&registry);
        loop {
            let Some(slot) = state.free.pop() else {
                self.find_slots(&mut state)?;
                continue;
            };
            if let Some(entry) = self.entry(slot) {
                entry.ledger.store(0, Relaxed);
                entry.block.store(block, SeqCst);
                return Ok(slot);
            }
        }
    }

    /// Refills the list of free slots. At least a quarter of the slots end up in it, so that the
    /// search costs each lease a constant.
    #[cold]
    fn find_slots(&self, state: &mut State) -> Result<(), MemoryError> {
        if state.id == 0 {
            let (id, proof) = self.enrol(0)?;
            (state.id, state.pin) = (id, Some(Pin::new(&proof)?));
        }
        let enough = |state: &State| state.free.len() * 4 > state.pages * LEASES_PER_PAGE;
        self.list_free_slots(state);
        // Leases handed to tickets come back only through a collection.
        if !enough(state) && self.collect_if_owed(4 * (state.pages * LEASES_PER_PAGE) as u64) {
            self.list_free_slots(state);
        }
        let mut from = 0;
        while !enough(state) {
            from = match self.claim_page(state.id, from) {
                Ok(page) => page + 1,
                Err(error) => return if state.free.is_empty() { Err(error) } else { Ok(()) },
            };
            self.member.pages[state.pages].store(from as u32, Release);
            let first = (state.pages * LEASES_PER_PAGE) as u32;
            state.free.extend(first..first + LEASES_PER_PAGE as u32);
            state.pages += 1;
        }
        Ok(())
    }

    fn list_free_slots(&self, state: &mut State) {
        let is_free = |slot: &u32| self.entry(*slot).is_some_and(|e| e.block.load(Acquire) == 0);
        state.free.clear();
        state.free.extend((0..(state.pages * LEASES_PER_PAGE) as u32).filter(is_free));
    }

    /// A new member id, and the description whose lock proves that member alive.
    fn enrol(&self, flags: u64) -> Result<(u64, Memfd), MemoryError> {
        let id = (self.header().leases.last_member.fetch_add(1, Relaxed) + 1) | flags;
        let proof = self.file.reopen()?;
        proof.lock_byte(id)?;
        Ok((id, proof))
    }

    /// Gives `id` a page, whose entries are all free. The search starts at page `from`.
    fn claim_page(&self, id: u64, from: usize) -> Result<usize, MemoryError> {
        let search = |from| {
            self.owners().iter().enumerate().skip(from).find_map(|(page, owner)| {
                if owner.load(Relaxed) != 0 {
                    return None;
                }
                self.header().leases.pages_used.fetch_max(page as u64 + 1, SeqCst);
                owner.compare_exchange(0, id, SeqCst, Relaxed).ok().map(|_| page)
            })
        };
        let page = search(from).or_else(|| {
            self.try_reap();
            search(0)
        });
        crash::point("lease: page claimed");
        page.ok_or(MemoryError::Leases { leases: self.owners().len() * LEASES_PER_PAGE })
    }

    /// A voucher for `block`, which the caller holds and goes on to stamp.
    pub(super) fn issue_voucher(&self, block: Block) -> Result<Memfd, MemoryError> {
        let (id, proof) = self.enrol(VOUCHER)?;
        let entry = &self.pages()[self.claim_page(id, 0)?][0];
        entry.ledger.store(0, Relaxed);
        entry.block.store(block, SeqCst);
        Ok(proof)
    }

    /// The block that `voucher` holds, for as long as it stays open.
    pub(super) fn vouched_block(&self, voucher: &Memfd) -> Option<Block> {
        let id = voucher.locked_byte().ok().filter(|id| id & VOUCHER != 0)?;
        let holds_lock = self.file.is_locked_elsewhere(id) && !voucher.is_locked_elsewhere(id);
        let page = self.owners().iter().position(|owner| owner.load(Acquire) == id);
        Some(self.pages()[page.filter(|_| holds_lock)?][0].block.load(Acquire))
    }

    /// Copies this process's leases for the child that it is about to fork.
    pub(super) fn prepare_heir(&self, registry: &Registry) -> Heir {
        let pages = self.member.state(registry).pages;
        let (id, proof) = match pages {
            0 => (0, None),
            _ => self.enrol(0).map_or((IMMORTAL, None), |(id, proof)| (id, Some(proof))),
        };
        let mut heir = Heir { id, proof, pages: Vec::with_capacity(pages) };
        let leases = &self.header().leases;
        for ours in &self.member.pages[..pages] {
            let Ok(page) = self.claim_page(id, heir.pages.last().map_or(0, |&last| last as usize))
            else {
                // Nothing records what the child holds, so nothing may be collected again.
                leases.copied_at.store(u64::MAX, SeqCst);
                break;
            };
            heir.pages.push(page as u32 + 1);
            let Some(ours) = ours.load(Relaxed).checked_sub(1) else { continue };
            for (from, to) in self.pages()[ours as usize].iter().zip(&self.pages()[page]) {
                if from.ledger.load(Acquire) == 0 {
                    to.ledger.store(0, Relaxed);
                    to.block.store(from.block.load(Acquire), Release);
                }
            }
        }
        // Other threads are free to drop these leases meanwhile, so their blocks may be gone and
        // cannot be stamped one by one. Any collection that is under way starts again instead.
        fence(SeqCst);
        leases.copied_at.fetch_max(leases.clock.load(SeqCst), SeqCst);
        heir
    }

    /// Makes a forked child the member that was prepared for it.
    pub(super) fn inherit(&self, registry: &Registry, heir: Heir) {
        let mut state = self.member.state(registry);
        for (index, page) in self.member.pages[..state.pages].iter().enumerate() {
            page.store(heir.pages.get(index).copied().unwrap_or(0), Release);
        }
        state.id = heir.id;
        state.free.clear();
        state.pin = heir.proof.as_ref().and_then(|proof| Pin::new(proof).ok());
        if state.pin.is_none() {
            // The open descriptor keeps the lock instead, at worst for too long.
            std::mem::forget(heir.proof);
        }
    }
}
