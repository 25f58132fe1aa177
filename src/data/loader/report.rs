//! What a loader tells of an epoch.

use std::fmt;
use std::time::Duration;

use super::BadSample;

/// How an epoch has gone.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The batches that were yielded.
    pub batches: usize,
    /// The time from the start of the epoch to its last call of `next`.
    pub elapsed: Duration,
    /// The part of that spent in the loader. If it is most, loading is the bottleneck.
    pub waited: Duration,
    /// The samples that were [skipped](super::LoaderBuilder::skip_bad_samples).
    pub skipped: Vec<BadSample>,
    /// The batches with samples that came again, so that all ranks take the same number of steps.
    pub repeated: Vec<Repeated>,
}

/// A batch that was filled up with samples which also come elsewhere in the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Repeated {
    /// How many [batches](Report::batches) were yielded before it.
    pub batch: usize,
    /// How many of its samples are such.
    pub samples: usize,
}

impl Report {
    /// Notes how many samples of the next batch to be yielded are repeats.
    pub(super) fn note_repeats(&mut self, samples: usize) {
        self.repeated.extend((samples > 0).then_some(Repeated { batch: self.batches, samples }));
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batches, elapsed, waited, skipped, repeated } = self;
        let share = 100.0 * waited.div_duration_f64(*elapsed.max(&Duration::from_nanos(1)));
        write!(f, "{batches} batches in {elapsed:.2?}, {share:.0}% of it spent waiting for them")?;
        let repeated = repeated.iter().map(|batch| batch.samples).sum();
        let counts = [(skipped.len(), "skipped"), (repeated, "repeated")];
        let mut shown = counts.into_iter().filter(|&(count, _)| count > 0);
        shown.try_for_each(|(count, what)| write!(f, "; {count} samples {what}"))
    }
}
