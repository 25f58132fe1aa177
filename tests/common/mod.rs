//! What the test programs share: real Python, real forks, and waiting with a deadline.

#![allow(dead_code, reason = "each test program uses a part")]
#![allow(unsafe_code)]

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid};
use pickling_queue::channel::QueueBuilder;
use pickling_queue::{
    GetError, JoinError, JoinHandle, PicklingQueue, ReducerSet, Reducers, Tensor, Transport,
};
use proptest::test_runner::{Config, RngSeed};
use regex::Regex;

/// Reaching this means that something is stuck. No test measures speed.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub const MIB: usize = 1 << 20;

/// Runs `test` with a builder for each transport.
pub fn on_both<T>(test: impl Fn(QueueBuilder<T>)) {
    for transport in [Transport::Pipe, Transport::Ring] {
        eprintln!("on {transport:?}");
        test(PicklingQueue::builder().transport(transport));
    }
}

/// The messages of a loop that must end quietly.
pub fn all_of<T>(messages: impl IntoIterator<Item = Result<T, GetError>>) -> Vec<T> {
    messages.into_iter().map(Result::unwrap).collect()
}

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..Config::default()
    }
}

pub fn filled(byte: u8, len: usize) -> Tensor {
    Tensor::from_slice(&vec![byte; len], &[len]).unwrap()
}

pub fn is_filled(tensor: &Tensor, byte: u8) -> bool {
    tensor.as_bytes().unwrap() == vec![byte; tensor.len()]
}

#[track_caller]
pub fn assert_mentions(error: impl ToString, words: &[&str]) {
    let text = error.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{text:?} lacks one of {words:?}");
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "never came true: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The interpreter that `scripts/test` sets up, which has NumPy, or else the system's.
pub fn python_command(script: &str) -> Command {
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/venv/bin/python");
    let mut command = Command::new(if own.exists() { own } else { "python3".into() });
    let prelude = "import pickle, sys\nout = sys.stdout.buffer.write\n";
    command
        .args(["-c", &format!("{prelude}{script}")])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    command
}

/// Runs `script` with `input` in the variable `data`, and returns what it passed to `out`.
#[track_caller]
pub fn python(script: &str, input: &[u8]) -> Vec<u8> {
    let mut command = python_command(&format!("data = sys.stdin.buffer.read()\n{script}"));
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "Python failed (scripts/test installs what it needs):\n{errors}"
    );
    output.stdout
}

/// A folder of public test files beside the checkout. They are not part of the project, so a test
/// that reads them is marked `#[ignore]`, and has `corpus` in its path for `scripts/test` to go by.
pub fn public_files(folder: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared").join(folder);
    assert!(path.exists(), "there is no ../shared/{folder}");
    path
}

/// Runs the calling test again in a new program, with its own arena, limits and no other threads.
#[track_caller]
pub fn alone<F: FnOnce()>(test: F) {
    alone_with(&[], test);
}

#[track_caller]
pub fn alone_with<F: FnOnce()>(variables: &[(&str, &str)], test: F) {
    if std::env::var_os("TEST_IS_ALONE").is_some() {
        return test();
    }
    let path = std::any::type_name::<F>().split("::{{closure}}").next().unwrap();
    let output = Command::new("/proc/self/exe")
        .args([path.split_once("::").unwrap().1, "--exact", "--include-ignored"])
        .args(["--nocapture", "--test-threads=1"])
        .env("TEST_IS_ALONE", "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let [out, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success() && out.contains("1 passed"),
        "{}\n{out}{errors}",
        output.status
    );
}

/// A forked child, which is killed if the test ends first.
pub struct Forked(Option<Pid>);

pub fn fork(work: impl FnOnce()) -> Forked {
    // SAFETY: the tests that fork run alone, and glibc's allocator survives a fork.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => Forked(Some(child)),
        ForkResult::Child => {
            let failed = catch_unwind(AssertUnwindSafe(work)).is_err();
            // SAFETY: it ends the process.
            unsafe { libc::_exit(failed.into()) }
        }
    }
}

impl Forked {
    pub fn pid(&self) -> u32 {
        self.0.unwrap().as_raw() as u32
    }

    #[track_caller]
    pub fn join(mut self) {
        let mut status = WaitStatus::StillAlive;
        eventually("the child ends", || {
            status = waitpid(self.0, Some(WaitPidFlag::WNOHANG)).unwrap();
            status != WaitStatus::StillAlive
        });
        assert_eq!(status, WaitStatus::Exited(self.0.take().unwrap(), 0));
    }
}

impl Drop for Forked {
    fn drop(&mut self) {
        if let Some(pid) = self.0 {
            kill(pid, Signal::SIGKILL).and_then(|()| waitpid(pid, None)).unwrap();
        }
    }
}

/// Waits until the main thread of the process, or the thread, `id` sleeps on a descriptor.
#[track_caller]
pub fn wait_until_asleep(id: u32) {
    eventually("it sleeps", || {
        let read = |file| std::fs::read_to_string(format!("/proc/{id}/{file}"));
        // gVisor does not say which call.
        let Ok(call) = read("syscall") else { return read("stat").unwrap().contains(") S ") };
        let number = call.split(' ').next().and_then(|number| number.parse().ok());
        matches!(number, Some(libc::SYS_ppoll | libc::SYS_epoll_pwait))
    });
}

#[track_caller]
pub fn kill_and_join<O: serde::de::DeserializeOwned>(worker: JoinHandle<O>) {
    worker.kill().unwrap();
    assert!(matches!(worker.join(), Err(JoinError::Killed { signal: 9, .. })));
}

pub fn has_ended(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

/// Linux limits the descriptors that one user has in flight, so the tests that send very many, or
/// that lower the limit, take turns.
pub fn turn_with_descriptors() -> impl Drop {
    let file = std::fs::File::open(env!("CARGO_MANIFEST_PATH")).unwrap();
    nix::fcntl::Flock::lock(file, nix::fcntl::FlockArg::LockExclusive).unwrap()
}

pub fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Moves this process into a new namespace. That needs root, so a test that does it is marked
/// `#[ignore]`, and has `as_root` in its name for `scripts/test` to go by.
pub fn enter_namespace(kind: CloneFlags) {
    unshare(kind).expect("this test needs root");
}

/// Gives this process a small `/dev/shm` of its own.
pub fn shrink_dev_shm(size: &str) {
    enter_namespace(CloneFlags::CLONE_NEWNS);
    let (none, private) = (None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE);
    mount(none, "/", none, private, none).unwrap();
    let options = format!("size={size}");
    mount(Some("tmpfs"), "/dev/shm", Some("tmpfs"), MsFlags::empty(), Some(&*options)).unwrap();
}

/// A table that sends a `Regex` as `re.compile`.
pub struct Patterns;

impl ReducerSet for Patterns {
    fn register(table: &mut Reducers) {
        table.register("re.compile", |r: &Regex| Ok((r.to_string(),)), |(p,)| Ok(Regex::new(&p)?));
        table.accept("re._compile", |(pattern, _flags): (String, u32)| Ok(Regex::new(&pattern)?));
    }
}

/// Sends `SIGKILL` to a worker, which may have ended already.
pub fn kill_worker(pid: u32) {
    let _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL);
}

pub fn kill_self() -> ! {
    kill_worker(std::process::id());
    unreachable!()
}

pub fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

/// Whether a child has ended and been reaped.
pub fn is_gone(pid: u32) -> bool {
    !Path::new(&format!("/proc/{pid}")).exists()
}
