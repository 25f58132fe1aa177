//! Making one batch of whatever samples turn out to be good.

use serde::{Deserialize, Serialize};

use super::{BadSample, LoaderError};
use crate::data::{Collate, Result};
use crate::process::{catch, with_causes};

/// What a worker sends for a step.
#[derive(Serialize, Deserialize)]
pub(super) struct MadeBatch<B> {
    /// The batch, or `None` if no sample was good.
    pub batch: Option<Result<B, String>>,
    pub bad: Vec<BadSample>,
}

impl<B> MadeBatch<B> {
    /// The batch, with the bad samples either skipped or raised.
    pub(super) fn open(
        self,
        skips: bool,
        skipped: &mut Vec<BadSample>,
    ) -> Result<Option<B>, LoaderError> {
        let mut bad = self.bad.into_iter();
        if !skips && let Some(first) = bad.next() {
            return Err(LoaderError::Sample(first));
        }
        let batch = self.batch.transpose().map_err(LoaderError::Batch)?;
        skipped.extend(bad);
        Ok(batch)
    }
}

/// Runs an author's code, and gives the text of its error or its panic.
pub(super) fn attempt<T>(work: impl FnOnce() -> Result<T>) -> Result<T, String> {
    match catch(work) {
        Ok(outcome) => outcome.map_err(with_causes),
        Err(panic) => Err(panic.to_string()),
    }
}

/// Samples on their way into a batch.
pub(super) struct Gathered<S> {
    shard: Option<usize>,
    good: Vec<(usize, S)>,
    bad: Vec<BadSample>,
}

impl<S: Collate> Gathered<S> {
    pub(super) fn new(shard: Option<usize>) -> Self {
        Self { shard, good: Vec::new(), bad: Vec::new() }
    }

    pub(super) fn add(&mut self, index: usize, sample: Result<S, String>) {
        match sample {
            Ok(sample) => self.good.push((index, sample)),
            Err(cause) => self.bad.push(BadSample { index, shard: self.shard, cause }),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.good.len()
    }

    pub(super) fn has_bad(&self) -> bool {
        !self.bad.is_empty()
    }

    pub(super) fn discard_good(&mut self) {
        self.good.clear();
    }

    pub(super) fn finish(self) -> MadeBatch<S::Batch> {
        let Self { shard, good, mut bad } = self;
        let causes = mismatches(&good);
        let mut samples = Vec::with_capacity(good.len());
        for ((index, sample), cause) in good.into_iter().zip(causes) {
            match cause {
                None => samples.push(sample),
                Some(cause) => bad.push(BadSample { index, shard, cause }),
            }
        }
        MadeBatch { batch: (!samples.is_empty()).then(|| attempt(|| S::collate(samples))), bad }
    }
}

/// How each sample differs from the commonest kind, since the odd one may well be the first.
fn mismatches<S: Collate>(samples: &[(usize, S)]) -> Vec<Option<String>> {
    let against =
        |model: &S| samples.iter().map(|(_, one)| one.mismatch(model)).collect::<Vec<_>>();
    let Some((_, first)) = samples.first() else { return Vec::new() };
    let causes = against(first);
    let odd = |causes: &[Option<String>]| causes.iter().flatten().count();
    if 2 * odd(&causes) <= samples.len() {
        return causes;
    }
    // Boyer and Moore's vote, which finds a majority if there is one.
    let (mut leader, mut lead) = (first, 0usize);
    for (_, sample) in samples {
        leader = if lead == 0 { sample } else { leader };
        lead = if sample.mismatch(leader).is_none() { lead + 1 } else { lead.saturating_sub(1) };
    }
    std::cmp::min_by_key(causes, against(leader), |causes| odd(causes))
}
