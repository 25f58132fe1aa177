//! NumPy's arrays and scalars of numbers, in the forms that the package's adapter and NumPy write.

use std::sync::OnceLock;

use pickling_queue::__binding::SHARED_FROM;
use pickling_queue::__binding::opcode::*;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyInt, PyString, PyTuple, PyType};

use super::encode::{Outside, Walk};
use super::names::globals_of;
use super::objects::{Export, Memory};
use super::output::{BYTES, OutOfBand};
use super::{Attempt, Declined, require};
use crate::block::{self, Block};
use crate::gil_cell::GilCell;

pub(super) struct Numpy {
    ndarray: Py<PyAny>,
    dtype: Py<PyAny>,
    /// The base of the scalars.
    generic: Py<PyAny>,
    /// The function that rebuilds a scalar, and its module, which NumPy 2 has renamed.
    scalar: Py<PyAny>,
    scalars_module: &'static str,
    /// Some dtypes of numbers that have been met, with their codes, such as `<f4`.
    codes: GilCell<Vec<(Py<PyAny>, Py<PyString>)>>,
}

impl Numpy {
    /// Nothing until the program has imported it.
    #[inline]
    pub(super) fn loaded(py: Python<'_>) -> Option<&'static Self> {
        static NUMPY: OnceLock<Numpy> = OnceLock::new();
        NUMPY.get().or_else(|| Self::find(py).ok().map(|found| NUMPY.get_or_init(|| found)))
    }

    fn find(py: Python<'_>) -> Attempt<Self> {
        let find = |module: &Bound<'_, PyString>, name| -> Attempt<Py<PyAny>> {
            Ok(globals_of(module)?.get_item(name)?.ok_or(Declined)?.unbind())
        };
        let numpy = intern!(py, "numpy");
        // `test` is among the last names that importing it sets.
        let version: String = find(numpy, "test").and(find(numpy, "__version__"))?.extract(py)?;
        let scalars_module = if version.starts_with("1.") {
            "numpy.core.multiarray"
        } else {
            "numpy._core.multiarray"
        };
        Ok(Self {
            ndarray: find(numpy, "ndarray")?,
            dtype: find(numpy, "dtype")?,
            generic: find(numpy, "generic")?,
            scalar: find(&PyString::new(py, scalars_module), "scalar")?,
            scalars_module,
            codes: GilCell::default(),
        })
    }

    /// Declines any dtype but that of a number in this machine's byte order, with no metadata.
    #[inline]
    fn code_of<'py>(&self, dtype: &Bound<'py, PyAny>) -> Attempt<Bound<'py, PyString>> {
        const MOST_KEPT: usize = 32;
        /// The type numbers from here on are other libraries', such as bfloat16.
        const FIRST_FOREIGN: u32 = 24;

        let py = dtype.py();
        if let Some((_, code)) = self.codes.borrow(py).iter().find(|(met, _)| met.is(dtype)) {
            return Ok(code.bind(py).clone());
        }
        let code = dtype.getattr(intern!(py, "str"))?.cast_into::<PyString>()?;
        require(is_number(code.to_str()?) && dtype.getattr(intern!(py, "metadata"))?.is_none())?;
        require(dtype.getattr(intern!(py, "fields"))?.is_none())?;
        require(dtype.getattr(intern!(py, "num"))?.extract::<u32>()? < FIRST_FOREIGN)?;
        // Unpickling makes a new dtype each time, and only NumPy's own come again.
        if dtype.getattr(intern!(py, "isbuiltin"))?.extract::<u8>()? == 1 {
            let mut codes = self.codes.borrow(py);
            if codes.len() < MOST_KEPT {
                codes.push((dtype.clone().unbind(), code.clone().unbind()));
            }
        }
        Ok(code)
    }

    /// The result of a call in a pickle, or nothing if `function` is not one of NumPy's three.
    pub(super) fn call<'py>(
        &self,
        function: &Bound<'py, PyAny>,
        arguments: &Bound<'py, PyTuple>,
    ) -> Attempt<Option<Bound<'py, PyAny>>> {
        let are_numbers =
            |it: &Bound<'py, PyTuple>| it.iter().all(|it| it.is_exact_instance_of::<PyInt>());
        if function.is(&self.ndarray) {
            let (shape, code, data, _, strides): (
                Bound<'py, PyTuple>,
                Bound<'py, PyString>,
                Bound<'py, PyAny>,
                Bound<'py, PyInt>,
                _,
            ) = arguments.extract()?;
            let is_memory = data.is_exact_instance_of::<PyByteArray>()
                || data.is_exact_instance_of::<Block>()
                || data.is_exact_instance_of::<PyBytes>();
            require(is_memory && is_number(code.to_str()?))?;
            require(are_numbers(&shape) && are_numbers(&strides))?;
            // NumPy does not check a layout against a buffer of no bytes.
            require(data.len()? > 0 || shape.contains(0)?)?;
        } else if function.is(&self.scalar) {
            let (dtype, _): (Bound<'py, PyAny>, Bound<'py, PyBytes>) = arguments.extract()?;
            require(self.is_dtype(&dtype))?;
        } else if function.is(&self.dtype) {
            // A copy is asked for only so that a state can be set, and the one that we accept is the
            // state that NumPy's own dtype has.
            let (code, false, true): (Bound<'py, PyString>, bool, bool) = arguments.extract()?
            else {
                return Err(Declined);
            };
            require(is_kind_and_size(code.to_str()?))?;
            return Ok(Some(function.call1((code,))?));
        } else {
            return Ok(None);
        }
        Ok(Some(function.call1(arguments)?))
    }

    pub(super) fn is_dtype(&self, object: &Bound<'_, PyAny>) -> bool {
        derives_from(&object.get_type(), &self.dtype)
    }

    /// Declines any state but the one that `dtype` has already.
    pub(super) fn require_state(dtype: &Bound<'_, PyAny>, state: &Bound<'_, PyAny>) -> Attempt {
        type Nothing = Option<bool>;
        let (3, order, None, None, None, -1, -1, 0) =
            state.extract::<(u8, char, Nothing, Nothing, Nothing, i8, i8, u8)>()?
        else {
            return Err(Declined);
        };
        let code = dtype.getattr(intern!(dtype.py(), "str"))?;
        require(code.cast::<PyString>()?.to_str()?.starts_with(order))
    }
}

/// Without `issubclass`, which a metaclass may answer in Python.
fn derives_from(class: &Bound<'_, PyType>, base: &Py<PyAny>) -> bool {
    class.mro().iter().any(|it| it.is(base))
}

fn is_number(code: &str) -> bool {
    const NATIVE: char = if cfg!(target_endian = "little") { '<' } else { '>' };
    code.strip_prefix([NATIVE, '|']).is_some_and(is_kind_and_size)
}

fn is_kind_and_size(code: &str) -> bool {
    let size = code.strip_prefix(['b', 'i', 'u', 'f', 'c']);
    matches!(size, Some("1" | "2" | "4" | "8" | "16" | "32"))
}

impl<'py> Walk<'_, 'py> {
    /// Writes `value` and returns true, if it is an array or a scalar.
    pub(super) fn array(
        &mut self,
        value: &Bound<'py, PyAny>,
        class: &Bound<'py, PyType>,
    ) -> Attempt<bool> {
        if self.known.is_made_in_python(class) {
            return Ok(false);
        }
        let Some(numpy) = Numpy::loaded(self.py) else { return Ok(false) };
        let is_array = class.is(&numpy.ndarray);
        if !is_array && !derives_from(class, &numpy.generic) {
            return Ok(false);
        }
        self.require_no_reducer(class, None)?;
        let dtype = value.getattr(intern!(self.py, "dtype"))?;
        let code = numpy.code_of(&dtype)?;
        if is_array {
            // It may lie in a file that is mapped.
            require(
                !self.rules.acts_as_joblib || value.getattr(intern!(self.py, "base"))?.is_none(),
            )?;
            self.library_name(&numpy.ndarray, "numpy", "ndarray")?;
            Export::with(value, |export| self.array_arguments(value, code.to_str()?, export))?;
        } else {
            self.library_name(&numpy.scalar, numpy.scalars_module, "scalar")?;
            self.dtype(numpy, &dtype, code.to_str()?)?;
            Export::with(value, |export| {
                self.out.length(BYTES, export.len());
                self.out.bytes.extend(Memory::new(value, export.address(), export.len()).bytes());
                Ok(())
            })?;
            self.out.op(TUPLE2);
        }
        self.out.op(REDUCE);
        Ok(true)
    }

    /// `(shape, dtype, data, offset, strides)`.
    fn array_arguments(
        &mut self,
        array: &Bound<'py, PyAny>,
        code: &str,
        export: &Export<'_>,
    ) -> Attempt {
        let (len, is_dense) = (export.len(), export.is_dense());
        require(!block::is_shared_at(self.py, export.address()))?;
        self.out.op(MARK);
        self.out.numbers(export.shape());
        self.out.text(code);
        let memory = || Memory::new(array, export.address(), len);
        if len >= SHARED_FROM {
            require(is_dense && self.outside >= Outside::Buffers)?;
            self.out.next_buffer(OutOfBand::Copy(memory()));
        } else if is_dense {
            self.out.bytearray(memory().bytes());
        } else {
            let mut gathered = vec![0; len];
            export.gather(self.py, &mut gathered)?;
            self.out.bytearray(&gathered);
        }
        self.out.int(0);
        if is_dense && len as isize > export.item_size() {
            self.out.numbers(export.strides());
        } else {
            let (mut strides, mut step) = (export.shape().to_vec(), export.item_size());
            for stride in strides.iter_mut().rev() {
                let len = std::mem::replace(stride, step);
                step = step.checked_mul(len.max(1)).ok_or(Declined)?;
            }
            self.out.numbers(&strides);
        }
        self.out.op(TUPLE);
        Ok(())
    }

    /// As NumPy pickles it.
    fn dtype(&mut self, numpy: &Numpy, dtype: &Bound<'py, PyAny>, code: &str) -> Attempt {
        if self.recall(dtype) {
            return Ok(());
        }
        self.require_no_reducer(&dtype.get_type(), None)?;
        let (order, kind_and_size) = code.split_at(1);
        self.library_name(&numpy.dtype, "numpy", "dtype")?;
        self.out.text(kind_and_size);
        self.out.op_with(NEWFALSE, [NEWTRUE, TUPLE3, REDUCE]);
        self.remember(dtype)?;
        self.out.op_with(MARK, [BININT1, 3]);
        self.out.text(order);
        self.out.op_with(NONE, [NONE, NONE]);
        [-1, -1, 0].into_iter().for_each(|number| self.out.int(number));
        self.out.op_with(TUPLE, [BUILD]);
        Ok(())
    }
}
