"""All of a pool's workers begin alike, however late they start."""

import fcntl
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from common import (
    MB,
    PATIENCE,
    can_end_openmp_team,
    descriptors,
    eventually,
    fork,
    in_use,
    is_running,
    kill_together,
    run_script,
    script,
    templates,
    torch,
)

import pickling_queue as pq

LOCK = threading.Lock()
STATE = {"epoch": 0}


def replace_the_worker(pool):
    assert pool.submit(os._exit, 3).exception(PATIENCE).exitcode == 3
    pool.submit(int).result(PATIENCE)


def what_it_inherited():
    return LOCK.locked(), STATE["epoch"]


def test_a_replacement_has_nothing_that_the_program_got_later(tmp_path, monkeypatch):
    with pq.Executor(1, fork) as pool:
        pool.submit(int).result()
        before, (ours, theirs) = in_use(), socket.socketpair()
        monkeypatch.setitem(STATE, "epoch", 1)
        result = pool.submit(np.ones, MB).result()
        with LOCK, ours, open(tmp_path / "lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            replace_the_worker(pool)
        del result
        assert pool.submit(what_it_inherited).result() == (False, 0)
        with theirs, open(tmp_path / "lock") as file:
            assert theirs.recv(1, socket.MSG_DONTWAIT) == b""
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert in_use() < before + MB


def test_a_program_that_is_busy_in_blas_goes_on_through_deaths(tmp_path):
    code = """
        import os, numpy as np
        matrix = np.ones((300, 300))
        with pq.Executor(1, pq.get_context("fork")) as pool:
            for _ in range(20):
                pool.submit(os._exit, 1)
                later = pool.submit(np.matmul, matrix, matrix)
                while not later.done():
                    matrix @ matrix
            print(later.result()[0, 0])
    """
    assert run_script(tmp_path, code) == "300.0\n"


def about_this_process():
    me, parent = multiprocessing.current_process(), multiprocessing.parent_process()
    handlers = [repr(signal.getsignal(it)) for it in (signal.SIGCHLD, signal.SIGPIPE)]
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return me.name, me.pid, parent.pid, parent.is_alive(), handlers, blocked


def test_a_worker_is_a_process_of_multiprocessing_like_any_other():
    before = set(multiprocessing.active_children())
    with pq.Executor(1, fork) as pool:
        found = pool.submit(about_this_process).result()
        [child] = set(multiprocessing.active_children()) - before
        handlers = [repr(signal.getsignal(signal.SIGCHLD)), repr(signal.SIG_IGN)]
        assert found == (child.name, child.pid, os.getpid(), True, handlers, set())
    assert child.exitcode == 0


def test_a_killed_template_is_replaced_by_its_twin(monkeypatch):
    before = descriptors()
    with pq.Executor(1, fork) as pool:
        running = templates(pool)
        monkeypatch.setitem(STATE, "epoch", 1)
        for _ in range(5):
            (parent := psutil.Process(pool.submit(os.getppid).result(PATIENCE))).kill()
            eventually(lambda parent=parent: parent not in running() and len(running()) == 2)
            error = pool.submit(os._exit, 3).exception(PATIENCE)
            assert isinstance(error, pq.WorkerDied) and "could have said how" in str(error)
            assert pool.submit(what_it_inherited).result(PATIENCE) == (False, 0)
    del pool, error
    eventually(lambda: not running() and descriptors() <= before)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_pools_end_does_not_hang_up_on_a_daemons_stopped_child(tmp_path, method):
    code = """
        import os, psutil, signal, sys, time

        if __name__ == "__main__":
            os.setsid()
            (child := pq.get_context("fork").Process(target=time.sleep, args=[60])).start()
            os.kill(child.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, child.pid, os.WSTOPPED)
            with pq.Executor(1, pq.get_context(sys.argv[1])) as pool:
                pool.submit(int).result()
            print(psutil.Process(child.pid).status())
            child.kill()
    """
    assert run_script(tmp_path, code, method) == "stopped\n"


def test_a_stopped_template_holds_up_no_replacement():
    with pq.Executor(1, fork) as pool:
        (parent := psutil.Process(pool.submit(os.getppid).result())).suspend()
        assert isinstance(pool.submit(os._exit, 3).exception(PATIENCE), pq.WorkerDied)
        assert pool.submit(os.getppid).result(PATIENCE) != parent.pid


def test_if_both_templates_are_killed_jobs_fail_until_the_next_submit_makes_new_ones():
    with pq.Executor(1, fork) as pool:
        running, pid = templates(pool), pool.submit(os.getpid).result()
        kill_together(running())
        eventually(lambda: not running())
        hung, waiting = pool.submit(time.sleep, 3600), pool.submit(int)
        eventually(hung.running)
        os.kill(pid, signal.SIGKILL)
        assert isinstance(hung.exception(PATIENCE), pq.WorkerDied)
        assert "forked from were killed" in str(waiting.exception(PATIENCE))
        eventually(lambda: pool.submit(int).exception(PATIENCE) is None)


def test_templates_end_with_a_killed_program_though_its_other_children_live_on(tmp_path):
    code = """
        import os, signal, sys
        pool = pq.Executor(1, pq.get_context("fork"))
        template = pool.submit(os.getppid).result()
        if not os.fork():
            sys.stdin.read()
            os._exit(0)
        print(template, flush=True)
        signal.pause()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script(tmp_path, code)], **pipes) as program:
        template = psutil.Process(int(program.stdout.readline()))
        program.kill()
        eventually(lambda: not is_running(template))


def test_ctrl_c_as_the_template_is_forked_leaves_no_process(tmp_path):
    code = """
        import os, signal, psutil
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
        try:
            with pq.Executor(1, pq.get_context("fork")) as pool:
                pool.submit(int)
        except KeyboardInterrupt:
            print("interrupted")
        print(psutil.Process().children())
    """
    assert run_script(tmp_path, code) == "interrupted\n[]\n"


def draw():
    return np.random.random(), torch.rand(()).item()


def test_workers_do_not_repeat_each_others_random_numbers():
    draw()
    with pq.Executor(1, fork, max_tasks_per_child=1) as pool:
        of_numpy, of_torch = zip(*(pool.submit(draw).result() for _ in range(4)), strict=True)
    assert len(set(of_numpy)) == len(set(of_torch)) == 4


def keep(*given):
    STATE["given"] = given


def use_what_was_given():
    names, large, small, shared, count, lock, line = STATE["given"]
    seen = list(names), large[0], small[0]
    with lock:
        large[0] = small[0] = 9
        shared[0] += 1
        count.value += 1
    line.send(seen)


def test_a_replacement_gets_the_first_workers_arguments(ctx):
    names, arrays = ["first"], [np.zeros(MB), np.zeros(5000), pq.share(np.zeros(1))]
    count, (ours, theirs) = ctx.Value("i"), multiprocessing.Pipe()
    with pq.Executor(1, ctx, keep, [names, *arrays, count, ctx.Lock(), theirs]) as pool:
        for _ in range(2):
            pool.submit(use_what_was_given).result(PATIENCE)
            assert ours.recv() == (["first"], 0, 0)
            names[0], arrays[0][0], arrays[1][0] = "later", 1, 1
            replace_the_worker(pool)
    assert count.value == arrays[2][0] == 2


def test_under_forkserver_pools_share_a_template_that_has_the_libraries(tmp_path):
    code = """
        import os, psutil, signal, sys

        def family(pid):
            template = psutil.Process(pid)
            first = template if template.ppid() == multiprocessing_parent() else template.parent()
            return first, min(first.children(), key=lambda it: (it.create_time(), it.pid))

        def multiprocessing_parent():
            return sys.modules["multiprocessing"].parent_process().pid

        def look():
            found = "numpy" in sys.modules, os.environ.get("TRIAL"), os.getcwd()
            pids = frozenset(it.pid for it in family(os.getppid()))
            return pids, found, sys.modules["numpy.random"].random()

        def first_job(pool):
            return pool.submit(look).result()

        if __name__ == "__main__":
            import numpy.random
            ctx = pq.get_context("forkserver")
            ctx.set_forkserver_preload(["numpy.random"])
            first, second = (first_job(pq.Executor(1, ctx)) for _ in range(2))
            assert first[:2] == second[:2] and first[1][0] and first[2] != second[2]

            os.environ["TRIAL"] = "2"
            with pq.Executor(1, ctx) as pool:
                group, found, _ = first_job(pool)
                assert group != first[0] and found[1] == "2"
                os.environ["TRIAL"] = "3"
                os.chdir("/")
                for number in signal.SIGSTOP, signal.SIGKILL:
                    for pid in group:
                        os.kill(pid, number)
                assert pool.submit(os._exit, 1).exception()
                print(first_job(pool)[1] == found)
    """
    assert run_script(tmp_path, code) == "True\n"


def test_a_forked_worker_can_use_openmp_after_the_program_has(tmp_path):
    threads = 2 if can_end_openmp_team() else 1
    code = """
        import torch
        def total():
            return int(torch.ones(1 << 20).add_(1).sum()), torch.get_num_threads()
        torch.set_num_threads(2)
        total()
        with pq.Executor(1, pq.get_context("fork")) as pool:
            assert pool.submit(total).result()[0] == total()[0]
        with pq.get_context("fork").Pool(1) as pool:
            print(pool.apply(total))
    """
    assert run_script(tmp_path, code) == f"({2 << 20}, {threads})\n"


def test_a_fork_of_a_program_that_has_used_openmp_can_start_a_pool(tmp_path):
    code = """
        import multiprocessing, torch
        def total():
            return int(torch.ones(1 << 20).add_(1).sum())
        def in_a_fork():
            with pq.Executor(1, pq.get_context("fork")) as pool:
                print(pool.submit(total).result())
        torch.set_num_threads(2)
        total()
        (child := multiprocessing.get_context("fork").Process(target=in_a_fork)).start()
        child.join(60)
        child.kill()
    """
    assert run_script(tmp_path, code) == f"{2 << 20}\n"
