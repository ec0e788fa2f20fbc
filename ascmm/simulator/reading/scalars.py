"""The scalar unit's arithmetic, as Python expressions.

Integers are Python's, which never overflow. A value is checked against its C type where that type matters: when it is
widened, narrowed or used as an offset. Floats are numpy's scalars, which round as C does.
"""

import re
from typing import Any

import numpy as np

from ascmm.hardware import SUB_BLOCKS
from ascmm.simulator.faults import Fault
from ascmm.simulator.memory import NUMPY_DTYPES
from ascmm.simulator.reading.ir import IrOp, dtype_name
from ascmm.simulator.reading.lowering import Lowering, lowers

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
EXPRESSIONS = {
    "arith.addi": "{0} + {1}",
    "arith.subi": "{0} - {1}",
    "arith.muli": "{0} * {1}",
    # C truncates a quotient, and Python rounds it down.
    "arith.divsi": "{0} // {1} if {0} >= 0 < {1} else quotient({0}, {1})",
    "arith.remsi": "{0} % {1} if {0} >= 0 < {1} else {0} - quotient({0}, {1}) * {1}",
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
FUNCTIONS |= {function.__name__: function for function in (quotient, fail, truncate)}


def int32(lowering: Lowering, op: IrOp, value: str, reason: str = "int32 arithmetic overflows: it gives {}") -> str:
    """The value, which is a fault unless an int32 can hold it."""
    return lowering.check(op, value, f"{-(2**31)} <= {value} < {2**31}", reason)


@lowers("arith.constant", "emitc.constant")
def _constant(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    text, kind = op.attribute("value") or op.words[0], op.words[-1]
    if re.fullmatch(r"u?i\d+|index|true|false", kind):
        return str(int({"true": "1", "false": "0"}.get(text, text)))
    dtype = NUMPY_DTYPES[name := dtype_name(kind, op.location)]
    if text.startswith("0x"):  # the bits of a number that has no short decimal form
        text = str(float(np.array(int(text, 16), f"u{dtype.itemsize}").view(dtype)))
    return lowering.compute(f"{name}(float({text!r}))")


@lowers("emitasc.variable")
def _variable(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    """A mutable flag. It is lowered to its value, which loops and branches carry as they do their own results."""
    return {"true": "1", "false": "0"}[op.words[0]]


@lowers("memref.load")
@lowers("memref.store", updates=True, operand=1)
def _load_or_store(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    if not op.text.endswith("memref<1xi1>"):
        raise op.unsupported()
    return operands[0]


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
    return lowering.compute(f"bool({operands[0]} {COMPARISONS[op.words[0][-2:]]} {operands[1]})")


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


@lowers("arith.fptosi")
def _cast_to_integer(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    return lowering.compute(f"truncate({operands[0]})")
