"""The package as a whole."""

import os
import re
import sys

import pytest
from common import ROOT, run, run_script, script


def test_numpy_and_torch_are_not_imported_unless_used(tmp_path):
    code = """
        import sys

        def loaded():
            return sorted({"numpy", "torch", "cloudpickle"} & sys.modules.keys())

        if __name__ == "__main__":
            with pq.get_context("spawn", reducers={"torch.Tensor": print}).Pool(1) as pool:
                print(pool.map(abs, pq.SharedList([-1])), pool.apply(loaded), loaded())
                print(pool.apply(len, [pq.empty(3)]), pool.apply(loaded), loaded())
    """
    assert run_script(tmp_path, code).splitlines() == ["[1] [] []", "3 ['numpy'] ['numpy']"]


def test_daemon_threads_inside_a_queue_do_not_spoil_the_exit(tmp_path):
    code = """
        import threading, torch
        busy, idle, tensor = pq.Queue(4), pq.Queue(), torch.zeros(1 << 18)
        put = lambda: [busy.put(tensor) for _ in iter(int, 1)]
        for work in put, idle.get:
            threading.Thread(target=work, daemon=True).start()
        print(len(busy.get()))
    """
    assert run_script(tmp_path, code) == f"{1 << 18}\n"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_it_installs_from_a_git_url_and_needs_neither_numpy_nor_torch(tmp_path):
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    env = os.environ | {"CARGO_TARGET_DIR": str(ROOT / "target" / "from-git")}
    run(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}", cwd=tmp_path, env=env)
    code = """
        from importlib import resources, util
        with pq.get_context("fork").Pool(1) as pool:
            is_typed = (resources.files(pq) / "py.typed").is_file()
            print(pool.map(lambda n: n + 1, [1]), is_typed, util.find_spec("numpy"))
    """
    assert run(python, script(tmp_path, code), cwd=tmp_path) == "[2] True None\n"


def manual():
    pages = [(ROOT / f"docs/{name}.md").read_text() for name in ("python", "files", "fingerprints")]
    return re.findall(r"```python\n(.*?)```", "".join(pages), re.DOTALL)


@pytest.mark.parametrize("code", manual(), ids=lambda code: "")
def test_the_manuals_examples_run(tmp_path, code, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Each checks its own results.
    assert "assert" in code and run_script(tmp_path, code) == ""
