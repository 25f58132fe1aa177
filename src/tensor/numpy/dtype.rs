//! The ways in which a pickle spells a dtype.
//!
//! | Spelling | Example |
//! | --- | --- |
//! | A code or a name | `"<f4"`, `"float32"` |
//! | A list of fields, for bfloat16 and float8, which NumPy lacks | `[("bfloat16", "<u2")]` |
//! | A call with a state, as NumPy writes it | `numpy.dtype("f4", False, True)`, `(3, "<", ...)` |

use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::pickle::Value;
use crate::pickle::object::{self, ARGS, CLASS, STATE};
use crate::tensor::{DType, ElementType};

pub(crate) const DTYPE: &str = "numpy.dtype";
/// The end of the name of what makes NumPy's dtype of variable strings, which are pickled as objects.
pub(super) const STRING_DTYPE: &str = "_convert_to_stringdtype_kwargs";

/// A dtype of numbers or bools.
#[derive(Clone, Copy)]
pub(crate) struct NumpyType {
    pub dtype: DType,
    pub is_big_endian: bool,
    /// Whether the dtype says more than that, such as metadata, or in words that we would not write. A
    /// file's array of such a type is left in the form that it has.
    #[cfg_attr(not(feature = "files"), allow(dead_code))]
    pub is_unusual: bool,
}

impl NumpyType {
    pub(crate) fn of(dtype: DType) -> Self {
        Self { dtype, is_big_endian: false, is_unusual: false }
    }
}

impl Serialize for NumpyType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.dtype.element_type() {
            ElementType { numpy_code: Some(code), .. } => serializer.serialize_str(code),
            ElementType { name, size, .. } => serializer.collect_seq([(name, format!("<u{size}"))]),
        }
    }
}

impl<'de> Deserialize<'de> for NumpyType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnySpelling)
    }
}

/// Whether NumPy lacks it, so that it is a record with one field of its name.
fn is_record(dtype: DType) -> bool {
    dtype.element_type().numpy_code.is_none()
}

fn is_record_of(code: &str, name: &str) -> bool {
    let dtype = ElementType::find(|it| it.name == name).and_then(|it| it.dtype);
    dtype.is_some_and(|dtype| is_record(dtype) && code == format!("V{}", dtype.size()))
}

fn is_unsigned(bits: DType, size: usize) -> bool {
    matches!((bits, size), (DType::U8, 1) | (DType::U16, 2))
}

struct AnySpelling;

impl<'de> Visitor<'de> for AnySpelling {
    type Value = NumpyType;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a NumPy dtype of numbers or bools")
    }

    fn visit_str<E: de::Error>(self, spelled: &str) -> Result<NumpyType, E> {
        let code = spelled.trim_start_matches(['<', '>', '|', '=']);
        let by_code = ElementType::find(|it| it.numpy_code.is_some_and(|full| &full[1..] == code));
        let element = by_code.or_else(|| ElementType::find(|it| it.name == code));
        let unknown = || E::invalid_value(de::Unexpected::Str(spelled), &self);
        let dtype = element.and_then(|it| it.dtype).ok_or_else(unknown)?;
        Ok(NumpyType {
            dtype,
            is_big_endian: spelled.starts_with('>'),
            is_unusual: by_code.is_none(),
        })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<NumpyType, A::Error> {
        match fields.next_element::<(DType, NumpyType)>()? {
            Some((dtype, bits)) if is_record(dtype) && is_unsigned(bits.dtype, dtype.size()) => {
                Ok(NumpyType { dtype, ..bits })
            }
            _ => Err(de::Error::invalid_type(de::Unexpected::Other("a record"), &self)),
        }
    }

    fn visit_map<M: MapAccess<'de>>(self, mut parts: M) -> Result<NumpyType, M::Error> {
        let class: String = object::part(&mut parts, CLASS, PhantomData)?;
        let (code, state): (String, DTypeState<Vec<String>, IgnoredAny>) = read_call(parts)?;
        let found = match (&*code, state.names.as_deref()) {
            (code, Some([name])) if is_record_of(code, name) => self.visit_str(name),
            _ => self.visit_str(&format!("{}{code}", state.order)),
        }?;
        // A number may have fields laid over it, as a pixel has its colours.
        let says_more =
            state.metadata.is_some() || (state.names.is_some() && !is_record(found.dtype));
        let is_unusual = found.is_unusual || class != DTYPE || says_more;
        Ok(NumpyType { is_unusual, ..found })
    }
}

/// A dtype whose elements are not numbers, and are still single values.
pub(in crate::tensor) enum OtherType {
    Text { chars: usize, is_big_endian: bool },
    Bytes(usize),
    Object,
}

impl<'de> Deserialize<'de> for OtherType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        /// A call of [`DTYPE`]. With no state, its code has the byte order.
        #[derive(Deserialize)]
        #[serde(rename = "$pickle::Object")]
        struct Call {
            __class__: String,
            __args__: Arguments,
            __state__: Option<DTypeState<IgnoredAny, IgnoredAny>>,
        }

        #[derive(Deserialize)]
        struct Arguments(Value, #[serde(default)] IgnoredAny, #[serde(default)] IgnoredAny);

        let call = Call::deserialize(deserializer)?;
        if call.__class__.ends_with(STRING_DTYPE) {
            return Ok(Self::Object);
        }
        let spelled = call.__args__.0.as_str().unwrap_or_default();
        let order = call.__state__.map(|state| state.order);
        let is_big_endian = spelled.starts_with('>') || order == Some('>');
        let code = spelled.trim_start_matches(['<', '>', '|', '=']).split_at_checked(1);
        match code.map(|(kind, count)| (kind, count.parse())) {
            Some(("U", Ok(chars))) => Ok(Self::Text { chars, is_big_endian }),
            Some(("S", Ok(len))) => Ok(Self::Bytes(len)),
            Some(("O", _)) => Ok(Self::Object),
            _ => Err(de::Error::invalid_value(de::Unexpected::Str(spelled), &"text or objects")),
        }
    }
}

/// Reads the code and the state of a call of [`DTYPE`], whose class has been read.
pub(super) fn read_call<'de, C, N, V, M>(mut parts: M) -> Result<(C, DTypeState<N, V>), M::Error>
where
    C: Deserialize<'de>,
    N: Deserialize<'de>,
    V: Deserialize<'de>,
    M: MapAccess<'de>,
{
    let (code, IgnoredAny, IgnoredAny) = object::part(&mut parts, ARGS, PhantomData)?;
    Ok((code, object::part(&mut parts, STATE, PhantomData)?))
}

/// A dtype's state. Old releases of NumPy wrote fewer items. The caller chooses what the names,
/// and the other parts that may hold anything, are read as.
#[cfg_attr(not(feature = "files"), allow(dead_code))]
pub(super) struct DTypeState<N, V> {
    pub order: char,
    /// For an array within each element: its dtype and its shape.
    pub subarray: Option<V>,
    /// For a record: the names of its fields, in order.
    pub names: Option<N>,
    /// For a record: a dict from each name to `(dtype, offset)` or `(dtype, offset, title)`.
    pub fields: Option<V>,
    /// The bytes in an element, or -1 if the code says that.
    pub size: i64,
    pub flags: i64,
    /// For a time: `(metadata, (unit, multiple, 1, 1))`.
    pub metadata: Option<V>,
}

impl<'de, N: Deserialize<'de>, V: Deserialize<'de>> Deserialize<'de> for DTypeState<N, V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(StateItems(PhantomData))
    }
}

struct StateItems<N, V>(PhantomData<(N, V)>);

impl<'de, N: Deserialize<'de>, V: Deserialize<'de>> Visitor<'de> for StateItems<N, V> {
    type Value = DTypeState<N, V>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the state of a NumPy dtype")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let _version = items.next_element::<IgnoredAny>()?;
        let order = items.next_element()?.ok_or_else(|| de::Error::invalid_length(1, &self))?;
        let subarray = items.next_element()?.flatten();
        let names = items.next_element()?.flatten();
        let fields = items.next_element()?.flatten();
        let size = items.next_element()?.unwrap_or(-1);
        let _alignment = items.next_element::<IgnoredAny>()?;
        let flags = items.next_element()?.unwrap_or(0);
        let metadata = items.next_element()?;
        IgnoredAny.visit_seq(items)?;
        Ok(DTypeState { order, subarray, names, fields, size, flags, metadata })
    }
}
