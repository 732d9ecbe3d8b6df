"""Functions, values, exceptions and the options of a task."""

import dataclasses
import functools
import gc
import json
import logging
import os
import random
import signal
import struct
import subprocess
import threading
import time
import traceback
import weakref
from concurrent.futures import CancelledError

import distworker
import numpy as np
import pytest
from conftest import eventually
from distworker import (
    In,
    InOut,
    Out,
    TaskFailed,
    TaskTimeout,
    Worker,
    WorkerDied,
    _tree,
)

PLACES = pytest.mark.parametrize("on", ["sub", "thread"])


def echo(value):
    return value


def throw(error):
    raise error


def until_stopped():
    eventually(distworker.should_stop)


VALUES = [None, True, -(2**63), 2**63, -0.0, 1j, "é\0", "\ud800", b"", (1, ("a", (2.5,))), {1: [2]}]
VALUES += [
    np.True_,
    np.uint64(2**64 - 1),
    (np.float16(0.1), np.complex64(1j)),
    np.longdouble(1) / 3,
]
VALUES += [np.float64("nan"), np.datetime64("2001-02-03"), [np.int8(-3)], ("x" * 4096,) * 16]
VALUES += ["x" * size for size in (102, 103, 104, 4097, 70_000)] + [bytes(range(256)) * 40_000]


def test_values_come_back_as_they_went(w):
    for value in VALUES:
        for future in w.submit(echo, value), w.submit(echo, value=value):
            assert repr(future.result()) == repr(value)


def test_arguments_that_share_an_object_still_do(w):
    shared = []
    assert w.submit(lambda a, b: a is b, shared, shared).result()


def test_each_task_sees_its_closure_as_it_was_at_submit(w):
    number, items = 0, []

    def look():
        return number

    def count():
        return len(items)

    futures = []
    for number in range(300):
        items.append(number)
        futures += [w.submit(look), w.submit(count), w.submit(lambda n=number: -n)]
    assert [f.result() for f in futures] == [x for n in range(300) for x in (n, n + 1, -n)]


def test_any_callable(w):
    @dataclasses.dataclass
    class Adder:
        step: int

        def __call__(self, x):
            return Adder(x + self.step)

    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert w.submit(Adder(1), 2).result() == w.submit(Adder, 3).result() == Adder(3)
    assert w.submit(functools.partial(pow, 2), 5).result() == 32
    assert w.submit("a-b".split, "-").result() == ["a", "b"]
    assert w.submit(fibonacci, 10).result() == 55
    assert w.submit(lambda: lambda x: x + 1).result()(1) == 2


def test_a_registered_closure_is_inherited():
    lock, w = threading.Lock(), Worker(num_sub_workers=1)
    is_locked = w.register(lambda: lock.locked())
    with w:
        assert w.submit(is_locked).result() is False
        with pytest.raises(TypeError, match="cannot pickle"):
            w.submit(lambda: lock.locked())


def test_functions_of_the_main_module(script):
    program = """
        from distworker import Worker
        state = "host"
        class Point:
            def state(self): return state
        def prepare():
            global state
            state = "child"
        def early(): return state, Point()
        with Worker(num_sub_workers=1, initializer=prepare) as w:
            word, point = w.submit(early).result()
            print(word, type(point) is Point, w.submit(point.state).result())
            def early(): return state
            for state in "ab":
                print(w.submit(early).result())
    """
    assert script(program).finish() == "child True child\na\nb\n"


@PLACES
def test_an_exception_arrives_with_its_traceback(w, on):
    def faulty():
        raise FileNotFoundError(2, "gone", "name")

    error = w.submit(faulty, on=on).exception()
    assert (type(error), error.errno, error.filename) == (FileNotFoundError, 2, "name")
    assert "in faulty" in "".join(traceback.format_exception(error))


class Holder(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code, self.lock = code, threading.Lock()


def test_exceptions_that_cannot_be_pickled():
    class Local(KeyError):
        lock = threading.Lock()

    def unknown():
        raise type("Unknown", (OSError,), {"lock": threading.Lock()})("strange")

    w = Worker(num_sub_workers=1)
    local = w.register(lambda: throw(Local("key")))
    with w:
        error = w.submit(lambda: throw(Holder(7, "why"))).exception()
        assert (type(error), str(error), error.code) == (Holder, "7: why", 7)
        assert "in throw" in str(error.__cause__)
        error = w.submit(lambda: throw(ValueError(threading.Lock(), 3))).exception()
        assert type(error) is ValueError and "lock" in error.args[0] and error.args[1] == 3
        assert type(w.submit(local).exception()) is Local
        error = w.submit(unknown).exception()
        assert isinstance(error, OSError) and repr(error) == "Unknown('strange')"


def test_an_exception_class_made_after_the_fork(w):
    class Late(Exception):
        pass

    assert type(w.submit(lambda: throw(Late())).exception()) is Late


def test_exit_and_a_bad_result_fail_only_the_task(w):
    assert w.submit(throw, SystemExit(3)).exception().code == 3
    assert "cannot pickle" in str(w.submit(threading.Lock).exception())
    assert w.counters().respawned == 0


def test_drain_raises_the_first_failure_and_dependants_are_cancelled(w):
    a = w.array(1)
    w.submit(lambda _: (time.sleep(0.05), 1 / 0), Out(a))
    w.submit(throw, KeyError())
    dependant, other = w.submit(echo, In(a)), w.submit(echo, 5)
    with pytest.raises(ZeroDivisionError):
        w.drain()
    with pytest.raises(CancelledError, match="ZeroDivisionError"):
        dependant.result()
    assert dependant.cancelled() and other.result() == 5
    assert w.submit(len, In(a)).result() == 1
    w.drain()


def test_close_raises_only_a_failure_that_nobody_has_seen():
    with pytest.raises(KeyError), Worker(num_sub_workers=1) as w:
        w.submit(throw, ValueError()).exception()
        w.submit(throw, KeyError())


def test_a_crash_fails_one_task(w):
    crash = w.submit(signal.raise_signal, signal.SIGKILL)
    others = [w.submit(echo, i) for i in range(100)]
    with pytest.raises(WorkerDied, match="raise_signal.*SIGKILL"):
        crash.result()
    assert [future.result() for future in others] == list(range(100))


def test_timeouts_and_cancels(w):
    late = w.submit(time.sleep, 60, timeout_ms=20).exception()
    assert isinstance(late, TaskTimeout) and not isinstance(late, TimeoutError)
    for future in w.submit(time.sleep, 60), w.submit(until_stopped, on="thread"):
        eventually(future.running)
        assert not future.cancel()
        w.cancel(future)
        with pytest.raises(CancelledError):
            future.result()


@PLACES
def test_retries(w, on, tmp_path):
    def flaky():
        if not any(tmp_path.iterdir()):
            (tmp_path / "tried").touch()
            raise OSError
        return "done"

    assert w.submit(flaky, on=on, max_retries=2).result() == "done"
    assert w.counters().retried == 1


@PLACES
def test_a_group_gives_a_result_for_each_member(w, on):
    def member(shared):
        here = distworker.context()
        shared[here.rank] = 1
        eventually(shared.all)
        return here.on, here.rank, [here.group_size]

    assert w.submit(member, w.array(2), on=on, group_size=2).result() == [
        (on, 0, [2]),
        (on, 1, [2]),
    ]
    failing = w.submit(lambda: 1 / distworker.context().rank, on=on, group_size=2)
    assert isinstance(failing.exception(), ZeroDivisionError)


def test_chips():
    with Worker(device_ids=[4, 7]) as w:
        assert w.submit(distworker.context, on="chip", worker_index=1).result().device_id == 7
        assert w.submit(os.getpid, on="chip", worker_index=0).result() == w.child_pid("chip", 0)
    seen = []
    with Worker(level=2, device_ids=[3], initializer=seen.append, initargs=["start"]) as w:
        w.submit(lambda: seen.append(distworker.context().device_id), on="chip")
    assert seen == ["start", 3]


def test_priority():
    with Worker(num_threads=1) as w:
        order, gate = [], threading.Event()
        eventually(w.submit(gate.wait).running)
        for priority in 1, -1, 5:
            w.submit(order.append, priority, priority=priority)
        gate.set()
    assert order == [5, 1, -1]


def test_a_thread_keeps_its_locals_until_the_worker_closes():
    local = threading.local()
    with Worker(num_threads=1) as w:
        w.submit(setattr, local, "value", set()).result()
        reference = weakref.ref(w.submit(getattr, local, "value").result())
        assert reference() is not None
    assert reference() is None


def test_thread_tasks_nest():
    with Worker(num_threads=1, window=2) as w:

        def fibonacci(n):
            futures = [w.submit(fibonacci, n - step) for step in (1, 2) if n >= 2]
            return sum(future.result() for future in futures) if futures else n

        assert w.submit(fibonacci, 10).result() == 55
        assert "its own tasks" in str(w.submit(w.close).exception())


def test_a_task_can_have_a_worker_but_cannot_use_its_own():
    def inner():
        with Worker(num_sub_workers=1) as own:
            return own.submit(abs, -4).result()

    w = Worker(num_sub_workers=1)
    misuse = w.register(lambda: w.submit(abs, 1))
    with w:
        assert w.submit(inner).result() == 4
        assert "another process" in str(w.submit(misuse).exception())


def test_children_do_not_repeat_random_numbers():
    random.seed(1), np.random.seed(1)
    with Worker(num_sub_workers=2, max_tasks_per_child=1) as w:
        draws = [w.submit(lambda: (random.random(), np.random.rand())) for _ in range(6)]
    assert len({number for future in draws for number in future.result()}) == 12


@pytest.mark.parametrize("draw", [random.random, random.gauss, np.random.rand])
def test_a_modules_own_generator_is_not_copied(w, draw):
    draws = [w.submit(function) for function in [draw, lambda: draw() + 1] * 4]
    assert len({future.result() for future in draws}) == 8


@pytest.mark.parametrize("spawn", [False, True])
def test_a_native_function(tmp_path, spawn):
    source = """
        #include <distworker/distworker.h>
        int32_t add(const DistCall *call) {
            if (!call->params) return dist_call_fail(call, "no step");
            *(double *)call->args[0].ptr += *(const double *)call->params;
            return 0;
        }
    """
    command = ["cc", "-shared", "-fPIC", f"-I{_tree.PREFIX}/include", "-o", tmp_path / "add.so"]
    subprocess.run(
        [*command, "-xc", "-", "-xnone", _tree.LIBRARY], input=source, text=True, check=True
    )
    w, a = Worker(num_sub_workers=1, spawn=spawn), np.zeros(1)
    add = w.load(tmp_path / "add.so", "add")
    with w:
        w.submit(add, InOut(a), struct.pack("d", 2))
        assert w.submit(add, a, struct.pack("d", 3), on="thread").result() is None
        assert a[0] == 5
        with pytest.raises(TaskFailed, match="no step"):
            w.submit(add, a).result()
        with pytest.raises(TypeError, match="native function"):
            w.submit(add, 1.5)


@PLACES
def test_a_captured_graph_runs_at_each_launch(w, on):
    def step(total, amount):
        total += 10 // int(amount[0])

    amount, total = w.array(1), np.zeros(1)
    with w.capture() as graph:
        first = w.submit(step, InOut(total), In(amount), on=on)
        w.submit(np.multiply, total, 2, out=total, after=first)
    w.drain()
    assert total[0] == 0
    with pytest.raises(RuntimeError, match="captured"):
        first.result()
    amount[0] = 5
    graph.launch()
    assert graph.launch().result() is None and total[0] == 12
    amount[0] = 0
    launch = graph.launch()
    del graph, amount
    assert isinstance(launch.exception(), ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        w.drain()
    del launch, first
    gc.collect()
    assert w.counters().arena_in_use == 0


@PLACES
def test_a_launch_reports_no_exception_that_a_retry_has_made_good(w, on, tmp_path):
    def fail_once(path):
        if not path.exists():
            path.touch()
            raise KeyError

    with w.capture() as graph:
        first = w.submit(fail_once, tmp_path / "tried", on=on, max_retries=1)
        w.submit(divmod, 1, 0, after=first)
    assert isinstance(graph.launch().exception(), ZeroDivisionError)


def test_a_trace_has_the_names_of_the_functions(w, tmp_path):
    a = w.array(1)
    with w.trace(tmp_path / "t.json", tmp_path / "t.dot", tmp_path / "t.txt"):
        w.submit(echo, Out(a))
        w.submit(len, In(a), on="thread")
    names = {
        event.get("name") for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    }
    assert {"echo", "len"} <= names
    assert "->" in (tmp_path / "t.dot").read_text() and "echo" in (tmp_path / "t.txt").read_text()
    with pytest.raises(ValueError, match="json"), w.trace("t.png"):
        pass


def test_a_stall_is_logged(caplog):
    with caplog.at_level(logging.WARNING), Worker(num_sub_workers=1, stall_ms=20) as w:
        future = w.submit(time.sleep, 60)
        eventually(lambda: "sleep" in caplog.text)
        assert "sleep" in w.dump()
        w.cancel(future)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"on": "gpu"}, ValueError, "`on`"),
        ({"on": "chip"}, ValueError, "chip"),
        ({"worker_index": 2}, ValueError, "worker_index"),
        ({"worker_index": -1}, ValueError, "negative"),
        ({"group_size": 3}, ValueError, "group"),
        ({"priority": 2**40}, ValueError, "32 bits"),
        ({"timeout_ms": 0.5}, TypeError, "integer"),
        ({"max_retries": 2**32}, ValueError, "max_retries"),
        ({"options": {}}, TypeError, "reserved"),
        ({"after": [3]}, TypeError, "not a future"),
    ],
)
def test_bad_options_are_refused(w, options, error, words):
    with pytest.raises(error, match=words):
        w.submit(echo, 1, **options)
    assert w.counters().submitted == 0


@pytest.mark.parametrize(
    ("config", "error", "words"),
    [
        ({"level": 9}, ValueError, "level"),
        ({"num_sub_workers": -1}, ValueError, "num_sub_workers"),
        ({"num_threads": "2"}, TypeError, "num_threads"),
        ({"device_ids": [1, 1]}, ValueError, "twice"),
        ({"device_ids": [1], "num_devices": 2}, ValueError, "num_devices"),
        ({"platform": "abacus"}, ValueError, "abacus"),
        ({"window": 2**21}, ValueError, "window"),
    ],
)
def test_bad_settings_are_refused(config, error, words):
    with pytest.raises(error, match=words):
        Worker(**config)


def test_a_closure_that_rebinds_a_variable_starts_from_its_value_at_submit(w):
    count = 0

    def bump():
        nonlocal count
        count += 1
        return count

    assert [w.submit(bump).result() for _ in range(5)] == [1, 2, 3, 4, 5]


def test_a_failure_does_not_poison_a_later_array_at_the_same_address(w):
    with pytest.raises(IndexError):
        w.submit(lambda x: x[100], np.ones(100)).result()
    assert [w.submit(np.sum, np.ones(100)).result() for _ in range(20)] == [100] * 20
