"""The numbers that a kernel computes with, as Python expressions.

Integers are Python's, which never overflow. A value is checked against its C type where that type matters: when it is
widened, narrowed or used as an offset. Floats are numpy's scalars, which round as C does.
"""

import math
import re
from typing import Any

import numpy as np

from ascmm.hardware import BLOCK_BYTES, SUB_BLOCKS
from ascmm.simulator.faults import Fault
from ascmm.simulator.memory import NUMPY_DTYPES
from ascmm.simulator.reading.ir import IrOp, dtype_name
from ascmm.simulator.reading.lowering import UPDATES, Lowering, lowers

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
SCALAR_MATHS = "sqrt exp exp2 log log2 sin cos tan sinh cosh tanh floor ceil"
EXPRESSIONS = {
    "arith.addi": "{0} + {1}",
    "arith.subi": "{0} - {1}",
    "arith.muli": "{0} * {1}",
    # C truncates a quotient, and Python rounds it down.
    "arith.divsi": "{0} // {1} if {0} >= 0 and {1} > 0 else quotient({0}, {1})",
    "arith.remsi": "{0} % {1} if {0} >= 0 and {1} > 0 else {0} - quotient({0}, {1}) * {1}",
    "arith.ceildivsi": "quotient({0} + {1} - 1, {1})",
    "arith.divui": "{0} // {1}",
    "arith.remui": "{0} % {1}",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.shli": "{0} << {1}",
    "arith.shrsi": "{0} >> {1}",
    "arith.minsi": "min({0}, {1})",
    "arith.maxsi": "max({0}, {1})",
    "arith.addf": "{0} + {1}",
    "arith.subf": "{0} - {1}",
    "arith.mulf": "{0} * {1}",
    "arith.divf": "{0} / {1}",
    "arith.negf": "-{0}",
    "arith.maximumf": "np.maximum({0}, {1})",
    "arith.minimumf": "np.minimum({0}, {1})",
    "arith.fptosi": "truncate({0})",
    "math.absf": "abs({0})",
    "math.absi": "abs({0})",
    "math.rsqrt": "np.reciprocal(np.sqrt({0}))",
    "math.erf": "type({0})(math.erf({0}))",
    **{f"math.{name}": f"np.{name}({{0}})" for name in SCALAR_MATHS.split()},
    "arith.select": "{1} if {0} else {2}",
    "ascendc.get_block_idx": "machine.core_id.number",
    "ascendc.get_block_num": "machine.call.blocks",
    "ascendc.get_sub_block_idx": "machine.core_id.sub_block",
    "ascendc.get_sub_block_num": f"{SUB_BLOCKS} if machine.call.program.kernel_type == 'mixed' and "
    "machine.core_id.kind == 'vector' else 1",
    "ascendc.ascend_is_aic": "machine.core_id.kind == 'cube'",
    "ascendc.ascend_is_aiv": "machine.core_id.kind == 'vector'",
}


def quotient(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def fail(location: str, reason: str, value: object) -> None:
    raise Fault(location, reason.format(value))


def truncate(value: np.floating) -> int:
    return int(np.nan_to_num(np.float64(value), posinf=2.0**63, neginf=-(2.0**63)))


# What the expressions may call: these, and each dtype by its name.
FUNCTIONS: dict[str, Any] = {name: dtype.type for name, dtype in NUMPY_DTYPES.items()}
FUNCTIONS |= {function.__name__: function for function in (quotient, fail, truncate)} | {"np": np, "math": math}
PROPERTIES = {  # of `asc.property`
    "DEFAULT_C0_SIZE": str(BLOCK_BYTES),
    "ONE_BLK_SIZE": str(BLOCK_BYTES),
    "TOTAL_L1_SIZE": "machine.call.chip.l1_bytes",
    "TOTAL_L0C_SIZE": "machine.call.chip.l0c_bytes",
}
UPDATES["memref.store"] = 1


def int32(lowering: Lowering, op: IrOp, value: str, reason: str = "int32 arithmetic overflows: it gives {}") -> str:
    """The value, which is a fault unless an int32 can hold it."""
    return lowering.check(op, value, f"{-(2**31)} <= {value} < {2**31}", reason)


@lowers("arith.constant", "emitc.constant")
def _constant(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    if named := re.search(r'opaque<"(?:\w*::)*(\w+)">', op.text):
        return lowering.compute(PROPERTIES[named[1]])
    text, kind = op.attribute("value") or op.words[0], op.words[-1]
    if re.fullmatch(r"u?i\d+|index|true|false", kind):
        return str(int({"true": "1", "false": "0"}.get(text, text)))
    dtype = NUMPY_DTYPES[name := dtype_name(kind, op.location)]
    if text.startswith("0x"):  # the bits of a number that has no short decimal form
        text = str(float(np.array(int(text, 16), f"u{dtype.itemsize}").view(dtype)))
    return lowering.compute(f"{name}(float({text!r}))")


@lowers("emitasc.variable", "memref.*")
def _variable(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    """A mutable flag is lowered to its value, which loops and branches carry as they do their own results.

    An array is modelled only where it is filled at fixed places, in the loop or branch that made it.
    """
    match op.method, operands:
        case "variable", _:
            return {"true": "1", "false": "0"}[op.words[0]]
        case "load" | "store", [value, *_] if op.text.endswith("memref<1xi1>"):
            return value
        case "alloca", _:
            return [None] * int(re.findall(r"memref<(\d+)x", op.text)[0])
        case "load", [array, index]:
            return array[int(index)]
        case "store", [value, array, index]:
            (changed := array.copy())[int(index)] = value
            return changed
    return NotImplemented


@lowers(*EXPRESSIONS, "arith.cmpi", "arith.cmpf")
def _arithmetic(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    if not all(isinstance(operand, str) for operand in operands):
        raise op.unsupported()
    if len(operands) == 2 and (maker := lowering.makers.get(op.values[1])) and maker.name == "arith.fptosi":
        real = lowering.values[maker.values[0]]
        reason = "PyAsc cuts the float {} to an integer, as the operand before it is one; swap the two"
        operands[1] = lowering.check(op, operands[1], f"{operands[1]} == {real}", reason, real)
    if op.name in ("arith.shli", "arith.shrsi") and not operands[1].isdigit():
        operands[1] = lowering.check(op, operands[1], f"0 <= {operands[1]} < 64", "the kernel shifts by {} bits")
    if op.name in EXPRESSIONS:
        return lowering.compute(EXPRESSIONS[op.name].format(*operands))
    comparison = f"{operands[0]} {COMPARISONS[op.words[0][-2:]]} {operands[1]}"
    return lowering.compute(comparison if op.name == "arith.cmpi" else f"bool({comparison})")


@lowers("emitc.cast", "arith.trunci", "arith.extsi", "arith.extui", "arith.index_cast")
def _integer_cast(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    (value,), source, target = operands, op.words[-3], op.words[-1]
    if not isinstance(value, str) or not re.fullmatch(r"(u?i\d+|index){2}", source + target):
        raise op.unsupported()
    if target == "i1":
        return lowering.compute(f"{value} != 0")
    if (source, target) == ("i64", "i32"):
        reason = "the int64 {} is cut to 32 bits, as PyAsc does in `pointer + offset` and after an int32 operand"
        return int32(lowering, op, value, reason)
    if source == "i32" and target in ("i64", "ui64", "index"):
        value = int32(lowering, op, value)
    if (source, target) == ("i32", "i64"):
        return value
    bits = 32 if target == "index" else int(target.lstrip("ui"))  # an index is a uint32 in PyAsc's C++
    half = 0 if target == "index" or target.startswith("u") else 1 << bits - 1
    cut = lowering.compute(f"({value} + {half}) % {1 << bits} - {half}")
    lowering.uncut[cut] = lowering.whole(value)
    return cut


@lowers("arith.sitofp", "arith.uitofp", "arith.truncf", "arith.extf")
def _cast_to_float(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    maker = lowering.makers.get(op.values[0])
    if maker and maker.name == "arith.divsi" and lowering.values[maker.values[0]] == "1":
        raise Fault(op.location, "PyAsc makes `1.0 / n` an integer division; cast n to a float first")
    return lowering.compute(f"{dtype_name(op.words[-1], op.location)}(float({operands[0]}))")


def scalar(dtype: str, expression: str) -> str:
    """An expression for a number from outside, in the form that kernels compute with here."""
    return f"{'int' if 'int' in dtype else dtype}({expression})"
