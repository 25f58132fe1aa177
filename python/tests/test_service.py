"""`pq.Service`: calls, batches, streams and deaths."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import itertools
import operator
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
from common import MB, PATIENCE, descriptors, eventually, fork, in_use, run_script, script

import pickling_queue as pq


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


class Model:
    def __init__(self, start=0, before=None):
        if before is not None:
            before()
        self.total, self.yielded, self.has_closed = start, 0, False

    def add(self, number=1):
        self.total += number
        return self.total

    def run(self, function, *args):
        return function(*args)

    def hold(self, is_held, may_go):
        is_held.set()
        assert may_go.wait(PATIENCE)
        return os.getpid()

    def state(self):
        return self.yielded, self.has_closed

    @pq.batched(max_size=4)
    def sizes(self, items):
        return [(item, len(items), self.total) for item in items]

    @pq.batched
    def others(self, items):
        return [len(items)] * len(items)

    @pq.batched(max_size=3, max_wait=PATIENCE)
    def patient(self, functions):
        return functions[0](functions)

    @pq.batched(max_size=100, max_wait=0.05)
    def brief(self, frames):
        return np.stack(frames).sum(axis=1)

    def count(self, end=None, then=None, progress=None):
        try:
            for self.yielded in itertools.islice(itertools.count(1), end):
                if progress is not None:
                    progress[0] = self.yielded
                yield self.yielded
            if then is not None:
                yield then()
        finally:
            self.has_closed = True

    async def awaited(self):
        pass


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise KeyError("no weights")


def service(*args, **options):
    return pq.Service(Model, args, mp_context=options.pop("ctx", fork), **options)


def results(futures):
    return [future.result(PATIENCE) for future in futures]


def held(one):
    """Keeps a worker busy. Returns what lets it go, and the future of its id."""
    is_held, may_go = pq.Event(), pq.Event()
    future = one.submit("hold", is_held, may_go)
    assert is_held.wait(PATIENCE)
    return may_go.set, future


def test_one_object_gets_the_calls_in_order(ctx):
    with pq.Service(Model, kwargs={"start": 10}, mp_context=ctx) as one:
        one.wait_ready(PATIENCE)
        assert results([one.submit("add", number=2) for _ in range(3)]) == [12, 14, 16]
        assert results([one.submit("sizes", "a")]) == [("a", 1, 16)]
        assert list(one.stream("count", 3)) == [1, 2, 3]
        error = one.submit("run", fail).exception()
        assert type(error) is KeyError and "in fail" in str(error.__cause__)
        assert type(one.submit("absent").exception()) is AttributeError
    with pytest.raises(RuntimeError, match="shutdown"):
        one.submit("sizes", 1)


def test_wait_ready_waits_for_every_worker():
    gate = fork.Semaphore(1)
    with service(0, gate.acquire, workers=2) as two:
        assert two.submit("add").result(PATIENCE) == 1
        with pytest.raises(TimeoutError, match="1 of 2"):
            two.wait_ready(0.05)
        gate.release()
        two.wait_ready(PATIENCE)


@pytest.mark.parametrize("restart", [False, True])
def test_the_constructors_error_is_raised_and_fails_the_calls(restart, capfd):
    may_go, tries = pq.Event(), pq.share(np.zeros(1))

    def before():
        tries[0] += may_go.wait(PATIENCE)
        fail()

    with service(0, before, restart=restart) as one:
        waiting = [one.submit("add"), one.submit("sizes", 1), one.submit("patient", 1)]
        stream = one.stream("count")
        may_go.set()
        with pytest.raises(KeyError, match="no weights") as raised:
            one.wait_ready(PATIENCE)
        assert "in before" in str(raised.value.__cause__)
        for call in *(it.result for it in waiting), stream.__next__, lambda: one.submit("add"):
            with pytest.raises(BrokenProcessPool) as raised:
                call()
            assert type(raised.value.__cause__) is KeyError
    assert tries[0] == 1 and capfd.readouterr().err == ""


@pytest.mark.parametrize(("restart", "error"), [(False, pq.WorkerDied), (True, BrokenProcessPool)])
def test_a_constructor_that_crashes_is_an_error_too(restart, error):
    one = service(0, lambda: os._exit(7), restart=restart)
    with one, pytest.raises(error, match="status 7"):
        one.wait_ready(PATIENCE)


def test_a_constructor_that_hangs_does_not_hold_up_the_end():
    with pytest.raises(TimeoutError), service(0, pq.Event().wait, workers=2) as two:
        two.wait_ready(0.05)
    assert not fork.active_children()


def test_a_batch_has_the_calls_that_wait_and_none_passes_a_plain_call():
    with service() as one:
        let_go, _ = held(one)
        first = [(one.submit("sizes", n), one.submit("others", n)) for n in range(6)]
        one.submit("add")
        second = [one.submit("sizes", n) for n in range(3)]
        assert second.pop(1).cancel()
        let_go()
        sizes, others = map(results, zip(*first, strict=True))
        assert sizes == [(n, 4 if n < 4 else 2, 0) for n in range(6)] and others == [6] * 6
        assert results(second) == [(0, 2, 1), (2, 2, 1)]


def test_a_batch_waits_until_it_is_full_or_due_or_the_service_ends():
    def sizes(calls):
        return [len(calls)] * len(calls)

    with service() as one:
        futures = [one.submit("patient", sizes) for _ in range(4)]
        began = time.monotonic()
        assert one.submit("brief", np.ones(5)).result(PATIENCE / 2) == 5
        assert time.monotonic() - began >= 0.05
        assert results(futures[:3]) == [3] * 3 and not futures[3].done()
    assert futures[3].result(0) == 1


def test_a_batched_call_has_its_argument_as_it_was_and_its_own_result():
    frame, futures = np.zeros(MB), []
    with service(workers=2) as two:
        for number in range(20):
            frame[0] = number
            futures.append(two.submit("brief", frame))
        assert results(futures) == list(range(20))


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (lambda _: [1, 2], ValueError, "2 results for 3 calls"),
        (lambda _: dict.fromkeys("abc"), TypeError, "a list of results, not dict"),
        (lambda _: fail(), KeyError, "no weights"),
        (lambda _: [1, 2, threading.Lock()], TypeError, "cannot pickle"),
        (lambda _: die(), pq.WorkerDied, r"a batch of 3 calls \(patient\) failed"),
    ],
)
def test_a_bad_batch_is_an_error_for_each_of_its_calls_and_no_other(answer, error, words):
    with service(restart=True) as one:
        futures = [one.submit("patient", it) for it in (answer, 0, 0, lambda _: [1, 2, 3], 0, 0)]
        for future in futures[:3]:
            with pytest.raises(error, match=words):
                future.result(PATIENCE)
        assert len({id(it.exception()) for it in futures[:3]}) == 3
        assert results(futures[3:]) == [1, 2, 3]


@pytest.mark.parametrize("size", [3, MB])
def test_the_callers_of_a_batch_share_no_object_and_no_bad_result(size):
    def answer(_):
        return [{"default": (zeros := np.zeros(size))}, {"default": zeros}, Unloadable()]

    with service() as one:
        *good, bad = [one.submit("patient", it) for it in (answer, 0, 0)]
        first, second = (it["default"] for it in results(good))
        first += 1
        assert first.all() and not second.any()
        with pytest.raises(ValueError, match="no number"):
            bad.result(PATIENCE)


def test_a_method_that_only_seems_batched_is_refused():
    def logged(method):
        return lambda *args: method(*args)

    class Changed(Model):
        partial = functools.partialmethod(Model.others)

        def sizes(self, items):
            return super().sizes(items)

        @logged
        @pq.batched
        def wrapped(self, items):
            return items

    with pq.Service(Changed, mp_context=fork) as one:
        assert one.submit("partial", "abc").result(PATIENCE) == 1
        for name in "sizes", "wrapped":
            with pytest.raises(TypeError, match="overrides or wraps a batched method"):
                one.submit(name, "abc")


def test_a_generator_is_held_back_by_its_reader_and_stopped_when_that_leaves():
    progress = pq.share(np.zeros(1))
    with service(timeout=0.5) as one:
        stream = one.stream("count", progress=progress)
        assert next(stream) == 1
        eventually(lambda: progress[0] == 17)
        time.sleep(0.7)  # Waiting for the reader is not on the generator's clock.
        assert progress[0] == 17
        never_started = one.stream("count", 5)
        never_started.close()
        del stream
        assert one.submit("state").result(PATIENCE) == (17, True)
        with pytest.raises(ValueError, match="closed"):
            next(never_started)


def test_a_reader_that_waits_for_the_worker_of_its_own_stream_gets_an_error():
    async def main():
        async for _ in one.stream("count"):
            await one.call_async("add")

    with service() as one:
        for waits_for_itself in (
            lambda: [one.submit("add").result() for _ in one.stream("count")],
            lambda: list(zip(one.stream("count"), one.stream("count"), strict=True)),
            lambda: asyncio.run(main()),
            lambda: (one.stream("count"), one.submit("add").result()),
        ):
            with pytest.raises(RuntimeError, match="every worker has a stream"):
                waits_for_itself()
            gc.collect()
        assert [one.submit("run", abs, -it).result() for it in one.stream("count", 3)] == [1, 2, 3]
    with service(workers=2) as two:
        stream = two.stream("count", 40)
        assert next(stream) == 1 and two.submit("run", time.sleep, 0.7).result() is None
        stream.close()


@pytest.mark.parametrize("has_contexts", [False, True])
def test_a_thread_that_serves_many_requests_waits_for_anothers_stream(has_contexts):
    def request(function, *args):
        run = contextvars.copy_context().run if has_contexts else operator.call
        return threads.submit(run, function, *args)

    with service() as one, ThreadPoolExecutor(1) as threads:
        if has_contexts:
            stream = request(lambda: next(it := one.stream("count", 40)) and it).result()
        else:
            assert request(next, stream := one.stream("count", 40)).result() == 1
        other = request(lambda: one.submit("add").result())
        assert not wait([other], 1.2).done
        assert list(stream) == list(range(2, 41)) and other.result(PATIENCE) == 1


def test_a_stream_closes_as_an_asynchronous_generator_does():
    async def main():
        for closing in contextlib.aclosing, lambda it: it:
            async with closing(one.stream("count")) as stream:
                assert await anext(stream) == 1
            with pytest.raises(ValueError, match="closed"):
                await anext(stream)

    with service() as one:
        asyncio.run(main())


def test_a_stream_that_is_dropped_in_a_cycle_does_not_keep_its_worker():
    async def respond():
        (cycle := [one.stream("count")]).append(cycle)
        async for _ in cycle[0]:
            has_begun.set()
            await asyncio.sleep(PATIENCE)

    async def main():
        task = asyncio.create_task(respond())
        await has_begun.wait()
        task.cancel()
        await asyncio.wait([task])
        del task
        await asyncio.sleep(0)
        return await asyncio.wait_for(one.call_async("state"), PATIENCE)

    has_begun = asyncio.Event()
    gc.disable()
    try:
        with service() as one:
            assert asyncio.run(main())[1]
    finally:
        gc.enable()


def stop_iteration():
    raise StopIteration


@pytest.mark.parametrize(
    ("then", "error"),
    [
        (fail, KeyError),
        (die, pq.WorkerDied),
        (lambda: os._exit(0), pq.WorkerDied),
        (threading.Lock, TypeError),
        (Unloadable, ValueError),
        (lambda: time.sleep(PATIENCE), TimeoutError),
    ],
)
def test_a_stream_never_ends_quietly_after_a_failure(then, error):
    with service(timeout=2 if error is TimeoutError else None) as one:
        stream = one.stream("count", 40, then)
        assert list(itertools.islice(stream, 40)) == list(range(1, 41))
        for _ in range(2):
            with pytest.raises(error):
                next(stream)


def test_what_is_no_iterator_does_not_stream():
    with service() as one:
        with pytest.raises(TypeError, match="must yield; it returned str"):
            list(one.stream("run", str))
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(one.stream("run", stop_iteration))


def test_a_shutdown_finishes_the_streams_that_are_read_and_fails_the_rest():
    with ThreadPoolExecutor() as threads, service(workers=2) as two:
        unread, read = two.stream("count"), threads.submit(list, two.stream("count", 2000))
    assert read.result() == list(range(1, 2001))
    assert list(itertools.islice(unread, 16)) == list(range(1, 17))
    with pytest.raises(RuntimeError, match="nobody read"):
        next(unread)


def test_thousands_of_streams_may_wait_and_leave_nothing_behind():
    with service(workers=2) as two:
        list(two.stream("count", 1))
        before = in_use(), descriptors()
        streams = [two.stream("count", 2, lambda: np.ones(4096)) for _ in range(2000)]
        assert descriptors() == before[1]
        assert all(next(it) == 1 for it in streams)
        del streams
        eventually(lambda: in_use() - before[0] < 2 * MB)


@pytest.mark.parametrize("workers", [1, 2])
def test_with_no_restart_a_death_is_the_end_of_later_calls(workers):
    with service(workers=workers) as some:
        holds = [held(some) for _ in range(workers - 1)]
        may_go = pq.Event()
        dying = some.submit("run", lambda: may_go.wait() and die())
        waiting = [some.submit("add"), some.submit("sizes", 0)]
        may_go.set()
        assert dying.exception(PATIENCE).exitcode == -9
        for call in lambda: some.submit("add"), lambda: some.stream("count"), some.wait_ready:
            with pytest.raises(pq.WorkerDied, match=r"restart=True.*SIGKILL"):
                call()
        for let_go, future in holds:
            let_go()
            assert future.result(PATIENCE) > 0 and results(waiting) == [1, (0, 1, 1)]
        assert holds or all("restart=True" in str(it.exception(PATIENCE)) for it in waiting)


def test_a_timeout_or_a_kill_is_named_as_the_cause():
    with service(timeout=0.1) as one:
        assert type(one.submit("run", time.sleep, PATIENCE).exception()) is TimeoutError
        with pytest.raises(pq.WorkerDied, match=r"since call 0 \(run\) timed out"):
            one.submit("add").result(PATIENCE)
    with service() as one:
        assert held(one)[1].kill()
        with pytest.raises(pq.WorkerDied, match="since call 0 was killed"):
            one.submit("add").result(PATIENCE)


def test_with_restart_the_new_object_begins_as_the_first_did(ctx):
    with service(5, restart=True, ctx=ctx) as one:
        futures = [one.submit("add"), one.submit("run", die), one.submit("add")]
        assert type(futures.pop(1).exception(PATIENCE)) is pq.WorkerDied
        assert results(futures) == [6, 6]
        one.wait_ready(PATIENCE)


class Counting:
    def __init__(self, runs):
        self.runs = runs

    def one(self, number):
        self.runs[number] += 1
        time.sleep(0.0002)
        return number

    @pq.batched(max_size=8)
    def many(self, numbers):
        return list(map(self.one, numbers))

    def each(self, number):
        yield from [self.one(number)] * 20


def test_under_kills_from_many_threads_each_call_runs_at_most_once_and_is_answered():
    runs, chance = pq.share(np.zeros(3000, "i8")), random.Random(0)

    def ask(number):
        try:
            if number % 10 == 0:
                return list(three.stream("each", number)) == [number] * 20
            return three.submit("many" if number % 3 else "one", number).result(PATIENCE) == number
        except pq.WorkerDied:
            return None

    three = pq.Service(Counting, [runs], workers=3, restart=True, mp_context=fork)
    with three, ThreadPoolExecutor(16) as threads:
        futures = [threads.submit(ask, number) for number in range(3000)]
        for future in futures[::150]:
            wait([future])
            for process in chance.sample(sorted(fork.active_children(), key=id) or [None], 1):
                process and process.kill()
        answers = results(futures)
    assert False not in answers and 0 < answers.count(None) <= 20 * 8 and runs.max() == 1
    assert all(runs[number] for number, answer in enumerate(answers) if answer)


def test_tasks_call_and_stream_and_a_cancelled_call_never_starts():
    async def main(one):
        assert await asyncio.gather(*(one.call_async("add") for _ in range(3))) == [1, 2, 3]
        assert [number async for number in one.stream("count", 50)] == list(range(1, 51))
        with pytest.raises(RuntimeError, match="StopIteration"):
            await one.call_async("run", stop_iteration)
        let_go, _ = held(one)
        stream = one.stream("count", 2)
        for call in one.call_async("add"), one.call_async("patient", die), anext(stream):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(call, 0.01)
        let_go()
        assert [number async for number in stream] == [1, 2]
        return await one.call_async("add")

    with service() as one:
        assert asyncio.run(main(one)) == 4


def test_ending_at_once_cancels_every_kind_of_call():
    one = service()
    _, running = held(one)
    futures, stream = [one.submit("sizes", n) for n in range(20)], one.stream("count")
    one.kill_workers()
    assert all(it.cancelled() for it in (running, *futures))
    with pytest.raises(CancelledError):
        next(stream)


def test_cancel_futures_takes_back_a_batch_that_no_worker_has():
    one = service()
    let_go, running = held(one)
    futures = [one.submit("sizes", n) for n in range(10)]
    eventually(futures[0].running)
    one.shutdown(wait=False, cancel_futures=True)
    let_go()
    one.shutdown()
    assert running.result() > 0 and all(it.cancelled() for it in futures)


def test_a_dropped_service_finishes_its_calls_and_ends():
    future, stream = service().submit("patient", list), service().stream("count", 30)
    gc.collect()
    assert len(list(stream)) == 30 and future.result(PATIENCE / 2) is list
    del stream
    eventually(lambda: not fork.active_children())


def test_misuse_is_named():
    with service() as one:
        for call, words in [
            (lambda: one.submit("count"), "use stream"),
            (lambda: one.stream("sizes", 1), "use submit"),
            (lambda: one.submit("sizes", 1, 2), "one positional argument"),
            (lambda: one.submit("awaited"), "async"),
            (lambda: one.submit(Model.add), "by its name"),
            (lambda: pq.Service(Model()), "takes a class"),
            (lambda: pq.Service(Model, "path"), "a tuple"),
            (lambda: pq.batched(Model.count), "returns a list"),
            (lambda: pq.batched(32), "returns a list"),
        ]:
            with pytest.raises(TypeError, match=words):
                call()


def test_a_notebooks_class_travels_with_its_batching(tmp_path):
    code = """
        import subprocess, sys
        subprocess.run([sys.executable, "-c", '''if True:
            import pickling_queue as pq
            class Model:
                @pq.batched(max_size=2, max_wait=60)
                def size(self, items): return [len(items) * FACTOR] * len(items)
            FACTOR = 10
            with pq.Service(Model, mp_context=pq.get_context("spawn")) as one:
                print([it.result() for it in [one.submit("size", 0), one.submit("size", 0)]])
        '''])
    """
    assert run_script(tmp_path, code) == "[20, 20]\n"


STOPPED_BY_SYSTEMD = """
    import signal, sys

    class Model:
        def work(self, is_working, may_go):
            is_working.set()
            return may_go.wait(60)

    if __name__ == "__main__":
        ctx, may_go = pq.get_context(sys.argv[1]), pq.Event()
        signal.signal(signal.SIGTERM, lambda *_: may_go.set())
        with pq.Service(Model, mp_context=ctx) as service, pq.Executor(1, ctx) as pool:
            events = pq.Event(), pq.Event()
            futures = [service.submit("work", events[0], may_go) for _ in range(2)]
            futures += [pool.submit(Model().work, events[1], may_go) for _ in range(2)]
            print(all(it.wait(60) for it in events), flush=True)
        print([it.result() for it in futures])
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_when_every_process_gets_sigterm_the_parent_finishes_the_calls(tmp_path, method):
    command = sys.executable, script(tmp_path, STOPPED_BY_SYSTEMD), method
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as program:
        assert program.stdout.readline() == "True\n"
        os.killpg(program.pid, signal.SIGTERM)
        assert program.communicate(timeout=PATIENCE)[0] == "[True, True, True, True]\n"


SIGNALLED_AS_IT_STARTS = """
    import os, signal, sys
    from pathlib import Path

    if __name__ != "__main__" and not (mark := Path(__file__).with_name("signalled")).exists():
        mark.touch()
        os.killpg(0, int(sys.argv[2]))

    if __name__ == "__main__":
        os.setpgid(0, 0)
        signal.signal(int(sys.argv[2]), lambda *_: None)
        with pq.Service(list, ["ab"], mp_context=pq.get_context(sys.argv[1])) as service:
            service.wait_ready(60)
            print(service.submit("pop").result())
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_worker_that_is_signalled_as_it_starts_is_started_again(tmp_path, method, number):
    assert run_script(tmp_path, SIGNALLED_AS_IT_STARTS, method, str(number.value)) == "b\n"


def sigterm_from_outside(pid):
    subprocess.run(["sh", "-c", f"kill -TERM {pid}"], check=True)


def test_sigterm_still_ends_a_worker_from_its_parent_or_if_its_programs_had_it_too():
    def with_a_program(is_started):
        with subprocess.Popen(["sleep", "60"]):
            is_started.set()

    def terminates_its_fork():
        (child := fork.Process(target=time.sleep, args=[PATIENCE])).start()
        sigterm_from_outside(child.pid)
        child.join()
        return child.exitcode

    with pq.Executor(1, fork) as pool:
        assert pool.submit(terminates_its_fork).result(PATIENCE) == -signal.SIGTERM
        for end in lambda pid: os.kill(pid, signal.SIGTERM), sigterm_from_outside:
            pid, is_started = pool.submit(os.getpid).result(), pq.Event()
            if end is sigterm_from_outside:
                future = pool.submit(with_a_program, is_started)
            else:
                future = pool.submit(Model().hold, is_started, pq.Event())
            assert is_started.wait(PATIENCE)
            end(pid)
            assert future.exception(PATIENCE).exitcode == -signal.SIGTERM
