"""A program gives what it would if each `submit` were a plain call, or an error that says why not."""

import dataclasses
import functools
import gc
import multiprocessing
import os
import signal
import threading
import time
import weakref

import distworker
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from conftest import eventually
from distworker import In, InOut, Out, Worker

PLACES = pytest.mark.parametrize("on", ["sub", "thread"])
STARTS = pytest.mark.parametrize("spawn", [False, True])
# Below and above the size at which a child maps an argument, and does not copy it.
SIZES = pytest.mark.parametrize("size", [100, 100_000])
KEPT = {}


def keep(value):
    KEPT["value"] = value


def kept_mean(*_):
    return float(KEPT["value"].mean())


def fill(target, value):
    target[...] = value


def echo(value):
    return value


@pytest.fixture
def one():
    with Worker(num_sub_workers=1) as worker:
        yield worker


@SIZES
@pytest.mark.parametrize("source", ["plain", "result", "returned view"])
def test_a_kept_argument_is_not_overwritten(one, size, source):
    ones = one.submit(np.ones, size) if source == "result" else np.ones(size)
    one.submit((lambda x: (keep(x), x[1:])) if source == "returned view" else keep, ones).result()
    del ones
    for value in 3, 4:
        others = one.submit(np.full, size, 5.0), np.full(size, float(value))
        assert one.submit(kept_mean, *others).result() == 1


def test_a_kept_arena_array_is_shared_until_the_child_lets_go(one):
    a = one.share(np.ones(1000))
    one.submit(keep, a[10:]).result()
    a[:] = 2
    del a
    others = [one.share(np.full(1000, 9.0)) for _ in range(4)]
    assert one.submit(kept_mean).result() == 2
    del others
    assert one.counters().arena_in_use == 8000
    one.submit(keep, None).result()
    assert one.counters().arena_in_use == 0

    one.submit(keep, one.array(8)).result()
    one.submit(signal.raise_signal, signal.SIGKILL).exception()
    eventually(lambda: one.counters().arena_in_use == 0)


def test_what_a_captured_task_keeps_outlives_the_graph(one):
    with one.capture() as graph:
        one.submit(keep, In(one.share(np.ones(1000))))
    graph.launch().result()
    del graph
    gc.collect()
    others = [one.share(np.full(1000, 9.0)) for _ in range(4)]
    assert one.submit(kept_mean, others).result() == 1


@dataclasses.dataclass
class Batch:
    data: np.ndarray

    def total(self):
        return self.data.sum()


def closure_over(a):
    return lambda: a.sum()


HOLDERS = {
    "list": lambda a: (lambda v: v[0].sum(), [a]),
    "dataclass": lambda a: (lambda v: v.data.sum(), Batch(a)),
    "method": lambda a: (Batch(a).total,),
    "closure": lambda a: (closure_over(a),),
    "partial": lambda a: (functools.partial(np.sum, a),),
    "masked": lambda a: (np.sum, np.ma.masked_array(a)),
    "memoryview": lambda a: (lambda v: v[0].sum(), [np.asarray(memoryview(a))]),
    "arrow": lambda a: (lambda v: sum(v.to_pylist()), pa.array(a)),
    "pandas": lambda a: (lambda v: v["x"].sum(), pd.DataFrame({"x": a}, copy=False)),
    "many": lambda a: (lambda v: sum(v).sum(), [a] + [np.zeros(3) for _ in range(1500)]),
}


@PLACES
@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_an_array_orders_a_task_wherever_it_is(w, on, holder):
    for a in np.zeros(3), w.array(3):
        call, gate = holder(a), w.event()
        w.submit(fill, Out(a), 2, after=gate)
        # The call with many arrays may wait in `submit`.
        threading.Timer(0.05, gate.set_result, [None]).start()
        assert w.submit(*call, on=on).result() == 6


def test_an_array_of_objects_waits_for_a_thread_that_writes_it(w):
    a = np.array([None, None])
    w.submit(lambda x: (time.sleep(0.05), fill(x, "set")), a, on="thread")
    assert w.submit(list, a).result() == ["set", "set"]


def test_a_write_that_cannot_come_back_is_an_error(w):
    calls = [
        (lambda v: fill(v[0], 1), [np.zeros(2)]),
        (lambda v: fill(v, 1), np.array([None, None])),
        (lambda v: fill(v, np.ma.masked), np.ma.masked_array(np.zeros(2))),
        (lambda v: fill(v, 1), w.submit(lambda: (time.sleep(0.1), np.zeros(2))[1])),
    ]
    for future in [w.submit(*call) for call in calls]:
        with pytest.raises(ValueError, match="marked `Out` or `InOut`"):
            future.result()


@PLACES
def test_writes_come_back(w, on, tmp_path):
    mapped = np.memmap(tmp_path / "file", float, "w+", shape=2)
    masked = np.ma.masked_array(np.zeros(2), [False, False])
    batch, arena = Batch(np.zeros(2)), w.array(2)
    w.submit(fill, mapped, 1, on=on)
    w.submit(lambda m: (fill(m, 2), m.__setitem__(0, np.ma.masked)), masked, on=on)
    w.submit(lambda b: fill(b.data, 3), InOut(batch), on=on)
    w.submit(lambda v: fill(v[0], 4), [np.asarray(memoryview(arena))], on=on)
    w.drain()
    assert np.fromfile(tmp_path / "file").tolist() == [1, 1] and masked.tolist() == [None, 2]
    assert batch.data.tolist() == [3, 3] and arena.tolist() == [4, 4]


class Tagged(np.ndarray):
    pass


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("mark", [echo, In, InOut, lambda a: [a]])
def test_subclasses_and_dtypes_survive(w, mark):
    def describe(a):
        a = a[0] if type(a) is list else a
        dtype = a.dtype
        return (
            type(a),
            repr(a),
            getattr(a, "unit", None),
            dtype.char,
            dtype.metadata,
            dtype.isalignedstruct,
        )

    tagged = np.ones(2).view(Tagged)
    tagged.unit = "m"
    fields = {"names": ["a", "b"], "formats": ["u1", "f8"], "offsets": [0, 8]}
    dtypes = [
        "l",
        "q",
        float,
        np.dtype(float, metadata={"k": 1}),
        fields,
        np.dtype(fields, align=True),
        "M8[s]",
    ]
    arrays = [np.matrix([[1, 2]]), tagged, np.rec.array([(1, 2.0)]), np.ma.masked_equal([1, 2], 2)]
    for a in arrays + [np.zeros((2, 3), dtype).T[::2] for dtype in dtypes]:
        assert w.submit(describe, mark(a)).result() == describe(a)
        assert describe(w.submit(echo, mark(a)).result()) == describe(a)


@PLACES
def test_a_result_is_the_callers_own(w, on):
    a = w.share(np.ones(4))
    futures = [w.submit(it, In(a), on=on) for it in (lambda x: x[:2], lambda x: Batch(x[:2]))]
    w.submit(fill, a, 9).result()
    for result in futures[0].result(), futures[1].result().data:
        assert result.flags.writeable and result.tolist() == [1, 1]
    with pytest.raises(ValueError, match="read-only"):
        w.submit(fill, In(a), 0, on=on).result()


@PLACES
def test_captured_arguments_stay_as_they_were(w, on):
    def note(out, numbers):
        numbers.append(1)
        out += sum(numbers)

    out, numbers = w.array(1), [1]
    with w.capture() as graph:
        w.submit(note, out, numbers, on=on)
    numbers.append(100)
    graph.launch(), graph.launch().result()
    assert out[0] == 4


def test_a_thread_sees_its_closure_as_it_was_at_submit(w):
    gate, count = w.event(), 0

    def bump():
        nonlocal count
        count += 1

    futures = [w.submit(lambda: i, on="thread", after=gate) for i in range(3)]  # noqa: B023
    # What a task assigns to is shared, so a later task sees it.
    shared = w.submit(lambda: count, on="thread", after=w.submit(bump, on="thread", after=gate))
    gate.set_result(None)
    assert [it.result() for it in futures] == [0, 1, 2] and shared.result() == count == 1


def test_a_keyword_that_the_function_takes_too_is_refused(w):
    def job(x, priority=0):
        return priority

    for function in job, functools.partial(job), functools.wraps(job)(lambda *a, **k: job(*a, **k)):
        for _ in range(2):
            with pytest.raises(TypeError, match="`priority` is a keyword of submit"):
                w.submit(function, 1, priority=5)
            assert w.submit(function, 1, 7, priority=5).result() == 7
    assert w.submit(functools.partial(job, priority=3), 1, priority=5).result() == 3
    with pytest.raises(TypeError, match="`on`"):
        w.submit(pd.merge, None, None, on="thread")


def test_a_pipes_end_is_passed_and_not_its_number(w):
    ours, theirs = multiprocessing.Pipe()
    w.submit(lambda end: end.send("hello"), theirs).result()
    assert ours.poll(20) and ours.recv() == "hello"


@STARTS
def test_variables_are_as_at_submit_or_as_the_initializer_has_set_them(script, tmp_path, spawn):
    (tmp_path / "settings.py").write_text("RATE = 1\ndef rate(): return RATE\n")
    program = f"""
        import bz2, functools, importlib, pathlib, sys, threading, xml.dom.minidom, zlib
        import numpy as np
        import settings
        from distworker import Worker
        sys.dont_write_bytecode = True
        OFFSET, SCALE, codec, TABLE, CACHE, NOTHING = 0, 1, zlib, {{"k": 1}}, {{}}, object()
        DATA = np.zeros(2)
        class Model:
            scale, weights = 1, None
            def apply(self): return self.scale * SCALE, self.weights
        def prepare(value, shared):
            globals()["OFFSET"] = CACHE["value"] = Model.weights = value
            CACHE["shared"] = shared
        def helper(): return SCALE
        @functools.lru_cache
        def cached(): return SCALE
        def look(model):
            return (
                OFFSET, helper(), codec.__name__, TABLE["k"], CACHE["value"], DATA.sum(), model.apply(),
                settings.RATE, settings.rate(), xml.dom.minidom.__name__[-3:], CACHE["shared"].sum(),
            )
        w = Worker(num_sub_workers=1, spawn={spawn})
        shared = w.array(1)
        w._setup.initializer, w._setup.initargs = prepare, (100, shared)
        with w:
            print(*w.submit(look, Model()).result(), w.submit(lambda: OFFSET + cached()).result())
            future = w.submit(Model)
            SCALE, codec, TABLE["k"], DATA[:], Model.scale, settings.RATE, shared[0] = 2, bz2, 3, 4, 5, 6, 7
            assert type(future.result()) is Model and Model.scale == 5
            print(*w.submit(look, Model()).result())
            def helper(): return "new"
            @functools.lru_cache
            def cached(): return 1000
            pathlib.Path("settings.py").write_text("RATE = 8\\ndef rate(): return -RATE\\n\\n")
            importlib.reload(settings)
            OFFSET = 9
            print(*w.submit(look, Model()).result(), w.submit(lambda: OFFSET + cached()).result())
            TABLE = threading.Lock()
            print(w.submit(look, Model()).exception())
    """
    assert script(program).finish().splitlines() == [
        "100 1 zlib 1 100 0.0 (1, 100) 1 1 dom 0.0 101",
        "100 2 bz2 3 100 8.0 (10, 100) 6 6 dom 7.0",
        "9 new bz2 3 100 8.0 (10, 100) 8 -8 dom 7.0 1009",
        (
            "the task needs the variable 'TABLE', which has no pickle. "
            "TypeError: cannot pickle '_thread.lock' object"
        ),
    ]


@STARTS
def test_variables_that_are_reached_indirectly(script, tmp_path, spawn):
    (tmp_path / "config.py").write_text("RATE = 1\n")
    program = f"""
        import config, numpy as np
        from distworker import Worker
        K, W = 1, np.zeros(1)
        class Model:
            def rate(self): return 0
        def imports():
            from config import RATE
            return RATE
        def step():
            global W
            W = W + 1
            return W[0]
        with Worker(num_sub_workers=1, spawn={spawn}) as w:
            print(w.submit(Model().rate).result(), w.submit(step).result(), w.submit(step).result())
            config.RATE, K, W[:], Model.rate = 2, 3, 100, (lambda it: lambda self: it[0])([4])
            calls = [imports], [getattr, config, "RATE"], [lambda: eval("K")], [Model().rate], [step]
            print(*(w.submit(*call).result() for call in calls))
    """
    assert script(program).finish() == "0 1.0 2.0\n2 2 3 4 101.0\n"


@STARTS
def test_a_child_sees_what_is_registered_with_singledispatch(script, spawn):
    program = f"""
        import functools
        from distworker import Worker
        @functools.singledispatch
        def name(x): return "object"
        @name.register
        def _(x: list): return name(x[0]) + SUFFIX
        def use(x): return name(x)
        SUFFIX = "s"
        with Worker(num_sub_workers=1, spawn={spawn}) as w:
            for function in None, lambda x: "int", lambda x: "number":
                if function:
                    name.register(int, function)
                print(w.submit(name, 1).result(), w.submit(use, [1]).result())
    """
    assert script(program).finish() == "object objects\nint ints\nnumber numbers\n"


@STARTS
def test_a_child_sees_a_del(script, tmp_path, spawn):
    (tmp_path / "config.py").write_text("RATE = 1\n")
    program = f"""
        import config
        from distworker import Worker
        class Base:
            def name(self): return "base"
        class Model(Base):
            def name(self): return "model"
        def early(): return EARLY
        def late(): return LATE
        def rate(): return config.RATE
        def show():
            futures = [w.submit(it) for it in (early, late, rate, Model().name, lambda: Model().name())]
            print(*(type(it.exception()).__name__ if it.exception() else it.result() for it in futures))
        EARLY = 1
        with Worker(num_sub_workers=1, spawn={spawn}) as w:
            LATE = 2
            show()
            del EARLY, LATE, config.RATE, Model.name
            show()
            EARLY, LATE, config.RATE = 1, 2, 1
            show()
    """
    assert script(program).finish().splitlines() == [
        "1 2 1 model model",
        "NameError NameError AttributeError base base",
        "1 2 1 base base",
    ]


@STARTS
def test_a_sentinel_keeps_its_identity(script, tmp_path, spawn):
    (tmp_path / "config.py").write_text(
        "UNSET = object()\ndef is_unset(x=UNSET): return x is UNSET\n"
    )
    program = f"""
        import config
        from distworker import Worker
        MISSING = object()
        def early(x=MISSING): return x is MISSING
        with Worker(num_sub_workers=1, spawn={spawn}) as w:
            def late(x=MISSING): return x is MISSING
            calls = [[early], [late], [early, MISSING], [early, object()], [early, config.UNSET]]
            calls += [config.is_unset], [config.is_unset, config.UNSET]
            for _ in range(2):
                assert [w.submit(*it).result() for it in calls] == [it[0](*it[1:]) for it in calls]
                assert w.submit(lambda: MISSING).result() is MISSING
                MISSING = object()
    """
    script(program).finish()


@PLACES
def test_a_memoryview_stays_one_and_orders_its_task(w, on):
    a, gate = np.zeros((2, 2)), w.event()
    w.submit(fill, a, 1, after=gate)
    future = w.submit(lambda m: (type(m), m.tolist()), memoryview(a), on=on)
    gate.set_result(None)
    assert future.result() == (memoryview, [[1, 1], [1, 1]])
    result = w.submit(echo, memoryview(b"ab"), on=on).result()
    assert type(result) is memoryview and result == b"ab"


def test_any_change_to_a_marked_object_comes_back(w):
    def step(batch):
        batch.data += 1
        batch.extra, batch.steps = batch.extra + 2, 1
        batch.losses += 1, None

    batch = Batch(data := np.zeros(2))
    batch.extra, batch.losses = np.zeros(1), []
    w.submit(step, InOut(batch)).result()
    assert batch.data is data and data.tolist() == [1, 1] and batch.extra.tolist() == [2]
    assert (batch.steps, batch.losses) == (1, [1, None])


@PLACES
def test_an_array_is_writable_if_any_object_that_holds_it_is_marked_so(w, on):
    def add(source, target):
        time.sleep(0.01)
        target.data += source.data + 1

    a = np.zeros(2)
    same = Batch(a)
    for source, target in (Batch(a), Batch(a)), (In(Batch(a)), Batch(a)), (same, same):
        w.submit(add, source, InOut(target), on=on)
        w.submit(lambda target, source: add(source, target), InOut(target), source, on=on)
    assert w.submit(np.sum, In(a), on=on).result() == 2 * 63


def test_a_marked_frame_is_written_unless_a_lazy_copy_would_change_too(w):
    def put(frame):
        frame.loc[0, "x"] = frame["y"].sum() + len(frame.groupby("name").sum())

    frame = pd.DataFrame({"x": np.zeros(2), "y": [1, 2], "name": ["a", "b"]})
    w.submit(put, InOut(frame)).result()
    assert frame["x"].tolist() == [5, 0]
    if int(pd.__version__.partition(".")[0]) >= 3:
        lazy = frame.copy(deep=False)
        with pytest.raises(ValueError, match="shares its data"):
            w.submit(put, InOut(lazy))


def test_an_inherited_object_stays_itself_and_an_unused_one_needs_no_pickle(script):
    program = """
        import threading
        from distworker import Worker
        NOTHING, LOCK = object(), threading.Lock()
        def look(value=NOTHING):
            with LOCK:
                return value is NOTHING
        class Trainer:
            def train(self): return w.submit(self.step)
            def step(self): return look()
        with Worker(num_sub_workers=1) as w:
            print(Trainer().train().result())
    """
    assert script(program).finish() == "True\n"


@STARTS
def test_children_share_the_cpus(spawn, monkeypatch):
    def threads():
        import threadpoolctl

        return {it["num_threads"] for it in threadpoolctl.threadpool_info()}

    for name in [it for it in os.environ if it.endswith("_NUM_THREADS")]:
        monkeypatch.delenv(name)
    cpus = os.sched_getaffinity(0)
    with Worker(num_sub_workers=2, spawn=spawn) as w:
        assert max(w.submit(threads).result()) <= max(len(cpus) // 2, 1)


def test_a_nested_failure_is_raised_once_and_a_parent_can_handle_it(w):
    def parent(a, handles):
        nested = distworker.current_worker().submit(lambda _: 1 / 0, InOut(a))
        return handles and type(nested.exception())

    assert w.submit(parent, w.array(4), True, on="thread").result() is ZeroDivisionError
    w.submit(parent, w.array(4), False, on="thread")
    with pytest.raises(distworker.TaskFailed, match="ZeroDivisionError"):
        w.drain()
    w.drain()


def test_a_reported_failure_holds_no_arrays(one):
    references = []
    for _ in range(20):
        read, written, later = np.ones(10), np.ones(10), np.ones(10)
        references += map(weakref.ref, (read, written, later))
        failing = one.submit(lambda *_: 1 / 0, In(read), Out(written))
        follower = one.submit(np.copyto, Out(later), In(written))
        eventually(follower.done)
        # Until the caller has been told, what the task should have written cancels its readers.
        assert one.submit(len, In(later)) and follower.cancelled()
        assert isinstance(failing.exception(), ZeroDivisionError)
        assert one.submit(len, In(written)).result() == 10
    del read, written, later
    assert not any(reference() is not None for reference in references)


def test_an_unreported_failure_holds_no_arrays_and_poisons_no_new_ones(one):
    for _ in range(20):
        written = np.ones(10)
        reference = weakref.ref(written)
        eventually(one.submit(lambda _: 1 / 0, Out(written[:5])).done)
        eventually(one.submit(len, In(written)).cancelled)
        del written
        assert reference() is None
        # NumPy gives this one the bytes of the last.
        assert one.submit(np.sum, In(np.ones(10))).result() == 10
    with pytest.raises(ZeroDivisionError):
        one.drain()


@STARTS
def test_a_child_has_the_environment_and_the_directory_of_its_submit(monkeypatch, tmp_path, spawn):
    def look():
        return [os.environ.get(it) for it in ("EARLY", "LATE", "OWN")], os.getcwd()

    (tmp_path / "late_module.py").write_text("VALUE = 7")
    monkeypatch.setenv("EARLY", "1")
    home, prepare = os.getcwd(), functools.partial(exec, "import os; os.environ['OWN'] = 'own'")
    with Worker(num_sub_workers=1, spawn=spawn, initializer=prepare) as w:
        gate = w.event()
        futures = [w.submit(look, after=gate)]
        with monkeypatch.context() as patch:
            patch.delenv("EARLY")
            patch.setenv("LATE", "2")
            futures.append(w.submit(look))
            patch.chdir(tmp_path)
            patch.setenv("OWN", "host")
            futures += w.submit(look), w.submit(look, after=gate)
            patch.syspath_prepend(tmp_path)
            assert w.submit(lambda: __import__("late_module").VALUE).result() == 7
        futures.append(w.submit(look))
        gate.set_result(None)
        first, moved = (["1", None, "own"], home), ([None, "2", "host"], str(tmp_path))
        expected = [first, ([None, "2", "own"], home), moved, moved, first]
        assert [it.result() for it in futures] == expected


def test_a_thread_fails_if_the_environment_that_it_reads_has_changed(w, monkeypatch, tmp_path):
    monkeypatch.setenv("EARLY", "1")
    cases = [
        (lambda: os.environ["EARLY"], lambda: monkeypatch.setenv("EARLY", "2"), "EARLY"),
        (lambda: os.getenv("LATE"), lambda: monkeypatch.setenv("LATE", "2"), "LATE"),
        (os.listdir, lambda: monkeypatch.chdir(tmp_path), "working directory"),
        # These cannot notice the change.
        (lambda: os.getenv("EARLY"), lambda: monkeypatch.setenv("OTHER", "2"), None),
        (os.listdir, lambda: monkeypatch.setenv("EARLY", "3"), None),
        (lambda: 1, lambda: monkeypatch.chdir("/"), None),
    ]
    for function, change, name in cases:
        expected, gate = function(), w.event()
        future = w.submit(function, on="thread", after=gate)
        change()
        gate.set_result(None)
        if name is None:
            assert future.result() == expected
        else:
            with pytest.raises(ValueError, match=f"{name}.* has changed since `submit`"):
                future.result()
    w.submit(os.chdir, tmp_path, on="thread").result()
    w.submit(lambda: os.environ.update(EARLY="4"), on="thread").result()
    assert (os.getcwd(), os.environ["EARLY"]) == (str(tmp_path), "4")


def test_any_way_to_a_file_sees_the_directory(one, monkeypatch, tmp_path):
    def save(a, name):
        np.savetxt(name, a)

    writers = lambda a, name: a.tofile(name), lambda a, name: save(a + 1, name), save
    for at, writer in enumerate((*writers, lambda a, name: open(name, "w").close())):
        (folder := tmp_path / str(at)).mkdir()
        monkeypatch.chdir(folder)
        one.submit(writer, np.ones(1), "file").result()
        assert os.listdir(folder) == ["file"]


class Exporter:
    """A tensor of some other library."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_dlpack(w):
    source, target = np.arange(4.0), np.zeros(2)
    w.submit(lambda a, b: fill(b, a[::2] + 1), In(Exporter(source)), Out(Exporter(target))).result()
    assert target.tolist() == [1, 3]
    shared = w.share(Exporter(source))
    assert shared.tolist() == [0, 1, 2, 3] and np.shares_memory(np.from_dlpack(shared), shared)
