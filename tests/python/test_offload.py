"""Arrays that follow tasks onto devices, and tasks that finish later."""

import ctypes
import os
import signal
import threading
import time

import distworker
import numpy as np
import pytest
from distworker import (
    Commute,
    In,
    InOut,
    OnDevice,
    Out,
    Reduce,
    Sliced,
    TaskFailed,
    TaskTimeout,
    Worker,
    WorkerDied,
)

STREAMED = {"streamed": True}


def view(array):
    """The CPU device's memory is that of the chip's process."""
    interface = {
        "data": (array.address, False),
        "typestr": array.dtype.str,
        "version": 3,
    }
    holder = type("Holder", (), {})()
    holder.__array_interface__ = {
        "shape": array.shape,
        "strides": array.strides,
        **interface,
    }
    return np.asarray(holder)


def add(a, b, *, out):
    np.add(view(a), view(b), out=view(out))


def bump(array):
    view(array)[...] += 1


def moved(worker):
    counters = worker.counters()
    return counters.bytes_to_devices, counters.bytes_from_devices


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(params=[3, 2], ids=["chip process", "level 2"])
def worker(request):
    with Worker(
        level=request.param, num_devices=1, num_threads=2, device_memory="cpu"
    ) as w:
        yield w


def test_a_chain_moves_its_arrays_once_each_way(worker):
    ones, total = np.ones(1000), worker.array(1000)
    with worker.capture() as graph:
        for _ in range(20):
            worker.submit(bump, OnDevice(total), on="chip", options=STREAMED)
        worker.submit(
            add, OnDevice(In(ones)), OnDevice(In(total)), out=OnDevice(total), on="chip"
        )
    graph.launch().result()
    assert (total == 21).all()
    assert moved(worker) == (16000, 8000)


def test_results_stay_on_the_device_until_they_are_asked_for(worker):
    data = np.zeros(1000)
    worker.submit(bump, OnDevice(np.zeros(0)), on="chip").result()
    last = [worker.submit(bump, OnDevice(InOut(data)), on="chip") for _ in range(20)][
        -1
    ]
    last.result()
    assert (data == 20).all()
    # A submit brings data home once a second.
    assert max(moved(worker)) < 8000 * 10


def test_views_and_host_tasks_see_the_latest_bytes(worker):
    grid = np.zeros((6, 8))
    expected = grid.copy()
    for index in [np.s_[::-2, 1:5], np.s_[:, 3], np.s_[2:4], np.s_[:, ::3]]:
        worker.submit(bump, OnDevice(grid[index]), on="chip")
        worker.submit(np.multiply, In(grid), 2, out=Out(grid), on="thread")
        expected[index] += 1
        expected *= 2
    assert worker.submit(np.sum, In(grid), on="thread").result() == expected.sum()
    assert (grid == expected).all()


def test_a_graph_runs_on_other_arrays_and_keeps_its_temporaries_there(worker):
    given, doubled = np.ones(100), np.zeros(100)
    with worker.capture(In(given), Out(doubled)) as graph:
        twice = graph.temporary(100, float)
        for source, target in [(given, twice), (twice, doubled)]:
            inputs = [OnDevice(In(source))] * 2
            worker.submit(add, *inputs, out=OnDevice(Out(target)), on="chip")
    other, result = np.full(100, 3.0), worker.array(100)
    graph.launch(other, result).result()
    assert (result == 12).all() and not doubled.any()
    assert moved(worker) == (800, 800)


def test_constant_arrays_are_copied_once(worker):
    weights, total = worker.share(np.ones(100)), np.zeros(100)
    worker.set_residence(weights, "constant")
    for _ in range(3):
        inputs = [OnDevice(In(weights))] * 2
        worker.submit(add, *inputs, out=OnDevice(Out(total)), on="chip").result()
    assert (total == 2).all()
    assert moved(worker) == (800, 2400)


def number_rows(chunk, rows):
    view(rows)[...] = np.array(chunk)[:, None]


def add_rows(chunk, rows, total):
    view(total)[...] += view(rows).sum(axis=0)


def test_device_tasks_commute_reduce_and_are_loops(worker):
    grid, total = np.zeros((10, 3)), np.zeros(3)
    worker.parallel_for(range(10), number_rows, OnDevice(Sliced(Out(grid))), on="chip")
    rows = OnDevice(Sliced(In(grid)))
    worker.parallel_for(range(10), add_rows, rows, OnDevice(Reduce(total)), on="chip")
    for _ in range(5):
        worker.submit(bump, OnDevice(Commute(total)), on="chip")
    worker.drain()
    assert (total == 50).all() and (grid.T == range(10)).all()


def test_each_future_brings_its_own_array_home(worker):
    arrays = [np.zeros(10) for _ in range(4)]
    with worker.job() as job:
        futures = [job.submit(bump, OnDevice(it), on="chip") for it in arrays]
        eventually(lambda: worker.counters().succeeded == 4)
        for future, array in zip(futures, arrays, strict=True):
            future.result()
            assert (array == 1).all()


def test_a_future_fails_if_its_output_dies_with_the_chip():
    with Worker(num_devices=1, device_memory="cpu") as w:
        data, pid = np.zeros(10), w.child_pid("chip", 0)
        written = w.submit(bump, OnDevice(data), on="chip")
        eventually(lambda: w.counters().succeeded == 1)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: w.counters().respawned == 1)
        with pytest.raises(WorkerDied, match="had the only copy"):
            w.drain()
        with pytest.raises(WorkerDied, match="had the only copy"):
            written.result()
        w.submit(bump, OnDevice(data), on="chip").result()
        assert (data == 1).all()


def test_misuse_is_refused(worker):
    data = np.zeros(4)
    with pytest.raises(ValueError, match="only a chip task"):
        worker.submit(bump, OnDevice(data), on="thread")
    with pytest.raises(TypeError, match="takes an ndarray"):
        worker.submit(bump, OnDevice([1]), on="chip")
    with pytest.raises(TypeError, match="'streamed'"):
        worker.submit(bump, OnDevice(data), on="chip", options={"other": 1})
    with pytest.raises(RuntimeError, match="only a task's function"):
        distworker.finish_later(bool)
    with Worker(num_devices=1) as plain, pytest.raises(ValueError, match="no hooks"):
        plain.submit(bump, OnDevice(data), on="chip")
    with pytest.raises(AttributeError, match="no_such_hook"):
        Worker(device_memory=(ctypes.CDLL("libc.so.6")._name, "no_such_hook"))


def fill_later(array, value):
    thread = threading.Timer(0.02, array.fill, [value])
    thread.start()
    distworker.finish_later(lambda: not thread.is_alive())
    return value


def fail_later():
    distworker.finish_later(lambda: 1 / 0)


def run_until_stopped():
    stopped = threading.Event()
    distworker.finish_later(stopped.is_set, stopped.set)


@pytest.mark.parametrize("on", ["thread", "sub", "chip"])
def test_a_task_finishes_later(on):
    with Worker(num_threads=1, num_sub_workers=1, num_devices=1) as w:
        for array in [w.array(10), np.zeros(10), np.zeros(1 << 17)]:
            filled = w.submit(fill_later, Out(array), 7, on=on)
            assert (
                w.submit(np.min, In(array), on="thread").result()
                == filled.result()
                == 7
            )
        with pytest.raises(TaskFailed, match="ZeroDivisionError"):
            w.submit(fail_later, on=on).result()
        with pytest.raises(TaskTimeout):
            w.submit(run_until_stopped, on=on, timeout_ms=500).result()
        assert w.counters().respawned == 0
