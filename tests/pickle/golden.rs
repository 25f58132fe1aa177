//! What is written for each of serde's types. Users store these bytes, so they can never change.

use std::collections::BTreeMap;
use std::fmt::Debug;

use pickling_queue::pickle::{self, Encoder, Persistent};
use pickling_queue::{DType, Tensor};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::common::python;

/// Checks the bytes between the protocol and the stop, that they read back, and what Python sees.
#[track_caller]
fn pinned<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T, body: &[u8], repr: &str) {
    let bytes = pickle::to_vec(&value).unwrap();
    let expected = [b"\x80\x05", body, b"."].concat();
    assert_eq!(bytes.escape_ascii().to_string(), expected.escape_ascii().to_string());
    assert_eq!(pickle::from_slice::<T>(&bytes).unwrap(), value);

    let all: Vec<u8> =
        (2..=5).flat_map(|p| Encoder::new().protocol(p).to_vec(&value).unwrap()).collect();
    let read: Vec<T> = pickle::Decoder::new().stream(&all[..]).collect::<Result<_, _>>().unwrap();
    assert!(read.len() == 4 && read.iter().all(|each| *each == value));
    let script = "import io\nfile = io.BytesIO(data)\nfor _ in range(4): out(repr(pickle.load(file)).encode())";
    assert_eq!(String::from_utf8(python(script, &all)).unwrap(), repr.repeat(4));
}

#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord, Debug)]
struct Point {
    x: i8,
    y: i8,
}

#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord, Debug)]
enum Shape {
    Unit,
    New(u8),
    Pair(u8, u8),
    Named { x: u8 },
}

#[test]
fn scalars() {
    pinned((true, false, ()), b"\x88\x89N\x87", "(True, False, None)");
    pinned((255, 256, 65_536), b"K\xffM\x00\x01J\x00\x00\x01\x00\x87", "(255, 256, 65536)");
    pinned(
        (-1, 1i64 << 31),
        b"J\xff\xff\xff\xff\x8a\x05\x00\x00\x00\x80\x00\x86",
        "(-1, 2147483648)",
    );
    pinned(u64::MAX, b"\x8a\x09\xff\xff\xff\xff\xff\xff\xff\xff\x00", "18446744073709551615");
    pinned(i128::MIN, &[&b"\x8a\x10"[..], &[0; 15], b"\x80"].concat(), &i128::MIN.to_string());
    pinned(u128::MAX, &[&b"\x8a\x11"[..], &[0xff; 16], b"\0"].concat(), &u128::MAX.to_string());
    pinned(1.5f32, b"G\x3f\xf8\0\0\0\0\0\0", "1.5");
    pinned(('é', "hi".to_string()), b"\x8c\x02\xc3\xa9\x8c\x02hi\x86", "('é', 'hi')");
    pinned(
        "x".repeat(256),
        &[&b"X\0\x01\0\0"[..], &[b'x'; 256]].concat(),
        &format!("'{}'", "x".repeat(256)),
    );
    pinned(ByteBuf::from([0, 200]), b"C\x02\x00\xc8", r"b'\x00\xc8'");
}

#[test]
fn structs_tuples_and_collections() {
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    struct Unit;
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    struct Newtype(u8);
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    struct Pair(Unit, Newtype);

    pinned(Point { x: 1, y: 2 }, b"}(\x8c\x01xK\x01\x8c\x01yK\x02u", "{'x': 1, 'y': 2}");
    pinned(Pair(Unit, Newtype(7)), b"NK\x07\x86", "(None, 7)");
    pinned(
        ([0u8; 0], (1,), [1, 2, 3, 4]),
        b")K\x01\x85(K\x01K\x02K\x03K\x04t\x87",
        "((), (1,), (1, 2, 3, 4))",
    );
    pinned(vec![vec![], vec![1]], b"](]](K\x01ee", "[[], [1]]");
    pinned(BTreeMap::from([(1, BTreeMap::<u8, u8>::new())]), b"}(K\x01}u", "{1: {}}");
}

#[test]
fn enums() {
    pinned(Shape::Unit, b"\x8c\x04Unit", "'Unit'");
    pinned(Shape::New(1), b"}\x8c\x03NewK\x01s", "{'New': 1}");
    pinned(Shape::Pair(1, 2), b"}\x8c\x04PairK\x01K\x02\x86s", "{'Pair': (1, 2)}");
    pinned(Shape::Named { x: 1 }, b"}\x8c\x05Named}(\x8c\x01xK\x01us", "{'Named': {'x': 1}}");
}

#[test]
fn options_keep_their_nesting_though_python_sees_none() {
    pinned((None::<u8>, Some(1)), b"NK\x01\x86", "(None, 1)");
    pinned(Some(()), b"N20", "None");
    pinned(
        vec![None, Some(None), Some(Some(None)), Some(Some(Some(1)))],
        b"](NN20N2020K\x01e",
        "[None, None, None, 1]",
    );
}

#[test]
fn keys_are_hashable_in_python() {
    pinned(BTreeMap::from([(vec![1, 2], vec![3])]), b"}(K\x01K\x02\x86](K\x03eu", "{(1, 2): [3]}");
    pinned(
        BTreeMap::from([(Point { x: 1, y: 2 }, 0)]),
        b"}(\x8c\x01xK\x01\x86\x8c\x01yK\x02\x86\x86K\x00u",
        "{(('x', 1), ('y', 2)): 0}",
    );
    pinned(
        BTreeMap::from([(Shape::New(1), 0), (Shape::Named { x: 1 }, 0)]),
        b"}(\x8c\x03NewK\x01\x86K\x00\x8c\x05Named\x8c\x01xK\x01\x86\x85\x86K\x00u",
        "{('New', 1): 0, ('Named', (('x', 1),)): 0}",
    );
}

#[test]
fn buffers_and_tensors() {
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    struct Buffers(
        #[serde(with = "pickling_queue::buffer")] Vec<u8>,
        #[serde(with = "pickling_queue::buffer")] Vec<i16>,
    );

    pinned(
        Buffers(vec![65], vec![1, -1]),
        b"C\x01A\x8c\x05numpy\x8c\x07ndarray\x93(K\x02\x85\x8c\x03<i2C\x04\x01\x00\xff\xffK\x00K\x02\x85tR\x86",
        "(b'A', array([ 1, -1], dtype=int16))",
    );
    pinned(
        Tensor::from_slice(&[1i16, 2, 3, 4], &[2, 2]).unwrap().select(1, 1).unwrap(),
        b"\x8c\x05numpy\x8c\x07ndarray\x93(K\x02\x85\x8c\x03<i2C\x08\x01\x00\x02\x00\x03\x00\x04\x00\x94K\x02K\x04\x85tR",
        "array([2, 4], dtype=int16)",
    );
    pinned(
        Tensor::from_bytes(DType::BF16, &[0x80, 0x3f], &[]).unwrap(),
        b"\x8c\x05numpy\x8c\x07ndarray\x93()](\x8c\x08bfloat16\x8c\x03<u2\x86eC\x02\x80\x3f\x94K\x00)tR",
        "array((16256,), dtype=[('bfloat16', '<u2')])",
    );
}

#[test]
fn tensors_in_other_formats() {
    let tensor = Tensor::from_slice(&[1u8, 2, 3], &[3]).unwrap().slice_by(0, .., -2).unwrap();
    let json = r#"{"dtype":"uint8","shape":[2],"strides":[-2],"offset":2,"data":[1,2,3]}"#;
    assert_eq!(serde_json::to_string(&tensor).unwrap(), json);
    assert_eq!(serde_json::from_str::<Tensor>(json).unwrap().to_vec::<u8>().unwrap(), [3, 1]);
}

#[test]
fn persistent_ids_and_out_of_band_buffers() {
    assert_eq!(pickle::to_vec(&Persistent::new(7)).unwrap(), b"\x80\x05K\x07Q.");
    let value = (pickle::Buffer::from(vec![1, 2]), ByteBuf::from([3, 4]), ByteBuf::from([5]));
    let (bytes, buffers) = Encoder::new().to_vec_with_buffers(&value, 2).unwrap();
    assert_eq!(
        bytes,
        b"\x80\x05\x97\x98\x8c\x08builtins\x8c\x05bytes\x93\x97\x98\x85RC\x01\x05\x87."
    );
    assert_eq!(buffers.iter().map(|buffer| buffer.to_vec()).collect::<Vec<_>>(), [[1, 2], [3, 4]]);
}
