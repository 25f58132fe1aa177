//! Reading a NumPy array whose elements follow its description, as in joblib's files and `.npy`.

use super::View;
use crate::formats::env::Env;
use crate::formats::error::Result;
use crate::formats::input::Input;
use crate::pickle::Value;
use crate::tensor::numpy::{ARRAY, NumpyType, values};

pub(in crate::formats) struct Dense {
    pub class: Value,
    /// A dtype that holds no objects.
    pub dtype: Value,
    /// The bytes in an element.
    pub size: usize,
    pub shape: Vec<usize>,
    pub is_fortran: bool,
}

impl Dense {
    pub(in crate::formats) fn read(self, input: &mut Input<'_>, env: &Env) -> Result<Value> {
        let Self { class, dtype, size, shape, is_fortran } = self;
        let count = shape.iter().fold(1usize, |count, &len| count.saturating_mul(len));
        let Some(plain) =
            NumpyType::read(&dtype, &env.limits).filter(|_| class.name() == Some(ARRAY))
        else {
            let data = input.storage((count, size), None, env)?;
            return Ok(values::reconstruct(class, &shape, dtype, is_fortran, data.into()));
        };
        let element = plain.dtype.element_type();
        let data =
            input.storage((count, element.size), plain.is_big_endian.then_some(element), env)?;
        Ok(View::dense(element, shape, is_fortran, data)?.to_array())
    }
}
