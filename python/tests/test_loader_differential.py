"""Seeded programs that run on `pq.DataLoader`, with kills and resumes, and on torch's with neither.

They must give the same samples in the same order. A stream's random numbers must be the same too.
An indexed dataset's differ on purpose, and must be those of our loader when nothing happens to it.
"""

import contextlib
import io
import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from datasets_for_tests import KeepsPlace, Noisy, Stream, Together, batches, seeded
from test_resume import Episodes, Rotating
from test_streams import WRITTEN_DOWN, Buffered, Lasting
from torch.utils import data
from torchdata.stateful_dataloader import sampler as stateful

import pickling_queue as pq

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

EPOCHS = 3


class SharesASeed(Stream):
    """Its workers take their parts of one order, since `worker_init_fn` seeds them alike."""

    def __iter__(self):
        info, order = data.get_worker_info(), random.sample(range(24), 24)
        return map(self.samples.__getitem__, order[info.id :: info.num_workers] if info else order)


class OneGenerator(Stream):
    def __init__(self, length):
        super().__init__(length)
        self.own = np.random.default_rng(3)

    def __iter__(self):
        return ((index, self.own.random()) for index in self.shard())


def samplers(rank, ranks):
    rows = range(24)
    return [
        lambda: None,
        lambda: data.RandomSampler(rows),
        lambda: data.RandomSampler(rows, True, 30, seeded(1)),
        lambda: data.WeightedRandomSampler(range(1, 25), 20, generator=seeded(2)),
        lambda: data.DistributedSampler(rows, ranks, rank, seed=4),
        lambda: stateful.StatefulDistributedSampler(rows, ranks, rank),
        lambda: stateful.RandomSampler(rows, generator=seeded(3)),
        lambda: Episodes(random.Random(6)),
        Rotating,
    ]


class Program:
    def __init__(self, seed):
        pick = random.Random(seed).choice
        self.is_stream, workers, ranks = seed % 2, pick([0, 1, 2, 3]), pick([1, 2, 3])
        self.options = {"num_workers": workers, "batch_size": pick([2, 3, 5])}
        self.options["drop_last"] = pick([False, True])
        if workers:
            self.options |= {
                "persistent_workers": pick([False, True]),
                "prefetch_factor": pick([1, 2, 4]),
                "multiprocessing_context": "fork",
                "worker_init_fn": pick([None, lambda _: random.seed(7)]),
            }
        self.has_generator, self.sampler = pick([False, True]), lambda: None
        if self.is_stream:
            how = pick([*WRITTEN_DOWN, "holds_an_iterator"])
            kinds = Stream, KeepsPlace, Buffered, SharesASeed, OneGenerator, lambda _: Lasting(how)
            self.dataset = kinds[seed // 2 % len(kinds)]
        else:
            choices = samplers(pick(range(ranks)), ranks)
            self.dataset, self.sampler = pick([Noisy, Together]), choices[seed // 2 % len(choices)]
        # How many batches each epoch is left after. The stock loader's later ones then depend on
        # how far it has read ahead, which is fixed only for a single worker.
        may_break = workers <= 1 or not self.is_stream
        self.lengths = [pick([None, None, 2]) if may_break else None for _ in range(EPOCHS)]

    def loader(self, kind):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        generator = seeded(9) if self.has_generator else None
        # With no workers, the stock loader would let an indexed dataset's draws move the sampler's.
        is_quiet = kind is data.DataLoader and not self.is_stream
        dataset = [(index,) for index in range(24)] if is_quiet else self.dataset(24)
        return kind(dataset, sampler=self.sampler(), generator=generator, **self.options)

    def run(self, kind, chance=None):
        """With a source of `chance`, it kills workers and resumes in new loaders as it goes."""
        one, epochs = self.loader(kind), []

        def resumed():
            torch.save(one.state_dict(), file := io.BytesIO())
            later = self.loader(kind)
            later.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            return later

        for number, length in enumerate(self.lengths):
            getattr(one.sampler, "set_epoch", int)(number)
            epoch, found = iter(one), []
            with contextlib.suppress(StopIteration):
                for _ in itertools.islice(itertools.count(), length):
                    event = chance.choice(["kill", "resume", *[None] * 6]) if chance else None
                    if event == "resume":
                        epoch = iter(one := resumed())
                    if event == "kill" and (workers := multiprocessing.active_children()):
                        chance.choice(workers).kill()
                    found += batches([next(epoch)])
            if chance and len(found) != length and chance.random() < 0.4:
                one = resumed()
            epochs.append(found)
        return epochs


def patient(*args, **options):
    return pq.DataLoader(*args, retries=99, **options)


@pytest.mark.parametrize("seed", range(54))
def test_kills_and_resumes_leave_the_stock_loaders_batches(seed):
    program = Program(seed)
    expected, found = program.run(data.DataLoader), program.run(patient, random.Random(seed))
    if program.is_stream:
        assert found == expected
    else:
        assert [[it[0] for it in epoch] for epoch in found] == [
            [it[0] for it in epoch] for epoch in expected
        ]
        assert found == program.run(pq.DataLoader)
