//! Middlebury optical flow: `PIEH`, a width, a height, and then each pixel's two floats.

use super::arrays::{View, element_named};
use super::env::Env;
use super::error::{Result, error};
use super::input::Input;
use crate::pickle::Value;

/// 2 x height x width.
pub(super) fn read(input: &mut Input<'_>, env: &Env) -> Result<Value> {
    let [magic, width, height] = [input.array()?, input.array()?, input.array()?];
    let [width, height] = [width, height].map(i32::from_le_bytes);
    if magic != *b"PIEH" {
        return Err(error!(Damaged, "it does not start with PIEH, as a .flo file does"));
    }
    let (Ok(columns), Ok(rows)) = (usize::try_from(width), usize::try_from(height)) else {
        return Err(error!(Damaged, "a flow cannot be {width} wide and {height} high"));
    };
    let data = input.storage((rows * columns, 8), None, env)?;
    input.end()?;
    let layout = (vec![2, rows, columns], vec![1, 2 * columns as isize, 2], 0);
    Ok(View::new(element_named("float32")?, layout, data)?.compact(env)?.to_array())
}
