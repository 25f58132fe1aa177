//! `Cached`, under a loader with real workers.

use std::collections::HashMap;

use pickling_queue::data::{self, Cached, DataLoader, Dataset, Rng};
use pickling_queue::{Tensor, pickle};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
struct Images {
    len: usize,
    draws: bool,
    follows_epoch: bool,
    epoch: u64,
}

const PIXELS: usize = 100_000;

impl Dataset for Images {
    type Sample = (Tensor, u64);

    fn len(&self) -> usize {
        self.len
    }

    fn get(&self, index: usize, rng: &mut Rng) -> data::Result<Self::Sample> {
        let label = if self.draws { rng.bits() } else { index as u64 + self.epoch };
        Ok((Tensor::from_slice(&[index as u8; PIXELS], &[PIXELS])?, label))
    }

    fn set_epoch(&mut self, epoch: u64) {
        self.epoch = epoch * u64::from(self.follows_epoch);
    }
}

fn images(len: usize) -> Images {
    Images { len, ..Images::default() }
}

fn epochs<D: Dataset<Sample = (Tensor, u64)>>(dataset: D) -> Result<Vec<Vec<u8>>, String> {
    let builder = DataLoader::builder().batch_size(4).shuffle(true).workers(2);
    let (mut loader, mut batches) = (builder.build(dataset).unwrap(), Vec::new());
    for epoch in 0..3 {
        for batch in loader.epoch(epoch) {
            batches.push(pickle::to_vec(&batch.map_err(|error| error.to_string())?).unwrap());
        }
    }
    Ok(batches)
}

#[test]
fn batches_are_the_same_with_a_cache_of_any_size() {
    let expected = epochs(images(40)).unwrap();
    for (max_bytes, kept) in [(None, 40), (Some(u64::MAX), 40), (Some(1_050_000), 10), (Some(0), 0)]
    {
        let cached = Cached::new(images(40), max_bytes).unwrap();
        assert!(epochs(cached.clone()).unwrap() == expected);
        let stats = cached.stats();
        assert_eq!((stats.samples, stats.hits, stats.misses), (kept, 2 * kept, 120 - 2 * kept));
    }
}

#[test]
fn a_dataset_whose_samples_would_change_is_an_error() {
    let error = |dataset| epochs(Cached::new(dataset, None).unwrap()).unwrap_err();
    assert!(error(Images { draws: true, ..images(8) }).contains("draws random numbers"));
    assert!(error(Images { follows_epoch: true, ..images(8) }).contains("now differs"));
}

#[test]
fn a_map_in_a_sample_is_no_change() {
    #[derive(Serialize, Deserialize)]
    struct Tags;

    impl Dataset for Tags {
        type Sample = data::Listed<HashMap<u32, u32>>;

        fn len(&self) -> usize {
            1
        }

        fn get(&self, _: usize, _: &mut Rng) -> data::Result<Self::Sample> {
            Ok(data::Listed((0..100).map(|key| (key, key)).collect()))
        }
    }

    let cached = Cached::new(Tags, None).unwrap();
    (0..2).for_each(|_| assert_eq!(cached.get(0, &mut Rng::new(0)).unwrap().0.len(), 100));
}

#[cfg(feature = "fingerprint")]
#[test]
fn a_name_is_shared_only_by_equal_datasets() {
    let name = format!("images-{}", std::process::id());
    let first = Cached::named(&name, images(8), None).unwrap();
    first.get(3, &mut Rng::new(0)).unwrap();
    assert_eq!(Cached::named(&name, images(8), None).unwrap().stats().samples, 1);
    let refusal = Cached::named(&name, images(9), None).err();
    assert!(matches!(refusal, Some(data::CacheError::OtherDataset(_))));
    drop(first);
    assert_eq!(Cached::named(&name, images(9), None).unwrap().stats().samples, 0);
}
