"""`pq.save` and `pq.load` against each format's own library. docs/benchmarks.md has the method.

python python/benches/files.py [WORD ...]

Words pick the rows whose titles contain them all.
"""

import gc
import os
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

import pickling_queue as pq

ROUNDS = 7
Work = Callable[[], Any]


def in_a_fork(work: Work) -> Any:
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.write(writer, pickle.dumps(work()))
        os._exit(0)
    os.close(writer)
    assert os.waitpid(child, 0)[1] == 0
    with open(reader, "rb") as result:
        return pickle.load(result)


def peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def cost(work: Work, check: Callable[[Any], bool], prepare: Work | None) -> tuple[float, float]:
    """Its milliseconds, and the rise of the peak of memory."""
    arguments = [prepare()] if prepare else []
    Path("/proc/self/clear_refs").write_text("5")
    before, began = peak_megabytes(), time.perf_counter()
    result = work(*arguments)
    spent = (time.perf_counter() - began) * 1000, peak_megabytes() - before
    assert check(result)
    return spent


def compare(
    title: str,
    ours: Work,
    peers: dict[str, Work],
    check: Callable[[Any], bool],
    prepare: Any = None,
) -> None:
    if not all(word in title for word in sys.argv[1:]):
        return
    works = [partial(cost, work, check, prepare) for work in (ours, *peers.values())]
    mine, *others = zip(*([in_a_fork(work) for work in works] for _ in range(ROUNDS)), strict=True)
    for peer, theirs in zip(peers, others, strict=True):
        (time_a, memory_a), (time_b, memory_b) = (np.median(it, axis=0) for it in (mine, theirs))
        ratio = statistics.median(a[0] / b[0] for a, b in zip(mine, theirs, strict=True))
        print(
            f"| {title} | {time_a:.0f} ms, {memory_a:.0f} MiB | {peer}: {time_b:.0f} ms, "
            f"{memory_b:.0f} MiB | {ratio:.2f}x |",
            flush=True,
        )


def dump(value: Any, protocol: int = 5) -> None:
    Path("a.pkl").unlink(missing_ok=True)
    with open("a.pkl", "wb") as file:
        pickle.dump(value, file, protocol)


def undump() -> Any:
    with open("a.pkl", "rb") as file:
        return pickle.load(file)


def loads(title: str, write: Work, check: Callable[[Any], bool]) -> None:
    if all(word in title for word in sys.argv[1:]):
        in_a_fork(write)
        compare(title, partial(pq.load, "a.pkl"), {"pickle": undump}, check)


def records() -> list[dict[str, Any]]:
    return [{"id": n, "name": f"item {n}", "score": n / 7, "tags": [1, 2]} for n in range(300_000)]


def tiny() -> list[Any]:
    return [np.arange(4.0) + n for n in range(100_000)]


def pickles() -> None:
    def are_tiny(value: Any) -> bool:
        return bool(np.array_equal(value, tiny()))

    loads("Loading 300,000 small dicts", lambda: dump(records()), lambda it: it == records())
    for protocol in 4, 5:
        title = f"Loading 100,000 tiny arrays, protocol {protocol}"
        loads(title, lambda protocol=protocol: dump(tiny(), protocol), are_tiny)
        title = f"Loading a pickled array of 256 MiB, protocol {protocol}"
        loads(title, lambda protocol=protocol: dump(np.ones(1 << 25), protocol), np.all)
    loads("Loading 100,000 tiny arrays that we saved", lambda: pq.save(tiny(), "a.pkl"), are_tiny)
    ours = partial(pq.save, file="a.pkl")
    compare(
        "Saving 100,000 tiny arrays", ours, {"pickle": dump}, lambda _: are_tiny(undump()), tiny
    )


def shared() -> None:
    for count in 1500, 6000:
        in_a_fork(lambda count=count: pq.save([np.ones(1 << 14) for _ in range(count)], "a.joblib"))
        compare(
            f"Loading {count:,} arrays of 128 KiB with share=True",
            partial(pq.load, "a.joblib", share=True),
            {"without it": partial(pq.load, "a.joblib")},
            lambda arrays, count=count: len(arrays) == count and all(map(np.all, arrays)),
        )


def gigabytes() -> None:
    def total(load: Callable[[str], Any], path: str) -> Work:
        """Every element is read, since a library that maps the file has read none."""

        def work() -> Any:
            loaded = load(path)
            parts = loaded.values() if isinstance(loaded, dict) else [loaded]
            return sum(int(np.asarray(part).view("i8").sum()) for part in parts), loaded

        return work

    def is_whole(result: Any) -> bool:
        return bool(result[0] == 125_000_000)

    def ones(count: int) -> Any:
        return np.ones(count, "i8").view("f4")

    in_a_fork(lambda: np.save("a.npy", ones(125_000_000)))
    peers = {"numpy.load": total(np.load, "a.npy")}
    compare("Reading a .npy of 1 GB", total(pq.load, "a.npy"), peers, is_whole)
    os.remove("a.npy")

    path = "a.safetensors"
    in_a_fork(
        lambda: safetensors.numpy.save_file({str(n): ones(500_000) for n in range(250)}, path)
    )

    def copied(path: str) -> Any:
        return {name: it.clone() for name, it in safetensors.torch.load_file(path).items()}

    peers = {
        "safetensors.numpy": total(safetensors.numpy.load_file, path),
        "safetensors.torch, which maps it": total(safetensors.torch.load_file, path),
        "the same, copied to memory": total(copied, path),
    }
    compare("Reading safetensors of 1 GB", total(pq.load, path), peers, is_whole)
    floor = {"filling new memory on one core": lambda: (int(np.ones(125_000_000, "i8").sum()),)}
    compare("Reading safetensors of 1 GB, beside a floor", total(pq.load, path), floor, is_whole)


if __name__ == "__main__":
    torch.set_num_threads(1)  # Its threads do not survive a fork.
    print("| Work | Ours | Compared with | Our time against theirs |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # What is imported on first use is no part of the work.
        pq.save([np.ones(1), torch.ones(1)], "a.pkl")
        pq.load("a.pkl")
        gc.freeze()  # Or each collection would go through all of torch, and copy its pages.
        pickles()
        shared()
        gigabytes()
