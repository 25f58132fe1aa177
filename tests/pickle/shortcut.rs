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
    let pickle = pickle::to_vec(&job).unwrap();
    assert!(both_ways_agree::<Job>(&pickle));
    for place in 2..pickle.len() {
        assert!(!both_ways_agree::<Job>(&pickle[..place]));
        both_ways_agree::<Job>(&[&pickle[..place], b"."].concat());
        for byte in 0..=u8::MAX {
            let mut changed = pickle.clone();
            changed[place] = byte;
            both_ways_agree::<Job>(&changed);
        }
    }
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
