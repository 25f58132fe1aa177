"""`allow=` gives whole objects, or says what is missing."""

import ast
import dataclasses
import datetime
import enum
import io
import pickle
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from old_frames.make import values as frames

import pickling_queue as pq

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@dataclasses.dataclass
class Model:
    part: object


class Layer:
    pass


class Colour(enum.Enum):
    RED = 1


class Outer:
    @dataclasses.dataclass
    class Inner:
        size: int


class Fussy:
    def __init__(self, layer):
        assert isinstance(layer, Layer)

    def __reduce__(self):
        return Fussy, (Layer(),)


class Keywords:
    def __new__(cls, *, size):
        self = super().__new__(cls)
        self.size = size
        return self

    def __getnewargs_ex__(self):
        return (), {"size": self.size}


def reload(value, protocol=4, **options):
    return pq.load(io.BytesIO(pickle.dumps(value, protocol)), **options)


def instance_of(module, name):
    return io.BytesIO(f"\x80\x02c{module}\n{name}\n)\x81.".encode("latin-1"))


def mention_of(module, name):
    parts = (bytes([0x8C, len(it)]) + it.encode() for it in (module, name))
    return io.BytesIO(b"\x80\x04" + b"".join(parts) + b"\x93.")


def in_a_cycle():
    parts = []
    parts += Model(parts), Layer()
    return parts


HIDING_PLACES = {
    "an attribute": lambda: Model(Layer()),
    "a class": lambda: Model(Layer),
    "containers": lambda: Model({"a": [({Layer()},)]}),
    "an array": lambda: Model(np.array([None, Layer()])),
    "a record": lambda: Model(np.array([(1, Layer())], [("a", "i4"), ("b", "O")])),
    "what is filled later": in_a_cycle,
}


@pytest.mark.parametrize("place", HIDING_PLACES)
@pytest.mark.parametrize("protocol", [1, 4])
def test_an_object_that_is_built_on_inert_parts_is_reported(place, protocol):
    value = HIDING_PLACES[place]()
    with pytest.raises(pq.FileError, match=r"add allow=\['test_allow\.Layer'\]"):
        reload(value, protocol, allow=[Model])
    with pytest.raises(pq.FileError, match=r"test_allow\.Model .* allow \['test_allow\.Layer'\]"):
        reload(value, protocol, allow=[Model], inert=True)
    reload(value, protocol, allow=[Model, Layer])


def test_all_that_an_allowed_object_lacks_is_listed_and_nothing_else():
    value = [Model([Outer.Inner(Colour.RED)]), Layer()]
    with pytest.raises(pq.FileError, match=r"allow \[.*Colour.*Outer\.Inner'\]") as caught:
        reload(value, allow=[Model], inert=True)
    assert "Layer" not in str(caught.value)
    assert isinstance(reload([Model(1), Layer()], allow=[Model], inert=True)[1], pq.Unknown)


class Masked(np.ma.MaskedArray):
    pass


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize(
    "value",
    [
        Colour.RED,
        [Model(Outer.Inner(Colour.RED)), Layer],
        np.ma.masked_less(np.arange(3), 1).view(Masked),
        {"a function that has a guard": np.empty(0).__reduce__()[0]},
        [np.ones(2), getattr],
    ],
    ids=range(5),
)
def test_what_is_not_allowed_is_one_error_with_the_list_to_paste(value, protocol):
    with pytest.raises(pq.FileError, match="inert=True") as caught:
        reload(value, protocol)
    names = ast.literal_eval(re.search(r"allow=(\[.*\])", str(caught.value))[1])
    assert repr(reload(value, protocol, allow=names)) == repr(value)
    assert type(reload(value, protocol, allow=names)) is type(value)


def test_a_value_is_not_searched_for_guarded_functions_that_were_only_called(monkeypatch):
    monkeypatch.delattr(pq._files.unpickler, "inert_names_in")
    assert reload([np.ones(2), np.float32(1), datetime.date.min], 2)[1] == 1


def test_a_class_that_refuses_an_inert_part_gets_an_error_that_lists_it():
    with pytest.raises(pq.FileError, match=r"left inert.*test_allow\.Layer"):
        reload(Fussy(Layer()), allow=[Fussy])


@pytest.mark.parametrize("protocol", range(6))
def test_the_names_in_a_file_are_enough_to_load_it(protocol):
    value = {"a": Model(Outer.Inner(Colour.RED)), "b": [np.float32, datetime.date.min, np.ones(2)]}
    names = pq.names_in(io.BytesIO(pickle.dumps(value, protocol)))
    assert {"test_allow.Model", "test_allow.Outer.Inner"} <= set(names)
    assert all(name.startswith("test_allow.") for name in names)
    assert reload(value, protocol, allow=names)["a"] == value["a"]


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_class_with_keywords_for_new_loads_in_any_protocol(protocol):
    pq.save(Keywords(size=3), file := io.BytesIO(), protocol=protocol)
    assert pq.load(io.BytesIO(file.getvalue()), inert=True).kwargs == {"size": 3}
    assert pq.load(io.BytesIO(file.getvalue()), allow=[Keywords]).size == 3


@pytest.fixture
def shop(tmp_path, monkeypatch):
    files = {
        "__init__": "from ._carts import Cart",
        "__main__": "raise SystemExit('it was run')",
        "_carts": "import os\nfrom shutil import rmtree\nclass Cart: pass",
        "golf": "class Cart: pass",
    }
    (tmp_path / "shop").mkdir()
    for name, code in files.items():
        (tmp_path / "shop" / f"{name}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("shop")
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


@pytest.mark.parametrize("module", ["shop", "shop._carts", "shop.former"])
def test_a_class_is_matched_under_its_public_private_and_former_names(shop, module):
    for entry in shop.Cart, "shop.Cart", "shop._carts.Cart", "shop.former.Cart", "shop.*":
        assert type(pq.load(instance_of(module, "Cart"), allow=[entry])) is shop.Cart


def test_a_namesake_is_not_taken_for_the_allowed_class(shop):
    for module in "shop.golf", "elsewhere":
        assert (
            pq.load(instance_of(module, "Cart"), allow=[shop.Cart], inert=True).name
            == f"{module}.Cart"
        )


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("shop._carts", "os"),
        ("shop._carts", "os.getpid"),
        ("shop._carts", "rmtree"),
        ("shop._carts", "Cart.__class__"),
        ("shop.__main__", "anything"),
        ("shopping", "Cart"),
    ],
)
def test_a_prefix_allows_only_what_its_package_defines(shop, module, name):
    assert issubclass(pq.load(mention_of(module, name), allow=["shop.*"], inert=True), pq.Unknown)


@pytest.mark.parametrize(
    "entry", ["shop", "shop.Trolley", "Cart", "shop*", "no_such.*", "", "a..b"]
)
def test_an_entry_that_can_match_nothing_gets_a_warning(shop, entry):
    with pytest.warns(UserWarning, match="matches nothing"):
        assert reload(1, allow=[entry]) == 1


def test_an_allowed_name_that_the_file_needs_and_that_is_absent_is_an_error():
    with pytest.warns(UserWarning), pytest.raises(ImportError, match=r"no_such\.Thing"):
        pq.load(instance_of("no_such", "Thing"), allow=["no_such.Thing"])


def assert_same_frames(loaded, wanted):
    import pandas as pd

    assert (loaded["matrix"] != wanted["matrix"]).nnz == 0 and loaded["matrix"].format == "csr"
    for name in wanted.keys() - {"matrix"}:
        assert type(loaded[name]) is type(wanted[name])
        found, expected = pd.DataFrame(loaded[name]), pd.DataFrame(wanted[name])
        assert found.to_csv() == expected.to_csv()
        assert [it.kind for it in found.dtypes] == [it.kind for it in expected.dtypes]


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("old_frames/*.pkl")), ids=lambda it: it.stem
)
def test_frames_and_matrices_of_old_releases_load_whole(path):
    allow = "pandas.DataFrame", "scipy.sparse.csr_matrix"
    assert_same_frames(pq.load(path, allow=allow), frames())


@pytest.mark.parametrize("name", ["a.pkl", "a.joblib", "a.pt"])
def test_allowing_a_frame_allows_all_that_it_is_made_of(tmp_path, name):
    import dateutil.tz
    import pandas as pd
    import pyarrow as pa
    import pytz

    days = pd.date_range("2020-01-01", periods=3, freq="B")
    columns = {
        "text": ["a", None, "c"],
        "missing": pd.array([True, None, False]),
        "bins": pd.cut([1, 2, 3], 2),
        "intervals": pd.interval_range(0, 3),
        "sparse": pd.arrays.SparseArray([0, 0, 1]),
        "lists": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
        "stamps": pd.array([1, 2, 3], pd.ArrowDtype(pa.timestamp("s", "UTC"))),
        "objects": [pd.NA, pd.NaT, (pd.Timestamp(0), pd.Timedelta(1), pd.Period("2020"))],
        "pytz": days.tz_localize(pytz.timezone("Asia/Tokyo")),
        "dateutil": days.tz_localize(dateutil.tz.gettz("Asia/Tokyo")),
    }
    frame = pd.concat([frames()["frame"].add_prefix("_"), pd.DataFrame(columns)], axis=1).set_axis(
        days
    )
    pq.save(frame, tmp_path / name)
    for file in tmp_path / name, io.BytesIO(pickle.dumps(frame)):
        pd.testing.assert_frame_equal(pq.load(file, allow=[pd.DataFrame]), frame)
    assert issubclass(reload(pd.read_pickle, allow=[pd.DataFrame], inert=True), pq.Unknown)


@pytest.mark.parametrize("form", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
def test_any_sparse_matrix_can_be_allowed(form):
    import scipy.sparse

    for name in f"{form}_matrix", f"{form}_array":
        matrix = getattr(scipy.sparse, name)(np.eye(3))
        loaded = reload(matrix, allow=[f"scipy.sparse.{name}"])
        assert type(loaded) is type(matrix) and (loaded.toarray() == np.eye(3)).all()


def test_a_prefix_loads_a_whole_pipeline(tmp_path):
    import joblib
    from sklearn import ensemble, pipeline, preprocessing

    rows, labels = np.arange(40).reshape(20, 2) % 7, np.arange(20) % 2
    model = pipeline.make_pipeline(
        preprocessing.OneHotEncoder(), ensemble.RandomForestClassifier(3)
    )
    joblib.dump(model.fit(rows, labels), tmp_path / "a.joblib")
    with warnings.catch_warnings(action="error"):
        loaded = pq.load(tmp_path / "a.joblib", allow=["sklearn.*"])
    assert (loaded.predict_proba(rows) == model.predict_proba(rows)).all()
