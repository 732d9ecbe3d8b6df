"""What the tests of `distworker.pypto` run: the sources of tests/pto/fixtures, compiled."""

import subprocess
from pathlib import Path

import distworker
import numpy as np
import pytest
from distworker.pypto.task_interface import (
    ChipCallable,
    ChipStorageTaskArgs,
    CoreCallable,
    WorkerPayload,
    make_tensor_arg,
)

SOURCES = Path(__file__).parents[1] / "pto/fixtures"


class Built:
    def __init__(self, root):
        self.root = root
        sim = root / "build/lib/a2a3/sim"
        runtime = sim / "host_build_graph"
        runtime.mkdir(parents=True)
        names = ["libhost_runtime.so", "libaicpu_kernel.so", "libaicore_kernel.so"]
        self.files = [*(runtime / name for name in names), sim / "libcpu_sim_context.so"]
        self.files[1].write_text("aicpu")
        self.files[2].write_text("aicore")
        self.compile("host_runtime.c", self.files[0])
        self.compile("host_runtime.c", self.files[3], "-DSIM_CONTEXT")
        headers = Path(distworker.__file__).parent / "include/distworker/pto"
        self.code = self.compile("orchestrations.cpp", root / "main.so", f"-I{headers}")
        self.kernels = [
            CoreCallable.build([], self.compile("kernels.c", root / name, f"-DKERNEL={name}"))
            for name in ("add", "multiply", "scribble")
        ]

    def compile(self, source, output, *flags):
        compiler = "c++" if source.endswith(".cpp") else "cc"
        command = [compiler, "-shared", "-fPIC", *flags, SOURCES / source, "-o", output]
        subprocess.run(command, check=True)
        return output.read_bytes()

    def callable(self, name, signature=()):
        return ChipCallable.build(signature, name, self.code, enumerate(self.kernels))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Built(tmp_path_factory.mktemp("pto é"))


def floats(*values):
    return np.array(values, np.float32)


def arguments(*values):
    args = ChipStorageTaskArgs()
    for value in values:
        if isinstance(value, int):
            args.add_scalar(value)
        else:
            args.add_tensor(make_tensor_arg(value))
    return args


def on_chip(callable, args, block_dim=24):
    return WorkerPayload(callable=callable.buffer_ptr(), args=args.__ptr__(), block_dim=block_dim)


def on_sub(callable_id):
    return WorkerPayload(callable_id=callable_id)
