"""distworker.communicator."""

from functools import partial

import distworker
import ml_dtypes
import numpy as np
import pytest


def every_collective():
    comm = distworker.communicator()
    own = np.arange(4, dtype=np.float16) + 10 * comm.rank
    results = [
        comm.all_reduce(own.copy()),
        comm.all_reduce(own, "max", out=np.empty_like(own)),
        comm.reduce(own.copy(), "product", root=1),
        comm.reduce_scatter(own, out=np.empty(2, own.dtype)),
        comm.broadcast(own.copy(), root=1),
        comm.all_gather(own[:1], out=np.empty(2, own.dtype)),
        comm.scatter(own if comm.rank else None, root=1, out=np.empty(2, own.dtype)),
        comm.all_to_all(own.copy()),
    ]
    comm.barrier()
    comm.recv(own, 0) if comm.rank else comm.send(own, 1)
    return [result.tolist() for result in (*results, own)]


@pytest.mark.parametrize("on", ["sub", "thread"])
def test_every_collective(w, on):
    first, second = w.submit(every_collective, on=on, group_size=2).result(30)
    total, low, high = [10, 12, 14, 16], [0, 1, 2, 3], [10, 11, 12, 13]
    assert first == [total, high, low, [10, 12], high, [0, 10], [10, 11], [0, 1, 10, 11], low]
    product = [0, 11, 24, 39]
    assert second == [total, high, product, [14, 16], high, [0, 10], [12, 13], [2, 3, 12, 13], low]


def mistakes():
    comm = distworker.communicator(timeout_ms=30000)
    with pytest.raises(ValueError, match="count: rank 0 has 1 and rank 1 has 2"):
        comm.all_reduce(np.ones(1 + comm.rank))
    with pytest.raises(ValueError, match="not contiguous"):
        comm.all_reduce(np.ones(4)[::2])
    with pytest.raises(ValueError, match="read-only"):
        comm.all_reduce(np.frombuffer(bytes(8)))
    with pytest.raises(ValueError, match="1 and 2 parts"):
        comm.all_gather(np.ones(2), out=np.ones(3))
    with pytest.raises(TypeError, match="dtype >f4"):
        comm.all_reduce(np.ones(1, ">f4"))
    with pytest.raises(ValueError, match="`root` is -1"):
        comm.broadcast(np.ones(1), root=-1)
    # A mistake of one member alone is told to the other, and the communicator goes on.
    with pytest.raises(ValueError, match="not contiguous"):
        comm.all_reduce(np.ones(4)[::2] if comm.rank else np.ones(2))
    assert comm.all_reduce(np.ones(1)) == 2
    if comm.rank == 0:
        with pytest.raises(distworker.WorkerDied, match="rank 1 has left"):
            comm.barrier()


def test_mistakes_are_explained(w):
    w.submit(mistakes, group_size=2).result(30)
    with pytest.raises(RuntimeError, match="not running a task"):
        distworker.communicator()


@pytest.mark.parametrize("on", ["sub", "thread"])
def test_a_communicator_serves_only_its_own_place(w, on):
    comm = w.submit(distworker.communicator, on=on, group_size=2).result(30)[1]
    for call in (
        comm.barrier,
        partial(comm.all_reduce, np.ones(1)),
        partial(comm.send, np.ones(1), 0),
    ):
        with pytest.raises(RuntimeError, match="another task's"):
            w.submit(call, on=on).result(30)
        with pytest.raises(RuntimeError, match="not running a task"):
            call()


def test_types_that_numpy_lacks_and_empty_arrays(w):
    def total(own):
        return distworker.communicator().all_reduce(own.copy()).tolist()

    for own, expected in (np.ones(2, ml_dtypes.bfloat16), [2, 2]), (np.ones(0), []):
        assert w.submit(total, own, group_size=2).result(30) == [expected] * 2
