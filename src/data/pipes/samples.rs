//! The samples in a file.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::values::describe;
use crate::data::Result;
#[cfg(feature = "files")]
use crate::formats::several::{Part, Several};
use crate::pickle::{self, Decoder, ErrorKind, Kind, Value};
use crate::tensor::Tensor;

/// How each of a file's values holds samples.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::data) enum Holding {
    List,
    One,
    /// The value is a dict, and a sample is a row of the columns under these keys.
    Columns(Vec<String>),
}

#[cfg(not(feature = "files"))]
enum Part {
    Pickle(Vec<u8>, Vec<pickle::Buffer>),
}

#[cfg(feature = "files")]
fn parts(file: File, path: &Path) -> impl Iterator<Item = Result<Part>> + use<> {
    let several = Several::open(file, path).map(|parts| parts.map(|part| Ok(part?)));
    super::nested::flatten(std::iter::once(several.map_err(Into::into)))
}

#[cfg(not(feature = "files"))]
fn parts(file: File, _: &Path) -> impl Iterator<Item = Result<Part>> + use<> {
    let mut pickles = Decoder::new().stream::<_, serde::de::IgnoredAny>(file);
    let advice = "any file but a plain pickle needs the feature `files`";
    std::iter::from_fn(move || match pickles.next()? {
        Ok(_) => Some(Ok(Part::Pickle(pickles.take_last(), Vec::new()))),
        Err(error) => Some(Err(format!("{error}; {advice}").into())),
    })
}

fn decode<T: DeserializeOwned>(part: &Part) -> Result<T, pickle::Error> {
    match part {
        Part::Pickle(pickle, buffers) => Decoder::new().buffers(buffers).from_slice(pickle),
        #[cfg(feature = "files")]
        Part::Value(value) => pickle::from_value(value.clone()),
    }
}

pub(in crate::data) fn samples<T: DeserializeOwned>(
    (path, file): (PathBuf, File),
    holding: Holding,
) -> impl Iterator<Item = Result<T>> {
    let (mut parts, mut number) = (parts(file, &path), 0);
    let next = move || {
        let (shown, part) = (path.display(), parts.next());
        number += 1;
        let samples = match part {
            None if number == 1 => return Some(vec![Err(format!("{shown} is empty").into())]),
            None => return None,
            Some(part) => part.and_then(|part| split(&part, &holding)),
        };
        let first = if matches!(holding, Holding::One) { number - 1 } else { 0 };
        let placed = |(place, sample): (usize, Result<T, pickle::Error>)| {
            sample.map_err(|error| format!("item {} of {shown}: {error}", first + place).into())
        };
        let what = if matches!(holding, Holding::List) { "a list from " } else { "" };
        Some(match samples {
            Ok(samples) => samples.into_iter().enumerate().map(placed).collect(),
            Err(error) => vec![Err(format!("cannot read {what}{shown}: {error}").into())],
        })
    };
    std::iter::from_fn(next).flatten()
}

/// A sample that does not fit costs only itself.
fn split<T: DeserializeOwned>(
    part: &Part,
    holding: &Holding,
) -> Result<Vec<Result<T, pickle::Error>>> {
    let rows = match holding {
        Holding::One => return Ok(vec![decode(part)]),
        Holding::Columns(keys) => rows_of_columns(&decode(part)?, keys)?,
        Holding::List => match decode::<Vec<T>>(part) {
            Ok(list) => return Ok(list.into_iter().map(Ok).collect()),
            Err(error) if error.kind() != ErrorKind::Data => return Err(error.into()),
            Err(error) => rows(&decode(part)?).ok_or_else(|| {
                format!("{error}; say so if it has one sample in each pickle, or a dict of columns")
            })?,
        },
    };
    Ok(rows.into_iter().map(pickle::from_value).collect())
}

/// The items of a list, or the rows of an array.
fn rows(value: &Value) -> Option<Vec<Value>> {
    if value.items().len() > 0 || matches!(value.kind(), Kind::List | Kind::Tuple) {
        return Some(value.items().collect());
    }
    if value.kind() != Kind::Object {
        return None;
    }
    if let Ok(tensor) = pickle::from_value::<Tensor>(value.clone()) {
        // A row would otherwise take all of its column wherever it goes.
        let row = |place| pickle::to_value(&tensor.select(0, place).ok()?.compact().ok()?).ok();
        return (0..*tensor.shape().first()?).map(row).collect();
    }
    let texts = || pickle::from_value::<Vec<String>>(value.clone()).ok();
    let numbers = || pickle::from_value::<Vec<i64>>(value.clone()).ok();
    pickle::from_value(value.clone())
        .ok()
        .or_else(|| Some(texts()?.into_iter().map(Value::from).collect()))
        .or_else(|| Some(numbers()?.into_iter().map(Value::from).collect()))
}

/// A row is a tuple, unless there is only one column.
fn rows_of_columns(table: &Value, keys: &[String]) -> Result<Vec<Value>> {
    let column = |key: &String| {
        // A file that Python 3 has read from Python 2, and saved again, may have bytes for keys.
        let column = table.get(key.as_str()).or_else(|| table.get(Value::bytes(key.as_str())));
        let column =
            column.ok_or_else(|| format!("its {} has no column {key:?}", describe(table)))?;
        rows(&column)
            .ok_or_else(|| format!("column {key:?} is a {}, and has no rows", describe(&column)))
    };
    let columns = keys.iter().map(column).collect::<Result<Vec<_>, _>>()?;
    let len = columns.first().ok_or("no columns were named")?.len();
    if let Some((key, odd)) = keys.iter().zip(&columns).find(|(_, column)| column.len() != len) {
        return Err(
            format!("column {key:?} has {} rows, and {:?} has {len}", odd.len(), keys[0]).into()
        );
    }
    let row = |place: usize| match &columns[..] {
        [only] => only[place].clone(),
        _ => Value::tuple(columns.iter().map(|column| &column[place])),
    };
    Ok((0..len).map(row).collect())
}
