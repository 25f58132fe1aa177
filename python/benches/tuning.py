"""`num_workers="auto"` against the best of a grid of fixed settings.

The loop takes 5 ms for each step, asleep, as it would beside a GPU. The clock covers the loader's
whole life, with its start and the tuning.
"""

import functools
import itertools
import time
import warnings
from pathlib import Path
from typing import Any

import loaders
import torch

import pickling_queue as pq

STEP, BATCH, SECONDS = 0.005, 8, 8
GRID = list(itertools.product((1, 2, 4, 8, 16, 32), (2, 8)))


class Sleeping(loaders.Samples):
    """Each read waits as for a server."""

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.008)
        return torch.full((3, 64, 64), float(index % BATCH))


class Uneven(loaders.Photos):
    """One sample in 50 is decoded 30 times over."""

    def __getitem__(self, index: int) -> torch.Tensor:
        for _ in range(29 if index % 50 == 49 else 0):
            super().__getitem__(0)
        return super().__getitem__(index)


WORK = {
    "JPEGs": loaders.Photos,
    "reads that sleep": lambda _: Sleeping(),
    "one slow sample in 50": Uneven,
}


def _rate(work: str, photos: Path, seconds: float, **setting: Any) -> float:
    data, began = WORK[work](photos), time.perf_counter()
    with warnings.catch_warnings(action="ignore"):  # There may be fewer cores than workers.
        loader = pq.DataLoader(data, BATCH, multiprocessing_context="fork", **setting)
    for count, batch in enumerate(loader):
        assert batch[0].equal(data[count * BATCH]) if count == 0 else len(batch) == BATCH
        time.sleep(STEP)
        if (took := time.perf_counter() - began) >= seconds:
            break
    return (count + 1) / took


def auto(work: str, photos: Path) -> float:
    return _rate(work, photos, SECONDS, num_workers="auto")


@functools.cache
def _best_setting(work: str, photos: Path) -> dict[str, int]:
    settings = [{"num_workers": workers, "prefetch_factor": ahead} for workers, ahead in GRID]
    best = max(settings, key=lambda it: _rate(work, photos, SECONDS / 4, **it))
    print(f"The best fixed setting for {work} is {best}.")
    return best


def best_fixed(work: str, photos: Path) -> float:
    """It is measured afresh, since the best of many figures is partly luck."""
    return _rate(work, photos, SECONDS, **_best_setting(work, photos))
