//! `peer NAME` answers the requests on the queue `NAME-requests`, which Python has created, on the
//! queue `NAME-replies`, which it creates itself.

use std::error::Error;
use std::fs::File;
use std::os::unix::net::UnixStream;

use pickling_queue::pickle::{self, Buffer, Value};
use pickling_queue::{Broadcast, PicklingQueue, Reduced, Sender, SharedTensor, Tensor, TensorMut};
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
enum Request {
    Echo(Job),
    /// Doubles the floats in place, and says whether that took a copy.
    Double(Tensor),
    /// Sends `0..len` and two views of it, and keeps it if told to.
    Count {
        len: usize,
        keep: bool,
    },
    /// Sends the sum of the tensor that was kept.
    SumKept,
    Bounce(SharedTensor),
    Others(usize),
    Handles(String),
    /// Sends a new broadcast, and puts on it the last tensor of the one of this name, doubled.
    Relay(String),
    /// Sends each one's width, as read from the message, by way of a `Value`, and from a file.
    Widths(Vec<Size>, Value, String),
    Words(Vec<Vec<String>>),
    /// Sends a sender, and then what a loop over its queue gives.
    Loop,
}

#[derive(Deserialize)]
struct Size {
    width: u32,
}

#[derive(Serialize, Deserialize)]
struct Job {
    id: u64,
    path: String,
    indices: Vec<i32>,
    scale: Option<f64>,
    tensor: Tensor,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Reply {
    Job(Job),
    Doubled(Tensor, bool),
    Views([Tensor; 3]),
    Sum(f64),
    Shared(SharedTensor),
    Others {
        buffer: Buffer,
        #[serde(with = "pickling_queue::buffer")]
        bytes: Vec<u8>,
        #[serde(with = "pickling_queue::buffer")]
        floats: Vec<f32>,
        brain: Tensor,
    },
    Handles(Reduced<File>, Reduced<UnixStream>, Sender<u32>),
    Broadcast(Broadcast<Tensor>),
    Error(String),
    Words(Vec<String>),
    Sender(Sender<String>),
}

fn main() -> Result<(), Box<dyn Error>> {
    let name = std::env::args().nth(1).ok_or("usage: peer NAME")?;
    let (_, requests) = PicklingQueue::<Request>::open(&format!("{name}-requests"))?.split();
    let replies = PicklingQueue::<Reply>::create(&format!("{name}-replies"))?;
    println!("ready");
    let mut kept = Tensor::from_slice::<f32>(&[], &[0])?;
    loop {
        let reply = match requests.recv() {
            Ok(Request::Echo(job)) => Reply::Job(job),
            Ok(Request::Double(tensor)) => {
                let before = tensor.as_slice::<f32>()?.as_ptr();
                let mut tensor = tensor.into_mut()?;
                let values = tensor.as_mut_slice::<f32>()?;
                values.iter_mut().for_each(|value| *value *= 2.0);
                let copied = values.as_ptr() != before;
                Reply::Doubled(tensor.freeze(), copied)
            }
            Ok(Request::Count { len, keep }) => {
                let mut tensor = TensorMut::empty::<f32>(&[len])?;
                tensor.as_mut_slice::<f32>()?.iter_mut().zip(0..).for_each(|(x, n)| *x = n as f32);
                let tensor = tensor.freeze();
                if keep {
                    kept = tensor.clone();
                }
                Reply::Views([tensor.slice_by(0, 1.., 2)?, tensor.slice_by(0, .., -1)?, tensor])
            }
            Ok(Request::SumKept) => {
                Reply::Sum(kept.as_slice::<f32>()?.iter().copied().map(f64::from).sum())
            }
            Ok(Request::Bounce(tensor)) => Reply::Shared(tensor),
            Ok(Request::Others(len)) => Reply::Others {
                buffer: vec![1; len].into(),
                bytes: vec![2; len],
                floats: vec![3.0; len],
                brain: Tensor::from_slice(&vec![half::bf16::ONE; len], &[len])?,
            },
            Ok(Request::Handles(path)) => {
                let (ours, theirs) = UnixStream::pair()?;
                let (sender, numbers) = PicklingQueue::new()?.split();
                replies.put(Reply::Handles(Reduced(File::open(path)?), Reduced(theirs), sender))?;
                let total = numbers.iter().sum::<Result<u32, _>>()?;
                std::io::Write::write_all(&mut &ours, total.to_string().as_bytes())?;
                continue;
            }
            Ok(Request::Relay(name)) => {
                let mut tensor =
                    Broadcast::<Tensor>::open(&name)?.subscribe()?.get()?.into_mut()?;
                tensor.as_mut_slice::<f32>()?.iter_mut().for_each(|value| *value *= 2.0);
                let doubled = Broadcast::new(1)?;
                doubled.put(tensor.freeze())?;
                Reply::Broadcast(doubled)
            }
            Ok(Request::Widths(sizes, value, path)) => {
                let others: [Vec<Size>; 2] =
                    [pickle::from_value(value)?, pickling_queue::load(path)?];
                let all = sizes.iter().chain(others.iter().flatten());
                Reply::Words(all.map(|size| size.width.to_string()).collect())
            }
            Ok(Request::Words(rows)) => Reply::Words(rows.concat()),
            Ok(Request::Loop) => {
                let (sender, words) = PicklingQueue::new()?.split();
                replies.put(Reply::Sender(sender))?;
                Reply::Words(
                    words.iter().map(|it| it.unwrap_or_else(|it| it.to_string())).collect(),
                )
            }
            Err(pickling_queue::GetError::Decode(error)) => Reply::Error(error.to_string()),
            Err(_) => return Ok(()),
        };
        replies.put(reply)?;
    }
}
