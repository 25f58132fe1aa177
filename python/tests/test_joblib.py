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


def test_with_no_max_nbytes_a_task_gets_a_large_array_as_it_was_for_that_task(tmp_path):
    code = """
        def tasks(array):
            for value in range(20):
                array[:] = value
                yield delayed(np.max)(array)

        parallel = Parallel(2, batch_size=1, max_nbytes=None)
        print(len(set(parallel(tasks(np.ones(1 << 18))))) > 5)
    """
    assert run_script(tmp_path, START + code) == "True\n"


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


def test_no_task_of_a_batch_sees_anothers_writes(tmp_path):
    code = """
        def bump(table):
            table[0] += 1
            return table[0]

        for table in [0], np.zeros(9), np.zeros(50_000), np.zeros(1 << 18):
            seen = Parallel(2, batch_size=10)(delayed(bump)(table) for _ in range(40))
            print(set(map(int, seen)))
    """
    assert run_script(tmp_path, START + code) == "{1}\n" * 4


def test_no_task_runs_twice(tmp_path):
    code = """
        def pay(runs, number):
            runs[number] += 1
            if number == 3:
                os._exit(1)

        runs = pq.share(np.zeros(16, int))
        try:
            Parallel(2, batch_size=4)(delayed(pay)(runs, n) for n in range(16))
        except pq.WorkerDied:
            print(runs[2:4].tolist(), runs.max())
    """
    assert run_script(tmp_path, START + code) == "[1, 1] 1\n"


def test_a_mapped_file_is_shared_both_ways_and_never_copied(tmp_path):
    code = """
        import pickle, sys
        def fill(view, value):
            view[...] = value
            return view

        out = np.memmap(sys.argv[1], "i4", "w+", offset=12, shape=(4, 1 << 18))
        views = out[0], np.asarray(out)[1], out[2, ::-1], out.T[:, 3]
        back = Parallel(2)(delayed(fill)(view, n + 1) for n, view in enumerate(views))
        assert (out.T == [1, 2, 3, 4]).all() and list(map(type, back)) == list(map(type, views))
        back[2][0] = 9
        assert out[2, -1] == 9

        look = delayed(lambda it: (it.flags.writeable, it[-1], pq.stats().bytes_in_use < it.nbytes))
        read_only, private = (np.memmap(sys.argv[1], "i4", mode) for mode in "rc")
        assert Parallel(2)([look(read_only)]) == [(False, 4, True)]
        private[-1] = 7
        assert Parallel(2)([look(private)])[0][:2] == (True, 7)

        os.unlink(sys.argv[1])
        try:
            Parallel(2)([delayed(fill)(out, 0)])
        except pickle.PicklingError as error:
            print(error)
    """
    assert "has a name" in run_script(tmp_path, START + code, tmp_path / "out")


def test_workers_follow_the_initializer_the_folder_and_reloaded_modules(tmp_path):
    code = """
        import importlib, pathlib, sys, types, cloudpickle
        def set_up(name):
            global model
            model = name

        for name in "first", "second":
            print(*Parallel(2, initializer=set_up, initargs=[name])([delayed(lambda: model)()]))

        sys.dont_write_bytecode = True
        for name in "third", "fourth":
            os.mkdir(folder := pathlib.Path(sys.path[0], name))
            os.chdir(folder)
            print(*Parallel(2)([delayed(lambda: pathlib.Path.cwd().name)()]))

        for name in "fifth", "and sixth":
            pathlib.Path(sys.path[0], "plugin.py").write_text(f"def name(): return {name!r}")
            importlib.invalidate_caches()
            plugin = importlib.reload(importlib.import_module("plugin"))
            print(*Parallel(2)([delayed(plugin.name)()]))

        plugin = sys.modules["nowhere"] = types.ModuleType("nowhere")
        exec("def name(): return 'last'", vars(plugin))
        cloudpickle.register_pickle_by_value(plugin)
        print(*Parallel(2)([delayed(plugin.name)()]))
    """
    names = "first second third fourth fifth and sixth last"
    assert run_script(tmp_path, START + code, PYTHONDONTWRITEBYTECODE="1").split() == names.split()


def test_idle_workers_exit_and_close_their_files_as_they_do(tmp_path):
    code = """
        import sys, time, psutil
        def log(path):
            sys.log = open(path, "w")
            sys.log.write("kept")
            return os.getpid()

        [pid] = Parallel(2, idle_worker_timeout=0.1)([delayed(log)(sys.argv[1])])
        while psutil.pid_exists(pid):
            time.sleep(0.01)
        print(open(sys.argv[1]).read(), *Parallel(2)([delayed(abs)(-1)]))
    """
    assert run_script(tmp_path, START + code, tmp_path / "log") == "kept 1\n"


def test_a_generator_goes_on_while_other_calls_end_or_fail(tmp_path):
    code = """
        results = Parallel(2, return_as="generator", batch_size=1)(map(delayed(abs), range(3000)))
        assert Parallel(2)([delayed(abs)(-1)]) == [1]
        try:
            Parallel(2)([delayed(int)("x")])
        except ValueError:
            print(list(results) == list(range(3000)))
    """
    assert run_script(tmp_path, START + code) == "True\n"
