//! NumPy's files. A `.npy` is one array, and a `.npz` is a zip of those.
//!
//! ```text
//! | magic | version | the header's length | {'descr': '<f4', 'fortran_order': False, 'shape': (2,)} | elements |
//! ```

mod descr;
mod literal;

use std::io::Read;

use encoding_rs::mem::decode_latin1;

use super::archive::{self, Archive};
use super::arrays::{Dense, Forms, named};
use super::env::Env;
use super::error::{Result, error};
use super::input::Input;
use super::output::WriteJob;
use super::parallel::in_parallel;
use super::parts::numbers;
use crate::pickle::{Buffer, Piecewise, Value};
use crate::tensor::numpy::values::AnyArray;
use crate::tensor::numpy::{ARRAY, Arrangement, Array};

pub(super) const MAGIC: &[u8; 6] = b"\x93NUMPY";

/// A hundred times what NumPy reads by default.
const MAX_HEADER: usize = 1 << 20;
/// What an array's description takes in memory, against the limit.
const ARRAY_COST: u64 = 1024;
const ALIGNMENT: usize = 64;

/// Nothing if the elements hold objects, so that a pickle of the array follows.
fn read_header(input: &mut Input<'_>, env: &Env) -> Result<Option<Dense>> {
    let (magic, [version, _]) = (input.array()?, input.array()?);
    let len = match (&magic, version) {
        (MAGIC, 1) => u16::from_le_bytes(input.array()?).into(),
        (MAGIC, 2 | 3) => u32::from_le_bytes(input.array()?) as usize,
        (MAGIC, _) => return Err(error!(Unsupported, "it is a .npy of version {version}")),
        _ => return Err(error!(Damaged, "it does not start as a .npy file does")),
    };
    if len > MAX_HEADER {
        return Err(error!(Limit, "its header has {len} bytes, and {MAX_HEADER} are allowed"));
    }
    // Each part of it becomes several values.
    env.limits.take_steps(4 * len)?;
    let mut bytes = vec![0; len];
    input.read_exact(&mut bytes)?;
    let text = match version {
        3 => str::from_utf8(&bytes).ok().map(Into::into),
        _ => Some(decode_latin1(&bytes)),
    };
    let understand = || {
        let fields = literal::read(&text?)?;
        let shape = numbers(&fields.get("shape")?)?;
        let is_fortran = fields.get("fortran_order")?.as_bool()?;
        let descr::Described { dtype, size, has_objects } = descr::read(&fields.get("descr")?)?;
        let array = Dense { class: Value::global(ARRAY), dtype, size, shape, is_fortran };
        Some((!has_objects).then_some(array))
    };
    understand().ok_or_else(|| error!(Damaged, "its header describes no array"))
}

/// The array, which is yet to be normalised.
pub(super) fn read(input: &mut Input<'_>, env: &Env) -> Result<Value> {
    match read_header(input, env)? {
        Some(array) => array.read(input, env),
        None => Ok(Piecewise::read(input, &env.limits)?),
    }
}

/// Whether an archive is a `.npz`.
pub(super) fn is_npz(archive: &Archive<'_>) -> bool {
    let names = archive.names();
    let has = |ending| names.iter().any(|name| name.ends_with(ending));
    names.is_empty() || (has(".npy") && !has("data.pkl"))
}

/// A dict of the arrays, which are yet to be normalised. Any other file in it is bytes, as in NumPy.
pub(super) fn read_npz(mut archive: Archive<'_>, env: &Env) -> Result<Value> {
    let mut entries = Vec::new();
    for name in archive.names().into_iter().filter(|name| !name.ends_with('/')) {
        env.budget.spend(ARRAY_COST)?;
        entries.extend(archive.find(name, &env.budget)?);
    }
    let read =
        |input: &mut Input<'_>| read(input, env).and_then(|array| input.end().map(|()| array));
    let values =
        in_parallel(&entries, env.watch(), |entry| match entry.name.strip_suffix(".npy") {
            Some(name) => Ok((name.to_owned(), entry.read(read)?)),
            None => Ok((entry.name.clone(), Value::bytes(entry.read(|input| input.rest())?))),
        });
    Ok(Value::dict(values.into_iter().collect::<Result<Vec<_>>>()?))
}

pub(super) fn prepare(value: &Value, env: &Env) -> Result<WriteJob> {
    let (header, data) = lay_out(value, "it", env)?;
    Ok(Box::new(move |out| out.write_all(&header).and_then(|()| out.write_all(&data))))
}

pub(super) fn prepare_npz(value: &Value, env: &Env) -> Result<WriteJob> {
    let entry = |(name, value): (String, Value)| {
        // Python's zipfile cuts a name at this, and no zip has a longer one.
        if name.contains('\0') || name.len() > 65_000 {
            return Err(error!(Data, "one of its keys cannot be a file's name"));
        }
        Ok((format!("{name}.npy"), lay_out(&value, &format!("{name:?}"), env)?))
    };
    let entries = named(value)?.into_iter().map(entry).collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |out| {
        let entries = entries.iter();
        archive::write(
            out,
            entries.map(|(name, (header, data))| (name.clone(), [&header[..], data])),
        )
    }))
}

/// The start of a file for a normal value, and its elements. An error calls the value `it`.
fn lay_out(value: &Value, it: &str, env: &Env) -> Result<(Vec<u8>, Buffer)> {
    let mut forms = Forms::saving(env);
    let (descr, shape, (data, is_fortran)) = if let Some(form) = forms.array_or_tensor(value)? {
        let view = form.into_view();
        let unknown =
            || error!(Data, "{it} has the dtype {}, which NumPy lacks", view.element.name);
        (
            view.element.numpy_code.ok_or_else(unknown)?.into(),
            view.shape.clone(),
            view.in_either_order(env)?,
        )
    } else if let Some((_, Ok(Array { dtype, data, class: Some(class), shape, arrangement }))) =
        AnyArray::read(value, &env.limits)
        && class.name().is_some_and(|name| name == ARRAY || name.ends_with(".memmap"))
    {
        let descr = descr::write(&dtype)
            .ok_or_else(|| error!(Data, "{it} holds objects, or has too unusual a dtype"))?;
        let is_fortran = matches!(arrangement, Arrangement::Fortran);
        (descr, shape.to_vec(), (forms.buffer(&data, None)?, is_fortran))
    } else {
        return Err(error!(Data, "{it} is not a plain array"));
    };

    let fields =
        [("descr", descr), ("fortran_order", is_fortran.into()), ("shape", Value::tuple(shape))];
    let text = literal::write(&Value::dict(fields));
    if text.len() + ALIGNMENT > MAX_HEADER {
        return Err(error!(Data, "{it} has too many fields"));
    }
    let (version, width) = if text.len() + ALIGNMENT <= u16::MAX.into() { (1, 2) } else { (2, 4) };
    let lead = MAGIC.len() + 2 + width;
    let len = (lead + text.len() + 1).next_multiple_of(ALIGNMENT) - lead;
    let mut header =
        [&MAGIC[..], &[version, 0], &len.to_le_bytes()[..width], text.as_bytes()].concat();
    header.resize(lead + len - 1, b' ');
    header.push(b'\n');
    Ok((header, data))
}
