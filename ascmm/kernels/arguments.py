"""What a kernel is given: its compile options, its tensors and its tiling. Also the arithmetic on their sizes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import asc
from asc import GlobalTensor

from ascmm.hardware import BLOCK_BYTES
from ascmm.problems import Problem
from ascmm.records import Config
from ascmm.runtime.frontend import ASC_DTYPES, inlined
from ascmm.schemes import Scheme

FROM_PROBLEM = "scheme", "out_dtype", "layout", "element_bytes", "bias", "token_scale"


@dataclass(frozen=True)
class CompileOptions:
    """All that is fixed when a kernel is compiled. One binary serves every shape and tiling with the same options."""

    scheme: Scheme
    out_dtype: str
    layout: str
    x_layout: str
    element_bytes: int
    c0: int  # the elements of a data block, and so the width of a column group in NZ form
    bias: bool
    bias_in_table: bool
    bias_in_sums: bool  # the bias table takes no bf16. Such a bias starts the sums, as the product ones @ bias
    token_scale: bool
    fixpipe_scales: bool
    dequantises: bool  # vector cores scale the sums
    splits: bool  # vector cores add up the parts of K
    unit_flag: bool
    deep_x: bool  # a panel of x spans several of the weight
    # The steps of the pipeline that differ between kernels.
    scheduler: Any = None  # goes through a core's tiles, as `schedulers.block_scheduler` does
    copy_weight: Any = None  # fills a panel in L1, as `panels.copy_weight` does
    write_tile: Any = None  # takes finished sums from L0C, as `pipeline.write_to_y` does

    @classmethod
    def of(cls, problem: Problem, config: Config, **steps: Any) -> "CompileOptions":
        return cls(
            **{name: getattr(problem, name) for name in FROM_PROBLEM},
            # A single row lies the same way in both layouts, unless a batch gives it a pitch.
            x_layout="mk" if problem.m == problem.batch == 1 else problem.x_layout,
            c0=BLOCK_BYTES // problem.element_bytes,
            bias_in_table=problem.bias and problem.bias_dtype != "bf16",
            bias_in_sums=problem.bias and problem.bias_dtype == "bf16",
            fixpipe_scales=problem.scaled and not problem.scaled_by_vectors,
            dequantises=problem.scaled_by_vectors,
            splits=config.get("split_k", 1) > 1,
            unit_flag=bool(config["unit_flag"]),
            deep_x=bool(config.get("x_tile_k")),
            **steps,
        )

    @property
    def element(self) -> asc.DataType:
        return ASC_DTYPES[self.scheme.x]

    @property
    def sum(self) -> asc.DataType:
        return ASC_DTYPES[self.scheme.sums]

    @property
    def vectors_finish(self) -> bool:
        """Whether the sums go to vector cores, and not straight to y."""
        return self.dequantises or self.splits


class GlobalTensors(NamedTuple):
    """A kernel's tensors in global memory. It must not touch one that its problem lacks."""

    x: GlobalTensor
    weight: GlobalTensor
    y: GlobalTensor
    bias: GlobalTensor
    scale: GlobalTensor
    counts: GlobalTensor = None
    token_scale: GlobalTensor = None
    sum_ring: GlobalTensor = None
    weight_ring: GlobalTensor = None
    activations: GlobalTensor = None
    y_scale: GlobalTensor = None


def global_tensors(*pointers: asc.GlobalAddress) -> GlobalTensors:
    tensors = [GlobalTensor() for _ in pointers]
    for tensor, pointer in zip(tensors, pointers, strict=True):
        tensor.set_global_buffer(pointer)
    return GlobalTensors(*tensors)


class Args(NamedTuple):
    """A kernel's arguments. A number that it does not take keeps its default, which the compiler folds away.

    A condition on `options` is decided at compile time, and one on a number at run time.
    """

    options: CompileOptions
    gm: GlobalTensors
    m: int
    n: int
    k: int
    x_pitch: int  # from one stored line to the next. In NZ form, the rows of a column group
    weight_pitch: int
    weight_batch_stride: int  # from one product's weight to the next, in a batch or among experts
    groups: int
    cumulative: int
    tile_m: int
    tile_n: int
    tile_k: int
    base_k: int
    l1_stages: int
    l0_stages: int
    l0c_stages: int
    swizzle: int
    stagger: int
    x_slots: int  # with `keep_x`, the chunks of x that L1 holds
    row_trim: int  # with `keep_x`, tiles may be so many rows short of `tile_m`,
    column_trim: int  # and so many columns short of `tile_n`,
    wide_tiles: int  # except the first so many along N
    # Only where cube cores work alone.
    x_tile_k: int = 0
    batch: int = 1
    x_batch_stride: int = 0
    # Only with vector cores.
    split_k: int = 1
    shifts: int = 0  # 1 if the parts of K take turns at being a chunk longer
    scale_type: int = 0  # an index into `schemes.SCALES`
    sum_stages: int = 0
    sum_piece: int = 0
    weight_stages: int = 0
    weight_piece: int = 0
    gate_n: int = 0  # with SwiGLU, the width of the gate's tiles
    up_lead: int = 0  # a tile of the up columns starts so many columns early
    limit: float = 0


def ceil_div(value: int, divisor: int) -> int:
    """For positive values only: a kernel's `//` truncates, as C's does."""
    return (value + divisor - 1) // divisor


def padded(size: int) -> int:
    """Rounded up to whole fractals."""
    return ceil_div(size, 16) * 16


@inlined
def least(first: int, second: int) -> int:
    return first if first < second else second


def wide(value: int) -> int:
    """As int64, for an offset that may pass 2^31. A sum or a product takes the type of its first operand."""
    return asc.number(value, asc.int64)
