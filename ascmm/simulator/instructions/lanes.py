"""How a vector instruction walks over its operands in UB.

One repeat covers eight data blocks of the widest operand, whose elements are its lanes. An instruction takes either a
count of consecutive elements, or a mask of lanes, a number of repeats and each operand's strides.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ascmm.arithmetic import ceil_div
from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.architectures import VECTOR
from ascmm.simulator.faults import Fault, Unsupported
from ascmm.simulator.memory import NUMPY_DTYPES
from ascmm.simulator.reading.instruction import UINT8, UINT16, Instruction, within
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.running.core import Core
from ascmm.simulator.work import Compute

BLOCK_BITS = 8 * BLOCK_BYTES
REPEAT_BLOCKS = 8
INT32, UINT64 = 2**31 - 1, 2**64 - 1
FORMS = {"l0": "mask", "l1": "bits", "l2": "count"}  # by the end of an operation's name


class Walk(NamedTuple):
    """The data blocks of one operand, as `Core.read` takes them: by repeat, then within a repeat."""

    counts: tuple[int, int]
    strides: tuple[int, int]

    @property
    def extent(self) -> int:
        return 1 + sum((count - 1) * stride for count, stride in zip(self.counts, self.strides, strict=True))

    def blocks(self, start: int) -> list[list[int]]:
        (repeats, blocks), (repeat_stride, block_stride) = self
        return [[start + r * repeat_stride + b * block_stride for b in range(blocks)] for r in range(repeats)]


class Lanewise(Instruction):
    name: str  # as in the IR, without its form
    form: str  # a value of FORMS
    count: int = within(0, INT32)  # elements in all or, with a mask, in each repeat
    low_bits: int = within(0, UINT64)
    high_bits: int = within(0, UINT64)
    repeat_times: int = within(0, UINT8)
    dst_blk_stride: int = within(0, UINT16)
    src0_blk_stride: int = within(0, UINT16)
    src1_blk_stride: int = within(0, UINT8)
    dst_rep_stride: int = within(0, UINT8)
    src0_rep_stride: int = within(0, UINT8)
    src1_rep_stride: int = within(0, UINT8)

    routes: ClassVar = {("UB",) * operands for operands in (1, 2, 3)}
    cost = "unary"  # a key of `work.REPEAT_CYCLES`

    def __post_init__(self) -> None:
        self.title = self.name
        super().__post_init__()
        if self.form == "mask" and self.count > self.width:
            raise Fault(self.location, f"{self.name} has a mask of {self.count}, but a repeat has {self.width} lanes")

    @property
    def width(self) -> int:
        """The lanes of a repeat."""
        return REPEAT_BLOCKS * BLOCK_BITS // max(place.element_bits for place in self.places)

    @cached_property
    def lanes(self) -> np.ndarray | slice:
        """Those that take part. To this index, the count form is one long repeat."""
        if self.form != "bits":
            return slice(self.count)
        bits = self.high_bits << 64 | self.low_bits
        return np.flatnonzero([bits >> lane & 1 for lane in range(self.width)])

    @cached_property
    def reach(self) -> int:
        """One more than the last lane that takes part; 0 if the instruction does nothing."""
        if self.form != "count" and not self.repeat_times:
            return 0
        return self.count if isinstance(self.lanes, slice) else int(self.lanes.max(initial=-1)) + 1

    @cached_property
    def walks(self) -> list[Walk]:
        """Of each operand."""
        sizes = [ceil_div(self.reach * place.element_bits, BLOCK_BITS) for place in self.places]
        if self.form == "count":
            return [Walk((1, blocks), (blocks, 1)) for blocks in sizes]
        block_strides = self.dst_blk_stride, self.src0_blk_stride, self.src1_blk_stride
        strides = zip((self.dst_rep_stride, self.src0_rep_stride, self.src1_rep_stride), block_strides, strict=True)
        return [Walk((self.repeat_times, blocks), pair) for blocks, pair in zip(sizes, strides, strict=False)]

    def describe(self) -> Compute:
        if self.form != "count":
            return Compute(VECTOR, self.cost, self.repeat_times)
        return Compute(VECTOR, self.cost, ceil_div(self.count, self.width), ragged=self.count % self.width > 0)

    def load(self, operand: int, blocks: np.ndarray) -> np.ndarray:
        """The lanes of an operand's data blocks, one row for each repeat."""
        return _unpack(blocks, self.places[operand].dtype)[:, self.lanes]

    def save(self, blocks: np.ndarray, values: Any) -> None:
        """Put values into the destination's lanes. The other lanes keep their contents."""
        dtype = self.places[0].dtype
        rows = _unpack(blocks, dtype)
        rows[:, self.lanes] = values
        if dtype == "int4":
            rows = rows[:, ::2] & 15 | rows[:, 1::2] << 4
        blocks[...] = rows.view(np.uint8).reshape(blocks.shape)


class Elementwise(Lanewise):
    """Each lane of the destination follows from the same lane of the sources."""

    reads_destination = False
    accumulates = False  # whether a repeat may read, as its second source, what an earlier one wrote

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.places) == 3 and (stride := max(self.dst_blk_stride, self.src0_blk_stride)) > UINT8:
            raise Fault(self.location, f"{self.name} has a block stride of {stride}; the field holds 0 to {UINT8}")
        if self.form != "count" and self.reach and self.walks[0].counts[1] > 1 and not self.dst_blk_stride:
            raise Fault(self.location, f"{self.name} writes several data blocks of a repeat to the same place")

    def apply(self, *operands: Any) -> Any:
        """The results, from the destination if it is read, then the sources, then the scalars."""
        raise NotImplementedError

    @cached_property
    def rewrites(self) -> bool:
        """Whether several repeats write the same data block, so that their order matters."""
        blocks = [block for repeat in self.walks[0].blocks(0) for block in repeat]
        return len(set(blocks)) < len(blocks)

    def execute(self, core: Core, *addresses: int) -> None:
        if not self.reach:
            return
        target = core.write(self, addresses, *self.walks[0])
        sources = [(0, target)] if self.reads_destination else []
        if sources and self.rewrites:
            raise Fault(self.location, f"overlap: a repeat of {self.name} reads what an earlier one writes")
        in_turn = self.rewrites
        for operand, walk in enumerate(self.walks[1:], start=1):
            distance = (addresses[operand] - addresses[0]) // BLOCK_BYTES
            shared = -walk.extent < distance < self.walks[0].extent
            if shared:
                shared, spoilt, reason = _overlap(self, operand, distance)
                core.spoil(spoilt << addresses[0] // BLOCK_BYTES, Fault(self.location, f"overlap: {reason}"))
            in_turn |= shared and self.accumulates
            # Where a source is also the destination, the write has already been checked against earlier instructions.
            sources.append((operand, core.read(self, operand, addresses, *walk, {VECTOR} if shared else ())))
        if core.computes:
            for part in [slice(r, r + 1) for r in range(len(target))] if in_turn else [slice(None)]:
                values = [self.load(operand, blocks[part]) for operand, blocks in sources]
                self.save(target[part], self.apply(*values, *addresses[len(self.places) :]))


@lru_cache(maxsize=1024)
def _overlap(by: Elementwise, operand: int, distance: int) -> tuple[bool, int, str]:
    """Whether a source, `distance` data blocks after the destination, shares any with it.

    Within a repeat the two must coincide or be disjoint, and no repeat may read what an earlier one writes. If not, the
    chip still runs, but some results are left to chance. Also returns a bit for each of their data blocks, and why.
    """
    written, spoilt, reason = set[int](), set[int](), ""
    targets, sources = _blocks_by_repeat(by, 0, 0), _blocks_by_repeat(by, operand, distance)
    widens = by.places[0].element_bits > by.places[operand].element_bits
    for target, source in zip(targets, sources, strict=True):
        in_place = target == source[: len(target)] and not widens
        for index, block in enumerate(source):
            if block in target and not in_place:
                reason = reason or f"a source of {by.name} partly covers its destination"
            elif block in written and not (operand == 2 and by.accumulates):
                reason = reason or f"a repeat of {by.name} reads what an earlier one writes"
            else:
                continue
            first, end = index * len(target) // len(source), ceil_div((index + 1) * len(target), len(source))
            spoilt.update(target[first:end])
        written.update(target)
    return any(not written.isdisjoint(source) for source in sources), sum(1 << block for block in spoilt), reason


def _blocks_by_repeat(by: Lanewise, operand: int, start: int) -> list[list[int]]:
    rows = by.walks[operand].blocks(start)
    if by.form != "count":
        return rows
    step = by.width * by.places[operand].element_bits // BLOCK_BITS
    return [rows[0][first : first + step] for first in range(0, len(rows[0]), step)]


def _unpack(blocks: np.ndarray, dtype: str) -> np.ndarray:
    rows = np.ascontiguousarray(blocks).reshape(len(blocks), -1)
    if dtype != "int4":
        return rows.view(NUMPY_DTYPES[dtype])
    pairs = rows.view(np.int8)
    return np.stack([pairs << 4 >> 4, pairs >> 4], axis=-1).reshape(len(rows), -1)


def forms(*names: str) -> tuple[str, ...]:
    """The IR's names for these operations."""
    return tuple(f"ascendc.{name}_{suffix}" for name in names for suffix in FORMS)


def name_and_form(op: IrOp, sets_mask: bool = False) -> tuple[str, str]:
    """With `sets_mask`, the forms that take a mask have a switch that must not tell them to ignore it."""
    name, _, suffix = op.method.rpartition("_")
    if sets_mask and FORMS[suffix] != "count" and "isSetMask" not in op.text:
        raise Unsupported(f"{name} with is_set_mask=False ({op.location})")
    return name, FORMS[suffix]


def lane_fields(form: str, operands: Sequence[Any]) -> list[str]:
    """The fields of `Lanewise`, from a count, or from a mask, the repeats and a struct of strides."""
    if form == "count":
        (count,) = operands
        return [count, *"0" * 9]
    *mask, repeats, strides = operands
    half = len(strides) // 2  # the block strides come first
    absent = ["0"] * (3 - half)
    mask = [*mask, "0", "0"] if form == "mask" else ["0", *mask]
    return [*mask, unsigned(repeats), *strides[:half], *absent, *strides[half:], *absent]


def unsigned(value: str) -> str:
    """The IR holds some fields as int8 that the chip reads as uint8."""
    return str(int(value) + 256) if value.startswith("-") and int(value) >= -128 else value
