"""The joblib backend. Each test is a script with no main guard."""

from common import run_script

START = """
        import os, joblib, numpy as np
        from joblib import Parallel, delayed
        pq.register_joblib()
        joblib.parallel_config(backend="pickling_queue")
"""


def test_it_needs_no_guard_keeps_its_workers_and_nests(tmp_path):
    code = """
        print("started")
        SCALE = 2

        def inner(n):
            return n * SCALE, os.getpid()

        def outer(n):
            assert os.environ["OMP_NUM_THREADS"] == str(max(joblib.cpu_count() // 2, 1))
            return Parallel(2)(delayed(inner)(n + k) for k in range(2))

        first = Parallel(2)(delayed(outer)(n) for n in range(20))
        SCALE = 3
        second = list(Parallel(2, return_as="generator")(delayed(inner)(n) for n in range(2000)))
        assert [[it[0] for it in pair] for pair in first] == [[2 * n, 2 * n + 2] for n in range(20)]
        assert [it[0] for it in second] == list(range(0, 6000, 3))
        pids = {it[1] for it in second} | {it[1] for pair in first for it in pair}
        assert len(pids) <= 2 and os.getpid() not in pids
    """
    assert run_script(tmp_path, START + code) == "started\n"


def test_an_array_is_sent_once_for_each_call_and_a_tasks_writes_stay_its_own(tmp_path):
    code = """
        def spoil(array):
            total = array.sum()
            array[:] = -1
            return total, pq.stats().bytes_in_use

        array = np.ones(1 << 21)
        with Parallel(2, batch_size=1) as parallel:
            for value in 1, 2:
                array[:] = value
                totals, in_use = zip(*parallel(delayed(spoil)(array) for _ in range(30)))
                assert set(totals) == {value << 21} and (array == value).all()
                assert value == 2 or max(in_use) < 1.5 * array.nbytes
    """
    run_script(tmp_path, START + code)


def test_arrays_that_one_task_uses_are_not_all_held_until_the_call_ends(tmp_path):
    code = """
        arrays = [np.full(1 << 18, n) for n in range(100)]
        measure = delayed(lambda array: (array[-1], pq.stats().bytes_in_use))
        values, in_use = zip(*Parallel(2, batch_size=1)(map(measure, arrays + arrays[:3] * 5)))
        assert values == (*range(100), *(0, 1, 2) * 5) and max(in_use) < 10 * arrays[0].nbytes
    """
    run_script(tmp_path, START + code)


def test_a_failure_stops_the_other_tasks_and_the_next_call_works(tmp_path):
    code = """
        import time
        for fault, kind in (lambda: 1 / 0, ZeroDivisionError), (lambda: os._exit(1), pq.WorkerDied):
            try:
                Parallel(2)([delayed(time.sleep)(3600), delayed(fault)()])
            except kind:
                print(Parallel(2)(delayed(abs)(-n) for n in range(3)))
    """
    assert run_script(tmp_path, START + code) == "[0, 1, 2]\n" * 2


def test_a_grid_search_finds_what_it_finds_alone(tmp_path):
    code = """
        from sklearn import datasets, model_selection, svm
        x, y = datasets.load_digits(return_X_y=True)
        search = lambda n: model_selection.GridSearchCV(svm.SVC(), {"C": [0.1, 1]}, cv=2, n_jobs=n)
        one, two = (search(n).fit(x, y).cv_results_["mean_test_score"] for n in (1, 2))
        assert (one == two).all()
    """
    run_script(tmp_path, START + code)
