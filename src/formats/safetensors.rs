//! safetensors: the length of a header, the header in JSON, and each tensor's elements in turn.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::io::Read;

use serde::de::{self, Deserializer as _, MapAccess};
use serde::{Deserialize, Serialize};
use struson::reader::{JsonReader, JsonStreamReader};
use struson::serde::JsonReaderDeserializer;
use struson::writer::{JsonStreamWriter, JsonWriter};

use super::arrays::{Form, Forms, View, element_named, named};
use super::env::Env;
use super::error::{Result, error};
use super::input::{Input, Whole};
use super::output::WriteJob;
use super::parallel::in_parallel;
use crate::pickle::Value;
use crate::tensor::ElementType;

const METADATA: &str = "__metadata__";

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;
/// What a tensor's description takes in memory, against the limit.
const TENSOR_COST: u64 = 1024;

/// The format's names for dtypes, and torch's.
const DTYPES: [(&str, &str); 20] = [
    ("BOOL", "bool"),
    ("U8", "uint8"),
    ("U16", "uint16"),
    ("U32", "uint32"),
    ("U64", "uint64"),
    ("I8", "int8"),
    ("I16", "int16"),
    ("I32", "int32"),
    ("I64", "int64"),
    ("F16", "float16"),
    ("BF16", "bfloat16"),
    ("F32", "float32"),
    ("F64", "float64"),
    ("C64", "complex64"),
    ("F8_E4M3", "float8_e4m3fn"),
    ("F8_E4M3FNUZ", "float8_e4m3fnuz"),
    ("F8_E5M2", "float8_e5m2"),
    ("F8_E5M2FNUZ", "float8_e5m2fnuz"),
    ("F8_E8M0", "float8_e8m0fnu"),
    (HALF_BYTES, "float4_e2m1fn_x2"),
];

/// The format counts these one by one, and torch in pairs along the last axis.
const HALF_BYTES: &str = "F4";

#[derive(Serialize, Deserialize)]
struct Description {
    dtype: String,
    shape: Vec<usize>,
    /// From the end of the header.
    data_offsets: [u64; 2],
}

pub(crate) type Metadata = BTreeMap<String, String>;

/// The key of the metadata that says which library the tensors are for.
const LIBRARY: &str = "format";

/// The tensors are in the order in which it lists them, which a map would lose.
#[derive(Default)]
struct Header {
    metadata: Metadata,
    tensors: Vec<(String, Description)>,
}

impl Header {
    /// Also gives where the tensors start.
    fn read(input: &mut Input<'_>) -> Result<(Self, u64)> {
        let len = u64::from_le_bytes(input.array()?);
        if len > MAX_HEADER.min(input.left()) {
            return Err(error!(Damaged, "it is cut short or damaged: its header has {len} bytes"));
        }
        let mut json = vec![0; len as usize];
        input.read_exact(&mut json)?;
        let damaged = |cause| error!(Damaged, "its header is damaged: {cause}");
        Ok((Self::parse(&json).map_err(damaged)?, 8 + len))
    }

    fn parse(json: &[u8]) -> Result<Self, Box<dyn std::error::Error>> {
        let mut reader = JsonStreamReader::new(json);
        let header = JsonReaderDeserializer::new(&mut reader).deserialize_map(Self::default())?;
        reader.consume_trailing_whitespace()?;
        Ok(header)
    }

    fn to_json(&self) -> Vec<u8> {
        let mut writer = JsonStreamWriter::new(Vec::new());
        writer.serialize_value(self).expect("its keys are strings");
        writer.finish_document().expect("it is written to memory")
    }
}

impl<'de> de::Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object that describes tensors")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut entries: M) -> Result<Self, M::Error> {
        let mut seen = HashSet::new();
        while let Some(name) = entries.next_key::<String>()? {
            if !seen.insert(name.clone()) {
                return Err(de::Error::custom(format_args!("{name:?} is there twice")));
            } else if name == METADATA {
                self.metadata = entries.next_value::<Option<_>>()?.unwrap_or_default();
            } else {
                self.tensors.push((name, entries.next_value()?));
            }
        }
        Ok(self)
    }
}

impl Serialize for Header {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;

        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry(METADATA, &self.metadata)?;
        self.tensors.iter().try_for_each(|(name, tensor)| map.serialize_entry(name, tensor))?;
        map.end()
    }
}

/// The header's length may look like any other format's mark, so this is asked first.
pub(super) fn is_safetensors(head: &[u8]) -> bool {
    matches!(head, [_, _, _, _, 0, 0, 0, 0, b'{', b'"' | b'}' | b' ' | b'\n' | b'\r' | b'\t', ..])
}

pub(super) fn read_metadata(input: &mut Input<'_>) -> Result<Metadata> {
    Ok(Header::read(input)?.0.metadata)
}

/// A dict of torch's tensors, or of arrays if the file says that it is NumPy's.
pub(super) fn read(whole: Whole<'_>, env: &Env) -> Result<Value> {
    let (Header { metadata, tensors }, start) = Header::read(&mut whole.part(0, u64::MAX))?;
    env.budget.spend(tensors.len() as u64 * TENSOR_COST)?;
    check_coverage(&tensors, whole.len - start)?;
    let is_numpy = metadata.get(LIBRARY).is_some_and(|library| library == "np");
    let read = |Description { dtype, shape, data_offsets: [from, to] }: &Description| {
        let name = DTYPES.iter().find(|(code, _)| code == dtype).map_or(&**dtype, |known| known.1);
        let element = element_named(name)?;
        let data =
            whole.part(start + from, to - from).storage(((to - from) as usize, 1), None, env)?;
        let mut shape = shape.clone();
        match shape.last_mut() {
            _ if dtype != HALF_BYTES => {}
            Some(last) if last.is_multiple_of(2) => *last /= 2,
            _ => return Err(error!(Unsupported, "F4 needs a last axis of even length")),
        }
        let view = View::dense(element, shape, false, data)?;
        Ok(if is_numpy && element.dtype.is_some() {
            view.to_array()
        } else {
            view.to_tensor(false)
        })
    };
    let entries = in_parallel(&tensors, env.watch(), |(name, tensor)| {
        let value: Result<Value> = read(tensor);
        Ok((name.clone(), value.map_err(|error| error.within(format_args!("tensor {name:?}")))?))
    });
    Ok(Value::dict(entries.into_iter().collect::<Result<Vec<_>>>()?))
}

/// The tensors must fill the `len` bytes after the header, with no gap and no overlap.
fn check_coverage(tensors: &[(String, Description)], len: u64) -> Result<()> {
    let mut spans = Vec::from_iter(tensors.iter().map(|(name, it)| (it.data_offsets, name)));
    spans.sort_unstable();
    let end = spans.into_iter().try_fold(0, |end, ([from, to], name)| {
        match from == end && from <= to {
            true => Ok(to),
            false => {
                Err(error!(Damaged, "tensor {name:?} lies from {from} to {to}, and not from {end}"))
            }
        }
    })?;
    if end != len {
        let fault = if end > len { "it is cut short" } else { "more bytes follow its end" };
        return Err(error!(
            Damaged,
            "{fault}: {end} bytes of tensors are due, and {len} are there"
        ));
    }
    Ok(())
}

fn code_of(element: &ElementType) -> Option<&'static str> {
    DTYPES.iter().find(|(_, name)| *name == element.name).map(|known| known.0)
}

/// If it `keeps_arrays`, a dict of nothing but NumPy's arrays is marked as such.
pub(super) fn prepare(
    value: &Value,
    keeps_arrays: bool,
    metadata: &Metadata,
    env: &Env,
) -> Result<WriteJob> {
    let (mut forms, mut is_numpy) = (Forms::saving(env), keeps_arrays);
    let (mut tensors, mut views) = (Vec::new(), Vec::new());
    for (name, value) in named(value)? {
        let form = forms.array_or_tensor(&value)?.filter(|_| name != METADATA);
        let form = form.ok_or_else(|| error!(Data, "{name:?} is not a plain tensor of numbers"))?;
        is_numpy &= matches!(form, Form::Array(_));
        let view = form.into_view();
        let dtype = code_of(view.element)
            .ok_or_else(|| error!(Data, "{name:?} has the dtype {}", view.element.name))?;
        let mut shape = view.shape.clone();
        if dtype == HALF_BYTES {
            *shape.last_mut().ok_or_else(|| error!(Data, "{name:?} is F4, and has no axis"))? *= 2;
        }
        tensors.push((name, Description { dtype: dtype.into(), shape, data_offsets: [0; 2] }));
        views.push(view);
    }

    // With the widest elements first, every tensor is aligned.
    let mut order = Vec::from_iter(0..views.len());
    order.sort_by_key(|&place| std::cmp::Reverse(views[place].element.size));
    let mut end = 0;
    for &place in &order {
        let start = end;
        end += views[place].byte_len() as u64;
        tensors[place].1.data_offsets = [start, end];
    }
    let mut metadata = metadata.clone();
    metadata.entry(LIBRARY.into()).or_insert_with(|| if is_numpy { "np" } else { "pt" }.into());
    let mut json = Header { metadata, tensors }.to_json();
    json.resize(json.len().next_multiple_of(8), b' ');
    if json.len() as u64 > MAX_HEADER {
        return Err(error!(Data, "its header would have {} bytes, which is too many", json.len()));
    }
    let parts = order.into_iter().map(|place| Ok(views[place].compact(env)?.data));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |out| {
        out.write_all(&(json.len() as u64).to_le_bytes())?;
        out.write_all(&json)?;
        parts.iter().try_for_each(|part| out.write_all(part))
    }))
}
