//! Choosing which samples an epoch has, and in which order.

use std::io;

use super::{Result, Rng};

/// Gives each epoch's indices, for [`LoaderBuilder::sampler`](super::LoaderBuilder::sampler).
///
/// All ranks get the same order, and each takes its share of every step.
#[allow(clippy::len_without_is_empty, reason = "an author has enough to write")]
pub trait Sampler: Send + Sync + 'static {
    /// How many indices an epoch has, if the dataset has this many `samples`.
    fn len(&self, samples: usize) -> usize {
        samples
    }

    /// The indices, which may repeat. They must depend only on `draw` and `rng`, since a loader asks
    /// again when it resumes.
    fn order(&self, draw: Draw, rng: &mut Rng) -> Result<Vec<usize>>;
}

/// What a [`Sampler`] is asked for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Draw {
    /// The epoch.
    pub epoch: u64,
    /// How many samples the dataset has.
    pub samples: usize,
    /// How many indices in a row make one step: the batch size times the number of ranks.
    pub step: usize,
    /// Whether the loader was told to shuffle.
    pub shuffle: bool,
}

fn one_for_each(what: &str, given: usize, draw: Draw) -> Result<()> {
    match draw.samples {
        samples if samples == given => Ok(()),
        samples => Err(format!("there are {given} {what}, and {samples} samples").into()),
    }
}

/// Draws each index at random, with replacement, and as often as its weight says.
#[derive(Clone, Debug)]
pub struct Weighted {
    /// The sum of the weights up to each.
    sums: Vec<f64>,
    draws: Option<usize>,
}

impl Weighted {
    /// Takes a weight for each sample. None may be negative, and not all may be zero.
    pub fn new(weights: impl IntoIterator<Item: Into<f64>>) -> io::Result<Self> {
        let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidInput, why);
        let (mut sums, mut sum) = (Vec::new(), 0.0);
        for weight in weights.into_iter().map(Into::<f64>::into) {
            if !(0.0..f64::INFINITY).contains(&weight) {
                return Err(invalid(format!("sample {} has the weight {weight}", sums.len())));
            }
            sum += weight;
            sums.push(sum);
        }
        match sum.is_normal() {
            true => Ok(Self { sums, draws: None }),
            false => Err(invalid(format!("the weights add up to {sum}"))),
        }
    }

    /// Sets how many indices an epoch has. The default is as many as there are samples.
    #[must_use]
    pub fn draws(self, draws: usize) -> Self {
        Self { draws: Some(draws), ..self }
    }
}

impl Sampler for Weighted {
    fn len(&self, samples: usize) -> usize {
        self.draws.unwrap_or(samples)
    }

    fn order(&self, draw: Draw, rng: &mut Rng) -> Result<Vec<usize>> {
        one_for_each("weights", self.sums.len(), draw)?;
        let total = self.sums[self.sums.len() - 1];
        let one = |_| {
            // The product may round up to the total, which lies past the last sample that has weight.
            let point = (rng.uniform() * total).min(total.next_down());
            self.sums.partition_point(|&sum| sum <= point)
        };
        Ok((0..self.len(draw.samples)).map(one).collect())
    }
}

/// Puts samples of like length in one batch, so that little padding is needed. Each comes once.
///
/// If the loader shuffles, each *bucket* of random samples is sorted, and all the batches then come in
/// a random order. Otherwise all the samples are sorted, with the shortest first.
#[derive(Clone, Debug)]
pub struct Bucketed {
    lengths: Vec<usize>,
    batches: usize,
}

impl Bucketed {
    /// Takes the length of each sample.
    pub fn new(lengths: impl IntoIterator<Item = usize>) -> Self {
        Self { lengths: lengths.into_iter().collect(), batches: 50 }
    }

    /// Sets how many batches a bucket has. More give less padding, and batches that vary less from
    /// one epoch to the next. The default is 50, and zero acts as one.
    #[must_use]
    pub fn batches_per_bucket(self, batches: usize) -> Self {
        Self { batches: batches.max(1), ..self }
    }
}

impl Sampler for Bucketed {
    fn order(&self, draw: Draw, rng: &mut Rng) -> Result<Vec<usize>> {
        one_for_each("lengths", self.lengths.len(), draw)?;
        let (mut order, length) = (Vec::from_iter(0..draw.samples), |&it: &usize| self.lengths[it]);
        if !draw.shuffle {
            order.sort_by_key(length);
            return Ok(order);
        }
        rng.shuffle(&mut order);
        // The short batch stays last, and is left unsorted, so that `drop_last` favours no length.
        let (whole, rest) = order.split_at_mut(draw.samples - draw.samples % draw.step);
        whole
            .chunks_mut(draw.step.saturating_mul(self.batches))
            .for_each(|it| it.sort_by_key(length));
        let mut steps = Vec::from_iter(whole.chunks(draw.step));
        rng.shuffle(&mut steps);
        Ok([&steps.concat()[..], rest].concat())
    }
}
