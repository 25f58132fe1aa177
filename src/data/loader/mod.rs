//! The loader. Its two kinds, [`indexed`] and [`streaming`], each turn an epoch into a [`Run`].

mod batch;
mod builder;
mod checksum;
mod error;
mod indexed;
mod order;
mod schedule;
mod shard_reader;
mod state;
mod streaming;
mod workers;

use std::fmt;
use std::iter::FusedIterator;
use std::time::{Duration, Instant};

pub use builder::LoaderBuilder;
pub use error::{BadSample, LoadError};
pub use state::State;

use self::state::Progress;

/// Batches from a [`Dataset`](super::Dataset) or a [`Source`](super::Source), made in worker
/// processes. A worker that is killed is replaced, and its batch is made again.
///
/// `B` is the samples' [`Batch`](super::Collate::Batch). See [the module](super) for an example.
pub struct DataLoader<B> {
    engine: Box<dyn Engine<B>>,
    record: Record,
}

/// What outlasts an epoch.
struct Record {
    state: State,
    /// Whether the state is one to go on from.
    is_resumed: bool,
    report: Report,
}

trait Engine<B>: Send {
    /// The progress at the start of any epoch.
    fn fresh(&self) -> Progress;
    /// Fails unless this loader can go on from `state`.
    fn check(&self, state: &State) -> Result<(), String>;
    /// Whether going on from `progress` is known to yield nothing.
    fn is_over(&self, progress: &Progress) -> bool;
    fn steps(&self) -> Option<usize>;
    fn begin(&mut self, state: &State) -> Result<Box<dyn Run<B> + '_>, LoadError>;
}

trait Run<B>: Send {
    fn next(&mut self, report: &mut Report) -> Result<Option<B>, LoadError>;
    /// What has been yielded, as opposed to made.
    fn progress(&self) -> Progress;
}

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
    /// The samples that were [skipped](LoaderBuilder::skip_bad_samples).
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
    /// Is about the batch that is about to be yielded.
    fn note_repeats(&mut self, samples: usize) {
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

impl DataLoader<()> {
    /// Starts on a loader of single samples, in order, with a worker for each core.
    pub fn builder() -> LoaderBuilder {
        LoaderBuilder::new()
    }
}

impl<B> DataLoader<B> {
    /// This rank's batches for one epoch, or the rest of them if a state was
    /// [resumed](Self::resume) in that epoch. If that state is of another epoch, and this is not the
    /// one after its end, the only item is an error, and the state is kept.
    ///
    /// The epoch ends after an error. It may be dropped at any point.
    pub fn epoch(&mut self, epoch: u64) -> Epoch<'_, B> {
        let (began, record) = (Instant::now(), &mut self.record);
        let own = record.state.epoch;
        let follows =
            own.checked_add(1) == Some(epoch) && self.engine.is_over(&record.state.progress);
        let run = if record.is_resumed && own != epoch && !follows {
            Err(LoadError::State(format!(
                "the state is in epoch {own}, and epoch {epoch} was asked for; go on from \
                 state().epoch(), or call discard_progress"
            )))
        } else {
            if !std::mem::take(&mut record.is_resumed) || own != epoch {
                (record.state.epoch, record.state.progress) = (epoch, self.engine.fresh());
            }
            self.engine.begin(&record.state)
        };
        let (run, failure) = match run {
            Ok(run) => (Some(run), None),
            Err(error) => (None, Some(error)),
        };
        let elapsed = began.elapsed();
        record.report = Report { elapsed, waited: elapsed, ..Report::default() };
        Epoch { run, failure, record, began }
    }

    /// Lets the next epoch be any, from its start, though a state was [resumed](Self::resume). That
    /// state's seed and its choice of shuffling stay.
    pub fn discard_progress(&mut self) {
        (self.record.state.progress, self.record.is_resumed) = (self.engine.fresh(), false);
    }

    /// How many batches a whole epoch has on this rank, if no sample is bad. For a stream that is
    /// known only in training on several ranks.
    pub fn steps(&self) -> Option<usize> {
        self.engine.steps()
    }

    /// Where the last epoch stopped. During one, use [`Epoch::state`].
    pub fn state(&self) -> State {
        self.record.state.clone()
    }

    /// Takes up a saved state, with its seed and its choice of shuffling. Go on by asking for
    /// [its epoch](State::epoch).
    pub fn resume(&mut self, state: &State) -> Result<(), LoadError> {
        state.check().and_then(|()| self.engine.check(state)).map_err(LoadError::State)?;
        (self.record.state, self.record.is_resumed) = (state.clone(), true);
        Ok(())
    }

    /// How the last epoch went. During one, use [`Epoch::report`].
    pub fn report(&self) -> &Report {
        &self.record.report
    }
}

impl<B> fmt::Debug for DataLoader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataLoader").field("state", &self.record.state).finish_non_exhaustive()
    }
}

/// The batches of one [epoch](DataLoader::epoch).
#[must_use]
pub struct Epoch<'a, B> {
    run: Option<Box<dyn Run<B> + 'a>>,
    /// Why it could not begin.
    failure: Option<LoadError>,
    record: &'a mut Record,
    began: Instant,
}

impl<B> Epoch<'_, B> {
    /// A state from which a loader yields exactly the batches that this has not yielded yet.
    pub fn state(&self) -> State {
        let mut state = self.record.state.clone();
        if let Some(run) = &self.run {
            state.progress = run.progress();
        }
        state
    }

    /// How it has gone so far.
    pub fn report(&self) -> &Report {
        &self.record.report
    }

    fn end(&mut self) {
        self.record.state = self.state();
        self.run = None;
    }
}

impl<B> Iterator for Epoch<'_, B> {
    type Item = Result<B, LoadError>;

    fn next(&mut self) -> Option<Self::Item> {
        let Some(run) = &mut self.run else { return self.failure.take().map(Err) };
        let (asked, report) = (Instant::now(), &mut self.record.report);
        let batch = run.next(report).transpose();
        let answered = Instant::now();
        (report.waited, report.elapsed) =
            (report.waited + (answered - asked), answered - self.began);
        match batch {
            Some(Ok(_)) => report.batches += 1,
            _ => self.end(),
        }
        batch
    }
}

impl<B> FusedIterator for Epoch<'_, B> {}

impl<B> Drop for Epoch<'_, B> {
    fn drop(&mut self) {
        self.end();
    }
}

impl<B> fmt::Debug for Epoch<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Epoch").field("state", &self.state()).finish_non_exhaustive()
    }
}
