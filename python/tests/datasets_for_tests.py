"""Datasets that show what a loader did with them, and that fail on request."""

import os
import random
import signal
import time

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import pickling_queue as pq


def draws():
    return torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()])


def plain(data):
    if isinstance(data, torch.Tensor):
        return data.tolist()
    return [*map(plain, data)] if isinstance(data, list | tuple) else data


def batches(loader):
    return [plain(batch) for batch in loader]


def indices(loader):
    return [index for batch in loader for index in batch[0].tolist()]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(3600)


def fail():
    raise KeyError("no such file")


class Noisy(Dataset):
    """Each sample is its index and three random numbers. It calls `fault` the first `times`."""

    def __init__(self, length=24, bad=(), fault=die, times=1 << 30):
        self.bad, self.fault, self.times = bad, fault, times
        self.loads = pq.share(np.zeros(length, "i8"))

    def __len__(self):
        return len(self.loads)

    def __getitem__(self, index):
        self.loads[index] += 1
        if index in self.bad and self.loads[index] <= self.times:
            self.fault()
        return index, draws()


class Together(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Stream(IterableDataset):
    """Its shards differ in length, and each is in a random order."""

    def __init__(self, length=40, **faults):
        self.samples = Noisy(length, **faults)

    def shard(self):
        info, length = get_worker_info(), len(self.samples)
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return [n for n in range(length) if n * n * workers // length**2 == worker]

    def __iter__(self):
        own = self.shard()
        random.shuffle(own)
        return map(self.samples.__getitem__, own)


class KeepsPlace(Stream):
    place = 0

    def __iter__(self):
        own = self.shard()
        while self.place < len(own):
            self.place += 1
            yield self.samples[own[self.place - 1]]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]
