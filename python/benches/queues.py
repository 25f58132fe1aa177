"""One process puts, and this one gets and checks every message."""

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
import py_sharedmemory
import torch

import pickling_queue as pq

SECONDS = 0.5


@contextlib.contextmanager
def sender(work: Callable[[], None]) -> Iterator[None]:
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def rate(step: Callable[[int], int], warm_up: int) -> float:
    """Calls `step`, which is given the count so far and returns the new one, for a fixed time."""
    count = 0
    while count < warm_up:
        count = step(count)
    first, began = count, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < SECONDS:
        count = step(count)
    return (count - first) / elapsed


def jobs_a_second(make: Callable[[], Any], many: bool) -> float:
    """In thousands."""
    queue, indices, path = make(), list(range(8)), "train/n01440764/n014_1002.JPG"

    def send() -> None:
        jobs = (
            {"id": n, "path": path, "indices": indices, "scale": 0.5} for n in itertools.count()
        )
        while many:
            queue.put_many(list(itertools.islice(jobs, 100)))
        for job in jobs:
            queue.put(job)

    def receive(count: int) -> int:
        for number in range(count, count + 100):
            assert queue.get()["id"] == number
        return count + 100

    def receive_many(count: int) -> int:
        for job in queue.get_many():
            assert job["id"] == count
            count += 1
        return count

    with sender(send):
        return rate(receive_many if many else receive, warm_up=20_000) / 1000


def jobs_at_the_floor() -> float:
    """The quickest codec there is, which pickles nothing, and an empty message on our queue."""
    queue, indices, path = pq.Queue[None](1024), list(range(8)), "train/n01440764/n014_1002.JPG"
    encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode
    encoded = encode({"id": 1, "path": path, "indices": indices, "scale": 0.5})

    def send() -> None:
        jobs = (
            {"id": n, "path": path, "indices": indices, "scale": 0.5} for n in itertools.count()
        )
        for job in jobs:
            encode(job)
            queue.put(None)

    def receive(count: int) -> int:
        for _ in range(100):
            assert (queue.get() or decode(encoded))["id"] == 1
        return count + 100

    with sender(send):
        return rate(receive, warm_up=20_000) / 1000


def buffers_a_second(kind: str, size: int, make: Callable[[], Any]) -> float:
    queue, source = make(), np.ones(size // 4, np.float32)

    def send() -> None:
        while True:
            # A new tensor each time: torch's queue would share an old one, and copy nothing.
            queue.put(torch.from_numpy(source) if kind == "torch" else source)

    def receive(count: int) -> int:
        assert torch.as_tensor(queue.get()).sum().item() == len(source)
        return count + 1

    with sender(send):
        return rate(receive, warm_up=8)


def through_a_pipe(ctx: Any, size: int) -> float:
    """Arrays of `size` bytes a second. The receiver sums each."""
    (reader, writer), count = ctx.Pipe(), min(20_000, 400_000_000 // size)
    array = np.ones(size // 4, "f4")
    sender = ctx.Process(target=lambda: [writer.send(array) for _ in range(count + 4)])
    sender.start()
    for _ in range(4):
        reader.recv()
    began = time.perf_counter()
    assert all(reader.recv().sum() == size // 4 for _ in range(count))
    took = time.perf_counter() - began
    sender.join()
    return count / took


class SharedMemoryPair:
    """py-sharedmemory's two ends, as one queue."""

    def __init__(self) -> None:
        fork = multiprocessing.get_context("fork")
        sending, receiving = py_sharedmemory.create_shared_memory_pair(2, ctx=fork)
        self.put, self.get = sending.put, receiving.get
