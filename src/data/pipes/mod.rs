//! Iterator adapters for streams of samples.

mod files;
mod marks;
mod nested;
mod plan;
mod samples;
mod values;

use std::ffi::OsStr;
use std::fs::File;
use std::path::PathBuf;

use serde::de::DeserializeOwned;

pub use files::{HasPath, PathPart, list_files};
pub(super) use marks::ShardUnlessMarked;
pub(super) use nested::flatten;
pub use plan::Plan;
pub(super) use samples::{Holding, samples};
pub use values::IntoEntries;

use super::Result;
use crate::pickle::Value;

/// Marks where sharding and shuffling belong. Every iterator has these.
///
/// The [`Plan`] decides whether they happen. All the shards must see the same items in the same
/// order where sharding is marked, which rules out the order of a `HashMap`.
pub trait Pipe: Iterator + Sized {
    /// Keeps the items of the plan's shard: every `count`th, starting from its `index`.
    ///
    /// Mark it early, before the costly work. If it is marked again further on, the last mark counts.
    fn shard(self, plan: &Plan) -> impl Iterator<Item = Self::Item> + use<Self> {
        marks::Shard::new(self, plan)
    }

    /// Shuffles through a buffer of this many items, if the plan shuffles.
    ///
    /// Before the shard mark, all shards shuffle alike. After it, each shuffles in its own way.
    fn shuffle(self, plan: &Plan, buffer: usize) -> impl Iterator<Item = Self::Item> + use<Self> {
        marks::Shuffle::new(self, plan, buffer)
    }

    /// Keeps the first `n` items of the whole stream: exactly `n` over all the shards, unless there
    /// are fewer. Its `size_hint` is this shard's part of that, as far as the stream's own tells.
    ///
    /// No shard can know how many items the others have. So sharding happens here, whatever was
    /// marked earlier, and every shard does the work that comes before this.
    fn take_total(self, plan: &Plan, n: usize) -> impl Iterator<Item = Self::Item> + use<Self> {
        self.take(n).shard(plan)
    }
}

impl<I: Iterator> Pipe for I {}

/// Adapters for items that may be errors. Each passes errors on, and goes on after them.
///
/// ```no_run
/// use pickling_queue::data::{PathPart, TryPipe, list_files};
/// use pickling_queue::pickle::Value;
///
/// let labels = list_files("data")
///     .filter_by_path(PathPart::Folder(0), |folder| folder == "train")
///     .open_files()
///     .unpickle_items::<Value>()
///     .pick(["annotation", "label"])
///     .batches(32);
/// ```
pub trait TryPipe<T>: Iterator<Item = Result<T>> + Sized {
    /// Applies `step` to each item that is not an error.
    fn try_map<U>(self, mut step: impl FnMut(T) -> Result<U>) -> impl Iterator<Item = Result<U>> {
        self.map(move |item| item.and_then(&mut step))
    }

    /// Opens each file for reading.
    fn open_files(self) -> impl Iterator<Item = Result<(PathBuf, File)>>
    where
        T: Into<PathBuf>,
    {
        self.try_map(|path| files::open(path.into()))
    }

    /// Streams the items of the pickled lists in each file. A file may hold several in a row. With
    /// the feature `files`, it may be anything that `load` reads, and an array's items are its rows.
    ///
    /// One list is in memory at a time. An item that does not fit `U` is one error, and so is the
    /// rest of a file that is damaged.
    fn unpickle_items<U: DeserializeOwned>(self) -> impl Iterator<Item = Result<U>>
    where
        T: Into<(PathBuf, File)>,
    {
        flatten(self.map(|file| file.map(|file| samples(file.into(), Holding::List))))
    }

    /// Like [`unpickle_items`](Self::unpickle_items), for files in which each pickle is one item.
    fn unpickle_each<U: DeserializeOwned>(self) -> impl Iterator<Item = Result<U>>
    where
        T: Into<(PathBuf, File)>,
    {
        flatten(self.map(|file| file.map(|file| samples(file.into(), Holding::One))))
    }

    /// Like [`unpickle_items`](Self::unpickle_items), for dicts of lists or arrays. An item is a row of
    /// the columns under `keys`, which reads as a tuple or a struct with its fields in that order.
    fn unpickle_columns<U: DeserializeOwned>(
        self,
        keys: &[&str],
    ) -> impl Iterator<Item = Result<U>> + use<Self, T, U>
    where
        T: Into<(PathBuf, File)>,
    {
        let holding = Holding::Columns(keys.iter().map(|&key| key.into()).collect());
        flatten(self.map(move |file| file.map(|file| samples(file.into(), holding.clone()))))
    }

    /// Flattens each map into its keys and values.
    fn entries(self) -> impl Iterator<Item = Result<(T::Key, T::Value)>>
    where
        T: IntoEntries,
    {
        flatten(self.try_map(|map| Ok(map.into_entries()?.into_iter().map(Ok))))
    }

    /// Flattens each map into its values.
    fn values(self) -> impl Iterator<Item = Result<T::Value>>
    where
        T: IntoEntries,
    {
        self.entries().try_map(|(_, value)| Ok(value))
    }

    /// Picks `item[a][b]...` from each item. A key may be a dict's, an attribute's name, or a place
    /// in a list or tuple, which counts from the end if it is negative.
    fn pick(self, keys: impl IntoIterator<Item: Into<Value>>) -> impl Iterator<Item = Result<Value>>
    where
        T: Into<Value>,
    {
        let keys: Vec<Value> = keys.into_iter().map(Into::into).collect();
        self.try_map(move |item| values::pick(item.into(), &keys))
    }

    /// Keeps the items whose path has this part, and for which `keep` holds of it.
    fn filter_by_path(
        self,
        part: PathPart,
        mut keep: impl FnMut(&OsStr) -> bool,
    ) -> impl Iterator<Item = Result<T>>
    where
        T: HasPath,
    {
        self.filter(move |item| match item {
            Ok(item) => part.of(item.path()).is_some_and(&mut keep),
            Err(_) => true,
        })
    }

    /// Puts this part of its path in front of each item, such as the folder that names its class.
    fn key_by_path(self, part: PathPart) -> impl Iterator<Item = Result<(String, T)>>
    where
        T: HasPath,
    {
        self.try_map(move |item| Ok((part.text_of(item.path())?, item)))
    }

    /// Gathers the items in lists of `size`, of which the last may be short. Zero acts as one.
    fn batches(self, size: usize) -> impl Iterator<Item = Result<Vec<T>>> {
        let (mut items, mut batch) = (self.fuse(), Vec::new());
        std::iter::from_fn(move || {
            while batch.len() < size.max(1) {
                match items.next() {
                    Some(Ok(item)) => batch.push(item),
                    Some(Err(error)) => return Some(Err(error)),
                    None => break,
                }
            }
            (!batch.is_empty()).then(|| Ok(std::mem::take(&mut batch)))
        })
    }
}

impl<T, I: Iterator<Item = Result<T>>> TryPipe<T> for I {}
