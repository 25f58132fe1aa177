"""Messages from one publisher to four subscribers, each in a process of its own."""

import multiprocessing
import pickle
import tempfile
import time
from typing import Any

import msgspec
import numpy as np
import zmq

import pickling_queue as pq

FORK = multiprocessing.get_context("fork")
SUBSCRIBERS, CAPACITY, STEPS, WEIGHTS = 4, 1024, 100_000, 45_000_000 // 4


class Ours:
    def __init__(self, capacity: int) -> None:
        self._broadcast = pq.Broadcast[Any](capacity)
        self.put = self.put_array = self._broadcast.put

    def subscribe(self) -> None:
        self.get = self.get_array = self._broadcast.subscribe().get

    def wait_for_subscribers(self) -> None:
        self._broadcast.wait_for_subscribers(SUBSCRIBERS)


class Zmq:
    """Set up to lose nothing, as ours does not. Arrays go as pyzmq's docs advise, with no copy."""

    def __init__(self, capacity: int) -> None:
        self._folder, self._capacity = tempfile.TemporaryDirectory(), capacity
        self._address = f"ipc://{self._folder.name}/socket"

    def subscribe(self) -> None:
        self._socket = zmq.Context().socket(zmq.SUB)
        self._socket.rcvhwm = self._capacity
        self._socket.connect(self._address)
        self._socket.subscribe(b"")
        self.get = self._socket.recv_pyobj

    def wait_for_subscribers(self) -> None:
        self._socket = socket = zmq.Context().socket(zmq.XPUB)
        socket.sndhwm, socket.xpub_nodrop, socket.xpub_verbose = self._capacity, 1, 1
        socket.bind(self._address)
        for _ in range(SUBSCRIBERS):
            socket.recv()
        self.put = socket.send_pyobj

    def put_array(self, array: np.ndarray) -> None:
        self._socket.send_multipart([pickle.dumps((array.dtype, array.shape)), array], copy=False)

    def get_array(self) -> np.ndarray:
        form, data = self._socket.recv_multipart(copy=False)
        dtype, shape = pickle.loads(form.buffer)
        return np.frombuffer(data.buffer, dtype).reshape(shape)


class NoChannel:
    """A floor: each process encodes or decodes with msgspec, and nothing travels.

    Each call has one Python frame, without which Ctrl-C could lose the result of a `get`.
    """

    def __init__(self, _: int) -> None:
        encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode
        encoded = [encode({"step": step, "loss": 0.5}) for step in range(STEPS)]
        self._encode, self._decode = encode, map(decode, encoded).__next__
        self._barrier = FORK.Barrier(SUBSCRIBERS + 1)
        self.subscribe = self.wait_for_subscribers = self._barrier.wait

    def put(self, obj: object) -> None:
        self._encode(obj)

    def get(self) -> Any:
        return self._decode()


def _start(channel: Any, work: Any, *args: object) -> list[Any]:
    workers = [FORK.Process(target=work, args=(channel, *args)) for _ in range(SUBSCRIBERS)]
    for worker in workers:
        worker.start()
    channel.wait_for_subscribers()
    return workers


def _join(workers: list[Any]) -> None:
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0


def _read_steps(channel: Any, count: int, done: pq.Queue[None]) -> None:
    channel.subscribe()
    get = channel.get
    assert all(get() == {"step": step, "loss": 0.5} for step in range(count))
    done.put(None)


def small_messages(kind: type) -> float:
    """Thousands a second, each of which all four have read."""
    channel, done, count = kind(CAPACITY), pq.Queue(), STEPS
    workers = _start(channel, _read_steps, count, done)
    began = time.perf_counter()
    for step in range(count):
        channel.put({"step": step, "loss": 0.5})
    for _ in workers:
        done.get()
    took = time.perf_counter() - began
    _join(workers)
    return count / took / 1000


def _read_weights(channel: Any, count: int, reads_all: bool, done: pq.Queue[None]) -> None:
    channel.subscribe()
    for version in range(count):
        weights = channel.get_array()
        assert weights[0] == weights[-1] == version and (not reads_all or weights.max() == version)
        done.put(None)


def weights(kind: type, reads_all: bool) -> float:
    """Milliseconds from the start of a put until all four have the array."""
    channel, done, count, times = kind(1 if kind is Ours else 2), pq.Queue(), 12, []
    workers = _start(channel, _read_weights, count, reads_all, done)
    array = np.zeros(WEIGHTS, "f4")
    for version in range(count):
        array[0] = array[-1] = version
        began = time.perf_counter()
        channel.put_array(array)
        for _ in workers:
            done.get()
        times.append(time.perf_counter() - began)
    _join(workers)
    # The first few touch new pages.
    return 1000 * float(np.mean(times[4:]))


def one_copy() -> float:
    source, targets = np.ones(WEIGHTS, "f4"), [np.ones(WEIGHTS, "f4") for _ in range(2)]
    began = time.perf_counter()
    for turn in range(8):
        np.copyto(targets[turn % 2], source)
    return 1000 * (time.perf_counter() - began) / 8
