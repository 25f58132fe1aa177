"""An edit to the user's code changes the digest of whatever can reach it, or there is no digest."""

import json
import shutil
import sys
import textwrap

import psutil
import pytest
from common import run_script

#: `USED` and `UNUSED` stand for the numbers that are edited.
FILES = {
    "app/__init__.py": "",
    "app/helpers.py": """
        def step(x): return x + USED
        def other(x): return x + UNUSED
        count = 0
    """,
    "app/late.py": "def step(x): return x + USED",
    "app/later.py": "def step(x): return x + USED",
    "app/lazy.py": """
        import importlib
        def __getattr__(name):
            if name != "step":
                raise AttributeError(name)
            return getattr(importlib.import_module(f"{__package__}.helpers"), name)
    """,
    "app/caching.py": """
        def __getattr__(name):
            if name != "step":
                raise AttributeError(name)
            from .helpers import step
            return globals().setdefault(name, step)
    """,
    "app/lookup.py": """
        from .helpers import step, other
        def by_literal(x): return globals()["step"](x)
        def by_get(x): return globals().get("step")(x)
        def by_variable(name): return globals()[name](1)
    """,
    "app/itself.py": """
        import sys
        from .helpers import step, other
        def by_literal(x): return sys.modules[__name__].step(x)
        def by_variable(name): return getattr(sys.modules[__name__], name)(1)
    """,
    "app/locked.py": "import threading\nlock = threading.Lock()\ndef step(x): return x + USED",
    "plain.py": "def step(x): return x + USED",
    "space/mine.py": "def step(x): return x + USED",
    "library/space/theirs.py": "",
    "library/tool.py": "",
    "library/tool-1.dist-info/RECORD": "space/theirs.py,,\ntool.py,,",
}
PRELUDE = """
import builtins, functools, importlib, importlib.util, inspect, math, operator, pkgutil, sys, types
import app, space.theirs, tool
from importlib import import_module
from . import caching, helpers, itself, lazy, locked, lookup
from .helpers import step
def call(module, x): return module.step(x)
def blank(x): return x
"""

#: Each is the body of `work(x)`, or a module's text that sets `work`. What it does not use is
#: left out of the digest.
EXACT = {
    "attribute": "return helpers.step(x)",
    "alias": "module = helpers; return module.step(x)",
    "alias in a closure": "module = helpers; return lambda: module.step(x)",
    "import in a closure": "import app.helpers as it; return [it.step(y) for y in x]",
    "tested": "return helpers.step(x) if helpers is not None and helpers else 0",
    "updated": "helpers.count += 1; helpers.last = x; return helpers.step(x)",
    "getattr": "return getattr(helpers, 'step')(x)",
    "getattr with a default": "return getattr(helpers, 'step', None)(x)",
    "getattr of a package": "return getattr(app, 'helpers').step(x)",
    "beside a lock": "return getattr(locked, 'step')(x)",
    "import_module": "return importlib.import_module('app.helpers').step(x)",
    "import_module, not loaded": "return import_module('app.late').step(x)",
    "import_module, relative": "return import_module('.helpers', __package__).step(x)",
    "import_module, keyword": "it = import_module('.helpers', package='app'); return it.step(x)",
    "import_module, renamed": "from importlib import import_module as f; f('plain').step(x)",
    "__import__": "return __import__('app.helpers').helpers.step(x)",
    "sys.modules": "return sys.modules['app.helpers'].step(x)",
    "sys.modules.get": "import sys as system; return system.modules.get('app.helpers').step(x)",
    "its own module": "work = itself.by_literal",
    "globals": "work = lookup.by_literal",
    "globals.get": "work = lookup.by_get",
    "eval": "return eval('helpers.step(x)')",
    "exec": "exec('from app.helpers import step; step(1)')",
    "module __getattr__": "return lazy.step(x)",
    "module __getattr__, imported from": "from .lazy import step; return step(x)",
    "module __getattr__, caching": "return caching.step(x)",
    "submodule, not loaded": "return app.later.step(x)",
    "namespace package": "import space.mine; return space.mine.step(x)",
    "expression of pandas": "return x.query('a > @step(1)')",
    "function attribute": "work = lambda x: work.then(x)\nwork.then = step",
    "cached function's attribute": "work = functools.cache(blank)\nwork.then = step",
    "dispatcher's attribute": "work = functools.singledispatch(blank)\nwork.then = step",
    "put in a library": "tool.added = step\nwork = lambda x: tool.added(x)",
    "put in builtins": "builtins.added = step\nwork = lambda x: added(x)",
    "under a library's name": """
        work = tool.f = lambda x: step(x)
        work.__module__, work.__qualname__ = "tool", "f"
    """,
    "special method, cached": "class work: __call__ = functools.cache(step)",
    "special method, partial": "class work: __call__ = functools.partialmethod(step)",
    "special attribute": """
        class work:
            __steps__ = [step]
            def run(self): return self.__steps__
    """,
    "subclasses": """
        class Base: pass
        class Child(Base): run = step
        work = lambda: Base.__subclasses__()
    """,
    "subclasses, in a method": """
        class work:
            @classmethod
            def kinds(cls): return cls.__subclasses__()
        class Child(work): run = step
    """,
    "pickled by name": """
        class Named:
            run = step
            def __reduce__(self): return "work"
        work = Named()
    """,
}
#: In these, all of a module counts.
WHOLE = {
    "itself": "work = helpers",
    "argument": "return call(helpers, x)",
    "returned": "from . import helpers; return helpers",
    "chosen": "return call(helpers if x else math, x)",
    "in a dict": "TABLE = {'a': helpers}\nwork = lambda x: TABLE['a'].step(x)",
    "default": "def work(x, module=helpers): return module.step(x)",
    "partial": "work = functools.partial(call, helpers)",
    "instance": "work = types.SimpleNamespace(module=helpers)",
    "class attribute": "class work: module = helpers",
    "closure": "work = (lambda module: lambda x: call(module, x))(helpers)",
    "alias": "it = helpers; again = it; return call(again, x)",
    "stored in an object": "x.module = helpers",
    "stored in a global": "global it; import app.helpers as it",
    "through a package": "return call(app.helpers, x)",
    "getattr": "return getattr(helpers, x)(1)",
    "getattr, built": "return getattr(helpers, 'st' + x)(1)",
    "getattr's default": "return getattr(x, 'module', helpers).step(1)",
    "attrgetter": "return operator.attrgetter('step')(helpers)(x)",
    "vars": "return vars(helpers)[x](1)",
    "__dict__": "return helpers.__dict__[x](1)",
    "locals": "from . import helpers as it; return locals()[x].step(1)",
    "eval of a local": "from . import helpers as it; return eval('it.step(1)')",
    "import_module": "return getattr(import_module('app.helpers'), x)(1)",
    "sys.modules": "return call(sys.modules['app.helpers'], x)",
    "its own module": "work = itself.by_variable",
    "globals": "work = lookup.by_variable",
    "globals of no module": """
        names = {"step": helpers.step, "other": helpers.other}
        work = eval("lambda name: globals()[name](1)", names)
    """,
    "loaded under a library's name": """
        spec = importlib.util.spec_from_file_location("math", helpers.__file__)
        spec.loader.exec_module(work := importlib.util.module_from_spec(spec))
    """,
}
#: With a word that the error has.
REFUSED = {
    "import_module": "return importlib.import_module(x).step(1)",
    "import_module, built": "return import_module('app.' + x).step(1)",
    "import_module, chosen": "return import_module('math' if x else 'plain').step(1)",
    "import_module, passed": "return list(map(import_module, x))",
    "import_module, partial": "work = functools.partial(import_module, 'plain')",
    "import_module, by getattr": "return getattr(importlib, 'import_module')(x)",
    "import_module, in a module that counts whole": "work = lazy",
    "__import__": "return __import__(x)",
    "sys.modules": "return sys.modules[x]",
    "sys.modules, imported": "from sys import modules; return modules.get(x)",
    "eval": "return eval(x)",
    "eval, with a namespace": "return eval('step(1)', x)",
    "eval, default": "def work(x, run=eval): return run(x)",
    "exec": "exec(open(x).read())",
    "resolve_name": "return pkgutil.resolve_name(x)",
    "run_path": "import runpy; return runpy.run_path('plain.py')",
    "module_from_spec": "return importlib.util.module_from_spec(x)",
    "reload": "return importlib.reload(helpers).step(x)",
    "getmodule": "return inspect.getmodule(x).step(1)",
    "__globals__": "return blank.__globals__[x]",
    "f_globals": "return sys._getframe().f_globals[x]",
    "__subclasses__": "return x.__subclasses__()",
}
#: These reach none of the user's other code.
ORDINARY = {
    "getattr of an instance": "return getattr(x, x.name), vars(x), x.__dict__, hasattr(x, 'step')",
    "getattr of a library": "return getattr(math, x), vars(math), getattr(builtins, x)",
    "a library by name": "return import_module('sqlite3'), import_module(f'xml.{x}')",
    "a library's part": "return __import__('os.path', fromlist=['join'])",
    "a missing module": "return import_module('missing'), sys.modules.get('missing')",
    "whether it is loaded": "return x in sys.modules, x not in globals()",
    "locals": "return '{x}'.format(**locals())",
    "a method called eval": "return x.eval(), x.exec(x), x.modules[x]",
    "a variable called eval": "def work(eval, globals): return eval(globals())",
    "the caller's name": "return sys._getframe(1).f_globals['__name__']",
}
CASES = {"exact": EXACT, "whole": WHOLE, "refused": REFUSED, "ordinary": ORDINARY}
CASES["advice"] = {"lock": "return call(locked, x)"}
if sys.version_info >= (3, 15):
    EXACT["lazy import"] = "lazy from plain import step as it\nwork = lambda x: it(x)"
    EXACT["lazy module"] = "lazy import plain\nwork = lambda x: plain.step(x)"

DIGESTS = """
    import json, pathlib, sys
    def digest(value):
        try:
            return pq.fingerprint(value)
        except TypeError as error:
            return str(error)
    found = {}
    for case, text in json.loads(pathlib.Path(sys.argv[1]).read_text()).items():
        for name in [it for it in sys.modules if it.split(".")[0] in ("app", "plain", "space")]:
            del sys.modules[name]
        main = sys.modules["app.main"] = type(sys)("app.main")
        main.__package__ = "app"
        exec(text, vars(main))
        found[case] = digest(main.work)
        assert digest(main.work) == found[case], case
    assert "sqlite3" not in sys.modules
    print(json.dumps(found))
"""


def as_module(text):
    text = textwrap.dedent(text)
    return PRELUDE + (text if "work" in text else f"def work(x):\n    {text}")


def digests_in(folder, used, unused):
    for name, text in FILES.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).replace("UNUSED", unused).replace("USED", used))
    cases = {f"{kind}: {way}": as_module(it[way]) for kind, it in CASES.items() for way in it}
    (folder / "cases.json").write_text(json.dumps(cases))
    code = f"import sys; sys.path.insert(0, {str(folder / 'library')!r})" + textwrap.dedent(DIGESTS)
    return json.loads(run_script(folder, code, folder / "cases.json"))


@pytest.fixture(scope="module")
def digests(tmp_path_factory):
    """For a case: its digest, that in another folder, after an edit to `step`, and to `other`."""
    edits = ("1", "1"), ("1", "1"), ("2", "1"), ("1", "2")
    runs = [digests_in(tmp_path_factory.mktemp("code"), *edit) for edit in edits]
    return {case: [run[case] for run in runs] for case in runs[0]}


@pytest.mark.parametrize("way", EXACT)
def test_code_that_is_reached_counts_and_its_neighbour_does_not(digests, way):
    first, moved, edited, neighbour_edited = digests[f"exact: {way}"]
    assert first == moved == neighbour_edited != edited


@pytest.mark.parametrize("way", WHOLE)
def test_a_module_that_is_used_as_a_value_counts_whole(digests, way):
    first, moved, edited, neighbour_edited = digests[f"whole: {way}"]
    assert first == moved and len({first, edited, neighbour_edited}) == 3


@pytest.mark.parametrize("way", REFUSED)
def test_code_that_is_picked_as_it_runs_is_refused(digests, way):
    error = digests[f"refused: {way}"][0]
    assert f"uses {way.partition(',')[0]}," in error and "keep them in a dict" in error


@pytest.mark.parametrize("way", ORDINARY)
def test_a_lookup_that_cannot_reach_the_users_code_adds_nothing(digests, way):
    (digest,) = set(digests[f"ordinary: {way}"])
    assert len(bytes.fromhex(digest)) == 32


def test_an_error_says_which_module_counted_whole(digests):
    assert "all of app.locked counts" in digests["advice: lock"][0]


def test_a_package_that_counts_whole_has_one_digest_while_its_parts_are_imported(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__init__.py").touch()
    (tmp_path / "app" / "part.py").touch()
    code = """
        import app
        def work(): import app.part
        print(pq.fingerprint([app, work]), pq.fingerprint([app, work]))
    """
    first, second = run_script(tmp_path, code).split()
    assert first == second


def test_the_users_own_extension_module_counts_by_its_file(tmp_path):
    def digests(padding):
        with open(shutil.copy(psutil._psutil_linux.__file__, tmp_path), "ab") as file:
            file.write(padding)
        code = """
            import _psutil_linux as built
            print(pq.fingerprint(lambda: built.users()), pq.fingerprint(built.check_pid_range))
        """
        return run_script(tmp_path, code).split()

    assert digests(b"") == digests(b"")
    assert set(digests(b"")).isdisjoint(digests(b"\0"))


@pytest.mark.parametrize("edit", [("= 3", "= 4"), ("x + 1", "x + 2")])
def test_a_pydantic_models_fields_count(tmp_path, edit):
    code = """
        from pydantic import BaseModel
        class Inner(BaseModel):
            def step(self, x): return x + 1
        class Outer(BaseModel):
            size: int = 3
            parts: list[Inner]
        print(pq.fingerprint(Outer))
    """
    first, again, edited = (run_script(tmp_path, it) for it in (code, code, code.replace(*edit)))
    assert first == again != edited


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="bytecode changes with Python")
def test_code_that_only_names_what_it_uses_has_its_released_digest(tmp_path):
    (tmp_path / "helpers.py").write_text("def step(x): return x + 1")
    code = """
        import functools, math, helpers
        @functools.wraps(helpers.step)
        def wrapper(x): return helpers.step(x)
        class Settings:
            size = 1
            def get(self, name): return getattr(self, name), getattr(math, name), vars(self)
        closure = (lambda module: lambda x: module.step(x))(helpers)
        print(pq.fingerprint([wrapper, functools.cache(wrapper), closure, Settings()]))
    """
    assert run_script(tmp_path, code).startswith("f59acf1eb4221043647e875a92d722cf")
