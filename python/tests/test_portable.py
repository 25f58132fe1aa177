"""The portable wheel: which platforms take it, and that it gives the native results or an error."""

import os
import shutil
import sys
import zipfile

import pytest
from common import ROOT, run, script

import pickling_queue as pq

FREE_THREADED = ROOT / "target" / "python-free-threaded" / "bin" / "python"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    [built] = folder.iterdir()
    assert built.name == f"pickling_queue-{pq.__version__}-py3-none-any.whl"
    # One with the native wheel's name, which is all that an installer's choice rests on.
    native = built.name.replace("py3-none-any", "cp311-abi3-manylinux_2_28_x86_64")
    shutil.copy(built, folder / native)
    return built


@pytest.fixture(scope="module")
def portable(wheel, tmp_path_factory):
    """The environment of a program that finds the portable package first."""
    zipfile.ZipFile(wheel).extractall(folder := tmp_path_factory.mktemp("portable"))
    assert not list(folder.rglob("*.so"))
    return os.environ | {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize(
    ("platform", "abi", "is_native"),
    [
        ("manylinux_2_28_x86_64", "cp313", True),
        ("manylinux_2_28_x86_64", "cp313t", False),
        ("musllinux_1_2_x86_64", "cp313", False),
        ("macosx_14_0_arm64", "cp313", False),
        ("win_amd64", "cp313", False),
    ],
)
def test_pip_takes_it_only_where_the_native_one_does_not_fit(
    wheel, tmp_path, platform, abi, is_native
):
    target = f"--platform={platform}", f"--abi={abi}", "--python-version=3.13"
    source = "--no-deps", "--no-index", "--find-links", wheel.parent, "pickling-queue"
    run(sys.executable, "-m", "pip", "download", "--dest", tmp_path, *target, *source)
    [taken] = tmp_path.iterdir()
    assert (taken.name != wheel.name) == is_native


PLAIN_USES = """
    import threading
    from concurrent.futures import ProcessPoolExecutor

    def square(jobs, results, is_done):
        while (numbers := jobs.get()) is not None:
            results.put_many(number * number for number in numbers)
            jobs.task_done()
        is_done.set()

    def reusing(count):
        buffer = [0]
        for buffer[0] in range(count):
            yield buffer

    def outcome(call, *args):
        try:
            return call(*args)
        except Exception as error:
            return type(error).__name__

    if __name__ == "__main__":
        print(pq.IS_NATIVE, pq.__version__)
        ctx = pq.get_context("spawn")
        jobs, results, is_done = ctx.JoinableQueue(), pq.Queue[int](), pq.Event()
        (worker := ctx.Process(target=square, args=(jobs, results, is_done))).start()
        for numbers in reusing(50):
            jobs.put(numbers)
        jobs.join()
        jobs.put(None)
        squares = []
        while len(squares) < 50:
            squares += results.get_many(7)
        print(squares, is_done.wait(60), worker.join(), outcome(results.put, threading.Lock()))
        print(outcome(pq.Queue(1).put_many, "ab", False), outcome(results.get_nowait))
        (simple := ctx.SimpleQueue()).put("simple")
        print(simple.get(), isinstance(simple, pq.SimpleQueue), isinstance(ctx, pq.Context))

        with ctx.Pool(1) as pool, ProcessPoolExecutor(1, ctx) as standard:
            print(pool.map(abs, [-1, -2]), standard.submit(abs, -3).result())
        with pq.Executor(2, ctx, retries=0) as pool:
            futures = [pool.submit(sum, it) for it in reusing(50)]
            print([it.result() for it in futures], isinstance(futures[0], pq.Future))
            print(list(pool.map(sum, reusing(9), chunksize=4)), list(pool.map(pow, [2], [5, 6])))
            print(outcome(pool.submit(int, "x").result), pool.schedule(int, ["7"]).result())
            print(outcome(pool.submit(id, threading.Lock()).result))
            print(outcome(list, pool.map(id, [threading.Lock()])))
"""

WITH_LIBRARIES = """
    import joblib, multiprocessing, torch
    from torch.utils.data import DataLoader

    COUNTER = torch.zeros(1)

    def count_up(_):
        return COUNTER.add_(1)

    def order(kind, **options):
        torch.manual_seed(0)
        return [it.tolist() for it in kind(range(9), 4, shuffle=True, **options)]

    if __name__ == "__main__":
        multiprocessing.set_start_method("spawn")
        pq.install()
        print(order(DataLoader, num_workers=1, multiprocessing_context="pickling_queue"))
        print(order(pq.DataLoader, multiprocessing_context=pq.get_context()))
        print(next(iter(pq.DataLoader([{"x": torch.ones(2)}], device="meta")))["x"].device)
        (moved := pq.DataLoader(range(4), 2)).device = "meta"
        print(len(batches := iter(moved)), next(batches).device)
        reused, shared = torch.zeros(2), torch.zeros(1).share_memory_()
        for queue in pq.Queue(), pq.SimpleQueue():
            for number in range(3):
                queue.put((reused.fill_(number), reused[1:], shared.fill_(number), torch.ones(0)))
            got = [queue.get() for _ in range(3)]
            got[0][0].add_(10)
            print(got, reused.is_shared())
        with pq.Executor(1) as pool:
            print([it.result() for it in [pool.submit(torch.relu_, reused.fill_(-1))]], reused)
            print(list(pool.map(count_up, range(3))))
        pq.register_joblib()
        with joblib.parallel_config(backend="pickling_queue"):
            print(joblib.Parallel(2)(joblib.delayed(lambda n: -n)(n) for n in range(3)))
        loader = pq.DataLoader(range(2))
        print(hasattr(loader, "state_dict") == hasattr(loader, "set_epoch") == pq.IS_NATIVE)
        for options in {"num_workers": "auto"}, {"retries": 3}, {"skip_bad_samples": True}:
            try:
                pq.DataLoader(range(2), **options)
                assert pq.IS_NATIVE
            except NotImplementedError as error:
                assert not pq.IS_NATIVE and next(iter(options)) in str(error)
"""


@pytest.mark.parametrize("code", [PLAIN_USES, WITH_LIBRARIES], ids=["plain", "with libraries"])
def test_it_gives_the_native_results_under_spawn(portable, tmp_path, code):
    command = sys.executable, script(tmp_path, code)
    native, faces = run(*command), run(*command, env=portable)
    assert len(native) > 50 and faces.replace("False", "True", code == PLAIN_USES) == native
    assert code != PLAIN_USES or faces.startswith("False")


@pytest.mark.skipif(not FREE_THREADED.exists(), reason="scripts/test installs this Python")
def test_free_threaded_python_gets_it_and_the_same_results(wheel, tmp_path):
    source = "--no-deps", "--no-index", "--find-links", wheel.parent, "pickling-queue"
    run(FREE_THREADED, "-m", "venv", tmp_path / "venv")
    run(python := tmp_path / "venv" / "bin" / "python", "-m", "pip", "install", *source)
    path = script(tmp_path, PLAIN_USES)
    assert run(python, path) == run(sys.executable, path).replace("True", "False", 1)
    check = "import sys, pickling_queue as pq; print(sys._is_gil_enabled(), pq.IS_NATIVE)"
    assert run(python, "-c", check) == "False False\n"


REFUSALS = """
    import sys

    def is_refused(call, *args, **options):
        try:
            call(*args, **options)
        except NotImplementedError as error:
            return "needs the native pickling-queue" in str(error)

    ctx, pool = pq.get_context(), pq.Executor(1)
    faces = {"Context": ctx, "Executor": pool, "Future": pq.Future(), "Event": pq.Event()}
    faces |= {name: getattr(pq, name)() for name in ("Queue", "JoinableQueue", "SimpleQueue")}
    for path in sys.argv[1:]:
        name, _, member = path.partition(".")
        thing = getattr(pq, name)
        if member:
            assert hasattr(faces[name], member) or is_refused(getattr, faces[name], member), path
        elif name not in (*faces, "batched", "get_context", "install", "register_joblib"):
            assert Exception in getattr(thing, "__mro__", ()) or is_refused(thing), path
    for call, option in [
        (pq.get_context, {"reducers": {int: print}}),
        (pq.install, {"reducers": {int: print}}),
        (pq.install, {"loader": True}),
        (ctx.Queue, {"capacity_bytes": 1}),
        (ctx.JoinableQueue, {"reducers": {int: print}}),
        (ctx.SimpleQueue, {"capacity_bytes": None}),
        (pq.Executor, {"retries": 1}),
        (pq.Executor, {"timeout": 1}),
        (pq.Executor, {"retries": sys.version_info >= (3, 14), "max_tasks_per_child": 1}),
        (lambda **it: pool.schedule(print, **it), {"timeout": 1}),
        (lambda **it: pool.map(print, [], **it), {"return_exceptions": True}),
        (lambda **it: pool.map(print, [], **it), {"progress": True}),
        (pq.Queue.open, {"name": "jobs"}),
        (pq.Broadcast[int].create, {"name": "news"}),
    ]:
        assert is_refused(call, **option), option
    print(*sorted(pq.__all__))
"""


def test_every_native_name_and_option_works_or_says_that_it_cannot(portable, tmp_path):
    faces = "Context Executor Future Event Queue JoinableQueue SimpleQueue"
    members = [f"{it}.{member}" for it in faces.split() for member in dir(getattr(pq, it))]
    paths = *pq.__all__, *(it for it in members if "._" not in it)
    printed = run(sys.executable, script(tmp_path, REFUSALS), *paths, env=portable)
    assert printed.split() == sorted(pq.__all__)


@pytest.mark.parametrize("is_native", [True, False])
def test_with_no_torch_the_loader_is_absent_and_the_error_names_the_extra(
    portable, tmp_path, is_native
):
    code = """
        import sys
        sys.modules["torch"] = None
        try:
            pq.DataLoader
        except AttributeError as error:
            print(hasattr(pq, "DataLoader"), pq.IS_NATIVE, error)
    """
    printed = run(sys.executable, script(tmp_path, code), env=None if is_native else portable)
    assert printed.startswith(f"False {is_native}") and "pickling-queue[torch]" in printed
