//! The digest is a stored format.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use pickling_queue::fingerprint::Canonical;
use pickling_queue::pickle::{self, Value};
use pickling_queue::{Tensor, fingerprint};

use crate::common::python;

/// The package's tests check the same file.
#[test]
fn the_vectors_hold() {
    let vectors = include_str!("vectors.txt");
    let script = "
import collections, pickle, numpy as np
out(pickle.dumps([eval(line[65:]) for line in data.decode().splitlines()], 4))";
    let values: Value = pickle::from_slice(&python(script, vectors.as_bytes())).unwrap();
    assert!(values.items().len() > 10);
    for (value, line) in values.items().zip(vectors.lines()) {
        assert_eq!(fingerprint(&value).unwrap().to_string(), line[..64], "{line}");
    }
}

#[test]
fn it_is_the_hash_of_the_summary_that_the_manual_describes() {
    let summary = b"{\x04s\x01a[\x02i\x01\x01N\x00s\x01b?\x01\x01";
    let value =
        Value::dict([("b", Value::from(true)), ("a", Value::list([1.into(), Value::none()]))]);
    let digest = blake3::derive_key("pickling-queue fingerprint 1", summary);
    assert_eq!(fingerprint(&value).unwrap().as_bytes(), &digest);
}

#[test]
fn rusts_own_types_have_pythons_digests() {
    #[derive(serde::Serialize)]
    struct Job {
        tags: HashSet<&'static str>,
        id: u8,
    }
    let matrix = Tensor::from_slice(&[0f32, 3., 1., 4., 2., 5.], &[3, 2]).unwrap();
    for (digest, python) in [
        (
            fingerprint(&Job { tags: ["x", "y", "z"].into(), id: 7 }),
            r#"{"id": 7, "tags": {"x", "y", "z"}}"#,
        ),
        (
            fingerprint(&matrix.permute(&[1, 0]).unwrap()),
            r#"np.arange(6, dtype="f4").reshape(2, 3)"#,
        ),
        (fingerprint(&(u64::MAX, vec![1.5], None::<u8>)), "(2**64 - 1, [1.5], None)"),
    ] {
        let line = format!("{} {python}", digest.unwrap());
        assert!(include_str!("vectors.txt").lines().any(|known| known == line), "{line}");
    }
}

#[test]
fn order_counts_only_on_request() {
    let pairs = || (0..100).map(|n| (n, HashSet::<u32>::from_iter(0..n)));
    let one = HashMap::<_, _>::from_iter(pairs());
    let other = BTreeMap::from_iter(pairs().map(|(n, set)| (n, BTreeSet::from_iter(set))));
    assert_eq!(fingerprint(&one).unwrap(), fingerprint(&other).unwrap());
    let bytes = Canonical::new().to_vec(&one).unwrap();
    assert_eq!(bytes, Canonical::new().to_vec(&other).unwrap());
    assert_eq!(pickle::from_slice::<HashMap<u32, HashSet<u32>>>(&bytes).unwrap(), one);
    let ordered = Canonical::new().keep_order(true);
    assert_ne!(ordered.fingerprint(&one).unwrap(), ordered.fingerprint(&other).unwrap());
}
