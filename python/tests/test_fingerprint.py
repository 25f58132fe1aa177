"""Equal things share a digest, and nothing else does."""

import collections
import copy
import pickle
import re
import sys
import threading

import numpy as np
import pytest
import regex
from common import ROOT, run, run_script, torch

import pickling_queue as pq
from pickling_queue import fingerprint


def are_distinct(*values):
    return len({fingerprint(value) for value in values}) == len(values)


def test_sets_have_one_digest_under_any_hash_seed(tmp_path):
    code = """
        value = {"a", "b", 1, 2.5, b"c", None, frozenset({"x", ("y", frozenset("pqrs"))})}
        print(pq.fingerprint(value), pq.dumps(value, canonical=True), list(value), sep="\\n")
    """
    runs = [run_script(tmp_path, code, PYTHONHASHSEED=str(seed)).splitlines() for seed in range(5)]
    digests, pickles, orders = map(set, zip(*runs, strict=True))
    assert len(digests) == len(pickles) == 1 < len(orders)


def test_values_types_and_dtypes_differ():
    assert are_distinct(1, 1.0, True, "1", b"1", bytearray(b"1"), np.int64(1), 2**64 + 1, None)
    assert are_distinct([1], (1,), {1}, {1.0}, {True}, frozenset([1]), [[1]], {1: 1}, [], {}, ())
    assert are_distinct(["ab", "c"], ["a", "bc"], 0.0, -0.0, "x" * 99, "x" * 99 + "y")
    zeros = np.zeros(4, "i4")
    assert are_distinct(zeros, zeros.view("f4"), zeros.reshape(2, 2), torch.from_numpy(zeros))


def loop():
    value = {"b": 1}
    value["a"] = value
    return value


CUBE, PART = np.arange(24.0).reshape(2, 3, 4), ["shared" * 20]
EQUAL = {
    "order": ({"a": 1, 2: {3: 4, 5: 6}}, {2: {5: 6, 3: 4}, "a": 1}),
    "identity": ([PART, PART], [PART, ["".join(["shared"] * 20)]]),
    "cycle": (loop(), loop()),
    "fortran": (CUBE, np.asfortranarray(CUBE)),
    "byte order": (CUBE, CUBE.astype(">f8")),
    "view": (CUBE[:, ::-1, 1:], CUBE[:, ::-1, 1:].copy()),
    "text array": (CUBE.astype("U4").T, CUBE.astype("U4").T.copy()),
}


def assert_are_alike(one, other):
    data = pq.dumps(one, canonical=True)
    assert data == pq.dumps(other, canonical=True)
    assert fingerprint(one) == fingerprint(other) == fingerprint(pickle.loads(data))
    assert fingerprint(pickle.loads(pq.dumps(one))) == fingerprint(one)


@pytest.mark.parametrize("case", EQUAL)
def test_equal_values_have_one_digest_and_one_pickle_that_loads(case):
    assert_are_alike(*EQUAL[case])


def test_equal_tensors_have_one_digest_and_one_pickle_that_loads():
    assert_are_alike(torch.tensor(CUBE)[1].T, torch.tensor(CUBE[1].T.copy()))
    assert_are_alike(*map(torch.nn.Parameter, (torch.ones(1).expand(3), torch.ones(3))))


def test_order_counts_on_request_and_where_it_is_behaviour():
    one, other = {"a": torch.nn.ReLU(), "b": torch.nn.Tanh()}, {"b": torch.nn.Tanh()}
    other["a"] = torch.nn.ReLU()
    assert fingerprint(one) == fingerprint(other)
    assert fingerprint(one, keep_order=True) != fingerprint(other, keep_order=True)
    one, other = collections.OrderedDict(one), collections.OrderedDict(other)
    assert are_distinct(one, other, torch.nn.Sequential(one), torch.nn.Sequential(other))


def test_a_value_that_is_shared_very_often_is_hashed_once():
    value = ["leaf"]
    for _ in range(60):
        value = [value, value]
    assert are_distinct(value, value[0])
    with pytest.raises(pq.FileError, match="too large"):
        pq.dumps(value, canonical=True)


MODULE = """
import pickling_queue as pq
SCALE, UNUSED = 2, 5
class Cleaner:
    def clean(self, x):
        return x.strip()
def helper(x):
    return x + 1 if x else helper(1)
def make(step):
    def work(x, shift=3):
        return [helper(y) * SCALE + shift + step for y in Cleaner().clean(x) if y in {"p", "q"}]
    return work
print(pq.fingerprint(make(7)))
"""


def test_a_function_counts_by_its_code_and_what_it_uses(tmp_path):
    def digest(text, name="a.py"):
        (tmp_path / name).write_text(text)
        return run(sys.executable, tmp_path / name)

    original = digest(MODULE)
    assert digest("# A comment\n\n" + MODULE.replace("2, 5", "2, 6"), "renamed.py") == original
    edits = [("+ shift", "- shift"), ("=3", "=4"), ("+ 1", "+ 2"), ("2, 5", "3, 5")]
    for edit in [*edits, ("(7)", "(8)"), ("strip", "lower")]:
        assert digest(MODULE.replace(*edit)) != original, edit


def test_lambdas_patterns_and_generators():
    assert fingerprint(lambda x: x + 1) == fingerprint(lambda x: x + 1)
    assert are_distinct(lambda x: x + 1, lambda x: x + 2, np.mean, np.sum, len, torch.relu)
    for library in re, regex:
        first = fingerprint(library.compile("a+"))
        library.purge()
        assert first == fingerprint(library.compile("a+"))
        assert are_distinct(*(library.compile(*a) for a in [("a+",), ("b+",), ("a+", re.I.value)]))
    one, other = (torch.Generator().manual_seed(1) for _ in range(2))
    assert fingerprint(one) == fingerprint(other)
    torch.rand(1, generator=one)
    assert are_distinct(one, other)


@pytest.mark.filterwarnings("ignore")
def test_what_is_compiled_counts_as_its_original():
    for original in torch.nn.Linear(2, 2), lambda x: x * 2:
        before = fingerprint(original)
        compiled = torch.compile(original, backend="eager")
        assert fingerprint(compiled) == before
        compiled(torch.ones(2))
        assert fingerprint(compiled) == before


def test_the_mark_that_autocast_leaves_on_a_function_does_not_count():
    function = torch.autocast("cpu")(lambda x: x)
    before = fingerprint(function)
    del vars(function)["__script_unsupported"]
    assert fingerprint(function) == before


def tiktoken_with(word):
    import tiktoken

    ranks = {bytes([byte]): byte for byte in range(256)} | {word.encode(): 256}
    encoding = tiktoken.Encoding(
        "test", pat_str=r"\S+|\s", mergeable_ranks=ranks, special_tokens={}
    )
    return encoding, encoding.encode


def spacy_with(word):
    import spacy

    nlp = spacy.blank("en")
    nlp.tokenizer.add_special_case(word + "!", [{"ORTH": word + "!"}])
    return nlp, nlp


def transformers_with(word):
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "_": 1, word: 2}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="_")
    return tokenizer, lambda text: tokenizer(text, padding=True, truncation=True, max_length=4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [tiktoken_with, spacy_with, transformers_with])
def test_a_tokenizer_counts_without_its_caches(make):
    tokenizer, call = make("ab")
    before = fingerprint(tokenizer)
    call("Some zyzzyvas that it never saw.")
    assert fingerprint(tokenizer) == before == fingerprint(make("ab")[0])
    assert before != fingerprint(make("cd")[0])


def test_what_cannot_be_hashed_is_an_error_until_it_has_a_reducer():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot fingerprint.*lock"):
        fingerprint(lambda: lock)
    reducers = {type(lock): lambda _: (str, ("lock",))}
    other = threading.Lock()
    assert fingerprint([lock], reducers=reducers) == fingerprint([other], reducers=reducers)
    model = torch.nn.Linear(2, 2)
    assert fingerprint(model) == fingerprint(copy.deepcopy(model)) != fingerprint(model.half())


@pytest.mark.parametrize("line", (ROOT / "tests/files/vectors.txt").read_text().splitlines())
def test_the_vectors_that_rust_checks_hold(line):
    assert fingerprint(eval(line[65:])) == line[:64]


@pytest.mark.parametrize(
    "last", [1, "x" * 10**6, loop(), CUBE, len], ids=lambda it: type(it).__name__
)
def test_a_large_container_has_the_same_digest_by_the_quick_way(last):
    value = [*range(1000), (PART, {1.5, b"x"}), PART, *[last] * 1000]
    # Any reducer turns the quick way off.
    assert fingerprint(value) == fingerprint(value, reducers={slice: repr})
    value.append(value)
    assert fingerprint(value) == fingerprint(value, reducers={slice: repr})


def test_the_vectors_for_code_and_libraries_hold():
    assert fingerprint(torch.arange(3)).startswith("aba2eed99b05b4d58ec008ac60ffc1f7")
    assert fingerprint(re.compile("a+")).startswith("ff1548974ac00e4f696360962f043aee")
    if sys.version_info[:2] == (3, 11):
        assert fingerprint(lambda x, y=2: x + y).startswith("e21822ff265322677119104dcb041d86")


WAYS = {
    "absolute": "from app.helpers import step; return step(x)",
    "relative": "from .helpers import step; return step(x)",
    "relative module": "from . import helpers; return helpers.step(x)",
    "dotted": "import app.helpers; return app.helpers.step(x)",
    "through the package": "import app.empty; return app.other(x)",
    "nested": "def inner():\n        from .helpers import step\n    return inner",
    "beside a missing one": "import missing, sqlite3; from .helpers import step",
    "singledispatch": "return by_type(x)",
    "singledispatchmethod": "return Methods().by_type(x)",
}


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_is_noticed_however_the_code_is_reached(tmp_path, way):
    (app := tmp_path / "site-packages" / "app").mkdir(parents=True)
    (app / "empty.py").touch()
    (app / "main.py").write_text(f"from . import by_type, Methods\ndef work(x):\n    {WAYS[way]}")
    package = """if True:
        import functools
        other = lambda x: x + {0}
        by_type = functools.singledispatch(lambda x: x)
        by_type.register(int, lambda x: x + {0})
        class Methods:
            by_type = functools.singledispatchmethod(lambda self, x: x)
            by_type.register(int, lambda self, x: x + {0})
    """
    code = """
        import sys
        from app.main import work
        first = pq.fingerprint(work)
        import app.helpers
        assert pq.fingerprint(work) == first and "sqlite3" not in sys.modules
        print(first)
    """

    def digest(amount):
        (app / "helpers.py").write_text(f"def step(x): return x + {amount}")
        (app / "__init__.py").write_text(package.format(amount))
        return run_script(tmp_path, code, PYTHONPATH=str(app.parent), PYTHONDONTWRITEBYTECODE="1")

    assert digest(1) == digest(1) != digest(2)


@pytest.mark.parametrize(("record", "is_library"), [("tool.py,,", True), ("tool.pth,,", False)])
def test_a_library_is_known_by_its_distribution_in_any_folder(tmp_path, record, is_library):
    (tmp_path / "tool-1.dist-info").mkdir()
    (tmp_path / "tool-1.dist-info" / "RECORD").write_text(record)

    def digest(amount):
        (tmp_path / "tool.py").write_text(f"def step(x): return x + {amount}")
        code = "import tool; print(pq.fingerprint(tool.step))"
        return run_script(tmp_path, code, PYTHONDONTWRITEBYTECODE="1")

    assert (digest(1) == digest(2)) == is_library
