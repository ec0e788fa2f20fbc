"""A kernel's arguments, and the structs that it is given or builds."""

import ast
import re
import struct
from typing import Any

import numpy as np

from ascmm.simulator.faults import Unsupported
from ascmm.simulator.memory import NUMPY_DTYPES, Place
from ascmm.simulator.reading.ir import DTYPE_NAMES, IrOp, dtype_name
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.reading.statements import Tensor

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
DEFAULTS = {"cmatrixInitVal": "1", "ndNum": "1"}  # CANN's, where they are not 0


def unpack_tiling(data: bytes) -> dict[str, int]:
    names = TILING_FIELDS.split()
    return dict(zip(names, struct.unpack_from(f"<{len(names)}i", data), strict=True))


FUNCTIONS = {"unpack_tiling": unpack_tiling, "frombuffer": np.frombuffer}  # what the expressions below call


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
    """An expression for a number from outside, in the form that `scalars` computes with."""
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
    is_enumerator = re.match(r"\s*!ascendc\.(quant_mode_t|co2_layout)\(", op.text)
    return operands[0] if is_enumerator else operands


@lowers("emitasc.init_struct")
def _init_struct(lowering: Lowering, op: IrOp, operands: list[Any]) -> list[Any]:
    names = NAMED_FIELDS[re.findall(r"!ascendc\.(\w+)", op.text)[0]].split()
    given = dict(zip(re.findall(r'"(\w+)" =', op.text), operands, strict=True))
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
    if name not in TILING_FIELDS.split():
        raise Unsupported(f"the tiling's field {name} ({op.location})")
    return lowering.compute(f"{owner}[{name!r}]")
