//! NumPy's forms inside a [`Value`], whose parts stay the very values that they are.

use super::dtype::{DTYPE, DTypeState, read_call};
use super::{Array, ArrayMaker, NumpyType};
use crate::pickle::{Error, Value};

/// An array of any dtype and class.
pub(crate) type AnyArray = Array<Value, Value, Value>;

impl AnyArray {
    /// Nothing if `object` has none of NumPy's forms, or has more to it, as a subclass may.
    pub(crate) fn read(object: &Value) -> Option<(ArrayMaker, Result<Self, Error>)> {
        let (maker, args) = (ArrayMaker::named(object.name()?)?, object.args()?);
        let has_the_form = match (maker, object.state()) {
            (ArrayMaker::Ndarray, state) => args.items().len() == 5 && state.is_none(),
            (ArrayMaker::Reconstruct, state) => state?.items().len() == 5,
            (ArrayMaker::FromBuffer | ArrayMaker::Scalar, _) => true,
        };
        has_the_form.then(|| (maker, object.read_call(|parts| maker.read(parts))))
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
    let (none, (order, code)) = (Value::none, code.split_at(1));
    let state =
        [3.into(), order.into(), none(), none(), none(), (-1).into(), (-1).into(), 0.into()];
    Value::object(DTYPE, [code.into(), Value::from(false), true.into()], Some(Value::tuple(state)))
}

impl NumpyType {
    /// Nothing unless `dtype` is one of numbers or bools, and says no more than that.
    pub(crate) fn read(dtype: &Value) -> Option<Self> {
        dtype.read_in_place::<Self>().ok().filter(|found| !found.is_unusual)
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
    /// Nothing if `object` is not a call of `numpy.dtype` with a state.
    pub(crate) fn read(object: &Value) -> Option<Result<Self, Error>> {
        (object.name() == Some(DTYPE) && object.state().is_some())
            .then(|| object.read_call(read_call).map(|(code, state)| Self { code, state }))
    }

    /// Whether its elements hold Python objects, as those of NumPy's variable strings also do.
    pub(crate) fn has_objects(dtype: &Value) -> bool {
        const HAS_OBJECT: i64 = 1;
        let is_object =
            |it: Self| it.state.flags & HAS_OBJECT != 0 || it.code_text().starts_with('O');
        dtype.name().is_some_and(|name| name.ends_with("_convert_to_stringdtype_kwargs"))
            || Self::read(dtype).is_some_and(|read| read.is_ok_and(is_object))
    }

    fn code_text(&self) -> &str {
        self.code.as_str().unwrap_or_default()
    }

    /// The bytes in an element, if it says.
    pub(crate) fn size(&self) -> Option<usize> {
        self.state.size.try_into().ok().or_else(|| self.code_text().get(1..)?.parse().ok())
    }

    /// The same dtype with no state: `numpy.dtype(description, options)`. The description is one
    /// that NumPy's constructor takes and checks. The options are a dict with its `metadata`, and
    /// the `class` of its records if it names one. Nothing if the state makes no sense.
    pub(crate) fn without_state(&self) -> Option<Value> {
        const UNITS: [&str; 13] =
            ["Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as"];

        let (DTypeState { order, subarray, names, .. }, code) = (&self.state, self.code_text());
        let mut metadata = self.state.metadata.clone().unwrap_or_default();
        let description = match (names, subarray, metadata.item(1)) {
            (Some(names), ..) => self.describe_record(names)?,
            (None, Some(subarray), _) => subarray.clone(),
            (None, None, Some(time)) if code.starts_with(['M', 'm']) => {
                let (unit, multiple) = (time.item(0)?, time.item(1)?.as_i64()?);
                let unit = UNITS.iter().find(|known| Some(known.as_bytes()) == unit.as_bytes());
                metadata = metadata.item(0)?;
                let unit = unit.map(|unit| format!("[{multiple}{unit}]")).unwrap_or_default();
                format!("{order}{code}{unit}").into()
            }
            _ if code.starts_with('O') => "O".into(),
            _ => format!("{order}{}", self.code.as_str()?).into(),
        };
        let class = if names.is_some() && code.is_empty() { &self.code } else { &Value::none() };
        let options = Value::dict([("metadata", &metadata), ("class", class)]);
        Some(Value::object(DTYPE, [description, options], None))
    }

    fn describe_record(&self, names: &Value) -> Option<Value> {
        const IS_ALIGNED: i64 = 128;

        let entries = self.state.fields.as_ref()?.entries();
        let by_name = entries.filter_map(|(name, field)| Some((name.as_bytes()?.to_vec(), field)));
        let by_name: std::collections::HashMap<_, _> = by_name.collect();
        let fields = names.items().map(|name| by_name.get(name.as_bytes()?));
        let fields: Vec<&Value> = fields.collect::<Option<_>>()?;
        let column = |at| Value::list(fields.iter().map(|it| it.item(at).unwrap_or_default()));
        Some(Value::dict([
            ("names", names.clone()),
            ("formats", column(0)),
            ("offsets", column(1)),
            ("titles", column(2)),
            ("itemsize", self.state.size.into()),
            ("aligned", (self.state.flags & IS_ALIGNED != 0).into()),
        ]))
    }
}
