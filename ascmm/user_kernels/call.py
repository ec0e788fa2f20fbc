"""One call of a tunable kernel: its problem, the layout of its memory, and how to launch it with any config."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from ascmm.dtypes import DTYPES
from ascmm.provenance import digest
from ascmm.records import KernelProblem
from ascmm.runtime import Launch, Pointer
from ascmm.user_kernels.definition import Definition
from ascmm.user_kernels.memory import is_array, overlaps, span_bytes, stride_bytes

# numpy and torch agree on these names, but for torch's prefix.
_DTYPE_NAMES = {dtype.numpy: name for name, dtype in DTYPES.items() if dtype.bits >= 8}


class KernelCall:
    def __init__(self, definition: Definition, arguments: Mapping[str, Any]) -> None:
        self.definition, self.arguments = definition, arguments
        self.arrays = {name: value for name, value in arguments.items() if is_array(value)}
        for name in set(definition.outputs) - self.arrays.keys():
            raise definition.error(f"the output {name} must be an array, not {type(arguments[name]).__name__}")
        self.npu = self._npu_index()
        self.values = {name: self._plain(name, value) for name, value in arguments.items() if not is_array(value)}
        self.pointers = {name: self._pointer(name, array) for name, array in self.arrays.items()}
        self.layouts = {name: (tuple(array.shape), stride_bytes(array)) for name, array in self.arrays.items()}
        self.region_bytes = {name: span_bytes(array) for name, array in self.arrays.items()}
        for name, region, offset in overlaps(self.arrays):
            self.pointers[name] = replace(self.pointers[name], operand=region, offset_bytes=offset)
            self.region_bytes[region] = max(self.region_bytes[region], offset + self.region_bytes.pop(name))
        # All that one check speaks for. It cannot vouch for other floats if it saw 0 or 1, which hide many faults.
        floats = {name for name, value in self.values.items() if isinstance(value, float) and value not in (0, 1)}
        floats -= {name for name, each in definition.parameters.items() if "ConstExpr" in str(each.annotation)}
        self.form = repr((self.pointers, self.layouts, self.values | dict.fromkeys(floats)))
        self.problem = self._problem()
        # For arguments that need another winner than those with which their key was tuned.
        self.own_problem = replace(self.problem, dtypes=[*self.problem.dtypes, ("(arguments)", digest(self.form))])

    def is_legal(self, knobs: Mapping[str, int]) -> bool:
        definition, space = self.definition, self.definition.space
        in_space = knobs.keys() == space.keys() and all(knobs[name] in space[name] for name in knobs)
        return in_space and (not definition.legal or bool(definition.ask("legal", {**self.arguments, **knobs})))

    def no_legal_config(self) -> Exception:
        values = ", ".join(f"{name}={value}" for name, value in self.values.items())
        return self.definition.error(f"no legal config: legal refuses all of the space for {values or 'these arrays'}")

    def launch(self, knobs: Mapping[str, int]) -> Launch:
        definition = self.definition
        blocks: Any = knobs.get("blocks", definition.blocks)
        if callable(blocks):
            blocks = definition.ask("blocks", {**self.arguments, **knobs})
        if not isinstance(blocks, Integral) or int(blocks) < 1:
            raise definition.error(f"blocks must be a whole number above 0, not {blocks!r}, for {dict(knobs)}")
        values = {**self.pointers, **self.values, **knobs}
        return Launch(definition.kernel, int(blocks), {name: values[name] for name in definition.parameters})

    def _npu_index(self) -> int | None:
        devices = {name: str(getattr(array, "device", "cpu")) for name, array in self.arrays.items()}
        kind, _, index = (device := next(iter(devices.values()))).partition(":")
        if set(devices.values()) != {device} or kind not in ("cpu", "npu"):
            places = ", ".join(f"{name} is on {where}" for name, where in devices.items())
            raise self.definition.error(f"the arrays must all be on the host or on one NPU; {places}")
        if kind == "cpu":
            return None
        from ascmm.runtime import launcher

        launcher.require_row_major(self.arrays)
        return int(index or 0)

    def _pointer(self, name: str, array: Any) -> Pointer:
        if not (dtype := _DTYPE_NAMES.get(str(array.dtype).removeprefix("torch."))):
            raise self.definition.error(f"{name} is {array.dtype}; a kernel takes {', '.join(_DTYPE_NAMES)}")
        if min(stride_bytes(array), default=0) < 0:
            raise self.definition.error(f"{name} has a negative stride; pass a copy")
        return Pointer(name, dtype, native=True)

    def _plain(self, name: str, value: Any) -> Any:
        """PyAsc takes Python's own numbers, and would wrap an integer past 32 bits without a word."""
        annotation = str(self.definition.parameters[name].annotation)
        if "GlobalAddress" in annotation:
            raise self.definition.error(f"{name} must be an array of numpy or torch, not {type(value).__name__}")
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, Real) and annotation in ("float", str(float)):
            return float(value)
        if isinstance(value, int) and "ConstExpr" not in annotation and not -(2**31) <= value < 2**31:
            raise self.definition.error(f"{name} is {value}, and a kernel's integers have 32 bits")
        return value

    def _problem(self) -> KernelProblem:
        """Whole numbers are sizes, by which a neighbour is found. Any other value must match, as dtypes must."""
        sizes: dict[str, int] = {}
        kinds = {name: pointer.dtype for name, pointer in self.pointers.items()}
        for name in self.definition.key:
            if name in self.arrays:
                sizes |= {f"{name}[{axis}]": size for axis, size in enumerate(self.arrays[name].shape)}
            elif isinstance(self.values[name], int):
                sizes[name] = int(self.values[name])
            else:
                kinds[name] = str(self.values[name])
        return KernelProblem(self.definition.family, sizes, kinds)
