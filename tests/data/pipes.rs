//! The adapters, with no loader.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use pickling_queue::data::{PathPart, TryPipe, list_files};
use pickling_queue::pickle::{self, Value};

use crate::common::*;
use crate::*;

fn texts<T: std::fmt::Debug>(items: impl Iterator<Item = data::Result<T>>) -> Vec<String> {
    items
        .map(|item| item.map_or_else(|error| format!("! {error}"), |item| format!("{item:?}")))
        .collect()
}

fn tree(files: &[&str]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for path in files.iter().map(|file| folder.path().join(file)) {
        std::fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| std::fs::write(path, ""))
            .unwrap();
    }
    folder
}

#[test]
fn files_are_listed_in_a_stable_order_without_the_litter() {
    let folder = tree(&["b/2", "b/10", "B", "a.txt", "é", ".DS_Store", ".git/x", "__MACOSX/b/y"]);
    for (target, link) in [("b", "c"), ("nowhere", "broken"), ("nowhere", ".#lock")] {
        std::os::unix::fs::symlink(target, folder.path().join(link)).unwrap();
    }
    let (files, errors): (Vec<_>, Vec<_>) = list_files(&folder).partition(Result::is_ok);
    let files =
        files.into_iter().map(|file| file.unwrap().strip_prefix(&folder).unwrap().to_owned());
    assert!(files.eq(["B", "a.txt", "b/10", "b/2", "c/10", "c/2", "é"].map(PathBuf::from)));
    assert!(matches!(&texts(errors.into_iter())[..], [error] if error.contains("broken")));
    assert_mentions(&texts(list_files("/no/such/folder"))[0], &["/no/such/folder", "No such file"]);
}

#[test]
fn items_are_filtered_and_keyed_by_parts_of_their_paths() {
    let folder = tree(&["train/cat/1.jpg", "train/cat/notes", "train/dog/2.jpg", "val/cat/3.jpg"]);
    let keys = |part| {
        let training =
            list_files(&folder).filter_by_path(PathPart::Folder(1), |name| name == "train");
        let images = training.open_files().filter_by_path(PathPart::Extension, |end| end == "jpg");
        images.key_by_path(part).map(|item| item.unwrap().0).collect::<Vec<_>>()
    };
    assert_eq!(
        [PathPart::Folder(0), PathPart::Stem, PathPart::Name].map(keys),
        [["cat", "dog"], ["1", "2"], ["1.jpg", "2.jpg"]]
    );
    let bare = || std::iter::once(Ok(PathBuf::from("gone")));
    assert_mentions(&texts(bare().key_by_path(PathPart::Extension))[0], &["gone has no Extension"]);
    assert_mentions(&texts(bare().open_files())[0], &["cannot open gone"]);
}

fn items_of<T: serde::de::DeserializeOwned>(
    folder: &Path,
    bytes: &[u8],
) -> impl Iterator<Item = data::Result<T>> + use<T> {
    std::fs::write(folder.join("shard.pkl"), bytes).unwrap();
    [Ok(folder.join("shard.pkl"))].into_iter().open_files().unpickle_items()
}

#[test]
fn pickled_lists_are_streamed_and_a_bad_item_or_file_costs_only_itself() {
    let folder = tempfile::tempdir().unwrap();
    let bytes = python(
        "for items, p in ([1, 2], 0), ((3,), 2), ([4, 'five', 6], 5): out(pickle.dumps(items, p))",
        b"",
    );
    let got = texts(items_of::<u8>(folder.path(), &bytes));
    assert_eq!([&got[..4], &got[5..]].concat(), ["1", "2", "3", "4", "6"]);
    assert_mentions(&got[4], &["item 1 of", "shard.pkl", "five"]);

    for (bytes, words) in
        [(&bytes[..5], "truncated"), (b"", "is empty"), (b"K\x01.", "cannot read a list")]
    {
        let got = texts(items_of::<u8>(folder.path(), bytes));
        assert!(
            got.len() == 1 && got[0].contains(words) && got[0].contains("shard.pkl"),
            "{got:?}"
        );
    }
}

#[test]
fn maps_are_flattened_and_nested_items_picked() {
    let script = "import collections, argparse
first = collections.OrderedDict(z=[0, argparse.Namespace(label='cat')], a=(1, {'label': 'dog'}))
out(pickle.dumps([first, {'b': [2]}, 7]))";
    let list: Value = pickle::from_slice(&python(script, b"")).unwrap();
    let items = || list.items().map(Ok);
    let keys = texts(items().entries().try_map(|(key, _)| Ok(key.as_str().unwrap().to_owned())));
    assert_eq!(keys, ["\"z\"", "\"a\"", "\"b\"", "! expected a dict, found Int"]);

    let labels: Vec<_> = items().values().pick([Value::from(-1), "label".into()]).collect();
    assert!(
        labels[..2]
            .iter()
            .map(|label| label.as_ref().unwrap().as_str().unwrap())
            .eq(["cat", "dog"])
    );
    assert_mentions(labels[2].as_ref().unwrap_err(), &["item[-1]", "has no", "label"]);

    let pairs = || (0..50).map(|n| (n, -n));
    assert!(
        [Ok(HashMap::<_, _>::from_iter(pairs()))]
            .into_iter()
            .entries()
            .map(Result::unwrap)
            .eq(pairs())
    );
    assert_eq!([Ok(BTreeMap::from_iter(pairs()))].into_iter().values().count(), 50);
}

#[test]
fn batching_loses_no_item_to_an_error() {
    let items = (0..6).map(|n| if n == 1 { Err("one".into()) } else { Ok(n) });
    assert_eq!(texts(items.batches(2)), ["! one", "[0, 2]", "[3, 4]", "[5]"]);
}

#[test]
fn a_mark_does_nothing_unless_the_plan_says_so() {
    let plan = Plan::new().seeded(1, 1);
    assert!((0..99).shuffle(&plan, 10).shard(&plan).eq(0..99));
}

#[test]
fn a_shuffle_keeps_every_item_and_looks_no_further_than_its_buffer() {
    let shuffled: Vec<usize> = (0..500).shuffle(&Plan::new().shuffled(true), 10).collect();
    assert!(
        shuffled.iter().enumerate().all(|(place, &item)| item < place + 10)
            && !shuffled.is_sorted()
    );
    assert_eq!(std::collections::BTreeSet::from_iter(shuffled).len(), 500);
}

#[test]
fn after_the_mark_each_shard_shuffles_in_its_own_way() {
    let order = |index| {
        let plan = Plan::new().shuffled(true).sharded(index, 2);
        (0..100).shard(&plan).shuffle(&plan, 50).map(|n| n / 2).collect::<Vec<_>>()
    };
    assert_ne!(order(0), order(1));
}

#[test]
fn take_yields_exactly_n_over_all_shards_and_each_knows_its_length() {
    for (n, count) in (0..14).flat_map(|n| (1..6).map(move |count| (n, count))) {
        let mut all = Vec::new();
        for index in 0..count {
            let plan = Plan::new().shuffled(true).sharded(index, count);
            let mut items = (0..11).shard(&plan).shuffle(&plan, 4).take_total(&plan, n);
            for left in (0..=items.size_hint().0).rev() {
                assert_eq!(items.size_hint(), (left, Some(left)));
                all.extend(items.next());
            }
        }
        all.sort_unstable();
        assert!(all.len() == n.min(11) && all.is_sorted_by(|a, b| a < b));
    }
}
