"""ttk.py KERNELS: calls the libruntime.so on the search path through bare ctypes, as TTK does.

It declares no argument types, reads results as 64 bits, and lays its structs out by hand.
"""

import atexit
import ctypes
import json
import os
import struct
import sys
from ctypes import addressof, byref, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from pathlib import Path

rt = ctypes.CDLL("libruntime.so", mode=ctypes.RTLD_GLOBAL)
IMAGE = Path(sys.argv[1]).read_bytes()
ELF, AIVEC, MAGIC = 0x43554245, 0x41415246, 0xABCDEF09
allocations, binaries = {}, []


def code(name, *arguments):
    function = getattr(rt, name)
    function.restype = c_uint64
    return function(*arguments)


def call(name, *arguments):
    assert (result := code(name, *arguments)) == 0, (name, result)


def make(name, *arguments):
    made = c_void_p()
    call(name, byref(made), *arguments)
    return made


def raw(layout, *values):
    return ctypes.create_string_buffer(struct.pack(layout, *values), struct.calcsize(layout))


def copy_in(address, data):
    call("rtMemcpy", c_void_p(address), c_uint64(len(data)), data, c_uint64(len(data)), 1)


def download(address, size):
    room = ctypes.create_string_buffer(size)
    call("rtMemcpy", room, c_uint64(size), c_void_p(address), c_uint64(size), 2)
    return room.raw


def upload(data, guarded=False):
    blocks = -(-len(data) // 32) * 32
    size = blocks + (288 if guarded else 32)
    original = make("rtMalloc", c_uint64(size + 512), 2 | (0x800 if size > 2048 else 0), 58)
    address = -(-original.value // 512) * 512
    allocations[address] = original
    padding = os.urandom(blocks - len(data)) + (b"\2" * 288 if guarded else os.urandom(32))
    copy_in(address + len(data), padding)
    copy_in(address, data)
    return address


def register(function, magic=ELF):
    handle = c_void_p()
    call(
        function,
        raw("IIPQ", magic, 0, ctypes.cast(IMAGE, c_void_p).value, len(IMAGE)),
        byref(handle),
    )
    binaries.append(handle)
    return handle


def stub_of(name, magic=ELF):
    stub = c_char_p(name)
    call(
        "rtFunctionRegister", register("rtDevBinaryRegister", magic), stub, stub, stub, c_uint32(0)
    )
    return stub


def unregister():
    call("rtDevBinaryUnRegister", binaries.pop())


def launch(target, slots, stream=None, tiling=b"", lists=(), key=None, config=None):
    """`lists` has the slot and the words of each tensor list."""
    slots = [*slots, 0] if tiling else slots
    block = struct.pack(f"{len(slots)}Q", *slots) + tiling.ljust(-(-len(tiling) // 32) * 32, b"\0")
    offsets = []
    for slot, words in lists:
        offsets += [8 * slot, len(block)]
        block += struct.pack(f"{len(words)}Q", *words)
    data, inputs = raw(f"{len(block)}s", block), raw(f"{len(offsets)}I", *offsets)
    where = (8 * len(slots) - 8, 8 * len(slots)) if tiling else (0, 0)
    fields = addressof(data), addressof(inputs), len(block), *where, len(lists), bool(tiling), 0
    args = raw("PPIIIHBB8x", *fields)
    if key is None:
        call(
            "rtKernelLaunchWithFlagV2", target, c_uint32(2), args, None, stream, c_uint32(0), config
        )
    else:
        call(
            "rtKernelLaunchWithHandleV2",
            target,
            c_uint64(key),
            c_uint32(2),
            args,
            None,
            stream,
            config,
        )


def floats(*values):
    return struct.pack(f"{len(values)}f", *values)


@atexit.register
def reset():
    try:
        while binaries:
            unregister()
        for original in allocations.values():
            call("rtFree", original)
        call("rtDeviceReset", c_int32(1))
    except AssertionError as error:
        print("the reset at exit failed:", error, flush=True)
        os._exit(1)


# The probes.
call("rtSetDevice", c_int32(1))
one, probe = c_uint32(1), c_void_p()
call("rtCreateLaunchArgs", one, c_uint32(2), c_uint32(1), byref(one), byref(probe))
assert ctypes.string_at(probe, 40)[27] != 1
call("rtDestroyLaunchArgs", probe)
assert hasattr(rt, "rtMemcpyAsyncPtrV2")
context = make("rtCtxCreate", c_uint32(0), c_int32(1))
call("rtSetDeviceSatMode", c_int32(1))
assert code("rtDeviceSetLimit", c_int32(1), c_int32(1), c_uint32(64)) == 207000

# The warm-up, twice with one stub.
for _ in range(2):
    stream = make("rtStreamCreate", 0)
    launch(stub_of(b"warmup"), [0], stream)
    call("rtStreamSynchronize", stream)
    unregister()
    call("rtStreamDestroy", stream)
assert download(make("rtCtxGetOverflowAddr").value, 512)[100:101] == b"w"

# Both ways to launch, while the profiler runs.
reports = []


@ctypes.CFUNCTYPE(c_int32, c_uint32, c_uint32, c_void_p, c_uint32)
def reporter(_module, kind, data, _size):
    if kind == 0:
        length, text = struct.unpack_from("NP", ctypes.string_at(data, 56), 40)
        reports.append(json.loads(ctypes.string_at(text, length))["name"])
    return 0


def switch(command, size):
    return code("rtProfSetProSwitch", raw("QQII252xII5140x", 0x1F, 0, 1, 1, 3, command), size)


call("rtSetMsprofReporterCallback", reporter)
assert switch(2, 5424) != 0
assert switch(1, 5424) == 0
stream = make("rtStreamCreate", 0)
a, b, out = upload(floats(*range(10))), upload(floats(*[3] * 10)), upload(bytes(40), guarded=True)
launch(stub_of(b"add"), [a, b, out], stream, tiling=struct.pack("I", 10))
call("rtStreamSynchronizeWithTimeout", stream, c_int32(20000))
assert download(out, 40) == floats(*range(3, 13))
config = raw("BBBBIB3xI", 0, 0, 1, 0, 0, 0, 1024)
launch(
    register("rtRegisterAllKernel"), [a, b, out], stream, struct.pack("I", 10), key=2, config=config
)
call("rtStreamSynchronize", stream)
assert download(out, 40) == floats(*range(0, 30, 3))
assert switch(2, 5424) == 0
assert reports == ["add", "binary_2"], reports
assert switch(1, 5416) == switch(2, 5416) == 0
devices = (c_uint32 * 64)(1)
call("rtProfilerStart", c_uint64(0x1F), c_int32(1), devices)
call("rtProfilerStop", c_uint64(0x1F), c_int32(1), devices)

# A mix kernel, and a tensor list.
c2c, size = (c_uint64 * 8)(), (c_uint32 * 8)()
call("rtGetC2cCtrlAddr", c2c, size)
launch(stub_of(b"show_c2c"), [c2c[0], out], stream)
launch(
    stub_of(b"show_args"),
    [shown := upload(bytes(128)), 0],
    stream,
    lists=[(1, [24, 1 | 1 << 32, 10, a])],
)
call("rtStreamSynchronize", stream)
assert download(out, 8) == struct.pack("Q", c2c[0]) and c2c[0] and size[0]
start, _, pointer, *words = struct.unpack("7Q", download(shown, 56))
assert pointer == start + 16 and words == [24, 1 | 1 << 32, 10, a]

# An overrun.
assert download(out + 64, 288) == b"\2" * 288
launch(stub_of(b"fill"), [out, 70], stream)
call("rtStreamSynchronize", stream)
assert download(out + 64, 288) == b"\x55" * 6 + b"\2" * 282


# Failures, and the callback.
@ctypes.CFUNCTYPE(None, c_void_p)
def on_failure(info):
    words, magic = struct.unpack_from("PI", ctypes.string_at(info, 88), 48)
    if magic == MAGIC:
        c_uint64.from_address((c_uint64 * 3).from_address(words)[2]).value = 1


call("rtSetTaskFailCallback", on_failure)
for name, magic, expected in [
    (b"crash", ELF, 507015),
    (b"trap", ELF, 507016),
    (b"crash", AIVEC, 507035),
]:
    flag = c_uint64(0)
    words = (c_uint64 * 3)(MAGIC, 1, addressof(flag))
    call("rtSetExceptionExtInfo", raw("PI4x", addressof(words), MAGIC))
    launch(stub_of(name, magic), [0], stream)
    assert code("rtStreamSynchronize", stream) == expected
    assert flag.value == 1
    unregister()
launch(stub_of(b"forever"), [0], stream)
assert code("rtStreamSynchronizeWithTimeout", stream, c_int32(20)) == 507046
call("rtStreamDestroyForce", stream)
call("rtCtxDestroy", context)
