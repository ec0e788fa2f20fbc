"""The sizes of a problem's products, and the limits of L0 and L1 that every cube kernel meets."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

from ascmm.arithmetic import Number, ceil_div, largest_within, least, most, round_up, where
from ascmm.experts import skewed_counts
from ascmm.hardware import BLOCK_BYTES, FRACTAL_ROWS, Chip
from ascmm.problems import Problem
from ascmm.search_spaces.description import Rule

DEPTHS = (16, 32, 64, 128, 256, 512)
SUM_BYTES = 4


@lru_cache(maxsize=256)
def product_heights(problem: Problem) -> Counter[int]:
    """How many products have so many rows: the experts as they are timed, or the members of a batch."""
    if problem.groups > 1:
        return Counter(filter(None, skewed_counts(problem.live_rows, problem.groups)))
    return Counter({problem.m: problem.batch})


def tallest(problem: Problem) -> int:
    return max(product_heights(problem))


def row_tiles(problem: Problem, height: Number) -> Number:
    """The rows of tiles in all products together."""
    return sum(count * ceil_div(rows, height) for rows, count in product_heights(problem).items())


def fitting_l0_stages(problem: Problem, chip: Chip, rows: Number, columns: Number, depth: Number) -> Number:
    return where(2 * most(rows, columns) * depth * problem.element_bytes <= chip.l0a_bytes, 2, 1)


def covering(extent: int, sizes: Sequence[int], unit: int = FRACTAL_ROWS) -> list[int]:
    """`sizes`, with those past the extent cut down to it."""
    return sorted({min(size, round_up(extent, unit)) for size in sizes})


def deepest_base_k(problem: Problem, chip: Chip, rows: Number, columns: Number, stages: Number) -> Number:
    """The largest usual depth of one Mmad that fits L0A and L0B."""
    room = least(chip.l0a_bytes // rows, chip.l0b_bytes // columns) // (stages * problem.element_bytes)
    unit = problem.depth_unit
    return largest_within(room, covering(problem.k, [size for size in DEPTHS if size >= unit], unit))


def l0_rules(
    problem: Problem, chip: Chip, block: tuple[Number, Number, Number], stages: Number, l0c_stages: Number
) -> Iterator[Rule]:
    """What L0 asks of one Mmad of `block` = (rows, columns, depth)."""
    rows, columns, depth = block
    unit, depth_bytes = problem.depth_unit, depth * problem.element_bytes
    whole_fractals = (rows % FRACTAL_ROWS == 0) & (columns % FRACTAL_ROWS == 0)
    yield whole_fractals, "a block's rows and columns must be multiples of 16"
    yield depth % unit == 0, f"base_k must be a multiple of {unit}"
    yield (stages <= 2) & (l0c_stages <= 2), "L0 has at most 2 stages"
    yield rows * depth_bytes * stages <= chip.l0a_bytes, "the x blocks overflow L0A"
    yield columns * depth_bytes * stages <= chip.l0b_bytes, "the weight blocks overflow L0B"
    yield rows * columns * SUM_BYTES * l0c_stages <= chip.l0c_bytes, "the output blocks overflow L0C"
    if problem.bias or problem.scaled:
        widest = chip.bias_table_bytes // SUM_BYTES
        yield columns <= widest, f"a block has at most {widest} columns of bias or scale"


def l1_room(problem: Problem, chip: Chip, columns: Number) -> Number:
    """The elements of x and the weight that L1 holds, beside the bias and the scale of so many columns."""
    return (chip.l1_bytes - columns * column_vector_bytes(problem)) // problem.element_bytes


def column_vector_bytes(problem: Problem) -> int:
    """L1 bytes per output column for the bias and the fixpipe's scale. A bf16 bias takes a whole block per value."""
    bias_bytes = BLOCK_BYTES if problem.bias_dtype == "bf16" else SUM_BYTES
    return problem.bias * bias_bytes + (problem.scaled and not problem.scaled_by_vectors) * 8
