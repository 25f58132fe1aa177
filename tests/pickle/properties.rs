//! Seeded random values, with CPython and serde-pickle as independent checks.

use std::collections::BTreeMap;

use pickling_queue::Tensor;
use pickling_queue::pickle::{self, Decoder, Encoder, ErrorKind, Value};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::common::{python, seeded};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Nothing,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    Bytes(ByteBuf),
    Maybe(Option<Box<Tree>>),
    Pair(Box<Tree>, u32),
    List(Vec<Tree>),
    Map(BTreeMap<String, Tree>),
    Record { name: char, inner: Box<Tree> },
}

fn trees() -> impl Strategy<Value = Tree> {
    let leaf = prop_oneof![
        Just(Tree::Nothing),
        any::<bool>().prop_map(Tree::Bool),
        (any::<i64>(), 0..64).prop_map(|(int, shift)| Tree::Int(int >> shift)),
        any::<f64>().prop_map(Tree::Float),
        "(?s).{0,100}".prop_map(Tree::Text),
        vec(any::<u8>(), 0..300).prop_map(|bytes| Tree::Bytes(bytes.into())),
    ];
    leaf.prop_recursive(4, 40, 5, |inner| {
        prop_oneof![
            proptest::option::of(inner.clone().prop_map(Box::new)).prop_map(Tree::Maybe),
            (inner.clone(), any::<u32>()).prop_map(|(tree, n)| Tree::Pair(tree.into(), n)),
            vec(inner.clone(), 0..5).prop_map(Tree::List),
            btree_map(".{0,5}", inner.clone(), 0..5).prop_map(Tree::Map),
            (any::<char>(), inner)
                .prop_map(|(name, tree)| Tree::Record { name, inner: tree.into() }),
        ]
    })
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn values_round_trip(tree in trees(), protocol in 2..=5u8) {
        let bytes = Encoder::new().protocol(protocol).to_vec(&tree).unwrap();
        prop_assert_eq!(&pickle::from_slice::<Tree>(&bytes).unwrap(), &tree);
        let value: Value = pickle::from_reader(&bytes[..]).unwrap();
        prop_assert_eq!(&value, &pickle::to_value(&tree).unwrap());
        prop_assert_eq!(pickle::from_value::<Tree>(value).unwrap(), tree);
    }

    #[test]
    fn serde_pickle_agrees_both_ways(tree in trees(), protocol in 2..=5u8) {
        let ours = Encoder::new().protocol(protocol).to_vec(&tree).unwrap();
        prop_assert_eq!(&serde_pickle::from_slice::<Tree>(&ours, Default::default()).unwrap(), &tree);
        let theirs = serde_pickle::to_vec(&tree, Default::default()).unwrap();
        prop_assert_eq!(pickle::from_slice::<Tree>(&theirs).unwrap(), tree);
    }

    #[cfg(feature = "serde-pickle-1")]
    #[test]
    fn value_converts_to_and_from_serde_pickles(tree in trees()) {
        let bytes = pickle::to_vec(&(tree, u128::MAX)).unwrap();
        let theirs = serde_pickle::value_from_slice(&bytes, Default::default()).unwrap();
        prop_assert_eq!(&serde_pickle::Value::try_from(pickle::from_slice::<Value>(&bytes).unwrap()).unwrap(), &theirs);
        prop_assert_eq!(serde_pickle::Value::try_from(Value::from(theirs.clone())).unwrap(), theirs);
    }

    #[test]
    fn every_truncated_prefix_is_an_error(tree in trees(), protocol in 2..=5u8) {
        let bytes = Encoder::new().protocol(protocol).to_vec(&tree).unwrap();
        for len in (0..bytes.len()).step_by(1 + bytes.len() / 200) {
            let error = pickle::from_slice::<Tree>(&bytes[..len]).unwrap_err();
            prop_assert_eq!(error.kind(), ErrorKind::Truncated);
            prop_assert!(error.offset().unwrap() <= len);
        }
        let cut = &bytes[..bytes.len() / 2];
        prop_assert_eq!(pickle::from_reader::<_, Tree>(cut).unwrap_err().kind(), ErrorKind::Truncated);
    }

    #[test]
    fn damage_gives_a_value_or_an_error_with_an_offset(tree in trees(), flips in vec(any::<(usize, u8)>(), 1..4)) {
        let tensor = Tensor::from_slice(&[1u16, 2, 3, 4], &[2, 2]).unwrap();
        let mut bytes = pickle::to_vec(&(tensor, tree)).unwrap();
        for (at, byte) in flips {
            let len = bytes.len();
            bytes[at % len] = byte;
        }
        match pickle::from_slice::<(Tensor, Tree)>(&bytes) {
            Ok((tensor, _)) => prop_assert_eq!(&tensor.contiguous().unwrap(), &tensor),
            Err(error) => prop_assert!(error.offset().is_some_and(|offset| offset <= bytes.len()), "{error}"),
        }
    }
}

#[test]
fn cpython_reads_ours_and_we_read_its_own_in_every_protocol() {
    let mut runner = TestRunner::new(seeded(1));
    let trees: Vec<Tree> =
        (0..300).map(|_| trees().new_tree(&mut runner).unwrap().current()).collect();
    let script =
        "value = pickle.loads(data)\nfor protocol in range(6): out(pickle.dumps(value, protocol))";
    for protocol in 2..=5 {
        let answer = python(script, &Encoder::new().protocol(protocol).to_vec(&trees).unwrap());
        let read: Vec<Vec<Tree>> = Decoder::new().stream(&answer[..]).map(Result::unwrap).collect();
        assert!(read == vec![trees.clone(); 6]);
    }
}
