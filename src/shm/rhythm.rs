//! Noticing that large blocks are wanted at a steady pace, so that their pages are kept in between.
//!
//! A *pause* is a time with no large allocation that is long enough for cached pages to go back. Two
//! pauses in a row of about one length are a *rhythm*. All the words are hints, which racing processes
//! may overwrite.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;

use super::tuning::{CACHE_MILLIS, LONGEST_PAUSE_MILLIS};

/// All are in coarse milliseconds.
#[repr(C)]
#[derive(Zeroable)]
pub(super) struct Rhythm {
    /// When a large block was last allocated.
    beat_at: AtomicU64,
    last_pause: AtomicU64,
    /// How much longer than usual pages are kept, which is zero with no rhythm.
    patience: AtomicU64,
}

impl Rhythm {
    /// A large block is being allocated.
    pub(super) fn beat(&self, now: u64) {
        let pause = now.saturating_sub(self.beat_at.load(Relaxed));
        if pause > 0 {
            self.beat_at.store(now, Relaxed);
        }
        if pause >= CACHE_MILLIS {
            let before = self.last_pause.swap(pause, Relaxed);
            let (shorter, longer) = (pause.min(before), pause.max(before));
            let is_steady = longer <= 2 * shorter && longer <= LONGEST_PAUSE_MILLIS;
            self.patience.store(if is_steady { longer + longer / 2 } else { 0 }, Relaxed);
        }
    }

    /// How much longer than usual pages are to be kept. It is zero once the next beat is overdue.
    #[inline]
    pub(super) fn patience(&self, now: u64) -> u64 {
        if self.time_left(now) > 0 { self.patience.load(Relaxed) } else { 0 }
    }

    /// Until the next beat is overdue.
    #[inline]
    pub(super) fn time_left(&self, now: u64) -> u64 {
        let patience = self.patience.load(Relaxed);
        patience.saturating_sub(now.abs_diff(self.beat_at.load(Relaxed)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(pauses: &[u64]) -> (Rhythm, u64) {
        let (rhythm, mut now) = (Rhythm::zeroed(), 1_000_000);
        for pause in [0].iter().chain(pauses) {
            now += pause;
            rhythm.beat(now);
        }
        (rhythm, now)
    }

    #[test]
    fn only_two_like_pauses_in_a_row_keep_pages() {
        for pauses in
            [&[4000][..], &[4000, 9000], &[4000, 4000, 20_000], &[40_000, 40_000], &[10; 9]]
        {
            let (rhythm, now) = after(pauses);
            assert_eq!(rhythm.patience(now), 0, "{pauses:?}");
        }
        let (rhythm, now) = after(&[4000, 5, 5, 3000, 5]);
        assert_eq!([0, 5999, 6000].map(|later| rhythm.patience(now + later)), [6000, 6000, 0]);
    }
}
