//! Any bytes give a value or an error, and every way of reading them agrees.

#![no_main]

use std::collections::BTreeMap;

use pickling_queue::Tensor;
use pickling_queue::pickle::{self, Buffer, Decoder, Encoder, ErrorKind, Value};
use serde::Deserialize;

#[derive(Deserialize, Debug)]
#[allow(dead_code, reason = "it is compared as printed, since NaN differs from itself")]
enum Shape {
    Unit,
    Pair(i64, Option<Box<Shape>>),
    Wide(bool, u8, f64, String),
    List(Vec<Shape>),
    Map(BTreeMap<u16, Shape>),
    Record { id: Option<Option<u128>>, name: char },
    Array(Tensor),
    Flat(#[serde(with = "pickling_queue::buffer")] Vec<i16>),
    Narrow(f32),
    Time(std::time::SystemTime, std::time::Duration),
}

/// serde reads this before it knows the type.
#[derive(Deserialize)]
#[serde(untagged)]
#[allow(dead_code, reason = "only reading it is tried")]
enum Loose {
    Number(f32),
    Text(String),
    Array(Tensor),
    Items(Vec<Loose>),
    Fields(BTreeMap<String, Loose>),
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let buffers = [Buffer::from(vec![1; 24]), Buffer::from(Vec::new())];
    let decoder = Decoder::new().buffers(&buffers).max_expansion(1 << 20);

    let value = decoder.from_slice::<Value>(input);
    assert_eq!(value.as_ref().ok(), decoder.from_reader::<_, Value>(input).as_ref().ok());
    match value {
        Err(error) => assert!(error.offset().is_some_and(|offset| offset <= input.len())),
        Ok(value) => {
            for protocol in [2, 5] {
                match Encoder::new().protocol(protocol).to_vec(&value) {
                    Ok(again) => match pickle::from_slice::<Value>(&again) {
                        Ok(read) => assert!(protocol == 2 || read == value),
                        Err(error) => assert_eq!(error.kind(), ErrorKind::Limit, "{error}"),
                    },
                    Err(error) => assert_ne!(error.kind(), ErrorKind::Damaged),
                }
            }
        }
    }

    if let Ok(tensor) = decoder.from_slice::<Tensor>(input)
        && tensor.len() < 1 << 12
    {
        assert_eq!(tensor.contiguous().unwrap(), tensor);
    }

    drop((decoder.from_slice::<Loose>(input), decoder.from_slice::<Vec<Vec<String>>>(input)));

    // Only protocols 4 and 5 take the shortcut for plain data, and it must change nothing.
    let [shortcut, tape] = [5, 3].map(|protocol| {
        format!("{:?}", decoder.from_slice::<Shape>(&[&[0x80, protocol], input].concat()))
    });
    assert_eq!(shortcut, tape);
});
