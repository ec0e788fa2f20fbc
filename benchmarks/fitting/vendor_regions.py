"""A stand-in for asc-devkit's hand-written matmul, for timing alone: our pipeline, with its way of sharing out tiles.

Each core has one column of regions to itself. Where the last column is narrow, its cores finish early, and the others
do more than their share. `direct` deals out single tiles, and so would hide that loss.
"""

from dataclasses import dataclass, replace

import asc

from ascmm.kernels import direct
from ascmm.kernels.arguments import ceil_div, least
from ascmm.kernels.schedulers import BlockScheduler, WorkTile
from ascmm.runtime.frontend import inlined, variables
from ascmm.search_spaces import family


@dataclass(frozen=True)
class RegionScheduler(BlockScheduler):
    down: int  # a region's tiles
    across: int

    @inlined
    def run(self, tiling, gm, core, prefetch, run_tile):
        lanes, width = self.column_of(tiling, core)
        turns = tiling.m // (tiling.tile_m * lanes) * width
        prefetch(self.tile(tiling, 0, core))
        l1_stage, l0_stage = variables(0, 0)
        for turn in range(turns):
            tile, next_tile = self.tile(tiling, turn, core), self.tile(tiling, least(turn + 1, turns - 1), core)
            l1_stage, l0_stage = run_tile(turn, tile, next_tile, turn + 1 < turns, l1_stage, l0_stage)

    def column_of(self, tiling, core):
        """The cores that share a column of regions, and its width in tiles."""
        tiles_n = tiling.n // tiling.tile_n
        lanes = asc.get_block_num() // ceil_div(tiles_n, self.across)
        return lanes, least(tiles_n - core // lanes * self.across, self.across)

    def tile(self, tiling, turn, core):
        lanes, width = self.column_of(tiling, core)
        region, index = turn // (width * self.down), turn % (width * self.down)
        row = ((region * lanes + core % lanes) * self.down + index % self.down) * tiling.tile_m
        column = (core // lanes * self.across + index // self.down) * tiling.tile_n
        return WorkTile(row, tiling.tile_m, column, tiling.tile_n, *variables(0), tiling.k, first_chunk=0)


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
