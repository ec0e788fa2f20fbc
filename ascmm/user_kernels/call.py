"""One call of a tunable kernel: its problem, and how to launch it with any config."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from ascmm.dtypes import DTYPES
from ascmm.operations import TensorSpec
from ascmm.records import KernelProblem
from ascmm.runtime import Launch, Pointer
from ascmm.user_kernels.arrays import is_array
from ascmm.user_kernels.definition import Definition

# numpy and torch agree on these names, but for torch's prefix.
_DTYPE_NAMES = {dtype.numpy: name for name, dtype in DTYPES.items() if dtype.bits >= 8}


class KernelCall:
    def __init__(self, definition: Definition, arguments: Mapping[str, Any]) -> None:
        self.definition, self.arguments = definition, arguments
        self.arrays = {name: value for name, value in arguments.items() if is_array(value)}
        for name in definition.outputs:
            if name not in self.arrays:
                raise definition.error(f"the output {name} must be an array, not {type(arguments[name]).__name__}")
        self.specs = [self._spec(name, array) for name, array in self.arrays.items()]
        self._values = {name: self._plain(name, value) for name, value in arguments.items() if not is_array(value)}
        self.problem = self._problem()

    def is_legal(self, knobs: Mapping[str, int]) -> bool:
        definition = self.definition
        in_space = knobs.keys() == definition.space.keys() and all(
            knobs[name] in definition.space[name] for name in knobs
        )
        return in_space and (not definition.legal or bool(definition.ask("legal", {**self.arguments, **knobs})))

    def no_legal_config(self) -> Exception:
        values = ", ".join(f"{name}={value}" for name, value in self._values.items())
        return self.definition.error(f"no legal config: legal refuses all of the space for {values or 'these arrays'}")

    def launch(self, knobs: Mapping[str, int]) -> Launch:
        definition = self.definition
        blocks: Any = knobs.get("blocks", definition.blocks)
        if callable(blocks):
            blocks = definition.ask("blocks", {**self.arguments, **knobs})
        if not isinstance(blocks, Integral) or int(blocks) < 1:
            raise definition.error(f"blocks must be a whole number above 0, not {blocks!r}, for {dict(knobs)}")
        pointers = {spec.name: Pointer(spec.name, spec.dtype, native=True) for spec in self.specs}
        values = {**pointers, **self._values, **knobs}
        return Launch(definition.kernel, int(blocks), {name: values[name] for name in definition.parameters})

    def _spec(self, name: str, array: Any) -> TensorSpec:
        if not (dtype := _DTYPE_NAMES.get(str(array.dtype).removeprefix("torch."))):
            raise self.definition.error(f"{name} is {array.dtype}; a kernel takes {', '.join(_DTYPE_NAMES)}")
        # Any input may steer the kernel, so each is there when it is timed.
        return TensorSpec(name, tuple(array.shape), dtype, "output" if name in self.definition.outputs else "index")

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
        kinds = {spec.name: spec.dtype for spec in self.specs}
        for name in self.definition.key:
            if name in self.arrays:
                sizes |= {f"{name}[{axis}]": size for axis, size in enumerate(self.arrays[name].shape)}
            elif isinstance(self._values[name], int):
                sizes[name] = int(self._values[name])
            else:
                kinds[name] = str(self._values[name])
        return KernelProblem(self.definition.family, sizes, kinds)
