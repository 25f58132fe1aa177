//! MATLAB 5 to 7: a header of 128 bytes, and then tagged elements.
//!
//! A tag is a type and a length, and the data is padded to eight bytes. Up to four bytes of data
//! may lie in the tag itself. A matrix is an element made of others: its flags, its shape, its name,
//! and what its class has.

use flate2::bufread::ZlibDecoder;

use super::numbers::{Number, Numbers};
use super::text::{text, utf8};
use super::values::{ITEM_COST, array, count_of, distinct, nest, sparse, take};
use crate::formats::arrays::element_named;
use crate::formats::env::Env;
use crate::formats::error::{Result, error};
use crate::formats::input::Input;
use crate::pickle::Value;
use crate::tensor::DType;

pub(super) const HEADER: usize = 128;

/// Each cell is three levels of lists or more, of the 512 that a value may have.
const MAX_MATRIX_DEPTH: usize = 128;

/// The types of data, by number. From 16 they are UTF-8, UTF-16 and UTF-32.
const TYPES: [&str; 19] = [
    "", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "", "float64", "", "",
    "int64", "uint64", "", "", "uint8", "uint16", "uint32",
];
const MATRIX: u32 = 14;
const COMPRESSED: u32 = 15;
const UTF8: u32 = 16;

const CELL: u8 = 1;
const STRUCT: u8 = 2;
const OBJECT: u8 = 3;
const CHAR: u8 = 4;
const SPARSE: u8 = 5;
/// The classes from 6 on.
const NUMERIC: [&str; 10] = [
    "float64", "float32", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64",
];
const FUNCTION: u8 = 16;
const OPAQUE: u8 = 17;

const COMPLEX: i128 = 0x800;
const LOGICAL: i128 = 0x200;

/// Whether the file is big-endian, and its version.
pub(super) fn order(head: &[u8]) -> Option<(bool, u16)> {
    let is_text = !head.get(..4)?.contains(&0) && head[0] != 0x80;
    let order = match *head.get(HEADER - 4..HEADER)? {
        [low, high, b'I', b'M'] => (false, u16::from_le_bytes([low, high])),
        [high, low, b'M', b'I'] => (true, u16::from_le_bytes([low, high])),
        _ => return None,
    };
    (is_text && matches!(order.1, 0x0100 | 0x0200)).then_some(order)
}

pub(super) fn read(bytes: &[u8], is_big: bool, env: &Env) -> Result<Value> {
    let (mut file, mut variables) = (Elements { bytes, is_big, env, depth: 0 }, Vec::new());
    while !file.bytes.is_empty() {
        let (name, value) = match { file }.next()? {
            (COMPRESSED, packed) => {
                file.next()?;
                let bytes =
                    Input::capped(ZlibDecoder::new(packed), &env.budget, env.watch()).rest()?;
                env.budget.spend(bytes.len() as u64)?;
                Elements { bytes: &bytes, ..file }.matrix()?
            }
            _ => file.matrix()?,
        };
        // What function handles and newer objects refer to has no name. This is SciPy's for it.
        variables
            .push((if name.is_empty() { "__function_workspace__".into() } else { name }, value));
    }
    Ok(super::values::variables(variables))
}

#[derive(Clone, Copy)]
struct Elements<'a> {
    bytes: &'a [u8],
    is_big: bool,
    env: &'a Env,
    depth: usize,
}

impl<'a> Elements<'a> {
    fn word(&mut self) -> Result<u32> {
        let word: u32 = bytemuck::pod_read_unaligned(take(&mut self.bytes, 4)?);
        Ok(if self.is_big { word.swap_bytes() } else { word })
    }

    fn next(&mut self) -> Result<(u32, &'a [u8])> {
        let first = self.word()?;
        if let len @ 1.. = (first >> 16) as usize {
            return Ok((first & 0xffff, take(&mut take(&mut self.bytes, 4)?, len)?));
        }
        let len = self.word()? as usize;
        let data = take(&mut self.bytes, len)?;
        let padding = if first == COMPRESSED { 0 } else { len.next_multiple_of(8) - len };
        self.bytes = self.bytes.get(padding..).unwrap_or_default();
        Ok((first, data))
    }

    fn numbers(&mut self) -> Result<Numbers<'a>> {
        let (kind, bytes) = self.next()?;
        let element = TYPES.get(kind as usize).and_then(|name| element_named(name).ok());
        let element =
            element.ok_or_else(|| error!(Damaged, "numbers are due, and type {kind} is not"))?;
        Ok(Numbers { element, bytes, is_big: self.is_big })
    }

    fn lengths(&mut self) -> Result<Vec<usize>> {
        let (numbers, bad) = (self.numbers()?, || error!(Damaged, "a shape is not sound"));
        let lengths = numbers.iter().map(|len| usize::try_from(len.whole()).map_err(|_| bad()));
        if (1..=32).contains(&numbers.len()) { lengths.collect() } else { Err(bad()) }
    }

    fn name(&mut self) -> Result<String> {
        name_in(self.next()?.1)
    }

    /// The next element, which must be a matrix, with its name.
    fn matrix(&mut self) -> Result<(String, Value)> {
        let (MATRIX, bytes) = self.next()? else {
            return Err(error!(Damaged, "a matrix is due, and none is there"));
        };
        self.env.budget.spend(ITEM_COST)?;
        if bytes.is_empty() {
            let nothing = Numbers { element: DType::U8.element_type(), bytes, is_big: false };
            return Ok((
                String::new(),
                array("float64", vec![0, 0], nothing, None, self.env)?.to_array(),
            ));
        }
        if self.depth == MAX_MATRIX_DEPTH {
            return Err(error!(
                Limit,
                "cells and structs nest deeper than {MAX_MATRIX_DEPTH} levels"
            ));
        }
        let mut inside = Self { bytes, depth: self.depth + 1, ..*self };
        let flags = inside.numbers()?.iter().next().map_or(0, Number::whole);
        let shape = if flags as u8 == OPAQUE { Vec::new() } else { inside.lengths()? };
        let name = inside.name()?;
        match inside.contents(flags, shape) {
            Ok(value) => Ok((name, value)),
            Err(error) if self.depth == 0 => Err(error.within(format_args!("variable {name}"))),
            Err(error) => Err(error),
        }
    }

    fn contents(&mut self, flags: i128, shape: Vec<usize>) -> Result<Value> {
        match flags as u8 {
            CELL => {
                let cells = (0..count_of(&shape)?)
                    .map(|_| Ok(self.matrix()?.1))
                    .collect::<Result<Vec<_>>>()?;
                nest(&shape, &mut |place| cells[place].clone(), self.env)
            }
            STRUCT => self.structs(&shape),
            OBJECT => {
                let class = format!("matlab.{}", self.name()?);
                Ok(Value::object::<Value>(&class, [], Some(self.structs(&shape)?)))
            }
            CHAR => {
                let units: Vec<u32> = match { *self }.next()? {
                    (UTF8, bytes) => {
                        let text = utf8(bytes)?;
                        let is_whole = text.chars().count() == count_of(&shape)?;
                        if is_whole {
                            text.chars().map(u32::from).collect()
                        } else {
                            text.encode_utf16().map(u32::from).collect()
                        }
                    }
                    _ => self.numbers()?.iter().map(|unit| unit.whole() as u32).collect(),
                };
                text(&shape, &units, self.env)
            }
            SPARSE => self.sparse(flags, &shape),
            FUNCTION => {
                Ok(Value::object::<Value>("matlab.function_handle", [], Some(self.matrix()?.1)))
            }
            OPAQUE => {
                let (system, class) = (self.name()?, self.name()?);
                Ok(Value::object(&format!("matlab.{class}"), [system], Some(self.matrix()?.1)))
            }
            class => {
                let name = NUMERIC.get(usize::from(class).wrapping_sub(6));
                let name =
                    name.ok_or_else(|| error!(Unsupported, "MATLAB's class {class} is unknown"))?;
                let (real, imaginary) = self.parts(flags)?;
                Ok(array(
                    if flags & LOGICAL == 0 { name } else { "bool" },
                    shape,
                    real,
                    imaginary,
                    self.env,
                )?
                .to_array())
            }
        }
    }

    fn parts(&mut self, flags: i128) -> Result<(Numbers<'a>, Option<Numbers<'a>>)> {
        Ok((self.numbers()?, (flags & COMPLEX != 0).then(|| self.numbers()).transpose()?))
    }

    /// A dict if there is just one, and otherwise lists of them.
    fn structs(&mut self, shape: &[usize]) -> Result<Value> {
        let (width, count) = (self.lengths()?[0].max(1), count_of(shape)?);
        let (_, names) = self.next()?;
        // Each struct has its own copy of them.
        self.env.budget.spend(count.saturating_mul(names.len()) as u64)?;
        self.env.budget.spend((names.len() / width) as u64 * ITEM_COST)?;
        let names =
            distinct(names.chunks(width).map(name_in).collect::<Result<Vec<_>>>()?.into_iter());
        let fields = (0..count.saturating_mul(names.len()))
            .map(|_| Ok(self.matrix()?.1))
            .collect::<Result<Vec<_>>>()?;
        let mut one = |place: usize| Value::dict(names.iter().zip(&fields[place * names.len()..]));
        if count == 1 { Ok(one(0)) } else { nest(shape, &mut one, self.env) }
    }

    fn sparse(&mut self, flags: i128, shape: &[usize]) -> Result<Value> {
        let (rows, starts, bad) =
            (self.numbers()?, self.numbers()?, || error!(Damaged, "a sparse matrix is not sound"));
        let starts: Vec<i64> = starts.iter().map(Number::index).collect();
        let count = starts.last().and_then(|&count| usize::try_from(count).ok()).ok_or_else(bad)?;
        let (mut real, imaginary) = self.parts(flags)?;
        // MATLAB tags the bytes of a logical one as doubles.
        if flags & LOGICAL != 0 && real.len() < count {
            real.element = DType::U8.element_type();
        }
        let (class, imaginary) = (
            if flags & LOGICAL == 0 { "float64" } else { "bool" },
            imaginary.map(|part| part.first(count)),
        );
        let data = array(class, vec![count], real.first(count), imaginary, self.env)?;
        let rows: Vec<i64> = rows.first(count).iter().map(Number::index).collect();
        sparse(shape.try_into().map_err(|_| bad())?, &data, &rows, &starts, self.env)
    }
}

fn name_in(bytes: &[u8]) -> Result<String> {
    Ok(utf8(bytes.split(|&byte| byte == 0).next().unwrap_or_default())?.into())
}
