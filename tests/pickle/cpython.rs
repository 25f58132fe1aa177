//! What the real interpreter writes, in each protocol.

use std::collections::{BTreeMap, BTreeSet};

use pickling_queue::pickle::{self, Buffer, Decoder, Encoder, Kind, Persistent, Value};
use serde::Deserialize;
use serde_bytes::ByteBuf;

use crate::common::{assert_mentions, python};

/// The pickles of `value`, which `script` defines, in protocols 0 to 5.
pub fn pickles(script: &str) -> Vec<ByteBuf> {
    let dump = "\nout(pickle.dumps([pickle.dumps(value, p) for p in range(6)]))";
    pickle::from_slice(&python(&format!("{script}{dump}"), &[])).unwrap()
}

/// Passes `value` through a [`Value`] from each protocol to each other, and runs `check` on it.
fn survives(script: &str, check: &str) {
    let mut rewritten = Vec::new();
    for bytes in pickles(script) {
        let value: Value = pickle::from_slice(&bytes).unwrap();
        for protocol in 2..=5 {
            let bytes = Encoder::new().protocol(protocol).to_vec(&value).unwrap();
            pickle::from_slice::<Value>(&bytes).unwrap();
            rewritten.push(ByteBuf::from(bytes));
        }
    }
    let check = format!(
        "{script}\nfor n, each in enumerate(pickle.loads(data)):\n  got = pickle.loads(each)\n  assert {check}, (n, got)"
    );
    python(&check, &pickle::to_vec(&rewritten).unwrap());
}

const CLASSES: &str = "
import collections, dataclasses, datetime
@dataclasses.dataclass
class Sample:
    path: str
    label: int
Pair = collections.namedtuple('Pair', 'path label')
";

#[test]
fn builtins_read_the_same_in_every_protocol() {
    #[derive(Deserialize, PartialEq, Debug)]
    struct All(
        u64,
        i128,
        f64,
        String,
        ByteBuf,
        Vec<u8>,
        ByteBuf,
        BTreeSet<u8>,
        Vec<u8>,
        Option<bool>,
        Vec<u32>,
    );

    let text = "a\\b\n\r\0é€😀";
    let script = r"value = (2**64 - 1, -2**100, float('-inf'), 'a\\b\n\r\0é€😀', b'\0\xff\n', bytearray(b'\x80'),
        b'', {1, 2}, frozenset([3]), True, list(range(2500)))";
    let expected = All(
        u64::MAX,
        -(1 << 100),
        f64::NEG_INFINITY,
        text.into(),
        [0, 255, 10].to_vec().into(),
        vec![128],
        ByteBuf::new(),
        [1, 2].into(),
        vec![3],
        Some(true),
        (0..2500).collect(),
    );
    let values: Vec<Value> =
        pickles(script).iter().map(|bytes| pickle::from_slice(bytes).unwrap()).collect();
    for (bytes, value) in pickles(script).iter().zip(&values) {
        assert_eq!(pickle::from_slice::<All>(bytes).unwrap(), expected);
        assert_eq!(value, &values[0]);
    }
    survives(script, "repr(got) == repr(value)");
}

#[test]
fn instances_read_as_structs_and_collections() {
    #[derive(Deserialize, PartialEq, Debug)]
    struct Sample {
        path: String,
        label: u8,
    }
    type Map = BTreeMap<String, u8>;

    let script = "value = ([Sample('a', 1), Sample(label=1, path='a')], [collections.OrderedDict(a=1),
        collections.defaultdict(int, a=1), collections.Counter('a')], collections.OrderedDict(), collections.deque([1]))";
    for bytes in pickles(&format!("{CLASSES}{script}")) {
        let (samples, maps, empty, deque): (Vec<Sample>, Vec<Map>, Map, Vec<u8>) =
            pickle::from_slice(&bytes).unwrap();
        assert_eq!(samples, [0, 1].map(|_| Sample { path: "a".into(), label: 1 }));
        assert_eq!(maps, vec![Map::from([("a".into(), 1)]); 3]);
        assert_eq!((empty, deque), (Map::new(), vec![1]));
    }
}

#[test]
fn unknown_objects_keep_their_name_arguments_state_and_order() {
    let script = format!(
        "{CLASSES}one = Sample('a', 1)
value = [one, one, collections.OrderedDict(z=1, a=2), datetime.date(2026, 12, 25), Pair('b', 2), 10**50, len, {{'z': 0, 'a': 0}}]"
    );
    for bytes in pickles(&script) {
        let items: Vec<Value> = pickle::from_slice::<Value>(&bytes).unwrap().items().collect();
        assert!(items[0].is(&items[1]));
        assert_eq!(items[0].name(), Some("__main__.Sample"));
        assert_eq!(items[0].state().unwrap().get("label"), Some(1.into()));
        assert_eq!(
            format!("{:?}", items[2]),
            r#"collections.OrderedDict() entries={"z": 1, "a": 2}"#
        );
        assert_eq!(items[3].args(), Some(Value::tuple([Value::bytes([7, 234, 12, 25])])));
        assert_eq!(format!("{:?}", items[4]), r#"__main__.Pair("b", 2)"#);
        assert_eq!(format!("{:?}", items[5]), format!("1{}", "0".repeat(50)));
        assert_eq!((items[6].kind(), items[6].name()), (Kind::Global, Some("builtins.len")));
        assert_eq!(format!("{:?}", items[7]), r#"{"z": 0, "a": 0}"#);
    }
    survives(&script, "repr(got) == repr(value) and got[0] is got[1]");
}

#[test]
fn nested_classes_keywords_and_surrogates_survive() {
    let script = "
class Outer:
    class Inner:
        def __new__(cls, *, size=0):
            made = object.__new__(cls)
            made.size = size
            return made
        def __getnewargs_ex__(self):
            return (), {'size': self.size}
value = (Outer.Inner(size=3), 'bad\\udc80name')";
    survives(script, "type(got[0]) is Outer.Inner and got[0].size == 3 and got[1] == value[1]");
    let error = pickle::from_slice::<(Value, String)>(&pickles(script)[4]).unwrap_err();
    assert_mentions(error, &["surrogate"]);
}

#[test]
fn cycles_survive_through_every_kind_of_container() {
    let script = "
class Node: pass
ring = ([],); ring[0].append(ring)
node = Node(); node.me = node; node.group = frozenset([node])
table = {}; table['me'] = table
value = [ring, node.group, table]; value.append(value)";
    survives(
        script,
        "got[3] is got and got[0][0][0] is got[0] and got[2]['me'] is got[2] and \
         all(node.me is node and node.group is got[1] for node in got[1])",
    );
}

#[test]
fn persistent_ids_work_both_ways() {
    let script = "
import io
class Saver(pickle.Pickler):
    def persistent_id(self, thing):
        return 'key' if thing is Ellipsis else None
class Loader(pickle.Unpickler):
    def persistent_load(self, key):
        return key * 2
assert Loader(io.BytesIO(data)).load() == [('a', 1, 'a', 1)]
for protocol in range(6):
    Saver(sys.stdout.buffer, protocol).dump([...])";
    let bytes = python(script, &pickle::to_vec(&vec![Persistent::new(("a", 1))]).unwrap());
    let typed: Vec<Vec<Persistent<String>>> =
        Decoder::new().stream(&bytes[..]).map(Result::unwrap).collect();
    assert_eq!(typed, vec![vec![Persistent::new("key".to_string())]; 6]);
    let values: Vec<Value> = Decoder::new().stream(&bytes[..]).map(Result::unwrap).collect();
    assert_eq!(values, vec![Value::list([Value::persistent("key")]); 6]);
}

#[test]
fn out_of_band_buffers_work_both_ways_without_a_copy() {
    let large = Buffer::from(vec![7; 100]);
    let (bytes, buffers) =
        Encoder::new().to_vec_with_buffers(&(&large, ByteBuf::from([8; 50])), 10).unwrap();
    assert_eq!((buffers.len(), buffers[0].as_ptr()), (2, large.as_ptr()));
    let script = "
body, buffers = pickle.loads(data)
view, plain = pickle.loads(body, buffers=buffers)
assert bytes(view) == b'\\7' * 100 and type(plain) is bytes and plain == b'\\x08' * 50
buffers = []
body = pickle.dumps([pickle.PickleBuffer(b'abc'), pickle.PickleBuffer(bytearray(b'de'))], 5, buffer_callback=buffers.append)
out(pickle.dumps((body, [bytes(buffer) for buffer in buffers])))";
    let answer = python(script, &pickle::to_vec(&(ByteBuf::from(bytes), buffers)).unwrap());
    let (bytes, buffers): (ByteBuf, Vec<Buffer>) = pickle::from_slice(&answer).unwrap();
    let (first, second): (&[u8], Buffer) =
        Decoder::new().buffers(&buffers).from_slice(&bytes).unwrap();
    assert_eq!((first, &second[..]), (&b"abc"[..], &b"de"[..]));
    assert_eq!((first.as_ptr(), second.as_ptr()), (buffers[0].as_ptr(), buffers[1].as_ptr()));

    let error = Decoder::new().buffers(&buffers[..1]).from_slice::<Value>(&bytes).unwrap_err();
    assert_mentions(error, &["out-of-band buffer", "not supplied"]);
}

#[test]
fn a_pickle_that_names_code_runs_none() {
    let folder = tempfile::tempdir().unwrap();
    let bytes = format!("cos\nmkdir\n(V{}/made\ntR.", folder.path().display());
    assert_eq!(pickle::from_slice::<Value>(bytes.as_bytes()).unwrap().name(), Some("os.mkdir"));
    assert_mentions(
        pickle::from_slice::<u8>(bytes.as_bytes()).unwrap_err(),
        &["object `os.mkdir`"],
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn python_2_strings_and_classes_read() {
    let (text, bytes): (String, ByteBuf) =
        pickle::from_slice(b"(S'it\\'s\\t\\x41\\101'\nS\"\\xff\"\nt.").unwrap();
    assert_eq!((&text[..], &bytes[..]), ("it's\tAA", &[255][..]));
    assert_eq!(pickle::from_slice::<(i64, bool)>(b"(L-5L\nI01\nt.").unwrap(), (-5, true));
    let old: Value = pickle::from_slice(b"(i__main__\nOld\n(dS'a'\nI1\nsb.").unwrap();
    assert_eq!(format!("{old:?}"), r#"__main__.Old() state={"a": 1}"#);
    assert_eq!(pickle::from_slice::<Value>(b"(c__main__\nOld\no}U\x01aK\x01sb.").unwrap(), old);
    let ordered = b"ccollections\nOrderedDict\n((l(lS'a'\naI1\naatR.";
    assert_eq!(
        pickle::from_slice::<BTreeMap<String, u8>>(ordered).unwrap(),
        [("a".into(), 1)].into()
    );
}

#[test]
fn protocol_0_saved_as_windows_text_reads_like_a_clean_file() {
    for script in ["value = {'a': [1, 2.5, 'é', b'x', 10**30, {3}]}", "value = 'alone'"] {
        let clean = String::from_iter(pickles(script)[0].iter().copied().map(char::from));
        let read = |text: &str| {
            let bytes: Vec<u8> = text.chars().map(|letter| letter as u8).collect();
            assert_eq!(
                pickle::from_reader::<_, Value>(&bytes[..]).unwrap(),
                pickle::from_slice(&bytes).unwrap()
            );
            pickle::from_slice::<Value>(&bytes).unwrap()
        };
        assert_eq!(read(&(clean.replace('\n', "\r\n") + "\r\n")), read(&clean));
    }
}
