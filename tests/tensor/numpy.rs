//! Tensors and real NumPy.

use pickling_queue::{Tensor, pickle};
use serde_bytes::ByteBuf;

use crate::common::{assert_mentions, python};

const ARRAYS: &str = "
import numpy as np
cube = np.arange(24).reshape(2, 3, 4)
arrays = [cube.astype(t) for t in '? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 >i4 >f8'.split()]
arrays += [(cube * (1 + 2j)).astype(t) for t in ['c8', 'c16', '>c8']]
arrays += [cube.T, cube.transpose(1, 0, 2), cube[:, ::-2], cube[:0], np.array(2.5), np.float32(1.5), np.arange(5000.0)]
";

#[test]
fn arrays_cross_to_rust_and_back_in_every_protocol() {
    let dump = "out(pickle.dumps([pickle.dumps(arrays, p) for p in range(6)]))";
    let pickles: Vec<ByteBuf> =
        pickle::from_slice(&python(&format!("{ARRAYS}{dump}"), &[])).unwrap();
    let read: Vec<Vec<Tensor>> =
        pickles.iter().map(|bytes| pickle::from_slice(bytes).unwrap()).collect();
    assert_eq!(read[0][13].to_vec::<f64>().unwrap(), Vec::from_iter((0..24).map(f64::from)));
    let check = "
for got in pickle.loads(data):
    assert len(got) == len(arrays)
    for ours, theirs in zip(got, arrays):
        assert ours.dtype == theirs.dtype.newbyteorder('<') and ours.shape == theirs.shape, (ours, theirs)
        assert (ours == theirs).all() and not ours.flags.writeable, (ours, theirs)";
    python(&format!("{ARRAYS}{check}"), &pickle::to_vec(&read).unwrap());
}

#[test]
fn views_share_memory_in_python_too() {
    let whole = Tensor::from_slice(&[1u8, 2, 3, 4], &[2, 2]).unwrap();
    let bytes = pickle::to_vec(&(whole.slice_by(0, .., -1).unwrap(), whole)).unwrap();
    python(
        "import numpy as np; a, b = pickle.loads(data); assert np.shares_memory(a, b) and a.tolist() == [[3, 4], [1, 2]]",
        &bytes,
    );
}

#[test]
fn bfloat16_comes_back_from_numpy_as_it_went() {
    let tensor = Tensor::from_bytes(pickling_queue::DType::BF16, &[1, 2, 3, 4], &[2]).unwrap();
    let bytes = python("out(pickle.dumps(pickle.loads(data)))", &pickle::to_vec(&tensor).unwrap());
    assert_eq!(pickle::from_slice::<Tensor>(&bytes).unwrap(), tensor);
}

#[test]
fn arrays_of_other_things_are_errors_that_name_them() {
    for (array, words) in [
        ("np.array(['ab'])", "U2"),
        ("np.array([None])", "O8"),
        ("np.ma.array([1])", "_mareconstruct"),
    ] {
        let bytes = python(&format!("import numpy as np; out(pickle.dumps({array}))"), &[]);
        assert_mentions(pickle::from_slice::<Tensor>(&bytes).unwrap_err(), &[words]);
    }
}
