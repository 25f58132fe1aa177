//! How a Python object passes through serde, which has no such thing.
//!
//! An object is a map that starts with the key [`CLASS`]. A plain map survives the buffering behind
//! `flatten`, `untagged` and `tag`, which loses anything cleverer. That first key may come with
//! a [`GUARD`], so read keys with [`next_key`].

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, Visitor};
use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::scope::{self, Traces};

/// The name of a struct that the codec treats as an object.
pub(crate) const OBJECT: &str = "$pickle::Object";
/// The name of a newtype around a [`Dual`]. Reading one gives an object as it is.
pub(crate) const NATIVE: &str = "$pickle::Native";
/// The name of a unit struct or newtype that stands for a [`Parcel`](scope::Parcel).
pub(super) const PARCEL: &str = "$pickle::Parcel";
/// The name of a newtype around bytes that the reader will share rather than copy.
pub(crate) const BUFFER: &str = "$pickle::Buffer";
/// The name of an [`AnyBuffer`].
pub(super) const ANY_BUFFER: &str = "$pickle::AnyBuffer";

/// The keys, in the order in which they come. Only the first two are always there.
pub(crate) const CLASS: &str = "__class__";
pub(crate) const ARGS: &str = "__args__";
pub(super) const KWARGS: &str = "__kwargs__";
pub(super) const ITEMS: &str = "__items__";
pub(super) const ENTRIES: &str = "__entries__";
pub(crate) const STATE: &str = "__state__";

/// The one key of the map that stands for a persistent id.
pub(super) const PERSISTENT_ID: &str = "__persistent_id__";

/// What an object's first key starts with if it may be buffered. It then lies in a newtype too, so that
/// no struct takes it for a field.
pub(super) const GUARD: &str = "$pickle::";

/// The key behind a [`GUARD`], which counts as having been read.
pub(super) fn unguard(key: &str) -> Option<&str> {
    let key = key.strip_prefix(GUARD)?;
    Traces::add(|traces| &mut traces.guards_read);
    Some(key)
}

/// The first item of a note on a class's fields. `read::fields` has that form.
pub(super) const NOTE: &str = "pickling_queue.fields";

/// Serializes as `name(*args)`, followed by `BUILD` if there is a state.
pub(crate) struct Call<'a, A: ?Sized, S: ?Sized = ()> {
    pub name: &'a str,
    pub args: &'a A,
    pub state: Option<&'a S>,
}

impl<A: Serialize + ?Sized, S: Serialize + ?Sized> Serialize for Call<'_, A, S> {
    fn serialize<Z: Serializer>(&self, serializer: Z) -> Result<Z::Ok, Z::Error> {
        let mut object = serializer.serialize_struct(OBJECT, 2 + self.state.iter().len())?;
        object.serialize_field(CLASS, self.name)?;
        object.serialize_field(ARGS, self.args)?;
        if let Some(state) = self.state {
            object.serialize_field(STATE, state)?;
        }
        object.end()
    }
}

/// What a [`Call`] with no state reads as: its name and its arguments.
pub(crate) struct Called<A>(pub String, pub A);

impl<'de, A: Deserialize<'de>> Deserialize<'de> for Called<A> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Parts<A>(PhantomData<A>);

        impl<'de, A: Deserialize<'de>> Visitor<'de> for Parts<A> {
            type Value = Called<A>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Called<A>, M::Error> {
                let name = part(&mut map, CLASS, PhantomData)?;
                Ok(Called(name, part(&mut map, ARGS, PhantomData)?))
            }
        }

        deserializer.deserialize_struct(OBJECT, &[CLASS, ARGS], Parts(PhantomData))
    }
}

/// Bytes for which Python may be given any kind of buffer, and need not have a copy as `bytes`.
pub(crate) struct AnyBuffer<'a, D>(pub &'a D);

impl<D: Serialize> Serialize for AnyBuffer<'_, D> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_newtype_struct(ANY_BUFFER, self.0)
    }
}

/// A type with one form in a pickle and another in every other format.
pub(crate) trait Dual {
    fn serialize_pickled<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;
    fn serialize_plain<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;

    /// Uses the form that suits `serializer`.
    fn serialize_dual<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        struct Ask<'a, T: ?Sized>(&'a T);

        impl<T: Dual + ?Sized> Serialize for Ask<'_, T> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if scope::take_native() {
                    self.0.serialize_pickled(serializer)
                } else {
                    self.0.serialize_plain(serializer)
                }
            }
        }

        serializer.serialize_newtype_struct(NATIVE, &Ask(self))
    }
}

/// Reads the value under the next key, which must be `key`.
pub(crate) fn part<'de, M: MapAccess<'de>, S: DeserializeSeed<'de>>(
    map: &mut M,
    key: &'static str,
    seed: S,
) -> Result<S::Value, M::Error> {
    match next_key(map)? {
        Some(found) if found == key => map.next_value_seed(seed),
        Some(found) => Err(de::Error::custom(format_args!("expected {key}, found {found}"))),
        None => Err(de::Error::missing_field(key)),
    }
}

/// The next key, without an allocation if it is an object's.
pub(crate) fn next_key<'de, M: MapAccess<'de>>(
    map: &mut M,
) -> Result<Option<Cow<'de, str>>, M::Error> {
    map.next_key_seed(Key)
}

struct Key;

impl<'de> DeserializeSeed<'de> for Key {
    type Value = Cow<'de, str>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_newtype_struct("Key", self)
    }
}

impl<'de> Visitor<'de> for Key {
    type Value = Cow<'de, str>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<Self::Value, D::Error> {
        inner.deserialize_str(self)
    }

    fn visit_borrowed_str<E>(self, key: &'de str) -> Result<Self::Value, E> {
        Ok(key.into())
    }

    fn visit_str<E>(self, key: &str) -> Result<Self::Value, E> {
        Ok(unguard(key).unwrap_or(key).to_owned().into())
    }
}

/// Splits `module.name`, or `module:Outer.Inner`, into the module and the name inside it.
pub(super) fn split_name(name: &str) -> (&str, &str) {
    name.split_once(':').or_else(|| name.rsplit_once('.')).unwrap_or(("builtins", name))
}
