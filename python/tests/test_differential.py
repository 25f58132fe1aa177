"""Generated programs give the same on our pools as on the standard ones."""

import functools
import multiprocessing
import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from common import PATIENCE, fork, run_script

import pickling_queue as pq

SCALE = 1


def set_up(scale):
    global SCALE
    SCALE = scale


def value(chance, depth=0):
    size = chance.choice([0, 1, 5, 3000])
    makers = [
        lambda: chance.randrange(9),
        lambda: "é" * size,
        lambda: bytearray(chance.randbytes(30 * size)),
        lambda: np.arange(size).astype(chance.choice(["u1", "f8", ">i4", "M8[s]"])),
        lambda: np.arange(6.0 * size).reshape(-1, 6)[:: chance.choice([1, 2])].T,
    ]
    if depth < 2:
        makers += [
            lambda: [value(chance, depth + 1) for _ in range(chance.randrange(3))],
            lambda: [value(chance, depth + 1)] * 2,
        ]
    return chance.choice(makers)()


def described(it):
    if isinstance(it, np.ndarray):
        return it.dtype.str, it.shape, it.flags.writeable, it.tobytes()
    if isinstance(it, list | tuple):
        is_tied = len(it) == 2 and isinstance(it[0], list | np.ndarray) and it[0] is it[1]
        return type(it), is_tied, list(map(described, it))
    return type(it), str(it)


def spoil(it):
    if isinstance(it, list):
        it.append(list(map(spoil, it)))
    elif isinstance(it, np.ndarray | bytearray) and len(it):
        it[-1] = 7


def echo(*args):
    return [SCALE, *args]


def look_and_spoil(*args):
    seen = described(args)
    spoil(list(args))
    return seen


def fail_on_numbers(*args):
    if isinstance(args[-1], int):
        raise KeyError(args[-1])
    return len(args)


def outcomes(results):
    seen = []
    try:
        seen.extend(map(described, results))
    except KeyError as error:
        seen.append(repr(error))
    return seen


def run_program(kind, seed):
    chance, waits = random.Random(seed), []
    values = [value(chance) for _ in range(6)]
    context = multiprocessing.get_context("fork")
    with kind(chance.randint(1, 3), context, set_up, [seed]) as pool:
        for _ in range(12):
            function = chance.choice([echo, look_and_spoil, fail_on_numbers])
            function = functools.partial(function, *chance.choices(values, k=chance.randrange(2)))
            if chance.random() < 0.5:
                future = pool.submit(function, *chance.choices(values, k=2))
                waits.append(map(future.result, [PATIENCE]))
            else:
                inputs = [chance.choices(values, k=chance.randrange(9)) for _ in range(2)]
                # The standard executor lets the items of a chunk share an argument too.
                chunksize = 1 if function.func is look_and_spoil else chance.choice([1, 3])
                waits.append(pool.map(function, *inputs, chunksize=chunksize))
                inputs[0].clear()
        early = [outcomes(waits.pop(chance.randrange(len(waits)))) for _ in range(6)]
    return early, list(map(outcomes, waits)), described(values)


@pytest.mark.parametrize("seed", range(25))
def test_a_generated_program_gets_the_standard_results(seed):
    assert run_program(pq.Executor, seed) == run_program(ProcessPoolExecutor, seed)


def call_pool(pool, chance, values, called_back):
    """Starts one call, and returns an iterator of its results."""
    function = chance.choice([echo, look_and_spoil, fail_on_numbers])
    method = chance.choice(["apply_async", "map_async", "starmap_async", "imap", "imap_unordered"])
    items, chunksize = chance.choices(values, k=chance.randrange(9)), chance.choice([1, 3])
    if function is fail_on_numbers and "async" in method:
        items = items[:1]  # Of several errors, it would raise whichever came first.
    if method == "imap":
        return pool.imap(function, iter(items), chunksize)
    if method == "imap_unordered":
        results = pool.imap_unordered(echo, items, chunksize)
        return (sorted(map(repr, map(described, it))) for it in [results])
    hooks = {
        name: lambda it: called_back.append(type(it)) for name in ("callback", "error_callback")
    }
    if method == "apply_async":
        result = pool.apply_async(function, [*items, values[0]], **hooks)
    else:
        items = [(it, it) for it in items] if method == "starmap_async" else items
        result = getattr(pool, method)(function, items, chance.choice([None, 3]), **hooks)
    return map(result.get, [PATIENCE])


def run_pool_program(context, seed):
    chance, called_back = random.Random(seed), []
    values = [value(chance) for _ in range(6)]
    with context.Pool(chance.randint(1, 3), set_up, [seed], chance.choice([None, 4])) as pool:
        waits = [call_pool(pool, chance, values, called_back) for _ in range(12)]
        early = [outcomes(waits.pop(chance.randrange(len(waits)))) for _ in range(6)]
        pool.close()
        pool.join()
        return early, list(map(outcomes, waits)), described(values), sorted(map(str, called_back))


@pytest.mark.parametrize("seed", range(25))
def test_a_generated_program_gets_the_standard_pools_results(seed):
    standard = multiprocessing.get_context("fork")
    assert run_pool_program(fork, seed) == run_pool_program(standard, seed)


def run_joblib_program(backend, seed):
    import joblib

    chance, seen = random.Random(seed), []
    values = [value(chance) for _ in range(6)]
    for _ in range(6):
        function = chance.choice([echo, look_and_spoil, fail_on_numbers, lambda it: [seed, it]])
        items = chance.choices(values, k=1 if function is fail_on_numbers else chance.randrange(12))
        options = {
            # The default backend lets the tasks of a batch share an argument.
            "batch_size": 1 if function is look_and_spoil else chance.choice(["auto", 1, 4]),
            "pre_dispatch": chance.choice(["2*n_jobs", "all", 1]),
            "return_as": chance.choice(["list", "generator"]),
        }
        parallel = joblib.Parallel(2, backend=backend, **options)
        tasks = map(joblib.delayed(function), items)
        seen.append(outcomes(it for call in [tasks] for it in parallel(call)))
    return seen, described(values)


def test_generated_programs_get_the_results_of_joblibs_default_backend(tmp_path):
    code = """
        from test_differential import run_joblib_program as run
        pq.register_joblib()
        print([seed for seed in range(12) if run("pickling_queue", seed) != run("loky", seed)])
    """
    path = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    assert run_script(tmp_path, code, PYTHONPATH=path) == "[]\n"
