"""random_programs.py fork|spawn|thread FIRST_SEED LAST_SEED: what test_random_programs.py runs.

Each seed makes the text of a program, which runs twice in this module, as the cells of a notebook
would: once with plain calls, and once on a worker. Both runs must give the same results and arrays.
"""

import dataclasses
import functools  # noqa: F401 - for the programs
import heapq  # noqa: F401 - for the programs
import os  # noqa: F401 - for the programs
import random
import sys

import numpy as np
from distworker import In, InOut, Worker

VIEWS = [
    "{}",
    "{}[2:7]",
    "{}[::2]",
    "{}[::-3]",
    "{}[:12].reshape(3, 4).T",
    "{}[:12].reshape(3, 4)[:, 1:3]",
]
# How a value is wrapped, and how a task unwraps its parameter `{}`.
HOLDERS = [
    ("{}", "{}"),
    ("[0, {}]", "{}[1]"),
    ("{{'k': ({},)}}", "{}['k'][0]"),
    ("Box({})", "{}.item"),
]


@dataclasses.dataclass
class Box:
    item: object


class Plain:
    """A worker that makes each call at once."""

    def __init__(self):
        self.array = np.zeros

    def submit(self, function, *args, **options):
        return function(*args)

    def drain(self):
        pass


def as_it_is(value):
    return value


PRELUDE = """
arrays = [w.array(16, int), np.zeros(16, int), w.array(10_000, int), np.zeros(10_000, int)]
SCALE, SETTINGS, SHARED, KEPT, results, last, turn = 1, {"step": 1}, arrays[1], {}, [], None, None
ALIAS, notes, box = [SETTINGS], [], Box(0)
def note(unwrap, holder, n): heapq.heappush(unwrap(holder), n)
STEPS, log = 0, []
def step(n):
    global STEPS
    STEPS = (STEPS * 3 + n) % 1009
    return STEPS
def record(log, n): log.append(n + len(log))
def salt(): return int(os.environ["SALT"])
def helper(x): return x + 1
class Model:
    bias = 0
    def __init__(self, weights): self.weights = weights
    def score(self): return int(self.weights.sum()) * SCALE + self.bias
def total(x): return helper(int(x.sum())) * SCALE
def mix(source, target, salt):
    target[...] = (target * 3 + total(source) + salt) % 1009
def keep(x): KEPT["value"] = x
def kept(x): return int(KEPT["value"].sum()) + int(x.sum())
def make_reader(x, n): return lambda: total(x) + n
"""


def statement(rng, is_thread):
    def view():
        return rng.choice(VIEWS).format(f"arrays[{rng.randrange(4)}]")

    def submit(*parts):
        return f"results.append(w.submit({', '.join(parts)}, **place))"

    def keep_and_read(kept, other):
        """Only arrays order tasks, so those that share a child's globals say what they follow."""
        first = f"turn = w.submit(keep, {kept}, after=turn, **pinned)"
        second = f"turn = w.submit(kept, {other}, after=turn, **pinned)"
        return f"{first}; {second}; results.append(turn); {pause}"

    (wrap, unwrap), (wrap_2, unwrap_2), n = (
        rng.choice(HOLDERS),
        rng.choice(HOLDERS),
        rng.randrange(100),
    )
    mixer = f"lambda s, t: mix({unwrap.format('s')}, {unwrap_2.format('t')}, {n})"
    written = rng.choice([wrap_2.format(f"writes({view()})"), f"writes({wrap_2.format(view())})"])
    # A thread reads the attributes of classes, and the environment, only when it runs.
    pause = "w.drain(); " if is_thread else ""
    # Threads are ordered by what they visibly change, and children are not.
    wait = "" if is_thread else "w.drain()"
    return rng.choice(
        [
            submit(mixer, wrap.format(view()), written),
            submit(mixer, wrap.format(f"reads({view()})"), written),
            submit("mix", f"reads({view()})", view(), str(n)),
            submit(f"make_reader({view()}, {n})"),
            submit(f"Model({view()}).score"),
            submit(f"functools.partial(total, {view()})"),
            submit("lambda: total(SHARED)"),
            submit("lambda: helper(SCALE)"),
            submit("lambda: SETTINGS['step'] + SCALE"),
            f"for i in range(3): {submit('lambda: i * SCALE')}",
            f"last = w.submit(lambda x: x + SCALE, reads({view()}), **place); results.append(last)",
            submit(f"lambda x: {unwrap.format('x')}", wrap.format("last")),
            keep_and_read(f"np.full({rng.choice([5, 9000])}, {n})", view()),
            keep_and_read("w.array(50, int)", f"np.add(other := w.array(50, int), {n}, out=other)"),
            f"SCALE = {n}",
            f"SHARED = {view()}",
            f"def helper(x): return x * {n} % 101",
            f"SETTINGS['step'] = {n}",
            f"ALIAS = [SETTINGS, {n}]",
            submit("lambda s: (s is SETTINGS, ALIAS[0] is s, s['step'])", "SETTINGS"),
            submit("lambda: ALIAS[0] is SETTINGS"),
            f"SETTINGS = {{'step': {n}}}",
            f"{submit('note', 'lambda h: ' + unwrap.format('h'), wrap.format('notes'), str(n))}; w.drain()",
            submit("sum", "notes"),
            f"{submit('step', str(n))}; {wait}",
            submit("lambda: STEPS"),
            f"{submit('record', 'log', str(n))}; {wait}",
            submit("list", "log"),
            f"box.item = {n}; {submit('lambda b: b.item', 'box')}",
            f"os.environ['SALT'] = '{n}'; {submit('salt')}; {pause}",
            f"{pause}Model.bias = {n}",
            f"w.drain(); arrays[{rng.randrange(4)}][:9] = {n}",
        ]
    )


def run(text, worker, marks, **options):
    globals().update(
        w=worker,
        reads=marks[0],
        writes=marks[1],
        place=options,
        pinned={**options, "worker_index": 0},
    )
    exec(text, globals())  # noqa: S102
    worker.drain()
    values = [it.result() if hasattr(it, "result") else it for it in globals()["results"]]
    return [np.asarray(it).tolist() for it in values + globals()["arrays"] + [globals()["notes"]]]


def main(mode, first, last):
    for seed in range(int(first), int(last) + 1):
        rng = random.Random(seed)
        text = PRELUDE + "\n".join(statement(rng, mode == "thread") for _ in range(150))
        expected = run(text, Plain(), (as_it_is, as_it_is))
        # A worker's children have the definitions of an earlier run, which the program replaces.
        if (seed - int(first)) % 8 == 0:
            worker = Worker(
                num_threads=2, num_sub_workers=0 if mode == "thread" else 2, spawn=mode == "spawn"
            )
        got = run(text, worker, (In, InOut))
        for at, (ours, plain) in enumerate(zip(got, expected, strict=True)):
            assert ours == plain, f"{text}\nseed {seed}: value {at} is {ours}, not {plain}"
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
