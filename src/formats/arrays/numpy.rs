//! Giving NumPy's arrays the forms that a loaded value has.
//!
//! A plain array of numbers or bools gets its [one form](super). Any other, and a scalar, keeps a
//! form of NumPy's own, spelled in one way whichever release and protocol wrote it.

use super::{Forms, View};
use crate::formats::error::{Result, error};
use crate::formats::parts::malformed;
use crate::pickle::limits::STEP_COST;
use crate::pickle::{Kind, Value};
use crate::tensor::numpy::values::{self, AnyArray};
use crate::tensor::numpy::{ARRAY, Arrangement, Array, ArrayMaker, NumpyType};

impl Forms<'_> {
    /// What is to stand for `object`, if it is an array in a form that NumPy writes.
    pub(crate) fn normalise_numpy(&mut self, object: &Value) -> Result<Option<Value>> {
        let limits = &self.env.limits;
        let Some((maker, array)) =
            AnyArray::read(object, limits).filter(|it| it.0 != ArrayMaker::Ndarray)
        else {
            return Ok(None);
        };
        let Array { dtype, data, class, shape, arrangement } =
            array.map_err(|_| malformed(object.name().unwrap_or_default()))?;
        // Text is copied to become bytes, for each array that it is the data of.
        limits.take_steps(data.as_str().map_or(0, str::len) / STEP_COST)?;
        if maker == ArrayMaker::Scalar {
            return Ok(Some(values::scalar(dtype, data)));
        }
        let class = class.unwrap_or_else(|| Value::global(ARRAY));
        if let Some(plain) = NumpyType::read(&dtype, limits).filter(|_| class.name() == Some(ARRAY))
        {
            let data =
                self.buffer(&data, plain.is_big_endian.then(|| plain.dtype.element_type()))?;
            return Ok(Some(View::arranged(plain.dtype, &shape, &arrangement, data)?.to_array()));
        }

        let count = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
        let given = data.items().len();
        let data = match data.kind() {
            Kind::List if count != Some(given) => {
                return Err(error!(Damaged, "an array of shape {shape:?} has {given} items"));
            }
            Kind::ByteArray => data.as_buffer().cloned().map_or(data, Value::from),
            _ => data,
        };
        let is_fortran = match arrangement {
            Arrangement::C => false,
            Arrangement::Fortran => true,
            _ => return Ok(None),
        };
        Ok(Some(values::reconstruct(class, &shape, dtype, is_fortran, data)))
    }
}
