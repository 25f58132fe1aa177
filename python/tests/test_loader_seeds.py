"""The random numbers of an indexed dataset under `pq.DataLoader`."""

import random

import numpy as np
import pytest
import torch
from datasets_for_tests import Noisy, batches, seeded
from test_data_loader import loader
from test_resume import stored
from torch.utils import data

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

MODULE_LEVEL = np.random.default_rng()


class Transform:
    """As albumentations' do, it holds generators that nobody has seeded."""

    __slots__ = "numpy", "python"

    def __init__(self):
        self.numpy, self.python = np.random.default_rng(), random.Random()


class Augmented(Noisy):
    late = None

    def __init__(self, **faults):
        super().__init__(**faults)
        self.transforms, self.torch = [Transform() for _ in range(100)], torch.Generator()
        self.draw, self.old = (
            np.random.Generator(np.random.Philox()).random,
            np.random.RandomState(),
        )

    def __getitem__(self, index):
        super().__getitem__(index)
        self.late = self.late or random.Random()
        one = self.transforms[50]
        sources = one.numpy, one.python, self.old, self.late, MODULE_LEVEL
        draws = [it.random() for it in sources] + [self.draw()]
        return index, torch.tensor([*draws, torch.rand((), generator=self.torch, dtype=float)])


def collate_with_noise():
    own = np.random.default_rng()
    return lambda samples: (*data.default_collate(samples), own.random())


def numbers(*epochs):
    return [n for epoch in epochs for batch in epoch for row in batch[1] for n in row]


def are_distinct(values):
    return len(set(values)) == len(values) > 0


def test_generators_that_a_dataset_or_a_collate_function_holds_are_seeded_for_each_batch():
    def make(workers, **faults):
        return loader(Augmented(**faults), num_workers=workers, collate_fn=collate_with_noise())

    one = make(3)
    first, second = batches(one), batches(one)
    assert are_distinct(numbers(first, second) + [batch[2] for batch in first + second])
    assert batches(make(1)) == batches(make(2, bad=[9, 17], times=1)) == first

    before, here = MODULE_LEVEL.bit_generator.state, make(0)
    head = batches([next(iter(here))])
    (rest := make(2)).load_state_dict(stored(here.state_dict()))
    assert head + batches(rest) == first and MODULE_LEVEL.bit_generator.state == before


def on_rank(rank, **options):
    dataset = Noisy()
    return loader(dataset, sampler=data.DistributedSampler(dataset, 2, rank), **options)


def as_in_torchs_manual(_):
    np.random.seed(torch.initial_seed() % 2**32)
    random.seed(torch.initial_seed())


@pytest.mark.parametrize("worker_init_fn", [None, as_in_torchs_manual])
def test_ranks_draw_their_own_numbers_also_from_rank_0s_state(worker_init_fn):
    first, second = (batches(on_rank(it, worker_init_fn=worker_init_fn)) for it in (0, 1))
    assert are_distinct(numbers(first, second))
    next(iter(saver := on_rank(0, worker_init_fn=worker_init_fn)))
    (resumed := on_rank(1, worker_init_fn=worker_init_fn)).load_state_dict(saver.state_dict())
    assert batches(resumed) == second[1:]


def test_a_seed_from_worker_init_fn_counts_for_the_generators_that_it_seeds():
    def epochs(loaders_seed, own_seed, workers=2, persistent_workers=True, **faults):
        def seed(worker):
            np.random.seed(own_seed + worker)

        options = {"generator": seeded(loaders_seed), "persistent_workers": persistent_workers}
        one = loader(Noisy(**faults), num_workers=workers, worker_init_fn=seed, **options)
        return np.reshape(numbers(batches(one), batches(one)), (2, -1, 3))

    first = epochs(0, 100)
    assert are_distinct(first.flatten().tolist())
    assert (epochs(0, 100, workers=3, bad=[0, 5], times=1) == first).all()
    assert (epochs(1, 100) == first).all((0, 1)).tolist() == [False, True, False]
    assert (epochs(0, 200) == first).all((0, 1)).tolist() == [True, False, True]
    # As in the stock loader, new workers with a fixed seed give the same numbers again.
    assert (epochs(0, 100, persistent_workers=False)[1, :, 1] == first[0, :, 1]).all()


def test_a_generator_that_worker_init_fn_makes_gives_the_same_on_each_run():
    def seed(worker):
        data.get_worker_info().dataset.old = np.random.RandomState(worker)

    first, second = (batches(loader(Augmented(), worker_init_fn=seed)) for _ in range(2))
    assert first == second and are_distinct(numbers(first))


def test_set_epoch_makes_an_epoch_follow_from_its_number():
    def epoch(*earlier, number, generator):
        torch.manual_seed(3)
        one = loader(Noisy(), shuffle=True, generator=generator and seeded())
        for it in *earlier, number:
            torch.rand(it)
            one.set_epoch(it)
            found = batches(one)
        return found

    for generator in None, True:
        assert epoch(0, 1, number=2, generator=generator) == epoch(number=2, generator=generator)
        assert epoch(number=1, generator=generator) != epoch(number=2, generator=generator)


class Paired(data.Dataset):
    def __init__(self):
        self.image, self.mask = np.random.default_rng(7), np.random.default_rng(7)
        self.other, self.order = np.random.default_rng(8), None

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if self.order is None:
            self.order = self.other.permutation(24)
        return self.order[index], self.image.random(), self.mask.random(), self.other.random()


@pytest.mark.parametrize("workers", [0, 3])
def test_generators_with_one_seed_stay_alike_and_a_draw_at_first_use_is_the_stock_one(workers):
    order, image, mask, other = map(torch.cat, zip(*loader(Paired(), 4, workers), strict=True))
    assert order.tolist() == np.random.default_rng(8).permutation(24).tolist()
    assert image.equal(mask) and len({*image.tolist(), *other.tolist()}) == 48
