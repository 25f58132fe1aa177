//! iceoryx2's side of `cargo bench --bench instructions`.
//!
//! `jobs encoded COUNT` passes the same jobs as we do. `jobs fixed COUNT` passes their contents in
//! a struct with no pointers, which is iceoryx2's own way, and needs no encoding or allocation.

#[path = "../../../instructions/bursts.rs"]
mod bursts;
#[path = "../../../job.rs"]
mod job;

use std::error::Error;
use std::hint::black_box;

use iceoryx2::prelude::*;
use job::{INDICES, Job, PATH};

type Outcome = Result<(), Box<dyn Error>>;

#[derive(Debug, ZeroCopySend)]
#[repr(C)]
struct FixedJob {
    id: u64,
    path: [u8; PATH.len()],
    indices: [u32; 8],
    scale: f32,
}

/// A service that loses nothing, with the capacity that ours is given.
macro_rules! service {
    ($node:ident, $payload:ty) => {
        $node
            .service_builder(&format!("jobs/{}", std::process::id()).as_str().try_into()?)
            .publish_subscribe::<$payload>()
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(1024)
            .enable_safe_overflow(false)
            .create()?
    };
}

fn encoded(node: &Node<ipc::Service>, count: u64) -> Outcome {
    const ROOM: usize = 64;
    let service = service!(node, [u8; ROOM]);
    let subscriber = service.subscriber_builder().create()?;
    let publisher = service.publisher_builder().create()?;
    let send = |id| {
        let mut sample = publisher.loan_uninit().unwrap().write_payload([0; ROOM]);
        postcard::to_slice(&Job::new(id), sample.payload_mut()).unwrap();
        sample.send().unwrap();
    };
    let receive = || {
        let sample = subscriber.receive().unwrap().unwrap();
        postcard::from_bytes::<Job>(sample.payload()).unwrap().check()
    };
    bursts::pass(count, send, receive);
    Ok(())
}

fn fixed(node: &Node<ipc::Service>, count: u64) -> Outcome {
    let service = service!(node, FixedJob);
    let subscriber = service.subscriber_builder().create()?;
    let publisher = service.publisher_builder().create()?;
    let path = PATH.as_bytes().try_into()?;
    let send = |id| {
        let job = black_box(FixedJob { id, path, indices: INDICES, scale: 0.5 });
        publisher.loan_uninit().unwrap().write_payload(job).send().unwrap();
    };
    let receive = || {
        let job = subscriber.receive().unwrap().unwrap();
        assert!(job.path == path && job.indices == INDICES && job.scale == 0.5);
        job.id
    };
    bursts::pass(count, send, receive);
    Ok(())
}

fn main() -> Outcome {
    set_log_level(LogLevel::Error);
    let args: Vec<String> = std::env::args().collect();
    let (node, count) = (NodeBuilder::new().create()?, args[2].parse()?);
    if args[1] == "fixed" { fixed(&node, count) } else { encoded(&node, count) }
}
