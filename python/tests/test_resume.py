"""`pq.DataLoader`'s state, alone and in the frameworks that take a loader."""

import collections
import io
import json
import random
import struct
import zlib

import numpy as np
import pytest
import torch
from common import ROOT, ordered, run_ranks, script
from datasets_for_tests import KeepsPlace, Noisy, Stream, batches, fail, indices, seeded
from test_data_loader import loader
from torch.utils import data

import pickling_queue as pq

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def stored(state):
    torch.save({"loader": state}, file := io.BytesIO())
    file.seek(0)
    return json.loads(json.dumps(torch.load(file)["loader"]))


@pytest.mark.parametrize("kind", [int, np.int64, bool])
def test_a_state_has_the_crc_of_the_indices_whatever_their_type(kind):
    drawn = [[kind(it) for it in row] for row in ([0, -1, 255], [2**63 - 1], [-(2**63), 2**32])]
    one = pq.DataLoader(collections.defaultdict(int), batch_sampler=drawn)
    epoch = iter(one)
    assert len([next(epoch) for _ in drawn]) == 3
    expected = zlib.crc32(struct.pack("6q", *(int(it) for row in drawn for it in row)))
    assert one.state_dict()["progress"]["checksum"] == expected


class Episodes:
    """It draws as it goes, from a global generator or from its own."""

    def __init__(self, source=None):
        self.source = source

    def __iter__(self):
        return (int((self.source or np.random).random() * 24) for _ in range(24))


class Rotating:
    turn = 0

    def __iter__(self):
        self.turn += 1
        return iter([(n + self.turn) % 24 for n in range(24)])

    def state_dict(self):
        return {"turn": self.turn}

    def load_state_dict(self, state):
        self.turn = state["turn"]


KINDS = {
    "shuffled": lambda: (Noisy(), {"shuffle": True}),
    "by the global generator": lambda: (Noisy(), {"shuffle": True, "generator": None}),
    "persistent": lambda: (Noisy(), {"shuffle": True, "persistent_workers": True}),
    "weighted": lambda: (Noisy(), {"sampler": data.WeightedRandomSampler(range(1, 25), 24)}),
    "NumPy's generator": lambda: (Noisy(), {"sampler": Episodes(np.random.default_rng())}),
    "Python's generator": lambda: (Noisy(), {"sampler": Episodes(random.Random())}),
    "sampler with a state": lambda: (Noisy(), {"sampler": Rotating()}),
    "stream": lambda: (Stream(20), {}),
    "persistent stream": lambda: (Stream(20), {"persistent_workers": True}),
    "stream with a state": lambda: (KeepsPlace(20), {}),
    "stream with no workers": lambda: (Stream(22), {"num_workers": 0}),
    "no workers": lambda: (Noisy(), {"shuffle": True, "num_workers": 0}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_point_of_an_epoch_resumes_and_the_next_epoch_follows(kind):
    def make():
        dataset, options = KINDS[kind]()
        return loader(dataset, **options)

    first = make()
    list(first)
    states, second = [first.state_dict()], []
    epoch = iter(first)
    states.append(first.state_dict())
    for batch in epoch:
        second += batches([batch])
        states.append(first.state_dict())
    between, third = first.state_dict(), batches(first)
    for at, state in zip([0, *range(len(second) + 1)], states, strict=True):
        torch.manual_seed(at)
        (resumed := make()).load_state_dict(stored(state))
        assert stored(resumed.state_dict()) == stored(state)
        assert (batches(resumed), batches(resumed)) == (second[at:], third), at
    (resumed := make()).load_state_dict(stored(between))
    assert batches(resumed) == third != second


@pytest.mark.parametrize("workers", [0, 1, 5])
def test_it_resumes_twice_with_any_number_of_workers_and_loads_nothing_again(workers):
    expected, got, state = batches(loader(Noisy(100), shuffle=True)), [], None
    for count, steps in (3, 7), (workers, 1), (2, 99):
        one = loader(
            dataset := Noisy(100),
            num_workers=count,
            shuffle=True,
            generator=seeded(steps if state else 0),
        )
        state and one.load_state_dict(stored(state))
        done = [index for batch in got for index in batch[0]]
        got += batches(batch for _, batch in zip(range(steps), one, strict=False))
        state = one.state_dict()
        assert not dataset.loads[done].any()
    assert got == expected


def test_an_iterator_that_gave_nothing_does_not_use_up_the_state():
    (one := loader(Noisy())).load_state_dict(in_the_middle(Noisy()))
    iter(one)
    assert (indices(one), indices(one)) == (list(range(4, 24)), list(range(24)))


def test_batches_that_came_out_of_order_are_not_repeated():
    go_on = pq.get_context().Event()
    first = loader(Noisy(40, [0], go_on.wait), **ordered(False))
    epoch = iter(first)
    done = indices(next(epoch) for _ in range(5))
    (second := loader(Noisy(40))).load_state_dict(first.state_dict())
    go_on.set()
    assert done == list(range(4, 24)) and indices(second) == [*range(4), *range(24, 40)]


def test_a_batch_that_failed_is_still_to_come():
    first = loader(Noisy(12, [5], fail))
    with pytest.raises(KeyError):
        list(first)
    (second := loader(Noisy(12))).load_state_dict(first.state_dict())
    assert indices(second) == list(range(4, 12))


def test_the_state_is_small_whatever_the_datasets_size():
    one = loader(range(2_000_000), 256, shuffle=True, generator=None)
    next(iter(one))
    assert len(json.dumps(one.state_dict())) < 6000


def test_a_resume_leaves_the_global_generators_alone():
    first = loader(Noisy(), sampler=Episodes(), generator=None)
    epoch = iter(first)
    next(epoch)
    state, rest = first.state_dict(), batches(epoch)
    before = torch.get_rng_state().tolist(), np.random.get_state()[1:3]
    (second := loader(Noisy(), sampler=Episodes(), generator=None)).load_state_dict(state)
    assert batches(second) == rest and before[0] == torch.get_rng_state().tolist()
    assert before[1][1] == np.random.get_state()[2]


@pytest.mark.parametrize("how", ["restores", "seeds each epoch"])
def test_a_program_that_sees_to_torchs_generator_itself_is_repeated_exactly(how):
    def train(epochs, saved=None):
        one, steps = loader(Noisy(), shuffle=True, generator=None), []
        if saved:
            one.load_state_dict(saved[0])
            how == "restores" and torch.set_rng_state(saved[1])
        for epoch in epochs:
            how == "restores" or torch.manual_seed(epoch)
            for batch in one:
                step = batches([batch]), torch.rand(()).item() * (how == "restores")
                steps.append((step, (one.state_dict(), torch.get_rng_state())))
        return steps

    whole = train([1, 2])
    assert [it[0] for it in train([1, 2], whole[2][1])] == [it[0] for it in whole[3:]]


def in_the_middle(dataset, **options):
    next(iter(one := loader(dataset, **options)))
    return one.state_dict()


def test_a_state_that_does_not_fit_is_refused():
    indexed, stream = in_the_middle(Noisy(), shuffle=True), in_the_middle(Stream())
    for one, state, words in [
        (loader(Noisy(25)), indexed, "samples=24, and this loader has samples=25"),
        (loader(Noisy(), 3), indexed, "batch_size=4"),
        (loader(Noisy()), stream, "a stream"),
        (loader(Stream(), num_workers=3), stream, "shards=2"),
        (loader(Noisy()), indexed | {"version": 3}, "version 3, and this release reads up to 2"),
        (loader(Noisy()), indexed | {"rank": 1}, "rank 1's"),
        (loader(Noisy()), indexed | {"generators": {"generator": "AAAA"}}, "damaged"),
        (loader(Noisy(), generator=None), indexed, "a generator that this loader lacks"),
        (loader(Noisy()), {"version": 1}, "lacks"),
        (loader(Noisy()), {"_snapshot": {}}, "not the state"),
    ]:
        with pytest.raises(ValueError, match=words):
            one.load_state_dict(state)
    (unshuffled := loader(Noisy())).load_state_dict(indexed)
    for _ in range(2):
        with pytest.raises(ValueError, match="the sampler does not give the batches"):
            iter(unshuffled)


class Sharded(data.DistributedSampler):
    """It shuffles its rank's own samples."""

    def __init__(self, rank):
        super().__init__(range(24), 2, rank)
        self.own = torch.arange(rank, 24, 2)

    def __iter__(self):
        return iter(self.own[np.random.permutation(12)].tolist())


class ShardedWithState(Sharded):
    def state_dict(self):
        return {"own": self.own.tolist()}

    def load_state_dict(self, state):
        self.own = torch.tensor(state["own"])


def test_another_ranks_state_is_refused_if_it_may_not_suit_this_one():
    list(first := loader(Noisy(), sampler=ShardedWithState(0)))
    with pytest.raises(ValueError, match="whose sampler keeps a state of its own"):
        loader(Noisy(), sampler=ShardedWithState(1)).load_state_dict(first.state_dict())

    torch.manual_seed(0)
    state = in_the_middle(Noisy(), sampler=Sharded(0))
    torch.manual_seed(1)
    (second := loader(Noisy(), sampler=Sharded(1))).load_state_dict(state)
    with pytest.raises(ValueError, match="draws from a generator that may be its own"):
        iter(second)


def two_loaders():
    return [pq.DataLoader(range(24), 4, shuffle=True) for _ in range(2)]


def test_two_loaders_that_are_zipped_resume_and_go_on_shuffling_apart():
    first, second = two_loaders(), two_loaders()
    next(pairs := zip(*first, strict=True))
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(stored(old.state_dict()))
    assert torch.equal(*(torch.stack(sum(it, ())) for it in (pairs, zip(*second, strict=True))))

    for old, new in zip(first, second, strict=True):
        new.load_state_dict(stored(old.state_dict()))
    torch.rand(1)
    assert len({str(batches(it)) for it in second * 2}) == 4


@pytest.mark.parametrize("persistent", [False, True])
def test_ctrl_c_while_workers_start_leaves_the_epoch_as_it_was(monkeypatch, persistent):
    def make():
        torch.manual_seed(0)
        return loader(Noisy(), shuffle=True, persistent_workers=persistent)

    def interrupt(*_):
        raise KeyboardInterrupt

    unbroken = make()
    wanted, one = [batches(unbroken), batches(unbroken)], make()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pq._loader.run, "Workers", interrupt)
        iter(one)
    one.load_state_dict(one.state_dict())
    assert [batches(one), batches(one)] == wanted


def test_stored_states_still_resume():
    for case in json.loads((ROOT / "python/tests/loader_states.json").read_text()):
        dataset, options = KINDS[case["kind"]]()
        (one := loader(dataset, **options)).load_state_dict(case["state"])
        assert [batches(one) for _ in case["epochs"]] == case["epochs"]


RANKS = """
    import json, ranks, sys, torch, torch.distributed as dist
    from torch.utils.data import DistributedSampler

    class Numbers:
        def __len__(self):
            return 40
        def __getitem__(self, index):
            # Rank 0's second batch has 11 and a multiple of three, and so no good sample.
            return 1 // (index % 3 * (index - 11)) * 0 + index

    folder, workers = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("gloo")
    sampler, seen, first = DistributedSampler(Numbers()), [], 0
    options = dict(num_workers=workers, multiprocessing_context="fork", skip_bad_samples=True)
    loader = pq.DataLoader(Numbers(), 2, sampler=sampler, **options)
    if workers == 1:
        first, state = torch.load(f"{folder}/saved")
        loader.load_state_dict(state)
    for epoch in range(first, 3):
        sampler.set_epoch(epoch)
        for batch in loader:
            dist.all_reduce(torch.ones(1))
            seen.append(batch.tolist())
            if epoch == 0 and len(seen) == len(loader):
                again = [it.sample for it in loader.report().repeated]
                assert len(sum(seen, [])) - len(set(sum(seen, []))) == len(again)
                dist.all_reduce(repeats := torch.tensor(len(again)))
                assert repeats, (seen, loader.report())
            if workers == 2 and len(seen) == 14 and dist.get_rank() == 0:
                torch.save((epoch, loader.state_dict()), f"{folder}/saved")
    json.dump(seen, open(f"{folder}/{workers}-{dist.get_rank()}", "w"))
    ranks.leave_group()
"""


def test_under_torchrun_rank_0s_state_serves_all_and_skipping_keeps_the_ranks_in_step(tmp_path):
    for workers in "21":
        run_ranks(script(tmp_path, RANKS), tmp_path, workers)
    whole, rest = (
        [json.loads((tmp_path / f"{n}-{rank}").read_text()) for rank in (0, 1)] for n in (2, 1)
    )
    assert [len(it) for it in whole] == [30, 30] and rest == [it[14:] for it in whole]
    assert {n for it in whole for batch in it[:10] for n in batch} == {
        n for n in range(40) if n % 3 and n != 11
    }
