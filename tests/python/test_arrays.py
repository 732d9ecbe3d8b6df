"""Arrays as arguments: what a task sees, what it may write, and what it waits for."""

import array
import gc
import random
import time
from typing import NamedTuple

import numpy as np
import pytest
from conftest import eventually
from distworker import In, InOut, Out, PerRank, Token, Worker
from numpy.lib.stride_tricks import as_strided

PLACES = pytest.mark.parametrize("on", ["sub", "thread"])


@pytest.fixture(params=["arena", "plain"])
def zeros(request, w):
    return w.array if request.param == "arena" else np.zeros


def fill(target, value):
    target[...] = value


def mix(source, target, salt):
    target[...] = (target * 3 + int(source.sum()) + salt) % 1009


def meet(_, flags, mine):
    """Returns only if the other task runs at the same time."""
    view = flags()
    view[mine] = 1
    eventually(view.all)


def test_an_arena_array_is_zeroed_and_not_copied(w):
    a = w.array((3, 5), np.float32)
    assert (a.shape, a.dtype, a.any(), a.flags.writeable) == ((3, 5), np.float32, False, True)
    assert w.submit(lambda x: x.ctypes.data, In(a[1:])).result() == a[1:].ctypes.data


@PLACES
def test_a_tile_is_written_and_nothing_else(w, zeros, on):
    a, b = zeros((4, 6)), zeros((4, 12))
    a[:], b[:] = 2, -1

    def scale(source, target, factor):
        target[:] = source * factor
        return target.sum()

    assert w.submit(scale, In(a), Out(b[:, 3:9]), 0.5, on=on).result() == 24
    assert b.tolist() == [[-1] * 3 + [1] * 6 + [-1] * 3] * 4


VIEWS = {
    "reversed": lambda a: a[::-1, ::-1],
    "transposed": lambda a: a.T,
    "every other": lambda a: a[..., ::2],
    "block": lambda a: a[1:3, 2:4, 1:5],
    "sparse": lambda a: a[::2, ::-3, 1::4],
    "column": lambda a: a[:, :, 2],
    "diagonal": lambda a: np.einsum("iij->ij", a),
    "element": lambda a: a[1, 2, 3, ...],
    "interleaved axes": lambda a: as_strided(a, (3, 3, 2), (16, 24, 400)),
    "empty": lambda a: a[:, 2:2],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_arrives_and_its_gaps_are_kept(w, zeros, view):
    a, expected = zeros((6, 6, 6)), np.arange(216.0).reshape(6, 6, 6)
    a[:] = expected
    assert np.array_equal(w.submit(np.array, In(view(a))).result(), view(expected))
    w.submit(fill, Out(view(a)), -1).result()
    fill(view(expected), -1)
    assert np.array_equal(a, expected)


def test_views_that_overlap_themselves_can_be_read(w, zeros):
    a = zeros(8)
    a[:] = range(8)
    for view in np.broadcast_to(a, (3, 8)), as_strided(a, (6, 3), (8, 8)):
        assert w.submit(np.ndarray.tolist, In(view)).result() == view.tolist()


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_match_their_serial_run(w, zeros, seed):
    rng = random.Random(seed)
    a, expected = zeros((6, 8, 8), np.int64), np.zeros((6, 8, 8), np.int64)

    def index():
        cuts = [slice(*sorted(rng.sample(range(size + 1), 2))) for size in a.shape]
        steps = [slice(None, None, rng.choice([1, 1, 2, -1, -3])) for _ in a.shape]
        return lambda array: array[*cuts][*steps]

    for salt in range(300):
        source, target = index(), index()
        w.submit(mix, In(source(a)), InOut(target(a)), salt, on=rng.choice(["sub", "thread"]))
        mix(source(expected), target(expected), salt)
    w.drain()
    assert np.array_equal(a, expected)


APART = {
    "tiles": lambda a: (a[..., :4], a[..., 4:]),
    "crops": lambda a: (a[:, :, 2:6, 1:4], a[:, :, 3:7, 4:7]),
    "steps": lambda a: (a[:, ::2, ::2, ::2], a[:, ::-1, 1::2, ::3].T),
    "unrelated steps": lambda a: (a[:, :, :7:2, 0:8:4], a[:, :, :7:3, 1:8:6]),
}


@pytest.mark.parametrize("views", APART.values(), ids=APART)
@pytest.mark.parametrize("is_staged", [False, True])
def test_views_that_interleave_run_together(views, is_staged):
    w = Worker(num_sub_workers=2)
    flags, tensor = w.array(2), (np.zeros if is_staged else w.array)((2, 3, 8, 8))
    get_flags = w.register(lambda: flags)
    with w:
        for mine, view in enumerate(views(tensor)):
            w.submit(meet, Out(view), get_flags, mine)
    assert flags.all()


@pytest.mark.parametrize("side", [8, 80])
def test_the_gaps_of_a_staged_view_are_the_callers(w, side):
    tensor, start = np.zeros((side, side, side)), w.event()
    w.submit(fill, InOut(tensor[1:-1, 1:-1, 1:-1]), 1, after=[start])
    w.submit(fill, Out(tensor[:, :, 0]), 2).result()
    start.set_result(None)
    tensor[:, :, -1] = 3
    w.drain()
    assert tensor.sum() == (side - 2) ** 3 + 5 * side**2


def test_a_view_with_more_gapped_axes_than_a_box_has(w, zeros):
    a = zeros((3,) * 10, np.uint8)
    a[...] = 1
    w.submit(fill, Out(a[(slice(2),) * 10]), 2).result()
    assert a.sum() == 3**10 + 2**10


@pytest.mark.parametrize(
    "dtype", [bool, ">i2", "float16", complex, "M8[ms]", "U3", [("x", "u1"), ("y", "f8", 2)]]
)
def test_element_types(w, zeros, dtype):
    a = zeros(5, dtype)
    assert w.submit(lambda x: (fill(x, 1), x.dtype)[1], Out(a)).result() == np.dtype(dtype)
    assert np.array_equal(a, np.ones(5, dtype))


@PLACES
def test_an_array_without_a_mark_is_read_and_written(w, zeros, on):
    a = zeros(3)
    for _ in range(50):
        w.submit(np.add, a, 1, out=a, on=on)
    w.drain()
    assert a.tolist() == [50] * 3


@PLACES
def test_marks_inside_containers(w, zeros, on):
    parts, total = [zeros(2) for _ in range(3)], zeros(2)
    for value, part in enumerate(parts):
        w.submit(lambda x, v: (time.sleep(0.02), fill(x, v)), Out(part), value + 1)
    job = {"parts": [In(part) for part in parts], "total": (Out(total),)}
    w.submit(lambda job: fill(job["total"][0], sum(job["parts"])), job, on=on).result()
    assert total.tolist() == [6, 6]


def test_an_arena_array_in_a_closure_is_shared_and_ordered(w):
    a = w.array(4)
    for _ in range(20):
        w.submit(lambda: fill(a[1:], a[1:] + 1))
    w.drain()
    assert a.tolist() == [0, 20, 20, 20]


def test_other_buffers(w):
    raw, numbers = bytearray(3), array.array("i", [1, 2])
    w.submit(lambda a, b, c: (fill(a, c), fill(b, b * 2)), Out(raw), InOut(numbers), In(b"abc"))
    w.drain()
    assert (raw, numbers.tolist()) == (b"abc", [2, 4])


def test_an_array_of_objects_goes_by_value(w):
    assert w.submit(list, np.array([{"a": 1}, None])).result() == [{"a": 1}, None]


def test_a_child_cannot_write_what_it_only_reads(w, zeros):
    with pytest.raises(ValueError, match="read-only"):
        w.submit(fill, In(zeros(3)), 1).result()


def test_a_failed_task_is_not_copied_back(w):
    a = np.zeros(3)
    assert isinstance(w.submit(lambda x: fill(x, 1) + 1, Out(a)).exception(), TypeError)
    assert not a.any()


def test_tokens_order_tasks(w):
    first = w.submit(lambda _: (time.sleep(0.05), time.monotonic())[1], Out(Token(4096, 8)))
    second = w.submit(lambda token: (time.monotonic(), token.address), In(Token(4100)))
    assert second.result()[0] >= first.result() and second.result()[1] == 4100


def test_a_task_keeps_its_arrays_alive(w):
    gate = w.submit(time.sleep, 0.05)
    sums = [w.submit(np.sum, In(np.full(100_000, i)), after=gate) for i in range(8)]
    gc.collect()
    assert [future.result() for future in sums] == [100_000 * i for i in range(8)]


def test_the_arena_is_used_again_after_the_tasks():
    with Worker(num_sub_workers=1, arena_bytes=4 << 20) as w:
        sums = []
        for i in range(24):
            a = w.array(1 << 20, np.uint8)
            a[0] = i
            sums.append(w.submit(lambda x: (time.sleep(0.002), int(x.sum()))[1], In(a)))
        assert [future.result() for future in sums] == list(range(24))
        del a
        assert w.counters().arena_in_use == 0
        with pytest.raises(MemoryError, match="arena"):
            w.array(5 << 20, np.uint8)


def test_an_array_outlives_its_worker():
    with Worker(num_sub_workers=1) as w:
        view, other = w.array(1 << 20)[5:], w.array(1 << 20)
        w.submit(fill, Out(view), 7)
    del w, other
    gc.collect()
    view += 1
    assert (view == 8).all()


def test_another_workers_array_is_staged(w):
    with Worker() as other:
        a = other.array(3)
    w.submit(fill, Out(a), 2).result()
    assert a.tolist() == [2] * 3


def test_undeclared_writes_are_found_on_request():
    w = Worker(num_sub_workers=1, check_writes=True)
    a = w.array(4096)
    stray = w.register(lambda: fill(a, 1))
    with w:
        assert w.submit(lambda x: fill(x, 1) or "fine", Out(a)).result() == "fine"
        assert "wrote" in str(w.submit(stray).exception())


@pytest.mark.parametrize(
    ("mark", "error", "words"),
    [
        (In([1, 2]), TypeError, "not list"),
        (In(np.array([None])), TypeError, "holds pointers"),
        (Out(b"constant"), ValueError, "read-only"),
        ([Out(np.zeros(1)) for _ in range(1025)], ValueError, "1024"),
    ],
)
def test_bad_marks_are_refused(w, mark, error, words):
    with pytest.raises(error, match=words):
        w.submit(print, mark)
    assert w.submit(abs, -1).result() == 1


def test_bad_arrays_are_refused(w):
    with pytest.raises(TypeError, match="pointers"):
        w.array(3, object)
    with pytest.raises(ValueError, match="negative"):
        w.array((-2, -2))
    with pytest.raises(ValueError, match="too large"):
        w.array((1 << 40, 1 << 40))
    assert w.array((0, 3)).shape == (0, 3) and w.array(()).shape == ()


class Pair(NamedTuple):
    source: np.ndarray
    target: np.ndarray


def copy_slowly(pair):
    time.sleep(0.05)
    pair.target[:] = pair.source


@PLACES
def test_a_shared_copy_that_is_read_only_needs_no_mark(w, on):
    source = w.share(np.arange(6).reshape(2, 3).T, "float32", readonly=True)
    assert source.flags.c_contiguous and source.dtype == np.float32 and not source.flags.writeable
    assert w.share(2.5).shape == () and w.share([]).flags.writeable
    target = w.array(2)
    # Only a task that reads nothing that it writes may be retried.
    w.submit(copy_slowly, Pair(source[1], Out(target)), on=on, max_retries=1)
    assert w.submit(np.ndarray.tolist, In(target)).result() == [1, 4]
    with pytest.raises(TypeError, match="holds pointers"):
        w.share([None])


def scale_own(source, target, name, *, factor):
    target[:] = source * factor
    return name


@PLACES
def test_each_member_gets_its_own_item(w, on):
    sources, targets = [w.share([1, 2]), In(np.array([3, 4]))], np.zeros((2, 2))
    arguments = PerRank(sources), PerRank(Out(targets)), PerRank("ab")
    future = w.submit(scale_own, *arguments, factor=PerRank([1, 10]), on=on, group_size=2)
    assert w.submit(np.ndarray.tolist, In(targets)).result() == [[1, 2], [30, 40]]
    assert future.result() == ["a", "b"]
    assert w.submit(abs, PerRank([-1]), on=on).result() == 1
    with pytest.raises(ValueError, match="3 items, but `group_size` is 2"):
        w.submit(abs, PerRank(range(3)), on=on, group_size=2)
    for bad in [PerRank({0: 1}), PerRank(PerRank([1])), [PerRank([1])], In(PerRank([1]))]:
        with pytest.raises(TypeError, match="PerRank"):
            w.submit(abs, bad, on=on)
