"""`Executor` does what `ProcessPoolExecutor` does, and survives a crash."""

import asyncio
import multiprocessing
import os
import threading
import time
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
from conftest import eventually
from distworker import Executor


@pytest.fixture(params=[Executor, futures.ProcessPoolExecutor], ids=["ours", "standard"])
def pool(request):
    """The same cases hold for both."""
    return request.param


def clear(array):
    array[:] = 0
    return array


def remember(value):
    global remembered
    remembered = value


def report(number):
    remembered.put(number)


def test_submit_and_map(pool):
    with pool(2) as executor:
        assert executor.submit(dict, on=1, after=2, fn=3).result() == {"on": 1, "after": 2, "fn": 3}
        for size in 1, 7:
            squares = executor.map(pow, range(30), [2] * 20, chunksize=size)
            assert list(squares) == [i * i for i in range(20)]
        with pytest.raises(ValueError, match="chunksize"):
            executor.map(abs, [], chunksize=0)
        with pytest.raises(TimeoutError):
            list(executor.map(time.sleep, [0.2], timeout=0.01))


def test_arguments_are_copies(pool):
    ones = np.ones(100_000)
    with pool(1) as executor:
        assert not executor.submit(clear, ones).result().any()
    assert ones.all()


def test_failures_go_to_their_futures_only(pool):
    with pool(1) as executor:
        executor.submit(int, "never looked at")
        assert "invalid literal" in str(executor.submit(int, "x").exception().__cause__)
        assert isinstance(executor.submit(id, threading.Lock()).exception(), TypeError)
        assert isinstance(executor.submit(5).exception(), TypeError)


def test_shutdown(pool):
    executor = pool(1)
    sleeps = [executor.submit(time.sleep, 0.1) for _ in range(300)]
    eventually(lambda: sleeps[0].running() or sleeps[0].done())
    executor.shutdown(cancel_futures=True)
    assert sleeps[0].result(0) is None and sleeps[-1].cancelled()
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)


def test_shutdown_without_waiting(pool):
    executor = pool(1)
    executor.submit(time.sleep, 0.05)
    pid = executor.submit(os.getpid)
    executor.shutdown(wait=False)
    eventually(lambda: not os.path.exists(f"/proc/{pid.result()}"))


def test_the_initializer_can_pass_a_queue_on(pool):
    queue = multiprocessing.Queue()
    queue.put(-1)
    with pool(2, multiprocessing.get_context("fork"), remember, (queue,)) as executor:
        list(executor.map(report, range(5)))
    assert sorted(queue.get(timeout=20) for _ in range(6)) == list(range(-1, 5))


def test_a_failing_initializer_breaks_the_pool(pool):
    with pool(1, initializer=int, initargs=("x",)) as executor:
        assert isinstance(executor.submit(int).exception(), BrokenProcessPool)
        with pytest.raises(BrokenProcessPool):
            executor.submit(int)


def test_bad_settings(pool):
    for settings in {"max_workers": 0}, {"max_tasks_per_child": 0}:
        with pytest.raises(ValueError, match="must be"):
            pool(**settings)
    with pytest.raises(TypeError, match="callable"):
        pool(initializer=1)


def test_asyncio():
    async def main(executor):
        return await asyncio.get_running_loop().run_in_executor(executor, lambda: 6 * 7)

    with Executor() as executor:
        assert asyncio.run(main(executor)) == 42


def test_it_survives_a_crash():
    with Executor(2) as executor:
        calls = [executor.submit(os._exit if i % 10 == 5 else abs, i) for i in range(40)]
    for i, future in enumerate(calls):
        assert (
            isinstance(future.exception(), BrokenProcessPool)
            if i % 10 == 5
            else future.result() == i
        )


def test_kill_workers():
    with Executor(1) as executor:
        running, queued = (executor.submit(time.sleep, 600) for _ in range(2))
        eventually(running.running)
        executor.kill_workers()
    assert running.cancelled() and queued.cancelled()


def test_max_tasks_per_child():
    with Executor(1, max_tasks_per_child=2) as executor:
        assert len({executor.submit(os.getpid).result() for _ in range(6)}) == 3


def test_exit_waits_for_the_tasks(script):
    program = """
        import time, distworker
        pool = distworker.Executor(1)
        pool.submit(lambda: (time.sleep(2.2), print("done")))
    """
    assert script(program).finish() == "done\n"


def test_a_spawn_context_imports_the_main_module(script):
    program = """
        import multiprocessing, distworker
        class Box:
            pass
        def prepare(value):
            global state
            state = value
        def look():
            return state, __name__, Box()
        if __name__ == "__main__":
            with distworker.Executor(1, multiprocessing.get_context("spawn"), prepare, [5]) as pool:
                state, name, box = pool.submit(look).result()
            print(state, name, type(box) is Box)
    """
    assert script(program).finish() == "5 __mp_main__ True\n"


def test_a_main_module_without_a_guard_is_told_so(script):
    program = """
        import multiprocessing, distworker
        with distworker.Executor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(int).exception())
    """
    assert "if __name__" in script(program).finish()


@pytest.mark.full
def test_any_number_of_tasks_may_fail():
    with Executor(2) as executor:
        for _ in range(28):
            batch = [executor.submit(int, "x") for _ in range(10_000)]
            assert isinstance(batch[-1].exception(), ValueError)
