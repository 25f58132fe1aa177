//! Rust's face on a cache.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::{CacheError, CacheStats, Store};
use crate::data::{Dataset, Error, Result, Rng};
use crate::pickle::{self, Reduced};

/// A dataset that keeps each sample of another in shared memory from its first use, once for all
/// workers, across epochs and kills. It evicts nothing.
///
/// The inner dataset must give the same sample each time. It is an error if it draws from its `rng`, or
/// if the first kept sample that a worker reads in an epoch differs when it is loaded again. To augment
/// the samples, hold the `Cached` in a dataset of your own.
///
/// ```
/// use pickling_queue::data::{self, Cached, DataLoader, Dataset, Rng};
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Clone, Serialize, Deserialize)]
/// struct Slow;
///
/// impl Dataset for Slow {
///     type Sample = u64;
///
///     fn len(&self) -> usize {
///         100
///     }
///
///     fn get(&self, index: usize, _: &mut Rng) -> data::Result<u64> {
///         Ok((0..=index as u64).sum())
///     }
/// }
///
/// pickling_queue::init();
///
/// let cached = Cached::new(Slow, None)?;
/// let mut loader = DataLoader::builder().batch_size(10).build(cached.clone())?;
/// for epoch in 0..3 {
///     assert_eq!(loader.epoch(epoch).collect::<Result<Vec<_>, _>>()?.len(), 10);
/// }
/// assert_eq!((cached.stats().misses, cached.stats().hits), (100, 200));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Cached<D> {
    dataset: D,
    store: Arc<Store>,
    /// Whether a kept sample has been compared with a fresh one in this epoch.
    is_checked: AtomicBool,
}

impl<D: Dataset> Cached<D> {
    /// A cache of up to `max_bytes`, or else half of the arena's limit. It also stops growing while
    /// less than a quarter of that limit is free.
    pub fn new(dataset: D, max_bytes: Option<u64>) -> Result<Self, CacheError> {
        Ok(Self::on(Store::new(dataset.len(), max_bytes)?.into(), dataset))
    }

    /// The cache that another program on this machine has under `name`, or else a new one.
    ///
    /// It is an error if that program's dataset has another type, fingerprint or working directory.
    /// The first program's `max_bytes` counts.
    #[cfg(feature = "fingerprint")]
    pub fn named(name: &str, dataset: D, max_bytes: Option<u64>) -> Result<Self, CacheError> {
        let place = std::env::current_dir().ok().map(|it| it.display().to_string());
        let identity = crate::fingerprint(&(std::any::type_name::<D>(), &dataset, place))
            .map_err(|error| CacheError::NoFingerprint(error.to_string()))?;
        let size = (dataset.len(), max_bytes);
        Ok(Self::on(Store::named(name, *identity.as_bytes(), size, &mut || true)?.into(), dataset))
    }

    /// Its hits and its size, over all the processes that share it.
    pub fn stats(&self) -> CacheStats {
        self.store.stats()
    }
}

impl<D> Cached<D> {
    fn on(store: Arc<Store>, dataset: D) -> Self {
        Self { dataset, store, is_checked: false.into() }
    }
}

impl<D: Dataset<Sample: Serialize + DeserializeOwned>> Cached<D> {
    fn load(&self, index: usize, rng: &Rng) -> Result<Vec<u8>> {
        let mut copy = rng.clone();
        let sample = self.dataset.get(index, &mut copy)?;
        if copy.bits() != rng.clone().bits() {
            return Err("the dataset draws random numbers as it loads, and a cache would repeat \
                        them in every epoch; move that step into a dataset around the cache"
                .into());
        }
        Ok(pickle::to_vec(&sample)?)
    }
}

/// A `HashMap` is written in another order each time, so the order of the bytes is left aside.
fn have_same_bytes(kept: &[u8], fresh: &[u8]) -> bool {
    let counts = |bytes: &[u8]| {
        let mut counts = [0usize; 256];
        bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        counts
    };
    kept == fresh || counts(kept) == counts(fresh)
}

impl<D: Dataset<Sample: Serialize + DeserializeOwned>> Dataset for Cached<D> {
    type Sample = D::Sample;

    fn len(&self) -> usize {
        self.dataset.len()
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<D::Sample> {
        let kept = self.store.get(index, |len, copy| {
            let mut bytes = vec![0; len];
            copy(&mut bytes).map(|()| bytes).map_err(Error::from)
        })?;
        let Some(kept) = kept.and_then(|mut parts| parts.pop()) else {
            let fresh = self.load(index, rng)?;
            self.store.insert(index, &[&fresh]);
            return Ok(pickle::from_slice(&fresh)?);
        };
        if !self.is_checked.load(Relaxed) && !have_same_bytes(&kept, &self.load(index, rng)?) {
            return Err(format!("sample {index} now differs from the one that was cached").into());
        }
        self.is_checked.store(true, Relaxed);
        Ok(pickle::from_slice(&kept)?)
    }

    fn set_epoch(&mut self, epoch: u64) {
        self.dataset.set_epoch(epoch);
        *self.is_checked.get_mut() = false;
    }
}

/// The clone shares the cache.
impl<D: Clone> Clone for Cached<D> {
    fn clone(&self) -> Self {
        Self::on(self.store.clone(), self.dataset.clone())
    }
}

impl<D: fmt::Debug> fmt::Debug for Cached<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cached").field(&self.dataset).field(&self.store.stats()).finish()
    }
}

/// It can go to a worker or on a queue, and shares its cache from there. It cannot go in a file.
impl<D: Serialize> Serialize for Cached<D> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let descriptors = self.store.export().map_err(ser::Error::custom)?;
        (&self.dataset, Vec::from_iter(descriptors.into_iter().map(Reduced))).serialize(serializer)
    }
}

impl<'de, D: Deserialize<'de>> Deserialize<'de> for Cached<D> {
    fn deserialize<R: Deserializer<'de>>(deserializer: R) -> Result<Self, R::Error> {
        let (dataset, descriptors) = <(D, Vec<Reduced<OwnedFd>>)>::deserialize(deserializer)?;
        let store = Store::import(descriptors.into_iter().map(|it| it.0).collect());
        Ok(Self::on(store.map_err(de::Error::custom)?.into(), dataset))
    }
}
