"""PyPTO's `Worker`, and PTO callables on a `distworker.Worker`."""

import ctypes
import mmap
import os
import signal
import threading
import time

import distworker
import numpy as np
import pytest
from distworker import In, TaskFailed, TaskTimeout, WorkerDied, pypto
from distworker.pypto.task_interface import (
    ArgDirection,
    CallConfig,
    ChipWorker,
    ContinuousTensor,
    DataType,
    WorkerType,
)
from distworker.pypto.worker import Task, Worker
from pto_fixtures import arguments, built, floats, on_chip, on_sub  # noqa: F401

# ruff: noqa: F811 - `built` is a fixture
CHIP, SUB = WorkerType.CHIP, WorkerType.SUB
BINARY = [ArgDirection.IN, ArgDirection.IN, ArgDirection.OUT]


@pytest.fixture
def cells():
    """Integers that forked children share."""
    return np.frombuffer(mmap.mmap(-1, 4096), np.int32)


@pytest.fixture
def start():
    workers = []

    def start(*functions, level=3, **config):
        worker = Worker(level, **{"num_sub_workers": 2 if functions else 0, **config})
        assert [worker.register(it) for it in functions] == list(range(len(functions)))
        workers.append(worker)
        worker.init()
        return worker

    yield start
    for worker in workers:
        worker.close()


def run(worker, body):
    worker.run(Task(lambda *_: body()))


def count(cells, index):
    return lambda: cells.__setitem__(index, cells[index] + 1)


def fail():
    raise KeyError("no such thing")


def test_calls_out_of_turn():
    with pytest.raises(ValueError, match="level"):
        Worker(7).init()
    with Worker(3, num_sub_workers=1, platform="a5", a_setting_of_the_callers=1) as w:
        for call in lambda: w.run(Task(print)), lambda: w.submit(SUB, on_sub(0)), w.scope:
            with pytest.raises(AssertionError, match="init"):
                call()
        w.init()
        with pytest.raises(RuntimeError, match="already"):
            w.init()
        with pytest.raises(RuntimeError, match="before init"):
            w.register(print)
        w.close()
        w.close()
        # A lock cannot be pickled.
        assert w.register(threading.Lock) == 0
        w.init()
        w.run(Task(lambda worker, number: worker.submit(SUB, on_sub(number)), 0))


def test_bad_submits_are_refused(start):
    w = start(int)
    for error, text, args in [
        (ValueError, "`callable_id` is 1", (SUB, on_sub(1))),
        (ValueError, "`callable_id` is -1", (SUB, on_sub(-1))),
        (TypeError, "callable_id", (SUB, on_sub("0"))),
        (TypeError, "WorkerPayload", (SUB, 0)),
        (ValueError, "worker_type", (3, on_sub(0))),
        (ValueError, "NULL", (CHIP, on_sub(0))),
        (ValueError, "inputs", (SUB, on_sub(0), [-1])),
        (TypeError, "outputs", (SUB, on_sub(0), [], [1.5])),
        (MemoryError, "arena", (SUB, on_sub(0), [], [64, 2**60])),
        (ValueError, "group_size", (SUB, on_sub(0), [], [], [0] * 3)),
    ]:
        with pytest.raises(error, match=text):
            w.submit(*args)
    assert w._worker.counters().arena_in_use == 0


def test_a_long_chain_keeps_its_order_in_bounded_memory(start, cells):
    w, tasks = start(count(cells, 0), window=256), 5000

    def chain():
        inputs = []
        for slot in range(tasks):
            result = w.submit(SUB, on_sub(0), inputs=inputs, outputs=[64])
            assert result.task_slot == slot
            inputs = [result.outputs[0].ptr]

    run(w, chain)
    assert cells[0] == tasks
    assert w._worker.counters().arena_in_use <= 64 * 2 * 256


def test_an_output_lives_while_it_may_be_used(start):
    w = start(int)

    def produce(text):
        output, empty = w.submit(SUB, on_sub(0), outputs=[8, 0]).outputs
        assert (output.size, empty.ptr, empty.size) == (8, 0, 0)
        ctypes.memmove(output.ptr, text, 4)
        return output

    def go_on(tasks, inputs=()):
        for _ in range(tasks):
            run(w, lambda: w.submit(SUB, on_sub(0), inputs))

    held, recent = produce(b"held"), produce(b"near").ptr
    go_on(127)
    assert ctypes.string_at(recent) == b"near"
    with w.scope():
        scoped = produce(b"open").ptr
        go_on(200)
        assert ctypes.string_at(scoped) == b"open"
    go_on(2, [recent, scoped, 0, 12345])
    assert w._worker.counters().arena_in_use == 64
    w.close()
    assert ctypes.string_at(held.ptr) == b"held"


def test_outputs_make_room_in_a_small_arena(start, cells):
    w = start(count(cells, 0), num_sub_workers=1, arena_bytes=1 << 20)
    run(w, lambda: [w.submit(SUB, on_sub(0), outputs=[300_000]).task_slot for _ in range(50)])
    assert cells[0] == 50


def test_scopes_nest_64_deep(start):
    w = start()

    def nest(depth):
        with w.scope():
            return depth == 1 or nest(depth - 1)

    with pytest.raises(RuntimeError, match="limit is 64"):
        nest(65)
    assert nest(64)


def test_a_group_holds_a_worker_for_each_member(start, cells):
    def meet():
        cells[distworker.context().rank] = 1
        while cells[:2].sum() < 2:
            time.sleep(0.001)

    w = start(meet, lambda: cells.__setitem__(2, cells[:2].sum()), count(cells, 3))
    group = w.submit(SUB, on_sub(0), outputs=[4], args_list=[0, 0])
    w.submit(SUB, on_sub(1), inputs=[group.outputs[0].ptr])
    run(w, lambda: w.submit(SUB, on_sub(2), args_list=[0]))
    assert list(cells[:4]) == [1, 1, 2, 1]


def test_a_failure_is_raised_and_cancels_what_needs_it(start, cells):
    w = start(fail, count(cells, 0), int, lambda: os.kill(os.getpid(), signal.SIGKILL), window=8)

    def orchestrate():
        address = w.submit(SUB, on_sub(0), outputs=[4]).outputs[0].ptr
        for _ in range(300):
            w.submit(SUB, on_sub(2))
        w.submit(SUB, on_sub(1), inputs=[address])

    with pytest.raises(KeyError, match="no such thing") as caught:
        run(w, orchestrate)
    assert "in fail" in str(caught.value.__cause__) and cells[0] == 0
    with pytest.raises(WorkerDied, match="<lambda>.*SIGKILL"):
        run(w, lambda: w.submit(SUB, on_sub(3)))
    run(w, lambda: w.submit(SUB, on_sub(1)))
    assert cells[0] == 1
    w.submit(SUB, on_sub(0))
    with pytest.raises(KeyError):
        w.close()


def test_no_task_outlives_an_orchestration_that_raises(start, cells):
    w = start(lambda: (time.sleep(0.05), count(cells, 0)()))
    with pytest.raises(KeyError):
        run(w, lambda: (w.submit(SUB, on_sub(0)), fail()))
    assert cells[0] == 1


def test_chips_take_what_is_made_after_init(start, built, cells):
    shared = cells[:2].view(np.float32)
    w = start(lambda: cells.__setitem__(2, shared.sum()), device_ids=[0, 1])
    diamond = built.callable("diamond", BINARY)
    a, b, f, g = floats(1, 2), floats(3, 4), floats(0, 0), floats(0, 0)
    members, last = [arguments(a, b, f), arguments(a, a, g)], arguments(f, g, shared)

    def orchestrate():
        w.submit(CHIP, on_chip(diamond, last), args_list=[it.__ptr__() for it in members])
        w.submit(WorkerType.DIST, on_chip(diamond, last))
        w.submit(SUB, on_sub(0), inputs=[shared.ctypes.data])

    run(w, orchestrate)
    assert (list(f), list(g), list(shared), cells[2]) == ([7, 14], [3, 8], [31, 134], 165)


def test_an_output_can_be_a_tensor(start, built):
    w, diamond, a = start(int, device_ids=[0]), built.callable("diamond", BINARY), floats(1, 2)
    output = w.submit(SUB, on_sub(0), outputs=[8]).outputs[0]
    args = arguments(a, a)
    args.add_tensor(ContinuousTensor.make(output.ptr, (2,), DataType.FLOAT32))
    run(w, lambda: w.submit(CHIP, on_chip(diamond, args), inputs=[output.ptr]))
    assert ctypes.string_at(output.ptr, 8) == floats(3, 8).tobytes()


def test_level_2_runs_callables_and_payloads(start, built):
    w, chain, total = start(level=2), built.callable("chain"), floats(0)
    args = arguments(floats(2), total, 3)
    w.run(chain, args, block_dim=6)
    w.run(on_chip(chain, args))
    assert total[0] == 12
    with pytest.raises(TaskFailed, match="cycle"):
        w.run(built.callable("mistake"), arguments(floats(0, 0, 0, 0), 1))
    with pytest.raises(TypeError, match="ChipCallable"):
        w.run(Task(print))
    with pytest.raises(AssertionError, match="level 3"):
        w.submit(CHIP, on_chip(chain, args))


def test_a_pto_platform_uses_the_install(start, built, monkeypatch):
    monkeypatch.delenv("DISTWORKER_PTO_ROOT", raising=False)
    config = {"platform": "a2a3sim", "runtime": "host_build_graph"}
    for call in lambda: start(device_ids=[0], **config), lambda: pypto.probe("a2a3sim"):
        with pytest.raises(RuntimeError, match="DISTWORKER_PTO_ROOT"):
            call()
    monkeypatch.setenv("DISTWORKER_PTO_ROOT", str(built.root))
    pypto.probe("a2a3sim")
    with pytest.raises(WorkerDied, match=r"set_device\(13\)"):
        start(device_ids=[0, 13], **config)
    w, code = start(device_ids=[4, 5], **config), built.callable("f")
    reports = np.zeros((2, 8), np.int64)
    members = [arguments(it) for it in reports]
    payload = on_chip(code, members[0], block_dim=6)
    run(w, lambda: w.submit(CHIP, payload, args_list=[it.__ptr__() for it in members]))
    assert sorted(reports[:, :3].tolist()) == [[4, 6, 3], [5, 6, 3]]


def test_chip_worker(built, tmp_path, monkeypatch):
    monkeypatch.setenv("FINALIZED_FILE", str(tmp_path / "finalized"))
    chip, code, report = ChipWorker(), built.callable("f"), np.zeros(8, np.int64)
    args = arguments(report)

    def refuses(text, call, *values):
        with pytest.raises(RuntimeError, match=text):
            call(*values)

    refuses("not initialized", chip.set_device, 0)
    refuses("dlopen", chip.init, "/absent.so", *built.files[1:])
    refuses("absent", chip.init, built.files[0], "/absent", *built.files[2:])
    chip.init(*built.files)
    refuses("already", chip.init, *built.files)
    refuses("device not set", chip.run, code, args)
    refuses("returned 107", chip.set_device, 13)
    assert (chip.initialized, chip.device_set, chip.device_id) == (True, False, -1)
    chip.set_device(2)
    refuses("already", chip.set_device, 3)
    chip.run(code, args, CallConfig(block_dim=8), enable_profiling=True)
    assert list(report[:5]) == [2, 8, 3, 1, os.getpid()]
    refuses("returned -7", chip.run, code, arguments(report, 1))
    chip.reset_device()
    chip.set_device(3)
    chip.run_raw(code.buffer_ptr(), args.__ptr__())
    assert list(report[:4]) == [chip.device_id, 1, 3, 0]
    chip.finalize()
    refuses("finalized", chip.init, *built.files)
    assert (tmp_path / "finalized").read_text() == "2\n3\n" and not chip.initialized


def test_tensors_stay_on_the_cpu_device(built):
    chain = built.callable("chain", [ArgDirection.IN, ArgDirection.INOUT])
    with distworker.Worker(num_devices=1, device_memory="cpu") as w:
        step, total = floats(2), floats(1)
        with w.capture() as graph:
            pypto.submit(w, chain, arguments(step, total, 1))
        for _ in range(50):
            last = pypto.submit(w, chain, arguments(step, total, 5))
        last.result()
        # The package brings data home now and then, to let go of the arrays.
        assert total[0] == 501 and 0 < w.counters().bytes_from_devices < 25 * total.nbytes
        graph.launch().result()
        assert total[0] == 503


def test_callables_join_the_graph_of_a_distworker(built):
    with distworker.Worker(num_devices=1, num_sub_workers=1) as w:
        total, mistake = w.array(1, np.float32), built.callable("mistake")
        # Only the task keeps the step alive.
        pypto.submit(w, built.callable("chain"), arguments(floats(2), total, 5))
        assert w.submit(np.sum, In(total)).result() == 10
        with w.capture() as graph:
            pypto.submit(w, built.callable("chain"), arguments(floats(1), total, 1))
        graph.launch()
        graph.launch().result()
        assert total[0] == 12
        pypto.submit(w, mistake, arguments(floats(0, 0, 0, 0), 13))
        with pytest.raises(WorkerDied, match="kernel func_id 2.*past the end"):
            w.drain()
        with pytest.raises(TaskTimeout, match="kernel func_id 2"):
            pypto.submit(w, mistake, arguments(floats(0, 0, 0, 0), 14), timeout_ms=1000).result()
