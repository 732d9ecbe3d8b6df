"""Starting and ending: Ctrl-C, forks, spawn, exits, and workers that nobody closes."""

import gc
import os
import signal
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import eventually
from distworker import Worker, WorkerDied

PRELUDE = """
import os, sys, threading, time
import numpy as np
from distworker import Executor, In, Out, Worker
def ready(): print("ready", flush=True)
def stuck(*_): ready(); time.sleep(600)
"""


@pytest.fixture
def run(script):
    return lambda *lines: script("\n".join([PRELUDE, *lines]))


WAITS = {
    "result": "with Worker(num_sub_workers=2, **SLOW) as w: w.submit(stuck).result()",
    "drain": "with Worker(num_sub_workers=2, **SLOW) as w: w.submit(stuck); w.drain()",
    "exit": "with Worker(num_sub_workers=2, **SLOW) as w: w.submit(stuck)",
    "no with": "w = Worker(num_sub_workers=2, **SLOW); w.submit(stuck).result()",
    "window": "w = Worker(num_sub_workers=1, window=1, **SLOW); w.submit(stuck); w.submit(int)",
    "arena": "w = Worker(num_sub_workers=1, arena_bytes=1 << 20, **SLOW)\n"
    "w.submit(stuck, w.array(100_000)); w.array(100_000)",
    "initializer": "Worker(num_sub_workers=1, initializer=stuck, init_timeout_ms=10**6).start()",
    "spawn": "with Worker(num_sub_workers=1, spawn=True, **SLOW) as w: w.submit(stuck)",
    "executor": "with Executor(2) as pool: pool.submit(stuck).result()",
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_ctrl_c_ends_a_wait_and_leaves_no_process(run, wait):
    program = run("SLOW = {'grace_ms': 600_000}", wait)
    program.interrupt()
    program.finish(-signal.SIGINT)
    assert program.errors.endswith("KeyboardInterrupt\n")


def test_the_worker_goes_on_after_a_caught_ctrl_c(run):
    program = run(
        "with Worker(num_sub_workers=2) as w:",
        "    try: future = w.submit(stuck); w.drain()",
        "    except KeyboardInterrupt: print(future.running()); w.cancel_all()",
        "    print(w.submit(abs, -3).result())",
    )
    program.interrupt()
    assert program.finish() == "True\n3\n"


def test_forks_go_through_pythons_hooks_beside_a_busy_thread(run):
    program = run(
        "forks = 0",
        "os.register_at_fork(after_in_child=lambda: globals().update(forks=forks + 1))",
        "def spin():",
        "    while True: __import__('json').dumps([1])",
        "threading.Thread(target=spin, daemon=True).start()",
        "def look(): return forks, threading.active_count()",
        "with Worker(num_sub_workers=2, max_tasks_per_child=1) as w:",
        "    print({w.submit(look).result() for _ in range(5)})",
    )
    # One fork for the template, and one for the child.
    assert program.finish() == "{(2, 1)}\n"


def test_output_is_written_once_and_not_lost(run):
    program = run(
        "print('before')",
        "with Worker(num_sub_workers=2) as w:",
        "    w.submit(print, 'task', worker_index=0).result()",
        "    w.submit(os._exit, 1, worker_index=0).exception()",
    )
    assert program.finish() == "before\ntask\n"


def test_a_fork_of_the_host_leaves_the_worker_alone(run):
    program = run(
        "import warnings; warnings.simplefilter('ignore')",
        "with Worker(num_sub_workers=1) as w:",
        "    a = w.array(1 << 16); a[:] = 1",
        "    future = w.submit(lambda x: (time.sleep(0.1), x * 2)[1], In(a))",
        "    if os.fork() == 0:",
        "        try: w.submit(int)",
        "        except RuntimeError as error: print('another process' in str(error))",
        "        del a; sys.exit()",
        "    os.wait(); print(future.result().sum() == 2 * a.sum() == 1 << 17)",
    )
    assert program.finish() == "True\nTrue\n"


@pytest.mark.parametrize("task", ["time.sleep, 600", "spin, on='thread'"])
def test_an_uncaught_exception_cancels_the_tasks(run, task):
    program = run(
        "def spin():",
        "    while True: time.sleep(0.001)",
        "w = Worker(num_sub_workers=1, grace_ms=50)",
        f"future = w.submit({task})",
        "while not future.running(): time.sleep(0.01)",
        "future.add_done_callback(int); raise KeyError",
    )
    program.finish(1)


@pytest.mark.parametrize("on", ["sub", "thread"])
def test_a_normal_exit_finishes_what_was_submitted(run, on):
    program = run(
        "w = Worker(num_sub_workers=1, grace_ms=20)",
        f"first = w.submit(time.sleep, 0.3, on={on!r})",
        "first.add_done_callback(lambda _: w.submit(print, 'done'))",
        "sys.exit(3)",
    )
    assert program.finish(3) == "done\n"


def test_the_exit_gives_up_what_can_never_end_and_says_so(run):
    program = run(
        "w = Worker(num_sub_workers=1, grace_ms=20)",
        "w.submit(print, 'never', after=w.event())",
        "w.submit(int, 'x')",
        "sys.exit(3)",
    )
    assert program.finish(3) == ""
    assert "events that nobody completed" in program.errors and "invalid literal" in program.errors


def test_under_a_limit_on_file_size_and_after_setuid(run):
    program = run(
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))",
        # As `setuid` does, this closes the process's files in /proc to its children.
        "import ctypes; ctypes.CDLL(None).prctl(4, 0)",
        "vars(os).pop('memfd_create', None)",
        "for spawn in False, True:",
        "    with Worker(num_sub_workers=1, spawn=spawn) as w:",
        "        print(w.submit(np.negative, np.ones(1 << 20)).result().sum())",
    )
    assert program.finish() == "-1048576.0\n" * 2


def test_a_small_limit_on_file_size_does_not_bound_what_forked_children_share(run):
    program = run(
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))",
        "with Worker(num_sub_workers=1) as w:",
        "    print(w.submit(np.add, np.ones(3 << 20), w.array(3 << 20)).result().sum())",
    )
    assert program.finish() == "3145728.0\n"


def resources():
    maps = Path("/proc/self/maps").read_text()
    return (
        len(os.listdir("/proc/self/fd")),
        len(os.listdir("/proc/self/task")),
        maps.count("memfd:"),
    )


@pytest.mark.parametrize("spawn", [False, True])
def test_a_dropped_worker_finishes_its_tasks_and_leaks_nothing(spawn):
    gc.collect()
    before = resources()
    future = Worker(num_sub_workers=1, spawn=spawn).submit(lambda: time.sleep(0.05) or os.getpid())
    future.add_done_callback(lambda _: None)
    failure = Worker(num_sub_workers=1).submit(int, "x")
    idle = Worker(num_sub_workers=1)
    idle.start()
    del idle
    assert isinstance(failure.exception(), ValueError)
    eventually(lambda: not Path(f"/proc/{future.result()}").exists())
    eventually(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))


def test_a_closed_worker_refuses_and_its_futures_stand():
    with Worker(num_sub_workers=1) as w:
        future = w.submit(list, "ab")
    w.close()
    for call in lambda: w.submit(int), lambda: w.array(1), w.drain, w.start:
        with pytest.raises(RuntimeError, match="closed"):
            call()
    assert future.result() == ["a", "b"]


def test_an_exception_in_the_block_cancels_the_tasks():
    with pytest.raises(KeyError), Worker(num_sub_workers=1, grace_ms=600_000) as w:
        future = w.submit(time.sleep, 600)
        raise KeyError
    assert future.cancelled()


def test_close_wakes_a_thread_that_waits():
    w = Worker(num_sub_workers=1)
    future = w.submit(time.sleep, 600)
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(future.result)
        eventually(waiter.running)
        w.close(cancel=True)
    assert isinstance(waiter.exception(), CancelledError)


@pytest.mark.parametrize("spawn", [False, True])
def test_a_failing_initializer_is_reported(spawn):
    w = Worker(num_sub_workers=2, initializer=int, initargs=["x"], spawn=spawn)
    with pytest.raises(WorkerDied, match="ValueError: invalid literal"), w:
        pass


def test_spawned_children_inherit_nothing_and_are_replaced(run):
    program = run(
        "import colorsys",
        "print('main runs once')",
        "def double(source, target): target[:] = 2 * source; return 'colorsys' in sys.modules",
        "with Worker(num_sub_workers=2, spawn=True) as w:",
        "    a, b = w.array(2), np.zeros(2); a[:] = 1, 2",
        "    print(type(w.submit(os._exit, 1, worker_index=0).exception()).__name__)",
        "    print(w.submit(double, In(a), Out(b), worker_index=0).result(), b)",
        "    print(len(w.submit(bytes, 10**6).result()), w.submit(lambda: sys.prefix).result() == sys.prefix)",
    )
    assert program.finish() == "main runs once\nWorkerDied\nFalse [2. 4.]\n1000000 True\n"


def test_a_worker_that_starts_during_an_import_can_run_that_modules_functions(run, tmp_path):
    (tmp_path / "pool.py").write_text(
        "from distworker import Worker\n"
        "def seven(): return 7\n"
        "w = Worker(num_sub_workers=1, initializer=int)\n"
        "w.start()\n"
    )
    program = run("import pool", "print(pool.w.submit(pool.seven).result(20))")
    assert program.finish() == "7\n"


def test_a_shutdown_that_does_not_wait_does_not_wait_for_callbacks(run):
    program = run(
        "lock, called, executor = threading.Lock(), threading.Event(), Executor(1)",
        "with lock:",
        "    future = executor.submit(time.sleep, 0.2)",
        "    future.add_done_callback(lambda _: (called.set(), lock.acquire(), ready()))",
        "    called.wait()",
        "    executor.shutdown(wait=False)",
    )
    assert program.finish() == "ready\n"
