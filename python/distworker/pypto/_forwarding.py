"""A PTO payload above level 3. It is taken apart, goes to a host as a `dist` task whose arrays are
its tensors, and is put together there."""

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from .._native import In, InOut
from ._arguments import ChipStorageTaskArgs
from ._callables import ChipCallable
from ._values import ArgDirection, WorkerPayload

# Those of a `ChipStorageTaskArgs` that any caller has.
_VALID_BYTES = ChipStorageTaskArgs._slack.offset


class Forwarded(NamedTuple):
    payload: WorkerPayload
    code: bytes
    # For each member, its list of arguments, and by index the tensors that have bytes.
    members: list[tuple[bytes, dict[int, Any]]]

    @classmethod
    def of(
        cls, payload: WorkerPayload, args_list: Iterable[int] | None, owner: object = None
    ) -> Self:
        """Its tensors keep `owner` alive."""
        if not payload.callable:
            raise ValueError("the payload's `callable` is 0")
        code = ChipCallable._at(payload.callable)
        signature = [code.sig(i) for i in range(code.sig_count)]
        directions = [it for it in signature if it != ArgDirection.SCALAR]
        members = [_member(at, directions, owner) for at in args_list or [payload.args]]
        return cls(replace(payload, callable=0, args=0), bytes(code), members)

    def rebuild(self) -> tuple[ChipCallable, list[ChipStorageTaskArgs]]:
        lists = [_list_of(data) for data, _ in self.members]
        for args, (_, tensors) in zip(lists, self.members, strict=True):
            for index, array in tensors.items():
                args.tensor(index).data = array.ctypes.data
        return ChipCallable(bytearray(self.code)), lists


def _list_of(data: bytes) -> ChipStorageTaskArgs:
    args = ChipStorageTaskArgs()
    ctypes.memmove(args.__ptr__(), data, len(data))
    return args


def _member(
    address: int, directions: Sequence[ArgDirection], owner: object
) -> tuple[bytes, dict[int, Any]]:
    data = ctypes.string_at(address, _VALID_BYTES) if address else b""
    args, tensors = _list_of(data), {}
    for index in range(args.tensor_count()):
        tensor = args.tensor(index)
        if tensor.nbytes():
            if not tensor.data:
                raise ValueError(f"tensor {index} has {tensor.nbytes()} bytes at address 0")
            memory: Any = (ctypes.c_uint8 * tensor.nbytes()).from_address(tensor.data)
            memory.owner = owner
            # PTO programs read their outputs, and leave parts alone.
            mark = In if ArgDirection.IN in directions[index : index + 1] else InOut
            tensors[index] = mark(np.frombuffer(memory, np.uint8))
    return data, tensors
