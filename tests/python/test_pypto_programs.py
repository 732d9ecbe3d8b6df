"""Whole PyPTO programs, and `DistWorker` over children that they fork themselves."""

import ctypes
import mmap
import os
import signal
import struct
import subprocess
import sys
import time

import numpy as np
import pytest
from distworker import TaskFailed
from distworker.pypto import task_interface as ti
from pto_fixtures import arguments, built, on_chip, on_sub  # noqa: F401

# ruff: noqa: F811 - `built` is a fixture
CHIP, SUB = ti.WorkerType.CHIP, ti.WorkerType.SUB


class Foreign:
    """A child behind a mailbox, which answers with what `run` gives."""

    def __init__(self, size, error_at, run):
        self.memory = mmap.mmap(-1, size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        state, parent = ctypes.c_int.from_buffer(self.memory), os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                while state.value != 3 and os.getppid() == parent:
                    if state.value == 1:
                        struct.pack_into("i", self.memory, error_at, run(self.memory))
                        state.value = 2
                    time.sleep(0.0001)
            finally:
                os._exit(0)


def test_a_dist_worker_drives_foreign_children():
    log = np.frombuffer(mmap.mmap(-1, 4096), np.int64)

    def note(value):
        log[0] += 1
        log[log[0]] = value
        return 2 * (value == 99)

    sub = Foreign(256, 24, lambda memory: note(*struct.unpack_from("i", memory, 4)))
    chip = Foreign(4096, 4, lambda memory: note(*struct.unpack_from("q", memory, 64 + 640)))
    ends = ti.DistSubWorker(sub.address, pid=sub.pid), ti.DistChipProcess(chip.address, 1712)
    w, args = ti.DistWorker(3), arguments(7)
    w.add_sub_worker(ends[0])
    w.add_chip_process(ends[1])
    w.init()
    w.scope_begin()
    inputs = []
    for kind in SUB, CHIP, SUB:
        payload = ti.WorkerPayload(callable_id=5, args=args.__ptr__())
        result = w.submit(kind, payload, inputs, outputs=[ti.DistOutputSpec(16)])
        inputs = [ti.DistInputSpec(result.outputs[0].ptr)]
    w.scope_end()
    w.drain()
    assert list(log[:4]) == [3, 5, 7, 5] and w.idle and w.level == 3
    w.submit(SUB, on_sub(99))
    with pytest.raises(TaskFailed, match="callable 99 failed"):
        w.drain()
    os.kill(sub.pid, signal.SIGSTOP)
    w.submit(SUB, on_sub(1))
    assert not w.idle
    os.kill(sub.pid, signal.SIGKILL)
    with pytest.raises(TaskFailed, match="has ended"):
        w.drain()
    w.close()
    ends[1].shutdown()
    assert [os.waitpid(it.pid, 0)[1] for it in (sub, chip)] == [signal.SIGKILL, 0]


def test_dist_workers_nest_over_chips_in_this_process(built):
    chips, lower, upper = [ti._ChipWorker(), ti._ChipWorker()], ti.DistWorker(3), ti.DistWorker(4)
    for device, chip in enumerate(chips):
        chip.init(*built.files)
        chip.set_device(device)
    lower.add_chip_worker_native(chips[0])
    upper.add_chip_worker(lower)
    upper.add_chip_worker_native(chips[1])
    with pytest.raises(ValueError, match="its own"):
        lower.add_chip_worker(upper)
    lower.init()
    upper.init()
    code, reports = built.callable("f"), np.zeros((2, 8), np.int64)
    members, failing = [arguments(it) for it in reports], arguments(reports[0], 1)
    upper.submit_group(CHIP, on_chip(code, failing, 6), [it.__ptr__() for it in members])
    upper.drain()
    assert sorted(reports[:, :2].tolist()) == [[0, 6], [1, 6]]
    upper.submit_group(CHIP, on_chip(code, failing), [failing.__ptr__(), members[1].__ptr__()])
    with pytest.raises(TaskFailed, match="returned -7"):
        upper.drain()
    for end in upper.close, lower.close, chips[0].finalize, chips[1].finalize:
        end()


def test_a_dist_worker_refuses_misuse():
    w = ti.DistWorker(3)
    with pytest.raises(RuntimeError, match="not initialized"):
        w.submit(SUB, on_sub(0))
    with pytest.raises(TypeError, match="DistSubWorker"):
        w.add_sub_worker(ti.DistChipProcess(64, 0))
    w.init()
    for error, text, call in [
        (RuntimeError, "already", w.init),
        (RuntimeError, "no open scope", w.scope_end),
        (RuntimeError, "after init", lambda: w.add_sub_worker(ti.DistSubWorker(64))),
        (ValueError, "empty", lambda: w.submit_group(SUB, on_sub(0), [])),
        (ValueError, "needs a sub worker", lambda: w.submit(SUB, on_sub(0))),
        (ValueError, "mailbox_ptr", lambda: ti.DistSubWorker(0)),
        (ValueError, "4032", lambda: ti.DistChipProcess(64, 4033)),
        (ValueError, "256 bytes", ti.DistSubWorker(64).shutdown),
    ]:
        with pytest.raises(error, match=text):
            call()
    w.close()


def test_the_generic_names_are_claimed_only_by_install(script):
    text = """
        import importlib.util, sys, types
        from distworker import pypto
        assert not any(map(importlib.util.find_spec, ["worker", "task_interface"]))
        sys.modules["task_interface"] = types.ModuleType("theirs")
        try:
            pypto.install()
        except ImportError as error:
            print("theirs" in str(error), "worker" in sys.modules)
        del sys.modules["task_interface"]
        pypto.install()
        pypto.install()
        import _task_interface, task_interface, worker
        print(worker.__name__, task_interface.DataType is _task_interface.DataType)
    """
    assert script(text).finish() == "True False\ndistworker.pypto.worker True\n"


def test_an_unchanged_script_runs_and_finds_its_pypto(built, tmp_path):
    for name in "python/worker.py", "examples/scripts/runtime_builder.py":
        (built.root / name).parent.mkdir(parents=True)
        (built.root / name).write_text("whose = 'theirs'")
    (tmp_path / "beside.py").write_text("")
    (tmp_path / "main.py").write_text(
        "import sys, beside, runtime_builder, worker\n"
        "with worker.Worker(2, platform='a2a3sim', runtime='host_build_graph') as w:\n"
        "    w.init()\n"
        "print(__name__, sys.argv[1:], runtime_builder.whose)\n"
        "sys.exit(5)\n"
    )
    environment = {
        **os.environ,
        "PYTHONPATH": str(built.root / "python"),
        "DISTWORKER_PTO_ROOT": "",
    }

    def launch(directory, *words):
        command = [sys.executable, "-m", "distworker.pypto", *words]
        ended = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True, check=False
        )
        return ended.returncode, ended.stdout + ended.stderr

    assert launch("/", tmp_path / "main.py", "-x") == (5, "__main__ ['-x'] theirs\n")
    assert launch(tmp_path, "-m", "main", "-x") == (5, "__main__ ['-x'] theirs\n")
    assert launch("/", "absent.py") == (2, "there is no script absent.py\n")


PROGRAM = """
    import time
    from distworker.pypto.task_interface import WorkerPayload, WorkerType
    from distworker.pypto.worker import Task, Worker
    w = Worker(3, num_sub_workers=2, device_ids=[0])
    payload = WorkerPayload(callable_id=w.register(lambda: time.sleep({seconds})))
    w.init()
    def orchestrate(w, _):
        print("ready", flush=True)
        for _ in range({tasks}):
            w.submit(WorkerType.SUB, payload, outputs=[8])
    w.run(Task(orchestrate))
"""


@pytest.mark.parametrize("tasks", [1, 10**9])
def test_ctrl_c_ends_a_run(script, tasks):
    program = script(PROGRAM.format(seconds=1000, tasks=tasks))
    program.interrupt()
    program.finish(-signal.SIGINT)


def test_ctrl_c_ends_a_wait_for_a_silent_child(script):
    program = script("""
        import ctypes
        from distworker.pypto.task_interface import *
        mailbox, w = (ctypes.c_int64 * 32)(), DistWorker(3)
        w.add_sub_worker(DistSubWorker(ctypes.addressof(mailbox)))
        w.init()
        w.submit(WorkerType.SUB, WorkerPayload())
        print("ready", flush=True)
        w.drain()
    """)
    program.interrupt()
    program.finish(-signal.SIGINT)


def test_forgetting_close_leaves_nothing(script):
    assert script(PROGRAM.format(seconds=0, tasks=3)).finish() == "ready\n"


@pytest.mark.full
def test_torch_tensors_become_arguments(script, with_torch):
    text = """
        import pytest, torch
        from distworker.pypto.task_interface import make_tensor_arg, torch_dtype_to_datatype
        for name in "float32 float16 int32 int16 int8 uint8 bfloat16 int64".split():
            tensor = torch.zeros(3, 2, dtype=getattr(torch, name))[1:]
            arg = make_tensor_arg(tensor)
            assert (arg.data, arg.shapes, arg.nbytes()) == (tensor.data_ptr(), (2, 2), tensor.nbytes)
            print(arg.dtype.value, end="")
        for unfit in tensor.T, tensor.double(), tensor.to("meta"):
            pytest.raises(ValueError, make_tensor_arg, unfit)
        pytest.raises(KeyError, torch_dtype_to_datatype, torch.uint64)
    """
    assert script(text).finish(seconds=600) == "01234567"
