//! A tokio service on a pool whose workers crash. Every request is still answered.
//!
//! ```sh
//! cargo run --features tokio --example service   # then: nc 127.0.0.1 PORT
//! ```
//!
//! A request is a line with a number, and the answer is its least factor. For 13 the worker crashes,
//! as a native library might. Ctrl-C or `SIGTERM` lets the requests that are under way finish.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use pickling_queue::Pool;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;

/// This runs in a worker.
fn least_factor(line: String) -> Result<u64> {
    let number: u64 = line.trim().parse().with_context(|| format!("{line:?} is not a number"))?;
    if number == 13 {
        std::process::abort();
    }
    Ok((2..=number.isqrt()).find(|&factor| number.is_multiple_of(factor)).unwrap_or(number))
}

async fn serve(
    client: TcpStream,
    pool: Arc<Pool<String, u64>>,
    mut stop: watch::Receiver<()>,
) -> Result<()> {
    let (reader, mut writer) = client.into_split();
    let mut lines = BufReader::new(reader).lines();
    loop {
        let line = tokio::select! { line = lines.next_line() => line?, _ = stop.changed() => None };
        let Some(line) = line else { return Ok(()) };
        let job = pool.submit_async(line).await.with_timeout(Duration::from_secs(10));
        let answer = job.await.map_or_else(|error| format!("error: {error}"), |it| it.to_string());
        writer.write_all(format!("{answer}\n").as_bytes()).await?;
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    pickling_queue::init();

    let pool = Arc::new(Pool::builder().retries(1).build_fallible(least_factor)?);
    pool.ready_async().await?;
    let (listener, mut ctrl_c) =
        (TcpListener::bind("127.0.0.1:0").await?, signal(SignalKind::interrupt())?);
    let mut sigterm = signal(SignalKind::terminate())?;
    println!("listening on {}", listener.local_addr()?);

    let ((stop, stopped), mut clients) = (watch::channel(()), JoinSet::new());
    loop {
        tokio::select! {
            client = listener.accept() => drop(clients.spawn(serve(client?.0, pool.clone(), stopped.clone()))),
            Some(ended) = clients.join_next() => ended?.unwrap_or_else(|error| eprintln!("{error}")),
            _ = ctrl_c.recv() => break,
            _ = sigterm.recv() => break,
        }
    }
    stop.send(())?;
    pool.shutdown_async(Duration::from_secs(5)).await?;
    clients.join_all().await.into_iter().collect()
}
