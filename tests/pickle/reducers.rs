//! Reducer tables.

use std::panic::catch_unwind;

use pickling_queue::pickle::{self, Decoder, Encoder};
use pickling_queue::{PicklingQueue, Reduced, ReducerSet, Reducers};
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::common::{Patterns, assert_mentions, python};

struct Anchored;

impl ReducerSet for Anchored {
    fn register(table: &mut Reducers) {
        table.register(
            "my.anchored",
            |r: &Regex| Ok((format!("^{r}$"),)),
            |(p,)| Ok(Regex::new(&p)?),
        );
    }
}

#[derive(Serialize, Deserialize, Debug)]
struct Search {
    #[serde(with = "pickling_queue::reduce")]
    pattern: Regex,
}

fn search(pattern: &str) -> Search {
    Search { pattern: Regex::new(pattern).unwrap() }
}

#[test]
fn python_receives_a_compiled_pattern_and_sends_one_back() {
    let script = "
import re
pattern = pickle.loads(data)['pattern']
assert isinstance(pattern, re.Pattern) and pattern.fullmatch('cat')
out(pickle.dumps({'pattern': re.compile('d.g')}))";
    for protocol in 2..=5 {
        let bytes = Encoder::new()
            .protocol(protocol)
            .reducers::<Patterns>()
            .to_vec(&search("c.t"))
            .unwrap();
        let answer: Search =
            Decoder::new().reducers::<Patterns>().from_slice(&python(script, &bytes)).unwrap();
        assert_eq!(answer.pattern.as_str(), "d.g");
    }
}

#[test]
fn two_queues_have_their_own_tables_for_one_type() {
    let plain = PicklingQueue::<Search>::builder().reducers::<Patterns>().build().unwrap();
    let anchored = PicklingQueue::<Search>::builder().reducers::<Anchored>().build().unwrap();
    let search = search("c.t");
    plain.put(&search).unwrap();
    anchored.put(&search).unwrap();
    assert_eq!(anchored.get().unwrap().pattern.as_str(), "^c.t$");
    assert_eq!(plain.get().unwrap().pattern.as_str(), "c.t");
}

#[test]
fn a_missing_entry_or_a_failing_one_names_the_type() {
    assert_mentions(
        pickle::to_vec(&search("a")).unwrap_err(),
        &["no reducer", "Regex", "Standard"],
    );
    assert_mentions(serde_json::to_string(&search("a")).unwrap_err(), &["Regex", "only a pickle"]);
    let bytes = Encoder::new().reducers::<Anchored>().to_vec(&search("a")).unwrap();
    let patterns = Decoder::new().reducers::<Patterns>();
    assert_mentions(
        patterns.from_slice::<Search>(&bytes).unwrap_err(),
        &["my.anchored", "Regex", "Patterns"],
    );
    let error = patterns.from_slice::<Reduced<Regex>>(b"cre\ncompile\n(V(\ntR.").unwrap_err();
    assert_mentions(error, &["cannot rebuild `re.compile`", "unclosed group"]);
    let error = patterns.from_slice::<Reduced<Regex>>(b"cre\ncompile\n(Va\ntRNb.").unwrap_err();
    assert_mentions(error, &["__state__", "does not take"]);
}

#[test]
fn reducers_work_behind_flatten_untagged_and_tag() {
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Number(u8),
        Search(Search),
    }
    #[derive(Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Outer {
            #[serde(flatten)]
            inner: Untagged,
        },
    }
    let value = Tagged::Outer { inner: Untagged::Search(search("a+")) };
    let bytes = Encoder::new().reducers::<Patterns>().to_vec(&value).unwrap();
    let Tagged::Outer { inner } = Decoder::new().reducers::<Patterns>().from_slice(&bytes).unwrap();
    assert!(matches!(inner, Untagged::Search(search) if search.pattern.as_str() == "a+"));
}

#[test]
fn state_reaches_python_and_comes_back() {
    #[derive(Default, PartialEq, Debug)]
    struct Counter(u32);
    #[derive(Serialize, Deserialize)]
    struct State {
        count: u32,
    }
    struct Table;
    impl ReducerSet for Table {
        fn register(table: &mut Reducers) {
            table.register_with_state(
                "types.SimpleNamespace",
                |counter: &Counter| Ok(((), State { count: counter.0 })),
                |()| Ok(Counter::default()),
                |counter, state| {
                    counter.0 = state.count;
                    Ok(())
                },
            );
        }
    }
    let bytes = Encoder::new().reducers::<Table>().to_vec(&Reduced(Counter(41))).unwrap();
    let bytes = python("got = pickle.loads(data); got.count += 1; out(pickle.dumps(got))", &bytes);
    assert_eq!(
        Decoder::new().reducers::<Table>().from_slice::<Reduced<Counter>>(&bytes).unwrap().0,
        Counter(42)
    );
}

#[test]
fn the_table_comes_back_after_a_nested_pickle_and_after_a_panic() {
    struct Nested;
    struct Panics;
    struct NoTuple;
    struct Table;
    impl ReducerSet for Table {
        fn register(table: &mut Reducers) {
            Patterns::register(table);
            let nest = |_: &Nested| {
                assert!(pickle::to_vec(&search("inner")).is_err());
                assert!(
                    catch_unwind(|| Encoder::new().reducers::<Table>().to_vec(&Reduced(Panics)))
                        .is_err()
                );
                Ok(())
            };
            table.register("a.nested", nest, |()| Ok(Nested));
            table.register("a.panics", |_: &Panics| panic!("in a reducer"), |()| Ok(Panics));
            table.register("a.no_tuple", |_: &NoTuple| Ok(vec![(1,)]), |_| Ok(NoTuple));
        }
    }
    let encoder = Encoder::new().reducers::<Table>();
    encoder.to_vec(&(Reduced(Nested), search("after"))).unwrap();
    assert!(serde_json::to_string(&search("outside")).is_err());
    assert_mentions(encoder.to_vec(&Reduced(NoTuple)).unwrap_err(), &["must return a tuple"]);
}
