//! Pickled lists, maps and nested values.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::data::Result;
use crate::pickle::{self, Decoder, ErrorKind, Kind, Stream, Value};

pub(super) fn items<T: DeserializeOwned>(
    (path, file): (PathBuf, File),
) -> impl Iterator<Item = Result<T>> {
    let (mut lists, mut is_first) = (Decoder::new().stream::<_, Vec<T>>(file), true);
    let next_list = move || {
        let list = match lists.next() {
            None if is_first => vec![Err(format!("{} is empty", path.display()).into())],
            None => return None,
            Some(Ok(list)) => list.into_iter().map(Ok).collect(),
            Some(Err(error)) => salvage(&lists, &path, &error),
        };
        is_first = false;
        Some(list)
    };
    std::iter::from_fn(next_list).flatten()
}

/// Reads a list item by item, so that one which does not fit costs only itself.
#[cold]
fn salvage<T: DeserializeOwned>(
    lists: &Stream<'_, File, Vec<T>>,
    path: &Path,
    error: &pickle::Error,
) -> Vec<Result<T>> {
    let path = path.display();
    let whole = (error.kind() == ErrorKind::Data).then(|| lists.again::<Value>().ok()).flatten();
    let Some(list) = whole.filter(|whole| whole.items().len() > 0) else {
        return vec![Err(format!("cannot read a list from {path}: {error}").into())];
    };
    let read = |(place, item)| {
        pickle::from_value(item).map_err(|error| format!("item {place} of {path}: {error}").into())
    };
    list.items().enumerate().map(read).collect()
}

/// A map that [`entries`](super::TryPipe::entries) can flatten.
pub trait Mapping {
    /// Its keys.
    type Key;
    /// Its values.
    type Value;

    /// Its entries, in an order that is the same in every process.
    fn into_entries(self) -> Result<Vec<(Self::Key, Self::Value)>>;
}

impl<K, V> Mapping for BTreeMap<K, V> {
    type Key = K;
    type Value = V;

    fn into_entries(self) -> Result<Vec<(K, V)>> {
        Ok(self.into_iter().collect())
    }
}

/// In the order of its keys, since its own differs from one process to the next.
impl<K: Ord, V, S> Mapping for HashMap<K, V, S> {
    type Key = K;
    type Value = V;

    fn into_entries(self) -> Result<Vec<(K, V)>> {
        BTreeMap::from_iter(self).into_entries()
    }
}

/// A dict, or an object such as an `OrderedDict`, in its own order.
impl Mapping for Value {
    type Key = Self;
    type Value = Self;

    fn into_entries(self) -> Result<Vec<(Self, Self)>> {
        let is_map = self.name().is_some_and(|name| name.to_ascii_lowercase().ends_with("dict"));
        if self.kind() == Kind::Dict || is_map || self.entries().len() > 0 {
            return Ok(self.entries().collect());
        }
        Err(format!("expected a dict, found {}", describe(&self)).into())
    }
}

fn describe(value: &Value) -> String {
    value.name().map_or_else(|| format!("{:?}", value.kind()), Into::into)
}

pub(super) fn pick(mut value: Value, keys: &[Value]) -> Result<Value> {
    for (depth, key) in keys.iter().enumerate() {
        let by_place = || {
            let (place, len) = (key.as_i64()?, value.items().len() as i64);
            value.item(usize::try_from(if place < 0 { place + len } else { place }).ok()?)
        };
        let found = value.get(key).or_else(by_place).or_else(|| value.state()?.get(key));
        value = found.ok_or_else(|| {
            let path: String = keys[..depth].iter().map(|key| format!("[{key:?}]")).collect();
            format!("item{path}, which is a {}, has no {key:?}", describe(&value))
        })?;
    }
    Ok(value)
}
