//! Persistent ids.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::object::{self, OBJECT, PERSISTENT_ID};

/// A persistent id: a reference to something that is stored outside the pickle.
///
/// Python's `persistent_load` receives the `T`, and what its `persistent_id` returns reads as one.
///
/// ```
/// use pickling_queue::pickle::{self, Persistent};
///
/// let bytes = pickle::to_vec(&Persistent::new(("storage", 7)))?;
/// let Persistent { id: (kind, key) } = pickle::from_slice::<Persistent<(&str, u8)>>(&bytes)?;
/// assert_eq!((kind, key), ("storage", 7));
/// # Ok::<(), pickle::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename = "$pickle::Object")]
pub struct Persistent<T> {
    /// The id itself.
    #[serde(rename = "__persistent_id__")]
    pub id: T,
}

impl<T> Persistent<T> {
    /// Wraps `id`.
    pub fn new(id: T) -> Self {
        Self { id }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Persistent<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Id<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Id<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a persistent id")
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<T, M::Error> {
                object::part(&mut map, PERSISTENT_ID, PhantomData)
            }
        }

        deserializer.deserialize_struct(OBJECT, &[PERSISTENT_ID], Id(PhantomData)).map(Self::new)
    }
}
