"""The package as a whole."""

from common import run_script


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


def test_a_daemon_thread_that_wakes_as_python_finalises_does_not_spoil_the_exit(tmp_path):
    code = """
        import threading, time
        queue = pq.Queue()
        threading.Thread(target=queue.get, daemon=True).start()

        class Late:
            message = pq._native.Message([b"N."])

            def __del__(self, put=queue._channel.put, sleep=time.sleep):
                put(self.message, None)
                sleep(0.2)
                print("woken")

        late = Late()
        time.sleep(0.1)
    """
    assert run_script(tmp_path, code) == "woken\n"


def test_daemon_threads_that_are_reading_a_stream_do_not_spoil_the_exit(tmp_path):
    code = """
        import itertools, threading, torch
        tensor = torch.zeros(4)

        class Endless(torch.utils.data.IterableDataset):
            def __iter__(self):
                return itertools.repeat([tensor] * 20)

        def read(has_read):
            for _ in pq.DataLoader(Endless(), None, collate_fn=list):
                has_read.set()

        for _ in range(4):
            has_read = threading.Event()
            threading.Thread(target=read, args=[has_read], daemon=True).start()
            has_read.wait()
        print("done")
    """
    assert run_script(tmp_path, code) == "done\n"


def test_daemon_threads_that_are_encoding_tensors_do_not_spoil_the_exit(tmp_path):
    code = """
        import threading, torch
        queue, small, large = pq.Queue(), torch.zeros(4), torch.zeros(256, 256)
        shared, strided = pq.share(small), large[::2, ::2]

        def put(message):
            while True:
                queue.put(message)

        for message in small, small, [small, shared], [shared, strided]:
            threading.Thread(target=put, args=[message], daemon=True).start()
        print(len(queue.get_many(1)))
    """
    assert run_script(tmp_path, code) == "1\n"
