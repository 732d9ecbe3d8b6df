"""`Device` and `KernelTask`, on the CPU device."""

import json
import os
import pickle
import struct
import subprocess
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from distworker import Device, DeviceError, In, InOut, Out, TaskFailed, Token, Worker
from distworker.device import ASCEND_HOME, CPU_LIBRARIES, KernelTask

CHECKOUT = Path(__file__).parents[2]
INCLUDE = f"-I{ASCEND_HOME}/include"
TWO_KEYS = [{"kernelName": "binary_1"}, {"kernelName": "binary_2"}]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "kernels.so"
    source = CHECKOUT / "tests/device/kernels.c"
    subprocess.run(["cc", "-shared", "-fPIC", INCLUDE, source, "-o", path], check=True)
    return path.read_bytes()


@pytest.fixture
def files(image, tmp_path):
    def write(name, **more):
        (tmp_path / f"{name}.json").write_text(
            json.dumps({"kernelName": name, "blockDim": 1, **more})
        )
        (tmp_path / f"{name}.o").write_bytes(image)
        return tmp_path / f"{name}.o"

    return write


@pytest.fixture
def device():
    with Device("cpu") as opened:
        yield opened


ARRAYS = [
    np.arange(24, dtype=np.float16).reshape(2, 3, 4).T,
    np.arange(10)[::-3],
    np.array([1, 2], ">u4"),
    np.float64(2.5),
    np.zeros((0, 3), np.int8),
    np.array([(1, 2.0)], "i1, f8"),
]


@pytest.mark.parametrize("array", ARRAYS, ids=range(len(ARRAYS)))
def test_an_array_comes_back(device, array):
    buffer = device.upload(array, guarded=True)
    assert buffer.address % 512 == 0 and buffer.shape == array.shape
    assert np.array_equal(buffer.numpy(), array)
    assert buffer.read() == np.asarray(array, array.dtype.newbyteorder("=")).tobytes()


def test_4_bit_types_are_packed(device):
    assert device.upload(np.array([1, -2, 7], ml_dtypes.int4)).read() == bytes(
        [0xE1, 0x07]
    )
    for dtype in [ml_dtypes.int4, ml_dtypes.float4_e2m1fn, ml_dtypes.bfloat16]:
        array = np.array([[1, -2, 3]], dtype)
        assert (device.upload(array).numpy() == array).all()
    assert device.alloc(5, ml_dtypes.uint4).nbytes == 3


def test_bytes_and_files_come_back(device, tmp_path):
    with device.upload(b"abcdef") as buffer:
        buffer.write(bytearray(b"XY"), offset=4)
        buffer.write(device.upload(b"-"))
        with pytest.raises(ValueError, match="do not fit"):
            buffer.write(b"abc", offset=4)
        buffer.save(tmp_path / "é")
    assert device.upload_file(tmp_path / "é").read() == b"-bcdXY"
    with pytest.raises(ValueError, match="freed"):
        buffer.read()
    with pytest.raises(OSError, match="absent"):
        device.upload_file(tmp_path / "absent")
    for bad in ["text", [1], np.array([None])]:
        with pytest.raises(TypeError):
            device.upload(bad)
    with pytest.raises(ValueError, match="`shape` is -1"):
        device.alloc((2, -1))


def test_kernels_take_buffers_lists_and_values(device, files, image):
    a, out = device.upload(np.float32([1, 2, 3])), device.alloc(3, np.float32)
    kernel = device.load(files("binary", kernelList=TWO_KEYS, workspace={"size": [64]}))
    assert kernel.has_tiling_keys and kernel.workspace_sizes == [64]
    assert kernel.description["blockDim"] == kernel.block_dim == 1
    with device.context(), device.stream() as stream:
        kernel.launch(
            a, a, out, tiling=np.uint32(3), tiling_key=2, block_dim=3, stream=stream
        )
    assert out.numpy().tolist() == [1, 4, 9]

    with device.register(image, {"kernelName": "sum_list", "blockDim": 1}) as sums:
        sums.launch([a, device.upload(np.ones((2, 5), np.float32))], out)
        device.synchronize()
    assert out.numpy().tolist() == [6, 10, 9]

    shown, show = device.alloc(6, np.uint64), device.load(files("show_args"))
    show.launch(shown, None, -1, np.int8(5), debug_args=[device.overflow_address])
    device.synchronize()
    assert shown.numpy()[2:].tolist() == [0, 2**64 - 1, 5, device.overflow_address]
    for bad in [1.5, np.zeros(1, int), [1]]:
        with pytest.raises(TypeError):
            show.launch(bad)
    with pytest.raises(ValueError, match="64 bits"):
        show.launch(2**64)
    with pytest.raises(ValueError, match="`block_dim`"):
        show.launch(block_dim=2**32 + 1)


def test_an_overrun_names_its_buffer(device, files):
    out = device.alloc(10, np.float32, guarded=True, name="total")
    device.check_guards()
    device.load(files("fill")).launch(out, 72)
    device.synchronize()
    assert [(it.buffer, it.excess) for it in device.overruns()] == [(out, 32)]
    with pytest.raises(
        DeviceError, match='"total" of 40 bytes .* by 32 bytes'
    ) as caught:
        device.check_guards()
    assert caught.value.fault_class == "OVERRUN"


def test_failures_are_classified_and_reported(device, files):
    heard = []
    device.on_failure(heard.append)
    device.load(files("crash", coreType="VectorCore")).launch()
    with pytest.raises(DeviceError, match="SIGSEGV") as caught:
        device.synchronize()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.name) == (507035, "ACL_ERROR_RT_VECTOR_CORE_EXCEPTION")
    assert error.fault_class == "VEC_ERROR" and error.call.startswith(
        "rtStreamSynchronize"
    )
    assert [it.fault_class for it in heard] == ["VEC_ERROR"]
    with pytest.raises(DeviceError) as caught, device.stream() as stream:
        device.load(files("forever")).launch(stream=stream)
        stream.synchronize(timeout=0.15)
    assert caught.value.fault_class == "TIMEOUT" and isinstance(
        caught.value, TimeoutError
    )


def test_a_failure_callback_is_replaced_removed_and_may_raise(
    device, files, monkeypatch
):
    heard, unraisable, crash = [], [], device.load(files("crash"))
    monkeypatch.setattr(
        sys, "unraisablehook", lambda it: unraisable.append(it.exc_value)
    )
    for callback in [heard.append, lambda fault: device.alloc(8), None]:
        device.on_failure(callback)
        with pytest.raises(DeviceError, match="SIGSEGV"), device.stream() as stream:
            crash.launch(stream=stream)
    assert [it.name for it in heard] == ["ACL_ERROR_RT_AICORE_EXCEPTION"]
    assert len(unraisable) == 1 and "cannot use a device" in str(unraisable[0])


def test_numbers_and_texts_that_do_not_fit_are_refused(device, files):
    kernel = device.load(files("binary", kernelList=TWO_KEYS))
    for name, call in {
        "`device_id` is -1": lambda: Device("cpu", -1),
        "`priority`": lambda: device.stream(2**31),
        "`mode`": lambda: device.context(2**32),
        "`memory_type`": lambda: device.alloc(8, memory_type=-1),
        "`the size`": lambda: device.alloc((2**40, 2**40)),
        "`address`": lambda: device.read(2**64, 1),
        "`nbytes`": lambda: device.read(device.overflow_address, -1),
        "`tiling_key`": lambda: kernel.launch(tiling_key=2**64 + 1),
        "nul byte": lambda: device.load("fill\0.o"),
    }.items():
        with pytest.raises(ValueError, match=name):
            call()
    # All 64 bits of a key reach the library, which has no such kernel.
    with pytest.raises((ValueError, DeviceError), match=str(2**64 - 1)):
        kernel.launch(tiling_key=2**64 - 1)


def test_a_forked_copy_can_neither_use_nor_close_a_device(script):
    program = script("""
        import os
        from distworker import Device
        device = Device("cpu")
        buffer = device.upload(b"kept")
        if os.fork() == 0:
            try:
                buffer.read()
            except ValueError as error:
                print("another process" in str(error))
            device.close()
        else:
            print(os.wait()[1], buffer.read())
    """)
    assert program.finish() == "True\n0 b'kept'\n"


def test_utilities_settings_and_the_profiler(device, files, tmp_path, monkeypatch):
    monkeypatch.setenv("DISTWORKER_CPU_PROFILE", str(tmp_path / "profile.json"))
    for name in ["warmup", "clear_l1", "clear_ub", "test_clear_ub"]:
        files(name)
    with device.profile():
        device.warm_up(tmp_path)
    assert (
        json.loads((tmp_path / "profile.json").read_text())["traceEvents"][-1]["name"]
        == "warmup"
    )
    device.clear(tmp_path, "l1", b"L")
    device.clear(tmp_path, "ub", np.float16(1))
    assert device.peek_ub(tmp_path) == np.ones(32, np.float16).tobytes()
    assert device.read(device.overflow_address + 64, 2) == b"LL"
    device.set_saturation(False)
    device.load(files("show_block")).launch(shown := device.alloc(56))
    device.synchronize()
    assert struct.unpack_from("I", shown.read(), 36) == (1,)
    with pytest.raises(NotImplementedError, match="Ascend950"):
        device.set_stack_limits(warp=1024)


def test_a_reset_and_a_close_end_what_was_made(files):
    device = Device(CPU_LIBRARIES, 5)
    assert device.is_cpu and device.path == CPU_LIBRARIES / "libruntime.so"
    buffer, kernel = device.alloc(8), device.load(files("forever"))
    device.reset()
    device.alloc(8)
    for stale in [buffer.read, kernel.launch]:
        with pytest.raises(ValueError, match="freed|reset"):
            stale()
    device.load(files("forever")).launch()
    waiter = threading.Thread(
        target=pytest.raises, args=(RuntimeError, device.synchronize)
    )
    waiter.start()
    device.close()
    waiter.join()
    device.close()
    with pytest.raises(RuntimeError, match="closed"):
        device.alloc(8)
    with pytest.raises(DeviceError, match="no device 9"):
        Device("cpu", 9)


@pytest.mark.parametrize("end", ["each", "reset", "close"])
def test_closing_again_does_nothing(device, files, end):
    def make():
        return [
            device.alloc(8),
            device.load(files("fill")),
            device.stream(),
            device.context(),
        ]

    old = make()
    for it in old if end == "each" else []:
        it.close()
    getattr(device, end, int)()
    # These may have the handles of the old ones.
    new = [] if end == "close" else make()
    for it in old:
        with pytest.raises(ValueError, match="freed"):
            old[0].read()
        it.close()
    if new:
        buffer, fill, stream, _ = new
        device.set_context(None)
        fill.launch(buffer, 8, stream=stream)
        stream.close()
        assert len(set(buffer.read())) == 1


def test_ctrl_c_at_the_end_of_a_streams_block_stops_its_kernel(script, files):
    program = script(f"""
        from distworker import Device
        device = Device("cpu")
        try:
            with device.stream() as stream:
                device.load({str(files("forever"))!r}).launch(stream=stream)
                print("ready", flush=True)
        except KeyboardInterrupt:
            print("interrupted")
        # A device runs one kernel at a time.
        device.load({str(files("fill"))!r}).launch(device.alloc(8), 8)
        device.synchronize(20)
    """)
    program.interrupt()
    assert program.finish() == "interrupted\n"


def test_ctrl_c_ends_a_wait_and_the_exit_stops_the_kernel(script, files):
    program = script(f"""
        from distworker import Device
        device = Device("cpu")
        device.load({str(files("forever"))!r}).launch()
        try:
            print("ready", flush=True)
            device.synchronize()
        except KeyboardInterrupt:
            print("interrupted")
    """)
    program.interrupt()
    assert program.finish() == "interrupted\n"


@pytest.mark.parametrize("options", [{}, {"spawn": True}, {"level": 2}], ids=str)
def test_kernels_are_tasks(device, files, options):
    with Worker(num_devices=1, **options) as w:
        binary = KernelTask(w, files("binary", kernelList=TWO_KEYS), runtime="cpu")
        a, total, count = np.float32([1, 2, 3]), w.array(3, np.float32), np.uint32(3)
        binary.submit(In(a), In(a), Out(total), tiling=count, tiling_key=1)
        w.submit(np.negative, total, out=total, on="thread")
        binary.submit(
            In(a), In(total), InOut(a), tiling=count, tiling_key=2, block_dim=2
        ).result()
        assert a.tolist() == [-2, -8, -18]
        with pytest.raises(TaskFailed, match="'fill.o'.*overrun by 88 bytes"):
            KernelTask(w, files("fill"), runtime="cpu").submit(
                Out(a), Token(100)
            ).result()


def test_without_device_memory_a_failed_kernel_changes_nothing(files):
    with Worker(num_devices=1, device_memory="none") as w:
        a, count = np.float32([1, 2, 3]), np.uint32(3)
        add, fill = (
            KernelTask(w, files(name), runtime="cpu") for name in ["add", "fill"]
        )
        add.submit(In(a), In(a), InOut(a), tiling=count)
        with pytest.raises(TaskFailed, match="overrun"):
            fill.submit(InOut(a), Token(100)).result()
        assert a.tolist() == [2, 4, 6]
        assert w.counters().device_transfers == 0


def test_the_package_serves_as_ascend_home(tmp_path):
    source, lib = CHECKOUT / "tests/device/acl_program.c", ASCEND_HOME / "lib64"
    libraries = [f"-L{lib}", "-lacl_rt", "-lmsprofiler", "-lruntime"]
    subprocess.run(
        ["cc", INCLUDE, source, "-o", tmp_path / "program", *libraries], check=True
    )
    for directory in [lib, CPU_LIBRARIES]:
        environment = {**os.environ, "LD_LIBRARY_PATH": str(directory)}
        assert b"copied" in subprocess.check_output(
            [tmp_path / "program"], env=environment
        )


@pytest.mark.full
def test_torch_tensors_come_back(script, with_torch):
    program = script("""
        import numpy as np, torch
        from distworker import Device
        device, grid = Device("cpu"), torch.arange(12.0).reshape(3, 4)
        lazy = torch.tensor([1 + 2j]).conj()
        for tensor in [grid.T, grid[1:2, 2], grid.bfloat16(), grid[0, 1], grid[:0], lazy, grid > 3]:
            assert torch.equal(device.upload(tensor).torch(), tensor)
        assert device.upload(grid.clone().requires_grad_()).numpy()[2, 3] == 11
        assert device.upload(np.int16([7])).torch().dtype == torch.int16
        assert device.alloc((2, 2), torch.bfloat16).nbytes == 8
    """)
    program.finish()
