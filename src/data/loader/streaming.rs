//! Loading a stream. Each worker has a [lane](super::lane) of its own, and so a pool of its own.

use std::collections::BTreeMap;

use super::builder::Options;
use super::crew::{Crew, Maker, Shift};
use super::error::describe;
use super::lane::{Batch, Lane, Reply, Route};
use super::state::{Progress, Seat};
use super::{BadSample, Engine, LoadError, Run, State};
use crate::data::Source;
use crate::pickle::ReducerSet;
use crate::process::{JobError, PoolBuilder};

type Job = (Route, u64);
type Outcome<S> = Result<Reply<S>, JobError<Job>>;

pub(super) struct Streaming<S: Source, R> {
    maker: Maker<S, Crew<Job, Reply<S>, R>>,
    quota: Option<usize>,
    options: Options,
}

impl Options {
    fn lanes(self) -> usize {
        self.workers.max(1)
    }

    fn shards(self) -> usize {
        self.lanes().saturating_mul(self.ranks)
    }
}

impl<S: Source, R: ReducerSet> Streaming<S, R> {
    pub(super) fn new(
        mut source: S,
        options: Options,
        pool: PoolBuilder<R>,
    ) -> Result<Self, LoadError> {
        let quota = options.has_equal_steps().then(|| {
            let (len, shards, size) = (source.len(), options.shards(), options.batch_size);
            if options.drop_last { len / shards / size * size } else { len.div_ceil(shards) }
        });
        if options.workers == 0 {
            return Ok(Self { maker: Maker::Here(source), quota, options });
        }
        let pool = pool.workers(1).backlog(options.prefetch.saturating_mul(2));
        // A worker has its source until it exits, and its stream borrows from it.
        let setup = |source: S| Ok(Lane::new(&*Box::leak(Box::new(source))));
        let crew =
            Crew::new((pool, options.workers, options.keeps_workers), &source, setup, Lane::make)?;
        Ok(Self { maker: Maker::Workers(crew), quota, options })
    }
}

impl<S: Source, R: ReducerSet> Engine<Batch<S>> for Streaming<S, R> {
    fn fresh(&self) -> Progress {
        Progress::Stream { taken: Vec::new(), turn: 0, only_for: None }
    }

    fn check(&self, progress: &Progress) -> Result<(), String> {
        let Progress::Stream { taken, turn, only_for } = progress else {
            return Err("the state is of an indexed dataset, and this is a stream".into());
        };
        let (theirs, ours) = (taken.len(), self.options.lanes());
        if (theirs != ours && theirs != 0) || *turn >= ours {
            return Err(format!(
                "the stream was read by {theirs} workers, and this loader has {ours}"
            ));
        }
        only_for.map_or(Ok(()), |seat| self.options.check(seat))
    }

    fn steps(&self) -> Option<usize> {
        self.quota?.div_ceil(self.options.batch_size).checked_mul(self.options.lanes())
    }

    fn begin(&mut self, state: &State) -> Result<Box<dyn Run<Batch<S>> + '_>, LoadError> {
        let Progress::Stream { taken, turn, .. } = &state.progress else {
            unreachable!("it is fresh or checked")
        };
        let Options { rank, ranks, batch_size, drop_last, skips, .. } = self.options;
        let (&State { seed, epoch, shuffle, .. }, shards) = (state, self.options.shards());
        let track = |lane: usize| {
            // The ranks come first, so that a short stream is spread evenly over them.
            let (shard, quota) = (lane * ranks + rank, self.quota);
            let route =
                Route { seed, epoch, shuffle, shard, shards, batch_size, drop_last, skips, quota };
            let taken = taken.get(lane).copied().unwrap_or(0);
            Track { route, taken, submitted: taken, ready: BTreeMap::new() }
        };
        let mut run = StreamRun {
            tracks: (0..self.options.lanes()).map(track).collect(),
            turn: *turn,
            options: self.options,
            maker: match &mut self.maker {
                Maker::Here(source) => Maker::Here(Lane::new(&*source)),
                Maker::Workers(crew) => Maker::Workers(crew.shift()?),
            },
        };
        (0..run.tracks.len()).for_each(|lane| run.prefetch(lane));
        Ok(Box::new(run))
    }
}

/// What `taken` is for a lane that has ended. It suits formats whose integers are floats.
const ENDED: u64 = 1 << 53;

/// The parent's view of a lane.
struct Track<S: Source> {
    route: Route,
    taken: u64,
    submitted: u64,
    ready: BTreeMap<u64, Outcome<S>>,
}

struct StreamRun<'a, S: Source, R> {
    maker: Maker<Lane<'a, S>, Shift<'a, Job, Reply<S>, R>>,
    tracks: Vec<Track<S>>,
    turn: usize,
    options: Options,
}

impl<S: Source, R: ReducerSet> StreamRun<'_, S, R> {
    fn prefetch(&mut self, lane: usize) {
        let (Maker::Workers(shift), lanes) = (&self.maker, self.tracks.len() as u64) else {
            return;
        };
        let track = &mut self.tracks[lane];
        while track.taken < ENDED && track.submitted - track.taken < self.options.prefetch as u64 {
            let number = track.submitted.wrapping_mul(lanes).wrapping_add(lane as u64);
            shift.submit(lane, number, (track.route, track.submitted));
            track.submitted += 1;
        }
    }

    /// The next batch of the lane whose turn it is, or of any if order does not matter.
    fn next_reply(&mut self) -> Option<(usize, Outcome<S>)> {
        let lanes = self.tracks.len();
        let in_turn = (self.turn..lanes).chain(0..self.turn);
        let open = in_turn.filter(|&lane| self.tracks[lane].taken < ENDED);
        let open: Vec<usize> = open.take(if self.options.is_ordered { 1 } else { lanes }).collect();
        let first = *open.first()?;
        let shift = match &mut self.maker {
            Maker::Here(lane) => {
                return Some((
                    first,
                    Ok(lane.make((self.tracks[first].route, self.tracks[first].taken))),
                ));
            }
            Maker::Workers(shift) => shift,
        };
        loop {
            for &lane in &open {
                let track = &mut self.tracks[lane];
                if let Some(reply) = track.ready.remove(&track.taken) {
                    return Some((lane, reply));
                }
            }
            let (number, reply) = shift.wait();
            self.tracks[number as usize % lanes].ready.insert(number / lanes as u64, reply);
        }
    }
}

impl<S: Source, R: ReducerSet> Run<Batch<S>> for StreamRun<'_, S, R> {
    fn next(&mut self, skipped: &mut Vec<BadSample>) -> Result<Option<Batch<S>>, LoadError> {
        while let Some((lane, reply)) = self.next_reply() {
            let track = &mut self.tracks[lane];
            let failed = |error| format!("in shard {}, {}", track.route.shard, describe(&error));
            let (made, is_last) = reply.map_err(failed).map_err(LoadError::Batch)?;
            let batch = made.open(self.options.skips, skipped)?;
            track.taken = if is_last { ENDED } else { track.taken + 1 };
            self.turn = (lane + 1) % self.tracks.len();
            self.prefetch(lane);
            if batch.is_some() {
                return Ok(batch);
            }
        }
        Ok(None)
    }

    fn progress(&self) -> Progress {
        let taken: Vec<u64> = self.tracks.iter().map(|track| track.taken).collect();
        if taken.iter().all(|&taken| taken == 0) {
            return Progress::Stream { taken: Vec::new(), turn: 0, only_for: None };
        }
        let Options { rank, ranks, is_ordered, .. } = self.options;
        let is_common = ranks == 1 || (is_ordered && self.options.has_equal_steps());
        let seat = Seat { rank: (!is_common).then_some(rank), ..self.options.seat() };
        Progress::Stream { taken, turn: self.turn, only_for: Some(seat) }
    }
}
