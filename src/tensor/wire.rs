//! Tensors in serde: a NumPy array in a pickle, and a plain struct anywhere else.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::incoming::Incoming;
use super::layout::{Layout, Shape, Strides};
use super::numpy::{ARRAY, Array, ArrayMaker, NumpyType};
use super::storage::Received;
use super::{DType, SharedTensor, Tensor, TensorError, TensorMut, numpy, torch};
use crate::pickle::object::{self, CLASS, Dual, NATIVE};
use crate::pickle::{Buffer, Memory, ReducerError};

const FIELDS: &[&str] = &["dtype", "shape", "strides", "offset", "data"];

/// A view and its storage, on their way out.
pub(super) struct Outgoing<'a, D> {
    pub layout: &'a Layout,
    pub data: D,
}

impl<D: Serialize> Dual for Outgoing<'_, D> {
    fn serialize_pickled<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        numpy::write(self.layout, &self.data, serializer)
    }

    fn serialize_plain<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Tensor", FIELDS.len())?;
        fields.serialize_field("dtype", &self.layout.dtype())?;
        fields.serialize_field("shape", self.layout.shape())?;
        fields.serialize_field("strides", self.layout.strides())?;
        fields.serialize_field("offset", &self.layout.offset())?;
        fields.serialize_field("data", &self.data)?;
        fields.end()
    }
}

impl<'de, D: Deserialize<'de> + AsRef<[u8]>> Deserialize<'de> for Incoming<D> {
    fn deserialize<Z: Deserializer<'de>>(deserializer: Z) -> Result<Self, Z::Error> {
        deserializer.deserialize_newtype_struct(NATIVE, AnyForm(PhantomData))
    }
}

type Fields<D> = (DType, Shape, Strides, usize, D);

fn from_fields<D: AsRef<[u8]>>(fields: Fields<D>) -> Result<Incoming<D>, TensorError> {
    let (dtype, shape, strides, offset, data) = fields;
    let layout = Layout::strided(dtype, &shape, &strides, offset, data.as_ref().len())?;
    Ok(Incoming::new(layout, data))
}

/// Reads the rest of an object that `class` makes.
fn read_call<'de, D, M>(class: &str, map: M) -> Result<Incoming<D>, M::Error>
where
    D: Deserialize<'de> + AsRef<[u8]>,
    M: MapAccess<'de>,
{
    let Some(maker) = ArrayMaker::named(class) else {
        return torch::read(class, map)?.ok_or_else(|| {
            let found = format!("object `{class}`");
            de::Error::invalid_type(de::Unexpected::Other(&found), &"a tensor")
        });
    };
    let Array { dtype, data, shape, arrangement, .. } =
        maker.read::<NumpyType, D, IgnoredAny, M>(map)?;
    let layout = arrangement.layout(dtype.dtype, &shape, data.as_ref().len());
    let incoming = Incoming::new(layout.map_err(de::Error::custom)?, data);
    Ok(Incoming { big_endian: dtype.is_big_endian, ..incoming })
}

/// Whether Python's `module.name` makes an array of whatever buffer it is given, without a copy.
pub(crate) fn views_its_buffer(module: &str, name: &str) -> bool {
    matches!(module, "pickling_queue._numpy" | "pickling_queue._torch")
        || Some((module, name)) == ARRAY.split_once('.')
}

struct AnyForm<D>(PhantomData<D>);

impl<'de, D: Deserialize<'de> + AsRef<[u8]>> Visitor<'de> for AnyForm<D> {
    type Value = Incoming<D>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a tensor")
    }

    fn visit_newtype_struct<Z: Deserializer<'de>>(self, inner: Z) -> Result<Self::Value, Z::Error> {
        inner.deserialize_struct("Tensor", FIELDS, self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, fields: A) -> Result<Self::Value, A::Error> {
        let fields = Deserialize::deserialize(de::value::SeqAccessDeserializer::new(fields))?;
        from_fields(fields).map_err(de::Error::custom)
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let (mut dtype, mut shape, mut strides, mut offset, mut data) = Default::default();
        while let Some(key) = object::next_key(&mut map)? {
            match &*key {
                CLASS => return read_call(&map.next_value::<String>()?, map),
                "dtype" => dtype = Some(map.next_value()?),
                "shape" => shape = Some(map.next_value()?),
                "strides" => strides = Some(map.next_value()?),
                "offset" => offset = Some(map.next_value()?),
                "data" => data = Some(map.next_value()?),
                other => return Err(de::Error::unknown_field(other, FIELDS)),
            }
        }
        let missing = <M::Error as de::Error>::missing_field;
        from_fields((
            dtype.ok_or_else(|| missing("dtype"))?,
            shape.ok_or_else(|| missing("shape"))?,
            strides.ok_or_else(|| missing("strides"))?,
            offset.ok_or_else(|| missing("offset"))?,
            data.ok_or_else(|| missing("data"))?,
        ))
        .map_err(de::Error::custom)
    }
}

impl Incoming<Received> {
    fn into_frozen(self) -> Result<Tensor, ReducerError> {
        if self.big_endian || !self.data.0.is_frozen() {
            return Ok(self.copy()?.freeze());
        }
        self.data.0.validate(self.layout.dtype())?;
        Ok(Tensor { layout: self.layout, storage: self.data.0 })
    }

    fn into_shared(self) -> Result<SharedTensor, ReducerError> {
        if self.was_shared {
            let advice = "read it as a Tensor, or share it with pq.share";
            return Err(
                format!("a tensor in torch's shared memory can only be copied; {advice}").into()
            );
        }
        if self.big_endian || self.data.0.is_frozen() {
            return Ok(self.copy()?.share()?);
        }
        Ok(SharedTensor { layout: self.layout, storage: self.data.0 })
    }
}

thread_local! {
    /// Read by a tensor's `Serialize`, to which serde passes nothing of ours.
    static HAS_ELEMENTS_ALONE: Cell<bool> = const { Cell::new(false) };
}

/// Within `work`, a tensor serializes as its dtype, its shape and its elements, and not with all
/// its storage. That is for a checksum, and cannot be read back.
pub(crate) fn with_elements_alone<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            HAS_ELEMENTS_ALONE.set(self.0);
        }
    }

    let _restore = Restore(HAS_ELEMENTS_ALONE.replace(true));
    work()
}

fn serialize_elements<S: Serializer>(
    layout: &Layout,
    storage: &Buffer,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let mut elements = storage.clone();
    if layout.contiguous_bytes() != Some(0..storage.len()) {
        let mut gathered = vec![0; layout.byte_len()];
        layout.gather(storage, &mut gathered);
        elements = gathered.into();
    }
    (layout.dtype().name(), layout.shape(), elements).serialize(serializer)
}

macro_rules! through_serde {
    ($($type:ty: $convert:ident),+) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                self.storage.readable().map_err(serde::ser::Error::custom)?;
                let data = Buffer::new(self.storage.clone());
                if HAS_ELEMENTS_ALONE.get() {
                    return serialize_elements(&self.layout, &data, serializer);
                }
                Outgoing { layout: &self.layout, data }.serialize_dual(serializer)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Incoming::deserialize(deserializer)?.$convert().map_err(de::Error::custom)
            }
        }
    )+};
}

/// Nothing has this. It is the bound of impls that exist only for the compiler's message.
#[diagnostic::on_unimplemented(
    message = "a `TensorMut` cannot be sent, since it may still be written",
    label = "call `.freeze()` on the `TensorMut`, and send the `Tensor`"
)]
pub trait Frozen {
    fn tensor(of: &TensorMut) -> &Tensor;
}

/// If the bound were on `TensorMut` itself, the compiler would give serde's message instead.
#[derive(Debug)]
pub enum CallFreezeOnTheTensorMut {}

impl Serialize for TensorMut
where
    for<'a> CallFreezeOnTheTensorMut: Frozen,
{
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        CallFreezeOnTheTensorMut::tensor(self).serialize(serializer)
    }
}

impl std::borrow::Borrow<Tensor> for TensorMut
where
    for<'a> CallFreezeOnTheTensorMut: Frozen,
{
    fn borrow(&self) -> &Tensor {
        CallFreezeOnTheTensorMut::tensor(self)
    }
}

through_serde!(Tensor: into_frozen, SharedTensor: into_shared);
