"""How soon a later epoch begins under forkserver, and what its four workers take.

Each figure comes from a run of this file as a program, since every worker runs the script again.
"""

import functools
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import loaders
import psutil
import torch

import pickling_queue as pq

WORKERS, BATCH = 4, 4


@functools.cache
def _figures(kind: str, photos: Path, _turn: int) -> list[float]:
    done = subprocess.run([sys.executable, __file__, kind, photos], capture_output=True, check=True)
    return json.loads(done.stdout)


def _in_turn(at: int) -> object:
    """Each call takes one figure from another run. Rows that want the other figure use the same."""
    turns: dict[str, int] = {}

    def figure(kind: str, photos: Path) -> float:
        turns[kind] = turns.get(kind, 0) + 1
        return _figures(kind, photos, turns[kind])[at]

    return figure


#: In milliseconds, and in MiB of PSS over all the program's other processes.
first_batch, memory = _in_turn(0), _in_turn(1)


def main(kind: str, photos: str) -> None:
    warnings.simplefilter("ignore")  # There may be fewer cores than workers.
    make = pq.DataLoader if kind == "pq.DataLoader" else torch.utils.data.DataLoader
    context = pq.get_context("forkserver") if kind == "our context" else "forkserver"
    data = torch.utils.data.Subset(loaders.Photos(Path(photos)), range(16 * WORKERS * BATCH))
    loader = make(data, BATCH, num_workers=WORKERS, multiprocessing_context=context)
    expected, began = list(loader), time.perf_counter()
    batches = iter(loader)
    assert next(batches).equal(expected[0])
    took = time.perf_counter() - began
    assert all(next(batches).equal(it) for it in expected[1 : 8 * WORKERS])
    others = psutil.Process().children(recursive=True)
    print([1000 * took, sum(it.memory_full_info().pss for it in others) / 2**20])


if __name__ == "__main__":
    main(*sys.argv[1:])
