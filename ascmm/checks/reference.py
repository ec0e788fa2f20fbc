"""The test inputs of a problem, and the outputs that every back end is held to."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np

from ascmm.checks import POISON
from ascmm.operations import Operation, TensorSpec, operation_of
from ascmm.problems import AnyProblem
from ascmm.records import Config
from ascmm.simulator import NUMPY_DTYPES, Buffer, Call, Tile
from ascmm.simulator.work import Work

Arrays = Mapping[str, np.ndarray]


class Traced(NamedTuple):
    """A launch on the embedded simulator, whose instructions are counted but not yet run."""

    call: Call
    counts: Counter[Work]  # of all cores
    tensors: Mapping[int, str]  # the name behind each of the call's pointer arguments
    written: Arrays  # its outputs and workspaces, which hold zeros

    def pointers(self, *names: str) -> set[int]:
        return {argument for argument, name in self.tensors.items() if name in names}


class Reference:
    """Works from the operation's own `reference`. A subclass can check large problems with less work."""

    arguments: Mapping[str, float] = {}  # that replace those of the launch

    def __init__(self, problem: AnyProblem, operation: Operation | None = None) -> None:
        self.problem, self._operation = problem, operation or operation_of(problem)
        self.inputs = [spec for spec in self._operation.tensors(problem) if not spec.is_written]
        self.outputs = [spec for spec in self._operation.tensors(problem) if spec.role == "output"]
        self._expected = lru_cache(maxsize=1)(self._compute)

    def others(self) -> list["Reference"]:
        """The same inputs with other `index` tensors or `arguments`. They are checked too, but not timed."""
        return []

    def touched_bytes(self) -> dict[str, float] | None:
        """For the model of L2: what a launch reads of the tensors that it reads in part. None for a plain matmul."""
        return None

    def array(self, name: str) -> np.ndarray:
        return self._arrays[name].copy()

    def buffer(self, name: str) -> Buffer:
        return Buffer(self.array(name))

    def blank(self, spec: TensorSpec) -> np.ndarray:
        """What an output or a workspace holds before a launch."""
        if spec.name in self._given:
            return self.array(spec.name)
        return np.full(spec.size_bytes, POISON, np.uint8).view(NUMPY_DTYPES[spec.dtype]).reshape(spec.shape)

    def mismatch(self, outputs: Arrays, config: Config) -> str | None:
        """Why the outputs are wrong; None if they are right."""
        right = self._expected(**{name: config[name] for name in self._operation.reference_knobs})
        for spec in self.outputs:
            found, expected = outputs[spec.name], np.asarray(right[spec.name]).reshape(spec.shape)
            if (wrong := ~self._operation.agrees(self.problem, found, expected)).any():
                return describe_wrong(spec.name, found, expected, wrong)
        return None

    def prove(self, launch: Traced, compares: bool) -> bool:
        """Check a launch without running all of it. False asks for a whole run. `Inconclusive` gives up."""
        return False

    def check_stores(self, launch: Traced, name: str, tiles: Sequence[Tile]) -> None:
        """Raise `Fault` if it cannot be right that a launch stores these tiles to this output."""

    @cached_property
    def _given(self) -> Arrays:
        return self._operation.test_inputs(self.problem)

    @cached_property
    def _arrays(self) -> Arrays:
        generator = np.random.default_rng(0)

        def seeded(spec: TensorSpec) -> np.ndarray:
            dtype = NUMPY_DTYPES[spec.dtype]
            values = generator.integers(0, 8, spec.shape) if dtype.kind in "iu" else generator.normal(size=spec.shape)
            return values.astype(dtype)

        return {spec.name: seeded(spec) for spec in self.inputs if spec.name not in self._given} | dict(self._given)

    def _compute(self, **knobs: int) -> Arrays:
        return self._operation.reference(self.problem, {**self._arrays, **knobs})


@lru_cache(maxsize=1)  # all configs of a problem share it
def reference_for(problem: AnyProblem) -> Reference:
    special = operation_of(problem).checked_by
    return (resolve_name(special) if special else Reference)(problem)


def describe_wrong(name: str, found: np.ndarray, expected: np.ndarray, wrong: np.ndarray, *lines: np.ndarray) -> str:
    """Names the first wrong element. `lines` has the indices along each axis, if these are part of an output."""
    first = np.unravel_index(wrong.argmax(), wrong.shape)
    index = ", ".join(str(lines[axis][at] if lines else at) for axis, at in enumerate(first))
    unwritten = set(found[first].tobytes()) == {POISON}
    what = "was never written" if unwritten else f"is {float(found[first]):.6g}, not {float(expected[first]):.6g}"
    return f"{name}[{index}] {what}; {wrong.sum()} of {wrong.size} values checked are wrong"
