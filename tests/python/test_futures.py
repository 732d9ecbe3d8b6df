"""The futures work wherever those of `concurrent.futures` do, and waiting holds nobody up."""

import asyncio
import gc
import signal
import threading
import time
import weakref
from concurrent import futures

import numpy as np
import pytest
from conftest import eventually
from distworker import In, Out, Worker


@pytest.fixture
def gate(w):
    """The future of a task that ends at `gate.open()`."""
    event = threading.Event()
    future = w.submit(event.wait, on="thread")
    future.open = event.set
    yield future
    event.set()


def test_the_states(w, gate):
    waiting = w.submit(abs, -1, after=gate)
    assert isinstance(waiting, futures.Future)
    eventually(gate.running)
    assert not (waiting.running() or waiting.done() or waiting.cancelled())
    assert "pending" in repr(waiting)
    for wait in waiting.result, waiting.exception, w.drain:
        for timeout in 0, 0.01:
            with pytest.raises(TimeoutError):
                wait(timeout)
    gate.open()
    eventually(waiting.done)
    assert (waiting.result(0), waiting.exception(), waiting.cancel()) == (1, None, False)


def test_a_cancelled_task_never_runs(w, tmp_path):
    queued = [w.submit((tmp_path / str(i)).touch) for i in range(500)]
    cancelled = {i for i in range(500)[::-2] if queued[i].cancel()}
    w.drain()
    assert {int(path.name) for path in tmp_path.iterdir()} == set(range(500)) - cancelled
    assert {i for i, future in enumerate(queued) if future.cancelled()} == cancelled


def test_wait_and_as_completed(w, gate):
    late, failing, dropped = (w.submit(int, text, after=gate) for text in "1x3")
    early = w.submit(int, "0")
    everything = [late, failing, dropped, early]
    assert futures.wait(everything, return_when=futures.FIRST_COMPLETED).done == {early}
    assert dropped.cancel()
    assert futures.wait(everything, timeout=0).done == {early, dropped}
    gate.open()
    assert failing in futures.wait(everything, return_when=futures.FIRST_EXCEPTION).done
    assert set(futures.as_completed(everything)) == set(everything)
    assert isinstance(failing.exception(), ValueError)


def test_callbacks_run_once_and_before_close_returns():
    seen = []
    with Worker(num_sub_workers=2) as w:
        w.submit(time.sleep, 0.02).add_done_callback(lambda _: 1 / 0)
        for i in range(2000):
            w.submit(abs, i).add_done_callback(lambda future: seen.append(future.result()))
    assert sorted(seen) == list(range(2000))
    assert "dw-notifier" not in [thread.name for thread in threading.enumerate()]


def test_a_callback_runs_while_the_caller_is_away(w):
    called = threading.Event()
    w.submit(time.sleep, 0.02).add_done_callback(lambda _: called.set())
    assert called.wait(20)


def test_asyncio(w):
    async def main():
        return await asyncio.gather(*(asyncio.wrap_future(w.submit(pow, i, 2)) for i in range(9)))

    assert asyncio.run(main()) == [i * i for i in range(9)]


@pytest.mark.parametrize("wait", ["result", "drain", "window", "close"])
def test_waiting_releases_the_gil(wait):
    event = threading.Event()
    with Worker(window=1) as w:
        future = w.submit(event.wait)
        threading.Timer(0.05, event.set).start()
        calls = {"result": future.result, "window": lambda: w.submit(int)}
        calls.get(wait, getattr(w, wait, None))()
        assert future.done()


def test_many_threads_submit_and_wait():
    def client(w, number):
        total = w.array(1, int)
        for i in range(300):
            future = w.submit(np.add, total, number, out=total, on="sub" if i % 3 else "thread")
            if i % 50 == 0:
                w.drain() if number % 2 else futures.wait([future])
        return int(future.result()[0])

    with Worker(num_sub_workers=2, window=16) as w, futures.ThreadPoolExecutor(6) as clients:
        assert list(clients.map(client, [w] * 6, range(6))) == [300 * n for n in range(6)]


def test_a_drain_beside_later_tasks_reports_a_failure_once_and_forgets_it():
    early, late, seen = threading.Event(), threading.Event(), []
    with Worker(num_threads=2) as w:
        a = w.array(1)
        w.submit(lambda _: 1 / 0, Out(a))
        w.submit(early.wait)

        def submit_more(*_):
            seen.append(w.submit(late.wait))
            early.set()

        # Signal handlers run between the slices of a wait, so this task comes after its start.
        former = signal.signal(signal.SIGUSR1, submit_more)
        threading.Timer(0.3, signal.raise_signal, [signal.SIGUSR1]).start()
        try:
            with pytest.raises(ZeroDivisionError):
                w.drain(30)
            assert not seen[0].done() and w.submit(len, In(a)).result() == 1
        finally:
            late.set()
            signal.signal(signal.SIGUSR1, former)
        w.drain()


def test_of_several_drains_at_once_one_reports_a_failure():
    with Worker() as w, futures.ThreadPoolExecutor(4) as clients:
        for _ in range(200):
            w.submit(lambda: (time.sleep(0.001), 1 / 0))
            errors = [it.exception() for it in [clients.submit(w.drain) for _ in range(4)]]
            assert [type(it) for it in errors if it] == [ZeroDivisionError]


def test_nothing_is_kept_after_a_task(w):
    class Thing:
        pass

    argument, thing = np.zeros(3), Thing()
    future = w.submit(lambda *_: Thing(), In(argument), thing, on="thread")
    future.result().cycle = future
    w.submit(len, In(argument)).result()
    references = [weakref.ref(it) for it in (argument, thing, future, future.result())]
    del argument, thing, future
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
