//! The readers who sleep on a queue.
//!
//! Each has a *place*: a word with its process's token, and whether it sleeps in turn. A place whose
//! process has died counts as free, so a killed sleeper costs the others nothing for long.

use std::sync::atomic::Ordering::Relaxed;

use super::host::Host;
use crate::shm::Word;
use crate::sys::fork;

/// Any further readers sleep without a place, and wake for every message.
pub(super) const PLACES: usize = 256;

/// Waking this many readers for each message costs no more than setting the alarm would.
const UNCROWDED: usize = 2;

const IN_TURN: u64 = 1;

/// The places that have ever been taken, each with its word, or zero if it is free.
fn places<H: Host>(host: &H) -> impl Iterator<Item = u64> {
    let used = &host.places()[..host.control().places_used.load(Relaxed) as usize];
    let words = used.iter().map(|place| place.load(Relaxed));
    words.map(|word| if word != 0 && host.is_alive(word >> 1) { word } else { 0 })
}

/// How many sleep in turn. Under the write lock, it can only fall.
pub(super) fn count_in_turn(host: &impl Host) -> u64 {
    places(host).filter(|word| word & IN_TURN != 0).count() as u64
}

/// Whether so many have slept at once that the next message is likely to be someone else's.
pub(super) fn has_gathered(host: &impl Host) -> bool {
    host.control().places_used.load(Relaxed) as usize >= UNCROWDED
}

/// A place, until it is dropped.
pub(super) struct SleeperPlace<'a, H: Host> {
    word: &'a H::Word,
    pub is_in_turn: bool,
    /// Python's signal handlers run while a place is held, and may fork.
    generation: u32,
}

impl<'a, H: Host> SleeperPlace<'a, H> {
    /// The caller holds both locks, and the message bell is silent.
    pub(super) fn take(host: &'a H) -> Option<Self> {
        let (mut sleepers, mut used, mut free) = (0, 0, None);
        for word in places(host) {
            free = free.or((word == 0).then_some(used));
            (sleepers, used) = (sleepers + usize::from(word != 0), used + 1);
        }
        let (index, is_in_turn) = (free.unwrap_or(used), sleepers >= UNCROWDED);
        let (word, token) = (host.places().get(index)?, host.own_token()?);
        if index == used {
            host.control().places_used.store(used as u64 + 1, Relaxed);
        }
        word.store(token << 1 | u64::from(is_in_turn), Relaxed);
        Some(Self { word, is_in_turn, generation: fork::generation() })
    }

    /// Whether the place belongs to the parent of this process.
    pub(super) fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }
}

impl<H: Host> Drop for SleeperPlace<'_, H> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.word.store(0, Relaxed);
        }
    }
}
