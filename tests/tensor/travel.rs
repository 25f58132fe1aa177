//! What happens to a tensor on a queue.

use pickling_queue::pickle::{self, Value};
use pickling_queue::tensor::Element;
use pickling_queue::{PicklingQueue, Tensor, spawn};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::common::{MIB, alone, filled};

fn through_a_queue<T: Serialize + DeserializeOwned>(value: &T) -> T {
    let queue = PicklingQueue::<T>::new().unwrap();
    queue.put(value).unwrap();
    queue.get().unwrap()
}

#[test]
fn every_dtype_crosses_to_a_worker_and_back_on_both_sides_of_the_threshold() {
    fn of<T: Element + PartialEq + std::fmt::Debug>(one: T, other: T) -> Vec<Tensor> {
        let threshold = (8 << 10) / size_of::<T>();
        let make = |len: usize| {
            let elements = Vec::from_iter([one, other].into_iter().cycle().take(len));
            let tensor = Tensor::from_slice(&elements, &[len]).unwrap();
            assert_eq!(through_a_queue(&tensor).as_slice::<T>().unwrap(), elements);
            tensor
        };
        [0, 1, threshold - 1, threshold, threshold + 1].map(make).into()
    }
    let tensors = [
        of(true, false),
        of(u8::MAX, 1),
        of(u16::MAX, 1),
        of(u32::MAX, 1),
        of(u64::MAX, 1),
        of(i8::MIN, 1),
        of(i16::MIN, 1),
        of(i32::MIN, 1),
        of(i64::MIN, 1),
        of(f32::MAX, 0.5),
        of(f64::MAX, 0.5),
        #[cfg(feature = "half-2")]
        of(half::f16::PI, half::f16::MIN),
        #[cfg(feature = "half-2")]
        of(half::bf16::PI, half::bf16::MIN),
        #[cfg(feature = "num-complex-0_4")]
        of(num_complex::c32(1.0, 2.0), num_complex::c32(3.0, 4.0)),
        #[cfg(feature = "num-complex-0_4")]
        of(num_complex::c64(1.0, 2.0), num_complex::c64(3.0, 4.0)),
    ]
    .concat();
    assert!(spawn(tensors.clone(), |tensors| tensors).unwrap().join().unwrap() == tensors);
}

#[test]
fn only_small_storage_is_copied_however_small_the_view() {
    let (small, large) = (filled(1, (8 << 10) - 1), filled(1, 8 << 10).slice(0, ..1).unwrap());
    assert!(!through_a_queue(&small).shares_storage(&small));
    assert!(through_a_queue(&large).shares_storage(&large));
}

#[test]
fn views_that_shared_a_storage_share_one_on_arrival() {
    for side in [4, 1024] {
        let whole =
            Tensor::from_slice(&Vec::from_iter(0..(side * side) as u32), &[side, side]).unwrap();
        let views = vec![
            whole.permute(&[1, 0]).unwrap(),
            whole.select(1, 2).unwrap(),
            whole.reshape(&[side * side]).unwrap(),
        ];
        let in_protocol =
            |protocol| pickle::Encoder::new().protocol(protocol).to_vec(&views).unwrap();
        for arrived in [
            spawn(views.clone(), |views| views).unwrap().join().unwrap(),
            pickle::from_slice::<Vec<Tensor>>(&in_protocol(2)).unwrap(),
            pickle::from_slice::<Vec<Tensor>>(&in_protocol(5)).unwrap(),
        ] {
            assert!(arrived == views && arrived[0].strides() == views[0].strides());
            assert!(arrived.iter().all(|view| view.shares_storage(&arrived[0])));
        }
    }
}

#[test]
fn thousands_of_views_of_one_storage_are_not_taken_for_a_blow_up() {
    let whole = filled(1, 4 * MIB);
    let rows: Vec<Tensor> =
        (0..4096).map(|row| whole.slice(0, row * 1024..(row + 1) * 1024).unwrap()).collect();
    assert!(pickle::from_slice::<Vec<Tensor>>(&pickle::to_vec(&rows).unwrap()).unwrap() == rows);
    assert!(through_a_queue(&rows).iter().all(|row| row.shares_storage(&whole)));
}

#[test]
fn a_large_tensor_is_not_copied_under_flatten_untagged_or_tag() {
    #[derive(Serialize, Deserialize)]
    struct Inner {
        tensor: Tensor,
    }
    #[derive(Serialize, Deserialize)]
    struct Flat<T> {
        id: u8,
        #[serde(flatten)]
        inner: T,
    }
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        FailsLate(Tensor, u8),
        Fits(Tensor, String),
    }
    #[derive(Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Field { tensor: Tensor },
        Whole(Tensor),
    }
    #[derive(Serialize, Deserialize)]
    #[serde(tag = "kind", content = "value")]
    enum Adjacent {
        Whole(Tensor),
    }

    let original = filled(7, MIB);
    let tensor = || original.clone();
    let untagged = through_a_queue(&Untagged::Fits(tensor(), "text".into()));
    let tagged = through_a_queue(&[Tagged::Field { tensor: tensor() }, Tagged::Whole(tensor())]);
    let (Untagged::Fits(a, _), [Tagged::Field { tensor: b }, Tagged::Whole(c)]) =
        (untagged, tagged)
    else {
        panic!("the wrong variant came")
    };
    let Adjacent::Whole(d) = through_a_queue(&Adjacent::Whole(tensor()));
    let e = through_a_queue(&Flat { id: 1, inner: Inner { tensor: tensor() } }).inner.tensor;
    let f = through_a_queue(&Flat { id: 1, inner: tensor() }).inner;
    let g: Tensor =
        pickle::from_value(through_a_queue::<Value>(&pickle::to_value(&original).unwrap()))
            .unwrap();
    for (index, arrived) in [a, b, c, d, e, f, g].iter().enumerate() {
        assert!(arrived.shares_storage(&original) && *arrived == original, "case {index}");
    }
}

#[test]
fn the_buffer_attribute_makes_one_copy_through_the_arena() {
    #[derive(Serialize, Deserialize, PartialEq)]
    struct Frame {
        #[serde(with = "pickling_queue::buffer")]
        pixels: Vec<f32>,
        #[serde(with = "pickling_queue::buffer")]
        mask: Vec<bool>,
        #[serde(with = "pickling_queue::buffer")]
        raw: Vec<u8>,
    }
    alone(|| {
        let queue = PicklingQueue::<Frame>::new().unwrap();
        for len in [0, 3, MIB] {
            let frame = Frame { pixels: vec![0.5; len], mask: vec![true; len], raw: vec![7; len] };
            let before = queue.stats().bytes_in_use;
            queue.put(&frame).unwrap();
            assert_eq!((queue.stats().bytes_in_use - before) as usize / MIB, 6 * len / MIB);
            assert!(queue.get().unwrap() == frame && queue.stats().bytes_in_use == before);
        }
        let frame = Frame { pixels: vec![0.5], mask: vec![true], raw: vec![7] };
        assert!(
            serde_json::from_str::<Frame>(&serde_json::to_string(&frame).unwrap()).unwrap()
                == frame
        );
    });
}
