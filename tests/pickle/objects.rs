//! Python's objects that stand for plain values, and those that do not.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Utc};
use pickling_queue::Tensor;
use pickling_queue::pickle::{self, ErrorKind};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::common::assert_mentions;
use crate::cpython::pickles;

const START: &str = "
import collections, datetime, decimal, enum, fractions, pathlib, uuid, zoneinfo, numpy as np
Point = collections.namedtuple('Point', 'x y')
class Count(int): pass
class Colour(enum.Enum): DARK_RED = 'dark_red'; BLUE = 2; GREEN = 3
";

fn read<T: DeserializeOwned>(value: &str) -> Vec<Result<T, pickle::Error>> {
    pickles(&format!("{START}value = {value}")).iter().map(|it| pickle::from_slice(it)).collect()
}

#[track_caller]
fn reads_as<T: DeserializeOwned + PartialEq + Debug>(value: &str, expected: T) {
    read::<T>(value).into_iter().for_each(|found| assert_eq!(found.unwrap(), expected));
}

#[track_caller]
fn is_refused<T: DeserializeOwned + Debug>(value: &str, words: &[&str]) {
    read::<T>(value).into_iter().for_each(|found| assert_mentions(found.unwrap_err(), words));
}

#[test]
fn a_range_is_its_numbers_within_the_limit() {
    reads_as("range(50000)", Vec::from_iter(0..50_000usize));
    reads_as(
        "[range(9, -4, -4), range(3, 3), range(5, 0), range(0, 1, 9)]",
        vec![vec![9, 5, 1, -3], vec![], vec![], vec![0]],
    );
    reads_as("range(3)", (0, 1, 2));
    for outcome in read::<Vec<u64>>("range(10**18)") {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Limit);
    }
}

#[test]
fn only_a_named_tuple_is_a_sequence_of_its_arguments() {
    reads_as("(Point(1, 2), Point(3, 4))", ((1, 2), vec![3, 4]));
    is_refused::<Vec<i64>>("fractions.Fraction(1, 3)", &["fractions.Fraction"]);
    is_refused::<Vec<i64>>("datetime.timedelta(1)", &["datetime.timedelta"]);
    is_refused::<Vec<Option<i64>>>("slice(3)", &["builtins.slice"]);
    is_refused::<Vec<f64>>("1j", &["complex"]);
    is_refused::<Vec<String>>("pathlib.Path('a/b')", &["Path"]);
    is_refused::<Vec<i64>>("Count(3)", &["object `"]);
}

#[test]
fn numpys_scalars_and_arrays_are_numbers_strings_and_vectors() {
    let scalars = "(np.uint64(2**64 - 1), np.int8(-3), np.float16(0.1), np.bool_(True), np.array(2.5, '>f4'), np.str_('é😀'), np.str_(''))";
    reads_as(
        scalars,
        (u64::MAX, -3i32, 0.0999755859375f64, true, 2.5f32, "é😀".to_string(), String::new()),
    );
    reads_as("np.arange(6).astype('>i2')[::-2]", vec![5u8, 3, 1]);
    reads_as("np.arange(4.0).reshape(2, 2).T", vec![[0.0, 2.0], [1.0, 3.0]]);
    reads_as(
        "[np.array(['a', 'bcd'], kind) for kind in ('U3', '>U3', 'S3', 'O')]",
        vec![vec!["a".to_string(), "bcd".into()]; 4],
    );
    reads_as("{np.int64(7): np.array([], 'f4')}", BTreeMap::from([(7, Vec::<f32>::new())]));
    let row = Tensor::from_slice(&[1.0], &[1]).unwrap();
    reads_as("list(zip(np.ones((2, 1)), np.arange(2)))", vec![(row.clone(), 0i64), (row, 1)]);

    is_refused::<u8>("np.int64(256)", &["256", "u8"]);
    is_refused::<i64>("np.float32(1.5)", &["1.5"]);
    is_refused::<i64>("np.ones(1, 'i8')", &["a NumPy array of shape [1]"]);
    is_refused::<Vec<f64>>("np.ones(1, 'c8')", &["complex"]);
    is_refused::<Vec<Vec<u8>>>("np.ones((10**12, 0))", &["limit"]);
}

#[derive(Deserialize, PartialEq, Debug)]
enum Colour {
    DarkRed,
    #[serde(alias = "2")]
    Blue,
}

#[test]
fn paths_and_members_of_enums_are_what_they_are_in_rust() {
    reads_as(
        "[pathlib.Path('/a/b'), pathlib.PurePosixPath('c'), pathlib.Path()]",
        ["/a/b", "c", "."].map(PathBuf::from),
    );
    reads_as("[Colour.DARK_RED, Colour.BLUE]", [Colour::DarkRed, Colour::Blue]);
    assert!(read::<Colour>("Colour.GREEN").iter().all(Result::is_err));
    // One release of Python pickles a member by its name, and the others by its value.
    let by_name = b"c__builtin__\ngetattr\n(cm\nColour\nVDARK_RED\ntR.";
    assert_eq!(pickle::from_slice::<Colour>(by_name).unwrap(), Colour::DarkRed);
    assert_eq!(pickle::from_slice::<Colour>(b"cm\nColour\n(I2\ntR.").unwrap(), Colour::Blue);
    assert_mentions(
        pickle::from_slice::<Colour>(b"cm\nColour\n(I0\ntR.").unwrap_err(),
        &["m.Colour", "alias"],
    );
}

#[test]
fn a_type_error_says_where_it_is_in_the_users_words() {
    type Split = BTreeMap<String, Vec<BTreeMap<u8, bool>>>;
    let words = [r#"value["train"][1][7]"#, "a NumPy array", "a boolean"];
    is_refused::<Split>("{'train': [{}, {7: np.ones(2)}]}", &words);
    is_refused::<Vec<Tensor>>("[np.ones(1), np.array(['a'])]", &["value[1] ", "dtype"]);
}

#[derive(Deserialize, PartialEq, Debug)]
struct Place {
    y: Option<i32>,
    x: Option<i32>,
}

#[test]
fn fields_with_no_names_fill_no_struct() {
    #[derive(Deserialize, PartialEq, Debug)]
    #[serde(tag = "t", content = "c")]
    enum Adjacent {
        Place { x: Option<i32> },
    }

    is_refused::<Place>("Point(1, 2)", &["__main__.Point", "a tuple or a tuple struct"]);
    is_refused::<Place>("collections.UserDict(x=1)", &["UserDict`"]);
    is_refused::<Adjacent>("{'t': 'Place', 'c': Point(1, 2)}", &["__main__.Point"]);
}

#[test]
fn a_model_of_pydantics_is_its_fields() {
    let model = "None
import pydantic
class Model(pydantic.BaseModel, extra='allow'): x: int
value = Model(x=1, y=2)";
    reads_as(model, Place { x: Some(1), y: Some(2) });
    is_refused::<Place>(
        "None\nimport pydantic\nvalue = pydantic.RootModel({'x': 1})",
        &["RootModel"],
    );
}

#[test]
fn times_are_those_of_the_standard_library_and_of_chrono() {
    let moments = "[datetime.datetime(*it, tzinfo=zone) for it in [(2024, 2, 29, 23, 59, 58, 7), (2100, 3, 1), (1970, 1, 2)]
        for zone in (datetime.UTC, zoneinfo.ZoneInfo('UTC'), datetime.timezone(datetime.timedelta(minutes=-210)))]";
    let micros =
        "[(it - datetime.datetime.fromtimestamp(0, datetime.UTC)) // it.resolution for it in";
    let micros: Vec<u64> = read(&format!("{micros} {moments}]")).pop().unwrap().unwrap();
    let expected = micros.iter().map(|&it| SystemTime::UNIX_EPOCH + Duration::from_micros(it));
    reads_as(moments, Vec::from_iter(expected));
    let expected = micros.iter().map(|&it| DateTime::from_timestamp_micros(it as i64).unwrap());
    reads_as(moments, Vec::from_iter(expected));

    let (date, time) =
        (NaiveDate::from_ymd_opt(1, 12, 3), NaiveTime::from_hms_milli_opt(4, 5, 6, 70));
    let (date, time) = (date.unwrap(), time.unwrap());
    reads_as(
        "(d := datetime.datetime(1, 12, 3, 4, 5, 6, 70000, fold=1)), d.date(), d.time()",
        (NaiveDateTime::new(date, time), date, time),
    );
    reads_as(
        "datetime.timedelta(2, 3.5), datetime.timedelta(0, -0.25), datetime.timedelta(0, -0.25)",
        (
            Duration::from_millis(172_803_500),
            TimeDelta::milliseconds(-250),
            "-PT0.250000S".to_string(),
        ),
    );
    let paris = "datetime.datetime(2026, 10, 25, 2, 30, tzinfo=zoneinfo.ZoneInfo('Europe/Paris'))";
    reads_as(paris, "2026-10-25T02:30:00[Europe/Paris]".to_string());
    is_refused::<DateTime<Utc>>(paris, &["datetime.datetime", "[Europe/Paris]"]);
    is_refused::<DateTime<Utc>>("datetime.datetime(2026, 1, 1)", &["2026-01-01T00:00:00"]);
    is_refused::<SystemTime>("datetime.datetime(2026, 1, 1)", &["datetime.datetime"]);
    is_refused::<Duration>("datetime.timedelta(-1)", &["-86400"]);
}

#[test]
fn uuids_and_decimals_are_those_of_their_crates() {
    let ids = [5, u128::MAX - 0xabc].map(uuid::Uuid::from_u128);
    reads_as("[uuid.UUID(int=5), uuid.UUID(int=2**128 - 1 - 0xabc)]", ids);
    let exact = rust_decimal::Decimal::new(-1234, 2);
    reads_as("[decimal.Decimal('-12.34')] * 3", (exact, -12.34, "-12.34".to_string()));
    is_refused::<f32>("decimal.Decimal('1e39')", &["too large for an f32"]);
    is_refused::<f64>("decimal.Decimal('1e999')", &["1E+999"]);
}

#[test]
fn a_float_that_an_f32_cannot_hold_is_an_error_that_names_it() {
    #[derive(Deserialize, PartialEq, Debug)]
    #[serde(tag = "t")]
    enum Tagged {
        Both { wide: f64, narrow: f32 },
    }

    reads_as("[3.4028235e38, float('-inf')]", [f32::MAX, f32::NEG_INFINITY]);
    is_refused::<Vec<f32>>("[1.0, -3.4028236e38]", &["too large for an f32", "value[1]"]);
    let expected = Tagged::Both { wide: 1e300, narrow: 0.5 };
    reads_as("{'t': 'Both', 'wide': 1e300, 'narrow': 0.5}", expected);
    is_refused::<Tagged>("{'t': 'Both', 'wide': 0.5, 'narrow': 1e300}", &["f32", "[\"narrow\"]"]);
}

#[test]
fn the_buffer_attribute_reads_one_axis_of_its_own_dtype() {
    #[derive(Deserialize, PartialEq, Debug)]
    struct Block<T: pickling_queue::tensor::Element>(
        #[serde(with = "pickling_queue::buffer")] Vec<T>,
    );

    reads_as("np.arange(6, dtype='u1')[::2], b'a'", (Block(vec![0u8, 2, 4]), Block(vec![97u8])));
    is_refused::<Block<u8>>("uuid.UUID(int=1)", &["uuid.UUID"]);
    is_refused::<Block<u8>>("np.ones(2, 'i1')", &["int8"]);
    is_refused::<Block<u8>>("np.ones((2, 3), 'u1')", &["one axis", "[2, 3]"]);
    is_refused::<Block<f32>>("np.ones((), 'f4')", &["one axis"]);
}

#[test]
fn arrays_of_strings_are_read_in_any_layout() {
    let rows = [["a", "dd"], ["bb", ""], ["c", "é"]].map(|row| row.map(String::from));
    reads_as("np.array([['a', 'bb', 'c'], ['dd', '', 'é']]).T", rows);
    reads_as("np.array(['a', 'bb'], np.dtypes.StringDType())", ["a", "bb"].map(String::from));
}

#[test]
fn under_a_tag_arrays_are_tensors_or_else_numbers() {
    #[derive(Deserialize, PartialEq, Debug)]
    #[serde(tag = "t")]
    enum Step {
        Plain {
            loss: f32,
            row: Vec<u8>,
        },
        Blocks {
            loss: Tensor,
            #[serde(with = "pickling_queue::buffer")]
            row: Vec<u8>,
        },
        Mixed {
            loss: f32,
            row: Tensor,
        },
        Bare,
    }

    #[derive(Deserialize, PartialEq, Debug)]
    #[serde(untagged)]
    enum Loose {
        Number(f32),
        Row { row: Vec<u8> },
        Tensor(Tensor),
        Other {},
    }

    let step = |tag| format!("dict(t='{tag}', loss=np.array(0.5), row=np.ones(2, 'u1'))");
    let loss = Tensor::from_slice(&[0.5], &[]).unwrap();
    reads_as(&step("Plain"), Step::Plain { loss: 0.5, row: vec![1, 1] });
    reads_as(&step("Blocks"), Step::Blocks { loss: loss.clone(), row: vec![1, 1] });
    reads_as(&step("Bare"), Step::Bare);
    is_refused::<Step>(&step("Mixed"), &["[\"loss\"] (a NumPy array)"]);
    reads_as(&step("any"), Loose::Row { row: vec![1, 1] });
    reads_as("np.float32(0.5), np.array(0.5)", (Loose::Number(0.5), Loose::Tensor(loss)));
    is_refused::<Loose>("decimal.Decimal(1)", &["decimal.Decimal"]);
    is_refused::<Loose>("dict(row=Point(1, 2))", &["[\"row\"] (object `__main__.Point`)"]);
}
