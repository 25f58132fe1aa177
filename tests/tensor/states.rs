//! Who may write a block, and when it is copied.

#![allow(unsafe_code)]

use pickling_queue::tensor::TensorError;
use pickling_queue::{DType, PicklingQueue, SharedTensor, Tensor, TensorMut, pickle, spawn};

use crate::common::{MIB, alone, filled, fork, is_filled};

fn address(tensor: &Tensor) -> *const u8 {
    tensor.as_bytes().unwrap().as_ptr()
}

#[test]
fn into_mut_copies_exactly_when_someone_else_holds_the_storage() {
    alone(|| {
        let is_kept = |tensor: Tensor| {
            address(&tensor) == tensor.into_mut().unwrap().as_bytes().unwrap().as_ptr()
        };
        let queue = PicklingQueue::<Tensor>::new().unwrap();
        for len in [16, MIB] {
            assert!(is_kept(filled(1, len)));
            assert!(is_kept(
                { filled(1, len) }.slice(0, 8..).map(|view| view.compact().unwrap()).unwrap()
            ));
            let held = filled(1, len);
            assert!(!is_kept(held.clone()));
            queue.put(held).unwrap();
            assert!(is_kept(queue.get().unwrap()));
        }

        let unread = filled(1, MIB);
        queue.put(&unread).unwrap();
        unread.into_mut().unwrap().as_mut_bytes().unwrap().fill(2);
        assert!(is_filled(&queue.get().unwrap(), 1));

        let (tensor, (go, wait)) = (filled(1, MIB), PicklingQueue::<()>::new().unwrap().split());
        let worker = spawn((tensor.clone(), queue.clone(), wait), |(tensor, ready, wait)| {
            ready.put(filled(0, 1)).unwrap();
            wait.recv().unwrap();
            is_filled(&tensor, 1)
        });
        queue.get().unwrap();
        tensor.into_mut().unwrap().as_mut_bytes().unwrap().fill(2);
        go.send(()).unwrap();
        assert!(worker.unwrap().join().unwrap());
    });
}

#[test]
fn reused_memory_is_zeroed_where_promised_and_never_a_bad_bool() {
    alone(|| {
        let dirty = || address(&filled(0xff, MIB));
        for make in [TensorMut::zeros::<u8>, TensorMut::empty::<bool>] {
            let (old, new) = (dirty(), make(&[MIB]).unwrap().freeze());
            assert!(address(&new) == old && is_filled(&new, 0));
        }
    });
    assert!(matches!(
        Tensor::from_bytes(DType::Bool, &[0, 2], &[2]),
        Err(TensorError::InvalidBool)
    ));
    assert!(matches!(
        TensorMut::zeros::<bool>(&[1]).unwrap().as_mut_bytes(),
        Err(TensorError::InvalidBool)
    ));
}

#[test]
fn a_forked_child_cannot_touch_its_parents_tensor_mut() {
    alone(|| {
        for len in [1, MIB] {
            let mut tensor = Some(TensorMut::zeros::<u8>(&[len]).unwrap());
            fork(|| {
                let mut tensor = tensor.take().unwrap();
                assert!(matches!(tensor.as_slice::<u8>(), Err(TensorError::Forked)));
                assert!(matches!(tensor.as_mut_slice::<u8>(), Err(TensorError::Forked)));
                let frozen = tensor.freeze();
                assert!(matches!(frozen.to_vec::<u8>(), Err(TensorError::Forked)));
                assert!(pickle::to_vec(&frozen).is_err() && frozen.into_mut().is_err());
                TensorMut::zeros::<u8>(&[len]).unwrap().as_mut_slice::<u8>().unwrap().fill(9);
            })
            .join();
            assert!(is_filled(&tensor.unwrap().freeze(), 0));
        }
    });
}

#[test]
fn writes_to_a_shared_tensor_are_seen_by_all_whatever_its_size() {
    for len in [2, MIB] {
        let weights = SharedTensor::zeros::<u32>(&[len]).unwrap();
        let worker = spawn(weights.slice(0, 1..).unwrap(), |mut rest| {
            // SAFETY: the parent waits for this process before it reads.
            unsafe { rest.as_mut_slice::<u32>() }.unwrap()[0] = 7;
        });
        worker.unwrap().join().unwrap();
        // SAFETY: the only writer has ended.
        assert_eq!(unsafe { weights.as_slice::<u32>() }.unwrap()[..2], [0, 7]);
    }
}

#[test]
fn shared_and_frozen_memory_is_copied_when_received_as_the_other() {
    let name = format!("states-{}", std::process::id());
    let sending = PicklingQueue::<(SharedTensor, Tensor)>::create(&name).unwrap();
    let receiving = PicklingQueue::<(Tensor, SharedTensor)>::open(&name).unwrap();
    let (mut shared, frozen) = (SharedTensor::zeros::<u8>(&[MIB]).unwrap(), filled(1, MIB));
    sending.put((shared.clone(), frozen.clone())).unwrap();
    let (snapshot, mut writable) = receiving.get().unwrap();
    for tensor in [&mut shared, &mut writable] {
        // SAFETY: only this thread has these.
        unsafe { tensor.as_mut_slice::<u8>() }.unwrap().fill(9);
    }
    assert!(is_filled(&snapshot, 0) && is_filled(&frozen, 1));
}
