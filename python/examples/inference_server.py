"""An asyncio server whose workers may crash, and whose model changes while it runs.

    python python/examples/inference_server.py

Each line that a client sends is a JSON list of numbers, and is answered with the model's output.
An executor runs the model, so the request of a worker that is killed is answered by another. The
weights are on a broadcast that keeps the newest, so a new worker starts with those, and an old one
takes them before its next request.

The server listens on a Unix socket in a temporary folder, and this script is its client too.
"""

import asyncio
import contextlib
import json
import os
import signal
import tempfile
import time
from pathlib import Path
from queue import Empty
from typing import Any

import numpy as np

import pickling_queue as pq

WORKERS, FEATURES = 2, 512


class Model:
    """A worker's copy. The pool's initializer sets it up."""

    updates: pq.Subscriber[Any]
    version: int
    weights: np.ndarray

    @classmethod
    def set_up(cls, versions: pq.Broadcast[Any]) -> None:
        cls.updates = versions.subscribe()
        cls.version, cls.weights = cls.updates.get()

    @classmethod
    def predict(cls, features: np.ndarray) -> dict[str, Any]:
        with contextlib.suppress(Empty):
            cls.version, cls.weights = cls.updates.get_nowait()
        time.sleep(0.01)  # A real model takes a while.
        output = float((cls.weights @ features).mean())
        return {"output": output, "version": cls.version, "worker": os.getpid()}


async def serve(
    pool: pq.Executor, requests: asyncio.StreamReader, answers: asyncio.StreamWriter
) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.closing(answers):
        async for line in requests:
            try:
                answer = await loop.run_in_executor(pool, Model.predict, np.array(json.loads(line)))
            except (ValueError, TypeError, TimeoutError, pq.WorkerDied) as error:
                answer = {"error": str(error)}
            answers.write(json.dumps(answer).encode() + b"\n")
            await answers.drain()


async def ask(path: Path, count: int) -> list[dict[str, Any]]:
    """One client, which sends `count` requests in turn."""
    answers, requests = await asyncio.open_unix_connection(path)
    with contextlib.closing(requests):
        requests.write((json.dumps([1 / FEATURES] * FEATURES).encode() + b"\n") * count)
        return [json.loads(await answers.readline()) for _ in range(count)]


async def ask_from_many(path: Path) -> list[dict[str, Any]]:
    clients = await asyncio.gather(*(ask(path, 25) for _ in range(8)))
    return [answer for answers in clients for answer in answers]


async def main(path: Path) -> None:
    versions = pq.Broadcast(1, overwrite=True)
    await versions.put_async((1, np.full((FEATURES, FEATURES), 1.0)))
    with pq.Executor(
        WORKERS, initializer=Model.set_up, initargs=(versions,), retries=1, timeout=60
    ) as pool:
        async with await asyncio.start_unix_server(lambda *ends: serve(pool, *ends), path):
            (first,) = await ask(path, 1)
            # With eight clients on two workers, it is in the middle of a request by then.
            asyncio.get_running_loop().call_later(0.2, os.kill, first["worker"], signal.SIGKILL)
            answers = await ask_from_many(path)
            right = sum(answer.get("output") == 1 for answer in answers)
            print(f"{right} of {len(answers)} requests were answered, though a worker was killed")

            await versions.put_async((2, np.full((FEATURES, FEATURES), 2.0)))
            answers = await ask_from_many(path)
            new = sum(answer.get("output") == 2 for answer in answers)
            workers = len({answer.get("worker") for answer in answers})
            print(f"{new} of {len(answers)} then had the new weights, from {workers} workers")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder) / "socket"))
