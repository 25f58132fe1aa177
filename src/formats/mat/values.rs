//! The values that MATLAB's matrices become, in any version of its files.

use std::collections::HashMap;

use super::numbers::{self, Numbers};
use crate::formats::arrays::{View, element_named};
use crate::formats::env::Env;
use crate::formats::error::{Error, Result, error};
use crate::pickle::Value;

/// What one list, string or dict counts for, against the limit.
pub(super) const ITEM_COST: u64 = 128;

pub(super) fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8]> {
    let left = bytes.len();
    bytes
        .split_off(..len)
        .ok_or_else(|| error!(Damaged, "it is cut short: {len} bytes are due, and {left} are left"))
}

pub(super) fn count_of(shape: &[usize]) -> Result<usize> {
    let count = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
    count.ok_or_else(|| error!(Damaged, "the size of shape {shape:?} overflows"))
}

/// An array of `class`, or its complex twin. The numbers may be stored as any other type.
pub(super) fn array(
    class: &str,
    shape: Vec<usize>,
    real: Numbers<'_>,
    imaginary: Option<Numbers<'_>>,
    env: &Env,
) -> Result<View> {
    let (class, part) = match (class, imaginary) {
        (class, None) => (class, class),
        ("float32", _) => ("complex64", class),
        _ => ("complex128", "float64"),
    };
    let (element, count) = (element_named(class)?, count_of(&shape)?);
    if real.len() != count || imaginary.is_some_and(|imaginary| imaginary.len() != count) {
        return Err(error!(Damaged, "a matrix of shape {shape:?} has {} numbers", real.len()));
    }
    env.budget.spend((count * element.size) as u64)?;
    View::dense(element, shape, true, numbers::convert(element_named(part)?, real, imaginary, env)?)
}

/// Nested lists of `item(place)`, where places count in MATLAB's column-major order.
pub(super) fn nest(
    shape: &[usize],
    item: &mut dyn FnMut(usize) -> Value,
    env: &Env,
) -> Result<Value> {
    fn level(
        shape: &[usize],
        (first, stride): (usize, usize),
        item: &mut dyn FnMut(usize) -> Value,
    ) -> Value {
        let Some((&len, inner)) = shape.split_first() else { return item(first) };
        Value::list(
            (0..len).map(|index| level(inner, (first + index * stride, stride * len), item)),
        )
    }
    (1..=shape.len()).try_for_each(|axes| {
        env.budget.spend((count_of(&shape[..axes])? as u64).saturating_mul(ITEM_COST))
    })?;
    Ok(level(shape, (0, 1), item))
}

/// The names of variables or fields. As in SciPy, repeats of `a` become `_1_a`, `_2_a` and so on.
pub(super) fn distinct(names: impl Iterator<Item = String>) -> Vec<Value> {
    let mut repeats = HashMap::<String, usize>::new();
    let rename = |name: String| {
        let mut unused = name.clone();
        while repeats.contains_key(&unused) {
            let count = repeats.entry(name.clone()).or_default();
            *count += 1;
            unused = format!("_{count}_{name}");
        }
        repeats.insert(unused.clone(), 0);
        unused.into()
    };
    names.map(rename).collect()
}

pub(super) fn variables(all: Vec<(String, Value)>) -> Value {
    let (names, values): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    Value::dict(distinct(names.into_iter()).into_iter().zip(values))
}

/// `scipy.sparse.csc_matrix((data, rows, starts), shape)`.
pub(super) fn sparse(
    shape: [usize; 2],
    data: &View,
    rows: &[i64],
    starts: &[i64],
    env: &Env,
) -> Result<Value> {
    let is_sound = starts.len() - 1 == shape[1]
        && starts.is_sorted()
        && (starts[0], starts[shape[1]]) == (0, rows.len() as i64)
        && rows.iter().all(|&row| usize::try_from(row).is_ok_and(|row| row < shape[0]));
    if !is_sound {
        return Err(error!(Damaged, "a sparse matrix of shape {shape:?} has indices outside it"));
    }
    let indices = |indices: &[i64]| {
        let long = element_named("int64")?;
        let stored = Numbers { element: long, bytes: bytemuck::cast_slice(indices), is_big: false };
        Ok::<_, Error>(
            View::dense(
                long,
                vec![indices.len()],
                false,
                numbers::convert(long, stored, None, env)?,
            )?
            .to_array(),
        )
    };
    let parts = Value::tuple([data.to_array(), indices(rows)?, indices(starts)?]);
    Ok(Value::object("scipy.sparse.csc_matrix", [parts, Value::tuple(shape)], None))
}
