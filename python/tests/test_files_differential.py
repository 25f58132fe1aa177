"""Generated objects load as they do with CPython's pickle, torch and joblib."""

import collections
import dataclasses
import datetime
import enum
import fractions
import functools
import io
import pickle
import random
import re
from _compat_pickle import NAME_MAPPING, REVERSE_NAME_MAPPING

import joblib
import numpy as np
import pytest
from common import torch

import pickling_queue as pq


class Mode(enum.Enum):
    TRAIN = 1


@dataclasses.dataclass
class Plain:
    part: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    part: object


Pair = collections.namedtuple("Pair", "left right")


class Items(list):
    pass


class Entries(dict):
    pass


def set_state(owner, state):
    owner.set_with = state


class WithSetter:
    def __init__(self, part=None):
        self.set_with = [part]

    def __reduce__(self):
        return WithSetter, (), self.set_with, None, None, set_state


def with_attribute(owner, part):
    owner.part = part
    return owner


def in_a_cycle(owner):
    next(iter(vars(owner).values())).append(owner)
    return owner


def generated(chance, depth=0):
    def part():
        return generated(chance, depth + 1)

    size = chance.choice([0, 1, 3, 3000])
    makers = [
        lambda: chance.choice([None, True, -1, 1 << 70, -0.0, 1j, ..., Mode.TRAIN, len, Plain]),
        lambda: chance.choice(["é\n\ud800" * size, b"\xff" * size, bytearray(size), range(size)]),
        lambda: chance.choice([datetime.date.max, fractions.Fraction(1, 3), re.compile("a+")]),
        lambda: chance.choice([{1, size}, frozenset([size]), KeyError("a"), OSError(2, "b")]),
        lambda: np.arange(2 * size).astype(chance.choice(["f4", "?", "U2", "M8[s]"]))[::2],
        lambda: torch.arange(2 * size).to(chance.choice([torch.bfloat16, torch.int64]))[size:],
    ]
    if depth < 3:
        makers += [
            lambda: chance.choice([list, tuple, Items, collections.deque])([part(), part()]),
            lambda: chance.choice([dict, Entries, collections.OrderedDict])(b=part(), a=part()),
            lambda: chance.choice([Plain, Slotted, WithSetter])(part()),
            lambda: with_attribute(chance.choice([Items([1]), Entries(a=1)]), part()),
            lambda: in_a_cycle(chance.choice([WithSetter(part()), Plain([part()])])),
            lambda: Pair(*[Plain(part())] * 2),
            lambda: functools.partial(max, part()),
        ]
    return chance.choice(makers)()


def described(it, seen):
    """All that can be seen of it, with which of its mutable parts are one object."""
    kind = type(it)
    if kind is np.ndarray or kind is torch.Tensor:
        return kind, it.dtype, tuple(it.shape), it.tolist()
    if kind is functools.partial:
        return kind, it.func, described(it.args, seen)
    if isinstance(it, list | dict | collections.deque | Plain | WithSetter):
        if id(it) in seen:
            return seen[id(it)]
        seen[id(it)] = len(seen)
    elif not isinstance(it, tuple | Slotted):
        return kind, it if isinstance(it, set | frozenset) else repr(it)
    parts = [it.part] if kind is Slotted else list(getattr(it, "__dict__", {}).items())
    parts += it.items() if isinstance(it, dict) else it if hasattr(it, "__iter__") else ()
    return kind, [described(part, seen) for part in parts]


def trusting(file):
    return pq.load(file, trusted=True)


def allowing(file):
    names = pq.names_in(file)
    file.seek(0)
    return pq.load(file, allow=names)


def torch_load(file):
    return torch.load(file, weights_only=False)


def ours(**options):
    return functools.partial(pq.save, **options)


ROUTES = {
    **{f"pickle {n}": (functools.partial(pickle.dump, protocol=n), pickle.load) for n in range(6)},
    **{f"our pickle {n}": (ours(protocol=n), pickle.load) for n in range(2, 6)},
    "torch": (torch.save, torch_load),
    "torch's stream": (
        functools.partial(torch.save, _use_new_zipfile_serialization=False),
        torch_load,
    ),
    "joblib": (joblib.dump, joblib.load),
    "our torch": (ours(format="torch"), torch_load),
    "our joblib": (ours(format="joblib", compression="gzip"), joblib.load),
    "our tar": (ours(format="torch-tar"), trusting),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_generated_object_comes_back_whole(route):
    save, their_load = ROUTES[route]
    for seed in range(60):
        value = [generated(random.Random(seed))]
        save(value, file := io.BytesIO())
        for load in their_load, trusting, allowing:
            file.seek(0)
            assert described(load(file), {}) == described(value, {}), (seed, load)


def test_a_state_setters_state_counts_in_a_fingerprint():
    assert pq.fingerprint(WithSetter(1)) == pq.fingerprint(WithSetter(1))
    assert pq.fingerprint(WithSetter(1)) != pq.fingerprint(WithSetter(2))
    assert pickle.loads(pq.dumps(WithSetter(1))).set_with == [1]


def test_each_name_of_python_2_is_found_as_pickle_finds_it():
    for module, name in {*NAME_MAPPING, *REVERSE_NAME_MAPPING.values()}:
        data = f"\x80\x02c{module}\n{name}\n.".encode("latin-1")
        try:
            wanted = pickle.loads(data)
        except (ImportError, AttributeError):
            continue
        assert pq.load(io.BytesIO(data), trusted=True) is wanted, name


def test_what_dill_wrote_of_an_array_loads_when_trusted():
    import dill

    class Kin(np.ndarray):
        pass

    loaded = pq.load(io.BytesIO(dill.dumps(np.arange(3).view(Kin))), trusted=True)
    assert type(loaded).__name__ == "Kin" and loaded.tolist() == [0, 1, 2]
