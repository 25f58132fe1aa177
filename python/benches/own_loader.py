"""`pq.DataLoader` against torch's and SPDL's, and on a GPU against no loader at all."""

import functools
import itertools
import mmap
import struct
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from loaders import BATCH, Samples
from torch.utils.data import DataLoader, IterableDataset, default_collate

import pickling_queue as pq
from pickling_queue._loader.checksums import Summer
from pickling_queue._loader.generators import seed_all
from pickling_queue._torch_workers import stacking
from pickling_queue._torch_workers.batches import Batches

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


class AsStream(IterableDataset[Any]):
    def __init__(self, make: Callable[[], Samples]) -> None:
        self.samples = make()
        self.collate = getattr(self.samples, "collate", None)

    def __iter__(self) -> Iterator[Any]:
        return map(self.samples.__getitem__, itertools.count())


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


def of_a_stream(make: Callable[[], Samples], kind: str) -> float:
    """The kind "one read" is a floor: in place of a checksum, each byte is only looked at."""
    stream: Any = functools.partial(AsStream, make)
    if kind not in ("unchecked", "one read"):
        return batches_a_second(stream, kind)

    def in_place_of_the_sum(_: object, batch: Any, so_far: Any) -> Any:
        if kind == "one read":
            batch.sum()
        return so_far

    with mock.patch.object(Summer, "after", in_place_of_the_sum):
        return batches_a_second(stream, "ours")


def on_bare_queues(make: Callable[[], Samples], reuses: bool) -> float:
    """A floor: two workers that seed, collate and send, with no engine and so no retries.

    It does the least that the loader's promises take besides. Batches come in order, a state needs
    a checksum of their indices, and to blame a sample its worker must first say where it is.

    If it `reuses`, they stack into four fixed shared tensors and send none. That is no loader,
    since a batch is overwritten as soon as the loop has read it.
    """
    fork, dataset = pq.get_context("fork"), make()
    jobs, done = fork.Queue(), fork.Queue()
    slots = [pq.empty((BATCH, *dataset[0].shape), torch.float32) for _ in range(4)]
    sampler = enumerate(DataLoader(dataset, BATCH).batch_sampler)
    order, early = itertools.cycle(range(4)), dict[int, Any]()
    pack = struct.Struct(f"{BATCH}q").pack

    def work() -> None:
        stacking.hook()
        place = memoryview(mmap.mmap(-1, 8)).cast("q")
        batches = Batches(done._channel, done._encoder.options)
        for slot, (number, indices) in iter(jobs.get, None):
            seed_all(number)
            samples = []
            for place[0], index in enumerate(indices):
                samples.append(dataset[index])
            if reuses:
                torch.stack(samples, out=slots[slot])
            batch = None if reuses else default_collate(samples)
            batches.send((slot, batch), lambda encoder, it: encoder.native.put(it, None))

    def step() -> None:
        slot = next(order)
        while slot not in early:
            early.update([done.get()])
        batch = early.pop(slot)
        assert _last_value(slots[slot] if reuses else batch) == expected
        jobs.put((slot, job := next(sampler)))
        zlib.crc32(pack(*job[1]))

    workers, expected = [fork.Process(target=work) for _ in range(2)], _last_value(dataset[-1])
    for worker in workers:
        worker.start()
    jobs.put_many(zip(range(4), sampler, strict=False))
    rate = a_second(step)
    jobs.put_many([None, None])
    for worker in workers:
        worker.join()
    return rate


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
