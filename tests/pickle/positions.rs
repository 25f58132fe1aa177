//! A Python value reads the same wherever in a type it stands, or is an error that names its field.
//!
//! Python makes each value along with the JSON that it means, and serde_json reads that.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use pickling_queue::{Tensor, pickle};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use crate::common::python;

const MAKER: &str = include_str!("positions.py");

#[derive(Deserialize)]
struct Case {
    text: String,
    /// What it means to a type that goes by names, to one that goes by order, and to strings.
    by_name: Option<String>,
    in_order: Option<String>,
    as_text: Option<String>,
    /// For each of the positions.
    pickles: Vec<ByteBuf>,
}

#[derive(Deserialize)]
struct Field<T> {
    place: T,
}

#[derive(Deserialize)]
struct Flattened<T> {
    #[serde(flatten)]
    rest: Field<T>,
}

/// serde turns any error in this into `None`.
#[derive(Deserialize)]
#[serde(bound = "T: DeserializeOwned")]
struct Optional<T> {
    #[serde(flatten)]
    rest: Option<Field<T>>,
}

#[derive(Deserialize)]
enum External<T> {
    Kind { place: T },
}

#[derive(Deserialize)]
#[serde(tag = "tag")]
enum Internal<T> {
    Kind { place: T },
}

#[derive(Deserialize)]
#[serde(tag = "tag", content = "place")]
enum Adjacent<T> {
    Kind(T),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Untagged<T> {
    Kind { place: T },
}

/// In the order in which Python has wrapped the value.
fn in_each_position<T: DeserializeOwned>(pickles: &[ByteBuf]) -> [Result<T, pickle::Error>; 6] {
    [
        pickle::from_slice(&pickles[0]).map(|Field { place }| place),
        pickle::from_slice(&pickles[0]).map(|Flattened { rest }| rest.place),
        pickle::from_slice(&pickles[0]).map(|Untagged::Kind { place }| place),
        pickle::from_slice(&pickles[1]).map(|External::Kind { place }| place),
        pickle::from_slice(&pickles[2]).map(|Internal::Kind { place }| place),
        pickle::from_slice(&pickles[2]).map(|Adjacent::Kind(place)| place),
    ]
}

#[derive(Clone, Copy)]
enum Goes {
    ByName,
    InOrder,
    AsText,
}

fn check<T: DeserializeOwned + PartialEq + Debug>(cases: &[Case], goes: Goes) {
    let mut read_everywhere = 0;
    for Case { text, by_name, in_order, as_text, pickles } in cases {
        let meaning = match goes {
            Goes::ByName => by_name,
            Goes::InOrder => in_order,
            Goes::AsText => as_text,
        };
        let meant = meaning.as_ref().and_then(|json| serde_json::from_str::<T>(json).ok());
        // serde_json narrows a float with no error, and no value here is infinite.
        let meant = meant.filter(|it| !format!("{it:?}").contains("inf"));
        let (outcomes, kind) = (in_each_position::<T>(pickles), std::any::type_name::<T>());
        let is_read_as_a_field = outcomes[0].is_ok();
        read_everywhere += usize::from(outcomes.iter().all(Result::is_ok));
        if is_read_as_a_field && let Ok(Optional::<T> { rest }) = pickle::from_slice(&pickles[0]) {
            assert_eq!(rest.map(|it| it.place), meant, "{text} as a flattened Option of {kind}");
        }
        for (position, outcome) in outcomes.into_iter().enumerate() {
            let is_right = match &outcome {
                Ok(value) => Some(value) == meant.as_ref(),
                Err(error) => !is_read_as_a_field || error.to_string().contains("[\"place\"]"),
            };
            assert!(
                is_right,
                "{text} as {kind} in position {position}: {outcome:?}, not {meant:?}"
            );
        }
    }
    assert!(read_everywhere >= 5, "only {read_everywhere} of {}", std::any::type_name::<T>());
}

/// Any map at all fills it, so it shows a value that reads as empty.
#[derive(Deserialize, PartialEq, Debug)]
struct Size<T> {
    width: Option<T>,
    height: Option<T>,
}

#[derive(Deserialize, PartialEq, Debug)]
#[serde(untagged)]
enum Setting {
    Count(i64),
    Rate(f64),
    Name(String),
    Size(Size<f64>),
}

#[test]
fn generated_values_are_read_rightly_or_refused_in_each_position() {
    let notes = concat!(env!("CARGO_MANIFEST_DIR"), "/python/pickling_queue/_pickling/notes.py");
    let cases: Vec<Case> = pickle::from_slice(&python(MAKER, notes.as_bytes())).unwrap();
    check::<u8>(&cases, Goes::InOrder);
    check::<f32>(&cases, Goes::InOrder);
    check::<Option<String>>(&cases, Goes::AsText);
    check::<Vec<u8>>(&cases, Goes::InOrder);
    check::<Vec<f32>>(&cases, Goes::InOrder);
    check::<Vec<String>>(&cases, Goes::AsText);
    check::<(f64, f64)>(&cases, Goes::InOrder);
    check::<Duration>(&cases, Goes::ByName);
    check::<Size<f32>>(&cases, Goes::ByName);
    check::<Size<Setting>>(&cases, Goes::ByName);
    check::<Setting>(&cases, Goes::ByName);
    check::<BTreeMap<String, f64>>(&cases, Goes::ByName);
}

#[test]
fn a_flattened_option_does_not_drop_a_scalar_that_a_tensor_would_read() {
    for scalar in ["float32(0.5)", "int64(-1)", "uint8(1)", "bool_(True)", "array(2.0)"] {
        let maker = format!("import numpy; out(pickle.dumps({{'place': numpy.{scalar}}}))");
        let pickled = python(&maker, b"");
        assert!(pickle::from_slice::<Field<Tensor>>(&pickled).unwrap().place.shape().is_empty());
        match pickle::from_slice::<Optional<Tensor>>(&pickled) {
            Ok(read) => assert!(read.rest.is_some(), "{scalar} was dropped"),
            Err(error) => assert!(error.to_string().contains("[\"place\"]"), "{error}"),
        }
    }
}
