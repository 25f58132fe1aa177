"""Each way of getting the package gives one that works, and that needs neither NumPy nor torch."""

import os
import sys

import pytest
from common import ROOT, run, script

# A test here may compile the crate and all that it depends on, while other tests run.
pytestmark = pytest.mark.timeout(900)

CHECK = """
    from importlib import resources, util
    with pq.get_context("fork").Pool(1) as pool:
        is_typed = (resources.files(pq) / "py.typed").is_file()
        print(pool.map(lambda n: n + 1, [1]), is_typed, util.find_spec("numpy"))
"""


def assert_installs(source, folder):
    python = folder / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", folder / "venv")
    # The optimised build is the wheel's, which the other tests run on. These only need to link.
    env = {
        "CARGO_TARGET_DIR": str(ROOT / "target" / "installs"),
        "MATURIN_PEP517_ARGS": "--profile dev",
    }
    run(python, "-m", "pip", "install", source, cwd=folder, env=os.environ | env, timeout=840)
    assert run(python, script(folder, CHECK), cwd=folder) == "[2] True None\n"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_it_installs_from_a_git_url(tmp_path):
    assert_installs(f"git+{ROOT.as_uri()}", tmp_path)


@pytest.mark.parametrize("pattern", ["*manylinux_2_28*.whl", "*.tar.gz"])
def test_what_the_wheel_script_writes_installs_outside_the_checkout(tmp_path, pattern):
    if not (ROOT / "target" / "wheels").exists():
        pytest.skip("scripts/wheel has not been run")
    [built] = (ROOT / "target" / "wheels").glob(pattern)
    assert_installs(built, tmp_path)
