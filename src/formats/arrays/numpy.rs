//! NumPy's own pickle forms.
//!
//! A plain array of numbers or bools gets its [one form](super). Any other keeps the form
//! `_reconstruct(class, (0,), b"b")` with the state `(1, shape, dtype, is_fortran, data)`.

use super::{ARRAY, Element, Forms, View};
use crate::formats::error::{Result, error};
use crate::formats::parts::{malformed, number, numbers, parts};
use crate::pickle::{Kind, Value};

/// A function's name within NumPy's core, which has had two names.
pub(crate) fn in_core(name: &str) -> Option<&str> {
    name.strip_prefix("numpy.core.").or_else(|| name.strip_prefix("numpy._core."))
}

/// A dtype's code and state, if it is written as a call.
fn code_and_state(dtype: &Value) -> Option<(Value, Value)> {
    (dtype.name() == Some("numpy.dtype")).then(|| dtype.args()?.item(0).zip(dtype.state()))?
}

/// The element that a dtype names, and whether it is big-endian.
pub(crate) fn element_of(dtype: &Value) -> Option<(&'static Element, bool)> {
    if let Some(spelled) = dtype.as_str() {
        let element = Element::of_code(spelled.trim_start_matches(['<', '>', '|', '=']))?;
        return Some((element, spelled.starts_with('>')));
    }
    let brain = Element::named("bfloat16").ok()?;
    let Some((code, state)) = code_and_state(dtype) else {
        return (dtype.kind() == Kind::List && *dtype == brain.spelled()).then_some((brain, false));
    };
    // A ninth item is metadata, which only NumPy's own form can keep.
    let (order, is_plain) = (state.item(1)?, state.items().len() < 9);
    Some((Element::of_code(code.as_str().filter(|_| is_plain)?)?, order.as_str()? == ">"))
}

/// The bytes in an element of any dtype, or nothing if it holds Python objects.
pub(crate) fn item_size(dtype: &Value) -> Result<Option<usize>> {
    if dtype.name().is_some_and(|name| name.ends_with("_convert_to_stringdtype_kwargs")) {
        return Ok(None);
    }
    let size = || {
        let (code, state) = code_and_state(dtype)?;
        let flags = state.item(7).and_then(|flags| flags.as_i64()).unwrap_or(0);
        if flags & 1 == 1 || code.as_str().is_some_and(|code| code.starts_with('O')) {
            return Some(None);
        }
        number(&state.item(5)?).or_else(|| code.as_str()?.get(1..)?.parse().ok()).map(Some)
    };
    size().ok_or_else(|| error!(Unsupported, "an array has a dtype whose size is unknown"))
}

/// Bytes, even if Python 2's string happens to be valid text.
fn as_binary(data: Value) -> Value {
    data.as_str().map_or_else(|| data.clone(), Value::bytes)
}

/// An array of any class and dtype, with `data` in its order. For objects, that is a list.
pub(crate) fn reconstruct(
    class: Value,
    shape: Value,
    dtype: Value,
    is_fortran: bool,
    data: Value,
) -> Value {
    let state = Value::tuple([1.into(), shape, dtype, is_fortran.into(), as_binary(data)]);
    let args = [class, Value::tuple([0]), Value::bytes("b")];
    Value::object("numpy.core.multiarray._reconstruct", args, Some(state))
}

pub(crate) fn normalise(forms: &mut Forms, object: &Value) -> Result<Option<Value>> {
    let (Some(name), Some(args)) = (object.name(), object.args()) else { return Ok(None) };
    let bad = || malformed(name);
    let (class, shape, dtype, is_fortran, data, axes) = match in_core(name) {
        Some("multiarray._reconstruct" | "_internal._reconstruct") => {
            let class = args.item(0).ok_or_else(bad)?;
            // A subclass may add to the state, which is then its own business.
            let Some([_, shape, dtype, order, data]) = object.state().as_ref().and_then(parts)
            else {
                return Ok(None);
            };
            (class, shape, dtype, order.as_bool().unwrap_or(order.as_i64() == Some(1)), data, None)
        }
        Some("numeric._frombuffer") => {
            let [data, dtype, shape, order] =
                [0, 1, 2, 3].map(|place| args.item(place).unwrap_or_default());
            let axes = args.item(4).filter(|axes| axes.kind() != Kind::None);
            (Value::global(ARRAY), shape, dtype, order.as_str() == Some("F"), data, axes)
        }
        Some("multiarray.scalar") => {
            let [dtype, data] = parts(&args).ok_or_else(bad)?;
            return Ok(Some(Value::object(
                "numpy.core.multiarray.scalar",
                [dtype, as_binary(data)],
                None,
            )));
        }
        _ => return Ok(None),
    };
    let lengths: Vec<usize> = numbers(&shape).ok_or_else(bad)?;
    let Some((element, is_big)) = element_of(&dtype).filter(|_| class.name() == Some(ARRAY)) else {
        let count = lengths.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
        if data.kind() == Kind::List && count != Some(data.items().len()) {
            return Err(error!(
                Damaged,
                "an array of shape {lengths:?} has {} items",
                data.items().len()
            ));
        }
        let data = if data.kind() == Kind::ByteArray {
            Value::bytes(data.as_bytes().unwrap_or_default())
        } else {
            data
        };
        return Ok(axes.is_none().then(|| reconstruct(class, shape, dtype, is_fortran, data)));
    };
    let data = forms.buffer(&data, is_big.then_some(element))?;
    let mut view = View::dense(element, lengths, is_fortran, data)?;
    if let Some(axes) = axes {
        let (axes, count) = (numbers::<usize>(&axes).ok_or_else(bad)?, view.shape.len());
        if axes.len() != count || !(0..count).all(|axis| axes.contains(&axis)) {
            return Err(bad());
        }
        (view.shape, view.strides) =
            axes.iter().map(|&axis| (view.shape[axis], view.strides[axis])).unzip();
    }
    Ok(Some(view.to_array()))
}

/// A real `numpy.dtype`, as NumPy pickles it. The element must have a code.
pub(crate) fn dtype_of(element: &Element) -> Value {
    let (none, order) = (Value::none, if element.size == 1 { "|" } else { "<" });
    let state =
        [3.into(), order.into(), none(), none(), none(), (-1).into(), (-1).into(), 0.into()];
    Value::object(
        "numpy.dtype",
        [element.code.into(), Value::from(false), true.into()],
        Some(Value::tuple(state)),
    )
}
