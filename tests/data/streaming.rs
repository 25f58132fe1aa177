//! Streams through a loader.

use pickling_queue::data::PickledShards;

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
        let whole = PickledShards::<i64>::open(&folder).unwrap();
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
    let error = PickledShards::<i64>::open(tempfile::tempdir().unwrap()).unwrap_err();
    assert_mentions(error, &["no file in", ".pkl"]);
}

#[test]
fn ranks_train_in_equal_steps_on_fewer_files_than_workers_and_miss_nothing() {
    let folder = uneven_shards();
    let load = |rank| {
        builder(2)
            .rank(rank, 3)
            .shuffle(true)
            .build_streaming(PickledShards::<i64>::open(&folder).unwrap())
    };
    let ranks: Vec<_> = (0..3).map(|rank| values(&mut load(rank).unwrap())).collect();
    assert!(ranks.iter().all(|batches| batches.len() == 4));
    let mut seen = sorted(ranks.into_iter());
    seen.dedup();
    assert!(seen.into_iter().eq(0..23));
}
