//! The calls that make a torch tensor, as the Python package sends them and a loaded file has them.

use std::fs::File;
use std::marker::PhantomData;
use std::os::unix::fs::FileExt;

use serde::Deserialize;
use serde::de::value::BytesDeserializer;
use serde::de::{self, IgnoredAny, MapAccess};

use super::incoming::Incoming;
use super::layout::{Layout, Shape, Strides};
use super::storage::Placement;
use super::storage::Storage;
use super::{DType, TensorError};
use crate::pickle::object::{self, ARGS, Called};
use crate::pickle::{self, Attachment, Context, ReducerError, scope};

/// How the Python package sends a torch tensor, and how a loaded file holds one: as a view in
/// elements, and `requires_grad`.
pub(crate) const FROM_TORCH: &str = "pickling_queue._torch.rebuild";
/// How a loaded file holds a bare storage: as its dtype and its bytes.
pub(crate) const TORCH_STORAGE: &str = "pickling_queue._torch.storage";

/// Like [`FROM_TORCH`], with a storage that lies in torch's own shared memory in place of the bytes.
const FROM_SHARED: &str = "pickling_queue._torch.rebuild_shared";
const FROM_TYPE: &str = "torch._tensor._rebuild_from_type_v2";

/// Whether `class` makes a tensor, in a form that is read here or in one that only `load` reads.
pub(super) fn makes_tensors(class: &str) -> bool {
    [FROM_TORCH, FROM_SHARED, FROM_TYPE].contains(&class)
        || class.starts_with("torch._utils._rebuild_")
}

/// Reads the rest of an object that `class` makes. Nothing if that is not one of these calls.
pub(super) fn read<'de, D, M>(class: &str, mut map: M) -> Result<Option<Incoming<D>>, M::Error>
where
    D: Deserialize<'de> + AsRef<[u8]>,
    M: MapAccess<'de>,
{
    let incoming = match class {
        FROM_TORCH => {
            object::part::<_, PhantomData<FromTorch<D>>>(&mut map, ARGS, PhantomData)?.view()
        }
        TORCH_STORAGE => {
            let (dtype, data): (DType, D) = object::part(&mut map, ARGS, PhantomData)?;
            let len = data.as_ref().len();
            let all =
                Layout::row_major(dtype, &[len / dtype.size()]).and_then(|it| it.filling(len));
            all.map(|layout| Incoming::new(layout, data))
        }
        FROM_SHARED => {
            let shared: FromTorch<SharedFile> =
                object::part(&mut map, ARGS, PhantomData).map_err(|error| {
                    de::Error::custom(format_args!(
                        "cannot reach its storage ({error}); send a clone()"
                    ))
                })?;
            return shared.copy().map(Some).map_err(de::Error::custom);
        }
        FROM_TYPE => {
            let (IgnoredAny, IgnoredAny, args, IgnoredAny) =
                object::part(&mut map, ARGS, PhantomData)?;
            FromTorch::view(args)
        }
        _ if class.starts_with("torch._utils._rebuild_parameter") => {
            Ok(object::part::<_, PhantomData<Parameter<D>>>(&mut map, ARGS, PhantomData)?.0)
        }
        _ if class.starts_with("torch._utils._rebuild_tensor") => {
            let advice = "read it with `load`, which needs the feature `files`";
            return Err(de::Error::custom(format_args!(
                "a torch tensor as torch pickles it; {advice}"
            )));
        }
        _ if makes_tensors(class) => {
            let advice = "call to_dense() or dequantize() on it first, or read it as a Value";
            return Err(de::Error::custom(format_args!(
                "`{class}` makes a tensor that is not plain and dense; {advice}"
            )));
        }
        _ => return Ok(None),
    };
    incoming.map(Some).map_err(de::Error::custom)
}

/// A parameter's tensor, `requires_grad`, its hooks, and perhaps its attributes.
#[derive(Deserialize)]
#[serde(bound = "D: Deserialize<'de> + AsRef<[u8]>")]
struct Parameter<D>(Incoming<D>, IgnoredAny, IgnoredAny, #[serde(default)] IgnoredAny);

#[derive(Deserialize)]
struct FromTorch<D>(Shape, DType, D, usize, Strides, IgnoredAny);

impl<D: AsRef<[u8]>> FromTorch<D> {
    fn view(self) -> Result<Incoming<D>, TensorError> {
        let Self(shape, dtype, data, offset, strides, _) = self;
        let layout = Layout::strided(dtype, &shape, &strides, offset, data.as_ref().len())?;
        Ok(Incoming::new(layout, data))
    }
}

/// The call that torch rebuilds a storage with: its class, its file and its length.
type SharedFile = Called<(IgnoredAny, Attached, usize)>;

#[derive(Deserialize)]
struct Attached {
    index: Attachment,
}

impl FromTorch<SharedFile> {
    /// Reads the part of the file that the tensor lies in.
    fn copy<'de, D: Deserialize<'de>>(self) -> Result<Incoming<D>, ReducerError> {
        let Self(shape, dtype, Called(_, (_, attached, len)), offset, strides, _) = self;
        let file = File::from(Context::current().descriptor(attached.index)?);
        let len = len.min(file.metadata()?.len().try_into()?);
        let whole = Layout::strided(dtype, &shape, &strides, offset, len)?;
        let reach = |(len, stride): (&usize, &isize)| (len - 1) * stride.unsigned_abs();
        let (first, count) = match whole.len() {
            0 => (0, 0),
            _ => (offset, 1 + shape.iter().zip(&strides).map(reach).sum::<usize>()),
        };
        let (start, len) = ((first * dtype.size()) as u64, count * dtype.size());
        let part = Storage::filled(len, Placement::Arena, |out| {
            Ok::<_, ReducerError>(file.read_exact_at(out, start)?)
        })?;
        scope::lend(&part);
        let layout = Layout::strided(dtype, &shape, &strides, 0, len)?;
        let data = D::deserialize(BytesDeserializer::<pickle::Error>::new(&part))?;
        Ok(Incoming { was_shared: true, ..Incoming::new(layout, data) })
    }
}
