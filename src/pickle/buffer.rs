//! Bytes that can travel beside a pickle instead of in it.

use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use serde::{Serialize, Serializer};

use super::object::{BUFFER, Dual, PARCEL};
use super::scope::{self, Parcel};

/// Going to and from a [`Value`](super::Value) shares buffers of this size rather than copying
/// them.
pub(super) const UNCOPIED_FROM: usize = 1024;

/// What a [`Buffer`] can be a handle on.
pub(crate) trait Memory: Any + Send + Sync {
    fn bytes(&self) -> &[u8];

    /// Whether the bytes will never change.
    fn is_frozen(&self) -> bool {
        true
    }
}

impl Memory for Vec<u8> {
    fn bytes(&self) -> &[u8] {
        self
    }
}

/// Shared, immutable bytes: Python's `PickleBuffer`.
///
/// [`Encoder::to_vec_with_buffers`](super::Encoder::to_vec_with_buffers) leaves large ones out of
/// the pickle, and [`Decoder::buffers`](super::Decoder::buffers) takes them back, both without a
/// copy. Otherwise a buffer is written as `bytes`.
#[derive(Clone)]
pub struct Buffer(Arc<dyn Memory>);

impl Buffer {
    pub(crate) fn new(memory: Arc<dyn Memory>) -> Self {
        Self(memory)
    }

    /// Bytes that some other language owns.
    #[cfg(feature = "files")]
    pub(crate) fn foreign(bytes: Box<dyn AsRef<[u8]> + Send + Sync>) -> Self {
        struct Foreign(Box<dyn AsRef<[u8]> + Send + Sync>);

        impl Memory for Foreign {
            fn bytes(&self) -> &[u8] {
                (*self.0).as_ref()
            }
        }

        Self(Arc::new(Foreign(bytes)))
    }

    pub(crate) fn downcast<T: Memory>(&self) -> Option<Arc<T>> {
        (self.0.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// What tells this buffer and its clones from any other.
    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.0.is_frozen()
    }

    /// `bytes`, shared if the pickle being read has a frozen buffer for them, and else copied.
    pub(super) fn share_or_copy(bytes: &[u8]) -> Result<Self, super::Error> {
        if let Some(known) = scope::recall(bytes).filter(Self::is_frozen) {
            return Ok(known);
        }
        scope::spend(bytes.len() as u64)?;
        let copy = Self::from(bytes.to_vec());
        if scope::recall(bytes).is_none() {
            scope::remember(bytes, || copy.clone());
        }
        Ok(copy)
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Arc::new(bytes))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}

impl Dual for Buffer {
    fn serialize_pickled<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        scope::send(Parcel::Buffer(self.clone()));
        serializer.serialize_unit_struct(PARCEL)
    }

    fn serialize_plain<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl Serialize for Buffer {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.serialize_dual(serializer)
    }
}

impl<'de> Deserialize<'de> for Buffer {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_buffer(deserializer, Self::share_or_copy)
    }
}

/// Reads bytes in whatever way the format spells them, and gives them to `take` where they lie.
/// `take` must [`spend`](scope::spend) what it copies.
pub(crate) fn deserialize_buffer<'de, D: Deserializer<'de>, T, E: fmt::Display>(
    deserializer: D,
    take: impl FnOnce(&[u8]) -> Result<T, E>,
) -> Result<T, D::Error> {
    struct Bytes<F>(F);

    impl<'de, T, E: fmt::Display, F: FnOnce(&[u8]) -> Result<T, E>> Visitor<'de> for Bytes<F> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("bytes")
        }

        fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<T, D::Error> {
            inner.deserialize_bytes(self)
        }

        fn visit_bytes<Z: de::Error>(self, bytes: &[u8]) -> Result<T, Z> {
            (self.0)(bytes).map_err(Z::custom)
        }

        // Python 2's bytes look like text when they happen to be valid UTF-8.
        fn visit_str<Z: de::Error>(self, text: &str) -> Result<T, Z> {
            self.visit_bytes(text.as_bytes())
        }

        fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<T, A::Error> {
            self.visit_bytes(&Vec::deserialize(de::value::SeqAccessDeserializer::new(items))?)
        }
    }

    deserializer.deserialize_newtype_struct(BUFFER, Bytes(take))
}
