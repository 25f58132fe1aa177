//! The usual pipe for a folder of shards.

use std::ffi::OsString;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::path::Path;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::pipes::{Holding, flatten, samples};
use super::{Collate, Pipe, Plan, Result, Source, TryPipe, list_files};

/// The items that one shard reads from one file.
struct FilePart {
    /// The file's index.
    file: usize,
    range: Range<usize>,
    step: usize,
}

const PICKLES: [&str; 8] = ["pkl", "pickle", "pck", "p", "pt", "pth", "joblib", "jbl"];
/// Files of arrays may be the shards, or lie beside them with their means or their labels' names.
const ARRAYS: [&str; 4] = ["npy", "npz", "safetensors", "mat"];
/// Files with these extensions say what is in a folder, and hold no samples.
const NOTES: [&str; 7] = ["md", "rst", "txt", "json", "yaml", "yml", "toml"];
const COMPRESSORS: [&str; 10] =
    ["z", "zlib", "gz", "gzip", "bz2", "xz", "lzma", "lz4", "zst", "zstd"];

fn ends_in(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|end| extensions.iter().any(|it| end.eq_ignore_ascii_case(it)))
}

/// Whether `path` ends in one of `extensions`, with a compressor's after that or without.
fn is_of(path: &Path, extensions: &[&str]) -> bool {
    ends_in(path, extensions)
        || (ends_in(path, &COMPRESSORS) && ends_in(&path.with_extension(""), extensions))
}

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
/// let shards = PickledShards::<(Tensor, i64)>::in_folder("data/train")?.take(10_000);
/// let loader = DataLoader::builder().batch_size(32).shuffle(true).build_streaming(shards)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct PickledShards<T> {
    /// The paths are not `PathBuf`s, which serde takes only if they are UTF-8.
    files: Vec<OsString>,
    /// How many of each file's items are wanted, once that is known.
    counts: Option<Vec<usize>>,
    buffer: usize,
    holding: Holding,
    #[serde(skip)]
    item: PhantomData<fn() -> T>,
}

impl<T> PickledShards<T> {
    /// Finds the files below `folder` that end in `.pkl`, `.pickle`, `.pck`, `.p`, `.pt`, `.pth`,
    /// `.joblib` or `.jbl`, in any case, and compressed or not. Only if there are none does it take
    /// `.npy`, `.npz`, `.safetensors` and `.mat`.
    ///
    /// It is an error if it finds nothing, or would pass over any file but a hidden one or a note:
    /// one that ends in `.md`, `.rst`, `.txt`, `.json`, `.yaml`, `.yml` or `.toml`. Reading any but
    /// plain pickles needs the feature `files`, and is an error without it.
    pub fn in_folder(folder: impl AsRef<Path>) -> io::Result<Self> {
        let files: Vec<_> = list_files(&folder).collect::<Result<_>>().map_err(io::Error::other)?;
        let kinds = [&PICKLES[..], &ARRAYS];
        let Some(ends) = kinds.into_iter().find(|ends| files.iter().any(|it| is_of(it, ends)))
        else {
            let (folder, ends) = (folder.as_ref().display(), PICKLES.join(", ."));
            let why = format!("no file in {folder} ends in .{ends}; use in_folder_where");
            return Err(io::Error::new(io::ErrorKind::NotFound, why));
        };
        let (shards, mut others): (Vec<_>, Vec<_>) = files.iter().partition(|it| is_of(it, ends));
        others.retain(|it| !ends_in(it, &NOTES));
        if let Some(first) = others.first() {
            let (count, first) = (others.len(), first.display());
            let why = format!(
                "{count} files such as {first} lie among the shards, and would not be read; choose \
                 with in_folder_where"
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        Ok(Self::from_files(shards))
    }

    /// Finds the files below `folder` for which `is_shard` holds. It is an error if there are none.
    pub fn in_folder_where(
        folder: impl AsRef<Path>,
        mut is_shard: impl FnMut(&Path) -> bool,
    ) -> io::Result<Self> {
        let mut files: Vec<_> =
            list_files(&folder).collect::<Result<_>>().map_err(io::Error::other)?;
        files.retain(|file| is_shard(file));
        if files.is_empty() {
            let why = format!("no file in {} was chosen", folder.as_ref().display());
            return Err(io::Error::new(io::ErrorKind::NotFound, why));
        }
        Ok(Self::from_files(files))
    }

    /// Reads these files, whatever they are called.
    pub fn from_files(files: impl IntoIterator<Item: AsRef<Path>>) -> Self {
        let files = files.into_iter().map(|file| file.as_ref().into()).collect();
        Self { files, counts: None, buffer: 1000, holding: Holding::List, item: PhantomData }
    }

    /// Takes each pickle for one item, and not for a list of them.
    ///
    /// # Panics
    ///
    /// If the items have been counted already, as by [`take`](Self::take).
    #[must_use]
    pub fn one_item_per_pickle(self) -> Self {
        self.holding(Holding::One)
    }

    /// Takes each file for a dict of columns, as CIFAR's are, and each item for a row of those under
    /// `keys`. See [`unpickle_columns`](TryPipe::unpickle_columns).
    ///
    /// # Panics
    ///
    /// If the items have been counted already, as by [`take`](Self::take).
    #[must_use]
    pub fn columns(self, keys: &[&str]) -> Self {
        self.holding(Holding::Columns(keys.iter().map(|&key| key.into()).collect()))
    }

    fn holding(self, holding: Holding) -> Self {
        assert!(
            self.counts.is_none(),
            "say how the files hold their items before they are counted"
        );
        Self { holding, ..self }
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
            let count = known
                .as_ref()
                .map_or_else(|| read::<IgnoredAny>(file, &self.holding).count(), |all| all[place]);
            counts.push(count.min(limit - total));
            total += counts[place];
        }
        self.files.truncate(counts.len());
        self.counts = Some(counts);
        total
    }

    /// What one shard reads, if the files come in this order.
    fn parts(&self, order: Vec<usize>, (index, shards): (usize, usize)) -> Vec<FilePart> {
        let files = order.into_iter();
        let Some(counts) = &self.counts else {
            // With fewer files than shards, several shards split each file between them.
            let groups = shards.min(files.len()).max(1);
            let sharers = (shards - index % groups).div_ceil(groups);
            let own = files.skip(index % groups).step_by(groups).filter(|_| index < shards);
            return own
                .map(|file| FilePart { file, range: index / groups..usize::MAX, step: sharers })
                .collect();
        };
        let total: usize = counts.iter().sum();
        // The longer parts come first, as they do when items are dealt out in turn.
        let edge = |shard: usize| shard.min(shards) * (total / shards) + shard.min(total % shards);
        let (wanted, mut before) = (edge(index)..edge(index.saturating_add(1)), 0);
        let part = |file: usize| {
            let within = |edge: usize| edge.saturating_sub(before).min(counts[file]);
            let range = within(wanted.start)..within(wanted.end);
            before += counts[file];
            (!range.is_empty()).then_some(FilePart { file, range, step: 1 })
        };
        files.filter_map(part).collect()
    }
}

fn read<T: DeserializeOwned>(
    file: &OsString,
    holding: &Holding,
) -> impl Iterator<Item = Result<T>> {
    let files = std::iter::once(Ok(file)).open_files();
    flatten(files.try_map(|file| Ok(samples(file, holding.clone()))))
}

impl<T: Collate + DeserializeOwned> Source for PickledShards<T> {
    type Sample = T;

    fn stream(&self, plan: Plan) -> impl Iterator<Item = Result<T>> {
        let order = plan.as_whole(|| (0..self.files.len()).shuffle(&plan, usize::MAX).collect());
        // The shard is claimed at the first item, when it is known whether a later mark does the sharding.
        let lazy = plan.clone();
        let parts = std::iter::once_with(move || self.parts(order, lazy.claim_shard())).flatten();
        let items = parts.flat_map(|FilePart { file, range, step }| {
            read(&self.files[file], &self.holding).take(range.end).skip(range.start).step_by(step)
        });
        items.shuffle(&plan, self.buffer)
    }

    fn len(&mut self) -> usize {
        self.count(usize::MAX)
    }

    /// The files' own names, so that their folder may move.
    fn stream_name(&self) -> String {
        let names = self.files.iter().map(|file| Path::new(file).file_name().unwrap_or_default());
        Vec::from_iter(names.map(|name| name.to_string_lossy())).join("/")
    }
}

impl<T> Clone for PickledShards<T> {
    fn clone(&self) -> Self {
        Self {
            files: self.files.clone(),
            counts: self.counts.clone(),
            holding: self.holding.clone(),
            ..*self
        }
    }
}
