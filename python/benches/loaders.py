"""DataLoaders, and the memory of the workers that read a dataset."""

import functools
import importlib.resources
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.context import BaseContext
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

BATCH, PATHS = 32, 2_000_000


class Samples(Dataset[torch.Tensor]):
    """Every batch holds the same samples, so its sum is known."""

    def __len__(self) -> int:
        return 10**9

    def total(self) -> torch.Tensor:
        return torch.stack([self[index] for index in range(BATCH)]).sum()


class Ready(Samples):
    """Samples that cost nothing to make, so that moving the batches is all the work."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.samples = [torch.rand(shape) for _ in range(BATCH)]

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.samples[index % BATCH]


class Photos(Samples):
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(p for p in folder.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
        if not self.paths:
            raise SystemExit(f"there are no JPEGs in {folder}")

    def __getitem__(self, index: int) -> torch.Tensor:
        with Image.open(self.paths[index % BATCH % len(self.paths)]) as image:
            pixels = np.array(image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255


def sample_photos() -> Path:
    return Path(str(importlib.resources.files("sklearn.datasets.images")))


def cpu_seconds() -> float:
    """Of this process and its children, to the nanosecond."""
    family = psutil.Process(), *psutil.Process().children(recursive=True)
    threads = (stat for one in family for stat in Path(f"/proc/{one.pid}/task").glob("*/schedstat"))
    return sum(int(stat.read_text().split()[0]) for stat in threads) / 1e9


def batches_a_second(make: Callable[[], Samples], context: BaseContext) -> tuple[float, float]:
    dataset = make()
    total = dataset.total().item()
    batches = iter(DataLoader(dataset, BATCH, num_workers=2, multiprocessing_context=context))

    def take(at_least: int, seconds: float) -> tuple[int, float]:
        count, began = 0, time.perf_counter()
        # One from each worker, since they finish at about the same moments.
        while (elapsed := time.perf_counter() - began) < seconds or count < at_least:
            assert next(batches).sum().item() == total == next(batches).sum().item()
            count += 2
        return count, elapsed

    take(8, 0.2)
    cpu = cpu_seconds()
    count, elapsed = take(20, 1)
    return count / elapsed, (cpu_seconds() - cpu) / count


def paths() -> Iterator[str]:
    return (f"/data/imagenet/train/n{n % 1000:08}/n{n % 1000:08}_{n:07}.JPEG" for n in range(PATHS))


@functools.cache
def size_of_one_copy() -> float:
    """The paths' own bytes, with an offset for each, in MB."""
    return sum(len(path) + 8 for path in paths()) / 1e6


def memory_of_four_readers(make: Callable[[Iterator[str]], Sequence[str]]) -> float:
    """How much more a parent and four workers hold with the paths than with none, in MB of PSS."""
    context = multiprocessing.get_context("spawn")
    with context.Pool(1) as fresh:
        full = fresh.apply(_pss_of_family, (make, True))
    with context.Pool(1) as fresh:
        return (full - fresh.apply(_pss_of_family, (make, False))) / 1e6


def _pss_of_family(make: Callable[[Iterator[str]], Sequence[str]], is_full: bool) -> int:
    multiprocessing.current_process().daemon = False
    items, fork = make(paths() if is_full else iter(())), multiprocessing.get_context("fork")
    barrier = fork.Barrier(5)

    def read() -> None:
        assert all(items[index].endswith(".JPEG") for index in range(len(items)))
        barrier.wait()
        barrier.wait()

    workers = [fork.Process(target=read) for _ in range(4)]
    for worker in workers:
        worker.start()
    barrier.wait()
    family = psutil.Process(), *(psutil.Process(worker.pid) for worker in workers)
    pss = sum(member.memory_full_info().pss for member in family)
    barrier.wait()
    for worker in workers:
        worker.join()
    return pss
