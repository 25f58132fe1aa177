//! Small messages between processes. The receiver checks every field of every one.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ipc_channel::ipc::{self, IpcOneShotServer, IpcReceiver, IpcSender};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use pickling_queue::{
    Broadcast, JoinHandle, PicklingQueue, Receiver, Reduced, Sender, SharedTensor, Transport, spawn,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

use crate::job::{INDICES, Job, PATH};

fn send_jobs(count: u64, mut send: impl FnMut(&Job)) {
    let mut job = Job::new(0);
    for id in 0..=count {
        job.id = id;
        send(&job);
    }
}

fn payload(number: u64) -> ByteArray<64> {
    let mut bytes = [number as u8; 64];
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    bytes.into()
}

/// Seconds for each of the steps 1 to `count`. Step 0 waits for the other process to start.
pub fn seconds_each(count: u64, mut step: impl FnMut(u64)) -> f64 {
    step(0);
    let start = Instant::now();
    (1..=count).for_each(step);
    start.elapsed().as_secs_f64() / count as f64
}

fn millions_a_second(count: u64, step: impl FnMut(u64)) -> f64 {
    1e-6 / seconds_each(count, step)
}

pub fn channel<T>(transport: Transport, capacity: usize) -> (Sender<T>, Receiver<T>) {
    PicklingQueue::builder().transport(transport).capacity(capacity).build().unwrap().split()
}

/// On the pipe transport, a capacity of 200 makes every job really pass through the pipe.
pub fn jobs(transport: Transport) -> f64 {
    let (count, capacity) =
        if transport == Transport::Pipe { (300_000, 200) } else { (1_500_000, 1024) };
    let (sender, receiver) = channel::<Job>(transport, capacity);
    let worker = spawn((sender, count), |(sender, count)| {
        send_jobs(count, |job| sender.send(job).unwrap());
    });
    let rate = millions_a_second(count, |id| assert_eq!(receiver.recv().unwrap().check(), id));
    worker.unwrap().join().unwrap();
    rate
}

pub fn payloads() -> f64 {
    const COUNT: u64 = 3_000_000;
    let (sender, receiver) = channel::<ByteArray<64>>(Transport::Ring, 1024);
    let worker = spawn(sender, |sender| (0..=COUNT).for_each(|n| sender.send(payload(n)).unwrap()));
    let rate = millions_a_second(COUNT, |n| assert_eq!(receiver.recv().unwrap(), payload(n)));
    worker.unwrap().join().unwrap();
    rate
}

/// From this process to four subscribers, until all of them have checked all.
pub fn broadcast_payloads() -> f64 {
    const COUNT: u64 = 2_000_000;
    let (broadcast, done) = (Broadcast::new(1024).unwrap(), PicklingQueue::new().unwrap());
    let listen = |(broadcast, done): (Broadcast<ByteArray<64>>, PicklingQueue<()>)| {
        let subscriber = broadcast.subscribe().unwrap();
        (0..COUNT).for_each(|n| assert_eq!(subscriber.get().unwrap(), payload(n)));
        done.put(()).unwrap();
    };
    let workers = [0; 4].map(|_| spawn((broadcast.clone(), done.clone()), listen).unwrap());
    broadcast.wait_for_subscribers(workers.len(), Duration::MAX).unwrap();
    let start = Instant::now();
    (0..COUNT).for_each(|n| broadcast.put(payload(n)).unwrap());
    workers.iter().for_each(|_| done.get().unwrap());
    let rate = COUNT as f64 / start.elapsed().as_secs_f64() / 1e6;
    workers.into_iter().for_each(|worker| worker.join().unwrap());
    rate
}

pub fn crowd(each_side: u64) -> f64 {
    const COUNT: u64 = 250_000;
    let (sender, receiver) = channel::<Job>(Transport::Ring, 1024);
    let (ready, go) = (PicklingQueue::<()>::new().unwrap(), PicklingQueue::<()>::new().unwrap());
    let (mut producers, mut consumers) = (Vec::new(), Vec::new());
    for _ in 0..each_side {
        producers.push(spawn(
            (sender.clone(), ready.clone(), go.clone()),
            |(sender, ready, go)| {
                ready.put(()).unwrap();
                go.get().unwrap();
                send_jobs(COUNT, |job| sender.send(job).unwrap());
            },
        ));
        consumers.push(spawn((receiver.clone(), ready.clone()), |(receiver, ready)| {
            ready.put(()).unwrap();
            receiver.iter().map(|job| job.unwrap().check()).sum::<u64>()
        }));
    }
    drop((sender, receiver));
    (0..2 * each_side).for_each(|_| ready.get().unwrap());
    let start = Instant::now();
    go.put_many((0..each_side).map(drop)).unwrap();
    let sum: u64 = consumers.into_iter().map(|consumer| consumer.unwrap().join().unwrap()).sum();
    let rate = (each_side * COUNT) as f64 / start.elapsed().as_secs_f64() / 1e6;
    assert_eq!(sum, each_side * COUNT * (COUNT + 1) / 2);
    producers.into_iter().for_each(|producer| producer.unwrap().join().unwrap());
    rate
}

pub fn on_one_core(work: fn() -> f64) -> f64 {
    let (this, mut one) = (Pid::from_raw(0), CpuSet::new());
    let all = sched_getaffinity(this).unwrap();
    one.set((0..).find(|&core| all.is_set(core).unwrap()).unwrap()).unwrap();
    sched_setaffinity(this, &one).unwrap();
    let result = work();
    sched_setaffinity(this, &all).unwrap();
    result
}

pub fn round_trip(transport: Transport) -> f64 {
    let ((ping, pinged), (pong, ponged)) =
        (channel::<ByteArray<64>>(transport, 8), channel(transport, 8));
    let worker = spawn((pinged, pong), |(pinged, pong)| {
        pinged.iter().for_each(|n| pong.send(n.unwrap()).unwrap())
    });
    let each = seconds_each(100_000, |n| {
        ping.send(payload(n)).unwrap();
        let answer: ByteArray<64> = ponged.recv().unwrap();
        assert_eq!(answer, payload(n));
    });
    drop(ping);
    worker.unwrap().join().unwrap();
    each * 1e6
}

/// A channel each way to a new process that runs `work`, which must begin with [`ipc_connect`].
pub fn ipc_worker<Down, Up>(
    argument: u64,
    work: fn((String, u64)),
) -> (IpcSender<Down>, IpcReceiver<Up>, JoinHandle<()>)
where
    Down: Serialize + DeserializeOwned,
    Up: Serialize + DeserializeOwned,
{
    let (server, name) = IpcOneShotServer::new().unwrap();
    let worker = spawn((name, argument), work).unwrap();
    let (_, (down, up)) = server.accept().unwrap();
    (down, up, worker)
}

pub fn ipc_connect<Down, Up>(name: String) -> (IpcReceiver<Down>, IpcSender<Up>)
where
    Down: Serialize + DeserializeOwned,
    Up: Serialize + DeserializeOwned,
{
    let ((to_us, down), (up, from_us)) = (ipc::channel().unwrap(), ipc::channel().unwrap());
    IpcSender::connect(name).unwrap().send((to_us, from_us)).unwrap();
    (down, up)
}

/// ipc-channel sends by value. This spares it a clone of each job.
#[derive(Serialize, Deserialize)]
struct JobView {
    id: u64,
    path: std::borrow::Cow<'static, str>,
    indices: std::borrow::Cow<'static, [u32]>,
    scale: f32,
}

pub fn ipc_jobs() -> f64 {
    const COUNT: u64 = 150_000;
    let (_, receiver, worker) = ipc_worker::<(), Job>(COUNT, |(name, count)| {
        let (_, sender) = ipc_connect::<(), JobView>(name);
        let indices: &[u32] = Vec::leak(INDICES.into());
        for id in 0..=count {
            sender
                .send(JobView { id, path: PATH.into(), indices: indices.into(), scale: 0.5 })
                .unwrap();
        }
    });
    let rate = millions_a_second(COUNT, |id| assert_eq!(receiver.recv().unwrap().check(), id));
    worker.join().unwrap();
    rate
}

pub fn ipc_round_trip() -> f64 {
    const COUNT: u64 = 10_000;
    let (ping, ponged, worker) = ipc_worker::<_, ByteArray<64>>(COUNT, |(name, count)| {
        let (pinged, pong) = ipc_connect::<ByteArray<64>, _>(name);
        (0..=count).for_each(|_| pong.send(pinged.recv().unwrap()).unwrap());
    });
    let each = seconds_each(COUNT, |n| {
        ping.send(payload(n)).unwrap();
        assert_eq!(ponged.recv().unwrap(), payload(n));
    });
    worker.join().unwrap();
    each * 1e6
}

/// The floor for the pipe transport: 256-byte records, with no pickling, locks or recovery.
pub fn bare_pipe() -> f64 {
    const COUNT: u64 = 300_000;
    let (mut reader, writer) = std::io::pipe().unwrap();
    let worker = spawn(Reduced(OwnedFd::from(writer)), |fd| {
        let mut pipe = File::from(fd.0);
        (0..=COUNT).for_each(|n| pipe.write_all(&[n as u8; 256]).unwrap());
    });
    let rate = millions_a_second(COUNT, |n| {
        let mut record = [0; 256];
        reader.read_exact(&mut record).unwrap();
        assert_eq!(record, [n as u8; 256]);
    });
    worker.unwrap().join().unwrap();
    rate
}

/// The floor for a round trip: a record through a pipe each way, read once a shared counter says
/// that it is there.
#[allow(unsafe_code)]
pub fn bare_round_trip() -> f64 {
    const COUNT: u64 = 100_000;
    type End = (Reduced<OwnedFd>, Reduced<OwnedFd>, SharedTensor, usize);

    fn exchange((from, to, counters, side): End) -> f64 {
        let (mut from, mut to) = (File::from(from.0), File::from(to.0));
        // SAFETY: the tensor outlives these, and is only ever accessed through them.
        let counter = |side: usize| unsafe {
            AtomicU64::from_ptr(counters.as_ptr::<u64>().unwrap().wrapping_add(16 * side))
        };
        let (ours, theirs) = (counter(side), counter(1 - side));
        seconds_each(COUNT, |n| {
            for sending in [side == 0, side == 1] {
                let mut record = [n as u8; 256];
                if sending {
                    to.write_all(&record).unwrap();
                    ours.store(n + 1, Ordering::Release);
                } else {
                    while theirs.load(Ordering::Acquire) <= n {}
                    from.read_exact(&mut record).unwrap();
                    assert_eq!(record, [n as u8; 256]);
                }
            }
        })
    }

    let ((pinged, ping), (ponged, pong)) = (std::io::pipe().unwrap(), std::io::pipe().unwrap());
    let counters = SharedTensor::zeros::<u64>(&[32]).unwrap();
    let worker =
        spawn((Reduced(pinged.into()), Reduced(pong.into()), counters.clone(), 1), exchange);
    let each = exchange((Reduced(ponged.into()), Reduced(ping.into()), counters, 0));
    worker.unwrap().join().unwrap();
    each * 1e6
}

/// Runs the program in `benches/iceoryx2`, building it first if need be.
pub fn iceoryx2(mode: &str, count: u64) -> f64 {
    let output = Command::new(env!("CARGO"))
        .args(["run", "--quiet", "--profile", "bench", "--locked", "--manifest-path"])
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/iceoryx2/Cargo.toml"))
        .args(["--target-dir", concat!(env!("CARGO_TARGET_TMPDIR"), "/../iceoryx2")])
        .args(["--", mode, &count.to_string()])
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}
