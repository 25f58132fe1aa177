//! Samplers, and what a dataset knows of its epoch.

use std::collections::BTreeSet;

use pickling_queue::data::{Bucketed, Draw, Sampler, Weighted};

use crate::common::assert_mentions;
use crate::*;

fn length(index: usize) -> usize {
    index * 37 % 101
}

#[test]
fn a_weighted_epoch_follows_the_weights_and_draws_anew_for_each_repeat() {
    let sampler = Weighted::new([0.0, 1.0, 3.0, 0.0]).unwrap().draws(8000);
    let mut loader = INDEXED(builder(100).sampler(sampler), numbers(4));
    let samples = epoch(&mut loader, 0).concat();
    let count = |index| samples.iter().filter(|sample| sample.0 == index).count();
    assert_eq!((loader.steps(), count(1) + count(2)), (Some(80), 8000));
    assert!(count(1).abs_diff(2000) < 160, "{}", count(1));
    assert_eq!(BTreeSet::from_iter(samples.iter().map(|sample| sample.1)).len(), 8000);
    assert_ne!(epoch(&mut loader, 1).concat(), samples);
    for weights in [vec![], vec![0.0], vec![1.0, -1.0], vec![f64::NAN], vec![f64::MAX; 2]] {
        assert_mentions(Weighted::new(weights).unwrap_err(), &["weight"]);
    }
}

#[test]
fn buckets_give_each_sample_once_with_like_lengths_on_all_ranks() {
    let of_rank = |rank| {
        let builder = builder(5).rank(rank, 2).shuffle(true).evaluation(true);
        ids(&epoch(
            &mut INDEXED(builder.sampler(Bucketed::new((0..1003).map(length))), numbers(1003)),
            0,
        ))
    };
    let (first, second) = (of_rank(0), of_rank(1));
    assert!(
        BTreeSet::from_iter([first.concat(), second.concat()].concat()).into_iter().eq(0..1003)
    );
    let steps = first.iter().zip(&second).take(100).map(|(a, b)| {
        let lengths = a.iter().chain(b).map(|&index| length(index as usize));
        (lengths.clone().min().unwrap(), lengths.max().unwrap())
    });
    let steps = Vec::from_iter(steps);
    assert!(steps.iter().all(|(least, most)| most - least < 10) && !steps[..50].is_sorted());
}

#[test]
fn a_sampled_epoch_survives_kills_and_resumes_only_in_the_same_order() {
    let sampled = |size| builder(size).shuffle(true).sampler(Bucketed::new((0..100).map(length)));
    let whole = epoch(&mut INDEXED(sampled(4).workers(0), numbers(100)), 1);
    let mut loader = INDEXED(sampled(4), numbers(100).with(Fault::KillWhile(lives(2)), [7, 50]));
    assert_eq!(Vec::from_iter(loader.epoch(1).take(10).map(unpack)), whole[..10]);

    let state = serde_json::from_str(&serde_json::to_string(&loader.state()).unwrap()).unwrap();
    let mut later = INDEXED(sampled(4).workers(3).seed(9), numbers(100));
    later.resume(&state).unwrap();
    assert_eq!(epoch(&mut later, 1), whole[10..]);
    for other in [sampled(5), builder(4)] {
        assert_mentions(
            INDEXED(other, numbers(100)).resume(&state).unwrap_err(),
            &["another order"],
        );
    }
}

struct Fixed(Vec<usize>);

impl Sampler for Fixed {
    fn len(&self, _: usize) -> usize {
        2
    }

    fn order(&self, draw: Draw, _: &mut Rng) -> data::Result<Vec<usize>> {
        Ok(self.0.iter().map(|index| index + draw.epoch as usize).collect())
    }
}

#[test]
fn a_users_sampler_is_followed_and_checked() {
    let mut loader = INDEXED(builder(2).sampler(Fixed(vec![3, 0])), numbers(5));
    assert_eq!(ids(&epoch(&mut loader, 1)), [[4, 1]]);
    assert_mentions(loader.epoch(2).next().unwrap().unwrap_err(), &["index 5", "5 samples"]);
    let mut loader = INDEXED(builder(2).sampler(Fixed(vec![1])), numbers(5));
    assert_mentions(loader.epoch(0).next().unwrap().unwrap_err(), &["1 indices", "len is 2"]);
    let mut loader = INDEXED(builder(2).sampler(Bucketed::new([1])), numbers(5));
    assert_mentions(loader.epoch(0).next().unwrap().unwrap_err(), &["1 lengths", "5 samples"]);
    assert_mentions(
        builder(2).sampler(Fixed(vec![])).build_streaming(numbers(5)).unwrap_err(),
        &["sampler"],
    );
}

#[derive(Serialize, Deserialize)]
struct Curriculum(u64);

impl Dataset for Curriculum {
    type Sample = u64;

    fn len(&self) -> usize {
        8
    }

    fn get(&self, index: usize, _: &mut Rng) -> data::Result<u64> {
        let cause =
            || anyhow::anyhow!("no such file").context("cannot open it").context("lesson 7");
        if (index, self.0) == (7, 9) { Err(cause().into()) } else { Ok(self.0) }
    }

    fn set_epoch(&mut self, epoch: u64) {
        self.0 = epoch;
    }
}

#[test]
fn a_dataset_knows_its_epoch_and_its_errors_keep_their_causes() {
    for workers in [0, 2] {
        let mut loader = builder(2).workers(workers).build(Curriculum(77)).unwrap();
        for epoch in [3, 0, 3] {
            let batches = loader.epoch(epoch).map(|batch| batch.unwrap().to_vec::<u64>().unwrap());
            assert_eq!(Vec::from_iter(batches.flatten()), [epoch; 8]);
        }
        let error = loader.epoch(9).find_map(Result::err).unwrap();
        assert_mentions(error, &["lesson 7: cannot open it: no such file"]);
    }
}

#[test]
fn an_epoch_can_move_to_another_thread() {
    for (kind, workers) in [(INDEXED, 0), (INDEXED, 2), (STREAMING, 0), (STREAMING, 2)] {
        let mut loader = kind(builder(2).workers(workers), numbers(20));
        let mut batches = loader.epoch(0);
        let first = unpack(batches.next().unwrap());
        let rest = std::thread::scope(|scope| {
            scope.spawn(move || Vec::from_iter(batches.map(unpack))).join().unwrap()
        });
        assert_eq!(sorted_ids(&[vec![first], rest].concat()), Vec::from_iter(0..20));
    }
}
