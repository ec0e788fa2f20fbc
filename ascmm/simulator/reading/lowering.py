"""Turns PyAsc's IR into statements. An operation that nothing knows is refused, never skipped.

Integers, control flow and tensors are lowered here. Instructions declare their own names, and anything else
registers a function with `lowers`.
"""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import count
from typing import Any

from ascmm.architectures import CORE_KINDS
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.memory import Place
from ascmm.simulator.reading.instruction import Arguments, Instruction, decode
from ascmm.simulator.reading.ir import Operation, dtype_name
from ascmm.simulator.reading.statements import Assign, Body, Branch, Issue, Loop, Statement, Tensor

MEMORIES = {at: name for kind in CORE_KINDS for name, memory in kind.memories.items() for at in memory.positions}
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
    "ascendc.get_block_idx": "machine.seat.index",
    "ascendc.get_sub_block_idx": "machine.seat.sub_block",
    "ascendc.ascend_is_aic": "machine.seat.kind == 'cube'",
    "ascendc.ascend_is_aiv": "machine.seat.kind == 'vector'",
    "ascendc.get_block_num": "machine.call.blocks",
}
CASTS = {"emitc.cast", "arith.trunci", "arith.extsi", "arith.extui", "arith.index_cast"}
WITHOUT_EFFECT = {"ascendc.set_ffts_base_addr", "ascendc.global_tensor", "return"}

Handler = Callable[["Lowering", Operation, list[Any]], Any]
HANDLERS: dict[str, list[Handler]] = {}


def lowers(*names: str) -> Callable[[Handler], Handler]:
    """Register a function for these operations or `asc.inline` fragments.

    It gets the operation's operands, and returns its result, or `NotImplemented` for a form that is not its own.
    """

    def register(handler: Handler) -> Handler:
        for name in names:
            HANDLERS.setdefault(name, []).append(handler)
        return handler

    return register


class Lowering:
    """Values of the IR map to Python text, a `Tensor`, a list of a struct's fields, or what a handler gave."""

    def __init__(self, function: Operation) -> None:
        self._names = (f"v{number}" for number in count())
        self._values: dict[str, Any] = {}
        self._uncut: dict[str, str] = {}  # what a cast was given, so that a field's check sees the whole value
        self._computed: ChainMap[str, str] = ChainMap()
        self._statements: list[Statement] = []
        self.endings: dict[str, Callable[[Lowering, Operation], None]] = {}  # what handlers add to the kernel's end
        self.parameters: list[tuple[str, str]] = []  # the kind and the name of each kernel argument
        for value, kind, name in re.findall(r'(%arg\d+): (\S+).*?<kernel_arg explicit>\} loc\("(\w+)"', function.text):
            self._declare(value, kind, name)
        self._statements += self._body(function.regions[0]).statements
        for ending in self.endings.values():
            ending(self, function)
        self.statements = self._statements

    def _declare(self, value: str, kind: str, name: str) -> None:
        index = len(self.parameters)
        argument = f"machine.call.arguments[{index}]"
        if "cube_tiling" in kind:
            self._values[value], kind = self.compute(f"unpack_tiling({argument})"), "tiling"
        elif pointer := re.fullmatch(r"memref<[?*]x(\w+),", kind):
            self._values[value], kind = Tensor(Place("GM", dtype_name(pointer[1]), index), "0"), "pointer"
        elif kind == "i32":
            self._values[value], kind = self.compute(argument), "int32"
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
        for handler in HANDLERS.get(op.spelling, ()):
            if (result := handler(self, op, operands)) is not NotImplemented:
                return result
        words = op.words
        match op.name:
            case "arith.constant" if re.fullmatch(r"-?\d+|true|false", words[0]):
                return {"true": "1", "false": "0"}.get(words[0], words[0])
            case "emitc.constant" if number := re.search(r"value = (\d+) : ui", op.text):
                return number[1]
            case "arith.cmpi" if words[0] in COMPARISONS:
                return self.compute(f"{operands[0]} {COMPARISONS[words[0]]} {operands[1]}")
            case name if name in EXPRESSIONS:
                return self.compute(EXPRESSIONS[name].format(*self._integers(op, op.values)))
            case name if name in CASTS and re.fullmatch(r"u?i\d+|index", words[-1]):
                return self._cast(operands[0], words[-1])
            case "scf.for":
                return self._loop(op)
            case "scf.if":
                then, otherwise = (self._body(region) for region in [*op.regions, []][:2])
                results = [next(self._names) for _ in op.results]
                self.add(Branch(operands[0], results, then, otherwise))
                return results
            case "ascendc.construct":
                return operands
            case "emitasc.copy_struct":
                return operands[0]
            case "emitasc.member" if isinstance(operands[0], str):
                return self.compute(f"{operands[0]}[{words[1]}]")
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
                return Tensor(place, self.compute(f"{address} + {offset} * {place.element_bytes}"))
            case _:
                self.issue(op, *decode(op, operands))
        return None

    def add(self, statement: Statement) -> None:
        self._statements.append(statement)

    def issue(self, op: Operation, kind: type[Instruction], arguments: Arguments) -> None:
        tensors, fields, fixed = arguments
        if len(fixed) + len(fields) != len(kind.__match_args__) - len(Instruction.__match_args__):
            raise Fault(op.location, f"{kind.__name__} lacks parameters; PyAsc drops all if one is left out")
        make = lru_cache(maxsize=1024)(partial(kind, op.location, tuple(tensor.place for tensor in tensors), *fixed))
        stores = bool(tensors) and tensors[0].place.memory == "GM"
        loads = any(tensor.place.memory == "GM" for tensor in tensors[1:])
        self.add(Issue(make, list(map(self._whole, fields)), [tensor.address for tensor in tensors], stores, loads))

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
        self.add(Loop(self._values[index], self._integers(op, bounds), first_values, body))
        return names

    def _cast(self, value: str, kind: str) -> str:
        bits = 64 if kind == "index" else int(kind.lstrip("ui"))
        half = 0 if kind.startswith("u") or bits == 1 else 1 << bits - 1
        cut = self.compute(f"({value} + {half}) % {1 << bits} - {half}")
        self._uncut[cut] = self._whole(value)
        return cut

    def _whole(self, value: str) -> str:
        return self._uncut.get(value, value)

    def compute(self, expression: str) -> str:
        if expression not in self._computed:
            self._computed[expression] = name = next(self._names)
            self.add(Assign(name, expression))
        return self._computed[expression]

    def _integers(self, op: Operation, values: list[str]) -> list[str]:
        if not all(isinstance(self._values.get(value), str) for value in values):
            raise Unsupported(f"a tensor or struct that is chosen at run time ({op.location})")
        return [self._values[value] for value in values]


def _element_type(op: Operation) -> str:
    return dtype_name(re.findall(r"x(\w+)>", op.text)[-1])
