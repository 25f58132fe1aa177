//! Datasets that are read by index, and collation.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pickling_queue::data::{Collate, Listed};

use crate::common::*;
use crate::*;

#[test]
fn batches_come_in_order_and_only_the_last_is_short() {
    assert_eq!(ids(&epoch(&mut INDEXED(builder(2), numbers(5)), 0)), [&[0, 1][..], &[2, 3], &[4]]);
    assert_eq!(
        ids(&epoch(&mut INDEXED(builder(2).drop_last(true), numbers(5)), 0)),
        [[0, 1], [2, 3]]
    );
}

#[test]
fn batches_do_not_depend_on_the_workers_nor_draws_on_the_batches() {
    let run = |builder: LoaderBuilder| epoch(&mut INDEXED(builder.seed(9), numbers(41)), 2);
    let expected = run(builder(4).shuffle(true).workers(0));
    for workers in [1, 2, 5] {
        assert_eq!(run(builder(4).shuffle(true).workers(workers)), expected);
    }
    assert_eq!(
        BTreeSet::from_iter(run(builder(7)).concat()),
        BTreeSet::from_iter(expected.concat())
    );
}

#[test]
fn a_sample_that_panics_kills_or_hangs_is_found_and_named() {
    let faults = [
        (Fault::Panic, "out of bounds"),
        (Fault::Kill, "SIGKILL"),
        (Fault::Hang, "did not finish"),
    ];
    for (fault, words) in faults {
        let limit = if matches!(fault, Fault::Hang) { Duration::from_secs(2) } else { PATIENCE };
        let (data, base) = (numbers(12).with(fault, [6]), || builder(4).timeout(limit));
        let error = INDEXED(base(), data.clone()).epoch(0).find_map(Result::err).unwrap();
        assert_mentions(error, &["sample 6 is bad", words]);

        let mut loader = INDEXED(base().skip_bad_samples(true), data);
        assert_eq!(ids(&epoch(&mut loader, 0))[1..], [&[4, 5, 7][..], &[8, 9, 10, 11]]);
        assert!(loader.report().skipped.iter().map(|bad| bad.index).eq([6]));
    }
}

#[test]
fn bad_luck_that_uses_up_a_batchs_retries_costs_no_sample() {
    let data = numbers(8).with(Fault::KillWhile(lives(3)), [2]);
    assert!(sorted_ids(&epoch(&mut INDEXED(builder(4).retries(1), data), 0)).into_iter().eq(0..8));
}

#[derive(Serialize, Deserialize)]
struct Images(Vec<Vec<usize>>);

impl Dataset for Images {
    type Sample = (BTreeMap<String, Tensor>, u32);

    fn len(&self) -> usize {
        self.0.len()
    }

    fn get(&self, index: usize, _: &mut Rng) -> data::Result<Self::Sample> {
        let image = filled(index as u8, self.0[index].iter().product()).reshape(&self.0[index])?;
        Ok(([("image".into(), image)].into(), std::process::id()))
    }
}

#[test]
fn a_shape_mismatch_names_the_odd_sample_even_if_it_comes_first() {
    for odd in [4, 6] {
        let shapes = (0..8).map(|index| if index == odd { vec![3, 9] } else { vec![3, 8] });
        let error =
            builder(4).build(Images(shapes.collect())).unwrap().epoch(0).find_map(Result::err);
        let words = "in part 0, under \"image\", its shape is [3, 9], and the batch's is [3, 8]";
        assert_mentions(error.unwrap(), &[&format!("sample {odd} is bad"), words]);
    }
}

#[test]
fn workers_are_kept_between_epochs_or_not_and_none_outlives_the_loader() {
    for keeps in [true, false] {
        let builder = builder(1).workers(1).keep_workers(keeps);
        let mut loader = builder.build(Images(vec![vec![1]])).unwrap();
        let pids =
            [0, 1].map(|n| loader.epoch(n).next().unwrap().unwrap().1.to_vec::<u32>().unwrap()[0]);
        assert_eq!((pids[0] == pids[1], is_gone(pids[1])), (keeps, !keeps));
        drop(loader);
        assert!(is_gone(pids[1]));
    }
}

#[test]
fn batches_lie_in_shared_memory_whose_size_the_prefetch_sets() {
    alone(|| {
        let probe = PicklingQueue::<()>::new().unwrap();
        let mut loader = builder(4).prefetch(3).build(Images(vec![vec![MIB]; 400])).unwrap();
        let mut most = 0;
        for (batch, first) in loader.epoch(0).zip((0..).step_by(4)) {
            let images = batch.unwrap().0.remove("image").unwrap();
            assert!(
                (0..4).all(|row| is_filled(&images.select(0, row).unwrap(), (first + row) as u8))
            );
            most = most.max(probe.stats().bytes_in_use as usize / MIB);
        }
        // Six are ahead and one is here, and each of two workers may hold a batch's samples.
        assert!((4..=4 * 9).contains(&most), "{most}");
    });
}

#[test]
fn each_kind_of_sample_collates_as_its_table_says() {
    let matrix = |first: i16| Tensor::from_slice(&[first, 2, 3, 4], &[2, 2]).unwrap();
    let sample = |n: u8| {
        let transposed = matrix(n.into()).permute(&[1, 0]).unwrap();
        (
            transposed,
            n > 0,
            usize::from(n),
            [n; 3],
            vec![f32::from(n)],
            n.to_string(),
            Listed(vec![n; n.into()]),
        )
    };
    let batch = Collate::collate(vec![sample(0), sample(1)]).unwrap();
    assert_eq!(batch.0, Tensor::from_slice(&[0i16, 3, 2, 4, 1, 3, 2, 4], &[2, 2, 2]).unwrap());
    assert_eq!(
        (batch.1.to_vec().unwrap(), batch.2.to_vec().unwrap()),
        (vec![false, true], vec![0i64, 1])
    );
    assert_eq!((batch.3.shape(), batch.4.shape()), (&[2, 3][..], &[2, 1][..]));
    assert_eq!((batch.5, batch.6), (vec!["0".into(), "1".into()], vec![vec![], vec![1]]));

    assert_eq!(Tensor::collate(vec![filled(0, 0); 3]).unwrap().shape(), [3, 0]);
    assert_mentions(Tensor::collate(vec![matrix(1), filled(1, 4)]).unwrap_err(), &["cannot stack"]);
    assert_mentions(Vec::collate(vec![vec![1u8], vec![]]).unwrap_err(), &["its length is 0"]);
    assert_mentions(
        filled(0, 4).reshape(&[2, 2]).unwrap().mismatch(&matrix(0)).unwrap(),
        &["uint8", "int16"],
    );
}

#[cfg(feature = "rand_core-0_9")]
#[test]
fn a_samples_stream_works_with_rand() {
    assert_eq!(rand::Rng::random::<u64>(&mut Rng::new(3)), Rng::new(3).bits());
}
