//! MATLAB 4: for each matrix, five integers, its name, and its real and imaginary parts.

use super::numbers::{Number, Numbers};
use super::text::{text, utf8};
use super::values::{array, count_of, sparse, take};
use crate::formats::arrays::element_named;
use crate::formats::env::Env;
use crate::formats::error::{Result, error};
use crate::pickle::Value;
use crate::tensor::ElementType;

const HEADER: usize = 20;
const TYPES: [&str; 6] = ["float64", "float32", "int32", "int16", "uint16", "uint8"];
const TEXT: u32 = 1;
const SPARSE: u32 = 2;

pub(super) struct Header {
    is_big: bool,
    element: &'static ElementType,
    kind: u32,
    shape: [usize; 2],
    is_complex: bool,
    name: usize,
}

impl Header {
    pub(super) fn read(mut bytes: &[u8]) -> Result<Self> {
        let words: [u32; 5] = bytemuck::pod_read_unaligned(take(&mut bytes, HEADER)?);
        // The first has four decimal digits: the byte order, zero, the type and the kind.
        let is_big = words[0] >= 1000;
        let [mode, rows, columns, is_complex, name] =
            words.map(|word| if is_big { word.swap_bytes() } else { word });
        let (element, kind) = (TYPES.get((mode / 10 % 100) as usize), mode % 10);
        let is_named =
            name > 0 && bytes.get(name as usize - 1).is_none_or(|&last| last == 0) && name <= 256;
        match element {
            Some(element)
                if mode / 1000 == u32::from(is_big)
                    && kind <= SPARSE
                    && is_complex <= 1
                    && is_named =>
            {
                let (element, shape) = (element_named(element)?, [rows as usize, columns as usize]);
                Ok(Self {
                    is_big,
                    element,
                    kind,
                    shape,
                    is_complex: is_complex == 1,
                    name: name as usize,
                })
            }
            _ => Err(error!(Damaged, "it has no header of a MATLAB file where one is due")),
        }
    }
}

pub(super) fn read(mut bytes: &[u8], env: &Env) -> Result<Value> {
    let mut variables = Vec::new();
    while !bytes.is_empty() {
        let Header { is_big, element, kind, shape, is_complex, name } = Header::read(bytes)?;
        let name = utf8(&take(&mut bytes, HEADER + name)?[HEADER..])?;
        let name = name.trim_end_matches('\0');
        let mut matrix = || {
            let len = count_of(&[shape[0], shape[1], element.size])?;
            let mut part = || take(&mut bytes, len).map(|bytes| Numbers { element, bytes, is_big });
            let (real, imaginary) = (part()?, is_complex.then(part).transpose()?);
            match kind {
                TEXT => {
                    text(&shape, &Vec::from_iter(real.iter().map(|unit| unit.whole() as u32)), env)
                }
                SPARSE => triplets(shape, real, env),
                _ => Ok(array(element.name, shape.into(), real, imaginary, env)?.to_array()),
            }
        };
        variables.push((
            name.to_owned(),
            matrix().map_err(|error| error.within(format_args!("variable {name}")))?,
        ));
    }
    Ok(super::values::variables(variables))
}

/// Each row is an entry's row and column, from one, and its value. The last row is the shape.
fn triplets([rows, columns]: [usize; 2], table: Numbers<'_>, env: &Env) -> Result<Value> {
    let bad = || error!(Damaged, "a sparse matrix's table is not sound");
    let (table, count): (Vec<Number>, _) =
        (table.iter().collect(), rows.checked_sub(1).ok_or_else(bad)?);
    let table: Vec<&[Number]> = table.chunks(rows).collect();
    if !(3..=4).contains(&columns) {
        return Err(bad());
    }
    let length = |axis: usize| usize::try_from(table[axis][count].index()).map_err(|_| bad());
    let shape = [length(0)?, length(1)?];
    env.budget.spend((shape[1] as u64).saturating_mul(16))?;

    let place = |entry: usize| [1, 0].map(|axis| table[axis][entry].index().saturating_sub(1));
    let mut entries: Vec<usize> = (0..count).collect();
    entries.sort_by_key(|&entry| place(entry));
    let start = |column| entries.partition_point(|&entry| place(entry)[0] < column) as i64;
    let starts: Vec<i64> = (0..=shape[1] as i64).map(start).collect();
    let values = |column: &&[Number]| entries.iter().map(|&entry| column[entry].float()).collect();
    let (parts, element): (Vec<Vec<f64>>, _) =
        (table[2..].iter().map(values).collect(), element_named("float64")?);
    let mut parts = parts.iter().map(|part| Numbers {
        element,
        bytes: bytemuck::cast_slice(part),
        is_big: false,
    });
    let data = array("float64", vec![count], parts.next().ok_or_else(bad)?, parts.next(), env)?;
    sparse(
        shape,
        &data,
        &Vec::from_iter(entries.iter().map(|&entry| place(entry)[1])),
        &starts,
        env,
    )
}
