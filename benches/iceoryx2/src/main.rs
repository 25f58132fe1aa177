//! iceoryx2's side of `cargo bench --bench peers`: the same work, between processes.
//!
//! `iceoryx2-peer rate COUNT` prints messages a second, and `round-trip COUNT` microseconds.
//! `broadcast COUNT` prints messages a second to four subscribers.

use std::error::Error;
use std::io::Read;
use std::ops::RangeInclusive;
use std::process::{Command, Stdio};
use std::time::Instant;

use iceoryx2::port::{publisher::Publisher, subscriber::Subscriber};
use iceoryx2::prelude::*;

type Payload = [u8; 64];
type Outcome<T> = Result<T, Box<dyn Error>>;

struct Link {
    out: Publisher<ipc::Service, Payload, ()>,
    back: Subscriber<ipc::Service, Payload, ()>,
    _node: Node<ipc::Service>,
}

impl Link {
    /// A queue that loses nothing, as ours does not. Its capacity is the one that ours is given.
    fn new(out: &str, back: &str, capacity: usize) -> Outcome<Self> {
        let node = NodeBuilder::new().create::<ipc::Service>()?;
        let service = |name: &str| -> Outcome<_> {
            let service = node.service_builder(&name.try_into()?).publish_subscribe::<Payload>();
            Ok(service
                .max_publishers(1)
                .max_subscribers(1)
                .history_size(0)
                .subscriber_max_buffer_size(capacity)
                .enable_safe_overflow(false)
                .open_or_create()?)
        };
        let (back, out) = (service(back)?.subscriber_builder().create()?, service(out)?);
        let publisher = out.publisher_builder();
        let publisher = publisher.backpressure_strategy(BackpressureStrategy::RetryUntilDelivered);
        let publisher = publisher.create()?;
        while out.dynamic_config().number_of_subscribers() == 0 {
            std::thread::yield_now();
        }
        Ok(Self { out: publisher, back, _node: node })
    }

    fn send(&self, number: u64) -> Outcome<()> {
        self.out.loan_uninit()?.write_payload(payload(number)).send()?;
        Ok(())
    }

    fn expect(&self, number: u64) -> Outcome<()> {
        loop {
            if let Some(sample) = self.back.receive()? {
                assert_eq!(*sample, payload(number));
                return Ok(());
            }
        }
    }
}

fn payload(number: u64) -> Payload {
    let mut bytes = [number as u8; 64];
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    bytes
}

/// A subscriber gets `id`. There are more processes than cores, so it yields when it has nothing.
fn broadcast(count: u64, id: Option<&String>) -> Outcome<()> {
    const SUBSCRIBERS: usize = 4;
    let (node, own_id) =
        (NodeBuilder::new().create::<ipc::Service>()?, std::process::id().to_string());
    let name = format!("peers/{}/broadcast", id.unwrap_or(&own_id));
    let service = node.service_builder(&name.as_str().try_into()?).publish_subscribe::<Payload>();
    let service = service
        .max_publishers(1)
        .max_subscribers(SUBSCRIBERS)
        .history_size(0)
        .subscriber_max_buffer_size(1024)
        .enable_safe_overflow(false)
        .open_or_create()?;
    if id.is_some() {
        let subscriber = service.subscriber_builder().create()?;
        for number in 0..=count {
            let sample = loop {
                match subscriber.receive()? {
                    Some(sample) => break sample,
                    None => std::thread::yield_now(),
                }
            };
            assert_eq!(*sample, payload(number));
            if number == 0 || number == count {
                println!();
            }
        }
        return Ok(());
    }

    let publisher = service.publisher_builder();
    let publisher =
        publisher.backpressure_strategy(BackpressureStrategy::RetryUntilDelivered).create()?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["broadcast", &count.to_string(), &own_id]).stdout(Stdio::piped());
    let mut children = (0..SUBSCRIBERS).map(|_| command.spawn()).collect::<Result<Vec<_>, _>>()?;
    while service.dynamic_config().number_of_subscribers() < SUBSCRIBERS {
        std::thread::yield_now();
    }
    let mut send_all = |numbers: RangeInclusive<u64>| -> Outcome<()> {
        for number in numbers {
            publisher.loan_uninit()?.write_payload(payload(number)).send()?;
        }
        let mut outputs = children.iter_mut().filter_map(|child| child.stdout.as_mut());
        Ok(outputs.try_for_each(|output| output.read_exact(&mut [0]))?)
    };
    send_all(0..=0)?;
    let start = Instant::now();
    send_all(1..=count)?;
    println!("{}", count as f64 / start.elapsed().as_secs_f64());
    for mut child in children {
        assert!(child.wait()?.success());
    }
    Ok(())
}

fn main() -> Outcome<()> {
    set_log_level(LogLevel::Error);
    let args: Vec<String> = std::env::args().collect();
    let (streaming, count) = (args[1] == "rate", args[2].parse::<u64>()?);
    if args[1] == "broadcast" {
        return broadcast(count, args.get(3));
    }
    let capacity = if streaming { 1024 } else { 1 };
    let id = args.get(3).cloned().unwrap_or_else(|| std::process::id().to_string());
    let (down, up) = (format!("peers/{id}/down"), format!("peers/{id}/up"));

    if args.len() > 3 {
        let link = Link::new(&up, &down, capacity)?;
        for number in 0..=count {
            link.send(number)?;
            // A publisher waits for room only once its subscriber has received something.
            if !streaming || number == 0 || number == count {
                link.expect(number)?;
            }
        }
        return Ok(());
    }
    let mut child = Command::new(std::env::current_exe()?).args(&args[1..]).arg(id).spawn()?;
    let link = Link::new(&down, &up, capacity)?;
    link.expect(0)?;
    let start = Instant::now();
    for number in 0..count {
        if !streaming || number == 0 {
            link.send(number)?;
        }
        link.expect(number + 1)?;
    }
    let each = start.elapsed().as_secs_f64() / count as f64;
    link.send(count)?;
    assert!(child.wait()?.success());
    println!("{}", if streaming { 1.0 / each } else { each * 1e6 });
    Ok(())
}
