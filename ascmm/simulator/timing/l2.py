"""How much of a kernel's traffic goes past the shared L2 to HBM."""

from collections import Counter, OrderedDict
from itertools import chain, zip_longest

from ascmm.architectures import FIXPIPE
from ascmm.arithmetic import round_up
from ascmm.hardware import Chip
from ascmm.rates import retained_share
from ascmm.simulator.timing.trace import Trace
from ascmm.simulator.work import Multiply, Work, transferred_bytes

Use = tuple[tuple[str, int], float]  # a panel or a tile, and its bytes


def hbm_bytes(trace: Trace, counts: Counter[Work], chip: Chip, between_bytes: float) -> float:
    """`between_bytes` is what else passes through L2 between two launches on the same operands."""
    uses = _uses(trace, counts)
    sizes = dict(uses)
    inputs_bytes = sum(size for (operand, _), size in sizes.items() if operand != "y")
    retained_bytes = inputs_bytes * retained_share(chip, sum(sizes.values()) + between_bytes)
    return _replay(uses, chip.l2_mib * 2**20) - retained_bytes


def _uses(trace: Trace, counts: Counter[Work]) -> list[Use]:
    """A wave of cores at a time, each tile needs a panel of x, one of the weight, and room for itself."""
    tiles = [tile for tile in dict.fromkeys(chain(*zip_longest(*trace.tiles))) if tile]
    if not tiles:
        return []
    product_bytes = sum(work.product_bytes * count for work, count in counts.items() if isinstance(work, Multiply))
    areas = Counter((tile.rows, tile.columns) for tile in tiles).items()
    depth_bytes = product_bytes / sum(
        round_up(rows, 16) * round_up(columns, 16) * count for (rows, columns), count in areas
    )
    element_bytes = transferred_bytes(counts, FIXPIPE) / sum(tile.rows * tile.columns for tile in trace.all_tiles)
    uses: list[Use] = []
    for offset, rows, columns, pitch in tiles:
        row, column = divmod(offset, pitch)
        uses += [(("x", row), rows * depth_bytes), (("weight", column), columns * depth_bytes)]
        uses.append((("y", offset), rows * columns * element_bytes))
    return uses


def _replay(uses: list[Use], free_bytes: float) -> float:
    """The traffic of a least-recently-used cache that starts empty: inputs that miss, and output that is evicted."""
    held: OrderedDict[tuple[str, int], float] = OrderedDict()
    traffic_bytes = 0.0
    for key, size in uses:
        if key in held:
            held.move_to_end(key)
            continue
        held[key] = size
        traffic_bytes += size * (key[0] != "y")
        free_bytes -= size
        while free_bytes < 0:
            (operand, _), evicted = held.popitem(last=False)
            traffic_bytes += evicted * (operand == "y")
            free_bytes += evicted
    return traffic_bytes
