//! Errors of the user's own, and ours in the user's.

use std::error::Error;
use std::time::Duration;

use anyhow::Context;
use pickling_queue::channel::{ConnectionError, NameError, PartlyPut, Unsent};
use pickling_queue::memory::MemoryError;
use pickling_queue::pool::{JobError, ShutdownError};
use pickling_queue::tensor::TensorError;
use pickling_queue::worker::SpawnError;
use pickling_queue::*;

use crate::common::{PATIENCE, assert_mentions};
use crate::two;

fn parse(text: String) -> anyhow::Result<(u32, u32)> {
    let number = text.parse().context("no number").with_context(|| format!("in {text:?}"))?;
    Ok((number, std::process::id()))
}

const CHAIN: [&str; 3] = ["in \"x\"", "no number", "invalid digit found in string"];

#[test]
fn a_workers_error_comes_with_all_its_causes() {
    assert_eq!(spawn_fallible("7".into(), parse).unwrap().join().unwrap().0, 7);
    let error = spawn_fallible("x".into(), parse).unwrap().join().unwrap_err();
    assert_mentions(&error, &[&CHAIN.join(": ")]);
    assert_eq!(error.source().unwrap().to_string(), CHAIN[0]);
    let JoinError::Failed(remote) = error else { panic!("{error}") };
    assert!(remote.messages().eq(CHAIN) && remote.source().unwrap().to_string() == CHAIN[1]);
    assert!(anyhow::Error::from(remote).chain().map(ToString::to_string).eq(CHAIN));
}

#[test]
fn a_jobs_error_costs_only_that_job_and_not_its_worker() {
    let pool = two().workers(1).build_fallible(parse).unwrap();
    let [first, bad, last] = ["1", "x", "2"].map(|text| pool.submit(text.into()).wait());
    assert_eq!(first.unwrap().1, last.unwrap().1);
    let bad = bad.unwrap_err();
    assert!(matches!(bad.cause(), Cause::Failed(remote) if remote.messages().eq(CHAIN)));
    assert_mentions(&bad, &["job 1", &CHAIN.join(": ")]);
    assert!(anyhow::Error::from(bad).chain().skip(1).map(ToString::to_string).eq(CHAIN));
}

#[test]
fn a_set_ups_error_comes_with_all_its_causes_to_whoever_waits() {
    let build =
        |text: &str| two().build_fallible_with(text.to_string(), parse, |state, ()| Ok(state.0));
    let (good, bad) = (build("7").unwrap(), build("x").unwrap());
    good.wait_ready(PATIENCE).unwrap();
    assert_eq!(good.submit(()).wait().unwrap(), 7);
    assert!(matches!(bad.wait_ready(Duration::ZERO), Err(SpawnError::Timeout)));
    assert_mentions(bad.wait_ready(PATIENCE).unwrap_err(), &[&CHAIN.join(": ")]);
    assert_mentions(bad.submit(()).wait().unwrap_err(), &[&CHAIN.join(": ")]);
}

#[test]
fn our_errors_go_into_anyhow_and_into_a_box() {
    fn open<E>() -> Result<data::PickledShards<u8>, E>
    where
        E: From<std::io::Error>
            + From<pickle::Error>
            + From<data::LoaderError>
            + From<JobError<String>>,
        E: From<PutError>
            + From<GetError>
            + From<PartlyPut>
            + From<Unsent<String>>
            + From<NameError>,
        E: From<SpawnError>
            + From<JoinError>
            + From<Cause>
            + From<RemoteError>
            + From<ConnectionError>,
        E: From<TensorError> + From<MemoryError> + From<data::BadSample> + From<ShutdownError>,
    {
        Ok(data::PickledShards::in_folder("/no/such/folder")?)
    }
    assert_mentions(open::<anyhow::Error>().unwrap_err(), &["/no/such/folder"]);
    assert_mentions(open::<Box<dyn Error>>().unwrap_err(), &["/no/such/folder"]);
}
