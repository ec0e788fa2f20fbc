"""What the tuner, the back ends and a lookup ask of an operation."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from math import log2, prod
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from ascmm.dtypes import DTYPES
from ascmm.hardware import Target, chip
from ascmm.records import AnyProblem, KernelProblem

TOLERANCES = {"float16": 2**-7, "bfloat16": 2**-5, "float32": 2**-13}  # room for a chain of a few dozen roundings

P = TypeVar("P", bound=AnyProblem)
Baseline = tuple[AnyProblem, Mapping[str, Any]]  # the problem to time, which may stand in for another, and a config


class TensorSpec(NamedTuple):
    """A kernel's tensor, as it lies in memory. An `index` is an input whose values steer the kernel."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Literal["input", "index", "output", "workspace"] = "input"

    @property
    def is_written(self) -> bool:
        return self.role in ("output", "workspace")

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].bits // 8


class Operation(Generic[P]):
    """What a kernel computes. A subclass gives `name`, `tensors` and `reference`; the rest have defaults."""

    name = ""
    tolerance: float | None = None  # in place of `TOLERANCES`
    reference_knobs: Sequence[str] = ()  # on which the outputs depend; `reference` finds them among its inputs
    checked_by = ""  # "module:Class" of a `backends.reference.Reference` that takes the place of `reference`

    def tensors(self, problem: P) -> Sequence[TensorSpec]:
        return ()

    def reference(self, problem: P, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The right outputs for these inputs. Both are numpy arrays, by name."""
        raise NotImplementedError(f"the operation {self.name} has no reference")

    def test_inputs(self, problem: P) -> Mapping[str, Any]:
        """Arrays for the inputs that random values do not suit, and for outputs that the kernel also reads."""
        return {}

    def agrees(self, problem: P, found: Any, expected: Any) -> Any:
        """Which elements of an output are right: within its type's tolerance of their own size, or of a typical one."""
        import numpy as np

        if not (tolerance := TOLERANCES.get(found.dtype.name) if self.tolerance is None else self.tolerance):
            return found == expected
        expected = expected.astype(np.float64)
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        floor = tolerance * np.median(sizes) if sizes.size else 0
        with np.errstate(all="ignore"):  # a reference of higher precision may hold what rounds to infinity
            close = np.isclose(found.astype(np.float64), expected, tolerance, floor, equal_nan=True)
            return close | (found == expected.astype(found.dtype))

    def why_untunable(self, problem: P) -> str | None:
        """Why no kernel of any family can run this problem."""
        return None

    def roofline_us(self, problem: P, target: Target) -> float:
        """Each tensor moved once, at the memory's bandwidth."""
        return sum(spec.size_bytes for spec in self.tensors(problem)) / (chip(target.soc).hbm_gb_s * 1e3)

    def layer(self, problem: P) -> tuple[Hashable, int]:
        """What all calls of one layer of a model share, and the size that varies between them."""
        return problem, 1

    def distance(self, problem: P, other: P) -> float:
        """How little one layer's winner says about another, in doublings of a size."""
        assert isinstance(problem, KernelProblem) and isinstance(other, KernelProblem)
        mine, theirs = dict(problem.sizes), dict(other.sizes)
        apart = (abs(log2((abs(mine.get(name, 0)) + 1) / (abs(size) + 1))) for name, size in theirs.items())
        return sum(apart) + 4 * (problem.dtypes != other.dtypes)

    def baseline(self, problem: P, target: Target) -> Baseline | None:
        """What users run without a tuner. Its time is a winner's `baseline_us`."""
        return None

    def vendor_tiling(self, problem: P, target: Target) -> Baseline | None:
        """A config that imitates the vendor's, for the search to try early."""
        return None

    def why_no_vendor_op(self, problem: P) -> str | None:
        return f"{self.name} has no vendor's op"

    def vendor_op(self, problem: P) -> Callable[..., Any]:
        """The torch call that competes on a device. It takes the inputs by name, and returns the output."""
        raise NotImplementedError
