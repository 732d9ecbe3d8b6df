"""Commute, Reduce and parallel_for."""

import os
import signal
import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
from distworker import (
    Commute,
    In,
    InOut,
    Out,
    Reduce,
    Reduction,
    Sliced,
    Token,
    Worker,
    WorkerDied,
    current_worker,
)

places = pytest.mark.parametrize("on", ["thread", "sub"])


def add(total, part, seconds=0.0):
    time.sleep(seconds)
    total += part


def number(chunk, x, axis=0, count=1):
    np.moveaxis(x, axis, -1)[...] = np.arange(chunk.start * count, chunk.stop * count)


def add_up(chunk, x, total):
    assert len(x) == len(chunk)
    total += x.sum()


def test_a_commuting_task_overtakes_one_that_is_not_ready(w):
    log, gate = np.zeros(1, np.int64), w.event()

    def append(log, digit):
        log[0] = 10 * log[0] + digit

    first = w.submit(append, Commute(log), 1, after=gate)
    w.submit(append, Commute(log), 2).result()
    gate.set_result(None)
    first.result()
    assert log[0] == 21


def test_tasks_that_commute_on_a_token_take_turns(w):
    lock = threading.Lock()

    def alone(token):
        assert lock.acquire(blocking=False)
        time.sleep(0.002)
        lock.release()

    for _ in range(10):
        w.submit(alone, Commute(Token(8)), on="thread")
    w.drain()


@places
@pytest.mark.parametrize("length", [4, 20000])
def test_the_result_of_a_reducing_task_covers_all_earlier_parts(w, on, length):
    total = np.ones((length, 3))
    futures = [w.submit(add, Reduce(total[:, :2]), part, 0.002, on=on) for part in range(20)]
    futures[-1].result()
    assert (total == [191, 191, 1]).all()


@places
def test_an_operation_of_the_programs_own(w, on):
    def set_bit(bit, *, bits):
        time.sleep(0.002)
        bits |= 1 << bit

    either, bits = Reduction(np.bitwise_or, np.uint32(0)), np.zeros(3, np.uint32)
    for bit in range(16):
        w.submit(set_bit, bit, bits=Reduce(bits, either), on=on)
    w.drain()
    assert (bits == 0xFFFF).all()


@pytest.mark.parametrize("length", [4, 20000])
def test_a_private_copy_that_a_thread_keeps_stays_valid(w, length):
    total, kept, both = np.zeros(length), [], threading.Barrier(2)

    def keep(total):
        both.wait(20)
        total += 1
        kept.append(total)

    for _ in range(2):
        w.submit(keep, Reduce(total), on="thread")
    w.drain()
    w.close()
    assert (total == 2).all() and sorted(it[-1] for it in kept) == [1, 2]


def test_nested_tasks_accumulate_into_their_parents_copy(w):
    total, both = np.zeros(4), threading.Barrier(2)

    def parent(total):
        both.wait(20)
        worker = current_worker()
        [worker.submit(add, Reduce(total), 1, 0.002, on="thread") for _ in range(3)][-1].result()

    for _ in range(2):
        w.submit(parent, Reduce(total), on="thread")
    w.drain()
    assert (total == 6).all()


def test_a_child_that_dies_while_it_reduces_cancels_the_readers(w):
    def die(total):
        total += 100
        os.kill(os.getpid(), signal.SIGKILL)

    total = np.zeros(4)
    dying, reader = w.submit(die, Reduce(total)), w.submit(np.sum, In(total))
    pytest.raises(WorkerDied, dying.result)
    pytest.raises(CancelledError, reader.result)


@places
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_loop_slices_any_axis(w, on, axis):
    whole = np.full((13, 12, 24), -1)
    x = whole[1:, :, ::2]
    assert w.parallel_for(range(6), number, Sliced(Out(x), axis, 2), axis, 2, on=on).result() is None
    assert (np.moveaxis(x, axis, -1) == np.arange(12)).all()
    assert (whole[0] == -1).all() and (whole[..., 1::2] == -1).all()


@places
def test_a_slice_has_the_halo_and_chunks_keep_to_the_grain(w, on):
    def differ(chunk, x, y):
        assert (chunk.start + 5) % 7 == 0 and not x.flags.writeable
        y[:] = x[2:] - x[:-2]

    x, y = np.arange(102) ** 2, np.zeros(100, np.int64)
    w.parallel_for(range(-5, 95), differ, Sliced(In(x)), y=Sliced(y), grain=7, on=on).result()
    assert (y == x[2:] - x[:-2]).all()


@places
@pytest.mark.parametrize("update", [Reduce, Commute])
@pytest.mark.parametrize("length", [0, 1, 1000])
def test_the_chunks_update_one_array(w, on, update, length):
    x, total = np.arange(length) + 1, np.zeros(1, np.int64)
    w.parallel_for(range(length), add_up, Sliced(In(x)), update(total), on=on).result()
    assert total[0] == x.sum()


@places
def test_a_chunk_that_raises_fails_the_loop(w, on):
    def check(chunk):
        if 50 in chunk:
            raise KeyError(50)

    pytest.raises(KeyError, w.parallel_for(range(100), check, on=on).result)


@places
def test_loops_and_reductions_are_captured(w, on):
    x, total = np.zeros(100, np.int64), np.zeros(1, np.int64)
    with w.capture() as graph:
        w.parallel_for(range(100), number, Sliced(Out(x)), on=on)
        w.parallel_for(range(100), add_up, Sliced(In(x)), Reduce(total), on=on)
        w.submit(add, Reduce(total), 50, on=on)
    for _ in range(3):
        graph.launch()
    w.drain()
    assert total[0] == 15000


@places
def test_a_captured_loop_takes_other_arrays(w, on):
    x, total = np.zeros(100, np.int64), np.zeros(1, np.int64)
    with w.capture(In(x), InOut(total)) as graph:
        w.parallel_for(range(100), add_up, Sliced(In(x)), Reduce(total), on=on)
    other = np.ones(1, np.int64)
    graph.launch(np.arange(100), other).result()
    assert (total[0], other[0]) == (0, 4951)


def test_a_loop_spreads_over_hosts():
    x, total = np.zeros(100, np.int64), np.zeros(1, np.int64)
    with Worker(level=4, num_hosts=2, num_threads=1) as w:
        w.parallel_for(range(100), number, Sliced(Out(x)), on="thread")
        w.parallel_for(range(100), add_up, Sliced(In(x)), Reduce(total), on="thread").result()
    assert total[0] == 4950


def test_what_is_refused(w):
    x = np.zeros(10)
    for error, words, attempt in [
        (TypeError, "NumPy array", lambda: Reduce([1.0])),
        (ValueError, "must be a Reduction", lambda: Reduce(x, "mean")),
        (TypeError, "not built in", lambda: Reduce(x.astype(complex))),
        (TypeError, "is for int8", lambda: Reduce(x, Reduction(max, np.int8(0)))),
        (TypeError, "NumPy number", lambda: Reduction(max, 0)),
        (ValueError, "`axis` is 1", lambda: Sliced(x, 1)),
        (TypeError, "whole argument", lambda: w.submit(len, [Commute(x)])),
        (TypeError, "only parallel_for", lambda: w.submit(len, Sliced(x))),
        (ValueError, "max_retries", lambda: w.submit(len, Reduce(x), max_retries=1)),
        (TypeError, "step of 1", lambda: w.parallel_for(range(0, 10, 2), len)),
        (ValueError, "too few", lambda: w.parallel_for(range(11), number, Sliced(x))),
        (ValueError, "positive stride", lambda: w.parallel_for(range(10), number, Sliced(x[::-1]))),
        (ValueError, "exactly 9 slices", lambda: w.parallel_for(range(9), number, Sliced(x))),
        (ValueError, "every chunk would", lambda: w.parallel_for(range(10), number, InOut(x))),
    ]:
        with pytest.raises(error, match=words):
            attempt()
