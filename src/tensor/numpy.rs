//! NumPy's pickle forms.
//!
//! A tensor is written as `numpy.ndarray(shape, dtype, buffer, offset, strides)`. Unlike the forms
//! that NumPy writes, that one keeps a view on a shared buffer, and has never changed its name.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::ser::SerializeTuple;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use super::error::bad_shape;
use super::layout::{Layout, Shape, Strides};
use super::wire::Incoming;
use super::{DType, TensorError};
use crate::pickle::object::{self, ARGS, CLASS, Call, STATE};

pub(super) fn write<D: Serialize, S: Serializer>(
    layout: &Layout,
    data: &D,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let (dtype, size) = (layout.dtype(), layout.dtype().size());
    let strides: Strides = layout.strides().iter().map(|stride| stride * size as isize).collect();
    let dtype = NumpyType { dtype, big_endian: false };
    let args = (Tuple(layout.shape()), dtype, data, layout.offset() * size, Tuple(&strides));
    Call { name: "numpy.ndarray", args: &args, state: None::<&()> }.serialize(serializer)
}

struct Tuple<'a, T>(&'a [T]);

impl<T: Serialize> Serialize for Tuple<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut tuple = serializer.serialize_tuple(self.0.len())?;
        self.0.iter().try_for_each(|item| tuple.serialize_element(item))?;
        tuple.end()
    }
}

/// Reads the rest of an object that `class` makes.
pub(super) fn read<'de, D, M>(class: &str, mut map: M) -> Result<Incoming<D>, M::Error>
where
    D: Deserialize<'de> + AsRef<[u8]>,
    M: MapAccess<'de>,
{
    let inside = class.strip_prefix("numpy.core.").or_else(|| class.strip_prefix("numpy._core."));
    let incoming = match inside {
        None if class == "numpy.ndarray" => {
            let (shape, dtype, data, offset, strides): (Shape, _, _, _, Strides) =
                object::part(&mut map, ARGS, PhantomData)?;
            strided(dtype, &shape, &strides, offset, data)
        }
        None if class == FROM_TORCH => {
            object::part::<_, PhantomData<FromTorch<D>>>(&mut map, ARGS, PhantomData)?.view()
        }
        None if class == TORCH_STORAGE => {
            let (dtype, data): (DType, D) = object::part(&mut map, ARGS, PhantomData)?;
            let shape = Shape::from_elem(data.as_ref().len() / dtype.size(), 1);
            dense(NumpyType { dtype, big_endian: false }, shape, Order::C, data)
        }
        None if class.starts_with("torch._utils._rebuild_parameter") => {
            Ok(object::part::<_, PhantomData<Parameter<D>>>(&mut map, ARGS, PhantomData)?.0)
        }
        None if class == "torch._tensor._rebuild_from_type_v2" => {
            let (IgnoredAny, IgnoredAny, args, IgnoredAny) =
                object::part(&mut map, ARGS, PhantomData)?;
            FromTorch::view(args)
        }
        Some("multiarray._reconstruct" | "_internal._reconstruct") => {
            object::part::<_, PhantomData<IgnoredAny>>(&mut map, ARGS, PhantomData)?;
            let (_version, shape, dtype, Flag(fortran), data): (u8, _, _, _, _) =
                object::part(&mut map, STATE, PhantomData)?;
            dense(dtype, shape, if fortran { Order::Fortran } else { Order::C }, data)
        }
        Some("numeric._frombuffer") => {
            let FromBuffer(data, dtype, shape, order, axes) =
                object::part(&mut map, ARGS, PhantomData)?;
            let order = match (order, axes) {
                (_, Some(axes)) => Order::Permuted(axes),
                ('F', None) => Order::Fortran,
                _ => Order::C,
            };
            dense(dtype, shape, order, data)
        }
        Some("multiarray.scalar") => {
            let (dtype, data) = object::part(&mut map, ARGS, PhantomData)?;
            dense(dtype, Shape::new(), Order::C, data)
        }
        _ => {
            let found = format!("object `{class}`");
            return Err(de::Error::invalid_type(de::Unexpected::Other(&found), &"a tensor"));
        }
    };
    incoming.map_err(de::Error::custom)
}

/// How the Python package sends a torch tensor, and how a loaded file holds one: as a view in
/// elements, and `requires_grad`.
pub(crate) const FROM_TORCH: &str = "pickling_queue._torch.rebuild";
/// How a loaded file holds a bare storage: as its dtype and its bytes.
pub(crate) const TORCH_STORAGE: &str = "pickling_queue._torch.storage";

/// Its tensor, `requires_grad`, its hooks, and perhaps its attributes.
#[derive(Deserialize)]
#[serde(bound = "D: Deserialize<'de> + AsRef<[u8]>")]
struct Parameter<D>(Incoming<D>, IgnoredAny, IgnoredAny, #[serde(default)] IgnoredAny);

#[derive(Deserialize)]
struct FromTorch<D>(Shape, DType, D, usize, Strides, IgnoredAny);

impl<D: AsRef<[u8]>> FromTorch<D> {
    fn view(self) -> Result<Incoming<D>, TensorError> {
        let Self(shape, dtype, data, offset, strides, _) = self;
        let layout = Layout::strided(dtype, &shape, &strides, offset, data.as_ref().len())?;
        Ok(Incoming { layout, data, big_endian: false })
    }
}

#[derive(Deserialize)]
struct FromBuffer<D>(D, NumpyType, Shape, char, #[serde(default)] Option<Shape>);

enum Order {
    C,
    Fortran,
    /// The shape is that in memory, and these are the array's axes within it.
    Permuted(Shape),
}

fn dense<D: AsRef<[u8]>>(
    NumpyType { dtype, big_endian }: NumpyType,
    mut shape: Shape,
    order: Order,
    data: D,
) -> Result<Incoming<D>, TensorError> {
    let axes = match order {
        Order::C => (0..shape.len()).collect(),
        Order::Fortran => {
            shape.reverse();
            (0..shape.len()).rev().collect()
        }
        Order::Permuted(axes) => axes,
    };
    let layout = Layout::row_major(dtype, &shape)?.filling(data.as_ref().len())?.permute(&axes)?;
    Ok(Incoming { layout, data, big_endian })
}

fn strided<D: AsRef<[u8]>>(
    NumpyType { dtype, big_endian }: NumpyType,
    shape: &[usize],
    strides: &[isize],
    offset: usize,
    data: D,
) -> Result<Incoming<D>, TensorError> {
    let size = dtype.size();
    if !offset.is_multiple_of(size) || strides.iter().any(|stride| stride % size as isize != 0) {
        return Err(bad_shape!("an array's offset and strides must be whole elements of {dtype}"));
    }
    let strides: Strides = strides.iter().map(|stride| stride / size as isize).collect();
    let layout = Layout::strided(dtype, shape, &strides, offset / size, data.as_ref().len())?;
    Ok(Incoming { layout, data, big_endian })
}

/// A bool, which old files write as a number.
struct Flag(bool);

impl<'de> Deserialize<'de> for Flag {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a bool")]
        enum Spelling {
            Bool(bool),
            Number(u8),
        }
        Ok(Self(match Spelling::deserialize(deserializer)? {
            Spelling::Bool(flag) => flag,
            Spelling::Number(flag) => flag != 0,
        }))
    }
}

/// A NumPy dtype. NumPy has no bfloat16, so that is a record with one field of that name.
struct NumpyType {
    dtype: DType,
    big_endian: bool,
}

impl Serialize for NumpyType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.dtype {
            DType::BF16 => serializer.collect_seq([(self.dtype.name(), self.dtype.numpy_code())]),
            dtype => serializer.serialize_str(dtype.numpy_code()),
        }
    }
}

impl<'de> Deserialize<'de> for NumpyType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnySpelling)
    }
}

struct AnySpelling;

impl<'de> Visitor<'de> for AnySpelling {
    type Value = NumpyType;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a NumPy dtype of numbers or bools")
    }

    fn visit_str<E: de::Error>(self, spelled: &str) -> Result<NumpyType, E> {
        let code = spelled.trim_start_matches(['<', '>', '|', '=']);
        let found = DType::ALL
            .iter()
            .find(|dtype| dtype.numpy_code()[1..] == *code || dtype.name() == code);
        let dtype = *found.ok_or_else(|| E::invalid_value(de::Unexpected::Str(spelled), &self))?;
        Ok(NumpyType { dtype, big_endian: spelled.starts_with('>') })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<NumpyType, A::Error> {
        match fields.next_element::<(DType, NumpyType)>()? {
            Some((DType::BF16, bits)) if bits.dtype == DType::U16 => {
                Ok(NumpyType { dtype: DType::BF16, ..bits })
            }
            _ => Err(de::Error::invalid_type(de::Unexpected::Other("a record"), &self)),
        }
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<NumpyType, M::Error> {
        object::part::<_, PhantomData<IgnoredAny>>(&mut map, CLASS, PhantomData)?;
        let (code, _, _): (String, IgnoredAny, IgnoredAny) =
            object::part(&mut map, ARGS, PhantomData)?;
        let DTypeState { order, names } = object::part(&mut map, STATE, PhantomData)?;
        match (&*code, names.as_deref()) {
            ("V2", Some([name])) if name == DType::BF16.name() => self.visit_str(name),
            _ => self.visit_str(&format!("{order}{code}")),
        }
    }
}

/// What matters of `(version, order, subarray, names, ...)`, whose length varies.
struct DTypeState {
    order: char,
    names: Option<SmallVec<[String; 1]>>,
}

impl<'de> Deserialize<'de> for DTypeState {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct State;

        impl<'de> Visitor<'de> for State {
            type Value = DTypeState;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("the state of a NumPy dtype")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<DTypeState, A::Error> {
                let (IgnoredAny, order, IgnoredAny, names) =
                    Deserialize::deserialize(de::value::SeqAccessDeserializer::new(&mut items))?;
                IgnoredAny.visit_seq(items)?;
                Ok(DTypeState { order, names })
            }
        }

        deserializer.deserialize_seq(State)
    }
}
