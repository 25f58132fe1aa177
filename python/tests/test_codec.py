"""The native codec gives what CPython's pickler would, or declines."""

import copyreg
import gc
import importlib
import pickle
import random
import sys
import threading
import types
import unittest
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from common import PATIENCE, fork, run_script, torch
from messages_for_tests import (
    DECLINED,
    FrozenSlots,
    Pair,
    Plain,
    Slots,
    check_against_cpython,
    damaged,
    described,
    message,
    native_pickle,
    native_value,
)

import pickling_queue as pq


def through(queue, obj):
    queue.put(obj)
    return queue.get()


def as_standard(obj):
    return pickle.loads(pickle.dumps(obj, 5))


@pytest.fixture
def with_torch():
    through(pq.Queue(), torch.ones(1))


def test_generated_messages_are_taken_and_mean_what_cpythons_pickles_do():
    for seed in range(3000):
        obj = message(random.Random(seed), is_known=True)
        data, expected = native_pickle(obj), described(as_standard(obj))
        assert data is not None, seed
        assert described(pickle.loads(data)) == described(native_value(data)) == expected, seed


def test_generated_tensors_arrive_as_through_the_adapter(with_torch):
    slow = pq.Queue()
    for seed in range(500):
        obj = message(random.Random(seed), is_known=True, has_tensors=True)
        data, expected = native_pickle(obj), described(through(slow, [1j, obj])[1])
        assert described(pickle.loads(data)) == described(native_value(data)) == expected, seed


def test_messages_with_other_parts_arrive_as_cpython_would_have_them():
    named, declined = pq.Queue.create(f"codec-{random.random()}"), 0
    for seed in range(2000):
        obj = message(random.Random(seed), is_known=False)
        try:
            expected = described(as_standard(obj))
        except RecursionError:
            continue  # It is among its own arguments.
        declined += native_pickle(obj) is None
        assert described(through(named if seed % 2 else pq.Queue(), obj)) == expected, seed
    assert 300 < declined < 1700


def test_a_damaged_pickle_is_declined_or_read_as_cpython_reads_it(with_torch):
    taken = 0
    for seed in range(1000):
        chance = random.Random(seed)
        data = native_pickle(message(chance, is_known=True, has_tensors=True))
        taken += sum(check_against_cpython(damaged(chance, data)) for _ in range(20))
        assert all(native_value(data[:end]) is DECLINED for end in range(min(len(data), 200)))
    assert taken > 1000


def cpythons_cases():
    suite = pytest.importorskip("test.pickletester", reason="this Python has no test suite")

    class Cases(suite.AbstractPickleTests, suite.AbstractUnpickleTests, unittest.TestCase):
        pickler, unpickler = pickle.Pickler, pickle.Unpickler
        bad_stack_errors = truncated_errors = (pickle.UnpicklingError,)
        truncated_data_error = size_overflow_error = (Exception, "")
        natively = 0

        def dumps(self, obj, proto=None, **options):
            is_ours = proto == 5 and not options
            return (is_ours and native_pickle(obj)) or pickle.dumps(obj, proto, **options)

        def loads(self, data, **options):
            if options or (obj := native_value(bytes(data))) is DECLINED:
                return pickle.loads(data, **options)
            Cases.natively += 1
            return obj

    return Cases


#: These count opcodes or frames, and say nothing of what a pickle means.
OF_FORM = "framing framed_write optional_frames _chunking short_tuples correctly_quoted"


def test_cpythons_own_pickle_tests_pass():
    cases, result = cpythons_cases(), unittest.TestResult()
    names = unittest.defaultTestLoader.getTestCaseNames(cases)
    wanted = (name for name in names if not any(it in name for it in OF_FORM.split()))
    unittest.TestSuite(map(cases, wanted)).run(result)
    assert [(test.id(), text) for test, text in result.errors + result.failures] == []
    assert result.testsRun > 100 and cases.natively > 200


def frames_of(call):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names[1:]


@pytest.mark.parametrize("size", [4, 100_000])
def test_put_and_get_run_no_python_code_of_their_own(with_torch, size):
    data = "é" * size, b"a" * size, bytearray(size), np.ones(size), torch.ones(size), np.int8(1)
    obj = {"job": Plain(Pair(len, Plain), FrozenSlots(Slots(1, 2.0), data))}
    queue, news = pq.Queue(), pq.Broadcast(1)
    assert frames_of(lambda: through(queue, obj)) == ["through", "put", "get"]
    with news.subscribe() as subscriber:
        assert frames_of(lambda: (news.put(obj), subscriber.get())) == ["put", "get"]
    assert described(through(queue, obj)) == described(obj)


def test_a_job_with_large_arrays_needs_no_pickler(with_torch):
    job = {"array": np.arange(100_000.0).reshape(4, -1).T, "tensor": torch.arange(100_000)}
    futures = []
    with pq.Executor(1, fork) as pool:
        pool.submit(int)  # The first job starts the workers, which may pickle their arguments.
        frames = frames_of(lambda: futures.append(pool.submit(dict, job)))
    assert "submit" in frames and "reducer_override" not in frames
    assert described(futures[0].result()) == described(job)


def test_generated_jobs_with_large_arrays_arrive_as_through_the_adapters(with_torch):
    array, tensor = np.arange(40_000.0), torch.arange(40_000).view(200, 200)
    large = array, array, array[:], array[1:], array.reshape(2, -1).T, tensor.T, tensor + 1
    go, jobs = pq.Event(), []
    with pq.Executor(1, fork, go.wait) as pool:
        for seed in range(100):
            chance = random.Random(seed)
            job = [message(chance, is_known=True, has_tensors=True), *chance.sample(large, 3)]
            jobs.append((pool.submit(described, job), pool.submit(described_last, 1j, job)))
        go.set()
    for seed, (natively, by_cpython) in enumerate(jobs):
        assert natively.result() == by_cpython.result(), seed


def described_last(*arguments):
    return described(arguments[-1])


@pytest.mark.parametrize("order", "CF")
def test_an_axis_of_one_has_the_standard_stride_whoever_pickles(order):
    array = np.zeros((64, 64), order=order)[None, :, None]
    natively, (_, by_cpython) = through(pq.Queue(), array), through(pq.Queue(), [1j, array])
    assert natively.strides == by_cpython.strides == pickle.loads(pickle.dumps(array)).strides


def test_a_list_that_is_referred_to_again_is_one_list():
    shared, holds_itself = [1, 2], [3]
    holds_itself.append(holds_itself)
    first, second, cycle = native_value(native_pickle((shared, shared, holds_itself)))
    assert first is second and first == [1, 2] and cycle[0] == 3 and cycle[1] is cycle


@pytest.mark.parametrize(("depth", "is_taken"), [(128, True), (129, False)])
def test_a_pickle_with_more_marks_than_the_codec_keeps_is_declined(depth, is_taken):
    data = b"\x80\5" + pickle.MARK * depth + pickle.TUPLE * depth + pickle.STOP
    assert native_value(data) == (pickle.loads(data) if is_taken else DECLINED)


class Changing:
    def __init__(self):
        self.a = 1


@pytest.mark.parametrize(
    ("name", "member"),
    [
        ("__reduce__", lambda self: (int, ())),
        ("__reduce_ex__", lambda self, protocol: (int, ())),
        ("__getstate__", lambda self: {"a": 2}),
        ("__setstate__", lambda self, state: vars(self).update(a=3)),
        (
            "__getattr__",
            lambda self, name: id if name == "__setstate__" else getattr(1, name + "_"),
        ),
        ("__new__", lambda cls: object.__new__(Plain.Inner)),
    ],
)
def test_a_class_that_changes_between_messages_is_looked_at_again(monkeypatch, name, member):
    kind = type("Changing", (), {"__init__": Changing.__init__})
    monkeypatch.setitem(globals(), "Changing", kind)
    queue, obj = pq.Queue(), kind()
    before = described(through(queue, obj))
    setattr(kind, name, member)
    assert described(through(queue, obj)) == described(as_standard(obj)) != before


def other_state():
    return {"a": 2}


def test_short_texts_that_differ_in_any_one_place_stay_apart():
    queue = pq.Queue()
    for size in range(30):
        texts = ["a" * size] + ["a" * at + "b" + "a" * (size - at - 1) for at in range(size)]
        for text in texts * 2:
            assert through(queue, {text: texts[0], "then": text}) == {text: texts[0], "then": text}


def test_instances_that_were_sent_with_one_dict_get_one_each():
    first, second = Changing(), Changing()
    first.__dict__ = second.__dict__ = shared = {"value": 1}
    for _ in range(2):  # The second time, the key is known.
        got = through(pq.Queue(), [first, second, shared])
        got[0].value = 2
        assert (got[1].value, got[2]) == (1, {"value": 1})


def test_an_instance_may_have_a_hook_of_its_own():
    (obj := Changing()).__getstate__ = other_state
    assert vars(through(pq.Queue(), obj)) == vars(as_standard(obj)) == {"a": 2}


def test_a_class_that_is_defined_again_is_the_new_one_on_arrival(monkeypatch):
    queue = pq.Queue()
    queue.put_many([Changing(), Changing()])
    assert type(queue.get()) is Changing
    monkeypatch.setitem(globals(), "Changing", type("Changing", (), {}))
    assert type(queue.get()) is Changing


@pytest.mark.parametrize("table", ["queue", "name", "context", "copyreg", "forking"])
@pytest.mark.parametrize("obj", [Changing(), Pair(1, 2), np.ones(2), np.float32(1), Changing])
def test_a_reducer_that_comes_later_is_used(monkeypatch, table, obj):
    ctx, kind, reducer = pq.get_context("fork"), type(obj), lambda _: (str, ("reduced",))
    queue = ctx.Queue()
    assert type(through(queue, obj)) is kind
    if table in ("copyreg", "forking"):
        tables = {"copyreg": copyreg.dispatch_table, "forking": ForkingPickler._extra_reducers}
        monkeypatch.setitem(tables[table], kind, reducer)
        if kind is type:  # The standard pickler asks neither about a class.
            assert through(queue, obj) is through(queue, [obj, 1j])[0] is as_standard(obj) is obj
            return
    else:
        key = f"{kind.__module__}.{kind.__name__}" if table == "name" else kind
        (ctx if table == "context" else queue).register(key, reducer)
    assert queue._encoder.native.encode(obj, None) is None
    # For a class or a function, this reducer would go on to reduce its own result.
    assert callable(obj) or through(queue, obj) == "reduced"


def test_a_queue_whose_reducer_refers_to_it_is_collected():
    queue = pq.Queue()
    queue.register(Changing, lambda _, queue=queue: None)
    gone = weakref.ref(queue)
    del queue
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("wrap", [lambda it: [it], lambda it: Plain(it, 0), lambda it: (it,)])
def test_deep_nesting_arrives_or_is_an_error(wrap):
    queue, obj = pq.Queue(), None
    for depth in range(1, 200_001):
        obj = wrap(obj)
        if depth in (49, 50, 51, 99, 100, 101, 130):
            assert described(through(queue, obj)) == described(obj)
    with pytest.raises(RecursionError):
        queue.put(obj)


def test_a_name_is_not_taken_from_a_module_that_is_still_being_imported(tmp_path, monkeypatch):
    gate = types.SimpleNamespace(entered=threading.Event(), go_on=threading.Event())
    source = "import gate\ndef f(): return later\ngate.entered.set(); gate.go_on.wait()\nlater = 1"
    (tmp_path / "slow_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "gate", gate)
    (thread := threading.Thread(target=importlib.import_module, args=["slow_module"])).start()
    assert gate.entered.wait(PATIENCE)
    data = native_pickle(sys.modules["slow_module"].f)
    during = native_value(data)
    gate.go_on.set()
    thread.join()
    assert during is DECLINED and native_value(data)() == 1
    del sys.modules["slow_module"]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_left_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        for obj in [[]] * 3, [[], 1j]:
            assert through(pq.Queue(), obj) == obj and gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_a_tensor_with_more_to_it_than_its_elements_is_declined(with_torch):
    marked, row = torch.ones(2), torch.ones(2, dtype=torch.complex64)
    marked.label = 1
    others = row.conj(), row.conj().imag, row.to_sparse(), row.to("meta"), torch.nn.Parameter(row)
    shared = pq.share(row), torch.ones(2).share_memory_(), [row, row[:1]]
    for obj in marked, torch.ones(2, requires_grad=True), torch.ones(4)[::2], *others, *shared:
        assert native_pickle(obj) is None
    with torch.device("meta"):
        assert native_pickle(row) is None
    with torch.inference_mode():
        assert native_value(native_pickle(torch.ones(2))).is_inference()


def test_what_a_jobs_tensor_writes_stays_its_own(with_torch):
    with pq.Executor(1, fork) as pool:
        arguments = torch.zeros(100_000), np.zeros(100_000)
        futures = [pool.submit(add_in_place, *arguments) for _ in range(3)]
        assert [it.result() for it in futures] == [(100_000, 100_000)] * 3


def add_in_place(tensor, array):
    return float(tensor.add_(1).numpy().sum()), float(np.add(array, 1, out=array).sum())


def test_daemon_threads_in_the_codec_do_not_spoil_the_exit(tmp_path):
    code = """
        import dataclasses, threading, time, numpy as np

        class Garbage:
            def __del__(self):
                time.sleep(0.001)

        @dataclasses.dataclass
        class Row:
            parts: list

        def work(queue):
            while True:
                (garbage := Garbage()).itself = garbage
                queue.put([Row([np.ones(2), {}]) for _ in range(500)])
                queue.get()

        for _ in range(4):
            threading.Thread(target=work, args=[pq.Queue()], daemon=True).start()
        time.sleep(0.1)
        print("done")
    """
    assert [run_script(tmp_path, code) for _ in range(3)] == ["done\n"] * 3
