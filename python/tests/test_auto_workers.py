"""`num_workers="auto"`: real workers, and its decisions on a model of a machine."""

import copy
import itertools
import os
import pickle
import random
import signal
import time

import psutil
import pytest
import torch
from common import PATIENCE, is_running
from datasets_for_tests import Noisy, Stream, batches, seeded
from test_data_loader import loader, workers_of

import pickling_queue as pq
from pickling_queue._loader import budget
from pickling_queue._loader.budget import Budget
from pickling_queue._loader.tuner import FURTHEST, Period, Tuner

pytestmark = pytest.mark.filterwarnings("error:This DataLoader will create")


class Remote(Noisy):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


def until(condition, one):
    """Goes through epochs until `condition` holds of the report."""
    deadline = time.monotonic() + PATIENCE
    for batch in itertools.chain.from_iterable(itertools.repeat(one)):
        assert time.monotonic() < deadline, one.report()
        if condition(one.report()):
            return
        yield batch


@pytest.mark.parametrize(("method", "is_persistent"), [("fork", False), ("forkserver", True)])
def test_the_batches_are_those_of_a_fixed_number_while_workers_come_and_die(method, is_persistent):
    options = {"shuffle": True, "persistent_workers": is_persistent}
    auto = loader(Remote(600, bad=[77, 400], times=1), 2, "auto", **options)
    auto.multiprocessing_context, fixed = method, loader(Noisy(600), 2, 1, **options)
    assert batches(auto) == batches(fixed)
    report = auto.report()
    assert report.replaced == len(report.retried) == 2
    assert batches(auto) == batches(fixed) and auto.report().replaced == 0


def test_workers_are_added_while_the_loop_waits_and_leave_once_it_does_not():
    one = loader(Remote(10_000), 1, "auto", persistent_workers=True)
    assert one.report().is_auto and str(one.report()) == "No batch has been loaded."
    assert list(until(lambda it: it.workers > 4 and len(workers_of(one)) > 4, one))
    most = [psutil.Process(it.pid) for it in workers_of(one)]
    for _ in until(lambda it: it.workers == 1 and sum(map(is_running, most)) <= 1, one):
        time.sleep(0.04)
    report = one.report()
    assert (report.replaced, report.retried) == (0, ())
    assert f'"auto" has chosen 1 worker, {report.prefetched} batches ahead' in str(report)


def test_it_goes_on_with_the_workers_that_it_has_if_no_more_can_start(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "2")
    one = loader(Remote(10_000), 1, "auto", worker_init_fn=lambda it: it < 2 or os._exit(1))
    taken = batches(until(lambda it: it.limit == "no more could be started", one))
    assert taken == batches(itertools.islice(loader(Noisy(10_000), 1, 1), len(taken)))
    assert one.report().workers == 2


class WaitsForLater:
    """The first sample is ready only once the hundredth has been loaded."""

    def __init__(self):
        self.is_loaded = pq.Event()

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if index == 100:
            self.is_loaded.set()
        assert index or self.is_loaded.wait(PATIENCE)
        return index


def test_it_prefetches_past_a_slow_batch(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "2")
    one = loader(WaitsForLater(), None, "auto")
    assert list(one) == list(range(200)) and 100 < one.report().prefetched <= FURTHEST


class DrawsAsItGoes:
    def __iter__(self):
        return (random.randrange(24) for _ in range(600))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_sampler_that_shares_the_loops_generator_draws_whatever_the_timing():
    def run(dataset, workers, **options):
        random.seed(0)
        one = loader(dataset, None, workers, sampler=DrawsAsItGoes(), **options)
        return [(index, random.random()) for index, _ in one]

    assert run(Remote(), "auto") == run(Noisy(), "auto") == run(Noisy(), 1, prefetch_factor=256)


@pytest.mark.parametrize("workers", [(0, "auto"), ("auto", 0), ("auto", "auto")])
def test_a_state_resumes_with_or_without_it(workers):
    first, second = (loader(Noisy(2000), 4, it, shuffle=True) for it in workers)
    epoch = iter(first)
    assert len(list(itertools.islice(epoch, 9))) == 9
    second.load_state_dict(first.state_dict())
    assert batches(second) == batches(epoch)


def test_it_is_taken_wherever_a_number_is_and_outlasts_a_copy():
    by_position, assigned = pq.DataLoader(range(8), 2, False, None, None, "auto"), loader(range(8))
    assigned.num_workers = "auto"
    remade = torch.utils.data.DataLoader(
        assigned.dataset, num_workers=assigned.num_workers, timeout=assigned.timeout
    )
    copies = copy.copy(by_position), pickle.loads(pickle.dumps(by_position))
    for one in by_position, assigned, remade, *copies:
        assert torch.cat(list(one)).tolist() == list(range(8)) and one.report().is_auto


def test_a_stream_and_any_other_word_are_refused():
    with pytest.raises(ValueError, match="give a number"):
        pq.DataLoader(Stream(), num_workers="auto")
    with pytest.raises(ValueError, match="a number or \"auto\", not 'max'"):
        pq.DataLoader(range(8), num_workers="max", generator=seeded())


@pytest.mark.parametrize(
    ("name", "value", "cores"),
    [("LOCAL_WORLD_SIZE", "8", 8), ("SLURM_STEP_TASKS_PER_NODE", "4(x2),3", 16), ("X", "", 64)],
)
def test_the_ranks_of_a_machine_share_its_cores_and_memory(monkeypatch, name, value, cores):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "64")
    alone = Budget.now()
    monkeypatch.setenv(name, value)
    assert Budget.now()[:2] == (cores, alone.for_workers * cores // 64)


def test_a_process_that_sleeps_uses_no_core_and_one_that_computes_does():
    pid = os.fork()
    while not pid:
        pass
    try:
        while budget.seconds_on_cores(pid) < 0.2:
            time.sleep(0.01)
        os.kill(pid, signal.SIGSTOP)
        os.waitpid(pid, os.WUNTRACED)
        stopped = budget.seconds_on_cores(pid)
        time.sleep(0.1)
        assert budget.seconds_on_cores(pid) - stopped < 0.05 and budget.private_bytes(pid) > 0
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    assert budget.seconds_on_cores(pid) == budget.private_bytes(pid) == 0


GB = 1 << 30


def settled(step, computing=0.0, asleep=0.0, server=1e9, free=16, worker=1, batch=1):
    """A tuner after 100 periods on 16 cores. A batch takes these seconds, and the loop `step`."""
    tuner = Tuner(128, 2, Budget(16, 8 * GB, 4 * GB))
    tuner.note_batch(batch)
    for _ in range(100):
        workers, on_free_cores = tuner.workers, free / max(computing, 1e-9)
        rate = min(1 / step, workers / (computing + asleep), on_free_cores, server)
        busy = workers if rate < 1 / step else rate * (computing + asleep)
        on_cores = max(busy - rate * asleep, 0) if rate < server else rate * computing
        tuner.note_period(Period(rate, 1, 1 - rate * step, busy, on_cores), lambda: worker)
    return tuner


@pytest.mark.parametrize(
    ("machine", "workers", "limit"),
    [
        ({"step": 1, "computing": 0.1}, range(1, 2), None),
        ({"step": 0.1, "computing": 0.75}, range(8, 13), None),
        ({"step": 0.01, "computing": 1}, range(16, 17), "cores"),
        ({"step": 0.01, "computing": 1, "free": 4}, range(16, 17), "cores"),
        ({"step": 0.01, "computing": 0.01, "asleep": 0.5}, range(50, 78), None),
        ({"step": 0.001, "asleep": 1}, range(128, 129), "the most"),
        ({"step": 0.001, "asleep": 0.1, "server": 100}, range(10, 17), "no gain"),
        ({"step": 0.01, "asleep": 1, "worker": GB}, range(8, 9), "memory"),
        ({"step": 0.01, "asleep": 1, "batch": GB // 2}, range(8, 9), "memory"),
    ],
)
def test_it_settles_on_enough_workers_within_its_limits(machine, workers, limit):
    tuner = settled(**machine)
    assert tuner.workers in workers
    assert limit in tuner.limit if limit else tuner.limit is None
    assert tuner.window * machine.get("batch", 1) <= 4 * GB


def test_one_long_pause_of_the_loop_costs_no_worker():
    tuner = settled(step=0.01, computing=1)
    tuner.note_period(Period(batches=32, seconds=600, waited=0, busy=32, on_cores=32), int)
    assert tuner.workers == 16
