"""The values of a kernel that are more than a number: its tensors, its structs and its arguments."""

import ast
import re
import struct
from collections import namedtuple
from typing import Any

import numpy as np

from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.architectures import CORE_KINDS
from ascmm.simulator.faults import Unsupported
from ascmm.simulator.memory import NUMPY_DTYPES, Place
from ascmm.simulator.reading.instruction import Tensor
from ascmm.simulator.reading.ir import DTYPE_NAMES, IrOp, dtype_name, element_type
from ascmm.simulator.reading.lowering import UPDATES, Lowering, lowers
from ascmm.simulator.reading.scalars import int32, scalar

MEMORIES = {at: name for kind in CORE_KINDS for name, memory in kind.memories.items() for at in memory.positions}
POSITIONS = ("gm", "a1", "a2", "b1", "b2", "c1", "c2", "co1", "co2", "vecin", "vecout", "veccalc")  # as TPosition
SETTERS = "ascendc.global_tensor.set_global_buffer", "ascendc.local_tensor.set_addr_with_offset", "emitasc.set_member"
UPDATES |= dict.fromkeys(SETTERS, 0)

PARAMETER = re.compile(r'(%arg\d+): ([^%]*?) \{[^%]*<kernel_arg explicit>\} loc\("(\w+)"')
STRUCT = "!emitasc.py_struct"
# The leading fields of CANN's TCubeTiling, under the names that the IR uses.
CubeTiling = namedtuple(
    "CubeTiling",
    "usedCoreNum M N Ka Kb singleCoreM singleCoreN singleCoreK baseM baseN baseK depthA1 depthB1 stepM stepN isBias "
    "transLength iterateOrder shareMode shareL1Size shareL0CSize shareUbSize batchM batchN singleBatchM singleBatchN "
    "stepKa stepKb depthAL1CacheUB depthBL1CacheUB dbL0A dbL0B dbL0C",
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


@lowers("ascendc.local_tensor_v2", "ascendc.local_tensor_v3")
def _local_tensor(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    """The rule is that of CANN's debug build, less its upper limit, which one of PyAsc's own examples breaks."""
    place = Place(MEMORIES[op.words[0]], element_type(op))
    if op.name.endswith("v3"):  # the compiler has placed it
        return Tensor(place, op.words[1])
    address, length = map(lowering.whole, operands)
    size = lowering.compute(f"{length} * {place.element_bits} // 8")
    reason = f"a local tensor has {{}} bytes; CANN takes a positive multiple of {BLOCK_BYTES}"
    return Tensor(place, lowering.check(op, address, f"{size} > 0 and not {size} % {BLOCK_BYTES}", reason, size))


@lowers("ascendc.local_tensor.*", "ascendc.global_tensor.*", "ascendc.reinterpret_cast", "emitasc.ptr_offset")
def _method(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    is_local = "local" in op.name
    match op.method, operands:
        case "set_global_buffer", [_, pointer, *_]:
            return pointer
        case "reinterpret_cast", [tensor]:
            return tensor.as_type(element_type(op))
        case "subindex", [tensor, offset] if not is_local and "i32" in op.words:
            return element(lowering, tensor, int32(lowering, op, offset))
        case "subindex" | "ptr_offset", [tensor, offset]:
            return element(lowering, tensor, offset)
        case "set_addr_with_offset", [tensor, other, offset]:
            return element(lowering, other, offset).as_type(tensor.place.dtype)
        case "get_user_tag", _:
            return setting(lowering, op.values[0], "user_tag")
        case "get_position", _:
            (position,) = set(re.findall(r"\w+", lowering.makers[op.values[0]].text)).intersection(POSITIONS)
            return str(POSITIONS.index(position))
    # These move no data. A result has no value, so that only its use is refused.
    local_bookkeeping = "set_user_tag", "set_shape_info", "set_size", "set_buffer_len", "get_size", "get_length"
    return None if op.method == "get_phy_addr" or (is_local and op.method in local_bookkeeping) else NotImplemented


def element(lowering: Lowering, tensor: Tensor, index: str) -> Tensor:
    """The tensor that starts `index` elements on."""
    return tensor._replace(address=lowering.compute(f"{tensor.address} + {index} * {tensor.place.element_bytes}"))


def setting(lowering: Lowering, tensor: str, name: str) -> Any:
    """What the kernel's one `set_<name>` on this value of the IR has set."""
    setters = lowering.function.find(f"ascendc.local_tensor.set_{name}")
    (value,) = {op.values[1] for op in setters if op.values[0] == tensor}
    return lowering.values[value]


@lowers("arith.select")
def _choose(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    condition, first, second = operands
    if not isinstance(first, Tensor) or first.place != second.place:
        return NotImplemented
    return Tensor(first.place, lowering.compute(f"{first.address} if {condition} else {second.address}"))


@lowers("ascendc.construct", "emitasc.*")
def _struct(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    """A struct is a dict of its fields, a list of them in their order, or a variable that holds a `CubeTiling`."""
    name = op.words[1].strip('"') if "member" in op.method else ""
    match op.method, operands:
        case "construct", _ if op.words[0] == "!ascendc.cube_tiling()":
            return lowering.compute(f"{lowering.name_of(unpack_tiling)}(bytes({4 * len(CubeTiling._fields)}))")
        case "construct", _:
            is_enumerator = re.match(r"\s*!ascendc\.(quant_mode_t|co2_layout)\(", op.text)
            return operands[0] if is_enumerator else operands
        case "init_struct", _:
            given = dict(zip(re.findall(r'"(\w+)" =', op.text), operands, strict=True))
            if not (names := NAMED_FIELDS.get(re.findall(r"!ascendc\.(\w+)", op.text)[0], "").split()):
                return given
            if not given.keys() - names:
                return [given.get(name, DEFAULTS.get(name, "0")) for name in names]
        case "copy_struct", [owner]:
            return owner
        case "member", [dict(owner)]:
            return owner[name]
        case "member", [list(owner)]:
            return owner[re.findall(r'"(\w+)"', op.text.rpartition("[")[2]).index(name)]
        case "member", [owner] if name in CubeTiling._fields:
            return lowering.compute(f"{owner}.{name}")
        case "set_member", [str(owner), value]:
            return lowering.compute(f"{owner}._replace({name}={value})") if name in CubeTiling._fields else owner
        case "set_member", [owner, value]:
            return owner | {name: value}
    return NotImplemented


def unpack_tiling(data: bytes) -> CubeTiling:
    return CubeTiling._make(struct.unpack_from(f"<{len(CubeTiling._fields)}i", data))


def declare_arguments(lowering: Lowering) -> dict[str, str]:
    """Give each argument its value. Returns their kinds by name: "pointer", "tiling", "struct" or a scalar's dtype."""
    kinds, function = {}, lowering.function
    for index, (value, declared, name) in enumerate(PARAMETER.findall(function.text)):
        argument = f"machine.call.arguments[{index}]"
        target = re.sub(r"memref<[?*]x(.*), \d+>", r"\1", declared)
        if "cube_tiling" in target:
            tiling = lowering.compute(f"{lowering.name_of(unpack_tiling)}({argument})")
            kinds[name], lowering.values[value] = "tiling", tiling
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
    return lowering.compute(scalar(dtype, f"np.frombuffer({data}, {dtype}, 1, {offset})[0]"))
