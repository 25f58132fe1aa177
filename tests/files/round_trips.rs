//! What we write, others read, and the reverse.

use std::collections::BTreeMap;

use pickling_queue::formats::{Compression, Format, Loader, Saver};
use pickling_queue::pickle::{Reduced, ReducerSet, Reducers, Value};
use pickling_queue::{PicklingQueue, Tensor, load, save};
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::common::{alone, assert_mentions, filled, python};
use crate::{COMPRESSORS, WRITTEN, saved};

#[derive(Serialize, Deserialize, PartialEq, Debug)]
struct Checkpoint {
    step: u64,
    weights: BTreeMap<String, Tensor>,
}

fn checkpoint() -> Checkpoint {
    let base =
        Tensor::from_slice(&Vec::from_iter((0..6000).map(|n| n as f32)), &[20, 300]).unwrap();
    let weights = [
        ("turned", base.permute(&[1, 0]).unwrap()),
        ("row", base.select(0, 2).unwrap()),
        ("mask", Tensor::from_slice(&[true, false], &[2]).unwrap()),
        ("base", base),
    ];
    Checkpoint { step: u64::MAX, weights: weights.map(|(name, it)| (name.into(), it)).into() }
}

#[test]
fn some_none_comes_back_from_a_file_or_is_refused_by_its_format() {
    type Nested = (Vec<Option<Option<u8>>>, Option<Value>, Tensor);
    let value: Nested =
        (vec![None, Some(None), Some(Some(1))], Some(Value::none()), filled(1, 9999));
    for format in WRITTEN {
        let mut bytes = Vec::new();
        match Saver::new().format(format).save_to(&mut bytes, &value) {
            Ok(()) => assert_eq!(Loader::new().load_bytes::<Nested>(&bytes).unwrap(), value),
            Err(error) => {
                assert!(matches!(format, Format::Torch | Format::TorchTar));
                assert_mentions(error, &["Some(None)"]);
            }
        }
    }
}

#[test]
fn every_format_under_every_compressor_keeps_values_and_ties() {
    for format in WRITTEN {
        for compression in COMPRESSORS {
            let bytes = saved(&checkpoint(), format, compression);
            let loaded: Checkpoint = Loader::new().load_from(&bytes[..]).unwrap();
            assert_eq!(loaded, checkpoint(), "{format:?} {compression:?}");
            assert!(loaded.weights["row"].shares_storage(&loaded.weights["turned"]), "{format:?}");
            assert!(bytes.len() < 36_000, "{format:?} has {} bytes", bytes.len());
        }
    }
}

#[test]
fn torch_and_joblib_read_what_the_extension_asks_for_and_we_read_theirs() {
    let folder = tempfile::tempdir().unwrap();
    let names =
        ["a.pt", "a.tar", "a.pkl", "a.joblib", "a.z", "a.gz", "a.bz2", "a.xz", "a.lzma", "a.lz4"];
    names.iter().for_each(|name| save(folder.path().join(name), &checkpoint()).unwrap());
    let script = r#"
import joblib, pathlib, pickle, torch
for path in list(pathlib.Path(data.decode()).iterdir()):
    load, dump = {
        ".pt": (torch.load, torch.save),
        ".tar": (torch.load, torch.save),
        ".pkl": (lambda path: pickle.loads(path.read_bytes()), lambda it, path: path.write_bytes(pickle.dumps(it))),
    }.get(path.suffix, (joblib.load, joblib.dump))
    value = load(path)
    weights = value["weights"]
    assert torch.is_tensor(weights["row"]) == (dump is torch.save), path
    assert weights["turned"][7, 2] == weights["row"][7] == 607, path
    weights["base"][2, 7] = 607
    dump(value | {"step": 1}, path)
"#;
    python(script, folder.path().as_os_str().as_encoded_bytes());
    for name in names {
        let loaded: Checkpoint = load(folder.path().join(name)).unwrap();
        assert_eq!(loaded, Checkpoint { step: 1, ..checkpoint() }, "{name}");
    }
}

#[test]
fn a_class_stays_inert_unless_the_table_has_it() {
    struct Patterns;
    impl ReducerSet for Patterns {
        fn register(table: &mut Reducers) {
            table.register(
                "re.compile",
                |r: &Regex| Ok((r.to_string(),)),
                |(p,)| Ok(Regex::new(&p)?),
            );
        }
    }
    let value = (Reduced(Regex::new("c.t").unwrap()), filled(1, 3));
    for format in WRITTEN {
        let mut bytes = Vec::new();
        Saver::new().format(format).reducers::<Patterns>().save_to(&mut bytes, &value).unwrap();
        let (inert, _): (Value, Tensor) = Loader::new().load_bytes(&bytes).unwrap();
        assert_eq!((inert.name(), inert.args()), (Some("re.compile"), Some(Value::tuple(["c.t"]))));
        let loader = Loader::new().reducers::<Patterns>();
        assert!(loader.load_bytes::<(Reduced<Regex>, Tensor)>(&bytes).unwrap().0.is_match("cat"));
    }
}

#[test]
fn a_loaded_tensor_is_sent_without_a_copy() {
    alone(|| {
        let queue = PicklingQueue::<Tensor>::new().unwrap();
        for format in WRITTEN {
            let bytes = saved(&filled(7, 1 << 20), format, Compression::None);
            let loaded: Tensor = Loader::new().load_bytes(&bytes).unwrap();
            let held = queue.stats().bytes_in_use;
            queue.put(loaded.clone()).unwrap();
            assert!((1 << 20..3 << 19).contains(&held), "{format:?} holds {held}");
            let address = |tensor: &Tensor| tensor.as_bytes().unwrap().as_ptr();
            assert_eq!(address(&queue.get().unwrap()), address(&loaded));
        }
    });
}

#[test]
fn categories_read_alike_however_they_were_saved() {
    let clean = "café\n\"a, b\",c\n";
    let wide = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let files = [
        clean.into(),
        "\u{feff}café\r\n\r\n\"a, b\",\"c\"".into(),
        "\n café ,,\r\"a, b\", c,\r,,\r".into(),
        wide(&format!("\u{feff}{clean}")),
    ];
    let (loader, rows) =
        (Loader::new().format(Format::Categories), ["café".into(), Value::tuple(["a, b", "c"])]);
    assert_mentions(loader.load_bytes::<Value>(b"\n").unwrap_err(), &["no categories"]);
    assert_mentions(loader.load_bytes::<Value>(b"a\n\"b\nc").unwrap_err(), &["quote", "\"b\""]);
    for unmarked in [&b"caf\xe9\n"[..], b"\xea\xee\xf2\n", &wide(clean)] {
        assert_mentions(loader.load_bytes::<Value>(unmarked).unwrap_err(), &["save it as UTF-8"]);
    }
    for first in ["x ray", "x^2"] {
        assert_eq!(loader.load_bytes::<Value>(first.as_bytes()).unwrap(), Value::list([first]));
    }
    for bytes in files {
        assert_eq!(loader.load_bytes::<Value>(&bytes).unwrap(), Value::list(rows.clone()));
    }
}

#[test]
fn numpy_and_safetensors_read_what_we_write_and_we_read_theirs() {
    let (folder, weights) = (tempfile::tempdir().unwrap(), checkpoint().weights);
    let path = |name| folder.path().join(name);
    save(path("a.npy"), &weights["turned"]).unwrap();
    ["a.npz", "a.safetensors"].into_iter().for_each(|name| save(path(name), &weights).unwrap());
    let script = r#"
import os, numpy as np, safetensors.numpy as st
os.chdir(data.decode())
np.save("a.npy", np.load("a.npy"))
np.savez_compressed("b.npz", **np.load("a.npz"))
st.save_file(st.load_file("a.safetensors"), "b.safetensors")
"#;
    python(script, folder.path().to_str().unwrap().as_bytes());
    assert_eq!(load::<Tensor>(path("a.npy")).unwrap(), weights["turned"]);
    for name in ["b.npz", "b.safetensors"] {
        assert_eq!(load::<BTreeMap<String, Tensor>>(path(name)).unwrap(), weights, "{name}");
    }
    assert_mentions(save(path("a.npy"), &checkpoint()).unwrap_err(), &["cannot hold"]);
    assert_eq!(load::<Tensor>(path("a.npy")).unwrap(), weights["turned"]);

    let notes = BTreeMap::from([("format".into(), "pt".into()), ("step".into(), "7".into())]);
    Saver::new().save_with_metadata(path("c.safetensors"), &weights, &notes).unwrap();
    assert_eq!(pickling_queue::formats::metadata_in(path("c.safetensors")).unwrap(), notes);
}

#[test]
fn the_values_of_a_stream_are_loaded_in_turn() {
    let formats = [Format::Pickle, Format::Npy, Format::Joblib, Format::Torch];
    let tensors = [1, 2, 3, 4].map(|byte| filled(byte, 100_000));
    let files = formats.iter().zip(&tensors).map(|(&it, one)| saved(one, it, Compression::None));
    let bytes = Vec::from_iter(files).concat();
    let mut reader = bytes.as_slice();
    let values = std::iter::from_fn(|| Loader::new().load_next::<Tensor>(&mut reader).unwrap());
    assert_eq!(Vec::from_iter(values), tensors);
}

#[test]
fn a_value_may_nest_to_the_limit_on_a_small_stack() {
    let test = || {
        let nested = |depth| (1..depth).fold(Value::list([1]), |inner, _| Value::list([inner]));
        for format in WRITTEN {
            let bytes = saved(&nested(20_000), format, Compression::None);
            assert!(Loader::new().load_bytes::<Value>(&bytes).unwrap() == nested(20_000));

            let (saver, mut bytes) = (Saver::new().format(format), Vec::new());
            assert_mentions(
                saver.save_to(&mut bytes, &nested(20_001)).unwrap_err(),
                &["max_depth"],
            );
            saver.max_depth(30_000).save_to(&mut bytes, &nested(20_001)).unwrap();
            let error = Loader::new().load_bytes::<Value>(&bytes).unwrap_err();
            assert_mentions(error, &["20000 levels", "max_depth"]);
            Loader::new().max_depth(20_001).load_bytes::<Value>(&bytes).unwrap();
        }
    };
    std::thread::Builder::new().stack_size(512 << 10).spawn(test).unwrap().join().unwrap();
}

#[test]
fn a_file_that_only_mentions_a_library_is_read_as_any_other() {
    use pickling_queue::__binding::{ArraysIn, FileSource, Loaded, Program, Watch};

    let is_handed_on = |pickle: &[u8]| {
        let source = FileSource::Bytes(pickle);
        let loaded = Loaded::new(Loader::new(), source, ArraysIn::OneForm, Watch::default());
        matches!(loaded.unwrap().program, Program::Pickle(_))
    };
    let dump = |value: &str| {
        let imports = "import collections, datetime, numpy";
        python(&format!("{imports}\nsys.stdout.buffer.write(pickle.dumps({value}, 5))"), &[])
    };
    let words = ["numpy", "torch.nn", "joblib.numpy_pickle"];
    let dates = "datetime.date(2020, 1, 2), datetime.timedelta(3)";
    let pickle = dump(&format!("({words:?}, {dates}, b'x' * 100_000)"));
    assert!(is_handed_on(&pickle));
    let value: Value = Loader::new().load_bytes(&pickle).unwrap();
    assert_eq!(value.item(0), Some(Value::list(words)));
    assert_eq!(value, pickling_queue::pickle::from_slice(&pickle).unwrap());

    // Here the text is fetched from the memo, as the module of `numpy.dtype`.
    assert!(!is_handed_on(&dump("(numpy.dtype.__module__, numpy.dtype('f4'))")));
}
