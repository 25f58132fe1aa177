//! The wrapper that sends a value through the reducer table.

use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::reduce;

/// A value that is pickled by its entry in the reducer table.
///
/// It does for a whole message, or inside a container, what [`reduce`] does for a field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Reduced<T>(pub T);

impl<T> Deref for Reduced<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Reduced<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: 'static> Serialize for Reduced<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        reduce::serialize(&self.0, serializer)
    }
}

impl<'de, T: 'static> Deserialize<'de> for Reduced<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        reduce::deserialize(deserializer).map(Self)
    }
}
