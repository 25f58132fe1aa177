//! How a Python object passes through serde, which has no such thing.
//!
//! It is a map that starts with the key [`CLASS`]. A plain map survives the buffering behind
//! `flatten`, `untagged` and `tag`, which loses anything cleverer.

use serde::de::{self, DeserializeSeed, MapAccess};
use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::scope;

/// The name of a struct that the codec treats as an object.
pub(crate) const OBJECT: &str = "$pickle::Object";
/// The name of a newtype around a [`Dual`]. Reading one gives an object as it is.
pub(crate) const NATIVE: &str = "$pickle::Native";
/// The name of a unit struct or newtype that stands for a [`Parcel`](scope::Parcel).
pub(super) const PARCEL: &str = "$pickle::Parcel";
/// The name of a newtype around bytes that the reader will share rather than copy.
pub(super) const BUFFER: &str = "$pickle::Buffer";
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
) -> Result<Option<std::borrow::Cow<'de, str>>, M::Error> {
    #[derive(serde::Deserialize)]
    #[serde(transparent)]
    struct Key<'a>(#[serde(borrow)] std::borrow::Cow<'a, str>);

    Ok(map.next_key::<Key<'de>>()?.map(|key| key.0))
}

/// Splits `module.name`, or `module:Outer.Inner`, into the module and the name inside it.
pub(super) fn split_name(name: &str) -> (&str, &str) {
    name.split_once(':').or_else(|| name.rsplit_once('.')).unwrap_or(("builtins", name))
}
