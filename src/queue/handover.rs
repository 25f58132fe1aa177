//! Keeping the [count of senders](super::senders) right as a process starts and as it ends.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::ends::Common;
use super::raw::RawQueue;
use super::senders::this_process;
use crate::pickle::Attachment;
use crate::sys::{crash, process};

impl RawQueue {
    /// Counts an inherited sending end before its first put.
    pub fn join_senders(&self) {
        self.send.iter().for_each(|end| end.presence.claim(&self.common.anchor));
    }

    /// For a process that is about to end, and may or may not drop its sending end. It may not know
    /// yet that it will exit with a failure, so the end stays open until then, to be counted again.
    pub fn leave_senders(&self, has_failed: bool) {
        let Some(end) = self.send.clone() else { return };
        if end.presence.leave(&self.common.anchor, has_failed) {
            let (common, leaver) = (self.common.clone(), this_process());
            process::at_exit(move |status| {
                if status != 0 && leaver == this_process() {
                    common.anchor.add_senders(1);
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

    /// Notes a handle that is being serialized.
    pub(super) fn note_sent(queue: &RawQueue) {
        let _ = SIDE.try_with(|side| {
            if let (Some(Side::Giving(ends)), true) = (&mut *side.borrow_mut(), queue.can_send()) {
                queue.common.anchor.add_senders(1);
                ends.push(queue.common.clone());
            }
        });
    }

    /// Notes a handle that has been deserialized, and its first descriptor.
    pub(super) fn note_received(queue: &RawQueue, first: Attachment) {
        let _ = SIDE.try_with(|side| {
            if let (Some(Side::Taking(taken)), Some(end)) = (&mut *side.borrow_mut(), &queue.send) {
                end.presence.was_given.store(true, Relaxed);
                if !taken.contains(&first) {
                    crash::point("sender: counted twice");
                    queue.common.anchor.add_senders(-1);
                    taken.push(first);
                }
            }
        });
    }
}

impl Drop for Handover {
    fn drop(&mut self) {
        self.0.iter().for_each(|common| common.anchor.add_senders(-1));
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
