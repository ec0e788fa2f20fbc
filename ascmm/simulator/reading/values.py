"""The values that a kernel computes with, as Python expressions: scalars, tensors, its arguments and structs.

Integers are Python's, which never overflow. A value is checked against its C type where that type matters: when it is
widened, narrowed or used as an offset. Floats are numpy's scalars, which round as C does.
"""

import ast
import math
import re
import struct
from collections import namedtuple
from typing import Any

import numpy as np

from ascmm.hardware import BLOCK_BYTES, SUB_BLOCKS
from ascmm.hardware.architectures import CORE_KINDS
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.memory import NUMPY_DTYPES, Place
from ascmm.simulator.reading.instruction import Tensor
from ascmm.simulator.reading.ir import DTYPE_NAMES, IrOp, dtype_name, element_type
from ascmm.simulator.reading.lowering import Lowering, lowers

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
SCALAR_MATHS = "sqrt exp exp2 log log2 sin cos tan sinh cosh tanh floor ceil"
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
    "arith.maximumf": "np.maximum({0}, {1})",
    "arith.minimumf": "np.minimum({0}, {1})",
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


@lowers("emitasc.variable")
def _variable(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    """A mutable flag. It is lowered to its value, which loops and branches carry as they do their own results."""
    return {"true": "1", "false": "0"}[op.words[0]]


@lowers("memref.alloca")
def _array(lowering: Lowering, op: IrOp, operands: list[Any]) -> list[None]:
    return [None] * int(re.findall(r"memref<(\d+)x", op.text)[0])


@lowers("memref.load")
def _load(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    return operands[0] if op.text.endswith("memref<1xi1>") else operands[0][int(operands[1])]


@lowers("memref.store", updates=True, operand=1)
def _store(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    """An array is modelled only where it is filled at fixed places, in the loop or branch that made it."""
    value, array, index = operands
    if op.text.endswith("memref<1xi1>"):
        return value
    (changed := array.copy())[int(index)] = value
    return changed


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


MEMORIES = {at: name for kind in CORE_KINDS for name, memory in kind.memories.items() for at in memory.positions}
POSITIONS = ("gm", "a1", "a2", "b1", "b2", "c1", "c2", "co1", "co2", "vecin", "vecout", "veccalc")  # as TPosition
L2_HINTS = {
    f"$0.SetL2CacheHint{accesses}(AscendC::CacheMode::CACHE_MODE_{mode})": bypasses
    for accesses in ("", "<AscendC::CacheRwMode::RW>")
    for mode, bypasses in (("DISABLE", "1"), ("NORMAL", "0"))
}


@lowers("ascendc.local_tensor_v2")
def _local_tensor(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    """The rule is that of CANN's debug build, less its upper limit, which one of PyAsc's own examples breaks."""
    place, (address, length) = Place(MEMORIES[op.words[0]], element_type(op)), map(lowering.whole, operands)
    size = lowering.compute(f"{length} * {place.element_bits} // 8")
    reason = f"a local tensor has {{}} bytes; CANN takes a positive multiple of {BLOCK_BYTES}"
    return Tensor(place, lowering.check(op, address, f"{size} > 0 and not {size} % {BLOCK_BYTES}", reason, size))


@lowers("ascendc.local_tensor_v3")
def _placed_tensor(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    return Tensor(Place(MEMORIES[op.words[0]], element_type(op)), op.words[1])


@lowers("ascendc.global_tensor.set_global_buffer", updates=True)
def _set_global_buffer(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    return operands[1]


@lowers("ascendc.local_tensor.reinterpret_cast", "ascendc.reinterpret_cast")
def _reinterpret(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    return operands[0].as_type(element_type(op))


@lowers("ascendc.local_tensor.subindex", "ascendc.global_tensor.subindex", "emitasc.ptr_offset")
def _offset(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    tensor, offset = operands
    if op.name == "ascendc.global_tensor.subindex" and "i32" in op.words:
        offset = int32(lowering, op, offset)
    return element(lowering, tensor, offset)


def element(lowering: Lowering, tensor: Tensor, index: str) -> Tensor:
    """The tensor that starts `index` elements on."""
    return tensor._replace(address=lowering.compute(f"{tensor.address} + {index} * {tensor.place.element_bytes}"))


@lowers("arith.select")
def _choose(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    condition, first, second = operands
    if not isinstance(first, Tensor) or first.place != second.place:
        return NotImplemented
    parts = (lowering.compute(f"{a} if {condition} else {b}") for a, b in zip(first[1:], second[1:], strict=True))
    return Tensor(first.place, *parts)


@lowers(*L2_HINTS, updates=True)
def _hint(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    return operands[0]._replace(bypasses_l2=L2_HINTS[op.spelling])


@lowers("ascendc.global_tensor.set_l2_cache_hint", updates=True)
def _swapped_hint(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    """PyAsc emits DISABLE for NORMAL, which is its 0, and the reverse. That changes the time alone."""
    return operands[0]._replace(bypasses_l2={"0": "1", "1": "0"}[op.attribute("mode") or "0"])


@lowers(*(f"ascendc.local_tensor.set_{name}" for name in ("user_tag", "shape_info", "size", "buffer_len")))
@lowers(*(f"ascendc.local_tensor.get_{name}" for name in ("size", "length", "phy_addr")))
@lowers("ascendc.global_tensor.get_phy_addr")
def _bookkeeping(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    """These move no data. A result has no value, so that only its use is refused."""


def setting(lowering: Lowering, tensor: str, name: str) -> Any:
    """What the kernel's one `set_<name>` on this value of the IR has set."""
    setters = (op for op in lowering.function.walk() if op.name == f"ascendc.local_tensor.set_{name}")
    (value,) = {op.values[1] for op in setters if op.values[0] == tensor}
    return lowering.values[value]


@lowers("ascendc.local_tensor.get_user_tag")
def _user_tag(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    return setting(lowering, op.values[0], "user_tag")


@lowers("ascendc.local_tensor.get_position")
def _position(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    words = re.findall(r"\w+", lowering.makers[op.values[0]].text)
    (position,) = set(words).intersection(POSITIONS)
    return str(POSITIONS.index(position))


@lowers("ascendc.local_tensor.set_addr_with_offset", updates=True)
def _set_address(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    tensor, other, offset = operands
    return element(lowering, other, offset).as_type(tensor.place.dtype)


PARAMETER = re.compile(r'(%arg\d+): ([^%]*?) \{[^%]*<kernel_arg explicit>\} loc\("(\w+)"')
STRUCT = "!emitasc.py_struct"

# The leading fields of CANN's TCubeTiling, under the names that the IR uses.
TILING_FIELDS = (
    "usedCoreNum M N Ka Kb singleCoreM singleCoreN singleCoreK baseM baseN baseK depthA1 depthB1 stepM stepN isBias "
    "transLength iterateOrder shareMode shareL1Size shareL0CSize shareUbSize batchM batchN singleBatchM singleBatchN "
    "stepKa stepKb depthAL1CacheUB depthBL1CacheUB dbL0A dbL0B dbL0C"
)
# The fields of the structs that the tile API fills by name, in the order that the instructions take them.
NAMED_FIELDS = {
    "load_data_2d_params_v2": "mStartPosition kStartPosition mStep kStep srcStride dstStride ifTranspose sid",
    "mmad_params": "m n k unitFlag cmatrixSource cmatrixInitVal",
    "fixpipe_params_v220": "nSize mSize srcStride dstStride reluEn quantPre deqScalar ndNum srcNdStride dstNdStride "
    "unitFlag isChannelSplit",
}
NAMED_FIELDS["fixpipe_params_c310"] = NAMED_FIELDS["fixpipe_params_v220"] + " dualDstCtl subBlockId"
DEFAULTS = {"cmatrixInitVal": "1", "ndNum": "1"}  # CANN's, where they are not 0


CubeTiling = namedtuple("CubeTiling", TILING_FIELDS)  # type: ignore[misc]


def unpack_tiling(data: bytes) -> CubeTiling:
    return CubeTiling._make(struct.unpack_from(f"<{len(CubeTiling._fields)}i", data))


FUNCTIONS |= {"unpack_tiling": unpack_tiling, "frombuffer": np.frombuffer}


def declare(lowering: Lowering, function: IrOp) -> dict[str, str]:
    """Give each argument its value. Returns their kinds by name: "pointer", "tiling", "struct" or a scalar's dtype."""
    kinds = {}
    for index, (value, declared, name) in enumerate(PARAMETER.findall(function.text)):
        argument = f"machine.call.arguments[{index}]"
        target = re.sub(r"memref<[?*]x(.*), \d+>", r"\1", declared)
        if "cube_tiling" in target:
            kinds[name], lowering.values[value] = "tiling", lowering.compute(f"unpack_tiling({argument})")
        elif target.startswith(STRUCT):
            kinds[name], lowering.values[value] = "struct", _fields(lowering, argument, _layout(target, function), 0)
        elif target not in DTYPE_NAMES:
            raise Unsupported(f"the kernel argument {name} of type {target} ({function.location})")
        elif target != declared:
            kinds[name], lowering.values[value] = "pointer", Tensor(Place("GM", DTYPE_NAMES[target], index), "0")
        else:
            kinds[name] = DTYPE_NAMES[target]
            lowering.values[value] = lowering.compute(scalar(kinds[name], argument))
    return kinds


def scalar(dtype: str, expression: str) -> str:
    """An expression for a number from outside, in the form that kernels compute with here."""
    return f"{'int' if 'int' in dtype else dtype}({expression})"


def _layout(declared: str, function: IrOp) -> np.dtype:
    """C's layout of `!emitasc.py_struct<"Name", [types], ["names"]>`, whose types may be structs again."""

    def layout(kind: str | tuple[Any, ...]) -> np.dtype:
        if isinstance(kind, str):
            return NUMPY_DTYPES[dtype_name(kind, function.location)]
        _, kinds, names = kind
        return np.dtype(list(zip(names, map(layout, kinds), strict=True)), align=True)

    tuples = declared.replace(f"{STRUCT}<", "(").replace(">", ")")
    return layout(ast.literal_eval(re.sub(r"(?<=[\[ ])(\w+)", r'"\1"', tuples)))


def _fields(lowering: Lowering, data: str, layout: np.dtype, offset: int) -> Any:
    if layout.fields:
        return {name: _fields(lowering, data, kind, offset + at) for name, (kind, at, *_) in layout.fields.items()}
    dtype = next(name for name, each in NUMPY_DTYPES.items() if each == layout)
    return lowering.compute(scalar(dtype, f"frombuffer({data}, {dtype}, 1, {offset})[0]"))


@lowers("ascendc.construct")
def _construct(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    if op.words[0] == "!ascendc.cube_tiling()":
        return lowering.compute(f"unpack_tiling(bytes({4 * len(CubeTiling._fields)}))")
    is_enumerator = re.match(r"\s*!ascendc\.(quant_mode_t|co2_layout)\(", op.text)
    return operands[0] if is_enumerator else operands


@lowers("emitasc.init_struct")
def _init_struct(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    kind = re.findall(r"!ascendc\.(\w+)", op.text)[0]
    given = dict(zip(re.findall(r'"(\w+)" =', op.text), operands, strict=True))
    if kind not in NAMED_FIELDS:
        return given
    names = NAMED_FIELDS[kind].split()
    if given.keys() - names:
        raise op.unsupported()
    return [given.get(name, DEFAULTS.get(name, "0")) for name in names]


@lowers("emitasc.copy_struct")
def _copy(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    return operands[0]


@lowers("emitasc.member")
def _member(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    (owner,), name = operands, op.words[1].strip('"')
    if isinstance(owner, dict):  # an argument
        return owner[name]
    if isinstance(owner, list):  # a struct that the kernel built
        return owner[re.findall(r'"(\w+)"', op.text.rpartition("[")[2]).index(name)]
    if name not in CubeTiling._fields:
        raise op.unsupported()
    return lowering.compute(f"{owner}.{name}")


@lowers("emitasc.set_member", updates=True)
def _set_member(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    (owner, value), name = operands, op.words[1].strip('"')
    if not isinstance(owner, str):
        return owner | {name: value}
    return lowering.compute(f"{owner}._replace({name}={value})") if name in CubeTiling._fields else owner
