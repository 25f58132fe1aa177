//! Building, comparing and converting values.

use pickling_queue::pickle::{self, Kind, Value};
use serde::{Deserialize, Serialize};

use crate::common::{assert_mentions, python};

#[test]
fn built_values_load_in_python_with_their_sharing() {
    let shared = Value::list([1]);
    let value = Value::dict([
        ("twice", Value::tuple([&shared, &shared])),
        ("sets", Value::list([Value::set([1]), Value::frozenset(["a"])])),
        ("bytes", Value::list([Value::bytes(*b"a"), Value::bytearray(*b"b"), Value::none()])),
        ("huge", Value::from_int_bytes(&[[0; 25].as_slice(), &[1]].concat())),
        ("class", Value::global("collections.OrderedDict")),
        (
            "object",
            Value::object::<u8>("types.SimpleNamespace", [], Some(Value::dict([("x", 1.5)]))),
        ),
    ]);
    let script = "
import collections, types
got = pickle.loads(data)
assert got == {'twice': ([1], [1]), 'sets': [{1}, {'a'}], 'bytes': [b'a', b'b', None], 'huge': 2**200,
    'class': collections.OrderedDict, 'object': types.SimpleNamespace(x=1.5)}, got
assert got['twice'][0] is got['twice'][1] and type(got['bytes'][1]) is bytearray";
    python(script, &pickle::to_vec(&value).unwrap());
    assert_eq!(pickle::from_slice::<Value>(&pickle::to_vec(&value).unwrap()).unwrap(), value);
}

#[test]
fn a_value_inside_a_struct_keeps_its_cycle() {
    #[derive(Serialize, Deserialize)]
    struct Holder {
        inner: Option<Value>,
    }
    let cycle: Value = pickle::from_slice(b"]q\x00h\x00a.").unwrap();
    let holder: Holder =
        pickle::from_slice(&pickle::to_vec(&Holder { inner: Some(cycle.clone()) }).unwrap())
            .unwrap();
    let inner = holder.inner.unwrap();
    assert!(inner.item(0).unwrap().is(&inner) && inner == cycle);
    assert_mentions(serde_json::to_string(&cycle).unwrap_err(), &["contains itself"]);
}

#[test]
fn kinds_and_order_tell_values_apart() {
    let values = [
        Value::from(1),
        Value::from(1.0),
        Value::from(true),
        Value::from("1"),
        Value::bytes(*b"1"),
        Value::from(1i128 << 64),
        Value::list([1, 2]),
        Value::list([2, 1]),
        Value::list([1]),
        Value::tuple([1, 2]),
        Value::dict([(1, 2)]),
        Value::from(f64::NAN),
    ];
    for (index, value) in values.iter().enumerate() {
        let equal: Vec<usize> =
            (0..values.len()).filter(|&other| values[other] == *value).collect();
        assert_eq!(equal, [index]);
    }
    assert_eq!(Value::from(u64::MAX).as_u64(), Some(u64::MAX));
    assert_eq!(
        (Value::from(u64::MAX).as_i64(), Value::from(-1).to_int_bytes()),
        (None, Some(vec![255]))
    );
}

#[test]
fn values_pass_through_other_formats() {
    let value: Value = serde_json::from_str(r#"{"z": [1, 2.5, null], "a": "text"}"#).unwrap();
    assert_eq!(
        (value.kind(), format!("{value:?}")),
        (Kind::Dict, r#"{"z": [1, 2.5, None], "a": "text"}"#.into())
    );
    let object = Value::object("a.B", [1], Some(Value::from(true)));
    let json = r#"{"__class__":"a.B","__args__":[1],"__state__":true}"#;
    assert_eq!(serde_json::to_string(&object).unwrap(), json);
    assert_eq!(
        pickle::from_value::<serde_json::Value>(object).unwrap(),
        json.parse::<serde_json::Value>().unwrap()
    );
}

#[test]
fn a_very_long_chain_is_compared_and_dropped_without_recursion() {
    let chain = || (0..200_000).fold(Value::none(), |inner, _| Value::list([inner]));
    assert!(chain() == chain());
}

#[cfg(feature = "serde-pickle-1")]
#[test]
fn what_serde_pickle_cannot_hold_is_an_error() {
    assert_mentions(serde_pickle::Value::try_from(Value::global("a.b")).unwrap_err(), &["Global"]);
    let cycle: Value = pickle::from_slice(b"]q\x00h\x00a.").unwrap();
    assert_mentions(serde_pickle::Value::try_from(cycle).unwrap_err(), &["contains itself"]);
}

#[test]
fn a_value_is_converted_as_its_pickle_would_be_read() {
    let script = "
import collections, dataclasses, sys, types
class Node:
    pass
class Keyed:
    def __getnewargs_ex__(self): return (1,), {'key': 2}
class Set:
    def __reduce__(self): return Set, (), {'a': 1}, None, None, print
node, knot, long = Node(), ([], 2, 3, 4), b'x' * 5000
node.itself = node
knot[0].append(knot)
value = [node, knot, Keyed(), Set(), long, long, bytearray(long), bytearray(b'a'), {1}, frozenset('ab'),
    (), '', '\\ud800', 2**100, collections.OrderedDict(a=node), collections.deque([1, None]), Node]
sys.stdout.buffer.write(pickle.dumps(value, 5))";
    let read: Value = pickle::from_slice(&python(script, &[])).unwrap();
    let built = Value::tuple([
        read.clone(),
        read,
        Value::persistent("id"),
        Value::object("builtins.set", [Value::list([1, 2])], None),
        pickle::to_value(&Some(None::<u8>)).unwrap(),
    ]);
    let through_a_pickle: Value = pickle::from_slice(&pickle::to_vec(&built).unwrap()).unwrap();
    let converted: Value = pickle::from_value(built).unwrap();
    assert_eq!(converted, through_a_pickle);
    assert_eq!(format!("{converted:?}"), format!("{through_a_pickle:?}"));
    assert!(converted.item(0).unwrap().is(&converted.item(1).unwrap()));
}
