//! Between a dtype as a header describes it, and as NumPy pickles it.
//!
//! A description is a code such as `<U5`, or a list of a record's fields in the order in which they
//! lie, or `(description, shape)` for a subarray within a subarray. A field is `(name, description)`, and then its shape if it has one. The name may be
//! `(title, name)`. A field with no name is padding.

use super::literal::MAX_NESTING;
use crate::formats::parts::numbers;
use crate::pickle::{Kind, Value};
use crate::tensor::numpy::values::{self, AnyDType, DTypeShape, Field};

pub(super) struct Described {
    pub dtype: Value,
    /// The bytes in an element.
    pub size: usize,
    pub has_objects: bool,
}

pub(super) fn read(descr: &Value) -> Option<Described> {
    if let Some(code) = descr.as_str() {
        let has_objects = code.trim_start_matches('|').starts_with('O');
        let size = if has_objects { size_of::<usize>() } else { size_of_code(code)? };
        return Some(Described { dtype: values::dtype_of_code(code), size, has_objects });
    }
    if descr.kind() == Kind::Tuple {
        return repeated(read(&descr.item(0)?)?, descr.item(1)?);
    }
    let (mut fields, mut size, mut has_objects) = (Vec::new(), 0usize, false);
    for field in descr.items() {
        let (label, mut part) = (field.item(0)?, read(&field.item(1)?)?);
        if let Some(shape) = field.item(2) {
            part = repeated(part, shape)?;
        }
        let (title, name) = (label.item(0), label.item(1).unwrap_or(label));
        if !name.as_str()?.is_empty() {
            fields.push(Field { name, title, dtype: part.dtype, offset: size });
        }
        size = size.checked_add(part.size)?;
        has_objects |= part.has_objects;
    }
    Some(Described { dtype: values::record_dtype(&fields, size), size, has_objects })
}

/// A subarray of `part`.
fn repeated(part: Described, shape: Value) -> Option<Described> {
    let lengths: Vec<usize> = numbers(&shape).filter(|it| !it.is_empty())?;
    let size = lengths.into_iter().try_fold(part.size, usize::checked_mul)?;
    Some(Described { dtype: values::subarray_dtype(part.dtype, shape, size), size, ..part })
}

/// For a code such as `<f4`, `<U5` or `<M8[ns]`.
fn size_of_code(code: &str) -> Option<usize> {
    let (kind, rest) = code.trim_start_matches(['<', '>', '|', '=']).split_at_checked(1)?;
    let count: usize = rest.split('[').next()?.parse().ok()?;
    match kind {
        "U" => count.checked_mul(4),
        _ => "biufcmMSV".contains(kind).then_some(count),
    }
}

/// Nothing if no description says all that `dtype` does.
pub(super) fn write(dtype: &Value) -> Option<Value> {
    /// No header has room for more.
    const MAX_FIELDS: usize = 1 << 16;

    describe(dtype, 0, &mut { MAX_FIELDS }).map(|(descr, _)| descr)
}

/// With the bytes in an element.
fn describe(dtype: &Value, depth: usize, fields_left: &mut usize) -> Option<(Value, usize)> {
    let (fields, size) = match AnyDType::shape_of(dtype).filter(|_| depth + 4 < MAX_NESTING)? {
        DTypeShape::Code(code) => return size_of_code(&code).map(|size| (code.into(), size)),
        DTypeShape::Record(fields, size) => (fields, size),
        DTypeShape::Subarray(..) if depth == 0 => return None,
        DTypeShape::Subarray(base, shape) => {
            let (part, size) = describe(&base, depth + 2, fields_left)?;
            let shape = numbers::<usize>(&shape)?;
            let size = shape.iter().try_fold(size, |size, &len| size.checked_mul(len))?;
            return Some((Value::tuple([part, Value::tuple(shape)]), size));
        }
    };
    *fields_left = fields_left.checked_sub(fields.len())?;
    let (mut descr, mut end) = (Vec::new(), 0);
    let padding = |len: usize| (len > 0).then(|| Value::tuple([String::new(), format!("|V{len}")]));
    for Field { name, title, dtype, offset } in fields {
        // Fields that overlap, or lie out of order, have no description.
        descr.extend(padding(offset.checked_sub(end)?));
        let (dtype, shape) = match AnyDType::shape_of(&dtype)? {
            DTypeShape::Subarray(base, shape) => (base, Some(numbers::<usize>(&shape)?)),
            _ => (dtype, None),
        };
        let (part, size) = describe(&dtype, depth + 2, fields_left)?;
        let size = shape.iter().flatten().try_fold(size, |size, &len| size.checked_mul(len))?;
        end = offset.checked_add(size)?;
        let name = Value::from(name.as_str().filter(|name| !name.is_empty())?);
        let label = match title {
            Some(title) => Value::tuple([title.as_str()?.into(), name]),
            None => name,
        };
        descr.push(Value::tuple([label, part].into_iter().chain(shape.map(Value::tuple))));
    }
    descr.extend(padding(size.checked_sub(end)?));
    Some((Value::list(descr), size))
}
