"""TPipe, TQue and TBuf: CANN's library that hands out UB and event ids, and sets and waits for the flags.

The IR shows only the calls, so this follows the library's headers. Its flags are checked and timed like any others.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from ascmm.arithmetic import round_up
from ascmm.hardware import BLOCK_BYTES
from ascmm.simulator.call import Machine
from ascmm.simulator.faults import Fault
from ascmm.simulator.instructions.control import PipeBarrier, SetAtomic, SetFlag, WaitFlag
from ascmm.simulator.memory import Place
from ascmm.simulator.reading.instruction import Arguments, Invoke, Tensor, within
from ascmm.simulator.reading.ir import IrOp, element_type
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.reading.values import MEMORIES

EVENT_IDS = 8
# For each position of a queue: the event that says a buffer is filled, and the one that says it is free again.
EVENTS = {"vecin": ("mte2_v", "v_mte2"), "vecout": ("v_mte3", "mte3_v"), "veccalc": ("mte2_mte3", "mte3_mte2")}
TPIPE_FLAGS = ("0", "1", "2")  # of M_MTE1: a TPipe raises them when it is built, and waits for them at its end


@dataclass(eq=False)
class LibrarySet(SetFlag):
    by_library = True
    event_id: int = within(0, EVENT_IDS - 1)  # the library may use the ids that CANN reserves


@dataclass(eq=False)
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


@dataclass
class SlotRing:
    slots: deque[Slot]  # the next to hand out comes first
    filled: deque[tuple[Slot, int]] = field(default_factory=deque)  # each with the id of its flag


class TPipe:
    """The library's state on one core. A method that stands for a call takes the call's location first."""

    def __init__(self, machine: Machine) -> None:
        self.returned: int | None = None  # by the latest call
        self._machine: Any = machine
        self._used_bytes = 0
        self._rings: dict[Queue, SlotRing] = {}
        self._taken: dict[str, set[int]] = defaultdict(set)

    def init_buffer(self, location: str, queue: Queue, count: int, size_bytes: int) -> None:
        size_bytes, start = round_up(size_bytes, BLOCK_BYTES), self._used_bytes
        if count < 1 or size_bytes < 1:
            raise Fault(location, f"init_buffer is asked for {count} buffers of {size_bytes} bytes")
        self._used_bytes += count * size_bytes
        if self._used_bytes > (room := self._machine.call.chip.vector.memories["UB"].size_bytes):
            raise Fault(location, f"overflow: the buffers take {self._used_bytes} bytes of UB, which has {room}")
        self._rings[queue] = SlotRing(deque(Slot(start + index * size_bytes, size_bytes) for index in range(count)))

    def get_tensor(self, location: str, queue: Queue) -> int:
        return self._ring(location, queue).slots[0].address

    def alloc_tensor(self, location: str, queue: Queue) -> int:
        slots = self._ring(location, queue).slots
        if not any(slot.free for slot in slots):
            raise Fault(location, f"deadlock: alloc_tensor waits for a buffer, but all {len(slots)} are in use")
        while not slots[0].free:
            slots.rotate(-1)
        slot = slots[0]
        slots.rotate(-1)
        self._reclaim(location, queue, slot)
        slot.free = False
        return slot.address

    def enque_tensor(self, location: str, queue: Queue, address: int) -> None:
        slot, filled = self._slot(location, queue, address), self._rings[queue].filled
        if len(filled) == queue.depth:
            raise Fault(location, f"enque finds the queue full: its depth is {queue.depth}")
        filled.append((slot, self._set(location, EVENTS[queue.position][0])))

    def deque_tensor(self, location: str, queue: Queue) -> int:
        if not (filled := self._ring(location, queue).filled):
            raise Fault(location, "deque finds the queue empty")
        slot, identifier = filled.popleft()
        self._wait(location, EVENTS[queue.position][0], identifier)
        return slot.address

    def free_tensor(self, location: str, queue: Queue, address: int) -> None:
        slot = self._slot(location, queue, address)
        slot.free, slot.free_id = True, self._set(location, EVENTS[queue.position][1])

    def fetch_event_id(self, location: str, event: str) -> int:
        if not (free := set(range(EVENT_IDS)) - self._taken[event]):
            raise Fault(location, f"all {EVENT_IDS} ids of the event {event.upper()} are in use")
        return min(free)

    def alloc_event_id(self, location: str, event: str) -> int:
        self._taken[event].add(identifier := self.fetch_event_id(location, event))
        return identifier

    def release_event_id(self, location: str, event: str, identifier: int) -> None:
        self._taken[event].discard(identifier)

    def destroy(self, location: str) -> None:
        for queue, ring in self._rings.items():
            for slot in ring.slots:
                self._reclaim(location, queue, slot)

    def reset(self, location: str) -> None:
        """Forget all buffers and event ids."""
        self._used_bytes = 0
        self._rings.clear()
        self._taken.clear()

    def _ring(self, location: str, queue: Queue) -> SlotRing:
        if queue not in self._rings:
            raise Fault(location, "this queue or buffer has had no init_buffer")
        return self._rings[queue]

    def _slot(self, location: str, queue: Queue, address: int) -> Slot:
        for slot in self._ring(location, queue).slots:
            if 0 <= address - slot.address < slot.size_bytes and not slot.free:
                return slot
        raise Fault(location, "this tensor is not one that the queue has handed out, or it was freed")

    def _reclaim(self, location: str, queue: Queue, slot: Slot) -> None:
        if slot.free_id is not None:
            self._wait(location, EVENTS[queue.position][1], slot.free_id)
            slot.free_id = None

    def _set(self, location: str, event: str) -> int:
        identifier = self.alloc_event_id(location, event)
        self._machine.run(_flag(LibrarySet, location, event, identifier))
        return identifier

    def _wait(self, location: str, event: str, identifier: int) -> None:
        self._machine.run(_flag(LibraryWait, location, event, identifier))
        self.release_event_id(location, event, identifier)


@cache
def _flag(kind: type[SetFlag], location: str, event: str, identifier: int) -> SetFlag:
    return kind(location, (), event, identifier)


def _run(method: Callable[..., int | None], location: str, subject: Any, machine: Machine, *arguments: int) -> None:
    machine.tpipe = machine.tpipe or TPipe(machine)
    machine.tpipe.returned = method(machine.tpipe, location, *subject, *arguments)


def _call(lowering: Lowering, op: IrOp, method: Callable[..., Any], subject: list[Any], *arguments: str) -> str:
    """Call a method of the core's `TPipe`, and give its result."""
    lowering.add(Invoke(partial(_run, method, op.location, subject), [lowering.whole(each) for each in arguments]))
    return lowering.assign("machine.tpipe.returned")


@lowers("ascendc.queue", "ascendc.tbuf", "ascendc.que_bind")
def _declare(lowering: Lowering, op: IrOp, operands: list[Any]) -> Queue | None:
    """None for one that is not modelled. Only its use is refused, as PyAsc declares an unused TQueBind for a TBuf."""
    position, *rest = (word.strip("<>") for word in op.words[1:])
    if op.name == "ascendc.tbuf" and MEMORIES.get(position) == "UB":
        return Queue(op.results[0], position)
    if op.name == "ascendc.queue" and position in EVENTS and rest != ["0"]:
        return Queue(op.results[0], position, int(rest[0]))
    return None


def _queue(lowering: Lowering, op: IrOp, operand: int) -> Queue:
    if (queue := lowering.values[op.values[operand]]) is None:
        raise lowering.makers[op.values[operand]].unsupported()
    return queue


@lowers("ascendc.pipe.init_queue", "ascendc.pipe.init_buffer")
def _init_buffer(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    *count, size_bytes = operands[2:]
    _call(lowering, op, TPipe.init_buffer, [_queue(lowering, op, 1)], *(count or ["1"]), size_bytes)
    # The waits for freed buffers come before the barrier with which a TPipe ends.
    lowering.endings = {"TQue": _destroy, **lowering.endings}


def _destroy(lowering: Lowering, function: IrOp) -> None:
    _call(lowering, function, TPipe.destroy, [])


@lowers("ascendc.tbuf.get_tensor", "ascendc.que_bind.alloc_tensor", "ascendc.que_bind.deque_tensor")
def _take(lowering: Lowering, op: IrOp, operands: list[Any]) -> Tensor:
    address = _call(lowering, op, getattr(TPipe, op.name.rpartition(".")[2]), [_queue(lowering, op, 0)])
    return Tensor(Place("UB", element_type(op)), address)


@lowers("ascendc.que_bind.enque_tensor", "ascendc.que_bind.free_tensor")
def _give(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    queue, tensor = _queue(lowering, op, 0), operands[1]
    if not queue.depth:
        raise op.unsupported()
    _call(lowering, op, getattr(TPipe, op.name.rpartition(".")[2]), [queue], tensor.address)


@lowers("ascendc.pipe.fetch_event_id", "ascendc.pipe.alloc_event_id")
def _event_id(lowering: Lowering, op: IrOp, operands: list[Any]) -> str:
    return _call(lowering, op, getattr(TPipe, op.name.rpartition(".")[2]), [op.words[1]])


@lowers("ascendc.pipe.release_event_id")
def _release_event_id(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    """The IR gives the event only as a number here, so it is taken from where the id was made."""
    _call(lowering, op, TPipe.release_event_id, [lowering.makers[op.values[1]].words[1]], operands[1])


@lowers("ascendc.pipe", "ascendc.pipe.init")
def _open(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    if operands:
        _call(lowering, op, TPipe.reset, [])
    lowering.issue(op, SetAtomic, Arguments(fixed=["", "add"]))
    for identifier in TPIPE_FLAGS:
        lowering.issue(op, SetFlag, Arguments(fields=[identifier], fixed=["m_mte1"]))
    lowering.endings["TPipe"] = _close


def _close(lowering: Lowering, op: IrOp) -> None:
    for identifier in TPIPE_FLAGS:
        lowering.issue(op, WaitFlag, Arguments(fields=[identifier], fixed=["m_mte1"]))
    lowering.issue(op, PipeBarrier, Arguments(fixed=["all"]))


@lowers("ascendc.pipe.destroy")
def _destroy_early(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    _destroy(lowering, op)
    _close(lowering, op)
    lowering.endings.pop("TPipe", None)  # until `init` builds it again


@lowers("ascendc.pipe.reset")
def _reset(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    _destroy(lowering, op)
    _call(lowering, op, TPipe.reset, [])
    lowering.issue(op, SetAtomic, Arguments(fixed=["", "add"]))
