"""Sums, maxima and minima: of each pair of lanes, each data block, each repeat, or all elements."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ascmm.arithmetic import ceil_div, round_up
from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.architectures import VECTOR
from ascmm.simulator.faults import Fault
from ascmm.simulator.instructions.lanes import (
    FLOATS,
    REPEAT_BLOCKS,
    UINT16,
    Lanewise,
    forms,
    lane_fields,
    name_and_form,
    require_dtype,
    require_own_mask,
)
from ascmm.simulator.memory import NUMPY_DTYPES
from ascmm.simulator.reading.instruction import Arguments, within
from ascmm.simulator.reading.ir import IrOp
from ascmm.simulator.running.core import Core
from ascmm.simulator.work import Compute

# Each with what stands in for a lane that takes no part.
FOLDS: dict[str, tuple[np.ufunc, float]] = {
    "sum": (np.add, 0),
    "max": (np.maximum, -np.inf),
    "min": (np.minimum, np.inf),
}
VALUE_INDEX, INDEX_VALUE, ONLY_VALUE, ONLY_INDEX = range(4)  # ReduceOrder


@dataclass(frozen=True)
class Reduction(Lanewise):
    def __post_init__(self) -> None:
        super().__post_init__()
        require_dtype(self, self.places, FLOATS)

    def describe(self) -> Compute:
        return self.compute_work("reduce" if self.name.startswith(("whole", "reduce")) else "unary")

    @property
    def fold(self) -> tuple[np.ufunc, float]:
        return FOLDS[self.name.rpartition("_")[2]]

    def groups(self, core: Core, addresses: tuple[int, ...], size: int) -> np.ndarray:
        """The source in groups of `size` lanes, for each repeat."""
        values = self.load(1, core.read(self, 1, addresses, *self.walk(1)))
        lanes = np.full((len(values), round_up(self.reach, self.width)), self.fold[1], values.dtype)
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


@dataclass(frozen=True)
class ReduceRepeats(Reduction):
    """The results of one repeat are the unit of `dst_rep_stride`."""

    ir_names = forms("pair_reduce_sum", *(f"{scope}_reduce_{fold}" for scope in ("whole", "block") for fold in FOLDS))
    dst_rep_stride: int = within(0, UINT16)
    src0_rep_stride: int = within(0, UINT16)
    order: int = within(VALUE_INDEX, ONLY_INDEX)

    @classmethod
    def decode(cls, op: IrOp, operands: list[Any]) -> Arguments:
        name, form = name_and_form(op)
        *walk, dst_rep_stride, src_blk_stride, src_rep_stride = operands[2:]
        if not name.startswith("block"):
            require_own_mask(op)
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


@dataclass(frozen=True)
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
            if not self.name.endswith("sum"):  # the others keep a value and an index for each repeat there
                self.results(core, addresses[2], 2 * len(by_repeat), BLOCK_BYTES)[...] = np.nan
            self.results(core, addresses[0], 1, by_repeat.itemsize)[0] = self.fold[0].accumulate(by_repeat)[-1]
