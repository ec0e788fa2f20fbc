"""What a kernel is given: its compile options, its tiling and its tensors. Also the arithmetic on their sizes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import asc
from asc import GlobalTensor

from ascmm.hardware import BLOCK_BYTES
from ascmm.runtime.frontend import ASC_DTYPES, inlined
from ascmm.schemes import Scheme


@dataclass(frozen=True)
class CompileOptions:
    """All that is fixed when a kernel is compiled. One binary serves every shape and tiling with the same options."""

    scheme: Scheme
    out_dtype: str
    layout: str
    bias: bool
    token_scale: bool = False
    x_layout: str = "mk"
    unit_flag: bool = False
    deep_x: bool = False  # a panel of x spans several of the weight
    dequantises: bool = False  # vector cores scale the sums
    splits: bool = False  # vector cores add up the parts of K
    # The steps of the pipeline that differ between kernels.
    scheduler: Any = None  # a `BlockScheduler`
    copy_weight: Any = None  # fills a panel in L1, as `panels.copy_weight` does
    write_tile: Any = None  # takes finished sums from L0C, as `pipeline.write_to_y` does

    @property
    def element(self) -> asc.DataType:
        return ASC_DTYPES[self.scheme.x]

    @property
    def sum(self) -> asc.DataType:
        return ASC_DTYPES[self.scheme.sums]

    @property
    def element_bytes(self) -> int:
        return self.element.sizeof()

    @property
    def c0(self) -> int:
        """The elements of a data block, and so the width of a column group in NZ form."""
        return BLOCK_BYTES // self.element_bytes

    @property
    def fractal(self) -> int:
        return 16 * self.c0

    @property
    def weight_along_k(self) -> bool:
        """Whether the weight's rows run along K, as the cube wants them."""
        return self.layout in ("nk", "nz")

    @property
    def bias_in_table(self) -> bool:
        return self.bias and self.scheme.bias != "bf16"

    @property
    def bias_in_sums(self) -> bool:
        """The bias table takes no bf16. Such a bias starts the sums, as the product ones @ bias."""
        return self.bias and not self.bias_in_table

    @property
    def l0c_needs_flags(self) -> bool:
        return not self.unit_flag

    @property
    def vectors_finish(self) -> bool:
        """Whether the sums go to vector cores, and not straight to y."""
        return self.dequantises or self.splits

    @property
    def fixpipe_scales(self) -> bool:
        return bool(self.scheme.scales) and not self.dequantises


class Tiling(NamedTuple):
    """A kernel's numeric arguments. One that it does not take keeps its default, which the compiler folds away."""

    m: int
    n: int
    k: int
    tile_m: int
    tile_n: int
    tile_k: int
    base_k: int
    l1_stages: int
    l0_stages: int
    l0c_stages: int
    swizzle: int
    stagger: int
    x_slots: int = 0  # with `keep_x`, the chunks of x that L1 holds
    row_trim: int = 0  # with `keep_x`, tiles may be so many rows short of `tile_m`,
    column_trim: int = 0  # and so many columns short of `tile_n`,
    wide_tiles: int = 0  # except the first so many along N
    split_k: int = 1
    x_tile_k: int = 0
    # Of a grouped matmul.
    groups: int = 1
    cumulative: int = 0
    # Of a batched matmul.
    batch: int = 1
    x_batch_stride: int = 0
    x_pitch: int = 0
    weight_batch_stride: int = 0
    weight_pitch: int = 0
    # Of the vector cores.
    scale_type: int = 0  # an index into `schemes.SCALES`
    sum_stages: int = 0
    sum_piece: int = 0
    weight_stages: int = 0
    weight_piece: int = 0
    # Of SwiGLU.
    gate_n: int = 0  # the width of the gate's tiles
    up_lead: int = 0  # a tile of the up columns starts so many columns early
    limit: float = 0


class GlobalTensors(NamedTuple):
    """A kernel's tensors in global memory. It must not touch one that its problem lacks."""

    x: GlobalTensor
    weight: GlobalTensor
    y: GlobalTensor
    bias: GlobalTensor = None
    scale: GlobalTensor = None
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
