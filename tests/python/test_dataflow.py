"""Futures as arguments, `map`, `await`, events, jobs and actors."""

import asyncio
import gc
import os
import signal
import threading
import time
from concurrent import futures
from concurrent.futures import CancelledError

import distworker
import numpy as np
import pytest
from conftest import eventually
from distworker import ActorDied, In, InOut, Out, TaskTimeout, Worker, WorkerDied

PLACES = pytest.mark.parametrize("on", ["sub", "thread"])


def echo(value):
    return value


@PLACES
@pytest.mark.parametrize("source", ["sub", "thread"])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_future_stands_for_its_result(w, source, on, is_known):
    gate = w.event()
    values = [None, 3, np.arange(50_000.0), {"a": [np.eye(2)]}]
    inputs = [w.submit(lambda i: values[i], i, on=source, after=gate) for i in range(4)]
    inputs.append(w.submit(lambda: distworker.context().rank, on=source, group_size=2, after=gate))
    if is_known:
        gate.set_result("open")
        [future.result() for future in inputs]
    whole = [w.submit(repr, future, on=on) for future in inputs]
    nested = w.submit(
        lambda items, named: repr((items, named)), [*inputs, gate], named=inputs[1], on=on
    )
    if not is_known:
        gate.set_result("open")
    assert [it.result() for it in whole] == [*map(repr, values), "[0, 1]"]
    assert nested.result() == repr(([*values, [0, 1], "open"], 3))


@PLACES
def test_a_failed_future_cancels_the_tasks_that_take_it(w, on):
    failing = w.submit(lambda: (time.sleep(0.02), 1 / 0), on=on)
    early = w.submit(echo, w.submit(echo, failing))
    with pytest.raises(ZeroDivisionError):
        w.drain()
    for follower in early, w.submit(echo, [failing]), w.submit(echo, failing, on="thread"):
        with pytest.raises(CancelledError, match="ZeroDivisionError"):
            follower.result()


def test_any_number_of_futures_and_those_of_another_worker(w):
    assert w.submit(sum, [w.submit(np.ones, 1) for _ in range(1500)]).result() == 1500
    with Worker() as other:
        assert w.submit(abs, other.submit(lambda: (time.sleep(0.02), -1)[1])).result() == 1
    with pytest.raises(TypeError, match="pass it as an argument"):
        future = w.submit(int)
        w.submit(lambda: future.result())


def test_results_that_nobody_holds_are_freed():
    with Worker(num_sub_workers=1, result_bytes=16 << 20) as w:
        for i in range(20):
            assert (
                w.submit(np.max, w.submit(np.negative, w.submit(np.full, 1 << 19, i))).result()
                == -i
            )
        gate = w.event()
        last = w.submit(np.ones, 1 << 18, after=gate)
        for _ in range(30):
            last = w.submit(np.negative, last)
        threading.Timer(0.1, gate.set_result, [None]).start()
        assert last.result()[0] == 1
        with pytest.raises(MemoryError, match="result_bytes"):
            w.submit(np.zeros, 4 << 20).result()


@pytest.mark.parametrize("chunksize", [1, 4])
def test_map(w, chunksize):
    assert list(w.map(pow, range(9), [2] * 7, chunksize=chunksize)) == [i * i for i in range(7)]
    assert list(w.map(int, ["11"], base=2, on="thread", chunksize=chunksize)) == [3]
    results = w.map(int, "1234x6y", chunksize=chunksize)
    assert [next(results) for _ in range(4)] == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="'x'"):
        next(results)
    with pytest.raises(TimeoutError):
        list(w.map(time.sleep, [0.2], timeout=0.01, chunksize=chunksize))


def test_await(w):
    async def main():
        assert await asyncio.gather(*(w.submit(pow, i, 2) for i in range(5))) == [0, 1, 4, 9, 16]
        failing = w.submit(lambda: (time.sleep(0.02), 1 / 0))
        with pytest.raises(CancelledError, match="ZeroDivisionError"):
            await w.submit(echo, failing)
        with pytest.raises(ZeroDivisionError):
            await failing
        gate = w.event()
        waiting = w.submit(int, after=gate)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(waiting, 0.01)
        assert waiting.cancelled()
        gate.set_result(None)

    asyncio.run(main())


def test_an_event_orders_its_arrays_and_can_fail(w):
    a = np.zeros(2)
    event = w.event(Out(a))
    total = w.submit(np.sum, In(a))
    a[:] = 2
    assert not total.done() and not event.should_stop()
    event.set_result("written")
    assert (total.result(), event.result()) == (4, "written")
    with pytest.raises(futures.InvalidStateError):
        event.set_result(None)

    event = w.event(Out(a))
    follower = w.submit(np.sum, In(a))
    event.set_exception(KeyError("lost"))
    with pytest.raises(KeyError):
        w.drain()
    assert follower.cancelled() and isinstance(w.event(timeout_ms=1).exception(), TaskTimeout)


def test_the_holder_of_an_event_is_told_to_stop(w):
    event, told = w.event(), threading.Event()
    event.on_stop(lambda _: told.set())
    w.cancel(event)
    assert told.wait(20) and event.should_stop() and not event.done()
    event.set_result(None)
    eventually(event.cancelled)


def test_close_gives_up_an_event_that_nobody_completes():
    with pytest.raises(distworker.Error, match="nobody completed"), Worker(grace_ms=20) as w:
        follower = w.submit(int, after=w.event())
    assert follower.cancelled()


@PLACES
def test_a_job_has_its_own_failures(w, on):
    a, job = w.array(1), w.job()
    job.submit(lambda _: (time.sleep(0.02), 1 / 0), Out(a), on=on)
    job.submit(int, "x", on=on)
    follower = job.submit(len, In(a))
    with w.job() as other:
        assert list(other.map(abs, [-1, -2])) == [1, 2]
    w.drain()
    assert follower.cancelled()
    with pytest.raises(ZeroDivisionError):
        job.wait()
    assert job.submit(len, In(a)).result() == 1
    job.wait()
    with pytest.raises(ValueError, match="'y'"), w.job() as job:
        job.submit(int, "x", on=on).exception()
        job.submit(int, "y", on=on)


def test_a_job_that_needs_a_failed_task_of_another_says_so(w):
    a, other, gate = w.array(1), w.job(), w.event()
    other.submit(lambda _: 1 / 0, Out(a), after=gate)
    with w.job() as job:
        assert job.submit(int, after=gate).cancel()
    with pytest.raises(CancelledError, match="ZeroDivisionError"), w.job() as job:
        job.submit(len, In(a))
        gate.set_result(None)


def test_a_job_is_cancelled_with_its_launches_and_events(w):
    total = w.array(1)
    with w.capture() as graph:
        w.submit(np.add, total, 1, out=total)
    job, gate = w.job(), w.event()
    outsider = w.submit(int, after=gate)
    job.launch(graph).result()
    members = [job.submit(time.sleep, 600), job.event(), job.launch(graph, after=gate)]
    with pytest.raises(TimeoutError):
        job.wait(0.01)
    job.cancel()
    with pytest.raises(CancelledError):
        job.wait()
    gate.set_result(None)
    assert all(it.cancelled() for it in members) and outsider.result() == 0 and total[0] == 1
    with pytest.raises(KeyError), w.job() as job:
        sleeper = job.submit(time.sleep, 600)
        raise KeyError
    assert sleeper.cancelled()


def test_threads_that_serve_requests_get_their_own_outcomes(w):
    def serve(number):
        data = np.zeros(4)
        try:
            with w.job() as job:
                job.submit(lambda x: np.add(x, 1 / (number % 3), out=x), InOut(data))
                total = job.submit(np.sum, In(data), on="thread")
        except ZeroDivisionError:
            return None
        return total.result()

    with futures.ThreadPoolExecutor(4) as clients:
        assert list(clients.map(serve, range(300))) == [None, 4, 2] * 100


class Counter:
    def __init__(self, start, path=None):
        self.total, self.path = start, path

    def add(self, amount, *, priority=1):
        self.total = self.total + amount * priority
        return self.total

    def pid(self):
        return os.getpid()

    def __del__(self):
        if self.path:
            self.path.touch()


@pytest.mark.parametrize("spawn", [False, True])
def test_an_actor_keeps_its_state_in_one_child(spawn):
    with Worker(num_sub_workers=2, spawn=spawn) as w:
        first, second = w.actor(Counter, np.ones(20_000)), w.actor(Counter, start=100)
        slow = w.submit(lambda: (time.sleep(0.05), 2)[1], on="thread")
        totals = [first.add(slow), first.add(np.ones(20_000)), first.add(1, priority=10)]
        assert [it.result()[0] for it in totals] == [3, 4, 14]
        assert {first.pid().result(), second.pid().result()} == {
            w.child_pid("sub", i) for i in (0, 1)
        }
        assert isinstance(second.add("text").exception(), TypeError)
        assert second.add(1).result() == 101
        with pytest.raises(AttributeError, match="subtract"):
            second.subtract(1)


def test_an_actors_arena_arrays_order_its_calls(w):
    class Filler:
        def __init__(self, target):
            self.target = target

        def fill(self):
            time.sleep(0.05)
            self.target[:] = 1

    shared = w.array(3)
    w.actor(Filler, shared).fill()
    assert w.submit(np.sum, In(shared), on="thread").result() == 3


def test_an_actor_whose_child_has_died_says_so(w):
    actor = w.actor(Counter, 0)
    crash = w.submit(os.kill, actor.pid(), signal.SIGKILL, worker_index=0)
    assert isinstance(crash.exception(), WorkerDied)
    for _ in range(2):
        with pytest.raises(ActorDied, match="its child has died"):
            actor.add(1).result()
    with pytest.raises(ValueError, match="has none"):
        w.actor(Counter, 0, on="chip")


def test_an_actors_object_is_deleted_after_its_last_call(w, tmp_path):
    with w.actor(Counter, 0, tmp_path / "ended") as actor:
        last = actor.add(1)
    with pytest.raises(RuntimeError, match="has ended"):
        actor.add(1)
    dropped = w.actor(Counter, 5, tmp_path / "dropped").add(1)
    gc.collect()
    assert (last.result(), dropped.result()) == (1, 6)
    eventually(lambda: len(list(tmp_path.iterdir())) == 2)
