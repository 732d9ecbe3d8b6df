"""joblib's `Parallel` on distworker's children."""

import os
import time

import distworker
import joblib
import numpy as np
import pytest
import threadpoolctl
from conftest import eventually
from joblib import Parallel, delayed


@pytest.fixture(autouse=True)
def backend():
    distworker.joblib.install(default=False)
    with joblib.parallel_config(backend="distworker", n_jobs=2):
        yield


def test_calls_run_in_children_that_end_with_the_loop():
    places = Parallel()(
        delayed(lambda i: (i, os.getpid(), distworker.context().on))(i)
        for i in range(500)
    )
    numbers, pids, kinds = zip(*places, strict=True)
    assert numbers == tuple(range(500)) and set(kinds) == {"sub"}
    eventually(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in set(pids)))
    assert Parallel(n_jobs=1)([delayed(os.getpid)()]) == [os.getpid()]


def test_each_call_may_write_its_own_copy_of_a_large_array():
    def bump(array):
        array += 1
        return array.max()

    zeros = np.zeros(300_000)
    assert Parallel(batch_size=1)(delayed(bump)(zeros) for _ in range(6)) == [1] * 6
    assert not zeros.any()


@pytest.mark.parametrize(
    ("call", "error"),
    [(delayed(int)("x"), ValueError), (delayed(os._exit)(1), distworker.WorkerDied)],
)
def test_a_failure_stops_the_other_calls_and_the_loop_can_be_used_again(call, error):
    with Parallel() as parallel:
        with pytest.raises(error):
            parallel([delayed(time.sleep)(600), call])
        assert parallel(delayed(abs)(-i) for i in range(3)) == [0, 1, 2]


def test_a_timeout():
    with pytest.raises(joblib.parallel.TimeoutError):
        Parallel(timeout=0.1)(delayed(time.sleep)(600) for _ in range(2))


def test_generators_overlap():
    first = Parallel(return_as="generator")(delayed(abs)(i) for i in range(100))
    second = Parallel(return_as="generator_unordered")(
        delayed(abs)(i) for i in range(5)
    )
    assert sorted(second) == list(range(5)) and list(first) == list(range(100))


def test_loops_nest():
    def inner(count):
        return sum(Parallel(n_jobs=2)(delayed(abs)(i) for i in range(count)))

    assert Parallel()(delayed(inner)(count) for count in range(5)) == [0, 0, 1, 3, 6]


def test_inner_max_num_threads():
    def threads():
        return {library["num_threads"] for library in threadpoolctl.threadpool_info()}

    with joblib.parallel_config(backend="distworker", inner_max_num_threads=2):
        assert Parallel(n_jobs=2)([delayed(threads)()]) == [{2}]


def test_a_loop_that_is_used_twice_sees_the_present_globals(script):
    program = """
        import distworker
        from joblib import Parallel, delayed
        distworker.joblib.install()
        class Box:
            pass
        def look():
            return scale, distworker.context().on, Box()
        with Parallel(n_jobs=2) as parallel:
            for scale in 1, 2:
                [(seen, on, box)] = parallel([delayed(look)()])
                print(seen, on, type(box) is Box)
    """
    assert script(program).finish() == "1 sub True\n2 sub True\n"


def test_a_grid_search_gives_what_it_does_alone(script):
    program = """
        import distworker
        from sklearn.datasets import make_classification
        from sklearn.ensemble import HistGradientBoostingClassifier
        from sklearn.model_selection import GridSearchCV
        distworker.joblib.install()
        x, y = make_classification(300, random_state=0)
        model = HistGradientBoostingClassifier(max_iter=3)
        def scores(scoring, n_jobs):
            search = GridSearchCV(model, {"max_depth": [1, 3]}, cv=2, n_jobs=n_jobs, scoring=scoring)
            return list(search.fit(x, y).cv_results_["mean_test_score"])
        print(scores(None, 1) == scores(None, 2))
        print(*scores(lambda *_: float(distworker.context().on == "sub"), 2))
    """
    assert script(program).finish() == "True\n1.0 1.0\n"


@pytest.mark.parametrize(
    "view",
    [lambda m: m, np.asarray, lambda m: m.T, lambda m: m[::-2, 1:], np.ma.masked_array],
)
def test_writes_to_a_memmap_reach_its_file(tmp_path, view):
    def put(target, row):
        target[row] += row + 1
        return type(target)

    mapped = np.memmap(tmp_path / "file", float, "w+", offset=24, shape=(4, 3))
    expected = np.arange(12.0).reshape(4, 3)
    mapped[:] = expected
    kinds = Parallel()(delayed(put)(view(mapped), row) for row in range(2))
    for row in range(2):
        put(view(expected), row)
    assert mapped.tolist() == expected.tolist() and set(kinds) == {type(view(mapped))}


def test_a_memmap_that_cannot_be_shared_is_copied_or_refused(tmp_path):
    shared = np.memmap(tmp_path / "file", float, "w+", shape=2)
    private, read_only = (np.memmap(tmp_path / "file", float, mode) for mode in "cr")
    private[:] = 2
    (tmp_path / "file").unlink()
    assert Parallel()(delayed(sum)(it) for it in (private, read_only)) == [4, 0]
    with pytest.raises(ValueError, match="has been deleted"):
        Parallel()([delayed(sum)(shared)])
