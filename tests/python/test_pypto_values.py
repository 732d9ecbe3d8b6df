"""The records of `task_interface`, and their bytes."""

import ctypes
import pickle
import struct
import weakref

import numpy as np
import pytest
from distworker.pypto import task_interface as ti
from distworker.pypto.task_interface import ArgDirection, ContinuousTensor, DataType

LISTS = [ti.ChipStorageTaskArgs, ti.TaggedTaskArgs, ti.DynamicTaskArgs]


def test_enums_have_pyptos_numbers():
    for kind, names in {
        DataType: "FLOAT32 FLOAT16 INT32 INT16 INT8 UINT8 BFLOAT16 INT64 UINT64",
        ArgDirection: "SCALAR IN OUT INOUT",
        ti.TensorArgType: "INPUT OUTPUT INOUT",
        ti.WorkerType: "CHIP SUB DIST",
        ti.TaskState: "FREE PENDING READY RUNNING COMPLETED CONSUMED",
    }.items():
        assert [(it.value, it.name) for it in kind] == list(enumerate(names.split()))
    assert [8 * ti.get_element_size(it) for it in DataType] == [32, 16, 32, 16, 8, 8, 16, 64, 64]
    assert (ti.get_dtype_name(DataType.INT8), ti.arg_direction_name(3)) == ("INT8", "INOUT")
    assert f"{DataType.INT8}" == "DataType.INT8"


def test_defaults():
    assert repr(ti.CallConfig()) == (
        "CallConfig(block_dim=24, aicpu_thread_num=3, enable_profiling=False)"
    )
    payload = ti.WorkerPayload()
    assert (payload.task_slot, payload.block_dim, payload.callable_id) == (-1, 1, -1)
    with pytest.raises(AttributeError):
        payload.blockdim = 3


def test_a_tensor_checks_its_fields():
    tensor = ContinuousTensor.make(0x40, (3, 5), DataType.BFLOAT16)
    assert repr(tensor) == "ContinuousTensor(data=0x40, shapes=(3, 5), dtype=BFLOAT16)"
    tensor.shapes = (2, 3, 4)
    assert (tensor.ndims, tensor.nbytes()) == (3, 48)
    bad = [("shapes", (1,) * 6), ("shapes", (7, 2**32)), ("data", -1), ("ndims", 6), ("dtype", 9)]
    for field, value in bad:
        with pytest.raises(ValueError):
            setattr(tensor, field, value)
    assert (tensor.data, tensor.shapes, tensor.dtype) == (0x40, (2, 3, 4), DataType.BFLOAT16)


def test_arguments_have_pyptos_bytes():
    args, want = ti.ChipStorageTaskArgs(), bytearray(1672)
    args.add_tensor(ContinuousTensor())
    args.add_tensor(ContinuousTensor.make(77, (2, 3), DataType.INT64))
    args.add_scalar(2**64 - 1)
    struct.pack_into("<Q5IIB", want, 40, 77, 2, 3, 0, 0, 0, 2, 7)
    struct.pack_into("<q", want, 640, -1)
    struct.pack_into("<ii", want, 1664, 2, 1)
    assert ctypes.string_at(args.__ptr__(), 1672) == want


@pytest.mark.parametrize("kind", LISTS)
def test_a_list_copies_tensors_and_lends_its_own(kind):
    args, tensor = kind(), ContinuousTensor.make(1, (4,), DataType.INT8)
    args.add_tensor(tensor)
    tensor.data = 2
    args.add_tensor(tensor)
    args.tensor(1).data += 5
    args.add_scalar(9)
    assert [args.tensor(0).data, args.tensor(1).data, args.scalar(0), len(args)] == [1, 7, 9, 3]
    assert repr(args).endswith("dtype=INT8)], scalars=[9])")
    with pytest.raises(RuntimeError, match="after a scalar"):
        args.add_tensor(tensor)
    for read, index in [(args.tensor, 2), (args.tensor, -1), (args.scalar, 1)]:
        with pytest.raises(IndexError):
            read(index)
    with pytest.raises(ValueError):
        args.add_scalar(-1)
    args.clear()
    assert (args.tensor_count(), args.scalar_count()) == (0, 0)


@pytest.mark.parametrize("kind", LISTS)
def test_only_a_dynamic_list_is_unlimited(kind):
    args = kind()
    for add, value, most in [(args.add_tensor, ContinuousTensor(), 16), (args.add_scalar, 1, 128)]:
        for _ in range(most):
            add(value)
        if kind is ti.DynamicTaskArgs:
            add(value)
        else:
            with pytest.raises(IndexError, match=f"limit is {most}"):
                add(value)
    assert len(args) == (146 if kind is ti.DynamicTaskArgs else 144)


def test_tags():
    args, tags = ti.TaggedTaskArgs(), ti.TensorArgType
    for tag in [(), (tags.OUTPUT,), ()]:
        args.add_tensor(ContinuousTensor(), *tag)
    args.set_tag(2, tags.INOUT)
    assert [args.tag(i) for i in range(3)] == list(tags)
    with pytest.raises(IndexError):
        args.set_tag(3, tags.INPUT)


def test_callables_read_back():
    first = ti.CoreCallable.build([ArgDirection.OUT], b"abc")
    second = ti.CoreCallable.build(signature=[], binary=b"")
    chip = ti.ChipCallable.build([1, 3], "n" * 70, b"hello", [(42, first), (0, second)])
    assert (chip.func_name, chip.sig(1), chip.binary_size) == ("n" * 63, ArgDirection.INOUT, 5)
    assert [(chip.child_func_id(i), chip.child_offset(i)) for i in (0, 1)] == [(42, 64), (0, 256)]
    assert bytes(chip.child(0)) == bytes(first) and bytes(first)[128:] == b"abc"
    assert repr(chip.child(0)) == "CoreCallable(sig_count=1, binary_size=3)"
    assert ctypes.string_at(chip.buffer_ptr(), chip.buffer_size()) == bytes(chip)
    assert chip.buffer_size() == 400 + 256 + 128
    assert bytes(pickle.loads(pickle.dumps(chip))) == bytes(chip)
    for read in chip.sig, chip.child, chip.child_func_id, chip.child_offset:
        with pytest.raises(IndexError):
            read(2)
    with pytest.raises(ValueError, match="limit is 16"):
        ti.CoreCallable.build([0] * 17, b"")
    with pytest.raises(ValueError, match="limit is 32"):
        ti.ChipCallable.build([], "f", b"", [(0, first)] * 33)
    with pytest.raises(TypeError, match="func_id 3"):
        ti.ChipCallable.build([], "f", b"", [(3, b"code")])


def test_a_list_keeps_its_arrays_alive():
    array, args = np.zeros((2, 3), np.float16), ti.ChipStorageTaskArgs()
    args.add_tensor(ti.make_tensor_arg(array))
    assert (args.tensor(0).data, args.tensor(0).nbytes()) == (array.ctypes.data, 12)
    alive = weakref.ref(array)
    del array
    assert alive() is not None
    args.clear()
    assert alive() is None


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (np.zeros(2), "float64 is unsupported"),
        (np.zeros(2, ">i4"), "unsupported"),
        (np.zeros(4, np.int8)[::2], "contiguous"),
        (np.frombuffer(b"ab", np.int8), "writable"),
        (np.zeros((1,) * 6, np.int8), "6 dimensions"),
    ],
)
def test_unfit_arrays_are_refused(array, text):
    with pytest.raises(ValueError, match=text):
        ti.make_tensor_arg(array)


def test_scalars():
    values = [
        1.5,
        ctypes.c_float(1.5),
        np.float32(1.5),
        ctypes.c_double(1.5),
        ctypes.c_int8(-1),
        -2,
    ]
    want = [0x3FC00000] * 3 + [0x3FF8 << 48, 2**64 - 1, 2**64 - 2]
    assert [ti.scalar_to_uint64(it) for it in values] == want
