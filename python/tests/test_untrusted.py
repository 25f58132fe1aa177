"""By default, a file changes nothing outside its value, and costs no more than `max_size`."""

import argparse
import collections
import datetime
import decimal
import fractions
import gc
import gzip
import io
import itertools
import pathlib
import pickle
import pickletools
import time
import types
import uuid
import zoneinfo

import numpy as np
import pytest
from common import MB, run_script

import pickling_queue as pq


class Ops:
    """Opcodes that leave one value on the stack."""

    def __init__(self, code):
        self.code = code


def ops(value):
    if isinstance(value, Ops):
        return value.code
    if type(value) is tuple:
        return b"(" + b"".join(map(ops, value)) + b"t"
    if type(value) is list:
        return b"](" + b"".join(map(ops, value)) + b"e"
    if type(value) is dict:
        return b"}(" + b"".join(ops(part) for entry in value.items() for part in entry) + b"u"
    code = pickletools.optimize(pickle.dumps(value, 4))[2:-1]
    return code[9:] if code.startswith(pickle.FRAME) else code


def name(full):
    return Ops(b"".join(map(ops, full.rsplit(".", 1))) + pickle.STACK_GLOBAL)


def call(function, *args):
    return Ops(ops(name(function) if type(function) is str else function) + ops(args) + b"R")


def build(obj, state):
    return Ops(ops(obj) + ops(state) + b"b")


def keep(value):
    return Ops(ops(value) + b"q\x00")


KEPT = Ops(b"h\x00")
#: A tuple that takes 2**60 steps to hash or print.
DOUBLED = Ops(b"N" + b"q\x01h\x01\x86" * 60)


@pytest.fixture(params=["as it is", "through a value"])
def load(request):
    """An opcode of Python 2's makes Rust read the pickle, and write it again."""
    start = b"\x80\x04" + (b"" if request.param == "as it is" else b"I0\n0")
    return lambda value, **options: pq.load(io.BytesIO(start + ops(value) + b"."), **options)


def dtype(code, *state):
    return build(call("numpy.dtype", code, False, True), (3, *state))


def record(size, **fields):
    return dtype(f"V{size}", "|", None, tuple(fields), fields, size, 1, 16)


def array(shape, kind, data):
    blank = call("numpy.core.multiarray._reconstruct", name("numpy.ndarray"), (0,), b"b")
    return build(blank, (1, shape, kind, False, data))


OBJECTS = dtype("O8", "|", None, None, None, -1, -1, 63)
PATH, MARK = name("pathlib.PosixPath"), (None, {"marked": 1})
CHANGES = {
    "a class": build(PATH, MARK),
    "a class through a parameter": build(call("torch._utils._rebuild_parameter", PATH), MARK),
    "a class through a subclass": call(
        "torch._tensor._rebuild_from_type_v2",
        name("torch._utils._rebuild_parameter"),
        PATH,
        (PATH,),
        MARK,
    ),
    "a class through getattr": build(call("builtins.getattr", PATH, "__base__"), MARK),
    "a class through copyreg": build(
        call("copyreg._reconstructor", PATH, name("builtins.type"), PATH), MARK
    ),
    "a shared zone": build(call("zoneinfo.ZoneInfo._unpickle", "UTC", 1), MARK),
    "a shared dtype": build(
        call("numpy.dtype", "f8"), (3, ">", None, None, None, -1, -1, 63, {"marked": 1})
    ),
    "the context of decimals": call("decimal.Decimal", "no number"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_changes_nothing_outside_its_value(load, change):
    with decimal.localcontext(decimal.Context()) as context:
        with pytest.raises(pq.FileError) if change != "a shared dtype" else decimal.localcontext():
            load(CHANGES[change], tensors="numpy")
        assert not any(context.flags.values())
    assert not hasattr(pathlib.PosixPath, "marked") and not hasattr(
        zoneinfo.ZoneInfo("UTC"), "marked"
    )
    assert np.dtype("f8").isnative and not np.dtype("f8").hasobject and not np.dtype("f8").metadata


def tensor(shape, steps, data=bytes(8), kind="int64"):
    return call("pickling_queue._torch.rebuild", shape, kind, data, 0, steps, False)


COO = call("torch.serialization._get_layout", "torch.sparse_coo")
DISHONEST = {
    "a length for bytes": call("builtins.bytearray", 10**9),
    "a range for a list": call("builtins.list", call("builtins.range", 10**8)),
    "a range for a deque": call("collections.deque", call("builtins.range", 10**18), 0),
    "a range for a counter": call("collections.Counter", call("builtins.range", 10**18)),
    "an exponent for a fraction": call("fractions.Fraction", "1e999999999"),
    "a decimal for an int": call("builtins.int", call("decimal.Decimal", "1e999999999")),
    "a tuple to print": call("builtins.str", DOUBLED),
    "a tuple to print in a field": array(
        (1,),
        record(16, a=(dtype("S8", "|", None, None, None, 8, 1, 0), 0), b=(OBJECTS, 8)),
        [(DOUBLED, None)],
    ),
    "a tuple for no string": call(
        "numpy._core._internal._convert_to_stringdtype_kwargs", 1, DOUBLED
    ),
    "bytes for objects": array((1,), OBJECTS, bytes(8)),
    "a buffer for objects": call("numpy.ndarray", (1,), "O", bytes(8), 0, (8,)),
    "objects that hide in a record": array((1,), record(8, a=(OBJECTS, 0)), bytes(8)),
    "too few objects": array((10**6,), OBJECTS, []),
    "no data for strides": call("numpy.ndarray", (10**6,), "<f16", b"", 0, (16,)),
    "strides that overflow": call("numpy.ndarray", (5,), "<f16", bytes(16), 0, (1 << 62,)),
    "a second state": build(array((1,), OBJECTS, [1]), (1, (1,), OBJECTS, False, [2])),
    "no data for a tensor": call(
        "torch._tensor._rebuild_from_type_v2",
        name("torch._tensor._rebuild_from_type_v2"),
        name("torch.Tensor"),
        (
            name("pickling_queue._torch.rebuild"),
            name("torch.Tensor"),
            ((10**9,), "int8", b"", 0, (1,), False),
            None,
        ),
        None,
    ),
    "an index outside a sparse tensor": call(
        "torch._utils._rebuild_sparse_tensor",
        COO,
        (tensor((1, 1), (1, 1), b"\x09" + bytes(7)), tensor((1,), (1,)), (3,)),
    ),
    "a part outside a nested tensor": call(
        "torch._utils._rebuild_nested_tensor",
        tensor((1,), (1,)),
        *[tensor((1, 1), (1, 1), b"\x09" + bytes(7))] * 2,
        tensor((1,), (1,)),
    ),
}


@pytest.mark.parametrize("case", DISHONEST)
def test_a_callable_takes_only_what_a_pickler_gives_it(load, case):
    with pytest.raises(pq.FileError) as caught:
        load(DISHONEST[case])
    assert "max_size" not in str(caught.value)


def test_a_version_is_not_compared_with_an_endless_array(load):
    version = ops(name("torch.torch_version.TorchVersion")) + ops(((), tensor((1 << 40,), (0,))))
    with pytest.raises(pq.FileError, match="does not take"):
        load(Ops(version + pickle.NEWOBJ), tensors="numpy")


def doubled_record(levels):
    inner = keep(record(0))
    for _ in range(levels):
        inner = keep(record(0, a=(inner, 0), b=(KEPT, 0)))
    return inner


def with_keys(empty, keys):
    return Ops(empty + b"(" + b"".join(ops(key) + b"N" for key in keys) + b"u")


ONE_HASH = range(0, 20_000 * (2**61 - 1), 2**61 - 1)

COSTLY = {
    "many references": lambda: Ops(b"](" + b"N" * 2 * MB + b"e"),
    "many sets": lambda: Ops(b"](" + b"\x8f" * (MB // 2) + b"e"),
    "many marks": lambda: Ops(b"(" * 4 * MB),
    "many classes": lambda: [name(f"a.b{number}") for number in range(10_000)],
    "copies of a list": lambda: [keep([None] * 10_000), *[call("collections.deque", KEPT)] * 1000],
    "copies of a dict": lambda: [
        keep(dict.fromkeys(range(9999))),
        *[call("builtins.dict", KEPT)] * 1000,
    ],
    "copies of a state": lambda: [
        keep(dict.fromkeys(range(9999))),
        *[build(call("types.SimpleNamespace"), KEPT)] * 1000,
    ],
    "copies of arguments": lambda: [
        keep((None,) * 10_000),
        *[Ops(ops(name("a.b")) + KEPT.code + b"R")] * 1000,
    ],
    "copies of bytes": lambda: [keep(bytes(60_000)), *[call("builtins.bytearray", KEPT)] * 1000],
    "copies of objects": lambda: [keep([None] * 10_000), *[array((10_000,), OBJECTS, KEPT)] * 1000],
    "a key of shared tuples": lambda: {DOUBLED: None},
    "a member of shared tuples": lambda: Ops(b"(" + DOUBLED.code + pickle.FROZENSET),
    "an ordered key of shared tuples": lambda: call("collections.OrderedDict", ((DOUBLED, 1),)),
    "keys with one hash": lambda: with_keys(b"}", ONE_HASH),
    "tuples with one hash": lambda: with_keys(b"}", [(key, None) for key in ONE_HASH]),
    "ordered keys with one hash": lambda: with_keys(ops(call("collections.OrderedDict")), ONE_HASH),
    "members with one hash": lambda: call("builtins.set", list(ONE_HASH)),
    "a dtype of shared fields": lambda: doubled_record(60),
    "a large common divisor": lambda: call("fractions.Fraction", 3 << MB, 5 << MB),
    "a sparse tensor of one index": lambda: call(
        "torch._utils._rebuild_sparse_tensor",
        COO,
        (tensor((1, 1 << 40), (0, 0)), tensor((1 << 40,), (0,)), (3,)),
    ),
}


@pytest.mark.parametrize("case", COSTLY)
def test_max_size_bounds_objects_copies_and_time(load, case):
    with pytest.raises(pq.FileError, match=r"max_size|expand past|STOP comes before"):
        load(COSTLY[case](), max_size=10 * MB)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_max_size_bounds_a_file_and_a_stream_whether_or_not_it_is_compressed(tmp_path, pack):
    (path := tmp_path / "a").write_bytes(pack(pickle.dumps(bytes(2 * MB))))
    with open(path, "rb") as stream, pytest.raises(pq.FileError, match="max_size"):
        pq.load(stream, max_size=MB)
    with pytest.raises(pq.FileError, match="max_size"):
        pq.load(path, max_size=MB)
    assert pq.load(path, max_size=2 * MB + 100) == bytes(2 * MB)


def test_an_endless_file_is_refused():
    with pytest.raises(pq.FileError, match="max_size"):
        pq.load("/dev/zero", max_size=MB)


def test_a_key_cannot_nest_deep_enough_to_overflow_the_stack(load):
    parts = [keep(()), *[keep((KEPT,))] * 30_000, {KEPT: None}]
    with pytest.raises(pq.FileError, match="max_depth"):
        load(parts)


def test_keys_that_probe_the_same_slots_meet_max_size(load):
    """The first keys fill the slots that all the later ones then try in turn."""
    size, slot, path = 1 << 16, 0, []
    for _ in range(size // 3):
        path.append(slot := (5 * slot + 1) % size)
    taken = set(path)

    def stays_on_the_path(key):
        slot, perturb = key % size, key
        while perturb and slot in taken:
            slot = (5 * slot + (perturb := perturb >> 5) + 1) % size
        return slot in taken

    keys = [*path, *itertools.islice(filter(stays_on_the_path, itertools.count(size)), size // 4)]
    with pytest.raises(pq.FileError, match="max_size"):
        load(with_keys(b"}", keys), max_size=50 * MB)
    honest = dict.fromkeys(range(len(keys)))
    assert load(Ops(ops(honest)), max_size=50 * MB) == honest


@pytest.mark.parametrize(
    "key",
    [
        lambda n: n << 70,
        lambda n: (n, "a" * 99),
        lambda n: f"{n:999}",
        fractions.Fraction(1, 7).__mul__,
    ],
    ids=["large numbers", "tuples", "long text", "fractions"],
)
def test_honest_keys_that_are_slow_to_hash_stay_within_max_size(key):
    honest = dict.fromkeys(map(key, range(20_000)))
    assert pq.load(io.BytesIO(pickle.dumps(honest)), max_size=50 * MB) == honest


def test_a_full_collection_among_the_keys_is_not_the_files_cost(monkeypatch):
    def hash_and_collect(key):
        if key.int == 500:
            gc.collect()
        return key.int

    def as_in_a_large_program(_phase, collection):
        end = time.thread_time() + 0.2 * (collection["generation"] == 2)
        while time.thread_time() < end:
            pass

    honest = dict.fromkeys(uuid.UUID(int=number) for number in range(1000))
    stream = io.BytesIO(pickle.dumps(honest))
    monkeypatch.setattr(uuid.UUID, "__hash__", hash_and_collect)
    gc.callbacks.append(as_in_a_large_program)
    try:
        assert list(pq.load(stream, max_size=10 * MB)) == list(honest)
    finally:
        gc.callbacks.remove(as_in_a_large_program)


LINKS = {
    "array": array((1,), OBJECTS, [KEPT]),
    "record": array((1,), dtype("V8", "|", None, ("a",), {"a": (OBJECTS, 0)}, 8, 1, 27), [(KEPT,)]),
    "deque": call("collections.deque", [KEPT]),
    "slice": call("builtins.slice", call("collections.deque", [KEPT]), None, None),
    "defaultdict": Ops(ops(call("collections.defaultdict")) + b"N" + KEPT.code + b"s"),
    "namespace": build(call("types.SimpleNamespace"), {"a": KEPT}),
    "inert": call("a.b", KEPT),
}


def test_a_long_chain_of_anything_is_refused_or_can_be_freed(tmp_path):
    for kind, link in LINKS.items():
        for length in 150, 900, 9000:
            chain = ops(keep(None)) + (b"0" + ops(keep(link))) * length
            (tmp_path / f"{kind}{length}.pkl").write_bytes(b"\x80\x04" + chain + b".")
    code = """
        import pathlib, sys
        for path in pathlib.Path(sys.argv[1]).glob("*.pkl"):
            try:
                pq.load(path, inert=True)
            except pq.FileError as error:
                assert "max_depth" in str(error) and "150" not in path.name, error
    """
    assert run_script(tmp_path, code, tmp_path) == ""


HONEST = [
    argparse.Namespace(a=[1]),
    types.SimpleNamespace(b=2),
    [
        True,
        1j,
        -(1 << 70),
        "\ud800",
        b"",
        bytearray(b"ab"),
        range(1, 9, 2),
        slice("a", (1,)),
        ...,
        int,
    ],
    {(1, (2.5, None)): {frozenset({(1,), 1 << 80})}, "k" * 1000: {1, 2}, pathlib.Path("a"): 1},
    collections.Counter("abca"),
    collections.OrderedDict([((1, 2), 3)]),
    collections.defaultdict(set, a={1}),
    collections.deque([1, [2]], 5),
    [datetime.date(2020, 2, 29), datetime.time(1, 2, fold=1), datetime.timedelta(-1, 2, 3)],
    datetime.datetime(1, 2, 3, tzinfo=datetime.timezone(datetime.timedelta(hours=2), "two")),
    datetime.datetime(2020, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
    [decimal.Decimal("1." + "23" * 40), decimal.Decimal("-Infinity"), fractions.Fraction(-1, 3)],
    [pathlib.Path("/a/b"), pathlib.PureWindowsPath("c:/d"), uuid.UUID(int=(1 << 128) - 1)],
]


@pytest.mark.parametrize("protocol", range(6))
def test_all_that_a_pickler_writes_of_plain_data_loads(protocol):
    loaded = pq.load(io.BytesIO(pickle.dumps(HONEST, protocol)))
    assert loaded == HONEST and list(map(type, loaded)) == list(map(type, HONEST))
    assert loaded[7].maxlen == 5 and loaded[6].default_factory is set


def honest_arrays():
    point = np.dtype([("x", ">f4"), (("title", "y"), "M8[3s]")], align=True, metadata={"a": 1})
    nested = np.dtype([("points", point, (2,)), ("name", "U3"), ("any", "O")])
    records = np.zeros(2, nested)
    records["any"], records["name"] = [[1], "b"], "é"
    looped = np.empty(2, object)
    looped[0] = b"x" * 100_000
    strings = getattr(np.dtypes, "StringDType", None)  # From NumPy 2.0.
    return [
        np.zeros(2, point),
        records,
        np.zeros(3, point).view(np.recarray),
        np.zeros(1, point)[0],
        np.array([b"y" * 100_000], object),
        np.arange(40_000).reshape(200, 200).T,
        np.full(50_000, "ab"),
        np.array([1], "m8"),
        np.ones(2, np.longdouble),
        np.ma.masked_less(np.arange(4.0), 2),
        *([np.array(["a", None], strings(na_object=None))] if strings else []),
        np.str_(""),
        np.datetime64("2020-01"),
        np.array([], "f4"),
        looped,
    ]


@pytest.mark.parametrize("options", [{}, {"trusted": True}, {"share": True}])
@pytest.mark.parametrize("protocol", range(6))
def test_all_that_numpy_writes_loads(protocol, options):
    loaded = pq.load(io.BytesIO(pickle.dumps(honest_arrays(), protocol)), **options)
    for found, wanted in zip(loaded, honest_arrays(), strict=True):
        assert (type(found), found.dtype, found.shape) == (type(wanted), wanted.dtype, wanted.shape)
        assert repr(found.tolist()) == repr(wanted.tolist())
        # NumPy 1 itself unpickles a dtype of times with empty metadata, where it had none.
        assert (found.dtype.metadata or None) == wanted.dtype.metadata
        assert isinstance(found, np.generic) or (found.flags.writeable and found.flags.aligned)
