"""A stand-in for CANN's MatMulV3, for timing alone: its order of tiles, around the simulator's model of the Matmul API.

After the kernels and the host code of `matmul/mat_mul_v3` in CANN's ops-nn.
"""

from math import lcm
from typing import NamedTuple

from ascmm.arithmetic import ceil_div, round_up
from ascmm.hardware import chip, rates
from ascmm.problems import DTYPE_BYTES
from ascmm.simulator import Activity, Call, Timing
from ascmm.simulator.matmul_api import calls, model
from ascmm.simulator.memory import Place

DIAGONAL, BY_ROWS, BY_COLUMNS = range(3)
SHORT_ROW_BYTES = 32, 64, 96, 128, 160, 192, 224, 256, 384  # that it reads as they are, though off its 256-byte grid
TILING_FIELDS = {"baseM": "base_m", "baseN": "base_n", "baseK": "base_k", "stepM": "step_m", "stepN": "step_n"}
TILING_FIELDS |= {"stepKa": "step_k_a", "stepKb": "step_k_b", "depthA1": "depth_a1", "depthB1": "depth_b1"}
TILING_FIELDS |= {"dbL0A": "l0_stages", "dbL0B": "l0_stages", "dbL0C": "l0c_stages", "iterateOrder": "iterate_order"}


class Walk(NamedTuple):
    """The output is cut into blocks of regions that fit L2, which the cores finish one at a time."""

    down: int
    across: int
    order: int = DIAGONAL
    split_k: int = 1


class VendorMatmul:
    """Has a `Simulation`'s times, and is the `Program` of its own launch. `config` is one of the `mdl` family."""

    kernel_type, auto_sync, location = "cube", False, "MatMulV3"

    def __init__(self, problem, target, config, walk, between_bytes=0, repacks=True):
        self.problem, self.target, self.config, self._walk = problem, target, config, walk
        self._layouts, self.repacked_bytes = {"x": problem.x_layout, "weight": problem.layout}, 0
        for name, edge in (("x", problem.m), ("weight", problem.n)):
            row_bytes = (problem.k if self._layouts[name].endswith("k") else edge) * problem.element_bytes
            if repacks and self._layouts[name] != "nz" and _needs_repacking(row_bytes, problem.element_bytes):
                self._layouts[name] = "nz"
                self.repacked_bytes += edge * problem.k * problem.element_bytes
        self._regions = list(self._region_order())
        self._call = Call(
            self, [], min(target.cores if walk.split_k > 1 else config["blocks"], len(self._regions)), chip(target.soc)
        )
        warm = target.cache == "warm" or self.repacked_bytes > 0
        self._activity = Activity(self._call, warm=warm, between_bytes=between_bytes)

    def timing(self, profile):
        return Timing(self._activity, profile)

    def latency_us(self, profile):
        return self.timing(profile).latency_us + (self._walk.split_k > 1) * self._accumulation_us(profile)

    def _accumulation_us(self, profile):
        """Clearing the buffer that split-K adds into, and casting it: a launch each, and their traffic."""
        problem, facts = self.problem, chip(self.target.soc)
        passes = [4] if problem.out_dtype == problem.sum_dtype else [4, 4 + DTYPE_BYTES[problem.out_dtype]]
        bytes_per_us = profile.l2_write_bytes_per_cycle * rates.l2_share(facts) * facts.clock_mhz
        launch_us = rates.launch_us(profile, self.target.cores)
        return sum(launch_us + size * problem.m * problem.n / bytes_per_us for size in passes)

    def run(self, machine):
        problem, config, size = self.problem, self.config, self.problem.element_bytes
        switches = True, bool(config["unit_flag"]), bool(config["k_reorder"]), True
        template = model.Template(size, self._layouts["weight"], *switches, (), self._layouts["x"])
        tiling = {field: config[knob] for field, knob in TILING_FIELDS.items()}
        tiling |= {"M": round_up(problem.m, 16) if self._layouts["x"] == "nz" else problem.m, "N": problem.n}
        model.register(self.location, template, machine, tiling | {"Ka": problem.k, "Kb": problem.k})
        out_dtype = problem.sum_dtype if self._walk.split_k > 1 else problem.out_dtype
        depth = round_up(ceil_div(problem.k, self._walk.split_k), 256)
        for row, column, part in self._regions[machine.core_id.block :: self._call.blocks]:
            top, left, k = row * config["region_m"], column * config["region_n"], part * depth
            rows, columns = min(config["region_m"], problem.m - top), min(config["region_n"], problem.n - left)
            machine.matmul.set_sizes(singleCoreM=rows, singleCoreN=columns, singleCoreK=min(depth, problem.k - k))
            for argument, (name, start, edge) in enumerate((("x", top, problem.m), ("weight", left, problem.n))):
                offset = start * problem.k + k if self._layouts[name].endswith("k") else k * edge + start
                if self._layouts[name] == "nz":
                    offset = k * round_up(edge, 16) + start * 32 // size
                machine.matmul.set_operand(name, Place("GM", problem.dtype, argument), offset * size)
            address = (top * problem.n + left) * DTYPE_BYTES[out_dtype]
            calls.iterate_all(self.location, Place("GM", out_dtype, 2), machine, address)

    def _region_order(self):
        """The cores take these in turn."""
        down, across = (
            ceil_div(self.problem.m, self.config["region_m"]),
            ceil_div(self.problem.n, self.config["region_n"]),
        )
        walk = self._walk
        parts = ceil_div(self.problem.k, round_up(ceil_div(self.problem.k, walk.split_k), 256))
        for band, top in enumerate(range(0, down, walk.down)):
            for left in range(0, across, walk.across)[:: -1 if band % 2 else 1]:
                block = min(walk.down, down - top), min(walk.across, across - left)
                for row, column in _block_order(*block, walk.order, self.config["blocks"]):
                    yield from ((top + row, left + column, part) for part in range(parts))


def _block_order(down, across, order, cores):
    count = down * across
    if order == DIAGONAL:
        return [(index % down, (index + index // lcm(down, across)) % across) for index in range(count)]
    # Each core takes a run of neighbours.
    turns, longer = divmod(count, cores)
    indices = [core * turns + min(core, longer) + turn for turn in range(turns + 1) for core in range(cores)][:count]
    return [divmod(index, across) if order == BY_ROWS else divmod(index, down)[::-1] for index in indices]


def _needs_repacking(row_bytes, element_bytes):
    """Whether the vector cores first rewrite an operand with such rows as NZ."""
    if row_bytes // element_bytes > 65535:
        return True
    return element_bytes == 2 and row_bytes % 128 > 0 and row_bytes not in SHORT_ROW_BYTES
