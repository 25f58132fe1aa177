//! Telling a sender that was dropped from one that died with its process.
//!
//! The kernel says when no process has a sending end any more, but not why. So the queue counts the
//! ends that processes hold, and an end leaves the count just before its descriptors close. Whatever
//! is left in the count once the pipe has hung up has died.
//!
//! | An end | Is counted from |
//! | --- | --- |
//! | That is made or received | Then |
//! | In a worker's arguments | Before the worker starts, by a [`Handover`](super::Handover) |
//! | That is inherited through `fork` | Its first put, since most forks never mean to send, or when it is claimed |
//!
//! A worker whose loop has ended with a death passes that on: the ends that it was given die with it.
//! Otherwise its `?` would drop them, and the next stage of a pipeline would see a quiet end.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::state::State;
use crate::shm::Anchor;
use crate::sys::{crash, fork};

/// Whether a loop in this process has ended with a death.
static HAS_SEEN_DEATH: AtomicBool = AtomicBool::new(false);

pub(super) fn note_death_in_loop() {
    HAS_SEEN_DEATH.store(true, Relaxed);
}

/// One end's place in the count.
pub(super) struct Presence {
    /// Twice the generation of the process that has it counted, and one more once it has left.
    counted_in: AtomicU64,
    /// Whether the end came in this worker's arguments.
    pub was_given: AtomicBool,
}

#[inline(always)]
pub(super) fn this_process() -> u64 {
    u64::from(fork::generation()) << 1
}

impl Presence {
    pub(super) fn new(anchor: &Anchor<State>) -> Self {
        anchor.add_senders(1);
        Self { counted_in: this_process().into(), was_given: false.into() }
    }

    /// Counts a copy that a fork has made.
    #[inline(always)]
    pub(super) fn claim(&self, anchor: &Anchor<State>) {
        if self.counted_in.load(Relaxed) & !1 != this_process() {
            self.claim_after_fork(anchor);
        }
    }

    #[cold]
    fn claim_after_fork(&self, anchor: &Anchor<State>) {
        let as_ours = |known| (known & !1 != this_process()).then(this_process);
        if self.counted_in.fetch_update(SeqCst, SeqCst, as_ours).is_ok() {
            anchor.add_senders(1);
        }
    }

    /// An end whose holder `has_failed` stays in the count for good. Returns whether it has left now.
    pub(super) fn leave(&self, anchor: &Anchor<State>, has_failed: bool) -> bool {
        crash::point("sender: about to leave");
        let has_died = has_failed || (self.was_given.load(Relaxed) && HAS_SEEN_DEATH.load(Relaxed));
        let leaves =
            self.counted_in.swap(this_process() | 1, SeqCst) == this_process() && !has_died;
        if leaves {
            anchor.add_senders(-1);
        }
        crash::point("sender: left");
        leaves
    }
}

impl Anchor<State> {
    pub(super) fn add_senders(&self, count: i64) {
        self.state.senders.fetch_add(count, SeqCst);
    }

    /// The answer means something only once all senders are gone.
    pub(super) fn has_sender_died(&self) -> bool {
        self.state.senders.load(SeqCst) > 0
    }
}
