"""Cast: the pairs of types that the chip converts between, and how it rounds."""

import re
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ascmm.simulator.faults import Fault
from ascmm.simulator.instructions.lanes import Elementwise, forms, lane_fields, name_and_form, require_own_mask
from ascmm.simulator.memory import NUMPY_DTYPES
from ascmm.simulator.reading.instruction import Arguments, within
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.work import Compute

MODES = ("NONE", "RINT", "FLOOR", "CEIL", "ROUND", "TRUNC", "ODD")  # in the order of RoundMode
EXACT, ROUNDED, EITHER = MODES[:1], MODES[1:6], MODES[:6]
# From, to, and the modes. Where a cast must round, NONE means RINT.
CASTS: dict[str, dict[str, tuple[str, ...]]] = {
    "int4": {"fp16": EXACT},
    "int8": {"fp16": EXACT},
    "uint8": {"fp16": EXACT},
    "int16": {"fp16": EITHER, "fp32": EXACT},
    "int32": {"int16": EXACT, "int64": EXACT, "fp32": EITHER},
    "int64": {"int32": EXACT, "fp32": ROUNDED},
    "fp16": {"int4": EITHER, "int8": EITHER, "uint8": EITHER, "int16": ROUNDED, "int32": ROUNDED, "fp32": EXACT},
    "bf16": {"int32": ROUNDED, "fp32": EXACT},
    "fp32": {"int16": ROUNDED, "int32": ROUNDED, "int64": ROUNDED, "fp16": MODES, "bf16": ROUNDED, "fp32": ROUNDED},
}

# How kernels cast the types that PyAsc lacks: with a count, or with a mask, the repeats and the strides.
REINTERPRETED = {"bfloat16_t": "bf16", "AscendC::int4b_t": "int4"}
_AS = rf"(?:\.ReinterpretCast<({'|'.join(REINTERPRETED)})>\(\))?"
INLINE_CAST = re.compile(
    rf"AscendC::Cast\(\$0{_AS}, \$1{_AS}, AscendC::RoundMode::CAST_({'|'.join(MODES)}), \$2(, \$3, \$4)?\)"
)


@dataclass(frozen=True)
class Cast(Elementwise):
    ir_names = (*forms("cast"), INLINE_CAST)
    round_mode: int = within(0, len(MODES) - 1)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        tensors = operands[:2]
        if inline := INLINE_CAST.fullmatch(op.spelling):
            kinds = zip(tensors, inline.group(1, 2), strict=True)
            tensors = [tensor.as_type(REINTERPRETED[kind]) if kind else tensor for tensor, kind in kinds]
            form, mode = "mask" if inline[4] else "count", str(MODES.index(inline[3]))
        else:
            form, mode = name_and_form(op)[1], op.attribute("roundMode") or "0"
            if form != "count":
                require_own_mask(op)
        return Arguments(tensors, [*lane_fields(form, operands[2:]), mode], ["cast", form])

    def __post_init__(self) -> None:
        super().__post_init__()
        target, source = (place.dtype for place in self.places)
        if (source, target) == ("int32", "fp16"):
            raise Fault(self.location, "a cast from int32 to fp16 needs SetDeqScale; go through fp32")
        if not (modes := CASTS.get(source, {}).get(target)):
            raise Fault(self.location, f"the chip has no cast from {source} to {target}, though PyAsc emits one")
        if (mode := MODES[self.round_mode]) not in modes:
            legal = ", ".join(f"CAST_{each}" for each in modes)
            raise Fault(self.location, f"a cast from {source} to {target} takes {legal}, not CAST_{mode}")
        if "int4" in (source, target) and self._splits_a_byte():
            raise Fault(self.location, "a cast of int4 takes whole bytes, so its count or mask must be even")

    def _splits_a_byte(self) -> bool:
        if isinstance(self.lanes, slice):
            return self.count % 2 == 1
        return set(self.lanes ^ 1) != set(self.lanes)

    def describe(self) -> Compute:
        return self.compute_work("unary")

    def apply(self, *operands: Any) -> np.ndarray:
        target, source = (place.dtype for place in self.places)
        return convert(operands[0], source, target, MODES[self.round_mode])


def convert(values: np.ndarray, source: str, target: str, mode: str) -> np.ndarray:
    """Integers saturate, and a NaN becomes 0. A cast from fp32 to fp32 rounds to whole numbers."""
    dtype = NUMPY_DTYPES[target]
    if "int" not in target and source != target and mode in ("NONE", "RINT"):
        return values.astype(dtype)
    exact = values.astype(np.longdouble if "int64" in (source, target) else np.float64)
    if source == target:
        return _whole(exact, mode).astype(dtype)
    if "int" in target:
        limits = ml_dtypes.iinfo(dtype)
        whole = np.clip(np.nan_to_num(_whole(exact, mode)), limits.min, limits.max)
        return whole.astype(np.int8 if target == "int4" else dtype)
    return _neighbour(exact, values.astype(dtype), mode)


def _whole(exact: np.ndarray, mode: str) -> np.ndarray:
    if mode == "ROUND":  # ties go away from zero
        return np.trunc(exact + np.copysign(0.5, exact))
    directed: dict[str, np.ufunc] = {"FLOOR": np.floor, "CEIL": np.ceil, "TRUNC": np.trunc}
    return directed.get(mode, np.rint)(exact)


def _neighbour(exact: np.ndarray, nearest: np.ndarray, mode: str) -> np.ndarray:
    """Of the two floats of `nearest`'s type around each exact value, the one that the mode picks."""
    dtype, error = nearest.dtype, nearest.astype(exact.dtype) - exact
    below = np.where(error > 0, np.nextafter(nearest, dtype.type(-np.inf)), nearest)
    above = np.where(error < 0, np.nextafter(nearest, dtype.type(np.inf)), nearest)
    match mode:
        case "ROUND":
            tie = below.astype(exact.dtype) + above.astype(exact.dtype) == 2 * exact
            return np.where(tie, np.where(exact > 0, above, below), nearest)
        case "TRUNC":
            return np.where(exact > 0, below, above)
        case "ODD":
            return np.where(below.view(np.uint16) & 1, below, above)
    return below if mode == "FLOOR" else above
