"""Imports follow the layers downward, as docs/architecture.md lists them."""

import ast

from common import ROOT

#: From the bottom up. Those in one string may not import each other.
PYTHON = "_errors _native _stored", "_adapters", "_pickling", "_files _memory _queues"
PYTHON += "_digests _processes", "_data"


def assert_downward(layers, imports):
    height = {name: level for level, names in enumerate(layers) for name in names.split()}
    imports = {(source, target) for source, target in imports if source != target}
    assert len(imports) >= len(layers)
    assert sorted(pair for pair in imports if height[pair[0]] <= height[pair[1]]) == []


def test_python_imports_go_downward():
    package, imports = ROOT / "python" / "pickling_queue", []
    for path in package.glob("*/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                imports += [(path.parent.name, name.partition(".")[0]) for name in names]
    assert_downward(PYTHON, imports)
