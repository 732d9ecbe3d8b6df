"""hosts_program.py LEVEL [HOSTS]: what test_hosts.py runs, with or without mpirun."""

import os
import signal
import sys
import time
from concurrent import futures
from dataclasses import dataclass
from functools import partial

import distworker
import numpy as np
import pytest
from distworker import In, InOut, Out, PerRank, TaskFailed, Worker, WorkerDied, context

LEVEL, HOSTS = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None
prepared = None


@dataclass
class Where:
    host: int
    pid: int


class Refused(Exception):
    pass


def prepare(value):
    global prepared
    prepared = value


def where():
    return Where(context().host_index, os.getpid())


def refuse(text):
    raise Refused(text)


def mix(source, target, salt):
    target[:] = target * 3 + source[: len(target)] + salt
    return int(target.sum())


def fan_out(rows, depth):
    """Hands the rows to the level below, or adds 1 to each."""
    w = distworker.current_worker()
    if depth > 1:
        halves = [w.submit(fan_out, InOut(it), depth - 1, on="dist") for it in np.split(rows, 2)]
        return sum(it.result() for it in futures.as_completed(halves))
    ones = w.array(rows.shape[1], rows.dtype)
    w.submit(np.copyto, Out(ones), 1, on="thread")
    for row in rows:
        w.submit(lambda row, ones: np.add(row, ones, out=row) is None, InOut(row), In(ones))
    return w.submit(len, In(rows)).result()


def tasks_go_where_they_are_told(w, hosts):
    assert [w.submit(where, on="thread", host_index=i).result() for i in hosts] == [
        Where(i, w.host_info(i).pid) for i in hosts
    ]
    children = [w.submit(where, on=on, host_index=i) for on in ("sub", "chip") for i in hosts]
    assert [it.result().host for it in children] == [*hosts, *hosts]
    assert len({it.result().pid for it in children}) == len(children)
    assert [w.submit(recall, host_index=i).result() for i in hosts] == ["ready"] * len(hosts)
    drawn = {w.submit(np.random.rand, on="thread", host_index=i).result() for i in hosts}
    assert len(drawn) == len(hosts)
    assert w.submit(counter, on="thread", host_index=hosts[-1]).result() == 0


def recall():
    return prepared


def results_of_any_size_come_back(w, last):
    for on in "thread", "sub":
        for size in 0, 100, 5000, 3 << 20:
            assert w.submit(bytes, size, on=on, host_index=last).result() == bytes(size)
    pair = w.submit(lambda x: x * 500, PerRank(["a", "b"]), group_size=2, host_index=last)
    assert pair.result() == ["a" * 500, "b" * 500]
    big = list(range(50_000))
    assert w.submit(sum, big, host_index=last).result() == sum(big)


def the_result_is_the_serial_one(w, hosts):
    rng = np.random.default_rng(1)
    arrays = [w.array(256, "u8"), np.zeros(256, "u8")]
    model, expected, got = [it.copy() for it in arrays], [], []
    for salt in range(400):
        (a, b), n = rng.integers(0, 2, 2), int(rng.integers(1, 40))
        i, j = rng.permutation([int(rng.integers(0, 80)), int(rng.integers(128, 200))])
        place = {"on": ["thread", "sub"][salt % 2], "host_index": [None, *hosts][salt % len(hosts)]}
        got.append(w.submit(mix, In(arrays[a][i : i + n]), arrays[b][j : j + n], salt, **place))
        expected.append(mix(model[a][i : i + n], model[b][j : j + n], salt))
    assert [it.result() for it in got] == expected
    assert np.array_equal(arrays, model)
    # Each of these may lie where the one before it did.
    sums = [w.submit(np.sum, In(np.full(8, i)), host_index=hosts[-1]) for i in range(600)]
    assert [it.result() for it in sums] == [8 * i for i in range(600)]


def data_is_home_however_the_end_is_learnt(w, last):
    data, seen = np.zeros(4), futures.Future()
    w.submit(np.copyto, Out(data), 1, host_index=last).add_done_callback(
        lambda _: seen.set_result(data.sum())
    )
    assert seen.result(20) == 4
    future = w.submit(np.copyto, Out(data), 2, host_index=last)
    while not future.done():
        time.sleep(0.001)
    assert data.sum() == 8


def data_stays_where_it_is_used(w, last):
    def received():
        return w.host_info(last).bytes_received

    state, before = w.array(1 << 17), received()
    for _ in range(20):
        w.submit(lambda x: np.add(x, 1, out=x) is None, state, host_index=last)
        time.sleep(0.002)
    w.drain()
    assert state.min() == 20 and received() - before <= 2 * state.nbytes
    w.set_residence(state, "constant")
    before = received()
    assert {w.submit(np.max, In(state), host_index=last).result() for _ in range(3)} == {20}
    assert received() - before == (0 if HOSTS else state.nbytes)
    w.set_residence(state, "resident")
    w.submit(np.copyto, Out(state), 5, host_index=last).result()
    assert state[0] == (5 if HOSTS else 20)
    w.set_residence(state, "home")
    assert state.max() == 5


def failures_come_back(w, last):
    data = w.array(4)
    for on in "thread", "sub", "dist":
        with pytest.raises(Refused, match="^(no){3000}$") as caught:
            w.submit(refuse, "no" * 3000, on=on, host_index=last).result()
        assert "in refuse" in str(caught.value.__cause__)
    crash = w.submit(lambda _: os.kill(os.getpid(), signal.SIGKILL), Out(data), host_index=last)
    assert isinstance(crash.exception(), WorkerDied) and f"host {last}" in str(crash.exception())
    with pytest.raises(futures.CancelledError):
        w.submit(print, In(data)).result()
    with pytest.raises(TaskFailed, match="Refused: inside"):
        nest = lambda: distworker.current_worker().submit(refuse, "inside") is None
        w.submit(nest, on="dist", host_index=last).result()
    with pytest.raises(RuntimeError, match="current_worker"):
        w.submit(use_the_top, on="thread", host_index=last).result()
    with pytest.raises(Refused):
        w.drain()


def use_the_top():
    worker.submit(print)


def orchestrations_nest(w):
    rows = np.zeros((4, 8, 16))
    counts = [w.submit(fan_out, InOut(part), LEVEL - 3, on="dist") for part in rows]
    assert [it.result() for it in counts] == [8] * 4 and (rows == 1).all()


def graphs_replay(w, last):
    def step(x):
        x += 1
        if x[0] > 3:
            refuse("enough")

    state = w.array(2)
    with w.capture() as graph:
        w.submit(step, state, host_index=last)
    assert [graph.launch().result() or state[0] for _ in range(3)] == [1, 2, 3]
    with pytest.raises(Refused, match="enough"):
        graph.launch().result()


np.random.seed(0)
settings = {"num_threads": 2, "num_sub_workers": 2, "num_devices": 1, "window": 256}
worker = Worker(level=LEVEL, num_hosts=HOSTS, initializer=prepare, initargs=["ready"], **settings)
# No pickle could hold a generator.
counter = worker.register(partial(next, (i for i in range(9))))
with worker:
    all_hosts = range(worker.num_hosts())
    assert len(all_hosts) > 2
    tasks_go_where_they_are_told(worker, all_hosts)
    results_of_any_size_come_back(worker, all_hosts[-1])
    the_result_is_the_serial_one(worker, all_hosts)
    data_is_home_however_the_end_is_learnt(worker, all_hosts[-1])
    data_stays_where_it_is_used(worker, all_hosts[-1])
    failures_come_back(worker, all_hosts[-1])
    orchestrations_nest(worker)
    graphs_replay(worker, all_hosts[-1])
    at_the_end = np.zeros(1)
    worker.submit(np.copyto, Out(at_the_end), 7, host_index=all_hosts[-1])
assert at_the_end[0] == 7
print("passed")
