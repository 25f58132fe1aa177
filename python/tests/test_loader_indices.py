"""A batch's indices stay as the sampler gave them, whatever it or the dataset does to them."""

import random

import numpy as np
import pytest
import torch
from datasets_for_tests import die, fail
from test_data_loader import loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

CONTAINERS = pytest.mark.parametrize("make", [list, np.array, torch.tensor])
ROWS = [[0, 1, 2, 3], [4, 5, 6, 7]]


def in_rows(dataset, rows, workers, **options):
    return loader(dataset, 1, workers, batch_sampler=rows, **options)


def as_lists(one):
    return [batch.tolist() for batch in one]


class Shifting:
    """It changes its indices in place, and takes only the sampler's type of them."""

    def __init__(self, kind, fault=None):
        # With a generator, a worker makes its first batch more than once.
        self.kind, self.fault, self.chance, self.opened = kind, fault, random.Random(0), None

    def __getitems__(self, indices):
        assert type(indices) is self.kind
        self.opened = True
        for place in range(len(indices)):
            indices[place] += 100
        if self.fault and 101 in indices:
            self.fault()
        return [int(index) for index in indices]


@CONTAINERS
@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_may_change_the_indices_that_it_is_given(make, workers):
    rows, kind = [make(row) for row in ROWS], type(make([0]))
    later = [104, 105, 106, 107]
    assert as_lists(in_rows(Shifting(kind), rows, workers)) == [[100, 101, 102, 103], later]
    with pytest.raises(KeyError, match=r"as it loaded sample (tensor\()?1"):
        as_lists(in_rows(Shifting(kind, fail), rows, workers))
    for fault in [fail, die] if workers else [fail]:
        one = in_rows(Shifting(kind, fault), rows, workers, skip_bad_samples=True, retries=0)
        assert as_lists(one) == [[100, 102, 103], later]
        assert [int(it.sample) for it in one.report().skipped] == [1]


class Popping:
    def __init__(self):
        self.chance, self.opened = random.Random(0), None

    def __getitem__(self, request):
        self.opened = True
        return request.pop("frame", -1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_may_change_one_index(workers):
    assert as_lists(in_rows(Popping(), [[{"frame": 7}, {"frame": 8}]], workers)) == [[7, 8]]


class Pairs:
    def __getitems__(self, indices):
        assert len(indices) > 1
        return fail() if 1 in indices else indices


@pytest.mark.parametrize("skips", [False, True])
def test_no_sample_is_blamed_for_failing_alone_in_another_way_than_its_batch(skips):
    one = in_rows(Pairs(), ROWS, 1, skip_bad_samples=skips)
    with pytest.raises(KeyError, match="as it made batch 0"):
        as_lists(one)
    assert not one.report().skipped


@CONTAINERS
@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_a_sampler_may_fill_one_container_again(make, workers):
    class Refilling:
        def __iter__(self):
            row = make([0, 0])
            for first in range(0, 24, 2):
                row[0], row[1] = first, first + 1
                yield row

    got = as_lists(in_rows(range(24), Refilling(), workers))
    assert got == [[first, first + 1] for first in range(0, 24, 2)]
