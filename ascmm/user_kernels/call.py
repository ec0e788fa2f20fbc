"""One call of a tunable kernel: its problem, the layout of its memory, and how to launch it with any config."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from asc.language.core.struct import Struct

from ascmm.operations import TensorSpec
from ascmm.problems import KernelProblem
from ascmm.provenance import digest
from ascmm.runtime import Launch
from ascmm.user_kernels.definition import Definition, Knobs
from ascmm.user_kernels.memory import is_array, pointer_to, pointers_and_regions, stride_bytes, without_values
from ascmm.user_kernels.pickling import copied
from ascmm.user_kernels.revision import revision

NUMBER_TYPES = re.compile(r"\b(int|float|bool|ConstExpr)\b")  # in an annotation


def outline(value: Any) -> Any:
    """Equal for two arguments, other than arrays, if a kernel cannot tell them apart."""
    if isinstance(value, Struct):
        return bytes(value.pack()).hex()
    return value if isinstance(value, int | float | str | np.generic | None) else revision(value)


class KernelCall:
    def __init__(self, definition: Definition, arguments: Mapping[str, Any]) -> None:
        self.definition, self.arguments = definition, arguments
        self.arrays = {name: value for name, value in arguments.items() if is_array(value)}
        for name in set(definition.outputs) - self.arrays.keys():
            raise definition.error(f"the output {name} must be an array, not {type(arguments[name]).__name__}")
        self.npu = self._npu_index()
        self.values = {
            name: self._plain(name, definition.parameters[name], value)
            for name, value in arguments.items()
            if not is_array(value)
        }
        self.pointers, self.region_bytes = pointers_and_regions(self.arrays)
        self.layouts = {name: (tuple(array.shape), stride_bytes(array)) for name, array in self.arrays.items()}
        # A launch is reused for all calls that look alike, so nothing that shapes it may see an array's values.
        self._without_values = {**arguments, **{name: without_values(array) for name, array in self.arrays.items()}}
        # A config is checked once for each `form`. That leaves out the floats that the kernel only computes with,
        # unless they are 0 or 1, which hide many faults.
        floats = {name for name, value in self.values.items() if isinstance(value, float) and value not in (0, 1)}
        floats -= {name for name, each in definition.parameters.items() if "ConstExpr" in str(each.annotation)}
        floats -= {*definition.names("derive"), *definition.names("blocks")}
        described = {name: outline(value) for name, value in self.values.items()}
        self.form = repr((self.pointers, self.layouts, described | dict.fromkeys(floats)))
        self.problem = self._problem()
        # If the winner for the key is wrong for these arguments, they get a winner of their own, under this problem.
        self.own_problem = replace(self.problem, dtypes=[*self.problem.dtypes, ("(arguments)", digest(self.form))])

    def is_legal(self, knobs: Knobs) -> bool:
        return self.definition.has(knobs) and (not self.definition.legal or self._ask("legal", knobs))

    def no_legal_config(self) -> Exception:
        values = ", ".join(f"{name}={value}" for name, value in self.values.items())
        return self.definition.error(f"no legal config: legal refuses all of the space for {values or 'these arrays'}")

    def launch(self, knobs: Knobs) -> Launch:
        definition = self.definition
        values = {**self.pointers, **self.values, **definition.decoded(knobs), **(derived := self.derived(knobs))}
        kernel, blocks = derived.get("kernel", definition.kernel), values.get("blocks")
        if "blocks" not in {*knobs, *derived} and callable(blocks := definition.blocks):
            blocks = self._ask("blocks", {**derived, **knobs})
        if not isinstance(blocks, Integral) or int(blocks) < 1:
            raise definition.error(f"blocks must be a whole number above 0, not {blocks!r}, for {dict(knobs)}")
        if not inspect.isfunction(getattr(kernel, "fn", None)):
            raise definition.error(f"derive gives the kernel {kernel!r}, which is no @asc.jit function")
        parameters, workspaces = inspect.signature(kernel.fn).parameters, []
        for name in sorted(derived.keys() - {"kernel", "blocks", *parameters, *definition.parameters}):
            raise definition.error(f"derive gives {name!r}, which is no argument of {kernel.__name__}")
        for name, parameter in parameters.items():
            if name in derived and is_array(value := derived[name]):
                values[name] = pointer_to(name, value)
                workspaces.append(TensorSpec(name, tuple(value.shape), values[name].dtype, "workspace"))
            elif name in derived:
                values[name] = self._plain(name, parameter, derived[name])
            elif values.setdefault(name, parameter.default) is parameter.empty:
                raise definition.error(f"nothing gives {kernel.__name__} its {name}, for {definition.decoded(knobs)}")
        return Launch(kernel, int(blocks), {name: values[name] for name in parameters}, workspaces=tuple(workspaces))

    def derived(self, knobs: Knobs) -> Mapping[str, Any]:
        if not self.definition.derive:
            return {}
        if not isinstance(derived := self._ask("derive", knobs), Mapping):
            raise self.definition.error(f"derive gives a dict of arguments, not {derived!r}")
        return derived

    def _ask(self, role: str, values: Mapping[str, Any]) -> Any:
        return self.definition.ask(role, self._without_values | dict(values))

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

    def _plain(self, name: str, parameter: inspect.Parameter, value: Any) -> Any:
        """PyAsc takes Python's own numbers, and would wrap an integer past 32 bits without a word."""
        annotation = str(parameter.annotation)
        if "GlobalAddress" in annotation:
            raise self.definition.error(f"{name} must be an array of numpy or torch, not {type(value).__name__}")
        if isinstance(value, np.generic) and NUMBER_TYPES.search(annotation):
            value = value.item()  # any other parameter takes the number's own type, as in PyAsc
        if isinstance(value, Real) and annotation in ("float", str(float)):
            return float(value)
        if isinstance(value, int) and "ConstExpr" not in annotation and not -(2**31) <= value < 2**31:
            raise self.definition.error(f"{name} is {value}, and a kernel's integers have 32 bits")
        return copied(value)

    def _problem(self) -> KernelProblem:
        """Whole numbers are sizes, by which a neighbour is found. Any other value must match, as dtypes must."""
        sizes: dict[str, int] = {}
        kinds = {name: pointer.dtype for name, pointer in self.pointers.items()}
        for name in self.definition.key:
            if name in self.arrays:
                sizes |= {f"{name}[{axis}]": size for axis, size in enumerate(self.arrays[name].shape)}
            elif isinstance(self.values[name], Integral):
                sizes[name] = int(self.values[name])
            else:
                kinds[name] = outline(self.values[name]) if " at 0x" in (text := str(self.values[name])) else text
        return KernelProblem(self.definition.family, sizes, kinds)
