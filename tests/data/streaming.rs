//! Streams through a loader.

use std::collections::{HashMap, HashSet};

use pickling_queue::data::{Listed, PickledShards};

use crate::common::*;
use crate::*;

#[derive(Serialize, Deserialize)]
enum Marked {
    Nowhere,
    Twice,
    InsideEachFile,
    ByHand,
    BeforeTake,
}

impl Source for Marked {
    type Sample = i64;

    fn stream(&self, plan: Plan) -> impl Iterator<Item = data::Result<i64>> {
        let file = |file: i64| file * 10..file * 10 + 10;
        let items: Box<dyn Iterator<Item = i64>> = match self {
            Self::Nowhere => Box::new((0..30).shuffle(&plan, 9)),
            Self::Twice => {
                Box::new((0..3).shard(&plan).flat_map(file).shuffle(&plan, 9).shard(&plan))
            }
            Self::InsideEachFile => {
                Box::new((0..3).shuffle(&plan, 3).flat_map(move |n| file(n).shard(&plan)))
            }
            Self::ByHand => {
                let (index, count) = plan.claim_shard();
                Box::new((0..30).skip(index).step_by(count))
            }
            Self::BeforeTake => Box::new((0..).shard(&plan).flat_map(file).take_total(&plan, 30)),
        };
        items.map(Ok)
    }
}

fn values(loader: &mut DataLoader<Tensor>) -> Vec<Vec<i64>> {
    loader.epoch(1).map(|batch| batch.unwrap().to_vec().unwrap()).collect()
}

fn sorted(batches: impl Iterator<Item = Vec<Vec<i64>>>) -> Vec<i64> {
    let mut all: Vec<i64> = batches.flatten().flatten().collect();
    all.sort_unstable();
    all
}

#[test]
fn each_item_goes_to_exactly_one_worker_of_one_rank_wherever_the_mark_is() {
    use Marked::*;
    for source in [|| Nowhere, || Twice, || InsideEachFile, || ByHand, || BeforeTake] {
        let load = |rank| {
            builder(4).rank(rank, 2).evaluation(true).shuffle(true).build_streaming(source())
        };
        assert!(sorted((0..2).map(|rank| values(&mut load(rank).unwrap()))).into_iter().eq(0..30));
    }
}

#[test]
fn workers_take_turns_and_each_has_its_own_short_batch() {
    let batches = ids(&epoch(&mut STREAMING(builder(2), numbers(7)), 0));
    assert_eq!(batches, [&[0, 2][..], &[1, 3], &[4, 6], &[5]]);
}

#[test]
fn a_stream_that_panics_or_always_kills_fails_the_epoch_and_names_the_shard() {
    for (fault, words) in [(Fault::Panic, "out of bounds"), (Fault::Kill, "SIGKILL")] {
        let mut loader = STREAMING(builder(2).skip_bad_samples(true), numbers(9).with(fault, [5]));
        assert_mentions(loader.epoch(0).find_map(Result::err).unwrap(), &["in shard 1", words]);
    }
}

/// Its second sample has one element that comes from a queue, and its seventh may kill the worker.
#[derive(Clone, Serialize, Deserialize)]
struct Fickle {
    values: PicklingQueue<i64>,
    lives: PicklingQueue<()>,
}

type Unordered = (HashMap<i64, i64>, HashSet<i64>, Tensor);

impl Source for Fickle {
    type Sample = Listed<Unordered>;

    fn stream(&self, _: Plan) -> impl Iterator<Item = data::Result<Self::Sample>> {
        (0..10).map(|number| {
            if number == 6 && self.lives.try_get().is_ok() {
                kill_self();
            }
            let mut elements = vec![number; 5000];
            elements[4321] = if number == 1 { self.values.get()? } else { 0 };
            // What lies outside a view is no part of it.
            elements[0] = std::process::id().into();
            let view = Tensor::from_slice(&elements, &[5000])?.slice(0, 1..)?;
            Ok(Listed(((0..20).zip(1..).collect(), (0..20).collect(), view)))
        })
    }
}

#[test]
fn a_replay_is_an_error_exactly_if_it_differs_anywhere() {
    for (second, is_killed) in [(1, true), (1, false), (2, true), (2, false)] {
        let source =
            Fickle { values: PicklingQueue::new().unwrap(), lives: lives(is_killed.into()) };
        source.values.put_many([1, second]).unwrap();
        let load = || builder(1).workers(1).build_streaming(source.clone()).unwrap();
        let mut loader = load();
        if !is_killed {
            let mut earlier = load();
            assert_eq!(earlier.epoch(0).take(4).count(), 4);
            loader.resume(&earlier.state()).unwrap();
        }
        match loader.epoch(0).collect::<Result<Vec<_>, _>>() {
            Ok(batches) => assert_eq!((second, batches.len()), (1, if is_killed { 10 } else { 6 })),
            Err(error) if second == 2 => assert_mentions(error, &["shard 0 differed"]),
            Err(error) => panic!("{error}"),
        }
    }
}

/// Shard 0 has seven samples, and shard 1 has three.
#[derive(Serialize, Deserialize)]
struct Lopsided;

impl Source for Lopsided {
    type Sample = i64;

    fn stream(&self, plan: Plan) -> impl Iterator<Item = data::Result<i64>> {
        [0..7, 7..10].into_iter().shard(&plan).flatten().map(Ok)
    }
}

#[test]
fn a_long_shard_is_cut_only_on_request_and_a_short_ones_repeats_are_reported() {
    let on = |rank| builder(2).workers(0).rank(rank, 2);
    for drops in [false, true] {
        let mut long = on(0).drop_last(drops).build_streaming(Lopsided).unwrap();
        let error = long.epoch(0).find_map(Result::err).unwrap();
        assert_mentions(error, &["shard 0 has more than its share of 5", "cut_long_shards"]);
    }
    let mut cut = on(0).cut_long_shards(true).build_streaming(Lopsided).unwrap();
    assert_eq!(values(&mut cut).concat(), [0, 1, 2, 3, 4]);

    let mut short = on(1).build_streaming(Lopsided).unwrap();
    assert_eq!(values(&mut short).concat(), [7, 8, 9, 7, 8]);
    assert!(short.report().repeated.iter().map(|it| (it.batch, it.samples)).eq([(1, 1), (2, 1)]));
    assert_mentions(short.report(), &["2 samples repeated"]);
}

/// Python writes the numbers up to 23 in files of very different sizes.
fn uneven_shards() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let script = "import os\nos.chdir(data)
for name, items in [('a.pkl', range(17)), ('b.PKL', []), ('c.pickle', range(17, 23))]:
    pickle.dump(list(items), open(name, 'wb'))
for name in 'README.md', '._a.pkl': open(name, 'w').write('not a shard')";
    python(script, folder.path().as_os_str().as_encoded_bytes());
    folder
}

#[test]
fn a_folder_of_shards_is_read_once_by_any_number_of_workers() {
    let folder = uneven_shards();
    for (count, shuffles) in (1..9).flat_map(|count| [(count, false), (count, true)]) {
        let whole = PickledShards::<i64>::in_folder(&folder).unwrap();
        for (mut source, len) in
            [(whole.clone(), 23), (whole.clone().take(19), 19), (whole.take(99), 23)]
        {
            let read = |source: &PickledShards<i64>| -> Vec<Vec<i64>> {
                let plan =
                    |index| Plan::new().seeded(4, 2).shuffled(shuffles).sharded(index, count);
                (0..=count)
                    .map(|index| source.stream(plan(index)).map(Result::unwrap).collect())
                    .collect()
            };
            assert!(sorted([read(&source)].into_iter()).into_iter().eq(0..len));
            assert_eq!(source.len(), len as usize);
            let counted = read(&source);
            assert!(
                counted[..count]
                    .iter()
                    .all(|shard| shard.len().abs_diff(len as usize / count) <= 1)
            );
            assert!(sorted([counted].into_iter()).into_iter().eq(0..len));
        }
    }
    let error = PickledShards::<i64>::in_folder(tempfile::tempdir().unwrap()).unwrap_err();
    assert_mentions(error, &["no file in", ".pkl"]);
}

#[test]
fn ranks_train_in_equal_steps_on_fewer_files_than_workers_and_miss_nothing() {
    let folder = uneven_shards();
    let load = |rank| {
        builder(2)
            .rank(rank, 3)
            .shuffle(true)
            .build_streaming(PickledShards::<i64>::in_folder(&folder).unwrap())
    };
    let ranks: Vec<_> = (0..3).map(|rank| values(&mut load(rank).unwrap())).collect();
    assert!(ranks.iter().all(|batches| batches.len() == 4));
    let mut seen = sorted(ranks.into_iter());
    seen.dedup();
    assert!(seen.into_iter().eq(0..23));
}
