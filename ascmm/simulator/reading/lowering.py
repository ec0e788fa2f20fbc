"""Turns PyAsc's IR into statements. An operation that nothing knows is refused, never skipped.

Control flow is lowered here. Instructions declare their names, and anything else registers a function with `lowers`.
"""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.reading.instruction import Arguments, Instruction, Tensor, decode
from ascmm.simulator.reading.ir import IrOp

WITHOUT_EFFECT = {"ascendc.set_ffts_base_addr", "ascendc.global_tensor", "ascendc.get_tpipe_ptr", "return"}
L2_HINT = re.compile(r"\$0\.SetL2CacheHint(<[\w:]+>)?\([\w:]+\)|.*set_l2_cache_hint")  # a 910B ignores it under PyAsc
CORE_BLOCKS = {"ascendc.if_aic": "cube", "ascendc.if_aiv": "vector"}
FIRST_VECTOR_ONLY = '"if (AscendC::GetSubBlockIdx() != 0) return;"'  # the tile API starts a mixed kernel with this

Handler = Callable[["Lowering", IrOp, list[Any]], Any]
HANDLERS: dict[str, list[Handler]] = {}
UPDATES: dict[str, int] = {}  # the operations whose handler's result replaces an operand, and the place of that


class Assign(NamedTuple):
    name: str
    expression: str
    has_effect: bool = False  # so it is computed even if nothing needs its value


class Issue(NamedTuple):
    """An instruction. The function `make` builds it from its fields. Addresses affect its result, but not its time."""

    make: str
    fields: str
    addresses: list[str]  # of its tensors, and then its scalars
    memories: tuple[str, ...]  # of its tensors
    stores: bool  # to GM
    crosses_cores: bool

    @property
    def instruction(self) -> str:
        return f"{self.make}({self.fields})"


class Loop(NamedTuple):
    counter: str
    bounds: list[str]
    carried: set[str]  # the variables from outside that its body assigns
    body: list["Statement"]


class Branch(NamedTuple):
    condition: str
    then: list["Statement"]
    otherwise: list["Statement"]


Statement = Assign | Issue | Loop | Branch


def lowers(*names: str) -> Callable[[Handler], Handler]:
    """Register a function for these operations or `asc.inline` fragments. "a.b.*" stands for all methods of a.b.

    It gets the operation's operands, and returns its result, or `NotImplemented` for a form that is not its own.
    """

    def register(handler: Handler) -> Handler:
        for name in names:
            HANDLERS.setdefault(name, []).insert(0, handler)  # a later, more special one is asked first
        return handler

    return register


class Lowering:
    """Values of the IR map to Python text, a `Tensor`, a struct's fields, or what a handler gave."""

    def __init__(self, function: IrOp, kernel_type: str) -> None:
        self.function, self.kernel_type = function, kernel_type
        self.statements: list[Statement] = []
        self.values: dict[str, Any] = {}
        self.makers: dict[str, IrOp] = {}  # the operation that gave each value
        self.uncut: dict[str, str] = {}  # what a cast was given, so that a field's check sees the whole value
        self.endings: dict[str, Callable[[Lowering, IrOp], Any]] = {}  # what handlers add to the kernel's end
        self.objects: dict[str, object] = {}  # that expressions use, by name
        self._names = (f"v{number}" for number in count())
        self._computed: ChainMap[str, str] = ChainMap()

    def lower(self) -> list[Statement]:
        """The kernel's statements, once its arguments are in `values`."""
        kernel = self.statements
        self._operations(self.function.regions[0])
        self.statements = kernel  # a core that returns early still comes to the endings
        for ending in self.endings.values():
            ending(self, self.function)
        return self.statements

    def go_on_if(self, op: IrOp, condition: str) -> None:
        """Otherwise the core returns from the kernel here."""
        if len(self._computed.maps) > 1:  # within a loop or a branch
            raise op.unsupported()
        self.statements.append(branch := Branch(self.compute(condition), [], []))
        self.statements = branch.then

    def assign(self, expression: str, has_effect: bool = False) -> str:
        """A new variable that holds what the expression gives at this point."""
        self.statements.append(Assign(name := next(self._names), expression, has_effect))
        return name

    def invoke(self, function: Callable[..., Any], *arguments: str) -> str:
        """Call `function(machine, *arguments)` at this point, and give the variable that holds its result."""
        return self.assign(f"{self.name_of(function)}({', '.join(['machine', *arguments])})", has_effect=True)

    def compute(self, expression: str) -> str:
        """As `assign`, for an expression that always gives the same."""
        if expression not in self._computed:
            self._computed[expression] = self.assign(expression)
        return self._computed[expression]

    def check(self, op: IrOp, value: str, condition: str, reason: str, shown: str = "") -> str:
        """The value, which is a fault wherever it is needed and the condition fails. `reason` has a {} for it."""
        return self.compute(f"{value} if {condition} else fail({op.location!r}, {reason!r}, {shown or value})")

    def name_of(self, value: object) -> str:
        """A name by which an expression can use it."""
        self.objects[name := f"object_{len(self.objects)}"] = value
        return name

    def whole(self, value: str) -> str:
        return self.uncut.get(value, value)

    def issue(self, op: IrOp, kind: type[Instruction], arguments: Arguments) -> None:
        tensors, fields, fixed, scalars, condition = arguments
        missing = kind.field_count() - len(fixed) - len(fields)
        if missing < 0 or not all(isinstance(value, str) for value in (*fields, *scalars)):
            raise op.unsupported()
        if missing:
            raise Fault(op.location, f"{kind.__name__} lacks parameters; PyAsc drops all if one is left out")
        places = tuple(tensor.place for tensor in tensors)
        make = self.name_of(lru_cache(maxsize=1024)(partial(kind, op.location, places, *fixed)))
        addresses, memories = [tensor.address for tensor in tensors], tuple(place.memory for place in places)
        stores = memories[:1] == ("GM",) and kind.stored_tile is not Instruction.stored_tile
        text = "".join(f"{self.whole(field)}, " for field in fields)
        issue = Issue(make, text, [*addresses, *scalars], memories, stores, kind.crosses_cores)
        self.statements.append(Branch(condition, [issue], []) if condition else issue)

    def _operations(self, operations: Iterable[IrOp]) -> list[Any]:
        """Lower them, and return what they yield."""
        for op in operations:
            operands = [self.values.get(value) for value in op.values]
            if op.name == "scf.yield":
                return operands
            try:
                result = self._operation(op, operands)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                # PyAsc has more overloads than any handler expects. Operands of other kinds end up here.
                raise op.unsupported() from error
            if op.spelling in UPDATES:
                self.values[op.values[UPDATES[op.spelling]]] = result
            self.values.update(zip(op.results, result if op.regions else [result], strict=False))
            self.makers.update(dict.fromkeys(op.results, op))
        return []

    def _operation(self, op: IrOp, operands: list[Any]) -> Any:
        if op.name in WITHOUT_EFFECT or L2_HINT.fullmatch(op.spelling):
            return None
        for handler in HANDLERS.get(op.spelling, []) + HANDLERS.get(op.name.removesuffix(op.method) + "*", []):
            if (result := handler(self, op, operands)) is not NotImplemented:
                return result
        match op.name:
            case "scf.for":
                return self.loop(op)
            case "scf.if":
                return self._branch(op, operands[0])
            case name if name in CORE_BLOCKS:
                return self._branch(op, self.compute(f"machine.core_id.kind == {CORE_BLOCKS[name]!r}"))
            case "emitc.verbatim" if op.text.strip() == FIRST_VECTOR_ONLY:
                return self.go_on_if(op, "machine.core_id.sub_block == 0")
            case "scf.while":
                *test, condition = op.regions[0]
                location = (test[-1] if test else self.makers.get(condition.values[0], op)).location
                if not test:
                    raise Fault(location, "PyAsc makes `while` test the values from before the loop; use `for`")
                raise Unsupported(f"this `while` loop ({location})")
        return self.issue(op, *decode(op, operands))

    def _region(self, operations: Iterable[IrOp], updated: list[str]) -> tuple[list[Statement], list[Any]]:
        """Its statements, and the values that it yields, followed by those that it leaves in `updated`."""
        outer = self.statements, self._computed, self.values
        self.statements, self._computed, self.values = [], self._computed.new_child(), dict(self.values)
        yields = self._operations(operations)
        region = self.statements, [*yields, *(self.values[value] for value in updated)]
        self.statements, self._computed, self.values = outer
        return region

    def _updated(self, op: IrOp) -> list[str]:
        """The values from outside that a loop or branch changes. They leave it as its results do."""
        targets = (inner.values[UPDATES[inner.spelling]] for inner in op.walk() if inner.spelling in UPDATES)
        return [value for value in dict.fromkeys(targets) if value in self.values]

    def _branch(self, op: IrOp, condition: str) -> list[Any]:
        updated = self._updated(op)
        (then, first), (otherwise, second) = (self._region(region, updated) for region in [*op.regions, []][:2])
        # A tensor whose memory or type depends on the branch has no value, so that any use of it is refused.
        results = [self._variables(a) if _alike(a, b) else None for a, b in zip(first, second, strict=True)]
        self.statements.append(Branch(condition, then + _copies(results, first), otherwise + _copies(results, second)))
        self.values.update(zip(updated, results[len(op.results) :], strict=True))
        return results

    def loop(self, op: IrOp) -> list[Any]:
        index, *values = op.values
        bounds, updated = [self.values[value] for value in values[:3]], self._updated(op)
        if not bounds[2].isdigit() or bounds[2] == "0":
            # PyAsc's C++ always tests `index < stop`, so it skips a loop that counts down.
            start, stop, step = bounds
            reason = "a loop has the step {}, but PyAsc compiles only loops that count up"
            bounds[2] = self.check(op, f"max({step}, 1)", f"{step} > 0 or {start} == {stop}", reason, step)
        carried = [*values[3::2], *updated]
        first = [self.values[value] for value in (*values[4::2], *updated)]
        variables = [self._variables(value) for value in first]
        self.values |= {index: next(self._names), **dict(zip(carried, variables, strict=True))}
        statements, yields = self._region(op.regions[0], updated)
        if any(value is not None and not _alike(value, last) for value, last in zip(first, yields, strict=True)):
            raise Unsupported(f"a loop that changes a struct, or the memory or type of a tensor ({op.location})")
        # PyAsc's C++ assigns the carried variables one after another, so a swap comes out wrong.
        own = variables[: len(op.results)]
        if any(value in own and value != variable for variable, value in zip(own, yields, strict=False)):
            raise Fault(op.location, "a loop passes one of its variables on to another, which PyAsc miscompiles")
        # All variables change at once, so the last values are set aside first.
        aside = [self._variables(value) for value in first]
        statements += _copies(aside, yields) + _copies(variables, aside)
        self.statements += (starts := _copies(variables, first))
        self.statements.append(Loop(self.values[index], bounds, {each.name for each in starts}, statements))
        return variables

    def _variables(self, like: Any) -> str | Tensor | None:
        """New variables that can hold a scalar or a tensor like this one."""
        if isinstance(like, Tensor):
            return Tensor(like.place, next(self._names))
        return next(self._names) if isinstance(like, str) else None


def _alike(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.place == b.place
    return isinstance(a, str) and isinstance(b, str)


def _copies(variables: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Statements that assign each value to its variables, if it has any."""
    pairs = (pair for pair in zip(variables, values, strict=True) if pair[0])
    return [Assign(a.address, b.address) if isinstance(a, Tensor) else Assign(a, b) for a, b in pairs]
