"""`pq.cached` on real JPEGs, which are decoded and scaled, then cropped and flipped at random."""

import mmap
import multiprocessing
import os
import random
import time
from pathlib import Path
from typing import Any

import loaders
import numpy as np
import psutil
import torch
from PIL import Image

import pickling_queue as pq

COUNT, SCALED, CROPPED = 1024, 256, 224
FORK = multiprocessing.get_context("fork")


class Decoded(torch.utils.data.Dataset[tuple[Image.Image, int]]):
    def __init__(self, folder: Path, count: int = COUNT) -> None:
        self.paths, self.count = loaders.Photos(folder).paths, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        with Image.open(self.paths[index % len(self.paths)]) as image:
            return image.convert("RGB").resize((SCALED, SCALED), Image.Resampling.BILINEAR), index


class Written(Decoded):
    """A floor: it only writes the pixels to new shared memory, and gives the transform a copy."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.memory = mmap.mmap(-1, COUNT * SCALED * SCALED * 3)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        image, label = super().__getitem__(index)
        pixels = image.tobytes()
        self.memory[index * len(pixels) : (index + 1) * len(pixels)] = pixels
        return image.copy(), label


def augment(sample: tuple[Image.Image, int]) -> tuple[torch.Tensor, int]:
    (image, label), (x, y) = sample, random.choices(range(SCALED - CROPPED + 1), k=2)
    image = image.crop((x, y, x + CROPPED, y + CROPPED))
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255, label


class Augmented(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return augment(self.samples[index])


def _epoch(loader: Any) -> float:
    began = time.perf_counter()
    labels = torch.cat([labels for _, labels in loader])
    took = time.perf_counter() - began
    assert sorted(labels.tolist()) == list(range(COUNT))
    return COUNT / took


def images_a_second(folder: Path, kind: str, is_first: bool = False) -> float:
    """Over a whole epoch, which includes starting its two workers."""
    data: Any = Written(folder) if kind == "the floor" else Decoded(folder)
    if kind == "a decoded list":
        data = [data[index] for index in range(COUNT)]
    data = pq.cached(data, transform=augment) if kind == "cached" else Augmented(data)
    make = torch.utils.data.DataLoader if kind == "stock" else pq.DataLoader
    loader = make(data, loaders.BATCH, shuffle=True, num_workers=2, multiprocessing_context="fork")
    if kind == "cached" and not is_first:
        _epoch(loader)
    return _epoch(loader)


def _rank(folder: Path, name: str, rank: int, barrier: Any) -> None:
    data = pq.cached(Decoded(folder, 2 * COUNT), transform=lambda it: it[1], name=name)
    sampler = torch.utils.data.DistributedSampler(data, 2, rank)
    loader = pq.DataLoader(data, 32, sampler=sampler, num_workers=4, persistent_workers=True)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        assert sum(map(len, loader)) == COUNT
        barrier.wait()
    barrier.wait()


def _shared_megabytes_of_ranks(folder: Path) -> float:
    barrier, name = FORK.Barrier(3), f"bench-{os.getpid()}"
    ranks = [FORK.Process(target=_rank, args=(folder, name, rank, barrier)) for rank in range(2)]
    before = psutil.virtual_memory().shared
    for rank in ranks:
        rank.start()
    barrier.wait(), barrier.wait()
    used = psutil.virtual_memory().shared - before
    barrier.wait()
    for rank in ranks:
        rank.join()
    return used / 1e6


def _send_figure(folder: Path, figure: Any) -> None:
    figure.value = _shared_megabytes_of_ranks(folder)


def memory_of_two_ranks(folder: Path) -> float:
    """The shared memory that they add to the machine's, in MB. They inherit no arena."""
    spawn = multiprocessing.get_context("spawn")
    (fresh := spawn.Process(target=_send_figure, args=(folder, figure := spawn.Value("d")))).start()
    fresh.join()
    assert fresh.exitcode == 0
    return float(figure.value)


def one_copy() -> float:
    return 2 * COUNT * SCALED * SCALED * 3 / 1e6
