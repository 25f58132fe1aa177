"""`pq.DataLoader` against torch's and SPDL's, and on a GPU against no loader at all."""

import functools
import itertools
import multiprocessing
import random
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from loaders import BATCH, Samples
from torch.utils.data import DataLoader, default_collate

import pickling_queue as pq

GPU_WORKERS = 12


class ManyTensors(Samples):
    def __init__(self) -> None:
        self.samples = [{f"feature {n}": torch.rand(4) for n in range(100)} for _ in range(BATCH)]

    def __getitem__(self, index: int) -> Any:
        return self.samples[index % BATCH]


class Tokens(Samples):
    def __init__(self) -> None:
        self.samples = [torch.randint(50_000, [16 + 15 * n]) for n in range(BATCH)]

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.samples[index % BATCH]

    @staticmethod
    def collate(samples: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        ids = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=-1)
        return {"input_ids": ids, "attention_mask": ids >= 0, "labels": torch.arange(len(ids))}


def _batches_of(dataset: Samples) -> Iterator[Any]:
    while True:
        yield default_collate([dataset[index] for index in range(BATCH)])


def _spdl(dataset: Samples) -> Iterable[Any]:
    """Two subprocesses, each with a pool of segments that is sized as its docs advise."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    size, source = 2 * BATCH * dataset[0].nbytes, functools.partial(_batches_of, dataset)
    both = [
        iterate_in_subprocess(
            source, buffer_size=2, mp_context="fork", arena=SharedMemorySegmentPool(size, 5)
        )
        for _ in range(2)
    ]
    # It holds no batch, since one that outlives its pool cannot be released.
    yield from map(next, itertools.cycle([iter(one) for one in both]))


def loader_of(
    kind: str, dataset: Samples, workers: int = 2, size: int = BATCH, **options: Any
) -> Iterable[Any]:
    options["collate_fn"] = getattr(dataset, "collate", None)
    if kind == "SPDL's arena":
        return _spdl(dataset)
    if kind == "no workers":
        return DataLoader(dataset, size, **options)
    context = pq.get_context("fork") if kind == "our context" else "fork"
    make = pq.DataLoader if kind == "ours" else DataLoader
    return make(dataset, size, num_workers=workers, multiprocessing_context=context, **options)


def a_second(step: Callable[[], object], finish: Callable[[], object] = tuple) -> float:
    """After a warm-up. Steps come in pairs, since two workers finish at about the same moments."""
    for at_least, seconds in (8, 0.2), (20, 1):
        count, began = 0, time.perf_counter()
        while time.perf_counter() - began < seconds or count < at_least:
            step(), step()
            count += 2
        finish()
    return count / (time.perf_counter() - began)


def _last_value(batch: Any) -> float:
    return (next(iter(batch.values())) if isinstance(batch, dict) else batch).view(-1)[-1].item()


def batches_a_second(make: Callable[[], Samples], kind: str) -> float:
    dataset = make()
    expected, batches = (
        _last_value(next(iter(loader_of("no workers", dataset)))),
        iter(loader_of(kind, dataset)),
    )

    def step() -> None:
        assert _last_value(next(batches)) == expected

    return a_second(step)


def made_but_not_sent(make: Callable[[], Samples]) -> float:
    """The floor: two processes seed the three generators for each batch, make it, and drop it."""
    fork, dataset = multiprocessing.get_context("fork"), make()
    rates = fork.SimpleQueue()

    def work() -> None:
        batches, seeds = _batches_of(dataset), itertools.count()

        def step() -> None:
            for seed in torch.default_generator.manual_seed, np.random.seed, random.seed:
                seed(next(seeds))
            _last_value(next(batches))

        rates.put(a_second(step))

    workers = [fork.Process(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return rates.get() + rates.get()


def _on_gpu(kind: str, dataset: Samples, size: int) -> Iterator[torch.Tensor]:
    """`kind` is a loader, or else a batch that is pinned already, or is on the device already."""
    if kind in ("a bare pinned copy", "no loader"):
        batch = default_collate([dataset[index] for index in range(size)]).pin_memory()
        batches: Iterable[Any] = itertools.repeat(batch.cuda() if kind == "no loader" else batch)
    elif kind == "stock with pin_memory":
        batches = loader_of("stock", dataset, GPU_WORKERS, size, pin_memory=True)
    else:
        direct = 4 << 30 if kind == "direct" else 0
        batches = loader_of("ours", dataset, GPU_WORKERS, size, device="cuda", direct_bytes=direct)
    return (batch.cuda(non_blocking=True) for batch in batches)


def to_the_gpu(make: Callable[[], Samples], kind: str) -> float:
    batches, total = _on_gpu(kind, dataset := make(), 2 * BATCH), torch.zeros((), device="cuda")
    expected = dataset[BATCH - 1].view(-1)[-1].item()
    rate = a_second(
        lambda: total.add_(next(batches).view(-1)[-1] != expected), torch.cuda.synchronize
    )
    assert total.item() == 0
    return rate


def resnet_steps(make: Callable[[], Samples], kind: str) -> float:
    from transformers import ResNetConfig, ResNetForImageClassification

    shape = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **shape)).cuda()
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.01), _on_gpu(kind, make(), 8 * BATCH)
    labels = torch.arange(8 * BATCH, device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(next(batches), labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return a_second(step, torch.cuda.synchronize)
