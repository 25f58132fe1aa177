//! When to try again after a worker has failed to start or to set up, and when to tell the jobs.

use std::time::{Duration, Instant};

/// The wait before the next try doubles from the first of these to the second.
const FIRST_WAIT: Duration = Duration::from_millis(10);
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// A seat is given up on once its set-ups have failed for this long, and its strikes add up to
/// this. A kill from outside says little about the next try, so it counts for less.
const PATIENCE: Duration = Duration::from_secs(3);
const STRIKES: u32 = 30;
const KILLED: u32 = 1;
const FAILED_ITSELF: u32 = 10;

/// One seat's failures to set up, since its last worker that did.
#[derive(Default)]
pub(super) struct FailedSetups {
    strikes: u32,
    first: Option<Instant>,
    last: Option<Instant>,
}

impl FailedSetups {
    pub(super) fn add(&mut self, was_killed: bool) {
        let now = Instant::now();
        self.strikes = self.strikes.saturating_add(if was_killed { KILLED } else { FAILED_ITSELF });
        (self.first, self.last) = (self.first.or(Some(now)), Some(now));
    }

    /// How much longer to wait before the next try.
    pub(super) fn wait(&self) -> Duration {
        let doublings = (self.strikes / FAILED_ITSELF).min(16);
        let whole = (FIRST_WAIT * (1 << doublings)).min(LONGEST_WAIT);
        self.last.map_or(Duration::ZERO, |last| whole.saturating_sub(last.elapsed()))
    }

    /// Whether no job should count on this seat. It is still tried whenever there are jobs.
    pub(super) fn is_given_up(&self) -> bool {
        let lasted = self.first.zip(self.last).map(|(first, last)| last - first);
        self.strikes >= STRIKES && lasted >= Some(PATIENCE)
    }
}
