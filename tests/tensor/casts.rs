//! Casts, against real torch, and the pointer that other libraries are given.

use pickling_queue::pickle;
use pickling_queue::{DType, PicklingQueue, Tensor};

use crate::common::{assert_mentions, filled, python};

#[test]
fn small_floats_decode_and_round_as_torchs_do() {
    // Every bit pattern, and the numbers at and beside the middle of each gap between two.
    let script = r#"
import torch, numpy as np
cases = []
for name in "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2":
    kind = getattr(torch, name)
    bits = torch.int16 if kind.itemsize == 2 else torch.int8
    every = torch.arange(1 << 8 * kind.itemsize).to(bits).view(kind)
    record = lambda it: it.view(bits).numpy().view("<f2" if name == "float16" else [(name, f"<u{kind.itemsize}")])
    finite = every.double()[every.double().isfinite()].sort().values
    middle = ((finite[1:] + finite[:-1]) / 2).float()
    near = torch.cat([middle, middle.nextafter(finite[1:].float()), middle.nextafter(finite[:-1].float())])
    cases.append((record(every), every.float().numpy(), near.numpy(), record(near.to(kind))))
out(pickle.dumps(cases))
"#;
    let cases: Vec<[Tensor; 4]> = pickle::from_slice(&python(script, &[])).unwrap();
    assert_eq!(
        Vec::from_iter(cases.iter().map(|case| case[0].dtype())),
        [DType::F16, DType::BF16, DType::F8E4M3, DType::F8E5M2]
    );
    for [every, wide, near, rounded] in cases {
        let [ours, theirs] =
            [every.cast(DType::F32).unwrap(), wide].map(|it| it.to_vec::<f32>().unwrap());
        assert!(
            ours.iter()
                .zip(theirs)
                .all(|(a, b)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan()))
        );
        assert!(near.cast(every.dtype()).unwrap() == rounded, "{}", every.dtype());
        assert!(pickle::from_slice::<Tensor>(&pickle::to_vec(&every).unwrap()).unwrap() == every);
    }
}

#[test]
fn a_cast_keeps_each_number_or_is_an_error() {
    use DType::*;
    let all = [
        U8, U16, U32, U64, I8, I16, I32, I64, F8E4M3, F8E5M2, F16, BF16, F32, F64, Complex64,
        Complex128,
    ];
    let turned = Tensor::from_slice(&[0i32, 1, 2, 96], &[2, 2]).unwrap().permute(&[1, 0]).unwrap();
    for (from, to) in all.into_iter().flat_map(|from| all.map(|to| (from, to))) {
        assert_eq!(turned.cast(from).unwrap().cast(to).unwrap().cast(I32).unwrap(), turned);
    }
    let one = |value: f64| Tensor::from_slice(&[value], &[]).unwrap();
    assert_eq!(one(-2.9).cast(I8).unwrap().to_vec::<i8>().unwrap(), [-2]);
    assert_eq!(one(0.1).cast(Bool).unwrap().to_vec::<bool>().unwrap(), [true]);
    let largest = Tensor::from_slice(&[i64::MAX], &[]).unwrap();
    assert_eq!(largest.cast(U64).unwrap().to_vec::<u64>().unwrap(), [i64::MAX as u64]);
    for (value, to) in [
        (256.0, U8),
        (-1.0, U64),
        (f64::NAN, I32),
        (65520.0, F16),
        (465.0, F8E4M3),
        (f64::INFINITY, F8E4M3),
        (1e39, F32),
        (1e300, BF16),
    ] {
        assert_mentions(one(value).cast(to).unwrap_err(), &[&format!("{value:?}"), to.name()]);
    }
    let imaginary = Tensor::from_bytes(Complex64, &[0, 0, 0, 0, 0, 0, 0x80, 0x3f], &[]).unwrap();
    assert_mentions(imaginary.cast(F32).unwrap_err(), &["+1.0i"]);
}

#[test]
fn the_pointer_is_aligned_as_stated_and_is_that_of_the_first_element() {
    let queue = PicklingQueue::<Tensor>::new().unwrap();
    for len in [3, 17, 100, 4096, 5000, 8192, 100_001] {
        queue.put(filled(1, len)).unwrap();
        for tensor in [filled(1, len), queue.get().unwrap()] {
            let start = tensor.as_ptr().unwrap();
            assert_eq!(start.addr() % if len < 4096 { Tensor::ALIGNMENT } else { 64 }, 0);
            assert_eq!(
                tensor.slice_by(0, 1..3, -1).unwrap().as_ptr().unwrap(),
                start.wrapping_add(2)
            );
        }
    }
}
