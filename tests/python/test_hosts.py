"""Levels 4 to 6. One program runs on hosts that are processes of this machine, and under mpirun."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import distworker
import pytest
from conftest import eventually
from distworker import Worker, WorkerDied
from pto_fixtures import built  # noqa: F401

HERE = Path(__file__).parent


def mpirun(ranks, *command, status=0, **variables):
    """What it has printed, once it has ended with `status`."""
    line = '. "$0"; exec mpirun "$@"'
    settings = HERE.parent / "support/mpi.sh"
    words = ["sh", "-c", line, settings, "-n", str(ranks), sys.executable, *command]
    environment = {**os.environ, **variables}
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as job:
        try:
            output, errors = job.communicate(timeout=50)
        finally:
            job.terminate()
    assert (job.returncode == 0) == (status == 0), output + errors
    return output if status == 0 else errors


@pytest.fixture
def program(tmp_path):
    def write(text):
        (tmp_path / "program.py").write_text(textwrap.dedent(text))
        return tmp_path / "program.py"

    return write


@pytest.mark.parametrize(("level", "hosts"), [(4, 3), pytest.param(6, 4, marks=pytest.mark.full)])
def test_on_this_machine(level, hosts):
    command = [sys.executable, HERE / "hosts_program.py", str(level), str(hosts)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=50, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")


@pytest.mark.parametrize(("level", "ranks"), [(4, 3), pytest.param(5, 4, marks=pytest.mark.full)])
def test_on_ranks(level, ranks):
    assert mpirun(ranks, HERE / "hosts_program.py", str(level)) == "passed\n"


def test_a_host_that_dies_is_replaced():
    with Worker(level=4, num_hosts=2, num_threads=1) as w:
        pid = w.host_info(1).pid
        with pytest.raises(WorkerDied, match="host 1"):
            w.submit(os.kill, pid, signal.SIGKILL, host_index=1).result()
        assert w.submit(os.getpid, host_index=1).result() not in (pid, os.getpid())
        assert w.host_info(1).respawned == 1


def test_a_task_that_has_not_started_on_this_machine_can_be_withdrawn():
    with Worker(level=4, num_hosts=2, num_threads=1) as w:
        gate = w.array(1, "i4")

        def wait(gate):
            while not gate[0]:
                time.sleep(0.001)

        first, second = w.submit(wait, gate, host_index=1), w.submit(print, gate, host_index=1)
        eventually(first.running)
        assert second.cancel() and not first.cancel()
        gate[0] = 1


def test_refusals():
    with pytest.raises(ValueError, match="level 4"):
        Worker(num_hosts=2)
    with pytest.raises(TypeError, match="mpi4py"):
        Worker(level=4, mpi_comm="world")
    with pytest.raises(RuntimeError, match="not running"):
        distworker.current_worker()
    with Worker(num_threads=1) as w:
        assert w.num_hosts() == 1 and w.host_info(0).pid == os.getpid()
        assert w.submit(distworker.current_worker).result() is w
        with pytest.raises(ValueError, match="level"):
            w.submit(print, on="dist")
        with pytest.raises(ValueError, match="residence"):
            w.set_residence(w.array(4), "abroad")
        with pytest.raises(ValueError, match="contiguous"):
            w.set_residence(w.array(4)[::2], "constant")
        with pytest.raises(TypeError, match="`array`"):
            w.set_residence(w.array(4).copy(), "constant")
    with Worker(level=4, num_hosts=2, num_threads=1) as w:
        with pytest.raises(ValueError, match="2 hosts"):
            w.submit(print, host_index=2)
        with pytest.raises(TypeError, match="current_worker"):
            w.submit(lambda: w.submit(print))


def test_ranks_that_go_on_and_a_communicator_of_mpi4py(program):
    output = mpirun(3, program("""
        import os
        from mpi4py import MPI
        import distworker

        def rank():
            return MPI.COMM_WORLD.rank

        world = MPI.COMM_WORLD
        backwards, seen = world.Split(0, -world.rank), []
        for comm in backwards, world:
            try:
                with distworker.Worker(level=4, num_threads=1, mpi_comm=comm) as w:
                    seen.append([w.submit(rank, host_index=i).result() for i in range(3)])
            except distworker.Served:
                seen.append("served")
        if everything := world.gather(seen):
            print(everything)
    """))
    assert output == "[['served', [0, 1, 2]], ['served', 'served'], [[2, 1, 0], 'served']]\n"


def test_a_lost_rank_or_an_exception_ends_the_job(program):
    path = program("""
        import os, sys, distworker
        with distworker.Worker(level=4, num_threads=1) as w:
            w.submit(eval, sys.argv[1], {}, host_index=1).result()
    """)
    assert "ZeroDivisionError" in mpirun(2, path, "1 / 0", status=1)
    assert "signal 9" in mpirun(2, path, "(os := __import__('os')).kill(os.getpid(), 9)", status=1)


def test_a_missing_plugin_comes_with_the_command_that_builds_it(program, tmp_path):
    path = program("import distworker; distworker.Worker(level=4, num_threads=1).start()")
    plugin = tmp_path / "plugin.so"
    errors = mpirun(1, path, status=1, DISTWORKER_MPI_PLUGIN=str(plugin))
    command = next(line for line in errors.splitlines() if line.startswith("mpicc "))
    subprocess.run(f"{command.rpartition(' -o ')[0]} -o {plugin}", shell=True, check=True)
    mpirun(1, path, DISTWORKER_MPI_PLUGIN=str(plugin))


def test_a_start_that_has_failed_fails_alike_again(program, tmp_path):
    path = program("""
        import distworker, pytest

        w = distworker.Worker(level=4, num_threads=1)
        for _ in range(2):
            with pytest.raises(NotImplementedError, match="plug"):
                w.start()
    """)
    mpirun(1, path, DISTWORKER_MPI_PLUGIN=str(tmp_path / "plugin.so"))


def test_a_wait_for_data_ends_when_another_thread_has_closed_the_worker(program):
    mpirun(2, program("""
        import threading, time
        from concurrent.futures import CancelledError
        import distworker, numpy as np

        with distworker.Worker(level=4, num_threads=1, grace_ms=100) as w:
            # It ignores the request to stop, so the close takes a while.
            slow = w.submit(time.sleep, 0.8, host_index=0)
            follower = w.submit(np.copyto, distworker.Out(np.zeros(1)), 1, after=slow, host_index=1)
            closer = threading.Timer(0.1, w.close, kwargs={"cancel": True})
            closer.start()
            try:
                follower.result()
            except (CancelledError, RuntimeError):
                closer.join()
    """))


PYPTO = """
    import os, sys
    from pathlib import Path
    sys.path.insert(0, {here!r})
    import distworker
    from distworker import InOut, pypto
    from distworker.pypto.task_interface import ChipCallable, WorkerPayload, WorkerType
    from distworker.pypto.worker import Task, Worker
    from pto_fixtures import arguments, floats, on_chip, on_sub

    diamond = ChipCallable(bytearray(Path(sys.argv[1]).read_bytes()))
    settings = dict(num_hosts=int(sys.argv[2]) or None, device_ids=[0, 1], num_sub_workers=1)
    a, b, f, g, total, nested = floats(1, 2), floats(3, 4), *(floats(0, 0) for _ in range(4))

    def orchestrate(w, _):
        members, last = [arguments(a, b, f), arguments(a, a, g)], arguments(f, g, total)
        addresses = [it.__ptr__() for it in members]
        w.submit(WorkerType.CHIP, on_chip(diamond, last), args_list=addresses)
        done = w.submit(WorkerType.CHIP, on_chip(diamond, last), outputs=[8])
        w.submit(WorkerType.SUB, on_sub(say), inputs=[done.outputs[0].ptr])
        w.submit(WorkerType.DIST, WorkerPayload(callable_id=below, args=InOut(nested)))

    def on_a_host(w, array):
        assert w.level == 3
        array[:] = 1, 2
        args = arguments(array, array.copy(), array)
        keep.append(args)
        w.submit(WorkerType.CHIP, on_chip(diamond, args))

    keep = []
    try:
        with Worker(4, **settings) as w:
            say, below = w.register(lambda: print("sub")), w.register(on_a_host)
            w.init()
            w.run(Task(orchestrate))
        assert (*f, *g, *total, *nested) == (7, 14, 3, 8, 31, 134, 3, 8), (f, g, total, nested)
    except distworker.Served:
        pass
    with distworker.Worker(level=5, **settings) as w:
        pypto.submit(w, diamond, arguments(a, b, g), host_index=2).result()
        assert w.host_info(2).tasks > 0 and list(g) == [7, 14]
"""


def test_pypto_programs_take_these_levels(program, built, tmp_path):  # noqa: F811
    path, code = program(PYPTO.format(here=str(HERE))), tmp_path / "diamond"
    code.write_bytes(bytes(built.callable("diamond", [1, 1, 2])))
    assert subprocess.check_output([sys.executable, path, code, "3"], timeout=50) == b"sub\n"
    assert mpirun(3, path, code, "0") == "sub\n"
