//! What holds for both kinds of dataset.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::common::*;
use crate::*;

const KINDS: [Kind; 2] = [INDEXED, STREAMING];

#[test]
fn each_sample_comes_once_in_an_order_that_the_seed_and_the_epoch_decide() {
    for (kind, workers) in KINDS.into_iter().flat_map(|kind| [(kind, 0), (kind, 3)]) {
        let load = |seed| kind(builder(4).workers(workers).shuffle(true).seed(seed), numbers(50));
        let mut loader = load(1);
        let runs = [epoch(&mut loader, 0), epoch(&mut loader, 1), epoch(&mut load(2), 0)];
        assert!(runs.iter().all(|run| sorted_ids(run).into_iter().eq(0..50)));
        assert_eq!(runs.iter().map(|run| ids(run)).collect::<BTreeSet<_>>().len(), 3);
        assert!(epoch(&mut loader, 0) == runs[0] && epoch(&mut load(1), 1) == runs[1]);
    }
}

#[test]
fn random_draws_differ_over_ranks_workers_and_epochs_and_a_rerun_matches() {
    for kind in KINDS {
        let run = || -> Vec<Drawn> {
            let loaders = (0..2).map(|rank| kind(builder(3).rank(rank, 2), numbers(24)));
            loaders
                .flat_map(|mut one| [epoch(&mut one, 0), epoch(&mut one, 1)])
                .flatten()
                .flatten()
                .collect()
        };
        let samples = run();
        assert_eq!(samples.iter().map(|sample| sample.1).collect::<BTreeSet<_>>().len(), 48);
        assert_eq!(samples, run());
    }
}

fn on_ranks(
    kind: Kind,
    builder: impl Fn() -> LoaderBuilder,
    data: &Numbers,
    ranks: usize,
) -> Vec<Vec<Vec<Drawn>>> {
    let run = |rank| {
        let mut loader = kind(builder().rank(rank, ranks), data.clone());
        let batches = epoch(&mut loader, 3);
        assert!(
            !data.faults.is_empty() || loader.steps().is_none_or(|steps| steps == batches.len())
        );
        batches
    };
    (0..ranks).map(run).collect()
}

#[test]
fn ranks_take_equal_steps_in_training_and_each_sample_once_in_evaluation() {
    let few = [0, 1, 2, 5, 6, 7, 12, 13, 40].map(|len| (len, 0));
    for (kind, (len, workers)) in KINDS
        .into_iter()
        .flat_map(|k| few.into_iter().chain([(11, 2), (1, 2)]).map(move |c| (k, c)))
    {
        let base = || builder(2).workers(workers).shuffle(true);
        let training = on_ranks(kind, base, &numbers(len), 3);
        let sizes = |batches: &Vec<Vec<Drawn>>| batches.iter().map(Vec::len).collect::<Vec<_>>();
        assert!(training.iter().all(|rank| sizes(rank) == sizes(&training[0])), "{len}");
        let mut seen = sorted_ids(&training.concat());
        assert!(seen.len() < len + 3 * workers.max(1));
        seen.dedup();
        assert!(seen.into_iter().eq(0..len as i64));

        let dropping = on_ranks(kind, || base().drop_last(true), &numbers(len), 3);
        assert!(dropping.iter().all(|rank| sizes(rank) == vec![2; dropping[0].len()]));
        assert!(sorted_ids(&dropping.concat()).is_sorted_by(|a, b| a < b));
        assert!(workers > 0 || dropping[0].len() == len / 6);

        let evaluation = on_ranks(kind, || base().evaluation(true), &numbers(len), 3);
        assert!(sorted_ids(&evaluation.concat()).into_iter().eq(0..len as i64));
    }
}

#[test]
fn ranks_keep_equal_steps_when_whole_batches_are_skipped() {
    for kind in KINDS {
        let data = numbers(12).with(Fault::Error, (0..12).step_by(2));
        let ranks = on_ranks(kind, || builder(2).workers(0).skip_bad_samples(true), &data, 2);
        assert!(ranks.iter().all(|rank| rank.len() == 3));
        assert!(sorted_ids(&ranks.concat()).iter().all(|id| id % 2 == 1));
    }
}

#[test]
fn each_sample_that_comes_again_to_keep_the_ranks_in_step_is_reported() {
    let with_bad_batches = numbers(12).with(Fault::Error, (0..12).step_by(3));
    for (kind, data) in
        KINDS.into_iter().flat_map(|it| [(it, numbers(7)), (it, with_bad_batches.clone())])
    {
        let (mut given, mut repeats) = (0, 0);
        for rank in 0..3 {
            let base = builder(2).workers(0).skip_bad_samples(true).rank(rank, 3);
            let mut loader = kind(base, data.clone());
            given += epoch(&mut loader, 0).concat().len();
            repeats += loader.report().repeated.iter().map(|it| it.samples).sum::<usize>();
        }
        assert!(repeats > 0 && given - repeats == data.len - data.faults.len());
    }
}

#[test]
fn kills_change_no_batch() {
    for kind in KINDS {
        let (base, lives) = (|| builder(4).shuffle(true), [lives(2), lives(1), lives(1)]);
        let expected = epoch(&mut kind(base(), numbers(60)), 0);
        let faults = [7, 31, 58].into_iter().zip(lives.clone().map(Fault::KillWhile)).collect();
        assert_eq!(epoch(&mut kind(base().retries(4), Numbers { len: 60, faults }), 0), expected);
        assert!(lives.iter().all(PicklingQueue::is_empty));
    }
}

#[test]
fn a_bad_sample_fails_the_epoch_or_is_skipped_and_reported() {
    for (kind, workers) in KINDS.into_iter().flat_map(|kind| [(kind, 0), (kind, 1)]) {
        let data = numbers(10).with(Fault::Error, [5, 8]);
        let mut loader = kind(builder(2).workers(workers), data.clone());
        for _ in 0..2 {
            let outcomes: Vec<_> = loader.epoch(0).collect();
            let [Ok(_), Ok(_), Err(LoaderError::Sample(bad))] = &outcomes[..] else {
                panic!("{outcomes:?}")
            };
            assert_mentions(bad, &["sample 5", "5 is damaged"]);
        }

        let mut loader = kind(builder(2).workers(workers).skip_bad_samples(true), data);
        assert_eq!(sorted_ids(&epoch(&mut loader, 0)), [0, 1, 2, 3, 4, 6, 7, 9]);
        assert!(loader.report().skipped.iter().map(|bad| bad.index).eq([5, 8]));
        assert_mentions(loader.report(), &["2 samples skipped"]);
    }
}

#[test]
fn batches_as_completed_do_not_wait_for_a_slow_one() {
    for kind in KINDS {
        let gate = lives(0);
        let data = numbers(12).with(Fault::Wait(gate.clone()), [0]);
        let mut loader = kind(builder(2).in_order(false), data);
        let mut batches = loader.epoch(0).map(unpack);
        let mut seen: Vec<_> = batches.by_ref().take(3).collect();
        gate.put(()).unwrap();
        seen.extend(batches);
        assert!(sorted_ids(&seen).into_iter().eq(0..12));
    }
}

#[test]
fn an_epoch_that_is_dropped_leaves_nothing_to_the_next() {
    for (kind, keeps) in KINDS.into_iter().flat_map(|kind| [(kind, true), (kind, false)]) {
        let mut loader =
            kind(builder(3).shuffle(true).prefetch(4).keep_workers(keeps), numbers(90));
        let expected = epoch(&mut loader, 1);
        for (number, taken) in [(0, 0), (1, 2), (0, 5)] {
            assert_eq!(loader.epoch(number).take(taken).count(), taken);
            assert_eq!(epoch(&mut loader, 1), expected);
        }
    }
}

#[test]
fn the_report_tells_waiting_from_working() {
    const PAUSE: Duration = Duration::from_millis(200);
    let gate = lives(0);
    let mut loader = INDEXED(builder(2), numbers(4).with(Fault::Wait(gate.clone()), [0]));
    std::thread::scope(|scope| {
        let mut batches = loader.epoch(0);
        scope.spawn(|| (std::thread::sleep(2 * PAUSE), gate.put(()).unwrap()));
        while batches.next().is_some() {
            std::thread::sleep(PAUSE);
        }
    });
    let report = loader.report();
    assert!(report.batches == 2 && report.waited >= PAUSE, "{report}");
    assert!(report.elapsed - report.waited >= 2 * PAUSE, "{report}");
}

#[test]
fn the_rank_comes_from_torchruns_variables() {
    let load = |(rank, ranks): (&str, &str)| {
        let process =
            pickling_queue::SpawnBuilder::new().env("RANK", rank).env("WORLD_SIZE", ranks);
        let first_batch =
            |()| match DataLoader::builder().workers(0).batch_size(2).build(numbers(9)) {
                Ok(mut loader) => format!("{:?}", ids(&epoch(&mut loader, 0))[0]),
                Err(error) => error.to_string(),
            };
        process.spawn((), first_batch).unwrap().join().unwrap()
    };
    for (variables, words) in [
        (("1", " 3\n"), "[1, 4]"),
        (("", ""), "[0, 1]"),
        (("3", "3"), "no rank 3 among 3"),
        (("-1", "2"), "RANK is \"-1\""),
        (("", "2"), "only one of RANK and WORLD_SIZE"),
    ] {
        assert_mentions(load(variables), &[words]);
    }
    assert_mentions(builder(0).build(numbers(1)).unwrap_err(), &["at least one sample"]);
}
