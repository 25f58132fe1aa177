"""Code that goes by value sees its sender's globals, but for those that the initializer has set."""

import sys

import pytest
from common import run, run_script

NOTEBOOK = """
import dataclasses, functools, random, sys, pickling_queue as pq

@dataclasses.dataclass
class Config:
    rate: int
    device = "cpu"

CONFIG, STATE, LEVEL, done = Config(1), {"scale": 1}, 1, 0

def connect():
    globals()["connection"] = "open"

def set_up(level):
    global LEVEL, done
    LEVEL, done = level, 0
    STATE["scale"] = 100 * CONFIG.rate
    Config.device = "gpu"
    connect()

def look():
    global done
    done += 1
    return CONFIG.rate, STATE["scale"], LEVEL, Config.device, connection, done

def draw():
    return rng.random()

with pq.Executor(1, pq.get_context(sys.argv[1]), set_up, [1]) as pool:
    assert pool.submit(look).result() == (1, 100, 1, "gpu", "open", 1)
    CONFIG.rate, LEVEL = 2, 5
    assert pool.submit(look).result() == (2, 100, 1, "gpu", "open", 2)
    rng = random.Random(0)
    assert {pool.submit(draw).result() for _ in range(3)} == {draw()}
assert (STATE, Config.device, done) == ({"scale": 1}, "cpu", 0)

class Model:
    weights = None

    def load(self):
        self.weights = "loaded"

def fill(table):
    table["scale"] = 100

@functools.cache
def cached():
    return random.random()

def warm():
    look.first = cached()

model, PART = Model(), STATE
for initializer, initargs, job, expected in [
    (model.load, [], lambda: model.weights, "loaded"),
    (fill, [STATE], lambda: PART["scale"], 100),
    (functools.partial(STATE.update, scale=7), [], lambda: STATE["scale"], 7),
    (warm, [], lambda: cached() == look.first, True),
]:
    with pq.Executor(1, pq.get_context(sys.argv[1]), initializer, initargs) as pool:
        assert pool.submit(job).result() == expected, expected

@functools.lru_cache(maxsize=7)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

@functools.singledispatch
def size(it):
    return 1

@size.register
def _(it: list):
    return sum(map(size, it))

class Table:
    @functools.cached_property
    def total(self):
        return self.row(10) + size([0, [0, 0]])

    @functools.cache
    def row(self, n):
        return fibonacci(n)

with pq.Executor(1, pq.get_context(sys.argv[1])) as pool:
    assert pool.submit(lambda: (Table().total, fibonacci.cache_info().maxsize)).result() == (58, 7)
    assert list(pool.map(fibonacci, [80])) == [fibonacci(80)]
print("done")
"""


def test_in_a_notebook(ctx):
    assert run(sys.executable, "-c", NOTEBOOK, ctx.get_start_method()) == "done\n"


@pytest.mark.parametrize("kind", ["Executor", "Pool"])
def test_a_scripts_lambda_shares_the_initializers_globals_and_changes_no_others(
    tmp_path, ctx, kind
):
    (tmp_path / "settings.py").write_text("DEPTH = 1\ndef job(): return lambda _: DEPTH")
    code = """
        import sys, settings
        SCALE, OFFSET, LARGE = 1, 0, bytearray(17 << 20)

        def set_up():
            global SCALE
            SCALE = settings.DEPTH = 100
            LARGE[0] = 1

        def named(x):
            return x * SCALE + OFFSET

        if __name__ == "__main__":
            ctx = pq.get_context(sys.argv[1])
            pool = ctx.Pool(1, set_up) if sys.argv[2] == "Pool" else pq.Executor(1, ctx, set_up)
            with pool:
                print(*pool.map(named, [2]))
                OFFSET = 5
                for job in lambda x: x * SCALE + OFFSET + LARGE[0], named, settings.job():
                    print(*pool.map(job, [2]))
    """
    printed = run_script(tmp_path, code, ctx.get_start_method(), kind)
    assert printed.split() == ["200", "206", "200", "100"]


def test_a_lambda_as_the_initializer_sets_the_globals_of_a_script_and_of_a_module(tmp_path, ctx):
    module = (
        "TABLE = {}\ndef setter(): return lambda: TABLE.update(depth=2)\ndef get(): return TABLE"
    )
    (tmp_path / "settings.py").write_text(module)
    code = """
        import sys, settings
        CONFIG = {"scale": 1}

        def job():
            return CONFIG["scale"], settings.get()

        if __name__ == "__main__":
            ctx, setter = pq.get_context(sys.argv[1]), settings.setter()
            with ctx.Pool(1, lambda: (CONFIG.update(scale=100), setter())) as pool:
                print(*pool.apply(job))
    """
    assert run_script(tmp_path, code, ctx.get_start_method()) == "100 {'depth': 2}\n"


def test_the_error_of_a_global_that_does_not_pickle_says_why_it_was_pickled():
    code = "import threading, pickling_queue as pq; lock = threading.Lock()\n"
    code += "print(pq.Executor(1).submit(lambda: lock).exception().__notes__)"
    assert "globals and the variables that such code uses" in run(sys.executable, "-c", code)


def test_functions_on_a_queue_each_keep_the_globals_that_they_were_sent_with(tmp_path):
    code = """
        queue = pq.Queue()
        for SCALE in 1, 2:
            queue.put(lambda: SCALE)
        first, second = queue.get(), queue.get()
        print(first(), second())
    """
    assert run_script(tmp_path, code) == "1 2\n"
