//! Arrays of characters, as strings.

use super::values::{count_of, nest};
use crate::formats::env::Env;
use crate::formats::error::{Result, error};
use crate::pickle::Value;

/// A string if it is one row, and otherwise lists of them. `units` are UTF-16, or whole characters.
pub(super) fn text(shape: &[usize], units: &[u32], env: &Env) -> Result<Value> {
    let last = shape.len().saturating_sub(1);
    // MATLAB writes some empty strings with a shape that says otherwise.
    if units.is_empty() && count_of(&shape[..last])? <= 1 {
        return Ok("".into());
    }
    if shape.is_empty() || count_of(shape)? != units.len() {
        return Err(error!(Damaged, "text of shape {shape:?} has {} characters", units.len()));
    }
    if let Some(unit) = units.iter().find(|&&unit| unit > char::MAX.into()) {
        return Err(error!(Damaged, "its text has {unit:#x}, which is no character"));
    }
    // Strings run along the last axis, as SciPy writes them. MATLAB's own run along the second, which
    // shows when a character has two units.
    let mut rows = Rows::along(last, shape, units)?;
    if last > 1 && !units.is_empty() && !rows.are_whole() {
        rows = Some(Rows::along(1, shape, units)?).filter(Rows::are_whole).unwrap_or(rows);
    }
    let mut row = |place| Value::from_utf16(&rows.get(place));
    if rows.count == 1 { Ok(row(0)) } else { nest(&rows.shape, &mut row, env) }
}

pub(super) fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|cause| error!(Damaged, "it has text that is not UTF-8: {cause}"))
}

/// The runs of units along one axis.
struct Rows<'a> {
    units: &'a [u32],
    /// Of the other axes.
    shape: Vec<usize>,
    count: usize,
    width: usize,
    stride: usize,
}

impl<'a> Rows<'a> {
    fn along(axis: usize, shape: &[usize], units: &'a [u32]) -> Result<Self> {
        let (width, stride) = (shape[axis], count_of(&shape[..axis])?);
        let shape = [&shape[..axis], &shape[axis + 1..]].concat();
        Ok(Self { units, count: count_of(&shape)?, shape, width, stride })
    }

    /// As UTF-16. Places count in column-major order.
    fn get(&self, place: usize) -> Vec<u16> {
        let first = place % self.stride + place / self.stride * self.stride * self.width;
        let mut row = Vec::with_capacity(self.width);
        for unit in (0..self.width).map(|column| self.units[first + column * self.stride]) {
            match char::from_u32(unit) {
                Some(letter) => row.extend_from_slice(letter.encode_utf16(&mut [0; 2])),
                None => row.push(unit as u16), // Half of a pair.
            }
        }
        row
    }

    /// Whether no character is split between rows.
    fn are_whole(&self) -> bool {
        (0..self.count).all(|place| char::decode_utf16(self.get(place)).all(|it| it.is_ok()))
    }
}
