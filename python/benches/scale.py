"""The arena at the size of a real job. Each case runs in a new program, with its own arena."""

import mmap
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import pickling_queue as pq

#: The smallest array that gets a block of its own.
ARRAY = np.zeros(1024)


def in_a_new_program(case: str, *arguments: object) -> float:
    command = sys.executable, __file__, case, *map(str, arguments)
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def received(queue: pq.Queue[Any], count: int) -> list[Any]:
    arrays = []
    for _ in range(count):
        queue.put(ARRAY)
        arrays.append(queue.get())
    return arrays


@contextmanager
def idle_forks(count: int) -> Iterator[None]:
    wait, go = os.pipe()
    children = [os.fork() or (os.close(go), os.read(wait, 1), os._exit(0)) for _ in range(count)]
    yield
    os.close(go)
    for child in children:
        os.waitpid(child, 0)


def round_trips(queue: pq.Queue[Any], seconds: float) -> tuple[float, float]:
    """Thousands for each second of CPU, and the longest `put` in milliseconds of CPU."""
    count, longest, began = 0, 0.0, time.thread_time()
    while (now := time.thread_time()) - began < seconds:
        queue.put(count)
        longest = max(longest, time.thread_time() - now)
        assert queue.get() == count
        count += 1
    return count / seconds / 1000, longest * 1000


def small_messages(arrays: str, forks: str) -> float:
    queue: pq.Queue[Any] = pq.Queue()
    held = received(queue, int(arrays))
    with idle_forks(int(forks)):
        rate, _ = round_trips(queue, 1)
    assert len(held) == int(arrays)
    return rate


def longest_put(arrays: str, forks: str) -> float:
    """While they are held, and then while the forks' deaths and the arrays are cleaned up after."""
    queue: pq.Queue[Any] = pq.Queue()
    held = received(queue, int(arrays))
    with idle_forks(int(forks)):
        _, while_held = round_trips(queue, 1)
    held.clear()
    # glibc merges the small chunks of so many objects in the next large `malloc`, whoever calls it.
    bytes(5000)
    _, afterwards = round_trips(queue, 3)
    assert queue.stats().bytes_cached < 16 << 20
    return max(while_held, afterwards)


def hold_fork_and_drop(arrays: str, kind: str) -> float:
    """Seconds, until the arena has given the pages back."""
    queue: pq.Queue[Any] = pq.Queue()
    began = time.perf_counter()
    count = int(arrays)
    held = [pq.empty(4, "i4") for _ in range(count)] if kind == "shared" else received(queue, count)
    with idle_forks(16):
        held.clear()
    pq.trim()
    assert queue.stats().bytes_in_use < 1 << 20
    return time.perf_counter() - began


def touch_pages(arrays: str) -> float:
    """The floor: seconds for the kernel to hand out and take back so many arrays' pages."""
    began = time.perf_counter()
    with mmap.mmap(-1, int(arrays) * ARRAY.nbytes) as memory:
        np.frombuffer(memory, "u1")[:: mmap.PAGESIZE] = 1
    return time.perf_counter() - began


def readers_cpu(kind: str) -> float:
    """Microseconds for each message, of 64 readers together, from when all of them are asleep."""
    count, stock = 640, multiprocessing.get_context("fork")
    ctx = pq.get_context("fork") if kind == "ours" else stock
    queue, totals = ctx.Queue(), stock.SimpleQueue()

    def read() -> None:
        totals.put(sum(iter(queue.get, None)))

    def cpu_seconds() -> float:
        files = (Path(f"/proc/{reader.pid}/schedstat") for reader in readers)
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9

    readers = [ctx.Process(target=read) for _ in range(64)]
    for reader in readers:
        reader.start()
    time.sleep(0.5)
    before = cpu_seconds()
    for number in range(count):
        queue.put(number)
        time.sleep(0.01)
    used = cpu_seconds() - before
    for _ in readers:
        queue.put(None)
    assert sum(totals.get() for _ in readers) == sum(range(count))
    return used / count * 1e6


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
