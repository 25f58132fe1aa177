"""Which reducer is asked, and how code travels."""

import collections
import copyreg
import functools
import re
import sqlite3
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
from common import finish, run_script, start, through

import pickling_queue as pq


class Point:
    class Inner:
        pass


def says(word):
    return lambda _: (str, (word,))


def test_each_table_lies_over_the_next_and_later_entries_count(monkeypatch):
    ctx = pq.get_context()
    queue, sibling = ctx.Queue(), ctx.SimpleQueue()
    assert type(through(Point(), queue)) is Point
    monkeypatch.setitem(copyreg.dispatch_table, Point, says("copyreg"))
    assert through(Point(), queue) == "copyreg"
    monkeypatch.setitem(ForkingPickler._extra_reducers, Point, says("forking"))
    assert through(Point(), queue) == "forking"
    ctx.register(Point, says("context"))
    assert through(Point(), queue) == "context"
    queue.register(Point, says("queue"))
    assert through(Point(), queue) == "queue"
    sibling.put(Point())
    assert (sibling.get(), through(Point(), pq.get_context().Queue())) == ("context", "forking")


@pytest.mark.parametrize("table", [copyreg.dispatch_table, ForkingPickler._extra_reducers])
def test_a_users_standard_entry_for_arrays_comes_before_ours(monkeypatch, table):
    import numpy as np

    monkeypatch.setitem(table, np.ndarray, says("theirs"))
    assert through(np.zeros(3)) == "theirs"


def test_a_name_imports_nothing_and_may_be_the_public_one():
    assert "this" not in sys.modules
    names = ["this.Zen", "re.Pattern", "json.JSONDecoder", f"{__name__}.Point.Inner"]
    queue = pq.Queue(reducers={name: says(name) for name in names})
    import json

    sent = [re.compile("a"), json.JSONDecoder(), Point.Inner()]
    assert through(sent, queue) == names[1:] and "this" not in sys.modules


@pytest.mark.parametrize(
    ("kind", "reducer", "words"),
    [
        (set, says(""), "never asks"),
        ("builtins.dict", says(""), "never asks"),
        ("Pattern", says(""), "full name"),
        (Point(), says(""), "a type or its name"),
        (Point, "text", "must be callable"),
    ],
)
def test_a_reducer_that_could_never_run_is_refused(kind, reducer, words):
    with pytest.raises((TypeError, ValueError), match=words):
        pq.get_context(reducers={kind: reducer})


def test_lambdas_closures_and_local_classes_travel_by_value():
    step = 3

    def factorial(n):
        return n * factorial(n - 1) if n else 1

    class Local(collections.namedtuple("Base", "x")):
        @property
        def doubled(self):
            return 2 * self.x

    sent = lambda n: n + step, factorial, functools.partial(lambda a, b: re.sub(a, "", b), "a")
    add, fact, strip, local = through((*sent, Local(4)))
    assert (add(1), fact(4), strip("banana"), local.doubled) == (4, 24, "bnn", 8)
    assert add is not sent[0] and through(says) is says and through(Point.Inner) is Point.Inner


def test_an_open_file_is_refused_rather_than_copied():
    with open(__file__) as file, pytest.raises(TypeError, match="TextIOWrapper"):
        through([lambda: 0, file])


class Dataset:
    def __init__(self, path, results):
        self.tables = {"main": [sqlite3.connect(path)]}
        self.results, self.me = results, self

    def count(self, transform):
        assert self.me is self
        query = "select count(*), (select count(*) from temp.sqlite_master) from rows"
        self.results.put(transform(self.tables["main"][0].execute(query).fetchone()))


def reopen(connection):
    return sqlite3.connect, (connection.execute("pragma database_list").fetchone()[2],)


def test_reducers_and_lambdas_apply_to_a_process_arguments(ctx, tmp_path):
    ctx.register("sqlite3.Connection", reopen)
    dataset = Dataset(tmp_path / "db", ctx.Queue())
    # Only this very connection has the temporary table.
    setup = "create table rows(x); insert into rows values (1); create temp table mine(x);"
    dataset.tables["main"][0].executescript(setup)
    finish(start(dataset.count, lambda row: list(row), ctx=ctx))
    assert dataset.results.get_nowait() == [1, 0]


def test_a_fork_still_inherits_what_has_no_reducer():
    ctx = pq.get_context("fork", reducers={Point: says("reduced")})
    results, lock, numbers = ctx.Queue(), threading.Lock(), (n for n in range(3))

    def report(things):
        results.put([things[0], things[1] is lock, list(things[2])])

    finish(start(report, [Point(), lock, numbers], ctx=ctx))
    assert results.get_nowait() == ["reduced", True, [0, 1, 2]]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_scripts_own_functions_keep_their_globals(tmp_path, method):
    code = """
        import sys, numpy
        # A child that imports this again makes an arena of its own.
        UNUSED = pq.Queue()

        def set_up(array, scale):
            global SHARED, SCALE
            SHARED, SCALE = array, scale

        def work(index):
            SHARED[index] = SCALE(index)
            return pq.share(numpy.array([index]))

        if __name__ == "__main__":
            array = pq.empty(4, int)
            with pq.get_context(sys.argv[1]).Pool(2, set_up, (array, lambda n: 10 * n)) as pool:
                print(numpy.concatenate(pool.map(lambda n: work(n), range(4))), array)
    """
    assert run_script(tmp_path, code, method) == "[0 1 2 3] [ 0 10 20 30]\n"
