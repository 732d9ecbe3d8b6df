"""pyhccl from PyPI, unmodified, in three processes, with host buffers and the null stream."""

import array
import ctypes
import os

import pyhccl as hccl

RANKS = 3


def ok(result):
    code, *values = result if isinstance(result, tuple) else (result,)
    assert int(code) == 0, hccl.get_error_string(code)
    return values[0] if values else None


def play(rank, root):
    config = hccl.HcclCommConfig()
    hccl.HcclCommConfigInit(config)
    config.hcclCommName = "trio"
    comm = ok(hccl.HcclCommInitRootInfoConfig(RANKS, root, rank, config))
    assert (ok(hccl.HcclGetRankSize(comm)), ok(hccl.HcclGetRankId(comm))) == (RANKS, rank)
    assert ok(hccl.HcclGetCommName(comm)) == "trio"

    own, total, every = (array.array("f", [rank + 1] * count) for count in (5000, 5000, RANKS))
    a, b, c = (buffer.buffer_info()[0] for buffer in (own, total, every))
    floats = hccl.HCCL_DATA_TYPE_FP32
    ok(hccl.HcclAllReduce(a, b, len(own), floats, hccl.HCCL_REDUCE_SUM, comm, 0))
    ok(hccl.HcclAllGather(a, c, 1, floats, comm, 0))
    ok(hccl.HcclBroadcast(a, len(own), floats, 2, comm, 0))
    ok(hccl.HcclBarrier(comm, 0))
    assert ctypes.CDLL("libruntime.so").rtStreamSynchronize(None) == 0
    assert (set(total), list(every), set(own)) == ({6}, [1, 2, 3], {3})
    ok(hccl.HcclCommDestroy(comm))


def main():
    root = ok(hccl.HcclGetRootInfo())
    children = []
    for rank in range(1, RANKS):
        children.append(os.fork())
        if children[-1] == 0:
            return play(rank, root)
    play(0, root)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)
    return None


os.environ.update(HCCL_CONNECT_TIMEOUT="60", HCCL_EXEC_TIMEOUT="60")
main()
