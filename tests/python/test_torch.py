"""Torch tensors as arguments, and workers beside torch's threads."""

import pytest

pytestmark = pytest.mark.full

PRELUDE = """
import os, time, torch
from distworker import Executor, In, InOut, Out, Worker
def scale(source, target, factor):
    assert type(source) is type(target) is torch.Tensor
    target.copy_(source * factor)
def square(x):
    return (x @ x).exp().log().mean().item()
"""


@pytest.fixture
def run(script, with_torch):
    return lambda *lines: script("\n".join([PRELUDE, *lines])).finish(seconds=600)


def test_tensors_of_each_type_are_staged(run):
    assert "done\n" == run(
        "with Worker(num_sub_workers=2) as w:",
        "    for name in 'float32 float16 bfloat16 float64 int8 int64 complex64 complex128'.split():",
        "        a = torch.arange(24).reshape(4, 6).to(getattr(torch, name))",
        "        b, expected = torch.ones(2, 12, 8, dtype=a.dtype)",
        "        for on, index in ('sub', (slice(3, 9), slice(0, 8, 2))), ('thread', (slice(6), slice(4))):",
        "            w.submit(scale, In(a.T), Out(b[index]), 2, on=on)",
        "            scale(a.T, expected[index], 2)",
        "        w.drain()",
        "        assert torch.equal(b, expected), name",
        "    flag, scalar, empty = torch.tensor([True, False]), torch.tensor(2.0), torch.ones(0, 3)",
        "    w.submit(lambda a, b, c: (a.logical_not_(), b.add_(c.shape[1])), flag, scalar, empty).result()",
        "    assert flag.tolist() == [False, True] and scalar.item() == 5",
        "print('done')",
    )


def test_a_tensor_over_an_arena_array_is_not_copied(run):
    assert "True\n" == run(
        "with Worker(num_sub_workers=1) as w:",
        "    a = torch.from_numpy(w.array(8, 'float32'))",
        "    print(w.submit(torch.Tensor.data_ptr, In(a)).result() == a.data_ptr())",
    )


def test_tensors_that_are_more_than_their_bytes(run):
    assert "True True [3.0]\nonly a dense\n" == run(
        "weight, sparse = torch.nn.Parameter(torch.ones(1)), torch.eye(2).to_sparse()",
        "import warnings; warnings.simplefilter('ignore')",
        "with Worker(num_sub_workers=1) as w:",
        "    w.submit(torch.Tensor.mul_, InOut(weight), 3).result()",
        "    print(*w.submit(lambda a, b: (a.requires_grad, b.is_sparse), weight, sparse).result(), weight.tolist())",
        "    try: w.submit(print, In(sparse))",
        "    except TypeError as error: print(str(error)[:12])",
    )


@pytest.mark.parametrize("spawn", [False, True])
def test_children_work_after_torch_has_started_its_threads(run, spawn):
    assert "True\nWorkerDied\nTrue\n" == run(
        "threads = len(os.listdir('/proc/self/task'))",
        "torch.set_num_threads(4)",
        "x = torch.rand(512, 512) / 16",
        "expected = square(x)",
        "assert len(os.listdir('/proc/self/task')) > threads",
        f"with Worker(num_sub_workers=1, spawn={spawn}) as w:",
        "    print(abs(w.submit(square, In(x)).result() - expected) < 1e-4)",
        "    print(type(w.submit(os._exit, 1).exception()).__name__)",
        "    print(abs(w.submit(square, In(x)).result() - expected) < 1e-4)",
    )


def test_children_do_not_repeat_random_numbers(run):
    assert "4\n" == run(
        "torch.manual_seed(1)",
        "with Worker(num_sub_workers=2, max_tasks_per_child=1) as w:",
        "    print(len({w.submit(torch.rand, 1).result().item() for _ in range(4)}))",
    )


def test_tensors_inside_other_objects(run):
    assert "[6.0] [6.0]\nthe task has written a tensor\n[0.0] True\n" == run(
        "model = torch.nn.Linear(1, 1, bias=False)",
        "def clear(model):",
        "    with torch.no_grad(): model.weight.zero_()",
        "with Worker(num_sub_workers=2) as w:",
        "    w.submit(lambda x: (time.sleep(0.1), x.fill_(3)), Out(model.weight))",
        "    x = torch.full((1,), 2.0)",
        "    print(*(w.submit(model, x, on=on).result().tolist() for on in ('sub', 'thread')))",
        "    print(str(w.submit(clear, model).exception())[:29])",
        "    w.submit(clear, InOut(model)).result()",
        "    print(model.weight[0].tolist(), w.submit(lambda it: it, model).result().weight.requires_grad)",
    )


def test_a_training_step_comes_back_whole(run):
    assert "True\n" * 2 == run(
        # Adam magnifies the rounding of sums, which depends on the number of threads.
        "torch.set_num_threads(1)",
        "def make():",
        "    torch.manual_seed(0)",
        "    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))",
        "    return model, torch.optim.Adam(model.parameters())",
        "def backward(model, x): model(x).square().sum().backward()",
        "def step(pair): pair[1].step(); pair[1].zero_grad()",
        "x = torch.arange(8.0).reshape(4, 2)",
        "for on in 'sub', 'thread':",
        "    ours, plain = make(), make()",
        "    with Worker(num_sub_workers=2) as w:",
        "        for _ in range(3):",
        "            w.submit(backward, InOut(ours[0]), In(x), on=on).result()",
        "            w.submit(step, InOut(ours), on=on).result()",
        "            backward(plain[0], x), step(plain)",
        "        w.submit(ours[0].eval, on=on).result()",
        "        outputs = w.map(ours[0], [In(x)] * 3, on=on)",
        "        print(not ours[0].training and all(torch.allclose(it, plain[0].eval()(x)) for it in outputs))",
    )
