//! Public files, against what their own libraries read in them.

use pickling_queue::formats::{ErrorKind, Loader};
use pickling_queue::pickle::{self, Value};
use pickling_queue::{Tensor, load};
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use crate::common::{assert_mentions, public_files};

fn follow(value: Value, key: &Json) -> Value {
    if let Some(place) = key.as_u64() {
        return value.item(place as usize).or_else(|| value.get(place)).unwrap();
    }
    let key = key.as_str().unwrap();
    match serde_json::from_str::<Vec<usize>>(key) {
        // A single struct stands alone.
        Ok(_) if value.items().len() == 0 => value,
        Ok(places) => places.iter().fold(value, |value, &place| value.item(place).unwrap()),
        Err(_) => value.get(key).or_else(|| value.state()?.get(key)).unwrap(),
    }
}

#[test]
#[ignore = "it needs the public files"]
fn each_file_holds_what_its_own_library_finds() {
    let corpus = public_files("corpus");
    let expected: Json =
        serde_json::from_slice(&std::fs::read(corpus.join("expected.json")).unwrap()).unwrap();
    let mut checked = 0;
    for (name, known) in expected["files"].as_object().unwrap() {
        eprintln!("{name}");
        let loaded = load::<Value>(corpus.join(name));
        if ["joblib_0.8", "joblib_0.9", "testhdf5"].iter().any(|old| name.contains(old)) {
            let error = loaded.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert_mentions(error, &[name]);
            continue;
        }
        let (value, known) = (loaded.unwrap(), known.get("from_opcodes").unwrap_or(known));
        if let Some(rows) = known.get("rows") {
            assert_eq!(pickle::from_value::<Json>(value.clone()).unwrap(), *rows);
        }
        let flow = known.get("channels_first").map(std::slice::from_ref);
        let arrays = flow.unwrap_or_else(|| known["arrays"].as_array().unwrap());
        // Text and sparse matrices are no tensors. The package's tests compare those.
        for array in arrays.iter().filter(|a| a.get("text").or(a.get("sparse")).is_none()) {
            let found = array["path"].as_array().unwrap().iter().fold(value.clone(), follow);
            let tensor = pickle::from_value::<Tensor>(found).unwrap().contiguous().unwrap();
            let digest = format!("{:x}", Sha256::digest(tensor.as_bytes().unwrap()));
            let typed = array.get("as_matlab_class").unwrap_or(array);
            assert_eq!(
                json!([tensor.dtype().to_string(), tensor.shape(), digest]),
                json!([typed["dtype"], array["shape"], typed["sha256"]]),
            );
            checked += 1;
        }
    }
    assert!(checked > 200, "{checked}");
}

#[test]
#[ignore = "it needs the public files"]
fn no_cut_or_flipped_byte_makes_it_panic() {
    let corpus = public_files("corpus");
    let loader = Loader::new().max_size(1 << 22);
    for entry in walkdir::WalkDir::new(corpus).min_depth(2) {
        let mut bytes = std::fs::read(entry.unwrap().path()).unwrap();
        for place in (0..bytes.len().min(3000)).step_by(7 + bytes.len() / 200) {
            bytes[place] ^= 0xff;
            for input in [&bytes[..place], &bytes] {
                let error = loader.load_bytes::<Value>(input).err();
                assert_ne!(error.map(|error| error.kind()), Some(ErrorKind::Io));
            }
            bytes[place] ^= 0xff;
        }
    }
}
