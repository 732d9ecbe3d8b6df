"""A golden file, read and checked: its cases, their arguments, and what they should give."""

import ctypes
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from ..pypto.task_interface import scalar_to_uint64
from ._results import Problem, log
from ._spelling import check_names, nearest
from ._tensors import Tensor, is_array, is_torch
from ._user_code import blaming, load

_MOST_TENSORS, _MOST_SCALARS = 16, 128
_SETTINGS = ("RTOL", "ATOL", "ALL_CASES", "DEFAULT_CASE", "TENSOR_ORDER", "__outputs__")


@dataclass
class Case:
    """The arguments of one case."""

    tensors: list[Tensor] = field(default_factory=list)
    scalars: list[int] = field(default_factory=list)
    expected: dict[str, Tensor] = field(default_factory=dict)
    """By name, what the outputs should hold; if that is not computed, what they hold at first."""


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(it) for it in code.co_consts if isinstance(it, CodeType))
    return set(code.co_names).union(*inner)


def _is_from_torch(value: object) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(module).partition(".")[0] == "torch"


class Golden:
    def __init__(self, path: Path) -> None:
        self.path, self._names = path, vars(load(path))
        check_names(path, self._names, [*_SETTINGS, "generate_inputs", "compute_golden"], {})
        self._generate = self._function("generate_inputs", "params")
        self.rtol, self.atol = self._tolerance("RTOL"), self._tolerance("ATOL")
        self._outputs, self._order = self._list("__outputs__"), self._list("TENSOR_ORDER")
        cases = self._names.get("ALL_CASES", {"Default": {}})
        is_valid = isinstance(cases, Mapping) and all(
            isinstance(it, Mapping) for it in cases.values()
        )
        if not (is_valid and cases):
            raise self._mistake("ALL_CASES must be a dict from each case's name to a dict")
        self.cases = {str(name): {"name": name, **entry} for name, entry in cases.items()}
        keys = {str(key) for entry in cases.values() for key in entry}
        for key in sorted(key for key in keys if key.upper() in ("RTOL", "ATOL")):
            log.warning("%s: a case's %r is only a parameter; set %s", path, key, key.upper())

    def _mistake(self, text: str) -> Problem:
        return Problem(f"{self.path}: {text}")

    def _function(self, name: str, parameters: str) -> Any:
        if not callable(self._names.get(name)):
            raise self._mistake(f"the function {name}({parameters}) is missing")
        return self._names[name]

    def _tolerance(self, name: str) -> float:
        value = self._names.get(name, 1e-5)
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise self._mistake(f"{name} is {value!r}; it must be a number, 0 or more")
        return float(value)

    def _list(self, name: str) -> list[str]:
        value = self._names.get(name) or []
        names = [value] if isinstance(value, str) else value
        if not (isinstance(names, list | tuple | set) and all(isinstance(it, str) for it in names)):
            raise self._mistake(f"{name} is {value!r}; it must be a list of names")
        return list(names)

    def check_computable(self) -> None:
        self._function("compute_golden", "tensors, params")

    def select(self, names: Sequence[str]) -> list[str]:
        """Those cases, or without any the default."""
        only = next(iter(self.cases)) if len(self.cases) == 1 else "Default"
        chosen = list(dict.fromkeys(names)) or [str(self._names.get("DEFAULT_CASE", only))]
        for name in chosen:
            if name not in self.cases:
                role = "case" if names else "DEFAULT_CASE"
                raise self._mistake(
                    f"{role} {name!r} is unknown; the cases are {', '.join(self.cases)}"
                )
        return chosen

    def prepare(self, name: str, *, compute: bool) -> Case:
        params = dict(self.cases[name])
        with blaming(self.path, "generate_inputs"):
            made = self._generate(params)
        values = self._named(made)
        case = self._from_dict(values) if isinstance(made, Mapping) else self._from_list(values)
        for kind, count, most in [
            ("tensors", len(case.tensors), _MOST_TENSORS),
            ("scalars", len(case.scalars), _MOST_SCALARS),
        ]:
            if count > most:
                raise self._mistake(
                    f"generate_inputs gives too many {kind}: {count}; the limit is {most}"
                )
        outputs = self._output_names([it.name for it in case.tensors])
        case.expected = {it.name: it.copy() for it in case.tensors if it.name in outputs}
        if compute:
            self._compute(case, values, params)
        return case

    def _named(self, made: object) -> dict[str, Any]:
        pairs = list(made.items()) if isinstance(made, Mapping) else made
        if not isinstance(pairs, list | tuple):
            kind = type(made).__name__
            raise self._mistake(
                f"generate_inputs gives a {kind}, not a list of (name, value) or a dict"
            )
        values = {}
        for index, pair in enumerate(pairs):
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
                raise self._mistake(f"item {index} from generate_inputs is no (name, value) pair")
            if pair[0] in values:
                raise self._mistake(f"generate_inputs gives the name {pair[0]!r} twice")
            values[pair[0]] = pair[1]
        return values

    def _tensor(self, name: str, value: object) -> Tensor:
        if not is_array(value):
            raise self._mistake(
                f"{name!r} has the unsupported type {type(value).__name__}; generate_inputs gives "
                "NumPy arrays and torch tensors, and in a list scalars such as ctypes.c_int64(1)"
            )
        try:
            return Tensor.of(name, value)
        except (ValueError, RuntimeError, MemoryError) as error:
            raise self._mistake(f"tensor {name!r} {error}") from None

    def _from_list(self, values: dict[str, Any]) -> Case:
        case = Case()
        for name, value in values.items():
            if isinstance(value, ctypes._SimpleCData):
                if not isinstance(value.value, int | float) or ctypes.sizeof(value) > 8:
                    raise self._mistake(
                        f"scalar {name!r} has the unsupported type {type(value).__name__}"
                    )
                case.scalars.append(scalar_to_uint64(value))
                continue
            case.tensors.append(self._tensor(name, value))
            if case.scalars:
                raise self._mistake(
                    f"tensor {name!r} follows a scalar; the tensors must come first"
                )
        return case

    def _from_dict(self, values: dict[str, Any]) -> Case:
        for name in self._order:
            if name not in values:
                raise self._mistake(
                    f"TENSOR_ORDER has {name!r}; the tensors are {', '.join(values)}"
                )
        if len(set(self._order)) < len(self._order):
            raise self._mistake("TENSOR_ORDER has a name twice")
        tensors = [self._tensor(name, values[name]) for name in self._order or values]
        sizes = [it.array.nbytes for it in tensors]
        return Case(tensors, sizes + [it.array.size for it in tensors[:1]])

    def _output_names(self, names: list[str]) -> list[str]:
        wanted = self._outputs or [name for name in names if name.startswith("out_")]
        known = f"the tensors are {', '.join(names) or 'none'}"
        if not wanted:
            raise self._mistake(f"no output: set __outputs__, or begin a name with out_; {known}")
        # As in PyPTO, a case may leave out some of the outputs.
        if missing := [name for name in wanted if name not in names]:
            problem = self._mistake(f"__outputs__ has {', '.join(map(repr, missing))}; {known}")
            if len(missing) == len(wanted):
                raise problem
            log.warning("%s", problem.why)
        return wanted

    def _wants_torch(self, compute: Any) -> bool:
        """Whether the file, or the one that it has `compute` from, uses torch."""
        values = [*self._names.values(), *getattr(compute, "__globals__", {}).values()]
        code = getattr(compute, "__code__", None)
        return any(map(_is_from_torch, values)) or bool(code and "torch" in _names_in(code))

    def _compute(self, case: Case, values: dict[str, Any], params: dict[str, Any]) -> None:
        compute = self._names["compute_golden"]
        as_torch = any(map(is_torch, values.values())) or self._wants_torch(compute)
        with blaming(self.path, "compute_golden"):
            # Those that TENSOR_ORDER leaves out are for this function alone.
            views = {name: value for name, value in values.items() if is_array(value)}
            for it in case.tensors:
                views[it.name] = case.expected.get(it.name, it).view(as_torch)
            given = dict(views)
            returned = compute(given, params)
        for name in case.expected:
            if (value := given.get(name, views[name])) is not views[name]:
                with blaming(self.path, f"copying what compute_golden assigned to {name!r}"):
                    _assign(views[name], value)
        unfilled = [
            it.name
            for it in case.tensors
            if it.name in case.expected and it.has_bytes_of(case.expected[it.name])
        ]
        if not unfilled:
            return
        # An output may rightly keep its values, so only a result that went elsewhere is a mistake.
        outputs = [views[name] for name in case.expected]
        if returned is not given and _has_other_result(returned, outputs):
            raise self._mistake(
                "compute_golden returns its result, which is ignored; it must fill the outputs, "
                f"as in tensors[{unfilled[0]!r}][:] = ..."
            )
        for name in given.keys() - views.keys():
            if meant := nearest(name, unfilled):
                raise self._mistake(f"compute_golden assigns to {name!r}; did you mean {meant!r}?")


def _has_other_result(returned: object, tensors: Sequence[Any]) -> bool:
    """Whether `returned` holds values that are in none of `tensors`, or is yet to compute them."""
    if inspect.isgenerator(returned) or inspect.iscoroutine(returned):
        returned.close()
        return True
    if isinstance(returned, Mapping):
        returned = list(returned.values())
    if isinstance(returned, list | tuple):
        return any(_has_other_result(it, tensors) for it in returned)
    if isinstance(returned, bool) or not (is_array(returned) or isinstance(returned, Real)):
        return False
    values = _flat(returned)
    return not any(np.array_equal(values, _flat(it), True) for it in tensors)


def _flat(value: Any) -> Any:
    value = value.detach().cpu().double() if is_torch(value) else value
    return np.asarray(value).astype(np.float64).reshape(-1)


def _assign(target: Any, value: Any) -> None:
    if is_torch(target):
        import torch

        target.copy_(torch.as_tensor(value).detach().reshape(target.shape))
    else:
        target[...] = np.reshape(value, target.shape)
