"""Generated programs give the same on `Executor` as on `ProcessPoolExecutor`."""

import functools
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from common import PATIENCE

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
        lambda: np.arange(size).astype(chance.choice(["u1", "f8", "M8[s]"])),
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
