"""`pq.Service` with one worker, against the executor, a Dask actor, and floors."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import loaders
import numpy as np
import torch
from own_loader import a_second

import pickling_queue as pq

FORK = pq.get_context("fork")
FRAME, WIDTH, BATCH, CLIENTS = (1080, 1920, 3), 768, 32, 256


def double(number: int) -> int:
    return 2 * number


class Plain:
    def double(self, number: int) -> int:
        return 2 * number

    def corners(self, frame: np.ndarray) -> int:
        return int(frame[0, 0, 0]) + int(frame[-1, -1, -1])


class Network:
    """One feed-forward layer of BERT's, with 4.7 million weights."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        layers = (
            torch.nn.Linear(WIDTH, 4 * WIDTH),
            torch.nn.GELU(),
            torch.nn.Linear(4 * WIDTH, WIDTH),
        )
        self.network = torch.nn.Sequential(*layers).requires_grad_(False)
        torch.set_num_threads(1)

    @pq.batched(max_size=BATCH)
    def predict(self, inputs: list[np.ndarray]) -> list[int]:
        return self.network(torch.from_numpy(np.stack(inputs))).argmax(1).tolist()


@contextlib.contextmanager
def _doubler(kind: str) -> Iterator[Callable[[int], Any]]:
    if kind == "ours":
        with pq.Service(Plain, mp_context=FORK) as service:
            yield lambda number: service.submit("double", number)
    elif kind == "our executor":
        with pq.Executor(1, FORK) as pool:
            yield lambda number: pool.submit(double, number)
    else:
        import dask
        from distributed import Client, LocalCluster

        local = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
        with (
            dask.config.set({"distributed.worker.multiprocessing-method": "fork"}),
            LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None, **local) as it,
            Client(it) as client,
        ):
            yield (client.submit(Plain, actor=True).result()).double


def round_trip(kind: str) -> float:
    """In microseconds."""
    with _doubler(kind) as call:

        def step() -> None:
            assert call(21).result() == 42

        return 1e6 / a_second(step)


def _frames() -> list[np.ndarray]:
    """More than the processor's cache holds, as a camera's would be."""
    return [np.full(FRAME, number, "u1") for number in range(16)]


def a_frame() -> float:
    """The milliseconds of CPU, in all processes."""
    with pq.Service(Plain, mp_context=FORK) as service:
        frames = _frames()
        for rounds in 2, 20:
            began = loaders.cpu_seconds()
            for number, frame in [*enumerate(frames)] * rounds:
                assert service.submit("corners", frame).result() == 2 * number
        return 1000 * (loaders.cpu_seconds() - began) / rounds / len(frames)


def one_copy() -> float:
    frames, target, began = _frames(), np.ones(FRAME, "u1"), time.process_time()
    for frame in frames * 20:
        np.copyto(target, frame)
    return 1000 * (time.process_time() - began) / 20 / len(frames)


def predictions(is_served: bool) -> float:
    """Thousands a second. If it `is_served`, each of 256 tasks awaits one call at a time."""
    inputs, network = list(np.eye(BATCH, WIDTH, dtype="f4")), Network()
    expected = network.predict(inputs)
    if not is_served:
        return BATCH * a_second(lambda: network.predict(inputs)) / 1000

    async def client(at: int, calls: int) -> None:
        for _ in range(calls):
            assert await service.call_async("predict", inputs[at % BATCH]) == expected[at % BATCH]

    async def main() -> float:
        for calls in 4, 40:
            began = time.perf_counter()
            await asyncio.gather(*(client(at, calls) for at in range(CLIENTS)))
        return CLIENTS * calls / (time.perf_counter() - began) / 1000

    with pq.Service(Network, mp_context=FORK) as service:
        return asyncio.run(main())
