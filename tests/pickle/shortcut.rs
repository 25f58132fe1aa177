//! Plain data in protocols 4 and 5 is read by a shortcut, which must change nothing.

use std::collections::BTreeMap;
use std::fmt;

use pickling_queue::pickle;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::cpython::pickles;

#[derive(Serialize, Deserialize, Debug)]
struct Job {
    id: u64,
    path: String,
    indices: Vec<i64>,
    scale: Option<f32>,
    labels: BTreeMap<String, (bool, u8)>,
    stages: Vec<Stage>,
}

#[derive(Serialize, Deserialize, Debug)]
enum Stage {
    Load,
    Crop { left: u16 },
}

/// Reads `pickle` as protocol 5 and as protocol 3, which has no shortcut. Says whether it is good.
fn both_ways_agree<T: for<'de> Deserialize<'de> + fmt::Debug>(pickle: &[u8]) -> bool {
    let [shortcut, tape] =
        [5, 3].map(|protocol| pickle::from_slice::<T>(&[&[0x80, protocol], &pickle[2..]].concat()));
    assert_eq!(format!("{shortcut:?}"), format!("{tape:?}"), "{}", pickle.escape_ascii());
    shortcut.is_ok()
}

/// Does that for a good pickle, for each of its beginnings, and for each change to one byte of it.
fn both_ways_agree_on_any_damage<T: for<'de> Deserialize<'de> + fmt::Debug>(pickle: &[u8]) {
    assert!(both_ways_agree::<T>(pickle));
    for place in 2..pickle.len() {
        assert!(!both_ways_agree::<T>(&pickle[..place]));
        both_ways_agree::<T>(&[&pickle[..place], b"."].concat());
        for byte in 0..=u8::MAX {
            let mut changed = pickle.to_vec();
            changed[place] = byte;
            both_ways_agree::<T>(&changed);
        }
    }
}

#[test]
fn any_one_changed_byte_or_early_end_reads_the_same_both_ways() {
    let job = Job {
        id: 70_000,
        path: "größe.jpg".into(),
        indices: vec![46, 300, -1, 1 << 40],
        scale: Some(0.5),
        labels: [("a".into(), (true, 7))].into(),
        stages: vec![Stage::Load, Stage::Crop { left: 9 }],
    };
    both_ways_agree_on_any_damage::<Job>(&pickle::to_vec(&job).unwrap());
}

#[test]
fn empty_lists_and_dicts_read_the_same_both_ways_however_they_are_spelt() {
    type Nest = (Vec<Vec<u8>>, Vec<BTreeMap<u8, Vec<u8>>>);

    let nest: Nest =
        (vec![vec![], vec![1, 2], vec![]], vec![[].into(), [(3, vec![]), (4, vec![])].into()]);
    let cpythons = pickles("value = ([[], [1, 2], []], [{}, {3: [], 4: []}])").remove(5);
    for pickle in [cpythons.into_vec(), pickle::to_vec(&nest).unwrap()] {
        assert_eq!(pickle::from_slice::<Nest>(&pickle).unwrap(), nest);
        both_ways_agree_on_any_damage::<Nest>(&pickle);
    }
}

#[test]
fn a_type_that_stops_between_two_batches_of_a_list_gets_an_error() {
    #[derive(Debug)]
    struct FirstItem;

    impl<'de> Visitor<'de> for FirstItem {
        type Value = Self;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
            items.next_element::<u8>().map(|_| self)
        }
    }

    impl<'de> Deserialize<'de> for FirstItem {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_seq(Self)
        }
    }

    // The four numbers are a tuple after the list if `t` ends them, and more of the list if `e` does.
    type Pair = (FirstItem, [u8; 4]);
    assert!(both_ways_agree::<Pair>(b"\x80\x05](K\x01e(K\x02K\x03K\x04K\x05t\x86."));
    assert!(!both_ways_agree::<Pair>(b"\x80\x05](K\x01e(K\x02K\x03K\x04K\x05e\x86."));
    assert!(!both_ways_agree::<FirstItem>(b"\x80\x05](K\x01e(K\x02e."));
}

#[test]
fn a_type_that_swallows_errors_neither_loses_its_place_nor_loops() {
    #[derive(Debug, PartialEq)]
    struct Lenient(Option<Vec<u8>>);

    impl<'de> Deserialize<'de> for Lenient {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            Ok(Self(Vec::deserialize(deserializer).ok()))
        }
    }

    let pickle = pickle::to_vec(&[vec![1], vec![300, 2], vec![3]][..]).unwrap();
    let read: Vec<Lenient> = pickle::from_slice(&pickle).unwrap();
    assert_eq!(read, [Some(vec![1]), None, Some(vec![3])].map(Lenient));
}

#[test]
fn a_lists_size_hint_is_exact_though_cpython_writes_it_in_batches() {
    struct Counter;

    impl<'de> Visitor<'de> for Counter {
        type Value = Counted;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Counted, A::Error> {
            let (hint, mut count) = (items.size_hint(), 0);
            while items.next_element::<u8>()?.is_some() {
                count += 1;
            }
            Ok(Counted { hint, count })
        }
    }

    struct Counted {
        hint: Option<usize>,
        count: usize,
    }

    impl<'de> Deserialize<'de> for Counted {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_seq(Counter)
        }
    }

    for len in [8, 1000, 1002] {
        for pickle in pickles(&format!("value = [7] * {len}")) {
            let Counted { hint, count } = pickle::from_slice(&pickle).unwrap();
            assert_eq!((count, hint.unwrap_or(len)), (len, len));
            assert!(hint.is_some() || len > 1000);
        }
    }
}
