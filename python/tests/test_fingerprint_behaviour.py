"""What changes a result changes the fingerprint: releases, ties, fields' types and orders."""

import copy
import dataclasses
import functools
import json
import types
import typing

import pytest
from common import run_script, torch

from pickling_queue import fingerprint

USES = """
    import functools, json, numpy, tool
    from tool import Step, step
    def imports():
        import later
    class Derived(Step): pass
    uses = [step, Step, Step(), tool, functools.partial(step, 1), Derived, imports]
    uses += [lambda: tool.step(1), lambda: step(1), lambda: Step()]
    others = [{"a": 1}, numpy.arange(3), json.dumps, lambda: json.dumps(1)]
    print(json.dumps([list(map(pq.fingerprint, it)) for it in (uses, others)]))
"""


def test_a_librarys_release_counts_wherever_its_code_does(tmp_path):
    (about := tmp_path / "tool.dist-info").mkdir()
    (about / "RECORD").write_text("tool.py,,\nlater.py,,")
    (tmp_path / "tool.py").write_text("def step(x): pass\nclass Step: pass")
    (tmp_path / "later.py").write_text("raise SystemExit('it was imported')")

    def digests(version):
        (about / "METADATA").write_text(f"Name: tool\nVersion: {version}\n")
        return json.loads(run_script(tmp_path, USES))

    (uses, others), again, (later_uses, later_others) = map(digests, (1, 1, 2))
    assert again == [uses, others] and later_others == others
    assert [one == other for one, other in zip(uses, later_uses, strict=True)] == [False] * 10


def test_tied_weights_count():
    layer = torch.nn.Linear(2, 2)
    apart = torch.nn.Sequential(layer, torch.nn.Sequential(copy.deepcopy(layer)))
    one_weight, one_memory = copy.deepcopy(apart), copy.deepcopy(apart)
    one_weight[1][0].weight = one_weight[0].weight
    one_memory[1][0].weight.data = one_memory[0].weight.data
    one_layer = torch.nn.Sequential(layer, torch.nn.Sequential(layer))
    assert len(set(map(fingerprint, (apart, one_weight, one_memory, one_layer)))) == 4
    assert fingerprint(copy.deepcopy(one_weight)) == fingerprint(one_weight)


T = typing.TypeVar("T")
RECORDS = {
    "dataclass": lambda kind: dataclasses.make_dataclass("Row", [("code", kind)]),
    "named tuple": lambda kind: typing.NamedTuple("Row", [("code", kind)]),
    "typed dict": lambda kind: typing.TypedDict("Row", {"code": kind}),
}


@pytest.mark.parametrize("record", RECORDS)
def test_a_fields_type_counts(record):
    kinds = [int, str, "int", list[int], list[str], int | None, list["Row"], T]  # noqa: F821
    kinds += [typing.Literal[1], typing.Literal[2], typing.Callable[[int], T], typing.Any]
    digests = [[fingerprint(RECORDS[record](kind)) for kind in kinds] for _ in range(2)]
    assert digests[0] == digests[1] and len(set(digests[0])) == len(kinds)


def test_a_classs_docstring_annotations_and_order_of_attributes_count():
    bodies = [{}, {"__doc__": "a"}, {"__doc__": "b"}, {"a": 1, "b": 1}, {"b": 1, "a": 1}]
    bodies += [{"__annotations__": {name: int}} for name in "ab"]
    assert len({fingerprint(type("Task", (), body)) for body in bodies}) == len(bodies)


class Steps:
    def __init__(self, steps):
        self.steps = steps

    def __call__(self):
        return list(self.steps)


class Net(torch.nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps


USERS = {
    "a closure": lambda steps: lambda: list(steps),
    "a global": lambda steps: eval("lambda: list(STEPS)", {"STEPS": steps, "__name__": "app"}),
    "a default": lambda steps: lambda *, given=steps: list(given),
    "a part": lambda steps: USERS["a default"]((types.SimpleNamespace(a=[{1: steps}]),)),
    "a class": lambda steps: type("Holder", (), {"steps": steps}),
    "a partial": lambda steps: functools.partial(list, steps),
    "a callable object": Steps,
    "a method": lambda steps: Steps(steps).__call__,
    "a module": Net,
}


@pytest.mark.parametrize("user", USERS)
def test_the_order_of_a_dict_that_code_uses_counts(user):
    one, same, other = map(USERS[user], ({"a": 1, "b": 2}, {"a": 1, "b": 2}, {"b": 2, "a": 1}))
    assert fingerprint(one) == fingerprint(same) != fingerprint(other)
    assert fingerprint({"x": one, "y": other}) == fingerprint({"y": other, "x": same})


def test_what_the_user_has_added_to_a_librarys_class_counts(tmp_path):
    code = """
        import pandas as pd, warnings
        warnings.simplefilter("ignore")
        for word in "aab":
            @pd.api.extensions.register_dataframe_accessor("mine")
            class Mine:
                language = word
            pd.Series.method = lambda self, word=word: word
            pd.Index.quality = property(pd.Series.method)
            uses = lambda it: it.mine.language, lambda it: it.method(), lambda it: it.quality
            print(*map(pq.fingerprint, (*uses, lambda it: it.sum())))
    """
    first, same, other = map(str.split, run_script(tmp_path, code).splitlines())
    assert first == same
    assert [a == b for a, b in zip(first, other, strict=True)] == [False, False, False, True]


def test_a_validated_function_counts_by_its_code_annotations_and_options():
    import pydantic

    def digest(kind=int, default=1, **config):
        def function(number: kind = default):
            return number

        return fingerprint(pydantic.validate_call(config=config)(function))

    assert len({digest(), digest(), digest(float), digest(default=2), digest(strict=True)}) == 4


def test_a_parametrized_module_counts_by_its_weights_and_its_parametrization():
    module = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    digests, parametrized = (
        [fingerprint(module), fingerprint(module)],
        module.parametrizations.weight,
    )
    parametrized.original1.data += 1
    digests.append(fingerprint(module))
    parametrized[0].dim = 1
    assert len({*digests, fingerprint(module)}) == 3


def test_a_fitted_vectoriser_counts_by_its_words_and_not_by_an_address():
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = "aa bb", "aa bb", "aa cc"
    fitted = [TfidfVectorizer(stop_words=["zz"]).fit([text]) for text in texts]
    assert len(set(map(fingerprint, fitted))) == 2
