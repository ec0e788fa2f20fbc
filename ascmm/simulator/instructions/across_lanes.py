"""Vector instructions that move values between lanes: broadcasts, gathers, transposes and reductions."""

from typing import Any, ClassVar

import numpy as np

from ascmm.arithmetic import ceil_div, round_up
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS
from ascmm.hardware.architectures import VECTOR, CoreKind
from ascmm.simulator.faults import Fault
from ascmm.simulator.instructions.lanes import REPEAT_BLOCKS, Lanewise, Walk, forms, lane_fields, name_and_form
from ascmm.simulator.memory import FLOATS, INTEGERS, MOVABLE, NUMPY_DTYPES
from ascmm.simulator.reading.instruction import UINT8, UINT16, Arguments, Instruction, within
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.running.core import Core
from ascmm.simulator.work import Compute


class Brcb(Instruction):
    """Each repeat takes the next eight values, and fills one data block with each."""

    ir_names = ("ascendc.brcb_l0",)
    routes: ClassVar = {("UB", "UB")}
    dtypes = MOVABLE
    repeat_times: int = within(0, UINT8)
    dst_blk_stride: int = within(1, UINT16)
    dst_rep_stride: int = within(0, UINT16)

    def describe(self) -> Compute:
        return Compute(VECTOR, "unary", self.repeat_times)

    def execute(self, core: Core, *addresses: int) -> None:
        if count := self.repeat_times * REPEAT_BLOCKS:
            walk = Walk((self.repeat_times, REPEAT_BLOCKS), (self.dst_rep_stride, self.dst_blk_stride))
            blocks = ceil_div(count * self.places[1].element_bytes, BLOCK_BYTES)
            _require_apart(self, addresses[0], walk, addresses[1] // BLOCK_BYTES + np.arange(blocks))
            values = core.values(self, 1, addresses, blocks)[:count]
            core.write(self, addresses, *walk).view(values.dtype)[...] = values.reshape(*walk.counts, 1)


class Gather(Lanewise):
    """Each lane takes the element that lies so many bytes into the source. The offsets are consecutive."""

    ir_names = forms("gather")
    cost = "gather"
    dst_rep_stride: int = within(0, UINT16)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        (name, form), (target, source, offsets, base, *walk) = name_and_form(op), operands
        if form != "count":
            walk = [*walk[:-1], ["1", walk[-1]]]
        return Arguments([target, source, offsets], lane_fields(form, walk), [name, form], [base])

    def check(self, kind: CoreKind) -> None:
        self.require_dtype(kind, self.places[:2], MOVABLE)

    @property
    def width(self) -> int:
        return REPEAT_BLOCKS * BLOCK_BYTES // self.places[0].element_bytes

    def execute(self, core: Core, *addresses: int) -> None:
        if not self.reach:
            return
        place, walk = self.places[0], self.walks[0]
        offset_strides = self.width * self.places[2].element_bytes // BLOCK_BYTES, 1
        offsets = self.load(2, core.read(self, 2, addresses, self.walks[2].counts, offset_strides))
        if not core.computes:  # then the offsets are not known, nor is what they read
            core.write(self, addresses, *walk)
            return
        offsets = offsets.astype(np.int64) + addresses[3]
        if (offsets % place.element_bytes).any():
            raise Fault(self.location, f"gather's offsets are in bytes, and one does not start an {place.dtype}")
        _require_apart(self, addresses[0], walk, (addresses[1] + offsets) // BLOCK_BYTES)
        first, last = int(offsets.min()) // BLOCK_BYTES, int(offsets.max()) // BLOCK_BYTES
        source = core.values(self, 1, (0, addresses[1] + first * BLOCK_BYTES), last - first + 1)
        values = source[(offsets - first * BLOCK_BYTES) // place.element_bytes]
        self.save(core.write(self, addresses, *walk), values)


class Transpose(Instruction):
    """Of 16 x 16 elements, in place or not."""

    ir_names = ("ascendc.transpose",)
    routes: ClassVar = {("UB", "UB")}
    dtypes = "fp16", "int16", "uint16"

    def describe(self) -> Compute:
        return Compute(VECTOR, "unary", FRACTAL_ROWS // REPEAT_BLOCKS)

    def execute(self, core: Core, *addresses: int) -> None:
        walk = Walk((1, FRACTAL_ROWS), (0, 1))
        source = target = core.write(self, addresses, *walk)
        if addresses[0] != addresses[1]:
            _require_apart(self, addresses[0], walk, addresses[1] // BLOCK_BYTES + np.arange(FRACTAL_ROWS))
            source = core.read(self, 1, addresses, *walk)
        dtype = NUMPY_DTYPES[self.places[0].dtype]
        target[0].view(dtype)[...] = source[0].view(dtype).T.copy()


def _require_apart(by: Instruction, address: int, walk: Walk, source_blocks: np.ndarray) -> None:
    start = address // BLOCK_BYTES
    near = source_blocks[(source_blocks >= start) & (source_blocks < start + walk.extent)]
    if near.size and np.isin(near, walk.blocks(start)).any():
        raise Fault(by.location, f"overlap: {by.title} writes over its source")


# Each fold, and the value that a lane outside the mask counts as.
FOLDS: dict[str, Any] = {"sum": (np.add, 0), "max": (np.maximum, -np.inf), "min": (np.minimum, np.inf)}
VALUE_INDEX, INDEX_VALUE, ONLY_VALUE, ONLY_INDEX = range(4)  # ReduceOrder


class Reduction(Lanewise):
    def check(self, kind: CoreKind) -> None:
        self.require_dtype(kind, self.places, FLOATS, INTEGERS if self.form == "count" else ())

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cost = "reduce" if self.name.startswith(("whole", "reduce")) else "unary"
        self.fold = FOLDS[self.name.rpartition("_")[2]]

    def groups(self, core: Core, addresses: tuple[int, ...], size: int) -> np.ndarray:
        """The source in groups of `size` lanes, for each repeat."""
        values = self.load(1, core.read(self, 1, addresses, *self.walks[1]))
        absent = self.fold[1] if values.dtype.kind == "f" or not self.fold[1] else values.flat[0]
        lanes = np.full((len(values), round_up(self.reach, self.width)), absent, values.dtype)
        lanes[:, self.lanes] = values
        return lanes.reshape(len(values), -1, size)

    def tree(self, groups: np.ndarray) -> np.ndarray:
        """The chip folds neighbours, then neighbouring results, which decides how a sum rounds."""
        while groups.shape[-1] > 1:
            groups = self.fold[0](groups[..., ::2], groups[..., 1::2])
        return groups[..., 0]

    def results(self, core: Core, address: int, count: int, alignment: int) -> np.ndarray:
        """So many elements of the destination, which need not start a data block, and may lie over the source."""
        if address % alignment:
            raise Fault(self.location, f"address {address} in UB is not a multiple of {alignment}")
        dtype, skipped = NUMPY_DTYPES[self.places[0].dtype], address % BLOCK_BYTES
        blocks = ceil_div(skipped + count * dtype.itemsize, BLOCK_BYTES)
        # Races are tracked by data block, but reductions in a row may each fill their own part of one.
        data = core.write(self, [address - skipped], (blocks,), (1,), {VECTOR})
        return data.reshape(-1)[skipped:].view(dtype)[:count]


class ReduceRepeats(Reduction):
    """The results of one repeat are the unit of `dst_rep_stride`."""

    ir_names = forms("pair_reduce_sum", *(f"{scope}_reduce_{fold}" for scope in ("whole", "block") for fold in FOLDS))
    dst_rep_stride: int = within(0, UINT16)
    src0_rep_stride: int = within(0, UINT16)
    order: int = within(VALUE_INDEX, ONLY_INDEX)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        name, form = name_and_form(op, sets_mask=not op.method.startswith("block"))
        *walk, dst_rep_stride, src_blk_stride, src_rep_stride = operands[2:]
        if not name.startswith("whole"):  # these take the repeats before the mask
            walk = [*walk[1:], walk[0]]
        fields = lane_fields(form, [*walk, ["1", src_blk_stride, dst_rep_stride, src_rep_stride]])
        return Arguments(operands[:2], [*fields, op.attribute("order") or str(ONLY_VALUE)], [name, form])

    def execute(self, core: Core, *addresses: int) -> None:
        if not self.reach:
            return
        size = {"pair": 2, "block": self.width // REPEAT_BLOCKS, "whole": self.width}[self.name.partition("_")[0]]
        groups = self.groups(core, addresses, size)
        rows = self._ordered(groups, self.tree(groups))
        unit = rows.shape[1]
        # A group with no lane leaves its result as it was.
        wanted = np.unique(np.arange(self.width)[self.lanes] // size) if size < self.width else np.arange(unit)
        positions = np.arange(len(rows))[:, None] * self.dst_rep_stride * unit + wanted
        alignment = min(unit * rows.itemsize, BLOCK_BYTES)
        self.results(core, addresses[0], int(positions.max()) + 1, alignment)[positions] = rows[:, wanted]

    def _ordered(self, groups: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The values, with or without the first lane that holds each. Its number is stored as an integer."""
        if self.order == ONLY_VALUE:
            return values
        lanes = (groups == values[..., None]).argmax(axis=-1)
        if self.order == ONLY_INDEX:
            return lanes.astype(np.uint32).view(values.dtype)
        indices = lanes.astype(f"u{values.itemsize}").view(values.dtype)
        return np.hstack([values, indices] if self.order == VALUE_INDEX else [indices, values])


class ReduceAll(Reduction):
    """The count form of ReduceSum, ReduceMax and ReduceMin, without the index. The third tensor is scratch space."""

    ir_names = tuple(f"ascendc.reduce_{fold}_l2" for fold in FOLDS)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments | None:
        (name, form), (count, *with_index) = name_and_form(op), operands[3:]
        if with_index not in ([], ["0"]):
            return None
        return Arguments(operands[:3], lane_fields(form, [count]), [name, form])

    def execute(self, core: Core, *addresses: int) -> None:
        if self.reach:
            by_repeat = self.tree(self.groups(core, addresses, self.width))[0]
            # On the 910B, max and min keep a value and an index for each repeat there.
            if not self.name.endswith("sum") and "more types" not in core.kind.features:
                self.results(core, addresses[2], 2 * len(by_repeat), BLOCK_BYTES)[...] = np.nan
            self.results(core, addresses[0], 1, by_repeat.itemsize)[0] = self.fold[0].accumulate(by_repeat)[-1]
