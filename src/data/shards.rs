//! The usual pipe for a folder of pickled lists.

use std::ffi::OsString;
use std::marker::PhantomData;
use std::ops::Range;
use std::path::Path;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::{Collate, Pipe, Plan, Result, Source, TryPipe, list_files};

/// A file, the range of its items to read, and the step between them.
type Part = (usize, Range<usize>, usize);

const EXTENSIONS: [&str; 4] = ["pkl", "pickle", "pck", "p"];

/// The items of the pickled lists in a folder: listed, sharded, opened, unpickled and shuffled.
///
/// Each shard reads only its own files if there are enough to go round. Once the items have been
/// counted, as for [`take`](Self::take) or for training on several ranks, the shards are equal to
/// within one item.
///
/// ```no_run
/// use pickling_queue::Tensor;
/// use pickling_queue::data::{DataLoader, PickledShards};
///
/// let shards = PickledShards::<(Tensor, i64)>::open("data/train")?.take(10_000);
/// let loader = DataLoader::builder().batch_size(32).shuffle(true).build_streaming(shards)?;
/// # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
/// ```
#[derive(Debug, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct PickledShards<T> {
    /// Not `PathBuf`s, which serde takes only if they are UTF-8.
    files: Vec<OsString>,
    /// How many of each file's items are wanted, once that is known.
    counts: Option<Vec<usize>>,
    buffer: usize,
    #[serde(skip)]
    item: PhantomData<fn() -> T>,
}

impl<T> PickledShards<T> {
    /// Finds the files below `folder` that end in `.pkl`, `.pickle`, `.pck` or `.p`, in any case.
    /// It is an error if there are none.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let is_pickle =
            |end: &std::ffi::OsStr| EXTENSIONS.iter().any(|e| end.eq_ignore_ascii_case(e));
        let files = list_files(&folder).filter_by_path(super::PathPart::Extension, is_pickle);
        let files: Vec<_> = files.collect::<Result<_>>()?;
        if files.is_empty() {
            let (folder, ends) = (folder.as_ref().display(), EXTENSIONS.join(", ."));
            return Err(format!("no file in {folder} ends in .{ends}; use from_files").into());
        }
        Ok(Self::from_files(files))
    }

    /// Reads these files, whatever they are called.
    pub fn from_files(files: impl IntoIterator<Item: AsRef<Path>>) -> Self {
        let files = files.into_iter().map(|file| file.as_ref().into()).collect();
        Self { files, counts: None, buffer: 1000, item: PhantomData }
    }

    /// Sets how many items each shard mixes at a time, on top of the order of the files. The
    /// default is 1,000.
    #[must_use]
    pub fn shuffle_buffer(self, buffer: usize) -> Self {
        Self { buffer, ..self }
    }

    /// Keeps the first `n` items, which are the same in every epoch. It reads as many files as it
    /// takes to count them.
    #[must_use]
    pub fn take(mut self, n: usize) -> Self {
        self.count(n);
        self
    }

    /// Counts the items, and forgets those after the first `limit`.
    fn count(&mut self, limit: usize) -> usize {
        let (known, mut counts, mut total) = (self.counts.take(), Vec::new(), 0);
        for (place, file) in self.files.iter().enumerate() {
            if total == limit {
                break;
            }
            let count =
                known.as_ref().map_or_else(|| read::<IgnoredAny>(file).count(), |all| all[place]);
            counts.push(count.min(limit - total));
            total += counts[place];
        }
        self.files.truncate(counts.len());
        self.counts = Some(counts);
        total
    }

    /// What one shard reads, if the files come in this order.
    fn parts(&self, order: Vec<usize>, (index, shards): (usize, usize)) -> Vec<Part> {
        let files = order.into_iter();
        let Some(counts) = &self.counts else {
            // With fewer files than shards, several shards split each file between them.
            let groups = shards.min(files.len()).max(1);
            let sharers = (shards - index % groups).div_ceil(groups);
            let own = files.skip(index % groups).step_by(groups).filter(|_| index < shards);
            return own.map(|file| (file, index / groups..usize::MAX, sharers)).collect();
        };
        let total: usize = counts.iter().sum();
        // The longer parts come first, as they do when items are dealt out in turn.
        let edge = |shard: usize| shard.min(shards) * (total / shards) + shard.min(total % shards);
        let (wanted, mut before) = (edge(index)..edge(index.saturating_add(1)), 0);
        let part = |file: usize| {
            let within = |edge: usize| edge.saturating_sub(before).min(counts[file]);
            let range = within(wanted.start)..within(wanted.end);
            before += counts[file];
            (!range.is_empty()).then_some((file, range, 1))
        };
        files.filter_map(part).collect()
    }
}

fn read<T: DeserializeOwned>(file: &OsString) -> impl Iterator<Item = Result<T>> {
    std::iter::once(Ok(file)).open_files().unpickle_items()
}

impl<T: Collate + DeserializeOwned> Source for PickledShards<T> {
    type Sample = T;

    fn stream(&self, plan: Plan) -> impl Iterator<Item = Result<T>> {
        let order = plan.as_whole(|| (0..self.files.len()).shuffle(&plan, usize::MAX).collect());
        // Not before the first item, when it is known whether a later mark does the sharding.
        let lazy = plan.clone();
        let parts = std::iter::once_with(move || self.parts(order, lazy.claim_shard())).flatten();
        let items = parts.flat_map(|(file, range, step)| {
            read(&self.files[file]).take(range.end).skip(range.start).step_by(step)
        });
        items.shuffle(&plan, self.buffer)
    }

    fn len(&mut self) -> usize {
        self.count(usize::MAX)
    }
}

impl<T> Clone for PickledShards<T> {
    fn clone(&self) -> Self {
        Self { files: self.files.clone(), counts: self.counts.clone(), ..*self }
    }
}
