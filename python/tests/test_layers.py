"""Imports follow the layers downward, as docs/architecture.md lists them."""

import ast
import re
import sys

from common import ROOT

#: From the bottom up. Those in one string may not import each other.
PYTHON = "_errors _native _signals", "_private", "_numpy _torch", "_adapters", "_pickling"
PYTHON += "_files _memory _queues", "_attached _digests _processes", "_torch_workers _workers"
PYTHON += "_contexts", "_pool", "_loader _service", "_stored"
PACKAGE = ROOT / "python" / "pickling_queue"


def assert_downward(layers, imports):
    height = {name: level for level, names in enumerate(layers) for name in names.split()}
    imports = {(source, target) for source, target in imports if source != target}
    assert len(imports) >= len(layers)
    assert sorted(pair for pair in imports if height[pair[0]] <= height[pair[1]]) == []


def nodes():
    """Each node of the package's code, with the path to its file."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(PACKAGE).with_suffix("").parts, node


def test_python_imports_go_downward():
    imports = []
    for path, node in nodes():
        if isinstance(node, ast.ImportFrom) and node.level == len(path) and path[0] != "__init__":
            names = [node.module] if node.module else [alias.name for alias in node.names]
            imports += [(path[0], name.partition(".")[0]) for name in names]
    assert_downward(PYTHON, imports)


def test_the_private_names_of_torch_and_the_standard_library_are_used_in_one_place():
    libraries, users = {"torch", *sys.stdlib_module_names}, set()
    for path, node in nodes():
        if isinstance(node, ast.Attribute):
            names = [ast.unparse(node)]
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            names = [f"{getattr(node, 'module', '')}.{it.name}".lstrip(".") for it in node.names]
        else:
            continue
        for name in names:
            is_private = re.search(r"(^|\.)_[a-zA-Z]", name) and name != "os._exit"
            # `queue` and `code` are variables.
            if is_private and name.partition(".")[0] in libraries - {"queue", "code"}:
                users.add(path[0])
    assert users == {"_private"}


RUST = "sys", "pickle shm", "tensor", "queue", "process", "formats", "fingerprint"
RUST += "data", "binding"
FORMATS = "error libraries parallel", "env", "input output parts", "archive compress", "arrays"
FORMATS += (
    "categories flo mat npy safetensors torch",
    "plain",
    "joblib",
    "format",
    "load save",
    "several",
)


def rust_imports(folder, prefixes):
    """For each module of `folder`, the others that its code names after one of `prefixes(path)`."""
    modules = {path.stem for path in folder.iterdir()} - {"lib", "mod"}
    for path in folder.rglob("*.rs"):
        source = path.relative_to(folder).parts[0].removesuffix(".rs")
        code = re.sub(r"//.*", "", path.read_text())
        for one, several in re.findall(rf"(?:{prefixes(path)})::(?:(\w+)|\{{([^;]*);)", code):
            for target in modules.intersection(re.findall(r"\w+", one or several)):
                if source in modules and "tests" not in path.parts[len(folder.parts) :]:
                    yield source, target


def test_rust_imports_go_downward():
    assert_downward(RUST, rust_imports(ROOT / "src", lambda path: "crate"))


def test_the_formats_have_no_circle_among_them():
    folder = ROOT / "src" / "formats"

    def prefixes(path):
        is_child = path.parent == folder or path.name == "mod.rs"
        return "formats|super" if is_child else "formats"

    assert_downward(FORMATS, rust_imports(folder, prefixes))
