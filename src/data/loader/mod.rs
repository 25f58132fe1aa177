//! The loader. Its two kinds, [`indexed`] and [`streaming`], each turn an epoch into a [`Run`].

mod batch;
mod builder;
mod checksum;
mod engine;
mod error;
mod indexed;
mod options;
mod order;
mod report;
mod schedule;
mod shard_reader;
mod state;
mod streaming;
mod workers;

use std::fmt;
use std::iter::FusedIterator;
use std::time::Instant;

pub use builder::LoaderBuilder;
pub use error::{BadSample, LoaderError};
pub use report::{Repeated, Report};
pub use state::State;

use self::engine::{Engine, Run};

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
            Err(LoaderError::State(format!(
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
    pub fn resume(&mut self, state: &State) -> Result<(), LoaderError> {
        state.check().and_then(|()| self.engine.check(state)).map_err(LoaderError::State)?;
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
    /// Why the epoch could not begin.
    failure: Option<LoaderError>,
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

    /// How the epoch has gone so far.
    pub fn report(&self) -> &Report {
        &self.record.report
    }

    fn end(&mut self) {
        self.record.state = self.state();
        self.run = None;
    }
}

impl<B> Iterator for Epoch<'_, B> {
    type Item = Result<B, LoaderError>;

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
