"""Lists, models and other mutable objects behave in a task as in a plain call, or the task fails."""

import argparse
import array
import collections
import dataclasses
import functools
import heapq
import io
import random
import sys
import threading
import time
import weakref

import numpy as np
import pandas as pd
import pytest
from conftest import eventually
from distworker import InOut, PerRank
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge

PLACES = pytest.mark.parametrize("on", ["sub", "thread"])
STARTS = pytest.mark.parametrize("spawn", [False, True])
SETTINGS = {"rate": 1}


@dataclasses.dataclass
class Config:
    rate: float = 1
    layers: list = dataclasses.field(default_factory=list)

    def describe(self):
        return self.rate, list(self.layers), SETTINGS["rate"]


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: int


class Guarded:
    """It leaves its lock out of its pickle."""

    def __init__(self):
        self.lock, self.count, self.old = threading.Lock(), 0, 0

    def __getstate__(self):
        return {name: it for name, it in vars(self).items() if name != "lock"}

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())

    def bump(self):
        with self.lock:
            self.count += 1
            del self.old


def frame():
    return pd.DataFrame({"x": [2.0, None], "name": ["a", "b"]})


def push(heap):
    """Nothing in its code shows that it changes its argument."""
    heapq.heappush(heap, len(heap))


# How to make an object, how to change it, and how to look at it.
CHANGES = {
    "list": (lambda: [3, 1], list.sort, list),
    "heap": (list, push, list),
    "nested": (lambda: {"a": ([],), "b": 1}, lambda d: (push(d["a"][0]), d.pop("b")), repr),
    "set": (lambda: {1}, lambda s: s.add(2), sorted),
    "deque": (lambda: collections.deque([1, 2], 2), lambda d: d.append(3), repr),
    "counter": (lambda: collections.Counter("aab"), lambda c: c.update("bc"), repr),
    "defaultdict": (lambda: collections.defaultdict(list), lambda d: push(d[1]), repr),
    "ordered": (lambda: collections.OrderedDict(a=1, b=2), lambda d: d.move_to_end("a"), repr),
    "bytearray": (lambda: bytearray(b"ab"), bytearray.reverse, repr),
    "array": (lambda: array.array("i", [1]), lambda a: a.append(2), repr),
    "dataclass": (Config, lambda c: (setattr(c, "rate", 2), push(c.layers)), repr),
    "slots": (lambda: Slotted(1), lambda s: object.__setattr__(s, "value", 2), repr),
    "namespace": (argparse.Namespace, lambda n: setattr(n, "x", 1), repr),
    "getstate": (Guarded, Guarded.bump, lambda g: g.__getstate__()),
    "stream": (io.StringIO, lambda s: s.write("text"), io.StringIO.getvalue),
    "random": (lambda: random.Random(0), lambda r: r.random(), lambda r: r.random()),
    "generator": (lambda: np.random.default_rng(0), lambda r: r.random(), lambda r: r.random()),
    "column": (frame, lambda f: f.insert(0, "y", [1, 2]), repr),
    "labels": (frame, lambda f: setattr(f, "columns", ["X", "N"]), repr),
    "pop": (frame, lambda f: f.pop("x"), repr),
    "series": (lambda: pd.Series([1]), lambda s: setattr(s, "name", "n"), repr),
}


@PLACES
@pytest.mark.parametrize("case", CHANGES.values(), ids=CHANGES)
def test_a_change_comes_back(w, on, case):
    make, change, look = case
    ours, plain = make(), make()
    w.submit(change, ours, on=on).result()
    change(plain)
    assert look(ours) == look(plain) != look(make())


@PLACES
def test_objects_stay_themselves_in_a_change(w, on):
    def link(nodes, extra):
        heapq.heappush(nodes, (1, [extra, nodes]))

    first, extra = (0, Config(), echo := lambda x: x, np.zeros(1)), Config()
    nodes = [first]
    w.submit(link, nodes, extra, on=on).result()
    assert nodes[0][1] is first[1] and nodes[0][2] is echo and nodes[0][3] is first[3]
    assert nodes[1][1][0] is extra and nodes[1][1][1] is nodes


@PLACES
def test_a_closure_is_written(w, on):
    total, seen = 0, []

    def add(n):
        nonlocal total
        total += n
        seen.append(n)

    for n in 1, 2:
        w.submit(add, n, on=on)
        w.drain()
    assert (total, seen) == (3, [1, 2])


def test_a_model_is_fitted_and_then_only_read(w):
    linear = pytest.importorskip("sklearn.linear_model")
    sparse = pytest.importorskip("scipy.sparse")
    x, y = sparse.csr_matrix(np.eye(4)), [0, 0, 1, 1]
    model, table = linear.LogisticRegression(), frame()
    w.submit(model.fit, x, y).result()
    assert model.predict(x).tolist() == y
    gate = w.event()

    def use(model, x, table):
        return (model.score(x + x, y), table.groupby("name")["x"].sum().max(), table.values.size)

    futures = [w.submit(use, model, x, table, after=gate) for _ in range(3)]
    gate.set_result(None)
    assert [it.result() for it in futures] == [(1, 2, 4)] * 3


def test_each_member_of_a_group_changes_its_own_item(w):
    heaps = [[], [0]]
    w.submit(push, PerRank(heaps), group_size=2).result()
    assert heaps == [[0], [0, 1]]


def test_a_change_that_a_later_task_has_missed_fails_both(w):
    rng, gate = np.random.default_rng(0), w.event()
    first = w.submit(lambda r: r.random(), rng, after=gate)
    second = w.submit(lambda r: r.bit_generator.state, rng, after=first)
    gate.set_result(None)
    with pytest.raises(ValueError, match="changed a PCG64, which a later task"):
        w.drain()
    with pytest.raises(ValueError, match="without the change that an earlier task"):
        second.result()
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize("later", ["sub", "thread"])
@PLACES
def test_a_later_task_that_has_run_first_is_a_conflict(w, on, later):
    heap, gate = [], w.event()
    first = w.submit(push, heap, on=on, after=gate)
    assert w.submit(len, heap, on=later).result() == 0
    gate.set_result(None)
    with pytest.raises(ValueError, match="changed a list, which a later task"):
        first.result()


@PLACES
def test_a_change_on_both_sides_is_a_conflict(w, on):
    heap, gate = [], w.event()
    future = w.submit(push, heap, on=on, after=gate)
    heap.append(5)
    gate.set_result(None)
    with pytest.raises(ValueError, match="also been changed elsewhere"):
        future.result()
    assert heap == [5]


def test_a_change_that_cannot_come_back_is_an_error_unless_nobody_could_see_it(w):
    def lock(config):
        config.lock = threading.Lock()

    for function, make in (lock, Config), (list, lambda: iter([1])):
        kept, gate = make(), w.event()
        futures = (w.submit(function, kept, after=gate), w.submit(function, make(), after=gate))
        gate.set_result(None)
        assert "cannot come back from a child" in str(futures[0].exception())
        assert futures[1].exception() is None


class Lazy:
    _table = None

    @functools.cached_property
    def size(self):
        return 2

    def look(self):
        self._table = self._table or {"lock": threading.Lock()}
        return self.size


def test_filling_a_cache_is_no_conflict(w):
    lazy, gate = Lazy(), w.event()
    futures = [w.submit(lazy.look, after=gate) for _ in range(3)]
    gate.set_result(None)
    assert [it.result() for it in futures] == [2] * 3


@PLACES
def test_objects_are_as_they_were_at_submit(w, on, monkeypatch):
    def look(config, options):
        time.sleep(0.002)
        return config.rate, list(config.layers), options["k"], SETTINGS["rate"]

    config, options, futures = Config(), {}, []
    for n in range(3):
        config.rate = options["k"] = n
        config.layers.append(n)
        monkeypatch.setitem(SETTINGS, "rate", n)
        futures += (w.submit(look, config, options, on=on), w.submit(config.describe, on=on))
    monkeypatch.undo()
    for n in range(3):
        layers = list(range(n + 1))
        assert futures[2 * n].result() == (n, layers, n, n)
        assert futures[2 * n + 1].result() == (n, layers, n)


class Model:
    bias = 0

    def __call__(self):
        return self.bias + SETTINGS["rate"]


def test_a_thread_fails_if_what_it_cannot_be_given_a_copy_of_has_changed(w, monkeypatch):
    table = frame()
    cases = [
        (lambda: Model.bias, lambda: monkeypatch.setattr(Model, "bias", 1), "Model.bias"),
        (lambda: Model()(), lambda: monkeypatch.setitem(SETTINGS, "rate", 2), "a dict"),
        (lambda: Model()(), lambda: monkeypatch.setitem(globals(), "SETTINGS", {}), "SETTINGS"),
        (lambda: table.shape, lambda: table.insert(0, "y", 0), "a DataFrame"),
    ]
    for function, change, name in cases:
        gate = w.event()
        future = w.submit(function, on="thread", after=gate)
        change()
        gate.set_result(None)
        with pytest.raises(ValueError, match=f"{name}'? has changed since `submit`"):
            future.result()


def test_threads_still_talk_through_their_objects(w):
    def report(log, value):
        log.append(value)

    def serve(log, state):
        report(log, "up")
        while not state["stop"]:
            time.sleep(0.001)

    log, state, node = [], {"stop": False}, Config()
    future = w.submit(serve, log, state, on="thread")
    eventually(lambda: log)
    state["stop"] = True
    future.result()
    for _ in range(20):
        w.submit(lambda: log.append(node), on="thread")
    w.drain()
    assert len(log) == 21 and log[1] is node
    assert w.submit(lambda c: [c], node, on="thread").result()[0] is node


def test_threads_that_follow_each_other_see_each_others_changes(w):
    heap, last = [], (gate := w.event())
    for on in "sub", "thread", "thread", "thread":
        last = w.submit(push, heap, on=on, after=last)
    length = w.submit(len, heap, on="thread", after=last)
    gate.set_result(None)
    assert length.result() == 4 and heap == [0, 1, 2, 3]


@pytest.mark.parametrize("source", ["sub", "thread"])
@PLACES
def test_the_caller_may_change_a_result_that_a_task_takes(w, on, source):
    for is_done in False, True:
        made, gate = w.submit(lambda: (np.ones(2), [1]), on=source), w.event()
        eventually(lambda: made.done() or not is_done)  # noqa: B023
        total = w.submit(lambda pair: pair[0].sum() + sum(pair[1]), made, on=on, after=gate)
        made.result()[0][:] = 5
        made.result()[1].append(5)
        gate.set_result(None)
        assert total.result() == 3
        assert w.submit(lambda pair: pair[0].sum() + sum(pair[1]), made, on=on).result() == 16


@pytest.mark.parametrize("source", ["sub", "thread"])
@PLACES
def test_a_task_may_change_a_result_that_nobody_else_looks_at(w, on, source):
    def extend(table):
        table["y"] = 1
        return table

    made = w.submit(frame, on=source)
    assert list(w.submit(extend, made, on=on).result()) == ["x", "name", "y"]
    for use in made.result, lambda: w.submit(len, made, on=on):
        with pytest.raises(ValueError, match="has changed its result"):
            use()

    made, gate = w.submit(list, on=source), w.event()
    pushed = w.submit(push, made, on=on, after=gate)
    assert w.submit(len, made, on=on).result() == 0
    gate.set_result(None)
    with pytest.raises(ValueError, match="changed the result of a future"):
        pushed.result()


@PLACES
def test_nothing_holds_the_objects_of_an_ended_task(w, on):
    references = []
    for change in repr, lambda c: push(c.layers), lambda c: 1 / 0:
        config = Config(np.zeros(1))
        references.append(weakref.ref(config.rate))
        future = w.submit(change, InOut(config), on=on)
        future.exception()
        del config, future
    assert [it() for it in references[:2]] == [None, None]
    assert not sys.modules["distworker._claims"].records


@STARTS
def test_a_child_drops_its_cache_when_the_caller_replaces_that(script, spawn):
    program = f"""
        from distworker import Worker
        CACHE = {{}}
        def cached(x): return CACHE.setdefault("first", x)
        with Worker(num_sub_workers=1, spawn={spawn}) as w:
            print(*w.map(cached, [1, 2]))
            CACHE = {{}}
            print(*w.map(cached, [3, 4]))
    """
    assert script(program).finish() == "1 1\n3 3\n"


@STARTS
def test_variables_that_hold_one_object_still_do(script, spawn):
    program = f"""
        import numpy as np
        from distworker import InOut, Worker
        A = B = [1]
        def same(): return A is B and TABLE["a"] is A, len(B)
        def is_global(x): return x is A
        def step(model): MODEL["w"] += 1; return model["w"][0]
        TABLE, MODEL = {{"a": A}}, {{"w": np.zeros(1)}}
        with Worker(num_sub_workers=1, spawn={spawn}) as w:
            def show(): print(*w.submit(same).result(), w.submit(is_global, A).result())
            def change():
                global A, B
                yield
                A.append(2)
                yield
                B = list(A)
                yield
                A = B = TABLE["a"] = []
                yield
            for _ in change():
                w.submit(lambda: len(A)).result()
                show()
            print(w.submit(step, InOut(MODEL)).result(), MODEL["w"][0])
    """
    lines = ["True 1 True", "True 2 True", "False 2 True", "True 0 True", "1.0 1.0"]
    assert script(program).finish().splitlines() == lines


@STARTS
def test_a_global_that_the_submitter_reads_comes_back(script, spawn):
    program = f"""
        from distworker import Worker
        LOSSES, STEPS, CACHE = [], 0, {{}}
        def train(x):
            global STEPS
            STEPS += 1
            LOSSES.append(x)
        def cached(x): return CACHE.setdefault("first", x)
        with Worker(num_sub_workers=1, spawn={spawn}) as w:
            for x in 1, 2:
                w.submit(train, x).result()
            print(LOSSES, STEPS, list(w.map(cached, [1, 2, 3])))
            gate = w.event()
            future, _ = w.submit(train, 3, after=gate), w.submit(lambda: STEPS).result()
            gate.set_result(None)
            print(future.exception())
    """
    assert script(program).finish().splitlines() == [
        "[1, 2] 2 [1, 1, 1]",
        "the task has changed the variable 'STEPS', which a later task had been given without that change",
    ]


@STARTS
def test_no_change_to_a_variable_that_the_submitter_reads_is_dropped(script, spawn):
    program = f"""
        import heapq, numpy as np
        from distworker import Worker
        HEAP, RNG = [], np.random.default_rng(0)
        class Model:
            made = 0
            def __init__(self): Model.made += 1
        def push(x):
            if x: heapq.heappush(HEAP, x)
            return len(HEAP)
        with Worker(num_sub_workers=2, spawn={spawn}) as w:
            print(str(w.submit(push, 1, worker_index=0).exception())[:54], HEAP)
            print(w.submit(push, 0, worker_index=0).result())
            draws = [w.submit(lambda: RNG.random(), worker_index=i).result() for i in (0, 1)]
            print(draws == np.random.default_rng(0).random(2).tolist())
            w.submit(Model).result(), w.submit(Model).result()
            print(Model.made)
    """
    lines = ["the task has changed the object of the variable 'HEAP' []", "0", "True", "2"]
    assert script(program).finish().splitlines() == lines


class Interrupting:
    def __init__(self):
        self.count = 0

    def __getstate__(self):
        return {"count": self.count}

    def __setstate__(self, state):
        if vars(self):
            raise KeyboardInterrupt
        vars(self).update(state)


def test_ctrl_c_during_a_write_back_reaches_the_caller(w):
    future = w.submit(setattr, Interrupting(), "count", 1, after=(gate := w.event()))
    with pytest.raises(KeyboardInterrupt):
        gate.set_result(None)
        eventually(lambda: future.done() and False)
    assert isinstance(future.exception(), KeyboardInterrupt)


@STARTS
def test_a_global_comes_back_although_only_tasks_read_it(script, spawn):
    program = f"""
        import heapq
        from distworker import Worker
        STEPS, HEAP, COUNTS, BEST = 0, [], {{}}, None
        def step():
            global STEPS
            STEPS += 1
            return STEPS
        def count(key):
            COUNTS[key] = COUNTS.get(key, 0) + 1
            return COUNTS[key]
        def best(x):
            global BEST
            if BEST is None or x < BEST:
                BEST = x
            return BEST
        def counter(n=0):
            def bump():
                nonlocal n
                n += 1
                return n
            return bump
        def push(): heapq.heappush(HEAP, 1)
        DONE = {{}}
        def resume(key):
            if key not in DONE:
                DONE[key] = 1
        bump = counter()
        with Worker(num_sub_workers=2, spawn={spawn}) as w:
            # A sleeper in one child sends the task to the other.
            def in_turns(function, *args):
                for index in 0, 1, 0:
                    busy = w.submit(__import__("time").sleep, 0.05, worker_index=index)
                    yield w.submit(function, *(it + index for it in args)).result()
                    busy.result()
            print(*in_turns(step), *in_turns(lambda: count("a")), *in_turns(best, 1), *in_turns(bump))
            print(str(w.submit(push).exception())[:54])
            w.submit(resume, "a").result()
            print(eval("DONE"))
    """
    assert script(program).finish().splitlines() == [
        "1 2 3 1 2 3 1 1 1 1 2 3",
        "the task has changed the object of the variable 'HEAP'",
        "{'a': 1}",
    ]


@pytest.mark.parametrize("reader", ["a function", "a later cell"])
def test_a_global_comes_back_from_an_only_child(script, reader):
    program = f"""
        import numpy as np
        from distworker import Worker
        KEPT, a = [], np.zeros(1)
        def keep(x): KEPT.append(x)
        if {reader == "a later cell"}:
            del __file__
        with Worker(num_sub_workers=1) as w:
            w.submit(keep, a).result()
        def report(): print(KEPT[0] is a)
        {"exec('report()')" if reader == "a later cell" else "report()"}
    """
    assert script(program).finish() == "True\n"


@STARTS
def test_each_child_has_its_own_caches_and_what_is_pinned_to_it(script, spawn):
    program = f"""
        import threading, distworker
        MODEL = LOCK = None
        TABLE, SQUARES, STATE = {{}}, {{}}, {{}}
        def load(x):
            global MODEL, LOCK
            if MODEL is None:
                MODEL, LOCK = 10, threading.Lock()
            return MODEL + x
        def look(x):
            if x not in TABLE: TABLE[x] = -x
            return TABLE[x]
        def square(x):
            try:
                return SQUARES[x]
            except KeyError:
                SQUARES[x] = x * x
            return SQUARES[x]
        def default(x, memo={{}}): return memo.setdefault(x, x)
        class Encoder:
            def __init__(self): self.cache, self.offset = {{}}, None
            def encode(self, x):
                if self.offset is None:
                    self.offset = 1
                known = self.cache.get(x)
                if known is None:
                    known = self.cache[x] = x + self.offset
                return known
        ENCODER = Encoder()
        def encode(x): return ENCODER.encode(x)
        def place(): STATE.update(rank=distworker.context().rank, calls=0)
        def call():
            STATE["calls"] += 1
            return STATE["rank"] in (0, 1)
        with distworker.Worker(num_sub_workers=2, spawn={spawn}) as w:
            for function in load, look, square, encode, default:
                print(sum(w.map(function, [1, 2] * 4)))
            w.submit(place, group_size=2).result()
            print(*(it.result() for it in [w.submit(call) for _ in range(3)]))
    """
    assert script(program).finish().split() == ["92", "-12", "20", "20", "12", *["True"] * 3]


TICKS = 0


def test_threads_that_change_one_object_or_variable_run_in_submit_order(w):
    def slow(n):
        time.sleep(0.01 * (n % 2 == 0))
        return n

    def note(config, n):
        config.layers.append(slow(n))

    def tick(n):
        global TICKS
        TICKS = TICKS * 2 + slow(n)

    def add(n):
        nonlocal total
        total = total * 2 + slow(n)

    global TICKS
    config, TICKS, total, seen = Config(), 0, 0, []
    for n in range(4):
        w.submit(note, config, n, on="thread")
        w.submit(tick, n, on="thread")
        w.submit(add, n, on="thread")
        calls = (len, config.layers), (lambda: TICKS,), (lambda: total,)
        seen.append([w.submit(*call, on="thread") for call in calls])
    assert [[it.result() for it in row] for row in seen] == [
        [1, 0, 0],
        [2, 1, 1],
        [3, 4, 4],
        [4, 11, 11],
    ]
    assert config.layers == [0, 1, 2, 3]


def test_a_failed_change_cancels_no_later_one(w):
    log, gate = [], w.event()
    futures = [w.submit(lambda n: log.append(1 // n), n, on="thread", after=gate) for n in (0, 1)]
    gate.set_result(None)
    assert isinstance(futures[0].exception(), ZeroDivisionError)
    assert futures[1].result() is None and log == [1]


def test_threads_that_change_different_objects_run_together(w):
    def train(model):
        model.rate += 1

    common, gate = [0], w.event()
    first, second = Config(1, common), Config(2, common)
    held = w.submit(train, first, on="thread", after=gate)
    w.submit(train, second, on="thread").result()
    gate.set_result(None)
    held.result()
    assert (first.rate, second.rate) == (2, 3)


def test_a_thread_that_waits_for_a_later_one_is_not_ordered(w):
    def by_event(log, event):
        log.append(event.wait())

    def by_flag(log, state):
        while not state["go"]:
            pass
        log.append(True)

    def release(log, go):
        log.append(False)
        go()

    event, state = threading.Event(), {"go": False}
    pairs = (by_event, event, event.set), (by_flag, state, lambda: state.update(go=True))
    for waiter, signal, go in pairs:
        log = []
        futures = (
            w.submit(waiter, log, signal, on="thread"),
            w.submit(release, log, go, on="thread"),
        )
        assert [it.result(20) for it in futures] == [None, None] and log == [False, True]


def test_a_thread_fails_if_the_caller_has_changed_what_it_writes_or_loops_over(w):
    def score(config):
        config["score"] = config["steps"]

    def count(config):
        steps = 0
        while steps < config["steps"]:
            steps += 1
        return steps

    for function in score, count:
        config, gate = {"steps": 1}, w.event()
        future = w.submit(function, config, on="thread", after=gate)
        config["steps"] = 2
        gate.set_result(None)
        with pytest.raises(ValueError, match="a dict has changed since `submit`"):
            future.result()


@STARTS
def test_a_generator_or_an_iterator_inside_a_global_is_not_copied_for_each_child(script, spawn):
    program = f"""
        import numpy as np
        from distworker import Worker
        class Simulator:
            def __init__(self): self.rng = np.random.default_rng(0)
            def step(self): return self.rng.random()
        SIMULATOR, NAMES = Simulator(), iter("abc")
        with Worker(num_sub_workers=2, spawn={spawn}) as w:
            draws = [w.submit(lambda: SIMULATOR.step()).result() for _ in range(3)]
            print([*draws, SIMULATOR.step()] == np.random.default_rng(0).random(4).tolist())
            print([w.submit(lambda: next(NAMES)).result() for _ in range(2)], next(NAMES))
    """
    assert script(program).finish() == "True\n['a', 'b'] c\n"


@STARTS
def test_a_function_that_is_newer_than_the_children_keeps_its_own_state(script, spawn):
    program = f"""
        import functools
        from distworker import Worker
        def counted(function):
            seen, total = [], 0
            @functools.wraps(function)
            def wrapper(*args):
                nonlocal total
                total += 1
                wrapper.calls += 1
                seen.append(total)
                return function(*args)
            wrapper.calls, wrapper.seen = 0, seen
            return wrapper
        with Worker(num_sub_workers=2, spawn={spawn}) as w:
            @counted
            def loss(x): return x
            class Model:
                @counted
                def step(self): pass
            def tally(x):
                tally.calls += 1
            def collect(x, into=[]):
                into.append(x)
                return len(into)
            def square(x, cache={{}}):
                if x not in cache:
                    cache[x] = x * x
                return cache[x]
            tally.calls = 0
            for task in loss, lambda x: loss(x), tally, lambda x: tally(x), loss:
                w.submit(task, 1).result()
            for _ in range(2):
                w.submit(Model().step).result()
            print(loss.calls, loss.seen, tally.calls, Model.step.seen)
            print([w.submit(collect, 0).result() for _ in range(3)], *w.map(square, range(4)))
    """
    assert script(program).finish() == "3 [1, 2, 3] 2 [1, 2]\n[1, 2, 3] 0 1 4 9\n"


@PLACES
def test_each_task_of_a_sweep_has_the_estimator_as_it_was(w, on, tmp_path):
    def alpha_of(model, directory):
        (directory / "started").touch()
        eventually((directory / "go").exists)
        return model.alpha

    model, futures = Ridge(), []
    for alpha in 1, 2, 3:
        futures.append(w.submit(alpha_of, model.set_params(alpha=alpha), tmp_path, on=on))
        eventually((tmp_path / "started").exists)
    (tmp_path / "go").touch()
    assert [it.result() for it in futures] == [1, 2, 3]
    w.submit(model.fit, np.eye(2), np.arange(2), on=on).result()
    assert model.coef_.tolist() == Ridge(3).fit(np.eye(2), np.arange(2)).coef_.tolist()


@PLACES
def test_tasks_may_read_one_vectorizer_or_group_by_together(w, on):
    def read(words, groups, key):
        return words.transform(["the cat"]).sum() + groups.get_group(key)["x"].sum()

    words, gate = CountVectorizer(stop_words=["the"]).fit(["the cat"]), w.event()
    groups = pd.DataFrame({"key": [0, 1, 1], "x": [1, 2, 3]}).groupby("key")
    futures = [w.submit(read, words, groups, key, on=on, after=gate) for key in (0, 1)]
    gate.set_result(None)
    assert [it.result() for it in futures] == [2, 6]


@PLACES
@pytest.mark.skipif(pd.__version__ < "3", reason="it needs copy-on-write")
def test_a_task_writes_a_slice_of_a_frame_or_a_futures_frame(w, on):
    def clip(part):
        part.loc[part["x"] > 0, "x"] = -1
        return part

    shared = w.share(np.arange(4.0))
    for whole in pd.DataFrame({"x": np.arange(4.0)}), pd.DataFrame({"x": shared}, copy=False):
        parts = [whole.iloc[:2], whole.iloc[2:]]
        results = list(w.map(clip, parts, on=on))
        assert pd.concat(results)["x"].tolist() == pd.concat(parts)["x"].tolist() == [0, -1, -1, -1]
        assert whole["x"].tolist() == [0, 1, 2, 3]
    loaded = w.submit(pd.DataFrame, {"x": [0, 1]}, on=on)
    assert w.submit(clip, loaded, on=on).result()["x"].tolist() == [0, -1]


def test_a_child_refuses_a_file_or_a_queue_whose_change_would_be_lost(script):
    program = """
        import queue
        from distworker import Worker
        LOG, QUEUE, LINES = open("log", "w"), queue.Queue(), open("lines", "w", buffering=1)
        with Worker(num_sub_workers=2) as w, open(__file__) as source:
            for task in lambda: LOG.write("x"), lambda: QUEUE.put(1):
                print(type(w.submit(task).exception()).__name__)
            w.submit(lambda: print("kept", file=LINES)).result()
            print(open("lines").read().strip())
            try:
                w.submit(next, source)
            except TypeError as error:
                print("open file" in str(error))
    """
    assert script(program).finish().split() == ["TypeError", "TypeError", "kept", "True"]
