//! NumPy's forms inside a [`Value`], whose parts stay the very values that they are.

use super::dtype::{DTYPE, DTypeState, STRING_DTYPE, read_call};
use super::{Array, ArrayMaker, NumpyType};
use crate::pickle::limits::Limits;
use crate::pickle::{Error, Value};

/// An array of any dtype and class.
pub(crate) type AnyArray = Array<Value, Value, Value>;

impl AnyArray {
    /// Gives `None` if `object` has none of NumPy's forms, or has more to it, as a subclass may.
    pub(crate) fn read(
        object: &Value,
        limits: &Limits,
    ) -> Option<(ArrayMaker, Result<Self, Error>)> {
        let (maker, args) = (ArrayMaker::named(object.name()?)?, object.args()?);
        let has_the_form = match (maker, object.state()) {
            (ArrayMaker::Ndarray, state) => args.items().len() == 5 && state.is_none(),
            (ArrayMaker::Reconstruct, state) => state?.items().len() == 5,
            (ArrayMaker::FromBuffer | ArrayMaker::Scalar, _) => true,
        };
        has_the_form.then(|| (maker, object.read_call(limits, |parts| maker.read(parts))))
    }
}

/// Bytes, even if Python 2's string happens to be valid text.
fn as_binary(data: Value) -> Value {
    data.as_str().map_or_else(|| data.clone(), Value::bytes)
}

/// Writes an array of any class and dtype. For an array of objects, `data` is a list.
pub(crate) fn reconstruct(
    class: Value,
    shape: &[usize],
    dtype: Value,
    is_fortran: bool,
    data: Value,
) -> Value {
    let shape = Value::tuple(shape.iter().copied());
    let state = Value::tuple([1.into(), shape, dtype, is_fortran.into(), as_binary(data)]);
    let args = [class, Value::tuple([0]), Value::bytes("b")];
    Value::object("numpy.core.multiarray._reconstruct", args, Some(state))
}

/// Writes a scalar of any dtype.
pub(crate) fn scalar(dtype: Value, data: Value) -> Value {
    Value::object("numpy.core.multiarray.scalar", [dtype, as_binary(data)], None)
}

/// Writes a real `numpy.dtype` for a code such as `<f4`, as NumPy pickles it.
pub(crate) fn dtype_call(code: &str) -> Value {
    let (order, code) = code.split_at(1);
    dtype_with_state(code, order, Default::default(), [-1, -1, 0])
}

/// Writes a dtype for any code. That of numbers or bools stays a string, as in a tensor's form.
pub(crate) fn dtype_of_code(code: &str) -> Value {
    let as_call = || Value::object(DTYPE, [code], None);
    Some(Value::from(code))
        .filter(|code| NumpyType::read(code, Limits::no_file()).is_some())
        .unwrap_or_else(as_call)
}

fn as_object(dtype: Value) -> Value {
    if dtype.as_str().is_some() { Value::object(DTYPE, [dtype], None) } else { dtype }
}

/// Writes the dtype of an array within each element, which has `size` bytes.
pub(crate) fn subarray_dtype(base: Value, shape: Value, size: usize) -> Value {
    let parts = [Value::tuple([as_object(base), shape]), Value::none(), Value::none()];
    dtype_with_state(&format!("V{size}"), "|", parts, [size as i64, 1, 0])
}

/// Writes the dtype of a record of `size` bytes, which holds no objects.
pub(crate) fn record_dtype(fields: &[Field], size: usize) -> Value {
    /// NumPy gives every record this flag.
    const NEEDS_PYTHON: i64 = 16;

    let entries = fields.iter().flat_map(|Field { name, title, dtype, offset }| {
        let parts = [as_object(dtype.clone()), (*offset).into()].into_iter().chain(title.clone());
        let field = Value::tuple(parts);
        std::iter::once(name).chain(title).map(move |key| (key, field.clone()))
    });
    let names = Value::tuple(fields.iter().map(|field| &field.name));
    let parts = [Value::none(), names, Value::dict(entries)];
    dtype_with_state(&format!("V{size}"), "|", parts, [size as i64, 1, NEEDS_PYTHON])
}

/// `parts` are its subarray, names and fields, and `numbers` its size, alignment and flags.
fn dtype_with_state(code: &str, order: &str, parts: [Value; 3], numbers: [i64; 3]) -> Value {
    let state = [3.into(), order.into()].into_iter().chain(parts).chain(numbers.map(Value::from));
    Value::object(DTYPE, [code.into(), Value::from(false), true.into()], Some(Value::tuple(state)))
}

impl NumpyType {
    /// Nothing unless `dtype` is one of numbers or bools, and says no more than that.
    pub(crate) fn read(dtype: &Value, limits: &Limits) -> Option<Self> {
        dtype.read_in_place::<Self>(limits).ok().filter(|found| !found.is_unusual)
    }

    /// As it stands in a tensor's form.
    pub(crate) fn to_value(self) -> Value {
        let element = self.dtype.element_type();
        let as_record =
            || Value::list([Value::tuple([element.name.into(), format!("<u{}", element.size)])]);
        element.numpy_code.map_or_else(as_record, Value::from)
    }
}

/// Any dtype, as NumPy writes it.
pub(crate) struct AnyDType {
    /// A string such as `f4`, or the class `numpy.record`.
    code: Value,
    state: DTypeState<Value, Value>,
}

impl AnyDType {
    /// Gives `None` if `object` is not a call of `numpy.dtype` with a state.
    pub(crate) fn read(object: &Value, limits: &Limits) -> Option<Result<Self, Error>> {
        (object.name() == Some(DTYPE) && object.state().is_some()).then(|| {
            object
                .read_call(limits, |parts| read_call(parts))
                .map(|(code, state)| Self { code, state })
        })
    }

    /// Whether its elements hold Python objects, as those of NumPy's variable strings also do.
    pub(crate) fn has_objects(dtype: &Value, limits: &Limits) -> bool {
        const HAS_OBJECT: i64 = 1;
        let is_object =
            |it: Self| it.state.flags & HAS_OBJECT != 0 || it.code_text().starts_with('O');
        dtype.name().is_some_and(|name| name.ends_with(STRING_DTYPE))
            || Self::read(dtype, limits).is_some_and(|read| read.is_ok_and(is_object))
    }

    fn code_text(&self) -> &str {
        self.code.as_str().unwrap_or_default()
    }

    /// The bytes in an element, if it says.
    pub(crate) fn size(&self) -> Option<usize> {
        self.state.size.try_into().ok().or_else(|| self.code_text().get(1..)?.parse().ok())
    }

    /// What a dtype consists of. Nothing if it makes no sense, or has metadata.
    pub(crate) fn shape_of(dtype: &Value) -> Option<DTypeShape> {
        if dtype.name() == Some(DTYPE) && dtype.state().is_none() {
            return Some(DTypeShape::Code(dtype.args()?.item(0)?.as_str()?.into()));
        }
        let read = Self::read(dtype, Limits::no_file())?.ok()?;
        let (DTypeState { order, subarray, names, .. }, code) = (&read.state, read.code_text());
        let mut metadata = read.state.metadata.clone().unwrap_or_default();
        let shape = match (names, subarray, metadata.item(1)) {
            (Some(names), ..) => DTypeShape::Record(read.fields(names)?, read.size()?),
            (None, Some(subarray), _) => DTypeShape::Subarray(subarray.item(0)?, subarray.item(1)?),
            (None, None, Some(time)) if code.starts_with(['M', 'm']) => {
                metadata = metadata.item(0)?;
                let (unit, multiple) = (time.item(0)?, time.item(1)?.as_i64()?);
                DTypeShape::Code(match str::from_utf8(unit.as_bytes()?).ok()? {
                    "generic" => format!("{order}{code}"),
                    unit if multiple == 1 => format!("{order}{code}[{unit}]"),
                    unit => format!("{order}{code}[{multiple}{unit}]"),
                })
            }
            _ => DTypeShape::Code(format!("{order}{code}")),
        };
        (metadata.entries().len() == 0).then_some(shape)
    }

    fn fields(&self, names: &Value) -> Option<Vec<Field>> {
        let entries = self.state.fields.as_ref()?.entries();
        let by_name = entries.filter_map(|(name, field)| Some((name.as_bytes()?.to_vec(), field)));
        let by_name: std::collections::HashMap<_, _> = by_name.collect();
        let field = |name: Value| {
            let field = by_name.get(name.as_bytes()?)?;
            let offset = field.item(1)?.as_i64()?.try_into().ok()?;
            Some(Field { name, title: field.item(2), dtype: field.item(0)?, offset })
        };
        names.items().map(field).collect()
    }
}

pub(crate) enum DTypeShape {
    /// Such as `<f4` or `<M8[ns]`.
    Code(String),
    /// An array in each element: its dtype and its shape.
    Subarray(Value, Value),
    /// The fields, and the bytes in an element.
    Record(Vec<Field>, usize),
}

pub(crate) struct Field {
    pub name: Value,
    pub title: Option<Value>,
    pub dtype: Value,
    pub offset: usize,
}
