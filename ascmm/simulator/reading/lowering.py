"""Turns PyAsc's IR into statements. An operation that is not listed here is refused, never skipped."""

import re
from collections import ChainMap
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import count
from typing import Any

from ascmm.simulator import control, dataflow
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.instruction import Instruction
from ascmm.simulator.ir import Operation, dtype_name
from ascmm.simulator.matmul_lowering import matmul_call, matmul_template
from ascmm.simulator.memory import Place
from ascmm.simulator.statements import Assign, Body, Branch, Issue, Loop, Statement, Tensor

MEMORIES = {"a1": "L1", "b1": "L1", "c1": "L1", "a2": "L0A", "b2": "L0B", "co1": "L0C", "c2": "BT"}
COMPARISONS = {"eq": "==", "ne": "!=", "slt": "<", "sle": "<=", "sgt": ">", "sge": ">="}
EXPRESSIONS = {
    "arith.addi": "{0} + {1}",
    "arith.subi": "{0} - {1}",
    "arith.muli": "{0} * {1}",
    "arith.divsi": "int({0} / {1})",  # truncates as C does, and is exact for 32 bits
    "arith.remsi": "{0} - int({0} / {1}) * {1}",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.shli": "{0} << {1}",
    "arith.shrsi": "{0} >> {1}",
    "arith.minsi": "min({0}, {1})",
    "arith.maxsi": "max({0}, {1})",
    "arith.select": "{1} if {0} else {2}",
    "ascendc.get_block_idx": "machine.block",
    "ascendc.get_block_num": "machine.call.blocks",
}
CASTS = {"emitc.cast", "arith.trunci", "arith.extsi", "arith.extui", "arith.index_cast"}
WITHOUT_EFFECT = {"ascendc.set_ffts_base_addr", "ascendc.global_tensor", "ascendc.matmul.end", "return"}
INSTRUCTIONS: dict[str, type[Instruction]] = {
    "ascendc.data_copy_nd2nz": dataflow.Nd2Nz,
    "ascendc.data_copy_l0": dataflow.DataCopy,
    "ascendc.data_copy_l2": dataflow.DataCopy,
    "ascendc.load_data_l0": dataflow.LoadData,
    "ascendc.mmad": dataflow.Mmad,
    "ascendc.mmad_with_bias": dataflow.Mmad,
}
TPIPE_FLAGS = ("0", "1", "2")  # of M_MTE1: a TPipe raises them when it is built, and waits for them at its end

# The `asc.inline` fragments that the simulator understands. They are spelt out again here, so that a kernel cannot
# change its C++ without the simulator being taught what the new text means.
MMAD_BF16 = "AscendC::Mmad($0, $1.ReinterpretCast<bfloat16_t>(), $2.ReinterpretCast<bfloat16_t>(), $3)"
FILL = r"AscendC::InitConstValue\(\$0, AscendC::InitConstValueParams<half>\(1, \$1, 0, \(half\)([\d.]+)\)\)"
SET_QUANT_MODE = r"\$0\.quantPre = QuantMode_t::(\w+)"
SET_UNIT_FLAG = "$0.unitFlag = $1"
FIXPIPE_BF16 = (
    "{ AscendC::GlobalTensor<bfloat16_t> out; out.SetGlobalBuffer((__gm__ bfloat16_t*)$0.GetPhyAddr()); "
    "AscendC::Fixpipe(out, $1, $2); }"
)


class Lowering:
    """Values of the IR map to Python text, a `Tensor`, a list of a struct's fields, or a Matmul template."""

    def __init__(self, function: Operation) -> None:
        self._names = (f"v{number}" for number in count())
        self._values: dict[str, Any] = {}
        self._uncut: dict[str, str] = {}  # what a cast was given, so that a field's check sees the whole value
        self._computed: ChainMap[str, str] = ChainMap()
        self._statements: list[Statement] = []
        self._has_pipe = False
        self.parameters: list[tuple[str, str]] = []  # the kind and the name of each of the kernel's
        for value, kind, name in re.findall(r'(%arg\d+): (\S+).*?<kernel_arg explicit>\} loc\("(\w+)"', function.text):
            self._declare(value, kind, name)
        self._statements += self._body(function.regions[0]).statements
        if self._has_pipe:
            self._pipe_flags(control.WaitFlag, function)
            self._issue(control.PipeBarrier, function, [], [], "all")
        self.statements = self._statements

    def _declare(self, value: str, kind: str, name: str) -> None:
        index = len(self.parameters)
        argument = f"machine.call.arguments[{index}]"
        if "cube_tiling" in kind:
            self._values[value], kind = self._compute(f"unpack_tiling({argument})"), "tiling"
        elif pointer := re.fullmatch(r"memref<[?*]x(\w+),", kind):
            self._values[value], kind = Tensor(Place("GM", dtype_name(pointer[1]), index), "0"), "pointer"
        elif kind == "i32":
            self._values[value], kind = self._compute(argument), "int32"
        else:
            raise Unsupported(f"the kernel argument {name} of type {kind}")
        self.parameters.append((kind, name))

    def _body(self, operations: Iterable[Operation]) -> Body:
        outer, yields = self._statements, []
        self._statements, self._computed = [], self._computed.new_child()
        for operation in operations:
            if operation.name == "scf.yield":
                yields = self._integers(operation, operation.values)
            elif operation.name not in WITHOUT_EFFECT:
                result = self._lower(operation, [self._values.get(value) for value in operation.values])
                results = result if operation.regions else [result]
                self._values.update(zip(operation.results, results, strict=False))
        body = Body(self._statements, yields)
        self._statements, self._computed = outer, self._computed.parents
        return body

    def _lower(self, op: Operation, operands: list[Any]) -> Any:
        words = op.text.replace(",", " ").split()
        match op.name:
            case "arith.constant" if re.fullmatch(r"-?\d+|true|false", words[0]):
                return {"true": "1", "false": "0"}.get(words[0], words[0])
            case "emitc.constant" if number := re.search(r"value = (\d+) : ui", op.text):
                return number[1]
            case "arith.cmpi" if words[0] in COMPARISONS:
                return self._compute(f"{operands[0]} {COMPARISONS[words[0]]} {operands[1]}")
            case name if name in EXPRESSIONS:
                return self._compute(EXPRESSIONS[name].format(*self._integers(op, op.values)))
            case name if name in CASTS and re.fullmatch(r"u?i\d+|index", words[-1]):
                return self._cast(operands[0], words[-1])
            case "scf.for":
                return self._loop(op)
            case "scf.if":
                then, otherwise = (self._body(region) for region in [*op.regions, []][:2])
                results = [next(self._names) for _ in op.results]
                self._statements.append(Branch(operands[0], results, then, otherwise))
                return results
            case "ascendc.construct":
                return matmul_template(op) if words[0].startswith("!ascendc.matmul<") else operands
            case "emitasc.copy_struct":
                return operands[0]
            case "emitasc.member" if isinstance(operands[0], str):
                return self._compute(f"{operands[0]}[{words[1]}]")
            case "emitasc.member" if operands[0]:
                return operands[0][re.findall(r'"(\w+)"', op.text.rpartition("[")[2]).index(words[1].strip('"'))]
            case "ascendc.global_tensor.set_global_buffer":
                self._values[op.values[0]] = operands[1]
            case "ascendc.local_tensor_v2" if words[0] in MEMORIES:
                return Tensor(Place(MEMORIES[words[0]], _element_type(op)), self._whole(operands[0]))
            case "ascendc.local_tensor.reinterpret_cast":
                return operands[0].as_type(_element_type(op))
            case "ascendc.local_tensor.subindex" | "ascendc.global_tensor.subindex" | "emitasc.ptr_offset":
                (place, address), offset = operands
                return Tensor(place, self._compute(f"{address} + {offset} * {place.element_bytes}"))
            case name if name.startswith("ascendc.matmul.") or name == "ascendc.regist_matmul_obj":
                self._statements.append(matmul_call(op, operands))
            case _:
                self._instruction(op, operands, words)
        return None

    def _instruction(self, op: Operation, operands: list[Any], words: list[str]) -> None:
        match op.name:
            case name if name in INSTRUCTIONS:
                *tensors, parameters = operands
                to_table = tensors[0].place.memory == "BT"
                self._issue(dataflow.BiasCopy if to_table else INSTRUCTIONS[name], op, tensors, parameters)
            case "ascendc.fixpipe" | "ascendc.fixpipe_with_workspace" if operands[-1] == ["1"]:  # row-major
                self._issue(dataflow.Fixpipe, op, operands[:-2], operands[-2])
            case "ascendc.set_flag" | "ascendc.wait_flag":
                self._issue(control.SetFlag if "set" in op.name else control.WaitFlag, op, [], operands, words[0])
            case "ascendc.pipe_barrier":
                self._issue(control.PipeBarrier, op, [], [], words[0].removeprefix("pipe_"))
            case "ascendc.set_atomic_add":
                self._issue(control.SetAtomic, op, [], [], dtype_name(words[2].rstrip("}")))
            case "ascendc.set_atomic_none" | "ascendc.init_soc_state":
                self._issue(control.SetAtomic, op, [], [], "")
            case "ascendc.set_mm_layout_transform":
                self._issue(control.SetRowMajor, op, [], operands)
            case "ascendc.pipe":
                self._has_pipe = True
                self._issue(control.SetAtomic, op, [], [], "")
                self._pipe_flags(control.SetFlag, op)
            case "emitasc.verbatim":
                self._inline(op, op.text.split('"')[1], operands)
            case _:
                raise Unsupported(f"the operation {op.name} ({op.location})")

    def _inline(self, op: Operation, code: str, operands: list[Any]) -> None:
        if code == MMAD_BF16:
            sums, a, b, parameters = operands
            self._issue(dataflow.Mmad, op, [sums, a.as_type("bf16"), b.as_type("bf16")], parameters)
        elif fill := re.fullmatch(FILL, code):
            self._issue(dataflow.Fill, op, operands[:1], operands[1:], float(fill[1]))
        elif code == FIXPIPE_BF16:
            out, sums, parameters = operands
            self._issue(dataflow.Fixpipe, op, [out.as_type("bf16"), sums], parameters)
        elif (mode := re.fullmatch(SET_QUANT_MODE, code)) and mode[1] in dataflow.QUANT_MODES:
            operands[0][dataflow.Fixpipe.position("quant_pre")] = str(dataflow.QUANT_MODES[mode[1]])
        elif code == SET_UNIT_FLAG and "mmad_params" in op.text:
            operands[0][dataflow.Mmad.position("unit_flag")] = operands[1]
        else:
            raise Unsupported(f"the inline code {code!r} ({op.location})")

    def _issue(
        self, kind: type[Instruction], op: Operation, tensors: list[Tensor], fields: list[str], *fixed: Any
    ) -> None:
        if 2 + len(fixed) + len(fields) != len(kind.__match_args__):
            raise Fault(op.location, f"{kind.__name__} lacks parameters; PyAsc drops all if one is left out")
        make = lru_cache(maxsize=1024)(partial(kind, op.location, tuple(tensor.place for tensor in tensors), *fixed))
        addresses = [tensor.address for tensor in tensors]
        self._statements.append(Issue(make, list(map(self._whole, fields)), addresses, stores=kind is dataflow.Fixpipe))

    def _pipe_flags(self, kind: type[control.SetFlag], op: Operation) -> None:
        for identifier in TPIPE_FLAGS:
            self._issue(kind, op, [], [identifier], "m_mte1")

    def _loop(self, op: Operation) -> list[str]:
        index, *values = op.values
        bounds, carried = values[:3], dict(zip(values[3::2], self._integers(op, values[4::2]), strict=True))
        self._values |= {value: next(self._names) for value in (index, *carried)}
        names = [self._values[value] for value in carried]
        body = self._body(op.regions[0])
        # PyAsc's C++ assigns the carried variables one after another, so a swap comes out wrong.
        if any(value in names and value != name for name, value in zip(names, body.yields, strict=True)):
            raise Fault(op.location, "a loop passes one of its variables on to another, which PyAsc miscompiles")
        first_values = dict(zip(names, carried.values(), strict=True))
        self._statements.append(Loop(self._values[index], self._integers(op, bounds), first_values, body))
        return names

    def _cast(self, value: str, kind: str) -> str:
        bits = 64 if kind == "index" else int(kind.lstrip("ui"))
        half = 0 if kind.startswith("u") or bits == 1 else 1 << bits - 1
        cut = self._compute(f"({value} + {half}) % {1 << bits} - {half}")
        self._uncut[cut] = self._whole(value)
        return cut

    def _whole(self, value: str) -> str:
        return self._uncut.get(value, value)

    def _compute(self, expression: str) -> str:
        if expression not in self._computed:
            self._computed[expression] = name = next(self._names)
            self._statements.append(Assign(name, expression))
        return self._computed[expression]

    def _integers(self, op: Operation, values: list[str]) -> list[str]:
        if not all(isinstance(self._values.get(value), str) for value in values):
            raise Unsupported(f"a tensor or struct that is chosen at run time ({op.location})")
        return [self._values[value] for value in values]


def _element_type(op: Operation) -> str:
    return dtype_name(re.findall(r"x(\w+)>", op.text)[-1])
