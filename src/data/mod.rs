//! Data pipes, and a [`DataLoader`] that outlives its workers.
//!
//! A [`Dataset`] gives samples by index, and a [`Source`] streams them through the adapters of
//! [`Pipe`]. The loader reads either in worker processes, and [collates](Collate) the samples
//! straight into shared memory.
//!
//! ```
//! use pickling_queue::data::{self, DataLoader, Dataset, Rng};
//! use pickling_queue::Tensor;
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Serialize, Deserialize)]
//! struct Noise(usize);
//!
//! impl Dataset for Noise {
//!     type Sample = (Tensor, usize);
//!
//!     fn len(&self) -> usize {
//!         self.0
//!     }
//!
//!     fn get(&self, index: usize, rng: &mut Rng) -> data::Result<Self::Sample> {
//!         Ok((Tensor::from_slice(&[rng.uniform(), rng.uniform()], &[2])?, index % 10))
//!     }
//! }
//!
//! pickling_queue::init();
//!
//! let mut loader = DataLoader::builder().batch_size(32).shuffle(true).build(Noise(320))?;
//! for epoch in 0..2 {
//!     for batch in loader.epoch(epoch) {
//!         let (points, labels) = batch?;
//!         assert_eq!((points.shape(), labels.shape()), (&[32, 2][..], &[32][..]));
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub(crate) mod cache;
mod collate;
mod dataset;
mod loader;
mod pipes;
mod random;
mod samplers;
mod shards;
mod structs;
mod uneven;

pub use cache::{CacheError, CacheStats, Cached};
pub use collate::{Collate, Listed, VecItem};
pub use dataset::{Dataset, Source};
pub use loader::{
    BadSample, DataLoader, Epoch, LoaderBuilder, LoaderError, Repeated, Report, State,
};
pub use pipes::{HasPath, IntoEntries, PathPart, Pipe, Plan, TryPipe, list_files};
pub use random::Rng;
pub use samplers::{Bucketed, Draw, Sampler, Weighted};
pub use shards::PickledShards;
pub use uneven::{Optional, Padded, PaddedBatch, Ragged};

/// Why a sample could not be had. `?` turns any error into it.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// A sample, or any other item of a pipe, or why there is none.
pub type Result<T, E = Error> = std::result::Result<T, E>;
