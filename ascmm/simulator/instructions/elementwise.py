"""Vector instructions that work lane by lane: arithmetic, masked copies, and casts in each rounding mode."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ascmm.hardware.architectures import CoreKind
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.instructions.lanes import Elementwise, forms, lane_fields, name_and_form, unsigned
from ascmm.simulator.memory import FLOATS, INTEGERS, MOVABLE, NUMPY_DTYPES
from ascmm.simulator.reading.instruction import Arguments, within
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.running.core import Core

NUMBERS = (*FLOATS, "int16", "int32")
SHORTS = ("int16", "uint16")
ALL_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
ANY_TYPE = (*ALL_INTEGERS, "bf16")  # what the 950 adds for an operation that takes any type there


class LaneFunction(NamedTuple):
    takes: str  # "d" for the destination's old values, "t" for each source tensor, "s" for a scalar
    function: Callable[..., Any]
    dtypes: tuple[str, ...]
    cost: str  # a key of `work.REPEAT_CYCLES`
    on_950: tuple[str, ...] = ()  # the types that it adds


def _relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


FORMULAS = {
    "add": LaneFunction("tt", np.add, NUMBERS, "binary", ANY_TYPE),
    "sub": LaneFunction("tt", np.subtract, NUMBERS, "binary", ANY_TYPE),
    "mul": LaneFunction("tt", np.multiply, NUMBERS, "binary", (*INTEGERS, "int64", "uint64", "bf16")),
    "div": LaneFunction("tt", np.divide, FLOATS, "divide", INTEGERS),
    "max": LaneFunction("tt", np.maximum, NUMBERS, "binary", ANY_TYPE),
    "min": LaneFunction("tt", np.minimum, NUMBERS, "binary", ANY_TYPE),
    "and": LaneFunction("tt", np.bitwise_and, SHORTS, "binary", ALL_INTEGERS),
    "or": LaneFunction("tt", np.bitwise_or, SHORTS, "binary", ALL_INTEGERS),
    "add_relu": LaneFunction("tt", lambda a, b: _relu(a + b), (*FLOATS, "int16"), "binary"),
    "sub_relu": LaneFunction("tt", lambda a, b: _relu(a - b), (*FLOATS, "int16"), "binary"),
    "mul_add_dst": LaneFunction("dtt", lambda d, a, b: a.astype(d.dtype) * b + d, FLOATS, "binary"),
    "fused_mul_add": LaneFunction("dtt", lambda d, a, b: a * d + b, FLOATS, "binary"),
    "fused_mul_add_relu": LaneFunction("dtt", lambda d, a, b: _relu(a * d + b), FLOATS, "binary"),
    "adds": LaneFunction("ts", np.add, NUMBERS, "unary", ANY_TYPE),
    "muls": LaneFunction("ts", np.multiply, NUMBERS, "unary", (*INTEGERS, "int64", "uint64", "bf16")),
    "subs": LaneFunction("ts", np.subtract, (), "unary", (*NUMBERS, "bf16", "int64", "uint64")),
    "divs": LaneFunction("ts", np.divide, (), "divide", FLOATS),
    "maxs": LaneFunction("ts", np.maximum, NUMBERS, "unary", ANY_TYPE),
    "mins": LaneFunction("ts", np.minimum, NUMBERS, "unary", ANY_TYPE),
    "leaky_relu": LaneFunction("ts", lambda x, slope: np.where(x >= 0, x, x * slope), FLOATS, "unary"),
    "shift_left": LaneFunction("ts", np.left_shift, INTEGERS, "unary", ALL_INTEGERS),
    "shift_right": LaneFunction("ts", np.right_shift, INTEGERS, "unary", ALL_INTEGERS),
    "axpy": LaneFunction("dts", lambda d, x, a: x.astype(d.dtype) * a + d, FLOATS, "binary"),
    "abs": LaneFunction("t", np.abs, FLOATS, "unary", ("int8", "int16", "int32", "int64")),
    "relu": LaneFunction("t", _relu, (*FLOATS, "int32"), "unary", ("int64",)),
    "not": LaneFunction("t", np.invert, SHORTS, "unary", ALL_INTEGERS),
    "exp": LaneFunction("t", np.exp, FLOATS, "exp"),
    "ln": LaneFunction("t", np.log, FLOATS, "exp"),
    "sqrt": LaneFunction("t", np.sqrt, FLOATS, "exp"),
    "rsqrt": LaneFunction("t", lambda x: 1 / np.sqrt(x), FLOATS, "unary"),
    "reciprocal": LaneFunction("t", np.reciprocal, FLOATS, "unary"),
    "duplicate": LaneFunction("s", lambda value: value, MOVABLE, "unary", ANY_TYPE),
}
WIDENING = {"axpy", "mul_add_dst"}  # these also add products of fp16 to fp32
ACCUMULATING = {"add", "sub", "mul", "max", "min", "add_relu", "sub_relu"}


class Arithmetic(Elementwise):
    ir_names = forms(*FORMULAS)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments | None:
        name, form = name_and_form(op, sets_mask=True)
        takes = FORMULAS[name].takes
        tensors = 1 + takes.count("t")
        given = tensors + takes.count("s")
        walk = operands[given:]
        if takes == "ts" and "isSetMask" not in op.text and cls is Arithmetic:  # no other count form has that switch
            return None
        if name == "duplicate" and form != "count":  # its strides come without a struct
            walk = [*walk[:-2], [walk[-2], unsigned(walk[-1])]]
        return Arguments(operands[:tensors], lane_fields(form, walk), [name, form], operands[tensors:given])

    def check(self, kind: CoreKind) -> None:
        formula = FORMULAS[self.name]
        target, *sources = (place.dtype for place in self.places)
        if not (self.name in WIDENING and target == "fp32" and set(sources) == {"fp16"}):
            self.require_dtype(kind, self.places, formula.dtypes, formula.on_950)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cost, self.reads_destination = FORMULAS[self.name].cost, "d" in FORMULAS[self.name].takes
        stands_still = self.form != "count" and 0 in (self.dst_rep_stride, self.src1_rep_stride)
        self.accumulates = stands_still and self.name in ACCUMULATING and self.places[0].dtype != "int16"

    def apply(self, *operands: Any) -> Any:
        formula = FORMULAS[self.name]
        if "s" in formula.takes:
            operands = *operands[:-1], np.array(operands[-1]).astype(NUMPY_DTYPES[self.places[-1].dtype])
        return formula.function(*operands)


class UnmaskedArithmetic(Arithmetic):
    """A count form with is_set_mask=False, as the tile API emits it. Only the 950 then still goes by the count."""

    ir_names = tuple(f"ascendc.{name}_l2" for name, formula in FORMULAS.items() if formula.takes == "ts")

    def execute(self, core: Core, *addresses: int) -> None:
        if "counts without masks" not in core.kind.features:
            raise Unsupported(f"{self.name} with is_set_mask=False ({self.location})")
        super().execute(core, *addresses)


class MaskedCopy(Elementwise):
    """Copy, which takes a mask and repeats where DataCopy takes rows."""

    ir_names = ("ascendc.copy_l0", "ascendc.copy_l1")
    dtypes = MOVABLE
    dst_rep_stride: int = within(0, 4095)
    src0_rep_stride: int = within(0, 4095)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments | None:
        target, source, *walk, sets_mask = operands
        form = "mask" if len(walk) == 3 else "bits"  # its l0 and l1 are swapped, so the name cannot tell
        return Arguments([target, source], lane_fields(form, walk), ["copy", form]) if sets_mask == "1" else None

    def apply(self, *operands: Any) -> Any:
        return operands[0]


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
CASTS_OF_950: dict[str, dict[str, tuple[str, ...]]] = {  # some of those that it adds
    "int8": {"int16": EXACT, "int32": EXACT},
    "uint8": {"uint16": EXACT, "uint32": EXACT},
    "int16": {"int32": EXACT},
    "uint16": {"uint32": EXACT},
    "fp16": {"bf16": ROUNDED},
    "bf16": {"fp16": ROUNDED},
}

# How kernels cast the types that PyAsc lacks: with a count, or with a mask, the repeats and the strides.
REINTERPRETED = {"bfloat16_t": "bf16", "AscendC::int4b_t": "int4"}
_AS = rf"(?:\.ReinterpretCast<({'|'.join(REINTERPRETED)})>\(\))?"
INLINE_CAST = re.compile(
    rf"AscendC::Cast\(\$0{_AS}, \$1{_AS}, AscendC::RoundMode::CAST_({'|'.join(MODES)}), \$2(, \$3, \$4)?\)"
)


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
            form, mode = name_and_form(op, sets_mask=True)[1], op.attribute("roundMode") or "0"
        return Arguments(tensors, [*lane_fields(form, operands[2:]), mode], ["cast", form])

    def check(self, kind: CoreKind) -> None:
        target, source = (place.dtype for place in self.places)
        modes, mode = CASTS.get(source, {}).get(target, ()), MODES[self.round_mode]
        splits_a_byte = self.count % 2 if isinstance(self.lanes, slice) else set(self.lanes ^ 1) != set(self.lanes)
        if "more types" in kind.features:
            if mode not in (modes or CASTS_OF_950.get(source, {}).get(target, ())):
                raise Unsupported(f"this cast from {source} to {target} ({self.location})")
        elif (source, target) == ("int32", "fp16"):
            raise Fault(self.location, "a cast from int32 to fp16 needs SetDeqScale; go through fp32")
        elif not modes:
            raise Fault(self.location, f"the chip has no cast from {source} to {target}, though PyAsc emits one")
        elif mode not in modes:
            legal = ", ".join(f"CAST_{each}" for each in modes)
            raise Fault(self.location, f"a cast from {source} to {target} takes {legal}, not CAST_{mode}")
        elif "int4" in (source, target) and splits_a_byte:
            raise Fault(self.location, "a cast of int4 takes whole bytes, so its count or mask must be even")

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
