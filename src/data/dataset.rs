//! The two kinds of dataset.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Collate, Plan, Result, Rng};

/// Samples that can be had by index. It is pickled once, and each worker gets a copy.
///
/// The tensors in it are not copied for each worker. Whatever cannot travel, such as a connection,
/// can be opened on first use in a `OnceCell` under `#[serde(skip)]`.
#[allow(clippy::len_without_is_empty, reason = "an author has enough to write")]
pub trait Dataset: Serialize + DeserializeOwned + Send + 'static {
    /// What [`get`](Self::get) gives.
    type Sample: Collate;

    /// How many samples there are.
    fn len(&self) -> usize;

    /// The sample at `index`, which is below [`len`](Self::len).
    ///
    /// Draw any random numbers from `rng`. It depends only on the seed, the epoch and `index`, so
    /// the sample is the same whichever worker makes it, and however often.
    fn get(&self, index: usize, rng: &mut Rng) -> Result<Self::Sample>;

    /// Tells each copy the epoch, before its first sample of that epoch. It must not change
    /// [`len`](Self::len), and must not depend on which epochs the copy has been told before.
    fn set_epoch(&mut self, _epoch: u64) {}
}

/// Samples that come as a stream. It is pickled once, and each worker gets a copy.
///
/// ```
/// use pickling_queue::data::{self, Pipe, Plan, Source};
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Serialize, Deserialize)]
/// struct Squares;
///
/// impl Source for Squares {
///     type Sample = u64;
///
///     fn stream(&self, plan: Plan) -> impl Iterator<Item = data::Result<u64>> {
///         (0..1000).shard(&plan).shuffle(&plan, 100).map(|n| Ok(n * n))
///     }
/// }
///
/// assert_eq!(Squares.stream(Plan::new().sharded(1, 4)).count(), 250);
/// ```
#[allow(clippy::len_without_is_empty, reason = "an author has enough to write")]
pub trait Source: Serialize + DeserializeOwned + Send + 'static {
    /// What the stream yields.
    type Sample: Collate;

    /// One shard's samples for one epoch.
    ///
    /// Mark where sharding and shuffling belong with the adapters of [`Pipe`](super::Pipe). With no
    /// mark, a loader shards the finished samples, so every worker makes them all. The same plan
    /// must give the same stream, since a loader replays it after a kill and on resuming. A replay
    /// that differs is an error.
    fn stream(&self, plan: Plan) -> impl Iterator<Item = Result<Self::Sample>>;

    /// How many items all the shards yield together. By default they are counted.
    ///
    /// A loader asks only to give several ranks the same number of steps, and does so before it
    /// pickles the source. An endless source returns `usize::MAX`.
    fn len(&mut self) -> usize {
        self.stream(Plan::new()).count()
    }

    /// What tells this stream from others. A loader refuses the [state](super::State) of one with
    /// another name. The default is the name of its type, so add whatever decides its samples.
    fn stream_name(&self) -> String {
        let path = std::any::type_name::<Self>().split('<').next().unwrap_or_default();
        path.rsplit("::").next().unwrap_or_default().into()
    }
}
