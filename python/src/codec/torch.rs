//! torch's plain tensors on the CPU, as the call of `pickling_queue._torch.rebuild`.

use std::sync::OnceLock;

use pickling_queue::__binding::SHARED_FROM;
use pickling_queue::__binding::opcode::*;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyString, PyTuple, PyType};

use super::dlpack::{self, DataType, Layout, Storage};
use super::encode::{Outside, Walk};
use super::objects::{Memory, dict_of, references};
use super::output::OutOfBand;
use super::{Attempt, Declined, require};
use crate::block::{self, Block};

/// What the package tells the codec of torch. All the functions are written in C.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Torch {
    tensor: Py<PyAny>,
    /// The reducer that torch gives `ForkingPickler`, which ours replaces.
    stock_reducer: Py<PyAny>,
    rebuild: Py<PyAny>,
    /// Each dtype with its name, and its code and bits in DLPack.
    dtypes: Vec<(Py<PyAny>, String, u8, u8)>,
    /// How many modes are on, each of which would run Python code for any attribute of a tensor.
    count_modes: Py<PyAny>,
    /// A tensor's dispatch keys, and those of one that is no more than its elements. These are
    /// given as their `repr` under an older torch, whose sets of keys equal only themselves.
    keys_of: Py<PyAny>,
    plain_keys: Vec<Py<PyAny>>,
    /// Whether a storage is in torch's own shared memory.
    is_shared: Py<PyAny>,
    from_dlpack: Py<PyAny>,
}

static TORCH: OnceLock<Torch> = OnceLock::new();

/// Until this is called, tensors are declined.
#[pyfunction]
pub(crate) fn know_torch(torch: Torch) {
    let _ = TORCH.set(torch);
}

fn numbers<T: for<'a, 'py> FromPyObject<'a, 'py>>(tuple: &Bound<'_, PyAny>) -> Attempt<Vec<T>> {
    tuple.cast::<PyTuple>()?.iter().map(|number| number.extract().map_err(|_| Declined)).collect()
}

/// The bytes from the first element to the end of the last. Declines an empty tensor.
fn span(shape: &[isize], strides: &[isize], bits: u8) -> Attempt<usize> {
    require(shape.len() == strides.len())?;
    let last = shape.iter().zip(strides).try_fold(0usize, |last, (&len, &stride)| {
        let steps = usize::try_from(len).ok()?.checked_sub(1)?;
        last.checked_add(steps.checked_mul(stride.try_into().ok()?)?)
    });
    last.and_then(|last| last.checked_add(1)?.checked_mul(usize::from(bits / 8))).ok_or(Declined)
}

impl<'py> Walk<'_, 'py> {
    /// Writes `value` and returns true, if it is a tensor.
    pub(super) fn tensor(
        &mut self,
        value: &Bound<'py, PyAny>,
        class: &Bound<'py, PyType>,
    ) -> Attempt<bool> {
        let Some(torch) = TORCH.get().filter(|torch| class.is(&torch.tensor)) else {
            return Ok(false);
        };
        let py = self.py;
        self.require_no_reducer(class, Some(&torch.stock_reducer))?;
        // The storage keeps this memory, even if another thread gives the tensor some other.
        let storage = torch.storage_if_plain(value)?;
        let dtype = value.getattr(intern!(py, "dtype"))?;
        let (_, name, _, bits) = torch.dtypes.iter().find(|it| it.0.is(&dtype)).ok_or(Declined)?;
        let shape = numbers(&value.getattr(intern!(py, "shape"))?)?;
        let strides = numbers(&value.call_method0(intern!(py, "stride"))?)?;
        let address: usize = value.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let span = span(&shape, &strides, *bits)?;
        let size = shape
            .iter()
            .fold(usize::from(bits / 8), |size, &len| size.saturating_mul(len as usize));
        // One that is transposed or expanded has no gaps, and keeps its strides.
        require(span <= size && address != 0 && !block::is_shared_at(py, address))?;
        self.extents.push(address..address + span);

        self.library_name(&torch.rebuild, "pickling_queue._torch", "rebuild")?;
        self.out.op(MARK);
        self.out.numbers(&shape);
        self.out.text(name);
        let memory = Memory::new(&storage, address, span);
        if span < SHARED_FROM {
            self.out.bytearray(memory.bytes());
        } else {
            require(self.outside >= Outside::Buffers)?;
            let buffer = match self.rules.loans.as_ref().and_then(|_| block::loan_at(py, address)) {
                Some(loan) if loan.memory().len() == span => OutOfBand::Loan(loan),
                Some(_) => return Err(Declined),
                None => OutOfBand::Copy(memory),
            };
            self.out.next_buffer(buffer);
        }
        self.out.int(0);
        self.out.numbers(&strides);
        self.out.op_with(NEWFALSE, [TUPLE, REDUCE]);
        Ok(true)
    }
}

impl Torch {
    fn storage_if_plain<'py>(&self, tensor: &Bound<'py, PyAny>) -> Attempt<Bound<'py, PyAny>> {
        let py = tensor.py();
        require(!self.count_modes.bind(py).call0()?.is_truthy()? && dict_of(tensor)?.is_empty())?;
        let mut keys = self.keys_of.bind(py).call1((tensor,))?;
        if self.plain_keys.first().is_some_and(|it| it.bind(py).is_exact_instance_of::<PyString>())
        {
            keys = keys.repr()?.into_any();
        }
        require(self.plain_keys.iter().any(|plain| keys.eq(plain).unwrap_or(false)))?;
        require(!tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?)?;
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        require(!self.is_shared.bind(py).call1((&storage,))?.is_truthy()?).map(|()| storage)
    }
}

/// The result of a call in a pickle, if that makes a tensor which has all of its memory to itself.
pub(super) fn call<'py>(
    function: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
) -> Attempt<Bound<'py, PyAny>> {
    type Any<'py> = Bound<'py, PyAny>;

    let (py, torch) = (function.py(), TORCH.get().ok_or(Declined)?);
    require(function.is(&torch.rebuild))?;
    let (shape, name, data, 0, strides, false) =
        arguments.extract::<(Any<'py>, Bound<'py, PyString>, Any<'py>, u8, Any<'py>, bool)>()?
    else {
        return Err(Declined);
    };
    let name = name.to_str()?;
    let &(_, _, code, bits) = torch.dtypes.iter().find(|it| it.1 == name).ok_or(Declined)?;
    let (shape, strides) = (numbers(&shape)?, numbers(&strides)?);
    let storage = match data.cast_exact::<PyByteArray>() {
        // Only the arguments and we have it.
        Ok(bytes) if references(&data) == 2 => Storage::Copied(bytes.to_vec()),
        _ => Storage::Block(
            data.cast_exact::<Block>()?.get().writable(py)?.if_own().ok_or(Declined)?,
        ),
    };
    require(span(&shape, &strides, bits)? == storage.len())?;
    let layout = Layout { shape, strides, dtype: DataType { code, bits, lanes: 1 } };
    dlpack::tensor(torch.from_dlpack.bind(py), storage, layout)
}
