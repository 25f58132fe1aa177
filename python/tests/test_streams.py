"""Streams under `pq.DataLoader`: a death or a resume is exact, or an error."""

import collections
import contextlib
import copy
import dataclasses
import io
import itertools
import multiprocessing
import os
import random
import tarfile
import types

import numpy as np
import pytest
import torch
from common import run_script
from datasets_for_tests import KeepsPlace, Noisy, Stream, batches, die, indices
from test_data_loader import loader, workers_of
from test_resume import stored
from torch.utils import data

import pickling_queue as pq
from pickling_queue._loader.checksums import NOTHING, Summer, agrees

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

DIFFERS = "could not be read again after a death or a resume"


class Fickle(data.IterableDataset):
    """One element of its third sample differs each time, and its thirteenth may kill the worker."""

    def __init__(self, times=0):
        self.samples = Noisy(20, bad=[12], times=times)

    def __iter__(self):
        for index in range(20):
            self.samples[index]
            sample = torch.zeros(30_000, dtype=torch.int64)
            sample[0], sample[23_456] = index, (index == 2) * random.SystemRandom().getrandbits(60)
            yield sample


class FickleWithState(Fickle):
    place = 0

    def __iter__(self):
        while self.place < 20:
            self.samples[self.place]
            self.place += 1
            yield self.place - 1, os.urandom(8)

    state_dict, load_state_dict = KeepsPlace.state_dict, KeepsPlace.load_state_dict


def after(count, make):
    """The first batches, and a new loader with the state from there."""
    done = list(itertools.islice(first := make(), count))
    (second := make()).load_state_dict(stored(first.state_dict()))
    return done, second


@pytest.mark.parametrize("workers", [0, 1])
def test_a_replay_that_differs_in_one_element_is_an_error(workers):
    _, resumed = after(5, lambda: loader(Fickle(), 2, workers))
    with pytest.raises(RuntimeError, match=f"{DIFFERS}: its first 5 batches differed"):
        next(iter(resumed))
    with pytest.raises(RuntimeError, match=DIFFERS):
        list(loader(Fickle(times=1), 2, 1, prefetch_factor=1 + 9 * workers))


def test_a_stream_that_does_not_repeat_itself_goes_on_by_its_own_state():
    done, resumed = after(5, lambda: loader(FickleWithState(), 2, 1))
    assert indices(done) + indices(resumed) == list(range(20))
    assert indices(loader(FickleWithState(times=1), 2, 1, prefetch_factor=4)) == list(range(20))


@pytest.mark.parametrize("dies_at", [1, 9])
def test_samples_that_a_dead_worker_took_from_a_queue_are_not_lost_without_an_error(dies_at):
    class Live(data.IterableDataset):
        def __iter__(self):
            return (number for number in iter(queue.get, None) if number != dies_at or die())

    (queue := pq.Queue()).put_many([*range(100), None])
    with pytest.raises(RuntimeError, match=DIFFERS):
        list(loader(Live(), num_workers=1))


def test_a_replay_that_ends_too_soon_is_an_error():
    class Once(Stream):
        def __iter__(self):
            return (self.samples[n][0] for n in range(20) if n < 4 or not self.samples.loads[n])

    with pytest.raises(RuntimeError, match="it had given 4 batches, and now ended after 1"):
        list(loader(Once(bad=[18], times=1), num_workers=1, prefetch_factor=1))


@pytest.mark.parametrize("batch_size", [None, 4])
def test_samples_may_name_their_worker_or_equal_its_id_by_chance(batch_size):
    class Tagged(Stream):
        def __iter__(self):
            return ((index, os.getpid()) for index, _ in super().__iter__())

    class Counts(Stream):
        def __iter__(self):
            pids[0] = pids[0] or os.getpid()
            return (int(pids[0]) for _ in super().__iter__())

    pids = pq.share(np.zeros(1, "i8"))
    for kind in Tagged, Counts:
        one = loader(kind(bad=[0, 20], times=1), batch_size, 1)
        assert len(list(one)) == 40 // (batch_size or 1) and len(one.report().retried) == 2


class Buffered(KeepsPlace):
    """Its state does not have the samples that are in its buffer."""

    def __iter__(self):
        samples = super().__iter__()
        while buffer := list(itertools.islice(samples, 7)):
            yield from reversed(buffer)


class ShufflesFirst(KeepsPlace):
    """Its state is a place in an order that it draws when it is opened."""

    def shard(self):
        return random.sample(own := super().shard(), len(own))


@pytest.mark.parametrize("kind", [Buffered, ShufflesFirst])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_streams_own_state_is_not_used_if_it_would_lose_samples(kind, workers):
    done, resumed = after(5, lambda: loader(kind(), num_workers=workers))
    assert sorted(indices(done) + indices(resumed)) == list(range(40))


class Bucketed(KeepsPlace):
    """Its state leaves out a bucket that is not emptied until the end."""

    def __init__(self, where):
        super().__init__()
        self.where, self.helper, self.by_kind = where, Boxes([]), collections.defaultdict(list)

    def __iter__(self):
        return map(tuple, self.sorted_out()) if self.where == "an inner loop" else self.sorted_out()

    def sorted_out(self):
        kept = {"a helper": self.helper.corners, "an attribute": self.by_kind["rare"]}
        rare = kept.pop(self.where, [])
        add, take = rare.append, rare.pop
        if self.where in ("a helper", "an attribute"):
            del rare
        for sample in super().__iter__():
            if sample[0] in (1, 2):
                add(sample)
            else:
                yield sample
        with contextlib.suppress(IndexError):
            while True:
                yield take()


@pytest.mark.parametrize("where", ["a variable", "an inner loop", "an attribute", "a helper"])
def test_a_bucket_that_the_state_leaves_out_is_not_lost_though_the_next_batch_is_right(where):
    done, resumed = after(5, lambda: loader(Bucketed(where), num_workers=0))
    assert sorted(indices(done) + indices(resumed)) == list(range(40))
    for number, batch in enumerate(one := loader(Bucketed(where), num_workers=1)):
        done[number:] = [batch]
        if number == 4:
            multiprocessing.active_children()[0].kill()
    assert one.report().replaced and sorted(indices(done)) == list(range(40))


def test_a_bucket_that_the_state_leaves_out_is_an_error_if_the_stream_cannot_be_replayed():
    class Unrepeatable(Bucketed):
        def __iter__(self):
            return ((it[0], os.urandom(8) if it[0] == 0 else b"") for it in super().__iter__())

    with pytest.raises(RuntimeError, match=r"leaves out 2 of the 2 items in .*sorted_out\.rare"):
        list(after(5, lambda: loader(Unrepeatable("a variable"), num_workers=0))[1])


def test_with_its_own_state_only_the_last_batch_of_each_shard_is_read_again():
    done, resumed = after(4, lambda: loader(KeepsPlace()))
    assert sorted(indices(done) + indices(resumed)) == list(range(40))
    assert resumed.dataset.samples.loads[indices(done)].tolist() == [0] * 8 + [1] * 8


class Lasting(Stream):
    """It carries something from one pass into the next, in the way that `how` names."""

    def __init__(self, how, **faults):
        super().__init__(12, **faults)
        self.how, self.files, self.array = how, list(range(12)), np.arange(12)
        self.stage, self.own = types.SimpleNamespace(epoch=-1), random.Random(5)
        self.endless, self.passes = itertools.count() if "iterator" in how else None, 0

    def __iter__(self):
        for index in getattr(self, self.how)():
            yield self.samples[int(index)][0]
        self.passes += self.how == "counts_last"

    def counts_first(self):
        self.stage.epoch += 1
        return random.Random(self.stage.epoch).sample(self.files, 12)

    def counts_last(self):
        return random.Random(self.passes).sample(self.files, 12)

    def shuffles_a_list(self):
        random.shuffle(self.files)
        return self.files

    def shuffles_an_array(self):
        np.random.default_rng(0).shuffle(self.array)
        return self.array

    def holds_a_generator(self):
        return self.own.sample(self.files, 12)

    def makes_a_generator(self):
        return vars(self).setdefault("late", random.Random(1)).sample(self.files, 12)

    def holds_an_iterator(self):
        return random.Random(next(self.endless)).sample(self.files, 12)


WRITTEN_DOWN = "counts_first", "counts_last", "shuffles_a_list", "holds_a_generator"


@pytest.mark.parametrize(
    "how", [*WRITTEN_DOWN, "shuffles_an_array", "makes_a_generator", "holds_an_iterator"]
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_fresh_copy_of_a_stream_takes_over_in_the_right_epoch(how, workers):
    def make(kind=pq.DataLoader):
        random.seed(0)
        return loader(Lasting(how), 3, workers, kind, persistent_workers=bool(workers))

    stock = make(data.DataLoader)
    expected = [batches(stock) for _ in range(5)]
    assert len({str(epoch) for epoch in expected}) == 5

    one = make()
    assert [batches(one), batches(one)] == expected[:2]
    between = stored(one.state_dict())
    for process in workers_of(one):
        process.kill()
    head, within = batches([next(epoch := iter(one))]), stored(one.state_dict())
    assert head + batches(epoch) == expected[2]
    for state, rest in (between, expected[2]), (within, expected[2][1:]):
        (resumed := make()).load_state_dict(state)
        assert batches(resumed) == rest
        assert (resumed.dataset.samples.loads == 1).all() == (how in WRITTEN_DOWN)
        assert batches(resumed) == expected[3]


class Corpus(data.IterableDataset):
    """Each pass is its next four lines. Only its own state says where it is."""

    def __init__(self):
        self.file = io.StringIO("".join(f"{n}\n" for n in range(99)))

    def __iter__(self):
        return (int(self.file.readline()) for _ in range(4))

    def state_dict(self):
        return {"at": self.file.tell()}

    def load_state_dict(self, state):
        self.file.seek(state["at"])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_own_state_is_saved_between_epochs(workers):
    list(first := loader(Corpus(), 4, workers, persistent_workers=bool(workers)))
    second = loader(Corpus(), 4, workers, persistent_workers=bool(workers))
    second.load_state_dict(stored(first.state_dict()))
    assert batches(second) == batches(first) == [[4, 5, 6, 7]]
    with pytest.raises(ValueError, match="this loader's shards are others"):
        loader(Corpus(), 4, 2).load_state_dict(first.state_dict())


def test_dropping_the_iterator_as_lightning_does_ends_persistent_workers():
    list(one := loader(Stream(8), persistent_workers=True))
    one.dataset.samples, one._iterator = Noisy(4), None
    assert not multiprocessing.active_children() and sorted(indices(one)) == [0, 1, 2, 3]


OPTIONS = [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_hugging_faces_streams_resume_exactly_and_later_epochs_are_whole(shuffles, options):
    import datasets

    def make(kind=pq.DataLoader):
        stream = datasets.Dataset.from_dict({"n": range(120)}).to_iterable_dataset(num_shards=4)
        return loader(
            stream.shuffle(0, buffer_size=20) if shuffles else stream, 5, kind=kind, **options
        )

    def rows(batches):
        return [n for batch in batches for n in batch["n"].tolist()]

    expected, (done, resumed) = rows(make(data.DataLoader)), after(9, make)
    assert rows(done) + rows(resumed) == expected == rows(resumed)
    (later := make()).load_state_dict(stored(resumed.state_dict()))
    assert rows(later) == expected


@pytest.mark.parametrize("batched", [False, True])
def test_a_stream_of_hugging_faces_that_buffers_nothing_is_not_replayed(batched):
    import datasets

    def make():
        stream = datasets.Dataset.from_dict({"n": range(400)}).to_iterable_dataset(num_shards=4)
        noted = stream.map(
            lambda it: seen.append(np.min(it["n"])) or it, batched=batched, batch_size=9
        )
        return loader(noted.filter(lambda it: it["n"] % 7), 5, 0)

    for count in range(38, 44):
        seen = []
        _, resumed = after(count, make)
        seen.clear()
        next(iter(resumed))
        assert min(seen) > 150


def test_a_shuffled_stream_of_hugging_faces_that_does_not_repeat_itself_raises():
    import datasets

    stream = datasets.Dataset.from_dict({"n": range(60)}).to_iterable_dataset()
    stream = stream.map(lambda _: {"noise": os.urandom(8)}).shuffle(0, buffer_size=20)
    with pytest.raises(RuntimeError, match=DIFFERS):
        list(after(3, lambda: loader(copy.copy(stream), num_workers=0))[1])


def test_webdatasets_shards_resume_exactly_or_raise_with_advice(tmp_path):
    import webdataset as wds

    for shard in range(4):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as file:
            for number in range(10 * shard, 10 * shard + 10):
                file.addfile(tarfile.TarInfo(f"{number}.txt"), io.BytesIO())

    def make(is_seeded=True):
        shards = wds.WebDataset(f"{tmp_path}/{{0..3}}.tar", shardshuffle=4, detshuffle=True, seed=1)
        mixed = shards.compose(wds.detshuffle(8)) if is_seeded else shards.shuffle(20)
        return loader(mixed.to_tuple("__key__"), persistent_workers=True)

    list(first := make())
    head = batches(itertools.islice(epoch := iter(first), 5))
    (second := make()).load_state_dict(stored(first.state_dict()))
    assert len(head + (rest := batches(second))) == 10 and rest == batches(epoch)
    assert batches(second) == batches(first)
    with pytest.raises(RuntimeError, match=r"wds\.detshuffle"):
        list(after(5, lambda: make(is_seeded=False))[1])


@dataclasses.dataclass
class Boxes:
    corners: object


def unlike_values():
    numbers, cycle = torch.arange(6), []
    cycle.append(cycle)
    return [
        *(numbers, numbers.view(2, 3), numbers.view(2, 3).T, numbers.view(3, 2), numbers.double()),
        *(numbers.to_sparse(), (numbers + 1).to_sparse(), torch.empty(0), np.arange(6)[::2]),
        *(np.array(["a"]), np.array(["a"], object), np.zeros(2, "i1,i8"), np.float32(1)),
        *(Boxes(numbers), Boxes(numbers + 1), {"a": 1}, {"b": 1}, {"a", "b"}, {"a", "c"}, cycle),
        *([[1], 2], [[1, 2]], [*"abcdefghij"], [*"abcdefghik"], "1", b"2", 1, 1.0, None),
    ]


def test_a_checksum_tells_values_apart_and_is_the_same_in_every_process_and_release(tmp_path):
    sums = [Summer().after(it, NOTHING) for it in unlike_values()]
    assert not any(agrees(*pair) for pair in itertools.combinations(sums, 2))
    code = """
        from pickling_queue._loader.checksums import NOTHING, Summer
        import numpy as np, torch
        batch = {it: (torch.arange(3), np.ones(2), [*"abcdefghij"], {*"xyz"}) for it in {*"abc"}}
        print(Summer().after(batch, NOTHING))
    """
    assert (
        run_script(tmp_path, code, PYTHONHASHSEED="random")
        == "(2745245989431140, 2745245989431140)\n"
    )


EPOCHS = 0


class Carrier(data.IterableDataset):
    epochs = 0

    def __init__(self, how, path):
        self.how, self.left_over, self.order = how, collections.deque(), np.arange(20)
        self.lines, self.epoch, count = path.open(), pq.share(np.zeros(1, "i8")), 0

        def counted():
            nonlocal count
            return (count := count + 1)

        self.counted = counted

    def __iter__(self):
        global EPOCHS
        if self.how == "a deque":
            self.left_over.extend(range(20))
            return (self.left_over.popleft() for _ in range(len(self.left_over) - 3))
        if self.how == "a file":
            return map(int, itertools.islice(self.lines, 20))
        if self.how == "a shuffle by a shared epoch":
            np.random.default_rng(self.epoch).shuffle(self.order)
            return iter(self.order.tolist())
        EPOCHS += self.how == "a global"
        Carrier.epochs += self.how == "a class"
        seed = self.counted() if self.how == "a closure" else EPOCHS + Carrier.epochs
        return iter(random.Random(seed).sample(range(20), 20))


@pytest.fixture
def carrying(tmp_path):
    def make(how, workers):
        global EPOCHS
        EPOCHS = Carrier.epochs = 0
        return loader(Carrier(how, path), 4, workers, persistent_workers=bool(workers))

    (path := tmp_path / "lines").write_text("".join(f"{n}\n" for n in range(99)))
    return make


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("how", ["a deque", "a file", "a global", "a class", "a closure"])
def test_what_a_stream_carries_outside_its_plain_attributes_is_resumed(carrying, how, workers):
    first = carrying(how, workers)
    earlier, state = [batches(first), batches(first)], stored(first.state_dict())
    wanted = batches(first)
    (second := carrying(how, workers)).load_state_dict(state)
    assert batches(second) == wanted != earlier[0]


def test_an_earlier_epoch_that_is_carried_over_and_cannot_be_read_again_is_an_error(carrying):
    first, second = (carrying("a shuffle by a shared epoch", 1) for _ in range(2))
    batches(first)
    second.load_state_dict(stored(first.state_dict()))
    second.dataset.epoch[0] = 1
    with pytest.raises(RuntimeError, match="an earlier epoch differed"):
        batches(second)


def test_a_state_dict_that_is_only_declared_is_no_state():
    class Declared(Stream):
        def state_dict(self):
            raise NotImplementedError

        load_state_dict = state_dict

    done, resumed = after(2, lambda: loader(Declared(), 4, 1))
    assert indices(done) + indices(resumed) == indices(loader(Stream(), 4, 1))


def test_a_mix_with_a_rare_shuffled_part_of_hugging_faces_resumes_exactly():
    import datasets

    def make():
        common, rare = (
            datasets.Dataset.from_dict({"n": it}).to_iterable_dataset()
            for it in (range(200), range(200, 230))
        )
        parts = [common, rare.shuffle(1, buffer_size=10)]
        return loader(datasets.interleave_datasets(parts, [0.95, 0.05], 3), 4, 0)

    for count in range(10, 14):
        done, resumed = after(count, make)
        assert [it["n"].tolist() for it in (*done, *resumed)] == [it["n"].tolist() for it in make()]
