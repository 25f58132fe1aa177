//! Going on from a saved state.

use pickling_queue::data::State;
use pickling_queue::spawn;

use crate::common::*;
use crate::*;

fn through_json(state: &State) -> State {
    serde_json::from_str(&serde_json::to_string(state).unwrap()).unwrap()
}

#[test]
fn a_new_process_yields_exactly_the_rest_from_any_point_of_the_second_epoch() {
    fn load(is_stream: bool, seed: u64) -> DataLoader<Batch> {
        [INDEXED, STREAMING][usize::from(is_stream)](
            builder(3).shuffle(seed > 0).seed(seed).prefetch(3),
            numbers(20),
        )
    }
    fn rest(loader: &mut DataLoader<Batch>) -> Vec<Vec<Drawn>> {
        (loader.state().epoch()..3).flat_map(|number| epoch(loader, number)).collect()
    }

    for is_stream in [false, true] {
        let (all, mut loader) = (rest(&mut load(is_stream, 5)), load(is_stream, 5));
        let steps = loader.epoch(0).count();
        let mut batches = loader.epoch(1);
        let mut states = vec![(steps, batches.state())];
        while batches.next().is_some() {
            states.push((steps + states.len(), batches.state()));
        }
        drop(batches);
        states.push((2 * steps, loader.state()));

        for (done, state) in states {
            let resumed = spawn((is_stream, through_json(&state)), |(is_stream, state)| {
                // The seed and the shuffling come with the state.
                let mut loader = load(is_stream, 0);
                loader.resume(&state).unwrap();
                rest(&mut loader)
            });
            assert_eq!(resumed.unwrap().join().unwrap(), all[done..]);
        }
    }
}

#[test]
fn an_indexed_epoch_goes_on_with_other_workers_ranks_and_batches() {
    let (mut seen, mut state) = (Vec::new(), None);
    for (ranks, workers, size, steps) in [(2, 2, 4, 3), (3, 0, 2, 2), (1, 3, 5, 1), (4, 1, 3, 99)] {
        let mut states = Vec::new();
        for rank in 0..ranks {
            let builder = builder(size).rank(rank, ranks).workers(workers).evaluation(true);
            let mut loader = INDEXED(builder.shuffle(true), numbers(71));
            state.iter().for_each(|state| loader.resume(state).unwrap());
            seen.extend(loader.epoch(4).take(steps).map(unpack));
            states.push(loader.state());
        }
        assert!(steps == 99 || states.iter().all(|state| *state == states[0]));
        state = states.pop();
    }
    let whole = epoch(&mut INDEXED(builder(1), numbers(71)), 4).concat();
    let mut seen = seen.concat();
    seen.sort_unstable();
    assert_eq!(seen, whole);
}

#[test]
fn batches_that_came_out_of_order_are_not_repeated() {
    for (kind, ranks, suits_any) in [(INDEXED, 1, true), (INDEXED, 2, false), (STREAMING, 1, false)]
    {
        let base = || builder(2).rank(0, ranks);
        let stuck = numbers(24).with(Fault::Wait(lives(0)), [0]);
        let mut loader = kind(base().in_order(false), stuck);
        let mut seen: Vec<_> = loader.epoch(0).take(3).map(unpack).collect();

        let mut resumed = kind(base(), numbers(24));
        resumed.resume(&through_json(&loader.state())).unwrap();
        seen.extend(epoch(&mut resumed, 0));
        assert!(sorted_ids(&seen).into_iter().eq((0..24).step_by(ranks)));

        let other_rank = kind(builder(2).rank(1, 2), numbers(24)).resume(&loader.state());
        assert_eq!(other_rank.is_ok(), suits_any);
    }
}

#[test]
fn a_failed_batch_is_still_to_come() {
    for kind in [INDEXED, STREAMING] {
        let mut loader = kind(builder(2).workers(1), numbers(6).with(Fault::Error, [3]));
        assert_eq!(loader.epoch(0).count(), 2);
        let mut mended = kind(builder(2).workers(1), numbers(6));
        mended.resume(&loader.state()).unwrap();
        assert_eq!(ids(&epoch(&mut mended, 0)), [[2, 3], [4, 5]]);
    }
}

#[test]
fn a_state_that_does_not_suit_the_loader_is_refused() {
    let after_one = |kind: Kind| {
        let mut loader = kind(builder(2), numbers(20));
        assert!(loader.epoch(0).next().is_some());
        serde_json::to_string(&loader.state()).unwrap()
    };
    let (indexed, stream) = (after_one(INDEXED), after_one(STREAMING));
    for (mut loader, state, words) in [
        (
            INDEXED(builder(2), numbers(21)),
            indexed.clone(),
            "of 20 samples, and this dataset has 21",
        ),
        (INDEXED(builder(2), numbers(20)), indexed.replace("[2,20]", "[9,2]"), "out of order"),
        (
            INDEXED(builder(2), numbers(20)),
            indexed.replace("\"version\":1", "\"version\":2"),
            "version 2",
        ),
        (INDEXED(builder(2), numbers(20)), stream.clone(), "of a stream"),
        (STREAMING(builder(2), numbers(20)), indexed, "of an indexed dataset"),
        (STREAMING(builder(2).workers(3), numbers(20)), stream.clone(), "read by 2 workers"),
        (STREAMING(builder(3), numbers(20)), stream, "batches of 2"),
    ] {
        assert_mentions(
            loader.resume(&serde_json::from_str(&state).unwrap()).unwrap_err(),
            &[words],
        );
    }
}

/// What users have stored. These texts and these numbers must never change.
#[test]
fn a_stored_state_goes_on_with_the_same_samples_and_draws() {
    let indexed = r#"{"version":1,"seed":7,"shuffle":true,"epoch":2,"progress":{"indexed":{"len":10,"remaining":[[4,10]],"only_for":null}}}"#;
    let stream = r#"{"version":1,"seed":7,"shuffle":true,"epoch":2,"progress":{"stream":{"taken":[1,1],"turn":0,"only_for":{"rank":null,"ranks":1,"batch_size":2}}}}"#;
    // A stream's state also says which stream it is of. One that does not is taken on trust.
    let named = r#"{"version":1,"seed":7,"shuffle":true,"epoch":2,"progress":{"of":{"digest":1846912173879394,"progress":{"stream":{"taken":[1,1],"turn":0,"only_for":{"rank":null,"ranks":1,"batch_size":2}}}}}}"#;
    // It also has checksums of the batches so far. A replay with none is taken on trust too.
    let checked = r#"{"version":1,"seed":7,"shuffle":true,"epoch":2,"progress":{"of":{"digest":1846912173879394,"progress":{"checked":{"rank":0,"sums":[2939072227082090,3379702959125372],"progress":{"stream":{"taken":[1,1],"turn":0,"only_for":{"rank":null,"ranks":1,"batch_size":2}}}}}}}}"#;
    for (kind, written, text, order, first_draw) in [
        (INDEXED, indexed, indexed, [0, 1, 5, 7, 8, 9], 4160893091873415670),
        (STREAMING, checked, stream, [4, 3, 1, 2, 8, 7], 16625848610487299405),
        (STREAMING, checked, named, [4, 3, 1, 2, 8, 7], 16625848610487299405),
        (STREAMING, checked, checked, [4, 3, 1, 2, 8, 7], 16625848610487299405),
    ] {
        let mut loader = kind(builder(2).shuffle(true).seed(7), numbers(10));
        assert_eq!(loader.epoch(2).take(2).count(), 2);
        assert_eq!(serde_json::to_string(&loader.state()).unwrap(), written);

        loader.resume(&serde_json::from_str(text).unwrap()).unwrap();
        let rest = epoch(&mut loader, 2);
        assert_eq!((ids(&rest).concat(), rest[0][0].1), (order.to_vec(), first_draw));
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Others(Numbers);

impl Source for Others {
    type Sample = Drawn;

    fn stream(&self, plan: Plan) -> impl Iterator<Item = data::Result<Drawn>> {
        self.0.stream(plan)
    }
}

#[test]
fn a_state_of_another_stream_is_never_taken_for_an_empty_epoch() {
    for workers in [0, 2] {
        let builder = || builder(2).workers(workers);
        let mut long = STREAMING(builder(), numbers(100));
        assert_eq!(long.epoch(0).take(20).count(), 20);
        let mut other = builder().build_streaming(Others(numbers(100))).unwrap();
        assert_mentions(other.resume(&long.state()).unwrap_err(), &["another stream"]);

        let mut short = STREAMING(builder(), numbers(10));
        short.resume(&long.state()).unwrap();
        assert_mentions(
            short.epoch(0).next().unwrap().unwrap_err(),
            &["has ended", "another stream"],
        );
    }
}

#[test]
fn a_state_that_would_go_unused_is_an_error_until_it_is_discarded() {
    for kind in [INDEXED, STREAMING] {
        let mut loader = kind(builder(2), numbers(10));
        for (taken, next, is_unused) in
            [(2, 0, true), (2, 4, true), (2, 3, false), (99, 4, false), (99, 0, true)]
        {
            assert!(loader.epoch(3).take(taken).count() >= 2);
            let state = loader.state();
            loader.resume(&state).unwrap();
            let error = loader.epoch(next).find_map(Result::err);
            assert_eq!(error.is_some(), is_unused);
            if let Some(error) = error {
                assert_mentions(error, &["is in epoch 3", "discard_progress"]);
                assert_eq!(loader.state(), state);
                loader.discard_progress();
                assert!(sorted_ids(&epoch(&mut loader, next)).into_iter().eq(0..10));
            }
        }
    }
}
