//! Maps and nested values.

use std::collections::{BTreeMap, HashMap};

use crate::data::Result;
use crate::pickle::{Kind, Value};

/// A map that [`entries`](super::TryPipe::entries) can flatten.
pub trait IntoEntries {
    /// The map's keys.
    type Key;
    /// The map's values.
    type Value;

    /// The map's entries, in an order that is the same in every process.
    fn into_entries(self) -> Result<Vec<(Self::Key, Self::Value)>>;
}

impl<K, V> IntoEntries for BTreeMap<K, V> {
    type Key = K;
    type Value = V;

    fn into_entries(self) -> Result<Vec<(K, V)>> {
        Ok(self.into_iter().collect())
    }
}

/// In the order of its keys, since its own differs from one process to the next.
impl<K: Ord, V, S> IntoEntries for HashMap<K, V, S> {
    type Key = K;
    type Value = V;

    fn into_entries(self) -> Result<Vec<(K, V)>> {
        BTreeMap::from_iter(self).into_entries()
    }
}

/// A dict, or an object such as an `OrderedDict`, in its own order.
impl IntoEntries for Value {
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

pub(super) fn describe(value: &Value) -> String {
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
