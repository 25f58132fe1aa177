//! Tensors between processes: copied in once by the sender, and read in full by the receiver.

use std::hint::black_box;

use ipc_channel::ipc::IpcSharedMemory;
use pickling_queue::{Tensor, TensorMut, Transport, spawn};

use crate::messages::{channel, ipc_connect, ipc_worker, seconds_each};

/// How many tensors may wait, for us and for the peer.
const WAITING: u64 = 2;

/// The words 0, 1, 2 and so on, except that the sender puts each tensor's number in the first.
fn source(bytes: usize) -> Vec<u64> {
    (0..bytes as u64 / 8).collect()
}

fn check(words: &[u64], number: u64) {
    let (len, sum) =
        (words.len() as u64, words.iter().fold(0u64, |sum, &word| sum.wrapping_add(word)));
    assert_eq!(sum, len * (len - 1) / 2 + number);
}

fn gigabytes_a_second(bytes: usize, count: u64, step: impl FnMut(u64)) -> f64 {
    bytes as f64 / seconds_each(count, step) / 1e9
}

fn stream(bytes: usize, count: u64) -> (f64, pickling_queue::Receiver<Tensor>) {
    let (sender, receiver) = channel::<Tensor>(Transport::Pipe, WAITING as usize);
    let worker = spawn((sender, bytes, count), |(sender, bytes, count)| {
        let mut words = source(bytes);
        for number in 0..=count {
            words[0] = number;
            sender.send(Tensor::from_slice(&words, &[words.len()]).unwrap()).unwrap();
        }
    });
    let rate = gigabytes_a_second(bytes, count, |n| {
        check(receiver.recv().unwrap().as_slice().unwrap(), n)
    });
    worker.unwrap().join().unwrap();
    (rate, receiver)
}

pub fn copied(bytes: usize) -> f64 {
    stream(bytes, (4 << 30) / bytes as u64).0
}

pub fn ipc_copied(bytes: usize) -> f64 {
    let count = (400 << 20) / bytes as u64;
    let (credits, receiver, worker) =
        ipc_worker::<(), IpcSharedMemory>(bytes as u64, |(name, bytes)| {
            let (credits, sender) = ipc_connect::<(), IpcSharedMemory>(name);
            let mut words = source(bytes as usize);
            for number in 0..=(400 << 20) / bytes {
                words[0] = number;
                let memory = IpcSharedMemory::from_bytes(bytemuck::cast_slice(&words));
                credits.recv().unwrap();
                sender.send(memory).unwrap();
            }
        });
    (0..WAITING).for_each(|_| credits.send(()).unwrap());
    let rate = gigabytes_a_second(bytes, count, |number| {
        let memory = receiver.recv().unwrap();
        if number + WAITING <= count {
            credits.send(()).unwrap();
        }
        check(bytemuck::cast_slice(&memory), number);
    });
    worker.join().unwrap();
    rate
}

/// The floor: one copy between two private buffers, in one process, with no reader.
pub fn memcpy(bytes: usize) -> f64 {
    let (mut from, mut to) = (source(bytes), source(bytes));
    let rate = gigabytes_a_second(bytes, 150, |number| {
        from[0] = number;
        black_box(&mut to).copy_from_slice(black_box(&from));
    });
    check(&to, 150);
    rate
}

/// Microseconds to pass a tensor that is in the arena already. The receiver checks both its ends.
pub fn shared(bytes: usize) -> f64 {
    const COUNT: u64 = 100_000;
    let (sender, receiver) = channel::<Tensor>(Transport::Pipe, 64);
    let worker = spawn((sender, bytes), |(sender, bytes)| {
        let mut tensor = TensorMut::empty::<u8>(&[bytes]).unwrap();
        let elements = tensor.as_mut_slice::<u8>().unwrap();
        (elements[0], elements[bytes - 1]) = (1, 2);
        let tensor = tensor.freeze();
        (0..=COUNT).for_each(|_| sender.send(&tensor).unwrap());
    });
    let each = seconds_each(COUNT, |_| {
        let tensor = receiver.recv().unwrap();
        let elements = tensor.as_slice::<u8>().unwrap();
        assert_eq!((elements[0], elements[bytes - 1]), (1, 2));
    });
    worker.unwrap().join().unwrap();
    each * 1e6
}

/// The receiver's private memory plus the whole arena, after `count` tensors of 64 KiB.
pub fn memory_here(count: u64) -> f64 {
    let stats = stream(64 << 10, count).1.stats();
    (private_bytes(std::process::id()) + stats.bytes_in_use + stats.bytes_cached) as f64
        / f64::from(1 << 20)
}

pub fn private_bytes(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let private = status.split_whitespace().skip_while(|&word| word != "RssAnon:").nth(1);
    private.unwrap().parse::<u64>().unwrap() << 10
}
