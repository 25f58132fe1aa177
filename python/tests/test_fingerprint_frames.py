"""Equal pandas frames and Arrow tables share a digest however they were built, and no others do."""

import datetime as dt
import itertools
import pickle
import zoneinfo
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import pytz
from common import run_script

from pickling_queue import fingerprint


def assert_same(*values):
    assert [fingerprint(it) for it in values] == [fingerprint(values[0])] * len(values)


def assert_distinct(*values):
    digests = [fingerprint(it) for it in values]
    assert [digests.index(it) for it in digests] == list(range(len(values)))


DAYS = [dt.datetime(2020, 1, day) for day in (1, 2, 3)]
WORDS, NUMBERS = ["a", "", "long enough to lie outside a view é"], [1, 2, 3]
STRUCT = pa.struct([("n", pa.int8()), ("s", pa.list_(pa.string()))])
#: For each of Arrow's types, three values.
ARROW = {
    pa.bool_(): [True, False, None],
    pa.int64(): NUMBERS,
    pa.uint64(): NUMBERS,
    pa.float16(): list(np.array([0.0, -0.0, np.nan], "f2")),
    pa.float64(): [0.0, -0.0, np.nan],
    pa.decimal128(5, 2): [Decimal(it) for it in NUMBERS],
    pa.timestamp("us"): DAYS,
    pa.timestamp("us", "UTC"): DAYS,
    pa.month_day_nano_interval(): [(1, 2, it) for it in NUMBERS],
    pa.string(): WORDS,
    pa.large_string(): WORDS,
    pa.string_view(): WORDS,
    pa.binary(): WORDS,
    pa.binary(1): [b"a", b"b", b"c"],
    pa.list_(pa.int8()): [[1, None], [], [2]],
    pa.large_list(pa.int8()): [[1, None], [], [2]],
    pa.list_view(pa.int8()): [[1, None], [], [2]],
    pa.list_(pa.int8(), 2): [[1, None], [1, 2], [2, 1]],
    pa.map_(pa.string(), pa.int8()): [[("a", 1), ("b", None)], [], [("b", 1)]],
    STRUCT: [{"n": 1, "s": ["a"]}, {"n": None, "s": None}, {"n": 1, "s": []}],
    pa.struct([("v", pa.string_view())]): [{"v": it} for it in WORDS],
    pa.struct([("v", pa.list_(pa.string_view()))]): [{"v": [it]} for it in WORDS],
    pa.list_(STRUCT): [[{"n": 1, "s": ["a"]}, None], [None], [{"n": 1, "s": ["b"]}]],
    pa.run_end_encoded(pa.int32(), pa.string()): WORDS,
}


def cuts(array):
    """It in chunks, in every way of cutting it twice."""
    pairs = itertools.combinations_with_replacement(range(len(array) + 1), 2)
    return [pa.chunked_array([array[:a], array[a:b], array[b:]]) for a, b in pairs]


@pytest.mark.parametrize("kind", ARROW, ids=str)
def test_an_arrow_column_counts_by_its_rows_and_not_its_slices_or_chunks(kind):
    a, b, c = ARROW[kind]
    rows = [a, None, b, c, a]
    array, sliced = pa.array(rows, kind), pa.array([c, b, None, *rows, b], kind)[3:-1]
    assert_same(array, sliced, pickle.loads(pickle.dumps(sliced)))
    assert_same(pa.chunked_array([pa.array([it], kind) for it in rows]), *cuts(sliced))
    assert_same(pa.chunked_array([], kind), pa.chunked_array([sliced[2:2]]))
    others = [], [a], [b], [None], [a, b], [b, a], [a, None], [None, a], [a, c, b], [a, b, c]
    assert_distinct(array, *(pa.array(it, kind) for it in others))


def test_arrows_types_differ():
    assert_distinct(*(pa.array([], it) for it in ARROW), pa.nulls(0), pa.nulls(1))
    assert_distinct(pa.array(["ab", "c"]), pa.array(["a", "bc"]))
    assert_distinct(pa.array([[1, 2], [3]]), pa.array([[1], [2, 3]]))
    assert_distinct(pa.array([{"a": 1}]), pa.array([{"b": 1}]), pa.array([{}]), pa.array([{}, {}]))
    assert_same(pa.array([[1]]), pa.array([[1]], pa.list_(pa.field("element", pa.int64()))))
    assert_same(pa.array(np.array([np.nan, 1])), pa.array(np.array([-np.nan, 1])))


@pytest.mark.parametrize(
    "kind", [it for it in ARROW if not pa.types.is_run_end_encoded(it)], ids=str
)
def test_what_lies_under_an_arrow_null_does_not_count(kind):
    a, b, _ = ARROW[kind]
    full, second_is_null = pa.array([a, a, b], kind), pa.py_buffer(b"\x05")
    if pa.types.is_struct(kind):
        buffers, children = [], full.flatten()
    elif kind.num_fields:
        buffers, children = full.buffers()[1 : kind.num_buffers], [full.values]
    else:
        buffers, children = full.buffers()[1:], None
    hidden = pa.Array.from_buffers(kind, 3, [second_is_null, *buffers], children=children)
    assert_same(hidden, pa.array([a, None, b], kind))


def test_an_arrow_dictionary_counts_with_its_order_and_unused_values():
    def encoded(*rows):
        return pa.array(rows, pa.string()).dictionary_encode()

    whole, coded = encoded("a", None, "b", "c", "a"), pa.DictionaryArray.from_arrays
    assert_same(pa.chunked_array([encoded("a", None, "b"), encoded("c", "a")]), *cuts(whole))
    assert_distinct(
        coded([0, 1], ["a", "b"]),
        coded([1, 0], ["a", "b"]),
        coded([1, 0], ["b", "a"]),
        coded([0, 1], ["a", "b", "c"]),
        coded([0, 1], ["a", "b"], ordered=True),
        coded(pa.array([0, 1], pa.int8()), ["a", "b"]),
        pa.array(["a", "b"]),
    )
    for values in [[1], [2], [3]], [0.0, -0.0, 1.0]:
        a, b, c = (coded([0], [it]) for it in values)
        assert_distinct(*map(pa.chunked_array, ([a, a], [a, b], [b, a], [a, c])))


def test_arrows_unions_and_extensions_count_by_their_rows():
    codes, array = pa.array([0, 1, 0], pa.int8()), pa.array

    def sparse(numbers):
        return pa.UnionArray.from_sparse(codes, [array(numbers), array(WORDS)])

    def dense(offsets, numbers):
        return pa.UnionArray.from_dense(codes, array(offsets, "i4"), [array(numbers), array(["a"])])

    def tensors(rows):
        return pa.FixedShapeTensorArray.from_numpy_ndarray(rows)

    assert_same(*cuts(sparse([1, 8, 2])), *cuts(sparse([1, 9, 2])))
    assert_same(*cuts(dense([0, 0, 1], [1, 2])), *cuts(dense([1, 0, 2], [9, 1, 2])))
    assert_distinct(sparse([1, 8, 2]), sparse([1, 8, 3]), *(dense([0, 0, 0], [n]) for n in (1, 2)))
    mask = array([True, False, False])
    assert_same(*(pa.StructArray.from_arrays([sparse([n, 8, 2])], "u", mask=mask) for n in (1, 2)))
    cube = np.arange(18).reshape(3, 2, 3)
    assert_same(tensors(cube)[1:], tensors(cube[1:]))
    assert_distinct(tensors(cube), tensors(cube + 1), tensors(cube.reshape(3, 3, 2)))


@pytest.mark.parametrize("make", [pa.table, pa.record_batch])
def test_an_arrow_table_counts_with_its_schema(make):
    table = make({"a": [1, 2], "b": [3, 4]})
    sliced = make({"a": [0, 1, 2], "b": [0, 3, 4]}).slice(1)
    assert_same(table, sliced, table.replace_schema_metadata({}))
    fields = table.schema[0].with_nullable(False), table.schema[0].with_metadata({"k": "v"})
    assert_distinct(
        table,
        table.select(["b", "a"]),
        make({"a": [1, 2], "c": [3, 4]}),
        make({"a": [1, 2], "b": [3, 5]}),
        table.replace_schema_metadata({"k": "v"}),
        *(make(table.columns, schema=table.schema.set(0, it)) for it in fields),
    )


#: For each of pandas' dtypes, three values.
PANDAS = [
    ("float64", [0.0, -0.0, 1.5]),
    ("float32", NUMBERS),
    ("complex128", NUMBERS),
    ("object", ["a", dt.date(2020, 1, 1), (1, 2)]),
    ("object", ["1", Decimal(1), "\ud800"]),
    ("Int64", NUMBERS),
    ("UInt8", NUMBERS),
    ("Float64", NUMBERS),
    ("boolean", [True, False, None]),
    ("string[python]", WORDS),
    ("string[pyarrow]", WORDS),
    ("int64[pyarrow]", NUMBERS),
    (pd.ArrowDtype(pa.list_(pa.int8())), [[1], [], [2, None]]),
    (pd.CategoricalDtype(WORDS), WORDS),
    (pd.CategoricalDtype(WORDS, ordered=True), WORDS),
    (pd.CategoricalDtype(WORDS[::-1]), WORDS),
    (pd.CategoricalDtype([*WORDS, "unused"]), WORDS),
    ("datetime64[ns]", DAYS),
    ("datetime64[s]", DAYS),
    ("datetime64[ns, UTC]", DAYS),
    ("datetime64[ns, Europe/London]", DAYS),
    ("timedelta64[ns]", NUMBERS),
    ("period[D]", DAYS),
    ("period[h]", DAYS),
    ("interval[float64, right]", [pd.Interval(0, it) for it in NUMBERS]),
    ("interval[float64, left]", [pd.Interval(0, it, "left") for it in NUMBERS]),
    (pd.SparseDtype(float), NUMBERS),
    (pd.SparseDtype(float, 1.0), NUMBERS),
]


@pytest.mark.parametrize(("dtype", "values"), PANDAS, ids=[str(it) for it, _ in PANDAS])
def test_a_pandas_column_counts_by_its_rows(dtype, values):
    def column(*rows):
        return pd.Series(list(rows), dtype=dtype)

    a, b, c = values
    built = [
        column(a, None, b),
        column(c, a, None, b, c)[1:-1],
        column(b, c, None, c, a)[::-2],
        pd.concat([column(a, None), column(b)]),
        pickle.loads(pickle.dumps(column(a, None, b))),
    ]
    if not isinstance(dtype, pd.SparseDtype) and dtype != "object":
        built.append(column(a, a, b))
        built[-1].iloc[1] = None
    built = [it.reset_index(drop=True) for it in built]
    assert_same(*built)
    assert_same(*(it.array for it in built))
    assert_same(*(it.to_frame() for it in built))
    assert_same(*(pd.Index(it) for it in built))
    others = [], [a], [b], [None], [a, b], [b, a], [a, None], [None, a], [a, c, b], [a, b, c]
    assert_distinct(*(column(*it) for it in others))


def test_pandas_dtypes_differ():
    assert_distinct(*(pd.Series([], dtype=it) for it, _ in PANDAS[:4] + PANDAS[5:]))
    objects = ["ab", "c"], ["a", "bc"], [1, 1], [1, 1.0], [1, True], [1, None], [1, np.nan]
    assert_distinct(*(pd.Series(it, dtype=object) for it in objects))
    assert_same(pd.Series([np.nan, 1]), pd.Series([-np.nan, 1]))


def test_a_frame_counts_without_its_blocks():
    numbers = np.arange(6.0).reshape(3, 2)
    frame, grown = pd.DataFrame(numbers, columns=["a", "b"]), pd.DataFrame({"a": numbers[:, 0]})
    grown["b"] = numbers[:, 1]
    joined, filtered = pd.concat([frame[:1], frame[1:]]), frame[frame.a >= 0]
    assert_same(frame, grown, grown.copy(), frame.T.T, joined, filtered, frame.iloc[[0, 1, 2]])
    assert_same(pd.DataFrame(numbers, columns=[3, 5]).iloc[:, 0], pd.Series([0.0, 2, 4], name=3))
    noted = frame.copy()
    noted.attrs["unit"] = "m"
    assert_distinct(
        frame,
        noted,
        frame + 1,
        frame[::-1],
        frame[["b", "a"]],
        frame.astype({"a": int}),
        frame.set_axis(["a", "a"], axis=1),
        frame.set_axis([1, 2, 3]),
        frame.rename_axis("rows"),
        frame.rename_axis(columns="rows"),
        frame.set_flags(allows_duplicate_labels=False),
        frame[[]],
        frame[[]][:1],
        frame[["a"]],
        frame.a,
        frame.a.rename("b"),
    )


def test_a_subclass_of_a_frame_counts_with_what_it_pickles():
    class Measured(pd.DataFrame):
        _metadata = ("unit",)

    class Pickled(pd.DataFrame):
        def __getstate__(self):
            return self.unit

    frames = [kind({"a": [1]}) for kind in (Measured, Measured, Pickled, Pickled)]
    for frame, unit in zip(frames, "msms", strict=True):
        frame.unit = unit
    assert_distinct(pd.DataFrame({"a": [1]}), *frames)


def test_an_index_counts_by_its_labels():
    for labels in range(0), range(5, 6, 9), range(3), range(9, 0, -2):
        assert_same(pd.RangeIndex(labels), pd.Index(list(labels), dtype="int64"))
    wrapped = [0, 2**62, -(2**63)]
    labels = [0, 1, 2], [0, 1, 3], [0, 1, 1, 3], [0, 1, 2, 3], [0, 0, 0], [0.0, 1, 2], wrapped
    assert_distinct(*map(pd.Index, labels), pd.RangeIndex(10**15), pd.RangeIndex(3, name="n"))

    levels = pd.MultiIndex.from_arrays
    index = levels([["b", None, "a"], [2, 1, 2]])
    reordered = pd.MultiIndex([["b", "a"], [2, 1]], [[0, -1, 1], [0, 1, 0]])
    assert_same(index, reordered, levels([["z", "b", None, "a"], [7, 2, 1, 2]])[1:])
    others = [[None, "b", "a"], [2, 1, 2]], [["b", None, "a"], [2, 1, 1]]
    assert_distinct(index, index.set_names(["x", "y"]), index.swaplevel(), *map(levels, others))


def test_dates_count_with_their_zone_and_their_freq():
    for freq in "D", "7D", "h", "MS", "B":
        dates = pd.date_range("2020-01-01", periods=9, freq=freq)
        assert_same(dates, pd.DatetimeIndex(dates.to_numpy(), freq=freq))
        assert_distinct(dates, pd.DatetimeIndex(dates.to_numpy()))
    spans = pd.timedelta_range(0, periods=3, freq="h")
    assert_distinct(spans, pd.TimedeltaIndex(spans.to_numpy()))
    assert_distinct(*(pd.date_range("2020-01-01", periods=3, freq=it) for it in "DB"))
    hour, paris = dt.timedelta(hours=1), "Europe/Paris"
    zones = [
        (dt.UTC, pytz.UTC, zoneinfo.ZoneInfo("UTC")),
        (pytz.timezone(paris), zoneinfo.ZoneInfo(paris)),
        (pytz.FixedOffset(60), dt.timezone(hour)),
        (dt.timezone(hour, "CET"),),
        (zoneinfo.ZoneInfo("Europe/Berlin"),),
    ]
    groups = [[pd.DatetimeIndex(DAYS, tz="UTC").tz_convert(it) for it in same] for same in zones]
    for group in groups:
        assert_same(*group)
    assert_distinct(*(group[0] for group in groups))


def test_a_sparse_column_counts_without_the_fillers_that_it_stores():
    def sparse(*rows, **options):
        return pd.arrays.SparseArray(list(rows), fill_value=0, **options)

    assert_same(sparse(0, 2), sparse(0, 2, kind="block"), sparse(1, 2) * sparse(0, 1))


def test_neither_library_is_imported_for_other_values(tmp_path):
    code = """
        import sys
        pq.fingerprint([lambda: 1, range(3)])
        print({"numpy", "pandas", "pyarrow"} & set(sys.modules))
    """
    assert run_script(tmp_path, code) == "set()\n"
