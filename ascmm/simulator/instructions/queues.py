"""TPipe, TQue and TBuf: CANN's library that hands out UB and event ids, and sets and waits for the flags.

The IR shows only the calls, so this follows the library's headers. Its flags are checked and timed like any others.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from ascmm.arithmetic import round_up
from ascmm.hardware import BLOCK_BYTES
from ascmm.simulator.call import Machine
from ascmm.simulator.faults import Fault
from ascmm.simulator.instructions.control import PipeBarrier, SetAtomic, SetFlag, WaitFlag
from ascmm.simulator.memory import Place
from ascmm.simulator.reading.instruction import Arguments, Tensor, within
from ascmm.simulator.reading.ir import IrOp, element_type
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.reading.tensors import MEMORIES

EVENT_IDS = 8
# For each position of a queue: the event that says a buffer is filled, and the one that says it is free again.
EVENTS = {"vecin": ("mte2_v", "v_mte2"), "vecout": ("v_mte3", "mte3_v"), "veccalc": ("mte2_mte3", "mte3_mte2")}
TPIPE_FLAGS = ("0", "1", "2")  # of M_MTE1: a TPipe raises them when it is built, and waits for them at its end


class LibrarySet(SetFlag):
    by_library = True
    event_id: int = within(0, EVENT_IDS - 1)  # the library may use the ids that CANN reserves


class LibraryWait(WaitFlag):
    event_id: int = within(0, EVENT_IDS - 1)


class Queue(NamedTuple):
    """A TQue or TBuf, as the kernel declares it."""

    value: str  # its name in the IR
    position: str
    depth: int = 0


@dataclass
class Slot:
    """One buffer of a queue."""

    address: int
    size_bytes: int
    free: bool = True
    free_id: int | None = None  # of the flag that `free_tensor` raised


class TPipe:
    """The library's state on one core."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self.location = machine, ""  # of the current call
        self.reset()

    def reset(self) -> None:
        self._used_bytes = 0
        self._rings: dict[Queue, deque[Slot]] = {}  # the next to hand out comes first
        self._filled: dict[Queue, deque[tuple[Slot, int]]] = {}  # each with the id of its flag
        self._taken: dict[str, set[int]] = defaultdict(set)  # the ids of each event

    def init_buffer(self, queue: Queue, count: int, size_bytes: int) -> None:
        size_bytes, start = round_up(size_bytes, BLOCK_BYTES), self._used_bytes
        if count < 1 or size_bytes < 1:
            raise Fault(self.location, f"init_buffer is asked for {count} buffers of {size_bytes} bytes")
        self._used_bytes += count * size_bytes
        if self._used_bytes > (room := self._machine.call.chip.vector.memories["UB"].size_bytes):
            raise Fault(self.location, f"overflow: the buffers take {self._used_bytes} bytes of UB, which has {room}")
        self._rings[queue] = deque(Slot(start + index * size_bytes, size_bytes) for index in range(count))
        self._filled[queue] = deque()

    def get_tensor(self, queue: Queue) -> int:
        return self._ring(queue)[0].address

    def alloc_tensor(self, queue: Queue) -> int:
        slots = self._ring(queue)
        if not (slot := next((slot for slot in slots if slot.free), None)):
            raise Fault(self.location, f"deadlock: alloc_tensor waits for a buffer, but all {len(slots)} are in use")
        slots.rotate(-1 - slots.index(slot))
        self._reclaim(queue, slot)
        slot.free = False
        return slot.address

    def enque_tensor(self, queue: Queue, address: int) -> None:
        slot, filled = self._slot(queue, address), self._filled[queue]
        if len(filled) == queue.depth:
            raise Fault(self.location, f"enque finds the queue full: its depth is {queue.depth}")
        filled.append((slot, self._set(EVENTS[queue.position][0])))

    def deque_tensor(self, queue: Queue) -> int:
        if not self._filled.get(queue):
            raise Fault(self.location, "deque finds the queue empty")
        slot, identifier = self._filled[queue].popleft()
        self._wait(EVENTS[queue.position][0], identifier)
        return slot.address

    def free_tensor(self, queue: Queue, address: int) -> None:
        slot = self._slot(queue, address)
        slot.free, slot.free_id = True, self._set(EVENTS[queue.position][1])

    def fetch_event_id(self, event: str) -> int:
        if not (free := set(range(EVENT_IDS)) - self._taken[event]):
            raise Fault(self.location, f"all {EVENT_IDS} ids of the event {event.upper()} are in use")
        return min(free)

    def alloc_event_id(self, event: str) -> int:
        self._taken[event].add(identifier := self.fetch_event_id(event))
        return identifier

    def release_event_id(self, event: str, identifier: int) -> None:
        self._taken[event].discard(identifier)

    def destroy(self) -> None:
        for queue, slots in self._rings.items():
            for slot in slots:
                self._reclaim(queue, slot)

    def _ring(self, queue: Queue) -> deque[Slot]:
        if queue not in self._rings:
            raise Fault(self.location, "this queue or buffer has had no init_buffer")
        return self._rings[queue]

    def _slot(self, queue: Queue, address: int) -> Slot:
        for slot in self._ring(queue):
            if 0 <= address - slot.address < slot.size_bytes and not slot.free:
                return slot
        raise Fault(self.location, "this tensor is not one that the queue has handed out, or it was freed")

    def _reclaim(self, queue: Queue, slot: Slot) -> None:
        if slot.free_id is not None:
            self._wait(EVENTS[queue.position][1], slot.free_id)
            slot.free_id = None

    def _set(self, event: str) -> int:
        self._machine.run(_set_flag(self.location, (), event, identifier := self.alloc_event_id(event)))
        return identifier

    def _wait(self, event: str, identifier: int) -> None:
        self._machine.run(_wait_flag(self.location, (), event, identifier))
        self.release_event_id(event, identifier)


_set_flag, _wait_flag = cache(LibrarySet), cache(LibraryWait)


def _call(lowering: Lowering, op: IrOp, method: str, *arguments: str) -> str:
    """Call a method of the core's `TPipe`, and give its result."""

    def run(machine: Machine, *values: Any) -> int | None:
        machine.tpipe = machine.tpipe or TPipe(machine)
        machine.tpipe.location = op.location
        return getattr(machine.tpipe, method)(*values)

    return lowering.invoke(run, *map(lowering.whole, arguments))


@lowers("ascendc.queue", "ascendc.tbuf", "ascendc.que_bind")
def _declare(lowering: Lowering, op: IrOp, operands: list[Any]) -> Queue | None:
    """None for one that is not modelled. Only its use is refused, as PyAsc declares an unused TQueBind for a TBuf."""
    position, *rest = (word.strip("<>") for word in op.words[1:])
    if op.name == "ascendc.tbuf" and MEMORIES.get(position) == "UB":
        return Queue(op.results[0], position)
    if op.name == "ascendc.queue" and position in EVENTS and rest != ["0"]:
        return Queue(op.results[0], position, int(rest[0]))
    return None


@lowers("ascendc.pipe", "ascendc.pipe.*", "ascendc.que_bind.*", "ascendc.tbuf.*")
def _method(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    def queue(operand: int) -> str:
        if operands[operand] is None:
            raise lowering.makers[op.values[operand]].unsupported()
        return lowering.name_of(operands[operand])

    call = partial(_call, lowering, op)
    match op.method, operands:
        case "init_queue" | "init_buffer", [_, _, *count, size_bytes]:
            call("init_buffer", queue(1), *(count or ["1"]), size_bytes)
            # The waits for freed buffers come before the barrier with which a TPipe ends.
            lowering.endings = {"TQue": partial(_call, method="destroy"), **lowering.endings}
        case "get_tensor" | "alloc_tensor" | "deque_tensor", _:
            return Tensor(Place("UB", element_type(op)), call(op.method, queue(0)))
        case "enque_tensor" | "free_tensor", [subject, tensor, *_] if not subject or subject.depth:
            call(op.method, queue(0), tensor.address)
        case "fetch_event_id" | "alloc_event_id", _:
            return call(op.method, repr(op.words[1]))
        case "release_event_id", [_, identifier]:  # the IR gives the event's name only where the id was made
            call(op.method, repr(lowering.makers[op.values[1]].words[1]), identifier)
        case "pipe" | "init", _:
            if operands:
                call("reset")
            lowering.issue(op, SetAtomic, Arguments(fixed=["", "add"]))
            for identifier in TPIPE_FLAGS:
                lowering.issue(op, SetFlag, Arguments(fields=[identifier], fixed=["m_mte1"]))
            lowering.endings["TPipe"] = _close
        case "destroy", _:
            call("destroy")
            _close(lowering, op)
            lowering.endings.pop("TPipe", None)  # until `init` builds it again
        case "reset", _:
            call("destroy")
            call("reset")
            lowering.issue(op, SetAtomic, Arguments(fixed=["", "add"]))
        case _:
            return NotImplemented
    return None


def _close(lowering: Lowering, op: IrOp) -> None:
    for identifier in TPIPE_FLAGS:
        lowering.issue(op, WaitFlag, Arguments(fields=[identifier], fixed=["m_mte1"]))
    lowering.issue(op, PipeBarrier, Arguments(fixed=["all"]))
