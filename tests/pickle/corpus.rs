//! Real pickles, Python 2's among them.

use pickling_queue::Tensor;
use pickling_queue::pickle::{self, Encoder, Kind, Value};

use crate::common::{public_files, python};

fn files(prefix: &str) -> Vec<Vec<u8>> {
    let entries = public_files("corpus/pickle").read_dir().unwrap().map(Result::unwrap);
    let wanted = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let files: Vec<_> = wanted.map(|entry| std::fs::read(entry.path()).unwrap()).collect();
    assert!(!files.is_empty());
    files
}

#[test]
#[ignore = "it needs the public files"]
fn every_file_reads_and_is_written_back_unchanged() {
    for bytes in files("") {
        let value: Value = pickle::from_slice(&bytes).unwrap();
        assert_eq!(pickle::from_reader::<_, Value>(&bytes[..]).unwrap(), value);
        for protocol in 2..=5 {
            let again = Encoder::new().protocol(protocol).to_vec(&value).unwrap();
            assert!(pickle::from_slice::<Value>(&again).unwrap() == value);
        }
    }
}

#[test]
#[ignore = "it needs the public files"]
fn python_2_and_3_files_hold_the_same_values() {
    for bytes in files("tests_py") {
        let table: Value = pickle::from_slice(&bytes).unwrap();
        let huge = Value::from(10i128.pow(20));
        assert_eq!(table.get(&huge), Some(huge));
        assert_eq!(table.get(false), Some(Value::tuple([false, true])));
        assert_eq!(table.get("string"), Some("string".into()));
        let mixed = table.get(Value::tuple::<u8>([])).unwrap();
        let kinds: Vec<Kind> = mixed.items().map(|item| item.kind()).collect();
        assert_eq!(kinds, [Kind::List, Kind::Set, Kind::Dict, Kind::ByteArray]);
        assert_eq!(mixed.item(3).unwrap().as_bytes(), Some(&b"\x00\x55\xaa\xff"[..]));
        let object = table.get(7).unwrap();
        assert_eq!(
            (object.name(), object.state()),
            (Some("__main__.Class"), Some(Value::dict([("attr", 5)])))
        );
    }
}

#[test]
#[ignore = "it needs the public files"]
fn recursive_files_keep_their_cycle() {
    for bytes in files("test_recursive") {
        let list: Value = pickle::from_slice(&bytes).unwrap();
        assert!(list.item(0).and_then(|tuple| tuple.item(0)?.item(0)).unwrap().is(&list));
        assert_eq!(format!("{list:?}"), "[([...],)]");
    }
}

#[test]
#[ignore = "it needs the public files"]
fn arrays_have_the_elements_that_numpy_finds() {
    for bytes in [files("astype_copy"), files("legacy_contiguous")].concat() {
        let tensor: Tensor = pickle::from_slice(&bytes).unwrap();
        let script = "a = pickle.loads(data, encoding='latin1'); out(f'{a.dtype} {list(a.shape)}'.encode() + a.tobytes())";
        let header = format!("{} {:?}", tensor.dtype(), tensor.shape());
        assert_eq!(
            python(script, &bytes),
            [header.as_bytes(), tensor.contiguous().unwrap().as_bytes().unwrap()].concat()
        );
    }
}
