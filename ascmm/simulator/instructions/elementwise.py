"""The vector unit's arithmetic: a table of operations, each with the types that the chip has it for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ascmm.simulator.faults import Unsupported
from ascmm.simulator.instructions.lanes import (
    FLOATS,
    MOVABLE,
    Elementwise,
    forms,
    lane_fields,
    name_and_form,
    require_dtype,
    require_own_mask,
    unsigned,
)
from ascmm.simulator.memory import NUMPY_DTYPES
from ascmm.simulator.reading.instruction import Arguments
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.running.core import Core
from ascmm.simulator.work import Compute

NUMBERS = (*FLOATS, "int16", "int32")
SHORTS = ("int16", "uint16")
INTEGERS = (*SHORTS, "int32", "uint32")


class LaneFunction(NamedTuple):
    takes: str  # "d" for the destination's old values, "t" for each source tensor, "s" for a scalar
    function: Callable[..., Any]
    dtypes: tuple[str, ...]
    cost: str  # a key of `work.REPEAT_CYCLES`


def _relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


FORMULAS = {
    "add": LaneFunction("tt", np.add, NUMBERS, "binary"),
    "sub": LaneFunction("tt", np.subtract, NUMBERS, "binary"),
    "mul": LaneFunction("tt", np.multiply, NUMBERS, "binary"),
    "div": LaneFunction("tt", np.divide, FLOATS, "divide"),
    "max": LaneFunction("tt", np.maximum, NUMBERS, "binary"),
    "min": LaneFunction("tt", np.minimum, NUMBERS, "binary"),
    "and": LaneFunction("tt", np.bitwise_and, SHORTS, "binary"),
    "or": LaneFunction("tt", np.bitwise_or, SHORTS, "binary"),
    "add_relu": LaneFunction("tt", lambda a, b: _relu(a + b), (*FLOATS, "int16"), "binary"),
    "sub_relu": LaneFunction("tt", lambda a, b: _relu(a - b), (*FLOATS, "int16"), "binary"),
    "mul_add_dst": LaneFunction("dtt", lambda d, a, b: a.astype(d.dtype) * b + d, FLOATS, "binary"),
    "fused_mul_add": LaneFunction("dtt", lambda d, a, b: a * d + b, FLOATS, "binary"),
    "fused_mul_add_relu": LaneFunction("dtt", lambda d, a, b: _relu(a * d + b), FLOATS, "binary"),
    "adds": LaneFunction("ts", np.add, NUMBERS, "unary"),
    "muls": LaneFunction("ts", np.multiply, NUMBERS, "unary"),
    "maxs": LaneFunction("ts", np.maximum, NUMBERS, "unary"),
    "mins": LaneFunction("ts", np.minimum, NUMBERS, "unary"),
    "leaky_relu": LaneFunction("ts", lambda x, slope: np.where(x >= 0, x, x * slope), FLOATS, "unary"),
    "shift_left": LaneFunction("ts", np.left_shift, INTEGERS, "unary"),
    "shift_right": LaneFunction("ts", np.right_shift, INTEGERS, "unary"),
    "axpy": LaneFunction("dts", lambda d, x, a: x.astype(d.dtype) * a + d, FLOATS, "binary"),
    "abs": LaneFunction("t", np.abs, FLOATS, "unary"),
    "relu": LaneFunction("t", _relu, (*FLOATS, "int32"), "unary"),
    "not": LaneFunction("t", np.invert, SHORTS, "unary"),
    "exp": LaneFunction("t", np.exp, FLOATS, "exp"),
    "ln": LaneFunction("t", np.log, FLOATS, "exp"),
    "sqrt": LaneFunction("t", np.sqrt, FLOATS, "exp"),
    "rsqrt": LaneFunction("t", lambda x: 1 / np.sqrt(x), FLOATS, "unary"),
    "reciprocal": LaneFunction("t", np.reciprocal, FLOATS, "unary"),
    "duplicate": LaneFunction("s", lambda value: value, MOVABLE, "unary"),
}
WIDENING = {"axpy", "mul_add_dst"}  # these also add products of fp16 to fp32
ACCUMULATING = {"add", "sub", "mul", "max", "min", "add_relu", "sub_relu"}


@dataclass(frozen=True)
class Arithmetic(Elementwise):
    ir_names = forms(*FORMULAS)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments | None:
        name, form = name_and_form(op)
        takes = FORMULAS[name].takes
        tensors = 1 + takes.count("t")
        given = tensors + takes.count("s")
        walk = operands[given:]
        if form != "count":
            require_own_mask(op)
        elif takes == "ts" and "isSetMask" not in op.text and cls is Arithmetic:  # no other count form has that switch
            return None
        if name == "duplicate" and form != "count":  # its strides come without a struct
            walk = [*walk[:-2], [walk[-2], unsigned(walk[-1])]]
        return Arguments(operands[:tensors], lane_fields(form, walk), [name, form], operands[tensors:given])

    def __post_init__(self) -> None:
        super().__post_init__()
        target, *sources = (place.dtype for place in self.places)
        if not (self.name in WIDENING and target == "fp32" and set(sources) == {"fp16"}):
            require_dtype(self, self.places, FORMULAS[self.name].dtypes)

    @property
    def reads_destination(self) -> bool:
        return "d" in FORMULAS[self.name].takes

    @property
    def accumulates(self) -> bool:
        stands_still = self.form != "count" and 0 in (self.dst_rep_stride, self.src1_rep_stride)
        return stands_still and self.name in ACCUMULATING and self.places[0].dtype != "int16"

    def describe(self) -> Compute:
        return self.compute_work(FORMULAS[self.name].cost)

    def apply(self, *operands: Any) -> Any:
        formula = FORMULAS[self.name]
        if "s" in formula.takes:
            operands = *operands[:-1], np.array(operands[-1]).astype(NUMPY_DTYPES[self.places[-1].dtype])
        return formula.function(*operands)


@dataclass(frozen=True)
class UnmaskedArithmetic(Arithmetic):
    """A count form with is_set_mask=False, as the tile API emits it. Only the 950 then still goes by the count."""

    ir_names = tuple(f"ascendc.{name}_l2" for name, formula in FORMULAS.items() if formula.takes == "ts")

    def execute(self, core: Core, *addresses: int) -> None:
        if "counts without masks" not in core.kind.features:
            raise Unsupported(f"{self.name} with is_set_mask=False ({self.location})")
        super().execute(core, *addresses)
