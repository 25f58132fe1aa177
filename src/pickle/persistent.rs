//! Persistent ids.

use serde::{Deserialize, Serialize};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename = "$pickle::Object", expecting = "a persistent id")]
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
