"""The cases of positions.rs, which gives this the path of the package's notes.py as `data`."""

# ruff: noqa: F821

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import pathlib
import random
import runpy
import types
import uuid

import numpy as np

notes = types.SimpleNamespace(**runpy.run_path(data.decode()))
chance = random.Random(0)
#: A value with this meaning must be refused.
NOTHING = object()

Named = collections.namedtuple("Named", "height width")
Plain = dataclasses.make_dataclass("Plain", Named._fields)
Slots = dataclasses.make_dataclass("Slots", Named._fields, slots=True)
Frozen = dataclasses.make_dataclass("Frozen", Named._fields, frozen=True, slots=True)
Plain.__module__ = Slots.__module__ = Frozen.__module__ = __name__
Colour = enum.Enum("Colour", {"RED": "red"})


class Mixed:
    __slots__ = "__dict__", "height"

    def __init__(self, height, width):
        self.height, self.width = height, width


class Made:
    def __init__(self, height, width):
        self.height, self.width = height, width

    def __reduce__(self):
        return Made, (self.height, 0), {"width": self.width}


def number():
    return chance.choice([chance.randrange(300), -1, chance.randrange(99) / 8, 1e300])


def leaf():
    """A value, what it means by name, and what it means in order."""
    n, word = number(), chance.choice(["", "a", "bé"])
    moment = datetime.datetime(2026, 1, 1) + datetime.timedelta(seconds=chance.randrange(10**8))
    span, key = (
        datetime.timedelta(seconds=chance.randrange(99) / 4),
        uuid.UUID(int=chance.getrandbits(128)),
    )
    parts = {"secs": span.seconds, "nanos": span.microseconds * 1000}
    return chance.choice(
        [(it, it, it) for it in (n, word, None, True)]
        + [(it, n, n) for it in (np.array(n)[()], np.array(n))]
        + [(it, NOTHING, NOTHING) for it in (fractions.Fraction(1, 3), Colour.RED, 1j)]
        + [
            (np.str_(word), word, word),
            (row := np.array([n, 2]), row.tolist(), row.tolist()),
            (np.array([word, "c"], chance.choice("UO")), [word, "c"], [word, "c"]),
            (range(2), [0, 1], [0, 1]),
            (b"\xff\x01", [255, 1], [255, 1]),
            (pathlib.Path("a", "b"), "a/b", "a/b"),
            (moment, moment.isoformat(), moment.isoformat()),
            (key, str(key), str(key)),
            (decimal.Decimal("NaN123"), "NaN123", "NaN123"),
            (argparse.Namespace(), {}, NOTHING),
        ]
        + [(span, parts, span)]
    )


def value(depth):
    if not depth or chance.random() < 0.4:
        return leaf()
    numbers = (((n := number()), n, n) for _ in range(2))
    two = numbers if chance.random() < 0.5 else (value(depth - 1) for _ in range(2))
    values, by_name, in_order = zip(*two, strict=True)
    fields, meant = (dict(zip(Named._fields, it, strict=True)) for it in (values, by_name))
    named = dict, collections.OrderedDict, argparse.Namespace, types.SimpleNamespace
    return chance.choice(
        [(kind(values), by_name, in_order) for kind in (list, tuple, collections.deque)]
        + [(kind(**fields), meant, NOTHING) for kind in (*named, Plain, Slots, Mixed)]
        + [(kind(**fields), meant, in_order) for kind in (Named, Frozen)] * 2
        + [(Made(**fields), NOTHING, NOTHING)]
    )


def as_json(meaning, has_text=False):
    """A span of time is a pair or a text. A part that must be refused is what no type reads."""

    def other(part):
        if part is NOTHING:
            return [[[None]]]
        pair = part.seconds, part.microseconds * 1000
        return f"PT{part.total_seconds():.6f}S" if has_text else pair

    return None if meaning is NOTHING else json.dumps(meaning, default=other)


def dumps(obj, protocol, has_note):
    parts = []
    pickler = pickle.Pickler(types.SimpleNamespace(write=parts.append), 5 if has_note else protocol)
    pickler.dump(obj)
    if has_note:
        count = len(parts)
        pickler.dump(notes.of_fields([Named, Frozen]))
        notes.join(parts, count)
    return b"".join(parts)


cases = []
for _ in range(1500):
    made, by_name, in_order = value(2)
    wrapped = {"place": made}, {"Kind": {"place": made}}, {"place": made, "tag": "Kind"}
    how = chance.randrange(2, 6), chance.random() < 0.5
    meanings = {"by_name": as_json(by_name), "in_order": as_json(in_order)}
    meanings["as_text"] = as_json(in_order, has_text=True)
    cases.append(meanings | {"text": repr(made), "pickles": [dumps(it, *how) for it in wrapped]})
out(pickle.dumps(cases))
