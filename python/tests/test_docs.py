"""The manual and the docstrings: their examples run, and their links lead somewhere."""

import functools
import inspect
import re

import pytest
from common import ROOT, run_script

import pickling_queue as pq

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
#: `ShutDown` is the standard library's own from Python 3.13.
PUBLIC = [name for name in pq.__all__ if name != "ShutDown"] + ["DataLoader"]


def manual():
    return re.findall(r"```python\n(.*?)```", "".join(map(type(ROOT).read_text, PAGES)), re.DOTALL)


@pytest.mark.parametrize("code", manual(), ids=lambda code: "")
def test_the_manuals_examples_run(tmp_path, code, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Each checks its own results.
    assert "assert" in code and run_script(tmp_path, code) == ""


def members(name):
    """The public object, and each public method that we wrote for it."""
    yield (thing := getattr(pq, name))
    for label, member in inspect.getmembers(thing) if isinstance(thing, type) else ():
        is_ours = str(getattr(member, "__module__", "")).startswith("pickling_queue")
        # We also set a descriptor on torch's loader, for one of its own attributes.
        is_ours &= callable(member) or hasattr(member, "__get__")
        if is_ours and not label.startswith("_"):
            yield member.func if isinstance(member, functools.cached_property) else member


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_and_explains_every_argument(name):
    assert ">>>" in getattr(pq, name).__doc__
    for member in members(name):
        function = vars(member).get("__init__") if isinstance(member, type) else member
        arguments = set(inspect.signature(function).parameters if function else ())
        words = set(re.findall(r"\w+", member.__doc__))
        assert arguments - words - {"self"} == set(), member


def test_the_docstrings_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = """
        import doctest
        if __name__ == "__main__":
            runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
            things = [getattr(pq, name) for name in [*pq.__all__, "DataLoader"]]
            classes = {base for it in things if isinstance(it, type) for base in it.__mro__}
            things += [getattr(kind, name, None) for kind in classes for name in vars(kind)]
            texts = {str(it.__doc__) for it in things}
            for text in sorted(it for it in texts if ">>> " in it and "pq." in it):
                runner.run(parser.get_doctest(text, {"pq": pq}, text[:50], None, 0))
            print(runner.failures, runner.tries > 2 * len(pq.__all__))
    """
    assert run_script(tmp_path, code) == "0 True\n"


def test_every_type_that_a_call_returns_is_exported():
    ctx, queue = pq.get_context(), pq.Queue()
    figures = pq.stats()
    returned = ctx.Event(), ctx.Queue(), ctx.JoinableQueue(), ctx.SimpleQueue(), queue.stats()
    for value in *returned, figures, figures.processes[0], figures.queues[0]:
        assert type(value).__name__ in pq.__all__
        assert getattr(pq, type(value).__name__) is type(value)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_in_the_manual_lead_somewhere(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}
        assert not anchor or anchor in anchors, (file, anchor)
    paths = re.findall(r"`((?:src|python|tests|docs|scripts|examples|benches)/[\w/.]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
