"""Calls that work on whole arrays in UB: CANN's maths, softmax, norms, reductions and quantisation, compare and select.

Each is one instruction here, which computes in fp32 and leaves its scratch tensor alone. No times are published for
them, so a call costs a number of passes over its data, which is estimated from its formula.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ascmm.arithmetic import ceil_div
from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.architectures import VECTOR, CoreKind
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.instructions.elementwise import convert
from ascmm.simulator.instructions.lanes import REPEAT_BLOCKS
from ascmm.simulator.memory import FLOATS, NUMPY_DTYPES
from ascmm.simulator.reading.instruction import Arguments, Instruction, Tensor
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.reading.tensors import setting
from ascmm.simulator.running.core import Core
from ascmm.simulator.work import Compute


class Routine(NamedTuple):
    function: Callable[..., Any]  # of the sources, then the scalars; it gives an array, or a tuple of them
    passes: int
    # What CANN's manual asks of a call on the 910B.
    name: str = "a library call"
    dtypes: tuple[str, ...] = ()  # of all operands, if only some will do
    in_place: bool = True  # whether its destination may overlap a source
    unit_bytes: int = 1  # the size of its first source is a multiple of this


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """numpy refuses integers to a negative power. Of those, only the powers of 1 and -1 are whole numbers."""
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    return np.where(exponent < 0, (abs(base) == 1) * base ** (exponent & 1), base ** np.maximum(exponent, 0))


MATHS = {
    "erf": Routine(np.vectorize(math.erf), 14),
    "erfc": Routine(np.vectorize(math.erfc), 20),
    "power": Routine(_power, 12, dtypes=(*FLOATS, "int32")),
    "xor": Routine(np.bitwise_xor, 3, dtypes=("int16", "uint16")),
    "frac": Routine(lambda x: x - np.trunc(x), 2),
    "round": Routine(np.rint, 1),
    **{name: Routine(getattr(np, name), 1) for name in ("ceil", "floor", "trunc")},
    **{name: Routine(getattr(np, name), 2) for name in ("log", "log2", "sign")},
    **{name: Routine(getattr(np, name), 6) for name in ("sinh", "cosh", "tanh")},
    **{name: Routine(getattr(np, name), 16) for name in ("sin", "cos", "tan")},
    **{f"a{name}": Routine(getattr(np, f"arc{name}"), 16) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}
MATHS_IN_PLACE = ("round", "trunc")
FOLDS: dict[str, Callable[..., Any]] = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min}
REDUCED_AXES = {"1": 1, "2": 0}  # by the number of the pattern: AR and RA
COMPARISONS = (np.less, np.greater, np.equal, np.less_equal, np.greater_equal, np.not_equal)  # in CMPMODE's order
NCHW_TO_NHWC, NHWC_TO_NCHW = "11", "12"  # of TransposeType
SPREAD = Routine(lambda x: x, 1)

Operand = tuple[Tensor, Sequence[str]]  # with its shape


class LibraryCall(Instruction):
    routes: ClassVar = {("UB",) * operands for operands in range(2, 7)}
    routine: Routine
    outputs: int  # so many of the operands, from the first
    shapes: tuple[tuple[int, ...], ...]

    @cached_property
    def title(self) -> str:
        return self.routine.name

    def check(self, kind: CoreKind) -> None:
        if "more types" in kind.features:  # the 950 computes these in registers, under other rules
            return
        if self.routine.dtypes:
            self.require_dtype(kind, self.places, self.routine.dtypes)
        if (size := self.size_bytes(self.outputs)) % (unit := self.routine.unit_bytes):
            raise Fault(self.location, f"{self.title} takes a multiple of {unit} bytes, not {size}")

    def size_bytes(self, operand: int) -> int:
        return math.prod(self.shapes[operand]) * self.places[operand].element_bytes

    def blocks(self, operand: int) -> int:
        return ceil_div(self.size_bytes(operand), BLOCK_BYTES)

    def describe(self) -> Compute:
        repeats = ceil_div(max(map(self.blocks, range(len(self.places)))), REPEAT_BLOCKS)
        return Compute(VECTOR, "library", repeats * self.routine.passes)

    def execute(self, core: Core, *addresses: int) -> None:
        if not all(map(math.prod, self.shapes)):
            return
        if not self.routine.in_place and "more types" not in core.kind.features:
            self._require_apart(addresses)
        arrays = []
        for operand, (place, shape) in enumerate(zip(self.places, self.shapes, strict=True)):
            if operand < self.outputs:
                data = core.write(self, addresses[operand:], (self.blocks(operand),), (1,))
            else:  # in place, the write has already been checked against earlier instructions
                ordered = {VECTOR} if addresses[operand] in addresses[: self.outputs] else ()
                data = core.read(self, operand, addresses, (self.blocks(operand),), (1,), ordered)
            arrays.append(data.reshape(-1).view(NUMPY_DTYPES[place.dtype])[: math.prod(shape)].reshape(shape))
        if core.computes:
            sources = (x.copy() if x.dtype.kind in "iu" else x.astype(np.float32) for x in arrays[self.outputs :])
            results = self.routine.function(*sources, *addresses[len(self.places) :])
            results = results if isinstance(results, tuple) else (results,)
            for target, result in zip(arrays[: self.outputs], results, strict=False):
                target[...] = result

    def _require_apart(self, addresses: Sequence[int]) -> None:
        """Some of these calls do work in place on the chip. So it is no fault, but only a device can judge it."""
        for operand in range(1, len(self.places)):
            if -self.size_bytes(operand) < addresses[operand] - addresses[0] < self.size_bytes(0):
                raise Unsupported(f"{self.title} in place, which CANN's manual does not allow ({self.location})")


def _call(lowering: Lowering, op: IrOp, routine: Routine, outputs: Sequence[Operand], *inputs: Any) -> None:
    """The inputs are the sources, and then the scalars."""
    scalars = [each for each in inputs if not isinstance(each, tuple)]
    tensors, shapes = zip(*outputs, *(each for each in inputs if isinstance(each, tuple)), strict=True)
    text = ", ".join(f"({', '.join(shape)},)" for shape in shapes)
    lowering.issue(op, LibraryCall, Arguments(tensors, [f"({text})"], [routine, len(outputs)], scalars))


def _with_gaps(op: IrOp, operands: list[Any]) -> list[Any]:
    """The operands, with None for each optional one that is left out."""
    given, (sizes,) = iter(operands), re.findall(r"operandSegmentSizes = array<i32: (.*?)>", op.text)
    return [next(given) if int(size) else None for size in sizes.split(",")]


@lowers(*(f"ascendc.{name}" for name in MATHS))
def _maths(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    target, *sources, _, count, _ = _with_gaps(op, operands)
    routine = MATHS[name := op.method]
    routine = routine._replace(name=name, dtypes=routine.dtypes or FLOATS, in_place=name in MATHS_IN_PLACE)
    _call(lowering, op, routine, [(target, [count])], *((source, [count]) for source in sources))


@lowers(*(f"ascendc.reduce_{name}" for name in FOLDS))
def _reduce(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    (target, source, _, *shape), axis = operands, REDUCED_AXES[op.attribute("pattern") or ""]
    routine = Routine(partial(FOLDS[op.name.rpartition("_")[2]], axis=axis), 1 + axis)
    _call(lowering, op, routine, [(target, [shape[1 - axis]])], (source, shape))


@lowers("ascendc.broadcast")
def _broadcast(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    target, source, *sizes = operands
    _call(lowering, op, SPREAD, [(target, sizes[: len(sizes) // 2])], (source, sizes[len(sizes) // 2 :]))


@lowers("ascendc.transpose_ext")
def _transpose(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    target, source, _, (images, channels, height, width, kind) = operands
    sides = [channels, f"{height} * {width}"][:: {NCHW_TO_NHWC: 1, NHWC_TO_NCHW: -1}[kind]]
    routine = Routine(lambda x: x.swapaxes(1, 2), 2)
    _call(lowering, op, routine, [(target, [images, *sides[::-1]])], (source, [images, *sides]))


@lowers("ascendc.duplicate_l2")
def _duplicate_element(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    """The 950 can take the value from a tensor."""
    target, source, count = operands
    if not isinstance(source, Tensor):
        return NotImplemented
    return _call(lowering, op, SPREAD, [(target, [count])], (source, ["1"]))


@lowers(*(f"ascendc.compare{kind}_{form}" for kind in ("", "_scalar") for form in ("l0", "l2")))
def _compare(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    target, first, second, count, *repeating = operands
    if repeating:  # it is modelled only where it comes to the same as a count
        repeats, strides = repeating
        is_dense = strides == ["1"] * (len(strides) // 2) + [str(REPEAT_BLOCKS)] * (len(strides) // 2)
        if not is_dense or int(count) * first.place.element_bytes != REPEAT_BLOCKS * BLOCK_BYTES:
            raise op.unsupported()
        count = f"{count} * ({repeats} % 256)"
        if declared := re.findall(r"local_tensor<([\dx]+)x\D", op.text)[1:2]:  # a tile may end within a repeat
            count = f"min({count}, {declared[0].replace('x', ' * ')})"
    test = COMPARISONS[int(op.attribute("cmpMode") or "")]
    unit = 1 if repeating else REPEAT_BLOCKS * BLOCK_BYTES  # CANN rounds a count down to whole repeats
    routine = Routine(lambda a, b: np.packbits(test(a, b), bitorder="little"), 1, "compare", unit_bytes=unit)
    _call(lowering, op, routine, [_bits(target, count)], (first, [count]), _either(second, count))


@lowers("ascendc.select_l2", "ascendc.select_scalar_l2")
def _select(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    target, bits, first, second, count = operands
    if op.attribute("selMode") not in ("1", "2"):  # in mode 0, all repeats use the same bits
        raise op.unsupported()
    routine = Routine(lambda bits, a, b: np.where(np.unpackbits(bits, count=len(a), bitorder="little"), a, b), 1)
    _call(lowering, op, routine, [(target, [count])], _bits(bits, count), (first, [count]), _either(second, count))


def _bits(tensor: Tensor, count: str) -> Operand:
    return tensor.as_type("uint8"), [f"({count} + 7) // 8"]


def _either(value: Tensor | str, count: str) -> Operand | str:
    return (value, [count]) if isinstance(value, Tensor) else value


@lowers("ascendc.quant")
def _quant(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    def quantise(x: np.ndarray, scale: float, offset: float) -> np.ndarray:
        """CANN computes in fp16, also from fp32."""
        return convert(x.astype(np.float16) * np.float16(scale) + np.float16(offset), "fp16", "int8", "RINT")

    target, source, scale, offset, count, *_ = _with_gaps(op, operands)
    if target.place.dtype != "int8":
        raise op.unsupported()
    routine = Routine(quantise, 2, "quant", unit_bytes=BLOCK_BYTES)
    _call(lowering, op, routine, [(target, [count])], (source, [count]), scale, offset)


@lowers("ascendc.softmax")
def _softmax(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    def softmax(x: np.ndarray, columns: int) -> tuple[np.ndarray, ...]:
        most = x[:, :columns].max(axis=1, keepdims=True)
        total = (powers := np.exp(x - most))[:, :columns].sum(axis=1, keepdims=True)
        return powers / total, total, most

    target, sums, maxima, source, _, _, sizes = _with_gaps(op, operands)
    if "dataFormatNZ" in op.text:
        raise op.unsupported()
    if sizes:
        shape, columns = [sizes["srcM"], sizes["srcK"]], sizes["oriSrcK"]
    else:
        _, (*outer, columns), _ = setting(lowering, op.values[operands.index(source, 1)], "shape_info")
        shape = [" * ".join(outer) or "1", columns]
    # A row's sum and its maximum each fill a data block.
    by_row = [(each, [shape[0], str(BLOCK_BYTES // each.place.element_bytes)]) for each in (sums, maxima) if each]
    _call(lowering, op, Routine(softmax, 11), [(target, shape), *by_row], (source, shape), columns)


@lowers("ascendc.rms_norm")
def _rms_norm(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    def normalise(x: np.ndarray, gamma: np.ndarray, epsilon: float, columns: int) -> np.ndarray:
        return x / np.sqrt(np.square(x[:, :columns]).mean(axis=1, keepdims=True) + np.float32(epsilon)) * gamma

    target, source, gamma, epsilon, sizes, *_ = operands
    shape = [f"{sizes['bLength']} * {sizes['sLength']}", sizes["hLength"]]
    sources = [(source, shape), (gamma, shape[1:])]
    _call(lowering, op, Routine(normalise, 6), [(target, shape)], *sources, epsilon, sizes["originalHLength"])


@lowers("ascendc.layer_norm")
def _layer_norm(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    def normalise(x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, epsilon: float, columns: int) -> Any:
        mean, variance = x[:, :columns].mean(axis=1, keepdims=True), x[:, :columns].var(axis=1, keepdims=True)
        scale = 1 / np.sqrt(variance + np.float32(epsilon))
        return (x - mean) * scale * gamma + beta, mean, scale if "outputRstd" in op.text else variance

    target, means, spreads, source, gamma, beta, epsilon, _, sizes, _ = operands
    rows, columns = shape = [sizes["aLength"], sizes["rLengthWithPadding"]]
    outputs = [(target, shape), (means, [rows, "1"]), (spreads, [rows, "1"])]
    sources = [(source, shape), (gamma, [columns]), (beta, [columns])]
    _call(lowering, op, Routine(normalise, 10), outputs, *sources, epsilon, sizes["rLength"])
