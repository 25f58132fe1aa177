//! The loader with two workers. The loop sums all of each batch, and checks the sum.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{OnceLock, mpsc};
use std::time::Instant;

use image::imageops::FilterType;
use pickling_queue::data::{self, Collate, DataLoader, Dataset, PathPart, Rng, TryPipe};
use pickling_queue::{PicklingQueue, Tensor, TensorMut};
use serde::{Deserialize, Serialize};

use crate::tensors::private_bytes;

const BATCH: usize = 32;
const SHAPE: [usize; 3] = [3, 224, 224];

/// Every batch holds the same samples, so its sum is known.
#[derive(Clone, Serialize, Deserialize)]
enum Samples {
    Ready(Vec<Tensor>),
    Photos(Vec<PathBuf>),
}

impl Dataset for Samples {
    type Sample = Tensor;

    fn len(&self) -> usize {
        1 << 30
    }

    fn get(&self, index: usize, _: &mut Rng) -> data::Result<Tensor> {
        let paths = match self {
            Self::Ready(samples) => return Ok(samples[index % BATCH].clone()),
            Self::Photos(paths) => paths,
        };
        let image = image::open(&paths[index % BATCH % paths.len()])?;
        let image = image.resize_exact(224, 224, FilterType::Triangle).into_rgb8();
        let mut tensor = TensorMut::empty::<f32>(&SHAPE)?;
        for (channel, plane) in tensor.as_mut_slice::<f32>()?.chunks_mut(224 * 224).enumerate() {
            let levels = image.pixels().map(|pixel| f32::from(pixel[channel]) / 255.0);
            plane.iter_mut().zip(levels).for_each(|(value, level)| *value = level);
        }
        Ok(tensor.freeze())
    }
}

impl Samples {
    fn photos() -> Self {
        static FOLDER: OnceLock<String> = OnceLock::new();
        let folder = || std::env::var("PHOTOS").unwrap_or_else(|_| crate::python::ask("photos"));
        let is_jpeg =
            |end: &std::ffi::OsStr| ["jpg", "jpeg"].iter().any(|e| end.eq_ignore_ascii_case(e));
        let paths = data::list_files(FOLDER.get_or_init(folder))
            .filter_by_path(PathPart::Extension, is_jpeg);
        Self::Photos(paths.collect::<Result<_, _>>().unwrap())
    }

    fn batch(&self) -> Tensor {
        let sample = |index| self.get(index, &mut Rng::new(0)).unwrap();
        Tensor::collate((0..BATCH).map(sample).collect()).unwrap()
    }
}

fn sum(batch: &Tensor) -> u32 {
    batch.as_slice::<f32>().unwrap().iter().fold(0, |sum, x| sum.wrapping_add(x.to_bits()))
}

/// The clock starts after one batch from each worker, and stops after as many from each.
fn rate(count: usize, expected: u32, mut batches: impl Iterator<Item = Tensor>) -> f64 {
    let mut take = |count| assert!(batches.by_ref().take(count).all(|one| sum(&one) == expected));
    take(2);
    let began = Instant::now();
    take(count);
    count as f64 / began.elapsed().as_secs_f64()
}

fn load(samples: Samples, count: usize) -> f64 {
    let expected = sum(&samples.batch());
    let mut loader = DataLoader::builder().workers(2).batch_size(BATCH).build(samples).unwrap();
    rate(count, expected, loader.epoch(0).map(Result::unwrap))
}

pub fn floats() -> f64 {
    let sample = |_| {
        let values: Vec<f32> = rand::random_iter().take(SHAPE.iter().product()).collect();
        Tensor::from_slice(&values, &SHAPE).unwrap()
    };
    load(Samples::Ready((0..BATCH).map(sample).collect()), 500)
}

pub fn photos() -> f64 {
    load(Samples::photos(), 16)
}

pub fn photos_on_threads() -> f64 {
    let samples = &Samples::photos();
    let expected = sum(&samples.batch());
    std::thread::scope(|scope| {
        let lanes = [(); 2].map(|()| {
            let (sender, receiver) = mpsc::sync_channel(2);
            scope.spawn(move || while sender.send(samples.batch()).is_ok() {});
            receiver
        });
        rate(16, expected, lanes.iter().cycle().map(|lane| lane.recv().unwrap()))
    })
}

/// Samples of 16 KiB, and the workers that make them.
#[derive(Serialize, Deserialize)]
struct Made(usize);

impl Dataset for Made {
    type Sample = (Vec<f32>, u32);

    fn len(&self) -> usize {
        self.0
    }

    fn get(&self, index: usize, _: &mut Rng) -> data::Result<Self::Sample> {
        Ok((vec![index as f32; 4096], std::process::id()))
    }
}

/// The whole arena and the private memory of all three processes, after a shuffled epoch.
pub fn memory_here(len: usize) -> f64 {
    let builder = DataLoader::builder().workers(2).batch_size(256).shuffle(true);
    let (mut loader, mut pids) =
        (builder.build(Made(len)).unwrap(), BTreeSet::from([std::process::id()]));
    for batch in loader.epoch(0) {
        pids.insert(batch.unwrap().1.as_slice::<u32>().unwrap()[0]);
    }
    let arena = PicklingQueue::<()>::new().unwrap().stats();
    let private: u64 = pids.into_iter().map(private_bytes).sum();
    (private + arena.bytes_in_use + arena.bytes_cached) as f64 / f64::from(1 << 20)
}
