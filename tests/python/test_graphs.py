"""Graphs with arguments, temporaries, branches and loops."""

import gc
import time

import numpy as np
import pytest
from distworker import In, InOut, Out, Worker

PLACES = pytest.mark.parametrize("on", ["thread", "sub"])


def affine(x, y, factor, offset=0):
    y[...] = x * factor + offset


def capture_affine(w, on):
    """y = 6x + 1 in its first row, and 10x + 1 in its second."""
    x, y = w.array((2, 3), np.float64), np.zeros((2, 3))
    with w.capture(In(x), Out(y)) as graph:
        hidden = graph.temporary((2, 3))
        w.submit(affine, In(x[0]), Out(hidden[0]), 3, on=on)
        w.submit(affine, In(x[1]), Out(hidden[1]), 5, on=on)
        w.submit(affine, In(hidden), y=Out(y), factor=2, offset=1, on=on)
    return graph


def expected(x):
    return x * [[6], [10]] + 1


@PLACES
def test_a_launch_takes_other_arrays(w, on):
    graph = capture_affine(w, on)
    inputs = [np.arange(6.0).reshape(2, 3) + at for at in range(8)]
    outputs = [w.array((2, 3), np.float64) if at % 2 else np.zeros((2, 3)) for at in range(8)]
    job = w.job()
    for x, y in zip(inputs, outputs, strict=True):
        job.launch(graph, x, y, priority=1)
    job.wait()
    np.testing.assert_array_equal(outputs, [expected(x) for x in inputs])
    in_place = inputs[3].copy()
    graph.launch(in_place, in_place).result()
    np.testing.assert_array_equal(in_place, expected(inputs[3]))


def meet(arrived, index, kept):
    kept[0] = index[0]
    with arrived.open("ab") as file:
        file.write(b"x")
    while arrived.stat().st_size < 2:
        time.sleep(0.001)


@PLACES
def test_launches_run_at_once_each_with_its_own_temporaries(w, on, tmp_path):
    arrived = tmp_path / "arrived"
    arrived.touch()
    index, answer = np.zeros(1), np.zeros(1)
    with w.capture(In(index), Out(answer)) as graph:
        kept = graph.temporary(1)
        w.submit(meet, arrived, In(index), Out(kept), on=on)
        w.submit(affine, In(kept), Out(answer), 1, on=on)
    answers = np.zeros((2, 1))
    for future in [graph.launch(np.array([at + 1.0]), answers[at]) for at in range(2)]:
        future.result(20)
    assert answers.tolist() == [[1], [2]]


def refuse_negative(x):
    if x[0] < 0:
        raise ArithmeticError(f"{x[0]} is negative")


@PLACES
def test_each_launch_has_its_own_exception(w, on):
    x = np.zeros(1, int)
    with w.capture(In(x)) as graph:
        w.submit(refuse_negative, In(x), on=on)
    futures = {value: graph.launch(np.array([value])) for value in (-1, 1, -2, 2)}
    assert [str(it.exception()) for it in futures.values()] == [
        "-1 is negative",
        "None",
        "-2 is negative",
        "None",
    ]


def decrement(count):
    count -= 1


def append(number, digit):
    number[0] = number[0] * 10 + digit


@PLACES
def test_branches_loops_and_a_captured_launch(w, on):
    left, number = np.zeros(1, np.int32), np.zeros(1, int)
    with w.capture(left, number) as inner, inner.while_(left):
        w.submit(decrement, InOut(left), on=on)
        with inner.switch(left):
            w.submit(append, number, 1, on=on)
            inner.next_case()
            w.submit(append, number, 2, on=on)
        with inner.if_(left):
            w.submit(append, number, 8, on=on)
            inner.else_()
            w.submit(append, number, 9, on=on)
    with w.capture(number) as outer:
        count = outer.temporary(1, np.int32)
        w.submit(affine, 0, Out(count), 0, 3, on=on)
        inner.launch(count, number)
    del inner
    gc.collect()
    result = np.zeros(1, int)
    outer.launch(result).result()
    assert (result[0], number[0]) == (82819, 0)


def test_a_thread_task_of_a_captured_launch_reports_to_the_outer_launch(w):
    fixed = np.array([-7])
    with w.capture() as inner:
        w.submit(refuse_negative, In(fixed), on="thread")
    with w.capture() as outer:
        w.submit(int, on="thread")
        inner.launch()
    assert str(outer.launch().exception()) == "-7 is negative"


def test_an_outer_capture_rebinds_the_fixed_array_of_an_inner_graph_or_refuses(w):
    x, y = np.ones(1, np.int32), np.ones(1, np.int32)
    with w.capture() as in_child:
        w.submit(decrement, InOut(x), on="sub")
    with w.capture() as on_thread:
        w.submit(decrement, InOut(x), on="thread")
    with w.capture() as around:
        on_thread.launch()
    with w.capture(InOut(x)) as outer:
        in_child.launch()
        for inner in on_thread, around:
            with pytest.raises(ValueError, match="fixed memory"):
                inner.launch()
    outer.launch(y).result()
    assert (x[0], y[0]) == (1, 0)


def test_a_task_launches_a_graph(w):
    graph, x, y = capture_affine(w, "sub"), np.ones((2, 3)), np.zeros((2, 3))
    w.submit(lambda x, y: graph.launch(x, y).result(), In(x), Out(y), on="thread").result()
    np.testing.assert_array_equal(y, expected(x))


def test_a_graph_runs_on_hosts():
    with Worker(level=4, num_hosts=2, num_sub_workers=1, num_threads=1) as w:
        for on in ("thread", "sub"):
            x, y = np.ones((2, 3)), np.zeros((2, 3))
            capture_affine(w, on).launch(x, y).result()
            np.testing.assert_array_equal(y, expected(x))


def test_what_does_not_fit_is_refused(w):
    graph, good = capture_affine(w, "sub"), np.zeros((2, 3))
    for arrays, error, text in [
        ((good,), TypeError, "takes 2 arrays"),
        ((good, [1]), TypeError, "NumPy array"),
        ((good, np.zeros((3, 2))), ValueError, "shape"),
        ((good, np.zeros((2, 3), np.int64)), ValueError, "int64"),
        ((good, np.zeros((2, 3), order="F")), ValueError, "Fortran"),
        ((good, np.zeros((2, 6))[:, ::2]), ValueError, "contiguous"),
        ((good, In(good)), ValueError, "the graph writes it"),
    ]:
        with pytest.raises(error, match=text):
            graph.launch(*arrays)
    with pytest.raises(RuntimeError, match="not being captured"):
        graph.temporary(1)
    with pytest.raises(ValueError, match="DIST_IN"), w.capture(In(good)):
        w.submit(decrement, good)
    with pytest.raises(ValueError, match="before a task has written"), w.capture(good) as faulty:
        w.submit(decrement, faulty.temporary(1))
    with pytest.raises(TypeError, match="one int32"), w.capture() as faulty, faulty.if_(good):
        pass
    with pytest.raises(KeyError), w.capture() as faulty, faulty.if_(np.zeros(1, np.int32)):
        raise KeyError
    assert w.submit(int, 1).result() == 1
