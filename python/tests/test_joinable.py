"""`JoinableQueue.join` raises if a task has died with its reader, and only then."""

import os
import random
import signal
import threading
import time

import pytest
from common import PATIENCE, finish, kill, start

import pickling_queue as pq

#: Longer than `join` goes without looking for the dead.
A_WHILE = 0.5


def work(jobs):
    while (job := jobs.get()) is not None:
        if job == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        jobs.task_done()
    jobs.task_done()


@pytest.mark.parametrize("take", [pq.Queue.get, pq.Queue.get_many])
def test_a_reader_that_ends_with_tasks_makes_join_raise_until_they_are_answered_for(take):
    (jobs := pq.JoinableQueue()).put_many([1, 2][: 1 + (take is pq.Queue.get_many)])
    count = jobs.qsize()
    finish(reader := start(take, jobs))
    for left in range(count, 0, -1):
        with pytest.raises(pq.WorkerDied, match=f"{left} task") as caught:
            jobs.join()
        assert caught.value.pid == reader.pid
        jobs.task_done()
    jobs.join()


def test_a_death_is_noticed_by_a_join_that_waits_beside_idle_readers():
    jobs = pq.JoinableQueue()
    workers = [start(work, jobs) for _ in range(3)]
    for _ in range(2):
        jobs.put("die")
        with pytest.raises(pq.WorkerDied):
            jobs.join()
        jobs.task_done()
    jobs.put(None), jobs.join()
    for worker in workers:
        worker.join(PATIENCE)


def test_join_waits_for_the_living_whatever_idle_readers_have_died():
    jobs = pq.JoinableQueue()
    jobs.put(1)
    idle = start(work, jobs)
    jobs.join()
    kill(idle)
    jobs.put(2), jobs.get()
    threading.Timer(A_WHILE, jobs.task_done).start()
    jobs.join()


def test_tasks_that_are_finished_by_another_process_are_not_lost():
    jobs, taken = pq.JoinableQueue(), pq.Queue()
    jobs.put_many([1, 2])
    reader = start(lambda: (taken.put(jobs.get_many()), signal.pause()))
    taken.get(), jobs.task_done()
    kill(reader)
    threading.Timer(A_WHILE, jobs.task_done).start()
    jobs.join()


def test_a_kill_at_any_moment_leaves_join_able_to_end():
    chance, jobs = random.Random(0), pq.JoinableQueue()
    for _ in range(10):
        jobs.put_many([*range(3000), None])
        victim = start(work, jobs)
        time.sleep(chance.random() / 50)
        victim.kill(), victim.join()
        for _ in jobs.get_many(4000) if jobs.qsize() else ():
            jobs.task_done()
        try:
            jobs.join()
        except pq.WorkerDied as error:
            assert error.pid == victim.pid and "1 task" in str(error)
            jobs.task_done(), jobs.join()


def test_a_join_that_sleeps_before_any_reader_has_come_notices_a_death_and_an_end():
    jobs = pq.JoinableQueue()
    jobs.put("die")
    reader = start(lambda: (time.sleep(0.2), work(jobs)))
    with pytest.raises(pq.WorkerDied):
        jobs.join()
    reader.join(), jobs.task_done(), jobs.put("never read")
    threading.Timer(0.1, jobs.task_done).start()
    jobs.join()
