"""`pq.DataLoader`: what it shares with torch's, and what it survives."""

import copy
import gc
import itertools
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from common import descriptors, eventually, finish, in_use, ordered, run_script, script, start
from datasets_for_tests import (
    Noisy,
    Stream,
    Together,
    batches,
    die,
    fail,
    hang,
    indices,
    seeded,
)
from test_loader import Holds, Indexed, big, place_in_the_arena, room_for, with_views  # noqa: F401
from test_loader import plain as exactly
from torch.utils import data

import pickling_queue as pq

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def loader(dataset, batch_size=4, num_workers=2, kind=pq.DataLoader, **options):
    options.setdefault("multiprocessing_context", "fork" if num_workers else None)
    options.setdefault("generator", seeded())
    return kind(dataset, batch_size, num_workers=num_workers, **options)


def workers_of(one):
    """Those that it keeps between epochs."""
    drivers = one._run.workers._drivers if one._run.workers else ()
    return [process for driver in drivers for process in driver.processes.values()]


ORDERS = {
    "shuffled": lambda: {"shuffle": True, "drop_last": True, "batch_size": 5},
    "by the global generator": lambda: {"shuffle": True, "generator": None},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, 25), 30)},
    "with replacement": lambda: {"sampler": data.RandomSampler(range(24), True, 99, seeded())},
    "batch sampler": lambda: {"batch_sampler": [[3, 1], (2,), range(5)], "batch_size": 1},
    "unbatched": lambda: {"shuffle": True, "batch_size": None},
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_the_order_is_the_stock_loaders_even_after_a_break(order, workers, persistent):
    def epochs(kind):
        torch.manual_seed(1)
        options = {"num_workers": workers, "persistent_workers": persistent} | ORDERS[order]()
        one = loader(range(24), kind=kind, **options)
        first = [batch for _, batch in zip(range(2), one, strict=False)]
        return batches(first), batches(one), batches(one), len(one), torch.rand(()).item()

    assert epochs(pq.DataLoader) == epochs(data.DataLoader)


def unrandom(index):
    sample = Indexed()[index]
    return sample | {"image": sample["image"].floor()}


@pytest.mark.parametrize("collate_fn", [None, with_views])
def test_batches_are_the_stock_loaders_under_every_start_method(ctx, collate_fn):
    ours = loader(Indexed(unrandom), collate_fn=collate_fn, multiprocessing_context=ctx)
    stock = loader(Indexed(unrandom), collate_fn=collate_fn, kind=data.DataLoader)
    assert isinstance(ours, data.DataLoader)
    assert [*map(exactly, ours)] == [*map(exactly, stock)]


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"batch_size": None}])
def test_a_stream_is_the_stock_loaders_down_to_its_random_numbers(options):
    ours, stock = (
        loader(Stream(), num_workers=3, kind=it, **options)
        for it in (pq.DataLoader, data.DataLoader)
    )
    assert [batches(ours), batches(ours)] == [batches(stock), batches(stock)]


def test_a_data_pipe_is_shuffled_and_sharded_as_by_the_stock_loader():
    def epochs(kind):
        pipe = data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        one = loader(pipe, kind=kind, persistent_workers=True)
        return batches(one), batches(one)

    assert epochs(pq.DataLoader) == epochs(data.DataLoader)


def test_each_worker_is_told_who_it_is():
    seen = pq.share(np.zeros((3, 2), "i8"))

    def note(worker):
        info = data.get_worker_info()
        seen[worker] = info.num_workers, torch.initial_seed() - info.id
        info.dataset.make = lambda _: torch.get_num_threads()

    assert batches(loader(Indexed(None, 2), num_workers=3, worker_init_fn=note)) == [[1, 1]]
    seed = torch.empty((), dtype=torch.int64).random_(generator=seeded()).item()
    assert seen.tolist() == [[3, seed]] * 3


@pytest.mark.parametrize("kind", [Noisy, Together])
def test_random_numbers_depend_on_the_seed_the_epoch_and_the_batch_alone(kind):
    def epochs(workers, seed=0, **options):
        one = loader(kind(), num_workers=workers, shuffle=True, generator=seeded(seed), **options)
        return batches(one), batches(one)

    before = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    assert epochs(0) == epochs(1) == epochs(3)
    assert before[0] == torch.get_rng_state().tolist() and before[2] == random.getstate()
    assert before[1] == np.random.get_state()[1].tolist()
    every = *epochs(2, persistent_workers=True), *epochs(2, seed=1)
    numbers = [n for epoch in every for batch in epoch for row in batch[1] for n in row]
    assert len(set(numbers)) == len(numbers) == 4 * 24 * 3


@pytest.mark.parametrize("kind", [Noisy, Together, Stream])
@pytest.mark.parametrize("fault", [die, hang, sys.exit])
def test_an_epoch_is_the_same_when_workers_die_or_hang(kind, fault):
    hurt = loader(kind(bad=(5, 22), fault=fault, times=1), timeout=2 if fault is hang else 0)
    assert batches(hurt) == batches(loader(kind()))
    report = hurt.report()
    assert len(report.retried) == 2 and not report.skipped
    assert [it.sample for it in report.retried] == ([5, 22] if kind is Noisy else [None, None])
    assert {die: "SIGKILL", hang: "timed out", sys.exit: "status 0"}[fault] in report.retried[
        0
    ].cause


@pytest.mark.parametrize("kind", [Noisy, Stream])
def test_spawned_and_persistent_workers_are_replaced_in_a_later_epoch(ctx, kind):
    hurt = loader(kind(), persistent_workers=True, multiprocessing_context=ctx)
    sound = loader(kind(), persistent_workers=True)
    assert batches(hurt) == batches(sound)
    epoch, workers = iter(hurt), workers_of(hurt)
    first = next(epoch)
    workers[0].kill()
    assert batches([first, *epoch]) == batches(sound)


@pytest.mark.parametrize("kind", [Noisy, Stream])
@pytest.mark.parametrize("in_order", [True, False])
def test_a_storm_of_kills_changes_nothing(kind, in_order):
    before, expected = in_use(), batches(loader(kind(600), num_workers=3))
    hurt, got = loader(kind(600), num_workers=3, retries=1000, **ordered(in_order)), []
    for batch in hurt:
        got += batches([batch])
        if len(got) % 4 == 0 and (workers := multiprocessing.active_children()):
            random.choice(workers).kill()
    assert (got == expected) if in_order else (sorted(got) == sorted(expected))
    assert hurt.report().replaced > 5
    del hurt, workers
    assert in_use() == before


FAULTS = [(fail, KeyError), (die, pq.WorkerDied), (hang, TimeoutError)]


@pytest.mark.parametrize("kind", [Noisy, Together])
@pytest.mark.parametrize(("fault", "error"), FAULTS)
def test_a_bad_sample_fails_the_epoch_by_name_and_the_loop_may_go_on(kind, fault, error):
    options = {"timeout": 1, "retries": 0} if fault is hang else {}
    epoch = iter(loader(kind(12, bad=[6], fault=fault), **options))
    assert next(epoch)[0].tolist() == [0, 1, 2, 3]
    with pytest.raises(error) as raised:
        next(epoch)
    assert "sample 6" in str(raised.value) and indices(epoch) == [8, 9, 10, 11]


@pytest.mark.parametrize("kind", [Noisy, Together])
@pytest.mark.parametrize(("fault", "workers"), [(fail, 0), (fail, 2), (die, 2)])
def test_bad_samples_are_skipped_and_reported_on_request(kind, fault, workers):
    bad = [1, 4, 5, 6, 7, 11]
    one = loader(kind(12, bad, fault), num_workers=workers, retries=1, skip_bad_samples=True)
    assert [batch[0].tolist() for batch in one] == [[0, 2, 3], [8, 9, 10]]
    assert sorted((it.batch, it.sample) for it in one.report().skipped) == [
        (n // 4, n) for n in bad
    ]


def test_a_streams_bad_sample_is_skipped_only_if_the_stream_can_go_on():
    class Generated(Stream):
        def __iter__(self):
            yield from super().__iter__()

    one = loader(Stream(bad=[7], fault=fail), skip_bad_samples=True)
    assert sorted(indices(one)) == [n for n in range(40) if n != 7]
    assert [(it.shard, it.cause) for it in one.report().skipped] == [
        (0, "KeyError: 'no such file'")
    ]
    with pytest.raises(KeyError, match=r"of shard 0, after which the stream cannot go on"):
        list(loader(Generated(bad=[7], fault=fail), skip_bad_samples=True))
    with pytest.raises(pq.WorkerDied, match=r"of shard 0 failed.*try 4 of 4"):
        list(loader(Stream(bad=[7]), skip_bad_samples=True))


def test_a_replacement_has_the_dataset_that_the_first_workers_had(ctx):
    one = loader(Noisy(bad=[13], times=1), num_workers=1, multiprocessing_context=ctx)
    epoch = iter(one)
    one.dataset.loads = None
    assert indices(epoch) == list(range(24)) and one.report().replaced == 1


class HangsWhenPickled:
    def __reduce__(self):
        hang()


def test_the_timeout_covers_a_worker_that_hangs_as_it_sends():
    with pytest.raises(TimeoutError, match=r"batch 1 .* timed out after 0.5 seconds"):
        list(loader([1, HangsWhenPickled()], None, timeout=0.5, retries=0))


@pytest.mark.parametrize("kind", [Noisy, Stream])
def test_the_timeout_covers_workers_that_are_stopped_between_batches(kind):
    hurt, sound = (loader(kind(), persistent_workers=True, timeout=5) for _ in range(2))
    assert batches(hurt) == batches(sound)
    for process in workers_of(hurt):
        os.kill(process.pid, signal.SIGSTOP)
    assert batches(hurt) == batches(sound)


def test_the_timeout_counts_neither_a_replay_nor_a_wait_for_room(room_for):  # noqa: F811
    class Slow(Stream):
        def __iter__(self):
            return (time.sleep(0.1) or it for it in super().__iter__())

        def shard(self):
            return list(range(25))

    one = loader(Slow(25), 1, 1, timeout=2)
    list(itertools.islice(one, 24))
    one.load_state_dict(one.state_dict())
    assert len(list(one)) == 1 and not one.report().retried

    room_for(11)
    next(epoch := iter(one := loader(Indexed(big, 40), timeout=2, prefetch_factor=4)))
    time.sleep(2.5)
    assert sum(1 for _ in epoch) == 9 and not one.report().retried


def test_a_sampler_is_iterated_once_for_each_epoch():
    class SkipsOnce:
        start = 1

        def __iter__(self):
            start, self.start = self.start, 0
            return iter([[0], [1], [2]][start:])

    one = loader(range(3), 1, batch_sampler=SkipsOnce())
    assert (batches(one), batches(one)) == ([[1], [2]], [[0], [1], [2]])


def stop(*_):
    raise StopIteration


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"collate_fn": lambda _: 1 / 0}, ZeroDivisionError, r"batch 0 \(samples 0, 1, 2, 3\)"),
        ({"collate_fn": lambda _: die()}, pq.WorkerDied, r"batch 0 \(samples 0, 1, 2, 3\)"),
        ({"collate_fn": stop}, RuntimeError, "StopIteration"),
        ({"collate_fn": stop, "num_workers": 0}, RuntimeError, "StopIteration"),
        ({"collate_fn": lambda _: pq._pickling.placements.Call(stop)}, RuntimeError, "StopIter"),
        ({"collate_fn": lambda _: threading.Lock()}, TypeError, "as it sent a batch"),
        (
            {"collate_fn": lambda _: pq._pickling.placements.Call(int, "x")},
            ValueError,
            "unpickling",
        ),
        ({"worker_init_fn": lambda _: 1 / 0}, ZeroDivisionError, "in worker_init_fn"),
        ({"worker_init_fn": lambda _: hang(), "timeout": 0.2}, RuntimeError, "in worker_init_fn"),
        ({"worker_init_fn": lambda _: os._exit(1)}, RuntimeError, "none could be set up"),
        ({"sampler": (1 // n for n in (1, 0))}, ZeroDivisionError, "by zero"),
        ({"retries": -1}, ValueError, "retries"),
        ({"direct_bytes": 1}, ValueError, "needs a CUDA device"),
    ],
)
def test_other_faults_raise_and_say_where(options, error, words):
    with pytest.raises(error, match=words):
        list(loader(range(8), **options))


def test_without_in_order_a_slow_batch_holds_up_no_other():
    go_on = pq.get_context().Event()
    epoch = iter(loader(Noisy(40, [0], go_on.wait), **ordered(False)))
    assert [next(epoch)[0][0].item() for _ in range(9)] == [*range(4, 40, 4)]
    go_on.set()
    assert indices(epoch) == [0, 1, 2, 3]


def test_a_batch_is_stacked_in_the_arena_and_is_the_loops_own():
    def collate(samples):
        return (batch := data.default_collate(samples)), place_in_the_arena(batch)

    kept = list(loader(Indexed(big, 16), collate_fn=collate))
    assert all(place_in_the_arena(batch.add_(1)) == place for batch, place in kept)
    assert [row[-1] for batch, _ in kept for row in batch] == [*range(1, 17)]


def test_spawned_workers_share_one_copy_of_the_dataset_and_see_the_loops_writes():
    dataset, before = Holds(), in_use()
    one = loader(dataset, None, multiprocessing_context="spawn", persistent_workers=True)
    assert [it[2] for it in one] == [0, 0]
    dataset.epoch += 1
    assert [it[2] for it in one] == [1, 1] and in_use() - before < 1.1 * dataset.table.nbytes


@pytest.mark.parametrize("dataset", [Indexed(big, 40), Stream()])
@pytest.mark.parametrize("persistent", [True, False])
def test_nothing_is_left_after_whole_epochs_or_breaks(dataset, persistent):
    before = in_use(), descriptors(), threading.active_count()
    gc.disable()
    try:
        one = loader(dataset, persistent_workers=persistent)
        for _ in range(3):
            assert len(list(one)) >= 10 and next(iter(one)) is not None
        assert len(multiprocessing.active_children()) == 2 * persistent
        del one
        assert not multiprocessing.active_children() and descriptors() == before[1]
    finally:
        gc.enable()
    assert (in_use(), descriptors(), threading.active_count()) == before


def test_an_epoch_whose_persistent_workers_were_taken_over_raises():
    one = loader(range(8), persistent_workers=True)
    first, second = iter(one), iter(one)
    with pytest.raises(RuntimeError, match="a later one has taken over"):
        next(first)
    assert batches(second) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_copies_and_forks_of_a_running_loader_have_their_own_workers():
    one = loader(range(8), persistent_workers=True, generator=None)
    expected, epoch = batches(one), iter(one)

    def in_a_fork():
        multiprocessing.current_process().daemon = False
        with pytest.raises(RuntimeError, match="belongs to another process"):
            next(epoch)
        assert batches(one) == expected

    finish(start(in_a_fork))
    assert batches(copy.deepcopy(one)) == batches(epoch) == expected


def slow_at_times(index):
    time.sleep(0.1 if index % 40 == 0 else 0)
    return big(index)


@pytest.mark.parametrize("in_order", [True, False])
def test_at_the_limit_it_fails_only_if_the_loop_holds_the_memory(room_for, in_order):  # noqa: F811
    room_for(11)
    one, seen = loader(Indexed(slow_at_times, 100), num_workers=4, **ordered(in_order)), []
    for batch in one:
        seen += batch[:, -1].tolist()
    assert (seen if in_order else sorted(seen)) == list(range(100))
    del batch
    with pytest.raises(pq.SharedMemoryError, match="cannot allocate"):
        list(one)


def test_a_stream_can_have_more_workers_than_the_soft_limit_has_descriptors_for():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 100, limits[1]))
    try:
        assert sorted(indices(loader(Stream(), num_workers=12))) == list(range(40))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_report_says_where_the_time_went():
    def slowly(value):
        time.sleep(0.01)
        return value

    one = loader(Indexed(slowly, 80), collate_fn=slowly)
    assert str(one.report()) == "No batch has been loaded."
    list(one)
    report = one.report()
    assert (report.batches, report.workers) == (20, 2)
    assert report.loading >= 0.8 and report.collating >= 0.2 and report.sending > 0
    assert 0.04 <= report.waited_for_first < report.waited <= report.seconds


@pytest.mark.parametrize(
    ("times", "words"),
    [
        ({"waited": 0.1, "loading": 19}, "would not help"),
        ({"waited": 8, "loading": 19}, "more workers would help"),
        ({"waited": 8, "loading": 2}, "larger prefetch_factor, or in_order=False"),
        ({"waited": 8, "loading": 2, "in_order": False}, "a larger prefetch_factor."),
        ({"waited": 8, "loading": 0.001}, "larger ones, or no workers"),
        ({"waited": 8, "loading": 19}, "pq.cached"),
        ({"waited": 8, "waited_for_first": 7}, "persistent_workers"),
    ],
)
def test_the_report_says_whether_more_workers_would_help(times, words):
    assert words in str(pq.LoaderReport(batches=9, seconds=10, workers=2, **times))


def test_after_a_break_workers_that_take_turns_at_a_lock_all_get_to_release_it(monkeypatch):
    def under_the_lock(index):
        if index:
            waiting.release()
            with lock:
                time.sleep(0.4)
        return index

    monkeypatch.setattr("pickling_queue._loader.workers._GRACE", 1.5)
    lock, waiting = multiprocessing.Lock(), multiprocessing.Semaphore(0)
    epoch = iter(loader(Indexed(under_the_lock, 7), None, 6))
    assert next(epoch) == 0 and all(waiting.acquire(timeout=60) for _ in range(6))
    del epoch
    assert lock.acquire(block=False)


INTERRUPTED = """
    import os, time

    class Slow:
        def __len__(self):
            return 8
        def __getitem__(self, index):
            if index == 4 and hangs:
                os.write(1, b"hanging\\n")
                time.sleep(3600)
            return index

    loader, hangs = pq.DataLoader(Slow(), 4, num_workers=1, multiprocessing_context="fork"), True
    epoch = iter(loader)
    try:
        os.write(1, f"{next(epoch).tolist()}\\n".encode())
        next(epoch)
    except KeyboardInterrupt:
        hangs = False
        loader.load_state_dict(loader.state_dict())
        print([batch.tolist() for batch in loader])
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_leaves_a_state_to_go_on_from_and_workers_end_with_the_loop(tmp_path, number):
    command = sys.executable, script(tmp_path, INTERRUPTED)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as program:
        assert {program.stdout.readline().strip() for _ in range(2)} == {"hanging", "[0, 1, 2, 3]"}
        workers = psutil.Process(program.pid).children(recursive=True)
        os.killpg(program.pid, number)
        assert program.stdout.read() == ("[[4, 5, 6, 7]]\n" if number == signal.SIGINT else "")
    eventually(lambda: not any(it.is_running() and it.status() != "zombie" for it in workers))


def test_a_program_may_end_in_the_middle_of_an_epoch(tmp_path):
    code = """
        import sys
        assert "torch" not in sys.modules
        options = dict(num_workers=2, multiprocessing_context="fork", persistent_workers=True)
        epoch = iter(pq.DataLoader(range(99), **options))
        print(int(next(epoch)))
    """
    assert run_script(tmp_path, code) == "0\n"
