"""The check of a graph on platform `cpu`: races, and reads of memory that nothing wrote."""

import itertools
import random
import re

import numpy as np
import pytest
from distworker import golden
from golden_fixtures import SOURCES, command, plain_machine, project  # noqa: F401

# ruff: noqa: F811 - the fixtures

SET, MIX, COPY, ADD, ADD_FLOAT, DOUBLE_FLOAT = range(6)
IF_EQUAL, FOLLOW, WAIT_FOR, CLOCK, STATIC, ON_THREAD = range(6, 12)
CONFIG = f"""
ORCHESTRATION["source"] = {str(SOURCES / "graph.cpp")!r}
KERNELS = [{{"func_id": 0, "source": {str(SOURCES / "step.cpp")!r}, "core_type": "aiv"}}]
"""
# Cells are numbered through the buffers. These are the first of each; the result is buffer 0.
LENGTH = 8
OUT, X, Y = 0, LENGTH, 2 * LENGTH


def step(operation, to, source=0, value=0, count=1):
    return operation, to, source, value, count


def simulate(tasks, order, cells):
    for operation, to, source, value, count in (tasks[it] for it in order):
        for i in range(count):
            mixed = (cells[to + i] * 31 + cells[source + i] * 7 + value) % 2**32
            added = (cells[to + i] + value) % 2**32
            results = {SET: value, MIX: mixed, COPY: cells[source + i], ADD: added}
            cells[to + i] = results[operation]
    return cells


def run_graphs(project, graphs, *, shape=(3, LENGTH), dtype="int32", uncopied=0, **options):
    """The result of each graph: tasks, edges, and the first values of the result, if they matter."""
    for number, (tasks, edges, *wanted) in enumerate(graphs):
        arrays = np.int64(tasks).reshape(-1, 5), np.int64(edges).reshape(-1, 2)
        np.savez(f"graph{number}.npz", *arrays, *wanted or [[]])
    lines = f"""
        ALL_CASES = {{it: {{}} for it in range({len(graphs)})}}
        def generate_inputs(params):
            tasks, edges, _ = np.load(f"graph{{params['name']}}.npz").values()
            initial, total = np.zeros({shape}, "int32"), np.full({shape[1]}, 7, {dtype!r})
            tensors = {{"tasks": tasks, "edges": edges, "initial": initial, "total": total}}
            return [*tensors.items(), ("uncopied", ctypes.c_int64({uncopied}))]
        def compute_golden(tensors, params):
            wanted = np.load(f"graph{{params['name']}}.npz")["arr_2"]
            tensors["total"][:] = 0
            tensors["total"][: len(wanted)] = wanted.astype({dtype!r})
    """
    try:
        return project.run(lines, CONFIG, all_cases=True, **options)
    except golden.RunFailed as failure:
        assert failure.results, failure
        return failure.results


def race_in(result):
    """The two tasks and the buffer."""
    pattern = r"a race(?: on device buffer number (\d+))?.*: task (\d+) .* and task (\d+) "
    found = re.match(pattern, result.failure or "")
    return found and ({int(found[2]), int(found[3])}, found[1] and int(found[1]))


def without_line(example, text):
    source = example / "kernels/orchestration.cpp"
    lines = source.read_text().splitlines(keepends=True)
    source.write_text("".join(it for it in lines if text not in it))
    assert len(source.read_text().splitlines()) == len(lines) - 1


def test_the_new_example_without_an_edge_fails_every_time(tmp_path):
    command("new", "demo")
    without_line(tmp_path / "demo", "add_successor(runtime, summing, scaling)")
    arguments = "run", "-k", "demo/kernels", "-g", "demo/golden.py"
    why = (
        "a race on device buffer number 2 (400 bytes): task 0 (kernel 'add') and task 1 (kernel "
        "'multiply') have no path between them, and their order changes 'total'"
    )
    errors = command(*arguments, status=1).stderr
    assert f"TEST FAILED: case Small: {why}" in errors
    assert "task 0 (kernel 'add') writes byte 0 of it, through args[2]" in errors
    assert "task 1 (kernel 'multiply') reads byte 0 of it, through args[0]" in errors
    for _ in range(3):
        with pytest.raises(golden.RunFailed) as caught:
            golden.run("demo/kernels", "demo/golden.py")
        assert caught.value.why == f"case Small: {why}"


@pytest.mark.full
@pytest.mark.parametrize(
    ("example", "edge", "words"),
    [
        ("vector", "scaling, joining", r"number 3 .* task 1 .* task 3 "),
        ("vector", "multiplying, joining", r"number 4 .* task 2 .* task 3 "),
        ("matmul", "previous, task", r"number 2 \(\d+ bytes, for 'c'\)"),
        ("attention", "scoring, normalizing", "number 4 .*'product'.*'softmax'"),
        ("attention", "normalizing, weighing", "number 4 .* no path"),
    ],
)
def test_each_edge_of_each_example_is_missed(tmp_path, example, edge, words):
    command("new", "demo", "--example", example)
    without_line(tmp_path / "demo", f"add_successor(runtime, {edge})")
    with pytest.raises(golden.RunFailed, match=f"a race on device buffer {words}"):
        golden.run("demo/kernels", "demo/golden.py")


# Several of these have the right result both in the order of their ids and in the opposite one.
RACES = {
    "a read before the write": ([step(COPY, OUT, X), step(SET, X, value=1)], [], {0, 1}, 1),
    "two writes": ([step(SET, OUT, value=1), step(SET, OUT, value=2)], [], {0, 1}, 0),
    "a write of what is there already": ([step(SET, OUT), step(SET, OUT, value=2)], [], {0, 1}, 0),
    "a scratch buffer of two chains": (
        [step(SET, X, value=1), step(COPY, OUT, X), step(SET, X, value=2), step(COPY, OUT + 1, X)],
        [(0, 1), (2, 3)],
        {1, 2},
        1,
    ),
    "a value that is set and cleared": (
        [step(IF_EQUAL, OUT, X, 5), step(SET, X, value=5), step(SET, X)],
        [(1, 2)],
        {0, 1},
        1,
    ),
    "a write that happens in one order only": (
        [step(SET, X, value=5), step(SET, X), step(IF_EQUAL, Y, X, 5), step(COPY, OUT, Y)],
        [(0, 1), (2, 3)],
        {1, 2},
        1,
    ),
    "a crash": (
        [step(FOLLOW, OUT, X), step(SET, X, value=2**31), step(SET, X)],
        [(1, 2)],
        {0, 1},
        1,
    ),
    "a read on a kernel's own thread": (
        [step(ON_THREAD, OUT, X), step(SET, X, value=1), step(SET, X)],
        [(1, 2)],
        {0, 1},
        1,
    ),
    "a sum that is unordered with its start": (
        [step(SET, OUT, value=5), *[step(ADD, OUT, value=it) for it in (1, 2, 3)]],
        [(0, 1), (2, 3)],
        None,
        0,
    ),
    "a static variable": ([step(STATIC, OUT, value=1), step(STATIC, OUT + 1)], [], {0, 1}, None),
}


def test_each_kind_of_race_is_named(project):
    results = run_graphs(project, [it[:2] for it in RACES.values()])
    for (kind, (*_, tasks, buffer)), result in zip(RACES.items(), results, strict=True):
        found = race_in(result)
        assert found and found == (tasks or found[0] | {0}, buffer), (kind, result.failure)
        assert ("crashes or hangs" in result.failure) == (kind == "a crash")


@pytest.mark.full
def test_an_order_that_never_ends_is_a_race(project):
    # The delay keeps the real run from meeting the value.
    delay = [step(ON_THREAD, Y, Y, count=LENGTH)] * 201
    tasks = [step(WAIT_FOR, OUT, X), *delay, step(SET, X, value=5), step(SET, X)]
    [result] = run_graphs(project, [(tasks, list(itertools.pairwise(range(1, len(tasks)))))])
    assert race_in(result) == ({0, 202}, 1) and "crashes or hangs" in result.failure


def test_tasks_may_share_buffers_without_a_race(project, caplog):
    graphs = [
        # Neighbouring cells, which have a common source.
        (
            [step(SET, X, value=3), *[step(COPY, OUT + it, X) for it in range(4)]],
            [(0, it) for it in range(1, 5)],
            [3] * 4,
        ),
        # A read that reaches into another task's cell, and whose result is not used.
        (
            [step(SET, X + 1, value=3), step(COPY, Y, X, count=2), step(COPY, OUT, Y)],
            [(1, 2)],
            [0],
        ),
        # The same value from two tasks.
        (
            [*[step(SET, X, value=4)] * 2, step(COPY, OUT, X), step(COPY, OUT + 1, X)],
            [(0, 2), (1, 3)],
            [4, 4],
        ),
        # The time, in a cell that the result does not depend on.
        ([step(CLOCK, X), step(COPY, OUT, X + 1), step(CLOCK, X + 2)], [], [0]),
    ]
    assert [it.failure for it in run_graphs(project, graphs)] == [None] * len(graphs)
    assert not caplog.messages


def test_atomic_sums_pass_with_a_warning(project, caplog):
    tasks = [step(ADD_FLOAT, OUT, value=it) for it in range(3, 40)]
    wanted = [sum(1 / it for it in range(3, 40))]
    [result] = run_graphs(project, [(tasks, [], wanted)], dtype="float32")
    assert result.failure is None
    assert "right only if the updates are atomic" in caplog.text and "incomplete" in caplog.text


def test_harmless_pairs_do_not_hide_a_race(project):
    race, edges, *_ = RACES["a value that is set and cleared"]
    sums = [step(ADD, Y, value=it) for it in range(1, 100)]
    [result] = run_graphs(project, [(race + sums, edges)])
    assert race_in(result) == ({0, 1}, 1)


def test_a_result_that_never_repeats_is_not_called_a_race(project, caplog):
    [result] = run_graphs(project, [([step(CLOCK, OUT), step(SET, X)], [])])
    assert "does not match" in result.failure and "the same result twice" in caplog.text


def test_the_check_can_be_left_out(project):
    graphs = [([step(SET, OUT), step(SET, OUT, value=2)], [])]
    assert not race_in(run_graphs(project, graphs, skip_race_check=True)[0])
    assert not run_graphs(project, graphs, skip_golden=True)[0].failure


def test_random_graphs_get_the_verdict_of_trying_every_order(project):
    chance, graphs, verdicts = random.Random(19), [], []
    for _ in range(60):
        cells, count = [OUT, OUT + 1, X, X + 1, Y], 6
        tasks = [
            step(chance.choice([SET, MIX, MIX, COPY]), *chance.sample(cells, 2), 1 + it)
            for it in range(count)
        ]
        pairs = itertools.combinations(chance.sample(range(count), count), 2)
        edges = [it for it in pairs if chance.random() < 0.55]
        outcomes = {
            tuple(simulate(tasks, order, [0] * 3 * LENGTH)[:LENGTH])
            for order in itertools.permutations(range(count))
            if all(order.index(a) < order.index(b) for a, b in edges)
        }
        graphs.append((tasks, edges, np.uint32(min(outcomes))))
        verdicts.append(len(outcomes) > 1)
    assert 15 < sum(verdicts) < 45
    assert [bool(race_in(it)) for it in run_graphs(project, graphs)] == verdicts


def stencil(width, steps):
    """Two rows take turns. Each task mixes its left neighbour into its own cell of the other row."""
    tasks, edges = [], []
    for time, place in itertools.product(range(steps), range(width)):
        to, source = time % 2 * width + place, (1 - time % 2) * width + max(place - 1, 0)
        tasks.append(step(MIX, to, source, len(tasks) + 1))
        around = range(max(place - 1, 0), min(place + 2, width)) if time else ()
        edges += [((time - 1) * width + it, len(tasks) - 1) for it in around]
    return tasks, edges


@pytest.mark.parametrize(
    ("width", "steps", "length"),
    [
        (30, 30, 60),
        pytest.param(256, 512, 512, marks=pytest.mark.full),
        # A buffer for each cell, and more of them than have guards.
        pytest.param(15_000, 3, 1, marks=pytest.mark.full),
    ],
)
def test_one_missing_edge_is_found_in_a_large_graph(project, width, steps, length):
    tasks, edges = stencil(width, steps)
    if length == 1:
        # The result is one cell, so the last tasks gather the others into it.
        for place in range(1, width):
            edges += [(len(tasks) - 1, len(tasks)), ((steps - 1) * width + place, len(tasks))]
            tasks.append(step(MIX, OUT, place))
        edges.append(((steps - 1) * width, steps * width))
    wanted = np.uint32(simulate(tasks, range(len(tasks)), [0] * 2 * width)[:length])
    reader = (steps - 2) * width + width // 2
    missing = reader - width - 1, reader
    graphs = [(tasks, edges, wanted), (tasks, [it for it in edges if it != missing], wanted)]
    right, wrong = run_graphs(project, graphs, shape=(2 * width // length, length))
    assert right.failure is None and race_in(wrong)[0] == set(missing)


@pytest.mark.full
def test_a_race_is_found_across_more_changes_than_are_kept(project):
    length, count = 1 << 22, 70
    # The scan begins with the last task, so 1.1 GiB change between the read and the write.
    tasks = [step(SET, length, value=5), step(SET, length)]
    tasks += [step(SET, 2 * length, value=it + 1, count=length) for it in range(count)]
    tasks.append(step(IF_EQUAL, OUT, length, 5))
    edges = [(0, 1), *itertools.pairwise(range(2, count + 2))]
    [result] = run_graphs(project, [(tasks, edges)], shape=(3, length))
    assert race_in(result)[0] in ({0, count + 2}, {1, count + 2})


def test_nan_from_memory_that_nothing_wrote_is_traced_to_its_buffer(project):
    whole, one = {"count": LENGTH}, np.float32(1).view(np.uint32)
    graphs = [
        ([step(COPY, Y, X, **whole), step(COPY, OUT, Y, **whole)], [(0, 1)]),
        ([step(SET, OUT, **whole), step(DOUBLE_FLOAT, OUT, X, **whole)], [(0, 1)]),
        ([step(COPY, OUT, X, count=3)], []),
        ([step(SET, Y, value=one, **whole), step(DOUBLE_FLOAT, OUT, Y, **whole)], [(0, 1)]),
    ]
    copied, computed, partly, summed = (
        it.failure for it in run_graphs(project, graphs, dtype="float32", uncopied=0b011)
    )
    source = "it is computed from bytes of device buffer number 1 (32 bytes) that nothing had"
    for failure in copied, computed:
        assert f"it holds NaN in 8 of them; {source}" in failure and "never" not in failure
    assert "5 of them seem never written" in partly and f"NaN in 3 of them; {source}" in partly
    assert "number 0 (32 bytes, for 'total') that nothing" in summed and "never" not in summed
    unchecked = run_graphs(project, graphs[:1], uncopied=0b011, skip_race_check=True)[0].failure
    assert "0xFF bytes" in unchecked and "never" not in unchecked
