//! `#[serde(with = "pickling_queue::reduce")]`: pickle a field through the reducer table.
//!
//! serde does not tell a serializer what type it is given, so a field has to ask for its reducer.
//! The table is that of the queue, [`Encoder`](super::Encoder) or [`Decoder`](super::Decoder) at
//! work. Inside a `Vec` or an `Option`, use [`Reduced`](crate::Reduced).
//!
//! ```
//! # use pickling_queue::{PicklingQueue, ReducerSet, Reducers};
//! # use regex::Regex;
//! # use serde::{Deserialize, Serialize};
//! # struct Mine;
//! # impl ReducerSet for Mine {
//! #     fn register(table: &mut Reducers) {
//! #         table.register("re.compile", |r: &Regex| Ok((r.to_string(),)), |(p,)| Ok(Regex::new(&p)?));
//! #     }
//! # }
//! #[derive(Serialize, Deserialize)]
//! struct Search {
//!     #[serde(with = "pickling_queue::reduce")]
//!     pattern: Regex,
//! }
//!
//! let queue = PicklingQueue::<Search>::builder().reducers::<Mine>().build()?;
//! queue.put(Search { pattern: Regex::new("c.t")? })?;
//! assert!(queue.get()?.pattern.is_match("cat"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, DeserializeSeed, MapAccess, Visitor};
use serde::{Deserializer, Serialize, Serializer, ser};

use super::object::{self, ARGS, CLASS, Call, OBJECT, STATE};
use super::reducers::Table;
use super::{ReducerError, scope};

/// Writes `value` as its reducer says.
pub fn serialize<T: 'static, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    let table = active_table::<T>().map_err(ser::Error::custom)?;
    let (reducers, rust_type) = (table.reducers(), type_name::<T>());
    let Some((name, reduce)) = reducers.entry::<T>().and_then(|entry| entry.reducer.as_ref())
    else {
        let table = (table.name)();
        return Err(ser::Error::custom(format_args!(
            "no reducer for `{rust_type}` in the table `{table}`; register one"
        )));
    };
    let (args, state) = reduce(value).map_err(|cause| {
        ser::Error::custom(format_args!("the reducer for `{rust_type}` failed: {cause}"))
    })?;
    Call { name, args: &args, state: state.as_ref() }.serialize(serializer)
}

/// Rebuilds a `T` with the constructor that the pickle names, if the table has it for `T`.
pub fn deserialize<'de, T: 'static, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    let table = active_table::<T>().map_err(de::Error::custom)?;
    deserializer.deserialize_struct(OBJECT, &[CLASS, ARGS, STATE], Rebuild(table, PhantomData))
}

fn active_table<T>() -> Result<&'static Table, String> {
    let outside = || format!("`{}` needs a reducer, which only a pickle has", type_name::<T>());
    scope::table().ok_or_else(outside)
}

struct Rebuild<T>(&'static Table, PhantomData<T>);

impl<'de, T: 'static> Visitor<'de> for Rebuild<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a call that makes a `{}`", type_name::<T>())
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<T, M::Error> {
        let name: String = object::part(&mut map, CLASS, PhantomData)?;
        let (reducers, rust_type) = (self.0.reducers(), type_name::<T>());
        let Some(known) = reducers.entry::<T>().and_then(|entry| entry.constructors.get(&name))
        else {
            let table = (self.0.name)();
            return Err(de::Error::custom(format_args!(
                "no constructor `{name}` for `{rust_type}` in the table `{table}`; register one"
            )));
        };
        let mut value = object::part(&mut map, ARGS, Apply(&name, &known.construct))?;
        while let Some(key) = object::next_key(&mut map)? {
            let Some(restore) = known.restore.as_ref().filter(|_| key == STATE) else {
                return Err(de::Error::custom(format_args!(
                    "`{name}` comes with {key}, which its entry for `{rust_type}` does not take"
                )));
            };
            map.next_value_seed(Apply(&name, |state: Erased<'_, '_>| restore(&mut value, state)))?;
        }
        Ok(value)
    }
}

type Erased<'a, 'de> = &'a mut dyn erased_serde::Deserializer<'de>;

/// Runs one of the functions that were registered under a name.
struct Apply<'a, F>(&'a str, F);

impl<'de, T, F> DeserializeSeed<'de> for Apply<'_, F>
where
    F: FnOnce(Erased<'_, 'de>) -> Result<T, ReducerError>,
{
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        let Self(name, function) = self;
        function(&mut <dyn erased_serde::Deserializer<'de>>::erase(deserializer))
            .map_err(|cause| de::Error::custom(format_args!("cannot rebuild `{name}`: {cause}")))
    }
}
