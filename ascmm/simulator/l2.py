"""How much of a kernel's traffic goes past the shared L2 to HBM."""

from collections import Counter, OrderedDict
from itertools import chain, zip_longest

from ascmm.hardware import Chip
from ascmm.search_spaces.arithmetic import round_up
from ascmm.simulator.trace import Trace
from ascmm.simulator.work import FIXPIPE, Multiply, Transfer, Work


def hbm_bytes(trace: Trace, counts: Counter[Work], chip: Chip, *, warm: bool) -> float:
    """Replays the output tiles, a wave of cores at a time, through a least-recently-used cache.

    A tile needs one panel of x, one of the weight, and room for itself, which is written back when evicted.
    """
    tiles = list(dict.fromkeys(tile for tile in chain(*zip_longest(*trace.tiles)) if tile))
    if not tiles:
        return 0
    products = sum(
        work.rows * work.columns * work.depth * work.element_bytes * count
        for work, count in counts.items()
        if isinstance(work, Multiply)
    )
    stored = sum(
        work.size_bytes * count
        for work, count in counts.items()
        if isinstance(work, Transfer) and work.pipe == FIXPIPE
    )
    areas = Counter((tile.rows, tile.columns) for tile in trace.all_tiles)
    depth_bytes = products / sum(round_up(tile.rows, 16) * round_up(tile.columns, 16) for tile in tiles)
    element_bytes = stored / sum(rows * columns * count for (rows, columns), count in areas.items())

    uses = []
    for offset, rows, columns, pitch in tiles:
        row, column = divmod(offset, pitch)
        uses += [(("x", row), rows * depth_bytes), (("weight", column), columns * depth_bytes)]
        uses.append((("y", offset), rows * columns * element_bytes))
    cache = _Cache(chip.l2_mib * 2**20)
    if warm:
        cache.replay(uses)
    return cache.replay(uses)


class _Cache:
    def __init__(self, capacity_bytes: float) -> None:
        self._free_bytes = capacity_bytes
        self._held: OrderedDict[tuple[str, int], float] = OrderedDict()

    def replay(self, uses: list[tuple[tuple[str, int], float]]) -> float:
        held, traffic = self._held, 0.0
        for key, size in uses:
            if key in held:
                held.move_to_end(key)
                continue
            held[key] = size
            traffic += size * (key[0] != "y")
            self._free_bytes -= size
            while self._free_bytes < 0:
                (operand, _), evicted = held.popitem(last=False)
                traffic += evicted * (operand == "y")
                self._free_bytes += evicted
        return traffic
