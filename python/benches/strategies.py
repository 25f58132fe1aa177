"""The Python side of `cargo bench --bench strategies`. It answers each line with one of JSON."""

import bz2
import functools
import gzip
import io
import json
import lzma
import pickle
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import lz4.frame
import numpy as np

import pickling_queue as pq

FOLDER, ROUNDS = Path(sys.argv[1]), 5
COMPRESSORS: dict[str, tuple[Callable[[bytes], bytes], Callable[[bytes], bytes]]] = {
    "zlib": (lambda data: zlib.compress(data, 3), zlib.decompress),
    "gzip": (lambda data: gzip.compress(data, 3), gzip.decompress),
    "bz2": (lambda data: bz2.compress(data, 3), bz2.decompress),
    "xz": (lambda data: lzma.compress(data, preset=3), lzma.decompress),
    "lzma": (lambda data: lzma.compress(data, lzma.FORMAT_ALONE, preset=3), lzma.decompress),
    "lz4": (lz4.frame.compress, lz4.frame.decompress),
}


@functools.lru_cache(1)
def make(data: str) -> Any:
    if data == "dict":
        return {str(number): number for number in range(1_000_000)}
    if data == "list":
        return list(range(1_000_000))
    array = np.random.default_rng(0).random(10_000_000)
    array[: {"random": 0, "half ones": len(array) // 2, "all ones": len(array)}[data]] = 1
    return array


def export(data: str) -> str:
    joblib.dump(make(data), FOLDER / "exported")
    return str(FOLDER / "exported")


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), (time.perf_counter() - start) * 1e3


def round_trip(data: str, compressor: str, buffering: str, pickler: str) -> list[float]:
    value, path, memory = make(data), FOLDER / "python", io.BytesIO()

    def write(file: Any) -> None:
        if pickler == "joblib":
            joblib.dump(value, file, compress=0 if compressor == "none" else (compressor, 3))
        elif compressor == "none":
            pickle.dump(value, file, 5)
        else:
            file.write(COMPRESSORS[compressor][0](pickle.dumps(value, 5)))

    def read(file: Any) -> Any:
        if pickler == "joblib":
            return joblib.load(file)
        if compressor == "none":
            return pickle.load(file)
        return pickle.loads(COMPRESSORS[compressor][1](file.read()))

    def through(mode: str, work: Callable[[Any], Any]) -> Any:
        if buffering == "memory":
            memory.seek(0)
            return work(memory)
        if (pickler, buffering) == ("joblib", "none"):
            return work(path)
        with path.open(mode, buffering=0 if buffering == "none" else -1) as file:
            return work(file)

    _, dumping = timed(lambda: through("wb", write))
    loaded, loading = timed(lambda: through("rb", read))
    assert np.array_equal(loaded, value) if isinstance(value, np.ndarray) else loaded == value
    size = len(memory.getbuffer()) or path.stat().st_size
    path.unlink(missing_ok=True)
    return [dumping, loading, size / 1e6]


def row(work: str, peer: str, pairs: list[tuple[float, float]], goal: float) -> str:
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(theirs / ours for ours, theirs in pairs)
    met = "yes" if ratio >= goal else "**no**"
    return f"| {work} | {ours:.0f} ms | {peer}: {theirs:.0f} ms | {ratio:.2f}x | {goal}x | {met} |"


# In a new process each time, so that no memory is left over from the last round.
LOAD = """
import sys, time, torch, pickling_queue as pq
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
load, before, start = eval(sys.argv[1]).load, peak(), time.perf_counter()
loaded = load(sys.argv[2])
print((time.perf_counter() - start) * 1e3, (peak() - before) / 1e9)
assert len(loaded) == 250 and all(w.min() == w.max() == int(n) for n, w in loaded.items())
"""


def checkpoint() -> list[str]:
    import torch

    path = FOLDER / "checkpoint.pt"
    torch.save({str(n): torch.full((1000, 1000), float(n)) for n in range(250)}, path)

    def load(module: str) -> list[float]:
        output = subprocess.check_output([sys.executable, "-c", LOAD, module, path])
        return list(map(float, output.split()))

    rounds = [(load("pq"), load("torch")) for _ in range(ROUNDS)]
    peak = max(ours[1] for ours, _ in rounds)
    return [
        row("Loading a 1 GB checkpoint", "torch.load", [(a[0], b[0]) for a, b in rounds], 1),
        f"| Its peak memory | {peak:.3f} GB | the data: 1 GB | {peak:.2f}x | under 1.1x"
        f" | {'yes' if peak < 1.1 else '**no**'} |",
    ]


def fingerprint() -> list[str]:
    from datasets.fingerprint import Hasher

    value = make("dict")
    pairs = [
        (timed(lambda: pq.fingerprint(value))[1], timed(lambda: Hasher.hash(value))[1])
        for _ in range(3)
    ]
    return [row("Fingerprint of the dict", "datasets' Hasher", pairs, 10)]


for line in sys.stdin:
    name, *arguments = line.strip().split(",")
    print(json.dumps(globals()[name](*arguments)), flush=True)
