"""The CPU time of a `put` and a `get` in one process, and of what they are compared with.

Run as `messages.py KIND WAY COUNT`, it makes that many round trips, for callgrind to count.
"""

import dataclasses
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

import pickling_queue as pq

SIZE = 50_000_000
LARGE = "an Arrow table", "pandas' text", "a polars frame", "a Pillow image", "bytes"
PATH = "train/n01440764/n014_1002.JPG"


@dataclasses.dataclass
class Job:
    id: int
    path: str
    indices: list[int]
    scale: float


class Sample(NamedTuple):
    image: Any
    label: int


def four(make: Callable[[int], object]) -> dict[str, object]:
    return {name: make(16) for name in ("observation", "action", "reward", "done")}


def tensors() -> dict[str, object]:
    import torch

    return four(torch.rand)


SMALL: dict[str, Callable[[], Any]] = {
    "the job as a dict": lambda: dataclasses.asdict(Job(1, PATH, [*range(8)], 0.5)),
    "100 rows": lambda: [{"id": n, "name": f"row {n}", "x": n / 3, "ok": True} for n in range(100)],
    "a dataclass": lambda: Job(1, PATH, [*range(8)], 0.5),
    "a named tuple with a small array": lambda: Sample(np.ones(16, "f4"), 3),
    "a dict of four small arrays": lambda: four(lambda size: np.ones(size, "f4")),
    "an array of 64 KiB": lambda: np.ones(16 << 10, "f4"),
    "a dict of four small tensors": tensors,
    "a message that the codec declines": lambda: {"id": 1, "path": PATH, "roots": [1j, -1j]},
}


def round_trip(obj: object, way: str) -> Callable[[], Any]:
    if way == "pickle":
        return lambda: pickle.loads(pickle.dumps(obj, 5))
    if way == "msgspec":
        encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(type(obj)).decode
        return lambda: decode(encode(obj))
    queue = pq.Queue()
    if way == "the floor":
        # The quickest codec there is, which pickles nothing, and an empty message on our queue.
        encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(type(obj)).decode
        return lambda: queue.put(None) or queue.get() or decode(encode(obj))  # type: ignore[func-returns-value]
    return lambda: queue.put(obj) or queue.get()  # type: ignore[func-returns-value]


def cpu_seconds(step: Callable[[], object], count: int) -> float:
    began = time.process_time()
    for _ in range(count):
        step()
    return (time.process_time() - began) / count


def microseconds(kind: str, way: str) -> float:
    step = round_trip(obj := SMALL[kind](), way)
    assert repr(step()) == repr(obj)
    return cpu_seconds(step, int(0.1 / cpu_seconds(step, 200))) * 1e6


def instructions(kind: str, way: str) -> float:
    """For one round trip: the difference between a long run and a short one."""

    def count(trips: int) -> int:
        command = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null", sys.executable]
        command += [__file__, kind, way, str(trips)]
        environment = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
        said = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | environment, check=True
        )
        return int(re.findall(r"Collected : (\d+)", said.stderr)[0])

    return (count(5100) - count(100)) / 5000


def text() -> Any:
    import pyarrow as pa

    return pa.array(np.arange(SIZE // 16) + 10**7).cast(pa.large_string())


def large(kind: str) -> Any:
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    from PIL import Image

    columns = {name: np.arange(SIZE // 32, dtype="f8") for name in "abcd"}
    makers: dict[str, Callable[[], Any]] = {
        "an Arrow table": lambda: pa.table(columns),
        "pandas' text": lambda: pd.Series(text(), dtype="str"),
        "a polars frame": lambda: pl.DataFrame(columns),
        "a Pillow image": lambda: Image.new("RGB", (5000, SIZE // 20_000), "teal"),
        "bytes": lambda: b"a" * SIZE,
    }
    return makers[kind]()


def milliseconds(kind: str) -> float:
    step = round_trip(obj := large(kind), "ours")
    assert step().equals(obj) if hasattr(obj, "equals") else step() == obj
    step()
    return cpu_seconds(step, 5) * 1e3


def floor(kind: str) -> float:
    """One `memcpy` between pages that are in use, and for some a copy into a new object."""
    source, target = np.ones(SIZE, "u1"), np.ones(SIZE, "u1")
    copies: list[Callable[[], object]] = [lambda: np.copyto(target, source)]
    if kind == "a Pillow image":
        copies.append(large(kind).copy)
    if kind == "bytes":
        copies.append(target.tobytes)
    return sum(cpu_seconds(it, 5) for it in copies) * 1e3


def every_four_seconds(is_ours: bool) -> float:
    """Milliseconds of CPU for one array, once the pace has been steady for three."""
    source, target = np.ones(SIZE, "u1"), np.ones(SIZE, "u1")
    step = round_trip(source, "ours") if is_ours else lambda: np.copyto(target, source)
    # Small messages in between give the arena the chance to let its pages go.
    small, times = round_trip(0, "ours"), []
    for _ in range(4 if is_ours else 1):
        for _ in range(40):
            time.sleep(0.1)
            small()
        times.append(cpu_seconds(step, 1))
    return times[-1] * 1e3


if __name__ == "__main__":
    cpu_seconds(round_trip(SMALL[sys.argv[1]](), sys.argv[2]), int(sys.argv[3]))
