"""A stand-in for asc-devkit's hand-written matmul, for timing alone: our pipeline, with its way of sharing out tiles.

Each core has one column of regions to itself. Where the last column is narrow, its cores finish early, and the others
do more than their share. `direct` deals out single tiles, and so would hide that loss.
"""

from dataclasses import dataclass, replace

import asc

from ascmm.kernels import direct
from ascmm.kernels.arguments import ceil_div, least
from ascmm.kernels.schedulers import WorkTile
from ascmm.runtime.frontend import inlined, variables
from ascmm.search_spaces import family


@dataclass(frozen=True)
class RegionScheduler:
    down: int  # a region's tiles
    across: int

    @inlined
    def __call__(self, args, core, prefetch, run_tile):
        lanes, width = self.column_of(args, core)
        turns = args.m // (args.tile_m * lanes) * width
        prefetch(self.tile(args, 0, core))
        for turn in range(turns):
            tile, next_tile = self.tile(args, turn, core), self.tile(args, least(turn + 1, turns - 1), core)
            run_tile(turn, tile, next_tile, turn + 1 < turns)

    def column_of(self, args, core):
        """The cores that share a column of regions, and its width in tiles."""
        tiles_n = args.n // args.tile_n
        lanes = asc.get_block_num() // ceil_div(tiles_n, self.across)
        return lanes, least(tiles_n - core // lanes * self.across, self.across)

    def tile(self, args, turn, core):
        lanes, width = self.column_of(args, core)
        region, index = turn // (width * self.down), turn % (width * self.down)
        row = ((region * lanes + core % lanes) * self.down + index % self.down) * args.tile_m
        column = (core // lanes * self.across + index // self.down) * args.tile_n
        return WorkTile(row, args.tile_m, column, args.tile_n, *variables(0), args.k, first_chunk=0)


def rules(problem, target, knobs):
    yield from family("direct").rules(problem, target, knobs)
    rows, columns = knobs["region_m"], knobs["region_n"]
    whole_tiles = rows % knobs["tile_m"] == columns % knobs["tile_n"] == problem.n % knobs["tile_n"] == 0
    lanes, idle = divmod(knobs["blocks"], ceil_div(problem.n, columns))
    yield whole_tiles and not idle and problem.m % (lanes * rows) == 0, "the regions must be whole, and fill the cores"


def plan(problem, target, config):
    launch = direct.plan(problem, target, config)
    scheduler = RegionScheduler(config["region_m"] // config["tile_m"], config["region_n"] // config["tile_n"])
    options = replace(launch.arguments["options"], scheduler=scheduler)
    return replace(launch, arguments={**launch.arguments, "options": options})


KNOBS = {**family("direct").knobs, "region_m": 1, "region_n": 1}
REGIONS = replace(family("direct"), name="regions", knobs=KNOBS, rules=rules, plan=plan, schedule=None)
