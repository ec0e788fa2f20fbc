"""What the tuner, the back ends and a lookup ask of an operation."""

from collections.abc import Hashable, Mapping, Sequence
from math import log2, prod
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from ascmm.dtypes import DTYPES
from ascmm.hardware import Target, chip
from ascmm.problems import AnyProblem, KernelProblem

TOLERANCES = {"float16": 2**-7, "bfloat16": 2**-5, "float32": 2**-13}  # room for a chain of a few dozen roundings
# The largest relative error of one rounding, for the types whose tolerance is wide enough to hide a real fault.
ROUNDING_ERRORS = {"float16": 2**-11, "bfloat16": 2**-8}
LONGEST_ROW = 4096  # a flat output is taken to have rows of this length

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
    tolerance: float | None = None  # in place of `TOLERANCES` and of the test for systematic error
    reference_knobs: Sequence[str] = ()  # on which the outputs depend; `reference` finds them among its inputs
    checked_by = ""  # "module:Class" of a `backends.reference.Reference` that takes the place of `reference`
    rival = ""  # "module:Class" that makes, from a problem, the torch call that competes on a device

    def tensors(self, problem: P) -> Sequence[TensorSpec]:
        return ()

    def reference(self, problem: P, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The right outputs for these inputs. Both are numpy arrays, by name."""
        raise NotImplementedError(f"the operation {self.name} has no reference")

    def test_inputs(self, problem: P) -> Mapping[str, Any]:
        """Arrays for the inputs that random values do not suit, and for outputs that the kernel also reads."""
        return {}

    def agrees(self, problem: P, found: Any, expected: Any) -> Any:
        """Which elements of an output are right.

        Each is within its type's tolerance of its own size, or of a typical one, and shares in no systematic error.
        """
        import numpy as np

        if not (tolerance := TOLERANCES.get(found.dtype.name) if self.tolerance is None else self.tolerance):
            return found == expected
        expected = expected.astype(np.float64)
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        floor = tolerance * np.median(sizes) if sizes.size else 0
        with np.errstate(all="ignore"):  # a reference of higher precision may hold what rounds to infinity
            close = np.isclose(found.astype(np.float64), expected, tolerance, floor, equal_nan=True)
            if self.tolerance is None and found.dtype.name in ROUNDING_ERRORS and close.all():
                close = ~_errs_systematically(found, expected)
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


def _errs_systematically(found: Any, expected: Any) -> Any:
    """Marks the elements that are too large, or too small, if the output is so as a whole.

    Rounding errors cancel in a mean, and a wrong factor or a dropped term does not. But the elements of a row often
    share a few roundings, such as those of its norm, so the rows are the samples. An honest mean can still be off
    by the rounding of a constant or two.
    """
    import ml_dtypes
    import numpy as np

    sizes = np.abs(expected)
    usable = np.isfinite(sizes) & np.isfinite(found) & (sizes >= float(ml_dtypes.finfo(found.dtype).tiny))
    if usable.sum() < 3:
        return np.zeros(found.shape, bool)
    usable &= sizes >= np.median(sizes[usable])  # the smaller ones may be what is left after a cancellation
    errors = found.astype(np.float64) / expected - 1
    rows = np.flatnonzero(usable) // (found.shape[-1] if found.ndim > 1 else LONGEST_ROW)
    counts = np.bincount(rows)
    row_means = np.bincount(rows, errors[usable])[counts > 0] / counts[counts > 0]
    samples, roundings = (row_means, 1.5) if row_means.size >= 4 else (errors[usable], 3)
    chance = 3 * samples.std() * samples.size**0.5 / (samples.size - 2)  # three standard errors; more for few samples
    is_systematic = abs(samples.mean()) > max(roundings * ROUNDING_ERRORS[found.dtype.name], chance)
    return is_systematic & usable & (errors * samples.mean() > 0)
