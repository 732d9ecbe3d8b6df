"""`Executor` does what `ProcessPoolExecutor` does, and survives a crash."""

import asyncio
import multiprocessing
import os
import sys
import threading
import time
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from conftest import eventually
from distworker import Executor


@pytest.fixture(
    params=[Executor, futures.ProcessPoolExecutor], ids=["ours", "standard"]
)
def pool(request):
    """The same cases hold for both."""
    return request.param


def clear(array):
    array[:] = 0
    return array


def remember(value):
    global remembered
    remembered = value


remembered = None


def report(number):
    remembered.put(number)


def test_submit_and_map(pool):
    with pool(2) as executor:
        assert executor.submit(dict, on=1, after=2, fn=3).result() == {
            "on": 1,
            "after": 2,
            "fn": 3,
        }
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
    with pytest.raises(ValueError, match="'fork'"):
        pool(1, multiprocessing.get_context("fork"), max_tasks_per_child=1)
    with pytest.raises(TypeError, match="callable"):
        pool(initializer=1)


def test_asyncio():
    async def main(executor):
        return await asyncio.get_running_loop().run_in_executor(executor, lambda: 6 * 7)

    with Executor() as executor:
        assert asyncio.run(main(executor)) == 42


def test_it_survives_a_crash():
    with Executor(2) as executor:
        calls = [
            executor.submit(os._exit if i % 10 == 5 else abs, i) for i in range(40)
        ]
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
        if __name__ == "__main__":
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


METHODS = pytest.mark.parametrize("method", ["fork", "spawn"])


def send(connection):
    connection.send("hello")
    ours, theirs = multiprocessing.Pipe()
    ours.send("back")
    return theirs


def test_pipes_go_both_ways(pool):
    with pool(1) as executor:
        executor.submit(int).result()
        ours, theirs = multiprocessing.Pipe()
        returned = executor.submit(send, theirs).result()
        assert ours.poll(20) and ours.recv() == "hello" and returned.recv() == "back"


class Unloadable:
    def __reduce__(self):
        return sys.exit, (1,)


def test_a_pickle_that_cannot_be_loaded_fails_only_its_future():
    with Executor(1) as executor:
        for future in executor.submit(id, Unloadable()), executor.submit(Unloadable):
            with pytest.raises(BrokenProcessPool, match="could not be unpickled"):
                future.result()
        assert executor.submit(abs, -1).result() == 1


@METHODS
def test_a_child_is_a_process_of_multiprocessing(script, method):
    program = f"""
        import atexit, multiprocessing as mp, os, threading, time, distworker
        from concurrent.futures import ProcessPoolExecutor
        def keep(*things):
            global kept
            kept = things
        def use(shared):
            queue, value, pipe = kept
            queue.put(1), pipe.send(2)
            value.value, shared["key"] = 3, 4
            me, parent = mp.current_process(), mp.parent_process()
            threading.Thread(target=lambda: (time.sleep(0.1), pipe.send("thread"))).start()
            return me.name.split("-")[0], me.pid == os.getpid(), parent.pid, parent.is_alive(), mp.get_start_method()
        def run(pool, context):
            queue, value, (ours, theirs) = context.Queue(), context.Value("i"), context.Pipe()
            with context.Manager() as manager, pool(1, context, keep, (queue, value, theirs)) as executor:
                shared = manager.dict()
                seen = executor.submit(use, shared).result(), dict(shared)
            return *seen, queue.get(timeout=20), ours.recv(), value.value, ours.poll(20) and ours.recv()
        if __name__ == "__main__":
            atexit.register(print, "host")
            context = mp.get_context("{method}")
            ours, standard = run(distworker.Executor, context), run(ProcessPoolExecutor, context)
            print(ours == standard or (ours, standard), flush=True)
            with distworker.Executor(1, context) as executor:
                executor.submit(lambda: atexit.register(print, "child") and None)
    """
    assert script(program).finish() == "True\nchild\nhost\n"


def test_the_default_start_method_counts(script):
    program = """
        import multiprocessing, distworker
        def look():
            return __name__
        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            print(distworker.Executor(1).submit(look).result())
    """
    assert script(program).finish() == "__mp_main__\n"


def test_pending_work_ends_before_exit_handlers_and_in_a_child_of_multiprocessing(
    script,
):
    program = """
        import atexit, multiprocessing, time, distworker
        def leave_work(text):
            global pool
            pool = distworker.Executor(1, multiprocessing.get_context("fork"))
            pool.submit(lambda: (time.sleep(0.2), print(text)))
        def submit_late():
            try:
                pool.submit(int)
            except RuntimeError as error:
                print(error)
        child = multiprocessing.get_context("fork").Process(target=leave_work, args=["child"])
        child.start(), child.join()
        leave_work("host")
        atexit.register(submit_late)
    """
    late = "cannot schedule new futures after interpreter shutdown"
    assert script(program).finish() == f"child\nhost\n{late}\n"


def test_ctrl_c_ends_a_child_that_waits_for_its_thread(script):
    program = """
        import threading, time, distworker
        def linger():
            threading.Thread(target=time.sleep, args=[600]).start()
        if __name__ == "__main__":
            try:
                with distworker.Executor(1) as pool:
                    pool.submit(linger).result()
                    print("ready", flush=True)
            except KeyboardInterrupt:
                print("interrupted")
    """
    running = script(program)
    running.interrupt()
    assert running.finish() == "interrupted\n"


def test_a_cancel_kills_no_child_and_holds_nothing_up():
    with Executor(1) as executor:
        pid = executor.submit(os.getpid).result()
        for _ in range(2000):
            executor.submit(int).cancel()
        assert executor.submit(os.getpid).result() == pid
        running, queued = (executor.submit(time.sleep, 600) for _ in range(2))
        eventually(running.running)
        assert not running.cancel() and queued.cancel()
        assert futures.wait([queued], 20).done == {queued}
        executor.kill_workers()


def snapshots(pid="self"):
    """How many descriptors and mappings of large arguments the process has."""
    names = Path(f"/proc/{pid}/maps").read_text().splitlines()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            names.append(os.readlink(path))
    return sum("distworker argument" in name for name in names)


def bump(array, is_kept=False):
    global remembered
    before = array.sum()
    array[1000] += 1
    remembered = array if is_kept else remembered
    return before


def test_tasks_share_a_large_argument_only_while_its_bytes_are_the_same():
    gate = multiprocessing.Event()
    array = np.zeros(1_200_001)
    with Executor(1, initializer=remember, initargs=[gate]) as executor:
        pid = executor.submit(os.getpid).result()
        executor.submit(wait_for_remembered)
        sums = [
            executor.submit(function, array)
            for function in (np.sum, np.sum, bump, np.sum)
        ]
        sums += [executor.submit(bump, array, True), executor.submit(np.sum, array)]
        assert snapshots() == 2, "one descriptor and one mapping"
        array[-1] = 5
        sums.append(executor.submit(np.sum, array))
        array[-1] = 6
        gate.set()
        assert [it.result() for it in sums] == [0, 0, 0, 0, 0, 0, 5]
        eventually(lambda: snapshots() == 0 and snapshots(pid) == 1)
        assert executor.submit(sum_remembered).result() == 1


def wait_for_remembered():
    remembered.wait(20)


def sum_remembered():
    return remembered.sum()


def test_any_number_of_large_arguments_may_wait():
    gate = multiprocessing.Event()
    with Executor(1, initializer=remember, initargs=[gate]) as executor:
        executor.submit(wait_for_remembered)
        firsts = [executor.submit(np.max, np.full(1 << 20, i, "u1")) for i in range(70)]
        assert snapshots() <= 128
        gate.set()
        assert [it.result() for it in firsts] == list(range(70))


@pytest.mark.skipif(os.getuid() != 0, reason="only root can change its user")
def test_large_arguments_reach_a_child_that_has_changed_its_user():
    with Executor(
        1, multiprocessing.get_context("fork"), os.setuid, [65534]
    ) as executor:
        assert executor.submit(len, np.zeros(300_000)).result() == 300_000


@pytest.mark.full
def test_any_number_of_tasks_may_fail():
    with Executor(2) as executor:
        for _ in range(28):
            batch = [executor.submit(int, "x") for _ in range(10_000)]
            assert isinstance(batch[-1].exception(), ValueError)


@pytest.mark.parametrize("method", ["fork", "spawn", "spawn with no file"])
def test_a_lambda_sees_the_globals_that_its_child_has_set(script, method):
    program = f"""
        import multiprocessing
        from distworker import Executor
        MODEL, CACHE, ITEMS = None, {{}}, []
        def fill():
            CACHE["size"] = len(ITEMS)
        def load():
            global MODEL, EXTRA
            MODEL, EXTRA = "loaded", "extra"
            fill()
        if __name__ == "__main__":
            if "no file" in {method!r}:
                del __file__
            with Executor(1, multiprocessing.get_context({method.split()[0]!r}), load) as pool:
                print(*pool.submit(lambda: (MODEL, EXTRA, CACHE)).result())
                def late():
                    return MODEL, ITEMS, step
                for step in 1, 2:
                    ITEMS.append(step)
                    print(*pool.submit(late).result())
                    MODEL = "newer"
    """
    assert script(program).finish() == "loaded extra {'size': 0}\nloaded [1] 1\nnewer [1, 2] 2\n"


@pytest.mark.full
def test_any_number_of_tasks_may_fail_unseen():
    """The engine remembers 262,144 failures that nobody has been told of."""
    with Executor(1) as pool, futures.ThreadPoolExecutor(1) as other:
        blocker = pool.submit(time.sleep, 600)
        for _ in range(270):
            # Another thread than the submitter settles some of them.
            pending = [pool.submit(int) for _ in range(1000)]
            for future in reversed(pending):
                future.cancel()
            other.submit(pending[-1].done).result()
        pool._worker.cancel(blocker)
        failed = [pool.submit(int, "x") for _ in range(1000)]
        assert pool.submit(int, "3").result() == 3
        assert all(type(it.exception()) is ValueError for it in failed)
