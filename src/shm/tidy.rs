//! When garbage is collected, and when cached pages go back to the kernel.
//!
//! A fresh page costs ten times as much as a cached one, so freeing a block keeps its pages for a
//! second, or for longer under a [rhythm](super::rhythm). There is no thread to see to them. Instead each
//! put, allocation and wait gives one short turn to whatever is due, and a reader that has slept for a
//! while wakes once to do the rest. What is dropped after that goes back at once, and a process that
//! closes the last queue gives everything back.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;
use std::time::Duration;

use super::heap::Heap;
use super::holds::{TILE, Tables};
use super::layout::PAGE;
use super::tuning::{CACHE_MILLIS, IDLE_AFTER, LITTLE, MEMBERS_PER_TICK, TICK_MILLIS};
use super::{Arena, MemoryError, registry};
use crate::sys::time::{self, Deadline};

/// Gives the shared memory that nobody holds back to the kernel now, and returns how many bytes
/// that was.
///
/// It also goes back by itself: a second after its last use while any queue is busy or waited on,
/// unless large blocks are wanted at a steady pace, and when the last queue is closed. This fails with [`MemoryError::Busy`] if a stopped peer keeps
/// the arena locked for a second.
pub fn trim() -> Result<u64, MemoryError> {
    trim_by(Deadline::Now)
}

pub(crate) fn trim_by(deadline: Deadline) -> Result<u64, MemoryError> {
    registry::arenas().iter().map(|arena| arena.trim(deadline)).sum()
}

/// For a caller that waits on something other than a queue: does all the housekeeping that is due,
/// and says how soon more will be worth doing.
pub fn tidy() -> Option<Duration> {
    let next = |arena: &Arc<Arena>| {
        while arena.tidy_if_due() {}
        arena.wake_to_tidy_by(Deadline::Never, false)?.remaining()
    };
    registry::arenas().iter().filter_map(next).max()
}

impl Arena {
    /// Gives a turn to housekeeping, if any is due. Returns whether it did, and more is.
    #[inline]
    pub(crate) fn tidy_if_due(&self) -> bool {
        self.tidy_if_due_at(time::coarse_millis())
    }

    /// Like [`tidy_if_due`](Self::tidy_if_due), for a caller that has just read the coarse clock.
    #[inline]
    pub(crate) fn tidy_if_due_at(&self, now: u64) -> bool {
        self.is_tidying_due(now) && self.try_lock().is_some_and(|heap| heap.tidy())
    }

    #[inline]
    fn is_tidying_due(&self, now: u64) -> bool {
        now.abs_diff(self.notices().tidied_at.load(Relaxed)) >= TICK_MILLIS.get()
    }

    /// When a reader that is about to sleep until `deadline` should wake for the arena's sake. One
    /// that `has_woken` for that is left in peace, unless it then found the lock taken.
    pub(crate) fn wake_to_tidy_by(&self, deadline: Deadline, has_woken: bool) -> Option<Deadline> {
        /// With this much in use, a block that is dropped before the arena is idle may be worth it.
        const MUCH: u64 = 4 << 20;

        let now = time::coarse_millis();
        let kept_for = self.notices().rhythm.time_left(now);
        if has_woken && kept_for == 0 && !self.is_tidying_due(now) {
            return None;
        }
        let sizes = self.suspects().map(|block| self.record(block).size.load(Relaxed).max(PAGE));
        // A block goes from the suspects, through the hands of the lock's holder, to the cache. It
        // cannot slip past a look at the three in that order.
        let suspected = sizes.take(64).sum::<u64>();
        fence(Acquire);
        let has_spare = self.is_locked() || suspected + self.bytes_cached() >= LITTLE;
        let is_worth_it = has_spare || (!self.is_idle(now) && self.bytes_charged() >= MUCH);
        let sleep = IDLE_AFTER + Duration::from_millis(kept_for);
        (is_worth_it && deadline.slice(sleep) == sleep).then(|| Deadline::after(sleep))
    }

    /// Whether nobody has allocated for so long that no page is worth keeping.
    #[inline]
    pub(super) fn is_idle(&self, now: u64) -> bool {
        let notices = self.notices();
        now.abs_diff(notices.allocated_at.load(Relaxed)) >= CACHE_MILLIS + TICK_MILLIS.get()
            && notices.rhythm.time_left(now) == 0
    }

    /// Frees all garbage, gives back every cached page, and returns their bytes.
    fn trim(&self, deadline: Deadline) -> Result<u64, MemoryError> {
        self.collect(deadline)?;
        let (mut below, mut bytes) = (u64::MAX, 0);
        self.in_turns(deadline, |heap| {
            let before = self.bytes_cached();
            let goes_on = heap.trim_next(&mut below, 0);
            bytes += before - self.bytes_cached();
            goes_on
        })?;
        Ok(bytes)
    }

    /// Frees what has just been let go of, and gives back its pages, unless the lock is taken.
    #[cold]
    pub(super) fn give_back_now(&self) {
        let (mut group, mut below) = (0, u64::MAX);
        let _ = self.in_turns(Deadline::after(Duration::ZERO), |heap| {
            heap.sweep_or_collect(&mut group) || heap.trim_next(&mut below, 0)
        });
    }

    /// Whether some other live process holds a queue.
    fn has_queue_elsewhere(&self) -> bool {
        let own = self.own_number();
        let groups = self.groups()[..self.groups_used()].iter().map(|it| it.anchors.load(Acquire));
        groups.enumerate().filter(|&(_, anchors)| anchors != 0).any(|(group, anchors)| {
            (0..self.members_used()).filter(|&member| Some(member) != own).any(|member| {
                let words = self.tile(member / TILE, group);
                words.is_none_or(|words| words[member % TILE].load(Acquire) & anchors != 0)
                    && !self.has_died(&self.members()[member])
            })
        })
    }
}

impl Heap<'_> {
    #[cold]
    fn tidy(&self) -> bool {
        let (state, notices, now) = (self.state, self.arena.notices(), time::coarse_millis());
        // Once nobody allocates, even the pages that are freed only now have lain idle.
        let is_idle = self.arena.is_idle(now);
        if now.abs_diff(state.ticked_at.load(Relaxed)) >= TICK_MILLIS.get() {
            state.ticked_at.store(now, Relaxed);
            self.find_dead(MEMBERS_PER_TICK.get());
            self.sweep();
            // A pass that was left half done has skipped pages that were too young then, and this
            // may be the last.
            if is_idle || state.trim_below.load(Relaxed) == 0 {
                state.trim_below.store(u64::MAX, Relaxed);
            }
        }
        let age = if is_idle { 0 } else { CACHE_MILLIS + notices.rhythm.patience(now) };
        let mut below = state.trim_below.load(Relaxed);
        let mut group = 0;
        let is_behind = self.one_turn(|heap| {
            heap.collect_next_group(&mut group)
                || heap.sweep_if_due().then(|| group = 0).is_some()
                || heap.trim_next(&mut below, age)
        });
        state.trim_below.store(below, Relaxed);
        notices.tidied_at.store(if is_behind { 0 } else { state.ticked_at.load(Relaxed) }, Relaxed);
        is_behind
    }

    /// Moves `below` down to the next leaf with cached pages, and gives them back if they have been
    /// free for `age` milliseconds. Returns false, with `below` at zero, if that is the end.
    fn trim_next(&self, below: &mut u64, age: u64) -> bool {
        let pages = self.arena.page_runs();
        let next = pages.last_cached(*below).filter(|&leaf| {
            let freed_at = pages.leaves[leaf as usize].freed_at.load(Relaxed);
            time::coarse_millis().abs_diff(freed_at) < age || self.give_back(leaf)
        });
        *below = next.unwrap_or(0);
        next.is_some()
    }
}

/// One end of a queue that is open in this process.
pub(crate) struct OpenEnd(Arc<Arena>);

impl OpenEnd {
    pub(crate) fn new(arena: &Arc<Arena>) -> Self {
        arena.count_open_end();
        Self(arena.clone())
    }
}

impl Drop for OpenEnd {
    fn drop(&mut self) {
        /// A peer may be stopped, and closing must not hang.
        const LOCK_TIME: Duration = Duration::from_millis(20);

        let arena = &self.0;
        // The creator's workers may end without closing theirs, so it does not wait for them.
        if arena.count_closed_end() == 0
            && (arena.creator == Some(std::process::id()) || !arena.has_queue_elsewhere())
        {
            arena.stop_caching();
            let _ = arena.trim(Deadline::after(LOCK_TIME));
        }
    }
}
