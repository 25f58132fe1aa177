"""What the tests share. It imports neither NumPy nor torch, so that children start quickly."""

import contextlib
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

import pickling_queue as pq

ROOT = Path(__file__).parents[2]
#: Far longer than anything takes, so that reaching it means a hang.
PATIENCE = 60
MB = 1 << 20

fork = pq.get_context("fork")


class LazyTorch:
    """torch, imported at its first use. It is for a file in which only some tests need it: a Python
    without torch then skips those tests, and not the file."""

    def __getattr__(self, name):
        return getattr(importlib.import_module("torch"), name)


torch = LazyTorch()


def ordered(in_order):
    """The arguments for a loader that gives its batches in order, or as they come."""
    if not in_order and torch.__version__ < "2.6":
        import pytest

        pytest.skip("torch has `in_order` only from 2.6")
    return {} if in_order else {"in_order": False}


def need_torch_for_transformers():
    import pytest

    pytest.importorskip("torch", "2.6", "the models of transformers need torch 2.6")


def can_end_openmp_team():
    """Whether torch's copy of OpenMP lets a forked worker have more than one thread."""
    from importlib import metadata  # It takes a while.

    bundled = metadata.distribution("torch").locate_file("torch/lib").glob("libgomp*")
    return all(b"omp_pause_resource_all" in it.read_bytes() for it in bundled)


def as_tensor(array):
    return torch.as_tensor(array)


def start(target, *args, ctx=fork):
    process = ctx.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(PATIENCE)
        assert process.exitcode == 0


def kill(*processes):
    for process in processes:
        process.kill()
        process.join()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def stop(process):
    os.kill(process.pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


def wait_until_asleep(process):
    """Returns once `process` has slept without a break for longer than any one turn of a wait."""
    watched = psutil.Process(process.pid)

    def is_still():
        before = watched.num_ctx_switches()
        time.sleep(0.05)
        return watched.status() == psutil.STATUS_SLEEPING and watched.num_ctx_switches() == before

    eventually(is_still)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def sockets_of(pid):
    links = set()
    with contextlib.suppress(OSError):
        for fd in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                links.add(os.readlink(fd))
    return {link for link in links if link.startswith("socket:")}


def templates(pool):
    """A function that lists an executor's live templates, which share a socket and block signals.

    So does a new worker, for its first moment.
    """
    theirs = sockets_of(pool.submit(os.getppid).result(PATIENCE)) - sockets_of(os.getpid())

    def members():
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                blocks_signals = int(status.partition("SigBlk:")[2].split()[0], 16) >> 14 & 1
                if blocks_signals and theirs & sockets_of(process.pid):
                    yield process

    return lambda: list(members())


def kill_together(processes):
    """None of them sees another's death."""
    for number in signal.SIGSTOP, signal.SIGKILL:
        for process in processes:
            process.send_signal(number)


def in_use():
    """The arena's bytes, with one new queue among them."""
    gc.collect()
    return pq.Queue().stats().bytes_in_use


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def script(directory, code):
    path = Path(directory) / "script.py"
    path.write_text("import pickling_queue as pq\n" + textwrap.dedent(code))
    return path


def run(*command, timeout=280, **options):
    """Runs a program that must succeed, and returns what it printed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_script(directory, code, *args, **env):
    return run(sys.executable, script(directory, code), *args, env=os.environ | env)


def run_ranks(path, *args, ranks=2):
    """Runs a script, under torchrun for several ranks. It stays on loopback, and finds ranks.py."""
    torchrun = f"-m torch.distributed.run --standalone --nproc-per-node={ranks}".split()
    launcher = [*torchrun, "--local-addr=127.0.0.1"] if ranks > 1 else []
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parent)}
    return run(sys.executable, *launcher, path, *args, env=env)


def cargo_build(example):
    """Builds a Rust example as `scripts/test` does. Gives each target's file, by its name."""
    build = "cargo build --quiet --locked --all-features --message-format json --example"
    messages = map(json.loads, run(*build.split(), example, cwd=ROOT).splitlines())
    built = [it for it in messages if it["reason"] == "compiler-artifact"]
    return {it["target"]["name"]: Path(it["filenames"][0]) for it in built}


def rust_example(name):
    return cargo_build(name)[name]


def put_all(queue, items):
    for item in items:
        queue.put(item)


def relay(source, sink):
    while True:
        sink.put(source.get())


def through(obj, queue=None):
    queue = queue or pq.Queue()
    queue.put(obj)
    return queue.get_nowait()
