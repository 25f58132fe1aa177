//! torch's stream of 2017 to 2020, which is also how a plain pickle holds a storage.
//!
//! ```text
//! | magic | 1001 | about the system | the object | the storages' keys | count, elements | ...
//! ```

use std::collections::HashMap;

use super::storage::{Stored, storage_class, storage_element, window};
use crate::formats::arrays::View;
use crate::formats::env::Env;
use crate::formats::error::{Result, error};
use crate::formats::input::Input;
use crate::formats::parts::{malformed, number, parts};
use crate::pickle::{self, Buffer, Encoder, Kind, Piecewise, Value};
use crate::tensor::ElementType;

const MAGIC: i128 = 0x1950_a86a_20f9_469c_fc6c;
const VERSION: i64 = 1001;

pub(in crate::formats) fn is_magic(pickle: &[u8]) -> bool {
    pickle.len() < 64 && pickle::from_slice::<i128>(pickle).is_ok_and(|number| number == MAGIC)
}

/// A persistent id, as both this and the zip have them.
pub(super) enum Id {
    Class(Value),
    Storage {
        key: String,
        element: &'static ElementType,
        count: usize,
        window: Option<(usize, usize)>,
    },
}

/// Keys are decimal strings, or in a tar's tables the numbers themselves.
pub(super) fn key_of(key: &Value) -> Option<String> {
    key.as_str().map(Into::into).or_else(|| Some(key.as_i128()?.to_string()))
}

impl Id {
    pub(super) fn read(id: &Value) -> Result<Self> {
        let (item, bad) =
            (|place| id.item(place).unwrap_or_default(), || malformed("a persistent id"));
        match item(0).as_str() {
            Some("module") if item(1).kind() == Kind::Global => Ok(Self::Class(item(1))),
            Some("storage") => {
                let window =
                    parts(&item(5)).map(|[_, start, count]| number(&start).zip(number(&count)));
                Ok(Self::Storage {
                    element: storage_element(&item(1))?,
                    key: key_of(&item(2)).ok_or_else(bad)?,
                    count: number(&item(4)).ok_or_else(bad)?,
                    window: window.map(|window| window.ok_or_else(bad)).transpose()?,
                })
            }
            _ => Err(bad()),
        }
    }

    /// The storages that `object` names, each once and in order of first use.
    pub(super) fn storages_in(
        object: &Value,
    ) -> Result<Vec<(String, &'static ElementType, usize)>> {
        let (mut storages, mut seen) = (Vec::new(), std::collections::HashSet::new());
        for id in object.objects().filter_map(|object| object.persistent_id()) {
            if let Self::Storage { key, element, count, .. } = Self::read(&id)?
                && seen.insert(key.clone())
            {
                storages.push((key, element, count));
            }
        }
        Ok(storages)
    }

    pub(super) fn resolve(id: &Value, data: &HashMap<String, Buffer>) -> Result<Stored> {
        match Self::read(id)? {
            Self::Class(class) => Ok(Stored::Class(class)),
            Self::Storage { key, element, count, window: part } => {
                let data =
                    data.get(&key).ok_or_else(|| error!(Damaged, "it lacks storage {key}"))?;
                let all = View::dense(element, vec![count], false, data.clone())?;
                part.map_or(Ok(all.clone()), |(start, count)| window(&all, start, count))
                    .map(Stored::Storage)
            }
        }
    }
}

/// All that follows the magic.
pub(super) fn read_parts(
    input: &mut Input<'_>,
    env: &Env,
) -> Result<(Value, HashMap<String, Buffer>)> {
    let version = Piecewise::read(input, &env.limits)?;
    if version.as_i64() != Some(VERSION) {
        return Err(error!(
            Unsupported,
            "it is torch's legacy stream of another version than {VERSION}"
        ));
    }
    // The elements are little-endian whatever this says.
    let _about = Piecewise::read(input, &env.limits)?;
    let (object, keys) =
        (Piecewise::read(input, &env.limits)?, Piecewise::read(input, &env.limits)?);
    let named = Id::storages_in(&object)?.into_iter().map(|(key, element, _)| (key, element));
    let (elements, mut data): (HashMap<_, _>, _) = (named.collect(), HashMap::new());
    for key in keys.items() {
        let known = key_of(&key).and_then(|key| elements.get_key_value(&key));
        let (key, element) =
            known.ok_or_else(|| error!(Damaged, "it lists a storage that nothing uses"))?;
        let storage =
            input.count().and_then(|count| input.storage((count, element.size), None, env));
        data.insert(
            key.clone(),
            storage.map_err(|error| error.within(format_args!("storage {key}")))?,
        );
    }
    Ok((object, data))
}

/// A whole stream whose object is one storage.
pub(super) fn read_blob(input: &mut Input<'_>, env: &Env) -> Result<View> {
    let bad = || error!(Damaged, "a storage's bytes are not one of torch's streams");
    if Piecewise::read(input, &env.limits)?.as_i128() != Some(MAGIC) {
        return Err(bad());
    }
    let (object, data) = read_parts(input, env)?;
    match Id::resolve(&object.persistent_id().ok_or_else(bad)?, &data)? {
        Stored::Storage(view) => Ok(view),
        _ => Err(bad()),
    }
}

pub(super) fn about_the_system(version: i64) -> Value {
    let sizes = Value::dict([("short", 2), ("int", 4), ("long", 4)]);
    Value::dict([
        ("protocol_version", version.into()),
        ("little_endian", true.into()),
        ("type_sizes", sizes),
    ])
}

pub(super) fn blob(storage: &View) -> Result<Buffer> {
    let (class, count) = (storage_class(storage.element), storage.shape[0]);
    let id = Value::tuple([
        "storage".into(),
        class,
        "0".into(),
        "cpu".into(),
        count.into(),
        Value::none(),
    ]);
    let mut blob = Vec::with_capacity(storage.data.len() + 300);
    for part in [
        MAGIC.into(),
        VERSION.into(),
        about_the_system(VERSION),
        Value::persistent(id),
        Value::list(["0"]),
    ] {
        Encoder::new().protocol(2).to_writer(&mut blob, &part)?;
    }
    blob.extend(count.to_le_bytes());
    blob.extend_from_slice(&storage.data[..count * storage.element.size]);
    Ok(blob.into())
}
