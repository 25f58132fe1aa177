//! Telling a sender that was dropped from one that died with its process.
//!
//! The kernel says when no process has a sending end any more, but not why. So the queue counts the
//! ends that processes hold, and an end leaves the count just before its descriptors close. Whatever
//! is left in the count once the pipe has hung up has died.
//!
//! | An end | Is counted from |
//! | --- | --- |
//! | That is made or received | Then |
//! | In a worker's arguments | Before the worker starts, by a [`Handover`] |
//! | That is inherited through `fork` | Its first put, since most forks never mean to send, or when it is claimed |
//!
//! A worker whose loop has ended with a death passes that on: the ends that it was given die with it.
//! Otherwise its `?` would drop them, and the next stage of a pipeline would see a quiet end.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::ends::Common;
use super::raw::RawQueue;
use crate::pickle::Attachment;
use crate::sys::{crash, fork, process};

/// Whether a loop in this process has ended with a death.
static HAS_SEEN_DEATH: AtomicBool = AtomicBool::new(false);

pub(super) fn note_death_in_loop() {
    HAS_SEEN_DEATH.store(true, Relaxed);
}

/// One end's place in the count.
pub(super) struct Presence {
    /// Twice the generation of the process that has it counted, and one more once it has left.
    counted_in: AtomicU64,
    /// Whether it came in this worker's arguments.
    was_given: AtomicBool,
}

#[inline(always)]
fn this_process() -> u64 {
    u64::from(fork::generation()) << 1
}

impl Presence {
    pub(super) fn new(common: &Common) -> Self {
        common.add_senders(1);
        Self { counted_in: this_process().into(), was_given: false.into() }
    }

    /// Counts a copy that a fork has made.
    #[inline(always)]
    pub(super) fn claim(&self, common: &Common) {
        if self.counted_in.load(Relaxed) & !1 != this_process() {
            self.claim_after_fork(common);
        }
    }

    #[cold]
    fn claim_after_fork(&self, common: &Common) {
        let as_ours = |known| (known & !1 != this_process()).then(this_process);
        if self.counted_in.fetch_update(SeqCst, SeqCst, as_ours).is_ok() {
            common.add_senders(1);
        }
    }

    /// If its holder `has_failed`, it stays in the count for good. Returns whether it has left now.
    pub(super) fn leave(&self, common: &Common, has_failed: bool) -> bool {
        crash::point("sender: about to leave");
        let has_died = has_failed || (self.was_given.load(Relaxed) && HAS_SEEN_DEATH.load(Relaxed));
        let leaves =
            self.counted_in.swap(this_process() | 1, SeqCst) == this_process() && !has_died;
        if leaves {
            common.add_senders(-1);
        }
        crash::point("sender: left");
        leaves
    }
}

impl Common {
    fn add_senders(&self, count: i64) {
        self.anchor.state.senders.fetch_add(count, SeqCst);
    }

    /// It means something only once all are gone.
    pub(super) fn has_sender_died(&self) -> bool {
        self.anchor.state.senders.load(SeqCst) > 0
    }
}

impl RawQueue {
    /// Counts an inherited sending end before its first put.
    pub fn join_senders(&self) {
        self.send.iter().for_each(|end| end.presence.claim(&self.common));
    }

    /// For a process that is about to end, and may or may not drop its sending end. It may not know
    /// yet that it will exit with a failure, so the end stays open until then, to be counted again.
    pub fn leave_senders(&self, has_failed: bool) {
        let Some(end) = self.send.clone() else { return };
        if end.presence.leave(&self.common, has_failed) {
            let (common, leaver) = (self.common.clone(), this_process());
            process::at_exit(move |status| {
                if status != 0 && leaver == this_process() {
                    common.add_senders(1);
                }
                std::mem::forget(end); // The kernel closes it.
            });
        }
    }
}

enum Side {
    Giving(Vec<Arc<Common>>),
    /// With the ends that have been taken, since `untagged` may read one more than once.
    Taking(Vec<Attachment>),
}

thread_local! {
    static SIDE: RefCell<Option<Side>> = const { RefCell::new(None) };
}

/// The sending ends in a worker's arguments, which stay counted until that worker has them. If this is
/// dropped before it is [complete](Self::complete), they are taken out again.
pub(crate) struct Handover(Vec<Arc<Common>>);

impl Handover {
    /// Counts the ends that `encode` serializes.
    pub(crate) fn give<T>(encode: impl FnOnce() -> T) -> (T, Self) {
        match on_side(Side::Giving(Vec::new()), encode) {
            (outcome, Some(Side::Giving(ends))) => (outcome, Self(ends)),
            (outcome, _) => (outcome, Self(Vec::new())),
        }
    }

    /// The worker has started.
    pub(crate) fn complete(mut self) {
        self.0.clear();
    }

    /// In the worker: the ends that `decode` makes are those that were given.
    pub(crate) fn take<T>(decode: impl FnOnce() -> T) -> T {
        on_side(Side::Taking(Vec::new()), decode).0
    }

    /// Is told of each handle that is serialized.
    pub(super) fn note_sent(queue: &RawQueue) {
        let _ = SIDE.try_with(|side| {
            if let (Some(Side::Giving(ends)), true) = (&mut *side.borrow_mut(), queue.can_send()) {
                queue.common.add_senders(1);
                ends.push(queue.common.clone());
            }
        });
    }

    /// Is told of each handle that is deserialized, and of its first descriptor.
    pub(super) fn note_received(queue: &RawQueue, first: Attachment) {
        let _ = SIDE.try_with(|side| {
            if let (Some(Side::Taking(taken)), Some(end)) = (&mut *side.borrow_mut(), &queue.send) {
                end.presence.was_given.store(true, Relaxed);
                if !taken.contains(&first) {
                    crash::point("sender: counted twice");
                    queue.common.add_senders(-1);
                    taken.push(first);
                }
            }
        });
    }
}

impl Drop for Handover {
    fn drop(&mut self) {
        self.0.iter().for_each(|common| common.add_senders(-1));
    }
}

fn on_side<T>(side: Side, work: impl FnOnce() -> T) -> (T, Option<Side>) {
    struct Restore(Option<Side>);

    impl Drop for Restore {
        fn drop(&mut self) {
            SIDE.set(self.0.take());
        }
    }

    let _restore = Restore(SIDE.replace(Some(side)));
    (work(), SIDE.take())
}
