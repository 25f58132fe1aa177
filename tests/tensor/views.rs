//! Slices, permutations and reshapes, with ndarray as the check.

use pickling_queue::tensor::TensorError;
use pickling_queue::{Tensor, TensorMut};

use crate::common::assert_mentions;

fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_slice(&Vec::from_iter(0..shape.iter().product::<usize>() as u32), shape).unwrap()
}

#[cfg(feature = "ndarray-0_17")]
proptest::proptest! {
    #![proptest_config(crate::common::seeded(2000))]

    #[test]
    fn any_chain_of_views_has_the_elements_that_ndarray_gives(
        shape in proptest::collection::vec(1..6usize, 1..5),
        steps in proptest::collection::vec((0..4u8, 0..60usize, 0..60usize, 0..60usize, -3..=3isize), 0..6),
    ) {
        let mut tensor = counting(&shape);
        let mut array = ndarray::ArrayD::from_shape_vec(shape, tensor.to_vec::<u32>().unwrap()).unwrap();
        for (operation, a, b, c, step) in steps {
            let Some(axis) = a.checked_rem(array.ndim()) else { break };
            let (len, before) = (array.shape()[axis], tensor.clone());
            match operation {
                0 if step != 0 => {
                    let (start, end) = (b % (len + 1), c % (len + 1));
                    let range = start.min(end)..start.max(end);
                    tensor = tensor.slice_by(axis, range.clone(), step).unwrap();
                    array.slice_axis_inplace(ndarray::Axis(axis), ndarray::Slice::from(range).step_by(step));
                }
                1 if len > 0 => {
                    tensor = tensor.select(axis, b % len).unwrap();
                    array = array.index_axis_move(ndarray::Axis(axis), b % len);
                }
                2 => {
                    let mut axes = Vec::from_iter(0..array.ndim());
                    axes.swap(axis, b % array.ndim());
                    tensor = tensor.permute(&axes).unwrap();
                    array = array.permuted_axes(axes);
                }
                _ => {
                    let first = (1..=1 + b % 6).rfind(|n| array.len() % n == 0).unwrap();
                    let shape = vec![first, 1, array.len() / first];
                    tensor = tensor.reshape(&shape).unwrap();
                    array = ndarray::ArrayD::from_shape_vec(shape, array.iter().copied().collect()).unwrap();
                    assert!(tensor.shares_storage(&before) || !before.is_contiguous());
                    continue;
                }
            }
            assert!(tensor.shares_storage(&before));
        }
        assert_eq!(tensor.as_ndarray::<u32>().unwrap(), array);
        assert_eq!(tensor.to_vec::<u32>().unwrap(), Vec::from_iter(array.iter().copied()));
        assert_eq!(tensor, Tensor::from_ndarray(&array).unwrap());
        let bytes = pickling_queue::pickle::to_vec(&tensor).unwrap();
        assert_eq!(pickling_queue::pickle::from_slice::<Tensor>(&bytes).unwrap(), tensor);
    }
}

#[test]
fn reshape_is_a_view_wherever_strides_can_give_one() {
    let tensor = counting(&[4, 6]);
    let columns = tensor.slice(1, ..4).unwrap();
    let split = columns.reshape(&[2, 2, 2, 2]).unwrap();
    assert_eq!((split.shares_storage(&tensor), split.strides()), (true, &[12, 6, 2, 1][..]));
    let flat = columns.reshape(&[16]).unwrap();
    assert_eq!(
        (flat.shares_storage(&tensor), &flat.as_slice::<u32>().unwrap()[3..5]),
        (false, &[3, 6][..])
    );
}

#[test]
fn equality_looks_at_every_element_whatever_the_strides() {
    let transposed = counting(&[300, 200]).permute(&[1, 0]).unwrap();
    let mut copy = transposed.clone().into_mut().unwrap();
    assert_eq!(transposed, transposed.contiguous().unwrap());
    copy.as_mut_slice::<u32>().unwrap()[59_999] = 0;
    assert_ne!(transposed, copy.freeze());
}

#[test]
fn compact_lets_go_of_the_rest_of_the_storage() {
    let tensor = counting(&[100, 100]);
    let row = tensor.select(0, 1).unwrap();
    assert!(tensor.compact().unwrap().shares_storage(&tensor));
    assert!(!row.compact().unwrap().shares_storage(&tensor) && row.compact().unwrap() == row);
}

#[test]
fn misuse_is_an_error_that_says_what_was_wrong() {
    let tensor = counting(&[2, 3]);
    assert!(matches!(
        tensor.permute(&[1, 0]).unwrap().as_slice::<u32>(),
        Err(TensorError::NotContiguous)
    ));
    assert_mentions(tensor.as_slice::<f32>().unwrap_err(), &["uint32, not float32"]);
    assert_mentions(tensor.slice(2, ..).unwrap_err(), &["no axis 2"]);
    assert_mentions(tensor.slice(1, 1..=usize::MAX).unwrap_err(), &["outside axis 1, of length 3"]);
    assert_mentions(tensor.slice_by(1, .., 0).unwrap_err(), &["step"]);
    assert_mentions(tensor.select(0, 2).unwrap_err(), &["outside axis 0"]);
    assert_mentions(tensor.permute(&[0, 0]).unwrap_err(), &["[0, 0]"]);
    assert_mentions(tensor.reshape(&[4]).unwrap_err(), &["needs 4 elements, but there are 6"]);
    assert_mentions(Tensor::from_slice(&[1u8], &[2]).unwrap_err(), &["needs 2 elements"]);
    assert_mentions(TensorMut::zeros::<f64>(&[1 << 61]).unwrap_err(), &["overflows"]);
    assert_mentions(TensorMut::zeros::<u8>(&[1 << 62]).unwrap_err(), &["cannot allocate 4.0 EiB"]);
    assert_eq!(tensor.slice_by(1, .., isize::MIN).unwrap().to_vec::<u32>().unwrap(), [2, 5]);
}
