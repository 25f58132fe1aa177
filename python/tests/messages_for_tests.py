"""Generated messages, and a description of an object graph that shows what its parts share."""

import abc
import collections
import dataclasses
import datetime
import enum
import math
import pickle
import sys
import typing

import numpy as np

from pickling_queue._native import Message
from pickling_queue._pickling.encoder import Encoder
from pickling_queue._pickling.options import EncoderOptions
from pickling_queue._pickling.placements import InPickle

T = typing.TypeVar("T")
Pair = collections.namedtuple("Pair", "a b")


class Typed(typing.NamedTuple):
    a: object
    b: object = 2


class PairWithDict(Pair):
    pass


@dataclasses.dataclass
class Plain:
    a: object
    b: object

    class Inner:
        def method(self):
            pass


@dataclasses.dataclass(frozen=True)
class Frozen:
    a: object
    b: object


@dataclasses.dataclass(slots=True)
class Slots:
    a: object
    b: object


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlots:
    a: object
    b: object


class Mixed(Slots, abc.ABC, typing.Generic[T]):
    def __init__(self, a, b):
        self.a, self.other = a, b


class Reduced(Plain):
    def __reduce__(self):
        return Plain, (self.b, self.a)


class WithState(Plain):
    def __setstate__(self, state):
        vars(self).update(state, was_set=True)


class Swapped(Pair):
    def __new__(cls, a, b):
        return super().__new__(cls, b, a)


class Listed(list):
    def __init__(self, a, b):
        super().__init__((a, b))


class Colour(enum.Enum):
    RED = 1


KNOWN = Pair, Typed, PairWithDict, Plain, Frozen, Slots, FrozenSlots, Mixed
UNKNOWN = Reduced, WithState, Swapped, Listed, lambda a, b: collections.OrderedDict(a=a, b=b)
DTYPES = "?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16"
# CPython leaves the names of a class's slots on it as it first pickles an instance.
pickle.dumps([Slots(1, 2), Mixed(1, 2)])


def key(chance):
    number = chance.choice([-1, 1]) * (2 ** chance.randrange(130) + chance.randrange(-1, 2))
    text = "".join(chance.choices("aé中😀\0", k=chance.choice([0, 1, 3, 23, 24, 300])))
    atoms = None, True, False, number, number % 256, text, text.encode(), -0.0, 0.1, math.inf
    return chance.choice([*atoms, (number, text), frozenset([number]), Plain, len])


def array(chance, has_tensors):
    shape = chance.choice([(), (0,), (1,), (5,), (2, 3), (3, 1, 2), (2, 0)])
    made = np.arange(math.prod(shape)).astype(chance.choice(DTYPES)).reshape(shape)
    views = [made, made.T, *([made[::2], made[::-1]] if shape else [made[()]])]
    if has_tensors and made.size and made.dtype.kind != "u" and chance.random() < 0.5:
        tensor = sys.modules["torch"].tensor(made)
        return (
            tensor.permute(tuple(reversed(range(made.ndim)))) if chance.random() < 0.5 else tensor
        )
    return chance.choice(views)


def message(chance, is_known, has_tensors=False):
    """Unless it `is_known`, it may have parts that the native codec declines."""
    made = []

    def value(depth):
        if made and chance.random() < 0.15:
            return chance.choice(made)
        pick = chance.randrange(10 if depth else 4)
        if pick < 2:
            new = key(chance)
        elif pick == 2:
            new = array(chance, has_tensors)
        elif pick == 3:
            others = [] if is_known else [Colour.RED, 1j, "\ud800", datetime.date.min, type(None)]
            names = Plain.Inner, Plain.Inner.method, math.sqrt, message
            new = chance.choice([*names, *others, bytearray(b"ab"), {key(chance)}, Plain.Inner()])
        elif pick == 4:
            new = tuple(value(depth - 1) for _ in range(chance.randrange(6)))
        elif pick < 7:
            new = chance.choice(KNOWN + (() if is_known else UNKNOWN))(value(depth - 1), value(0))
            if type(new) in (PairWithDict, Plain) and chance.random() < 0.5:
                new.itself = new if type(new) is Plain else 1
        else:
            # A cycle through a tuple is declined, so only other messages may have one.
            new = [] if pick < 9 else {}
            made.extend([] if is_known else [new])
            for _ in range(chance.randrange(5)):
                item = new if chance.random() < 0.1 else value(depth - 1)
                new.append(item) if pick < 9 else new.update({key(chance): item})
        made.append(new)
        return new

    return value(4)


def described(root):
    """Equal for two graphs of the same types and values, whose mutable parts are shared alike."""
    numbers, kept = {}, []

    def describe(it):
        kind = type(it)
        if isinstance(it, np.generic):
            return kind.__name__.replace("longlong", "int64"), it.tobytes()
        if callable(it) or it is None or kind in (bool, int, float, str, bytes, complex):
            return kind, repr(it)
        if isinstance(it, enum.Enum | datetime.date | np.dtype):
            return it
        if kind in (frozenset, set):
            shared = numbers.setdefault(id(it), len(numbers)) if kind is set else None
            return kind, shared, sorted(map(repr, it))
        if kind is not tuple:
            if id(it) in numbers:
                return "again", numbers[id(it)]
            numbers[id(it)] = len(numbers)
            kept.append(it)
        if kind is np.ndarray:
            order = it.flags.c_contiguous, it.flags.f_contiguous
            return it.dtype.str, it.shape, order, it.flags.writeable, it.tobytes()
        if kind.__name__ == "Tensor":
            return it.dtype, it.shape, it.stride(), it.requires_grad, repr(it.tolist())
        items = it.items() if isinstance(it, dict) else it if hasattr(it, "__len__") else ()
        slots = [(name, getattr(it, name, "unset")) for name in getattr(kind, "__slots__", ())]
        parts = *items, *getattr(it, "__dict__", {}).items(), *slots
        return kind, list(map(describe, parts))

    return describe(root)


def native_pickle(obj, **options):
    """`None` if it is declined."""
    return Encoder(EncoderOptions(**options), InPickle).native.encode(obj, None)


DECLINED = object()


def native_value(data):
    obj = (whole := Message([data])).try_decode()
    return DECLINED if obj is whole else obj


def damaged(chance, data):
    data = bytearray(data)
    for _ in range(chance.randrange(1, 4)):
        at, other = chance.randrange(2, len(data) + 1), chance.randrange(len(data))
        opcode = bytes(
            [chance.choice(b"()]}012NKaesutbRh.\x81\x85\x86\x87\x8f\x90\x91\x93\x94\x97")]
        )
        new = chance.choice([b"", opcode, chance.randbytes(1), data[other : other + 9]])
        data[at : at + chance.randrange(2)] = new
    return bytes(data)


def check_against_cpython(data):
    """Whatever the native decoder takes, CPython must make the same of. Returns whether it did."""
    if (ours := native_value(data)) is not DECLINED:
        assert described(ours) == described(pickle.loads(data)), data
    return ours is not DECLINED
