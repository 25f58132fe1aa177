//! Each kind of bad pickle gets an error that names the cause and the place.

use pickling_queue::Tensor;
use pickling_queue::pickle::{self, Decoder, Encoder, ErrorKind, MAX_DEPTH, Value};
use serde::{Deserialize, Serialize};

use crate::common::{assert_mentions, python};
use crate::cpython::pickles;

#[test]
fn damage_is_named_with_its_offset() {
    use ErrorKind::{Damaged, Data, Truncated};
    let cases: &[(&[u8], ErrorKind, usize, &str)] = &[
        (b"", Truncated, 0, "ends too soon"),
        (b"\x80\x05](K\x01", Truncated, 6, "ends too soon"),
        (b"I12", Truncated, 0, "line has no end"),
        (
            b"N\x8e\xff\xff\xff\xff\xff\xff\xff\xffab.",
            Truncated,
            1,
            "18446744073709551615 bytes is more than the 3",
        ),
        (b"\x80\x04\x95\xff\0\0\0\0\0\0\0N.", Truncated, 2, "255 bytes"),
        (b"\x80\x06N.", Damaged, 0, "no protocol 6"),
        (b"N\xff.", Damaged, 1, "0xff is not an opcode"),
        (b"K\x01\x86.", Damaged, 2, "TUPLE2 finds too few"),
        (b"K\x01(\x85.", Damaged, 3, "TUPLE1 finds too few"),
        (b"]K\x01e.", Damaged, 3, "APPENDS has no MARK"),
        (b"}(K\x01u.", Damaged, 4, "key without a value"),
        (b")K\x01a.", Damaged, 3, "wrong kind of value"),
        (b"h\x05.", Damaged, 0, "memo entry 5"),
        (b"K\x01)R.", Damaged, 3, "cannot be called"),
        (b"]Nb.", Damaged, 2, "other than an object"),
        (b"Iabc\n.", Damaged, 0, "\"abc\" is not a number"),
        (b"Sabc\n.", Damaged, 0, "not in quotes"),
        (b"V\\u12\n.", Damaged, 0, "4 hexadecimal digits"),
        (b"N\x8c\x01\xff\x86.", Damaged, 1, "not UTF-8"),
        (b"NN.", Damaged, 2, "before the value is complete"),
        (b"N.\nN.", Damaged, 3, "more bytes follow"),
        (b"\x82\x01.", Data, 0, "extension code"),
    ];
    for &(bytes, kind, offset, words) in cases {
        for error in
            [pickle::from_slice::<Value>(bytes), pickle::from_reader(bytes)].map(Result::unwrap_err)
        {
            assert_eq!((error.kind(), error.offset()), (kind, Some(offset)), "{error}");
            assert_mentions(error, &[words, &format!("byte {offset}")]);
        }
    }
}

#[test]
fn every_prefix_of_pythons_pickles_is_truncated() {
    for bytes in
        pickles("import datetime\nvalue = [{'a': {1}}, b'xy', 2.5, 10**30, datetime.date.min, 'é']")
    {
        for len in 0..bytes.len() {
            assert_eq!(
                pickle::from_slice::<Value>(&bytes[..len]).unwrap_err().kind(),
                ErrorKind::Truncated
            );
        }
    }
}

#[test]
fn wrong_type_points_at_the_value() {
    #[derive(Deserialize, Debug, PartialEq)]
    struct Job {
        id: u8,
    }
    let error = pickle::from_slice::<Vec<Job>>(b"](}\x8c\x02idM\x00\x01se.").unwrap_err();
    assert_eq!((error.kind(), error.offset()), (ErrorKind::Data, Some(7)));
    assert_mentions(error, &["256", "u8"]);
    assert_mentions(pickle::from_slice::<Job>(b"}.").unwrap_err(), &["missing field `id`"]);
    assert_mentions(pickle::from_slice::<Job>(b"].").unwrap_err(), &["list", "struct Job"]);
    assert_mentions(pickle::from_slice::<(u8,)>(b"K\x01K\x02\x86.").unwrap_err(), &["length 2"]);
}

fn nested(depth: usize) -> Vec<u8> {
    [vec![b']'; depth], vec![b'a'; depth - 1], vec![b'.']].concat()
}

#[test]
fn nesting_works_up_to_the_limit_and_no_further() {
    #[derive(Serialize, Deserialize)]
    struct Nest(Vec<Nest>);

    let (deepest, too_deep) = (nested(MAX_DEPTH), nested(MAX_DEPTH + 1));
    let nest: Nest = pickle::from_slice(&deepest).unwrap();
    let value: Value = pickle::from_slice(&deepest).unwrap();
    assert_eq!(pickle::to_value(&nest).unwrap(), value);
    assert_eq!(format!("{value:?}"), serde_json::to_string(&value).unwrap());
    pickle::from_value::<serde_json::Value>(value.clone()).unwrap();

    for error in [
        pickle::from_slice::<Nest>(&too_deep).err(),
        pickle::from_slice::<Value>(&too_deep).err(),
        pickle::from_slice::<Value>(&nested(1_000_000)).err(),
        pickle::from_slice::<serde_json::Value>(b"]q\x00h\x00a.").err(),
        pickle::to_vec(&Nest(vec![nest])).err(),
        pickle::to_vec(&Value::list([value])).err(),
    ] {
        assert_eq!(error.as_ref().unwrap().kind(), ErrorKind::Limit);
        assert_mentions(error.unwrap(), &["512 levels"]);
    }
    assert_eq!(pickle::from_slice::<Value>(&too_deep).unwrap_err().offset(), Some(MAX_DEPTH));
}

#[test]
fn a_type_of_nothing_but_wrappers_is_an_error() {
    #[derive(Deserialize, Debug, PartialEq)]
    struct Endless(Option<Box<Endless>>);
    assert_mentions(pickle::from_slice::<Endless>(b"K\x01.").unwrap_err(), &["without end"]);
}

#[test]
fn references_that_expand_without_bound_are_an_error_except_in_a_value() {
    for script in [
        "value = []\nfor _ in range(60): value = [value, value]",
        "value = ['x' * 100_000] * 100_000",
        "value = [list(range(100_000))] * 10_000",
    ] {
        let bytes = python(&format!("{script}\nout(pickle.dumps(value))"), &[]);
        let error = pickle::from_slice::<serde_json::Value>(&bytes).unwrap_err();
        assert!(error.kind() == ErrorKind::Limit && error.offset().is_some());
        assert_mentions(error, &["shared references", "max_expansion"]);

        let value: Value = pickle::from_slice(&bytes).unwrap();
        let again = pickle::to_vec(&value).unwrap();
        assert!(
            again.len() < 2 * bytes.len() && pickle::from_slice::<Value>(&again).unwrap() == value
        );
    }
}

#[test]
fn the_limit_on_expansion_lies_above_real_use_and_can_be_moved() {
    let bytes = python("out(pickle.dumps([[0] * 1000] * 1000))", &[]);
    assert_eq!(pickle::from_slice::<Vec<Vec<u8>>>(&bytes).unwrap(), vec![vec![0; 1000]; 1000]);
    let strict = Decoder::new().max_expansion(1 << 20).from_slice::<Vec<Vec<u8>>>(&bytes);
    assert_eq!(strict.unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn calls_that_convert_one_argument_over_and_over_are_an_error() {
    let text =
        [&b"c_codecs\nencode\nq\x00X\0\0\x01\0"[..], &[b'x'; 1 << 16], b"\x8c\x06latin1\x86q\x01"]
            .concat();
    let list = [&b"cbuiltins\nset\nq\x00]("[..], &[b'N'; 1 << 16], b"e\x85q\x01"].concat();
    for start in [text, list] {
        let bytes = [start, b"h\x00h\x01R".repeat(10_000)].concat();
        assert_eq!(pickle::from_slice::<Value>(&bytes).unwrap_err().kind(), ErrorKind::Limit);
    }
    let digits = format!("L{}L\n.", "9".repeat(4301));
    assert_mentions(pickle::from_slice::<Value>(digits.as_bytes()).unwrap_err(), &["4300 digits"]);
}

#[test]
fn a_huge_memo_index_costs_nothing() {
    assert_eq!(
        pickle::from_slice::<(u8, u8)>(b"K\x07r\xff\xff\xff\xffj\xff\xff\xff\xff\x86.").unwrap(),
        (7, 7)
    );
}

#[test]
fn tensors_that_do_not_fit_their_storage_are_errors() {
    fn array(shape: &[u64], dtype: &str, offset: u64, strides: &[i64]) -> Vec<u8> {
        let (shape, strides) = (Value::tuple(shape.to_vec()), Value::tuple(strides.to_vec()));
        let args = [shape, dtype.into(), Value::bytes([2; 8]), offset.into(), strides];
        pickle::to_vec(&Value::object("numpy.ndarray", args, None)).unwrap()
    }
    #[derive(Deserialize, Debug, PartialEq)]
    struct Flat(#[serde(with = "pickling_queue::buffer")] Vec<f32>);

    for (bytes, words) in [
        (array(&[3], "<f4", 0, &[4]), "reaches past a storage of 2"),
        (array(&[2], "<f4", 4, &[4]), "reaches past"),
        (array(&[2], "<f4", 0, &[-4]), "reaches past"),
        (array(&[2, 2], "|u1", u64::MAX, &[i64::MAX, i64::MIN]), "reaches past"),
        (array(&[1 << 32, 1 << 32], "<f4", 0, &[0, 0]), "overflows"),
        (array(&[0, u64::MAX], "<f4", 0, &[0, 0]), "overflows"),
        (array(&[1; 65], "<f4", 0, &[4; 65]), "64 axes"),
        (array(&[1], "<f4", 0, &[]), "0 strides"),
        (array(&[1], "<f4", 1, &[4]), "whole elements"),
        (array(&[1], "<U2", 0, &[8]), "<U2"),
        (array(&[8], "|b1", 0, &[1]), "only the bytes 0 and 1"),
    ] {
        let error = pickle::from_slice::<Tensor>(&bytes).unwrap_err();
        assert_mentions(error, &[words, "at byte"]);
    }
    let endless = array(&[1 << 40], "<f4", 0, &[0]);
    assert_eq!(pickle::from_slice::<Tensor>(&endless).unwrap().len(), 1 << 40);
    assert_mentions(pickle::from_slice::<Flat>(&endless).unwrap_err(), &["expand past the limit"]);
    assert_mentions(
        pickle::from_slice::<Flat>(&array(&[1], "<i4", 0, &[4])).unwrap_err(),
        &["int32, not float32"],
    );
}

#[test]
fn protocols_outside_2_to_5_are_not_written() {
    assert_mentions(Encoder::new().protocol(1).to_vec(&0).unwrap_err(), &["protocol 1", "2 to 5"]);
    assert_mentions(
        Encoder::new().protocol(4).to_vec_with_buffers(&0, 1).unwrap_err(),
        &["need protocol 5"],
    );
}
