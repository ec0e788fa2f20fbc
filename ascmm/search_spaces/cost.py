"""A closed-form estimate of a tiling's time. It orders the search, and ranks borrowed configs in a lookup.

It charges the simulator's rates, but takes every tile to be of average size and every pipeline to be steady.
"""

from typing import NamedTuple

from ascmm.arithmetic import Number, ceil_div, least, most, round_up, where
from ascmm.hardware import BLOCK_BYTES, SHIPPED_PROFILE, SUB_BLOCKS, Profile, Target, chip, profile_for, rates
from ascmm.hardware.rates import TransferShape
from ascmm.problems import DTYPE_BYTES, Problem
from ascmm.search_spaces.description import Schedule
from ascmm.search_spaces.mixed import SUM_BUFFERS, WEIGHT_BUFFERS, as_stored, line_pitch, strip_width, sum_pitch
from ascmm.search_spaces.sizes import product_heights, row_tiles, tallest

FP32_LANES, FP16_LANES = 64, 128  # the values that a vector instruction takes in a cycle
KEPT_CHUNK_REACH = 1.5  # the chunks that need not wait for MTE2, for each of the first few of x that L1 keeps
SWIGLU_PASSES, QUANTISING_PASSES = 12, 6  # their cycles for each 64 values of the output
Cycles = tuple[Number, Number]  # of vector cores: for each turn in a steady pipeline, and for one turn alone


class Share(NamedTuple):
    """What falls to the busiest core."""

    rows: Number  # of its average tile
    columns: Number
    depth: Number
    chunks: Number
    tiles: Number
    regions: Number
    cores: Number  # at work beside it, on average


def estimate_us(problem: Problem, target: Target, plan: Schedule, profile: Profile = SHIPPED_PROFILE) -> Number:
    profile = profile_for(target.soc, profile)
    facts, share = chip(target.soc), _share(problem, plan)
    chunks = share.chunks
    x_fetch, weight_fetch = _fetch_cycles(problem, target, plan, share, profile)
    multiply = _multiply_cycles(problem, target, plan, share, profile)
    fetch = x_fetch / plan.x_reuse + weight_fetch
    to_ring = problem.scaled_by_vectors | (plan.split_k > 1)
    out_bytes = where(to_ring, 4, DTYPE_BYTES[problem.out_dtype])
    pitch = where(to_ring, sum_pitch(plan.tile_n), problem.n)
    output = TransferShape(share.rows, share.columns * out_bytes, pitch * out_bytes, True)
    store = rates.store_cycles(facts, profile, output, share.cores) + profile.memory_latency_cycles

    # A second stage hides the shorter of two steps. One L0C stage stops the cube, but not the fetching ahead.
    latency = profile.memory_latency_cycles + 2 * profile.flag_cycles
    exposed = most(0, store - plan.unit_flag * 2 * multiply / ceil_div(share.depth, plan.base_k))
    drain = most(store, where(plan.l0c_stages > 1, multiply, multiply + exposed))
    stall = (plan.l0c_stages == 1) * most(0, exposed - (plan.l1_stages - 1) * fetch / chunks + multiply / chunks)
    overlapped = most(fetch + stall, drain, (fetch + multiply + latency * chunks) / plan.l1_stages)
    if not plan.api_round:  # MTE2 cannot save up the time that a kept chunk frees, so there the cube sets the pace
        paced = least(1 - plan.x_reuse**-KEPT_CHUNK_REACH, 1 - 1 / share.tiles)
        stopped = (plan.l0c_stages == 1) * (paced > 0) * exposed * (1 - 1 / share.tiles)
        overlapped = most(overlapped, (1 - paced) * (x_fetch + weight_fetch) + paced * multiply + stopped)
    tile = where(plan.l1_stages > 1, overlapped, fetch + latency * chunks + drain)
    # The first fetch, the last multiplication and the last store have nothing to hide behind.
    edges = (plan.l1_stages > 1) * (latency + least(fetch, multiply) / chunks)
    edges = edges + most(0, store - (tile - most(fetch, multiply)))
    steady, alone = _vector_cycles(problem, target, plan, share, profile)
    tile, edges = most(tile, steady), edges + alone
    api = profile.api_start_cycles + share.regions * profile.api_region_cycles if plan.api_round else 0
    launch_us = rates.launch_us(profile, plan.blocks, mixed=to_ring | problem.scheme.widens)
    return launch_us + (share.tiles * tile + edges + api) / facts.clock_mhz


def _share(problem: Problem, plan: Schedule) -> Share:
    region_m = least(where(plan.region_m > 0, plan.region_m, plan.tile_m), tallest(problem))
    region_n = least(where(plan.region_n > 0, plan.region_n, plan.tile_n), problem.n)
    all_rows = problem.batch * problem.live_rows
    down, across = row_tiles(problem, region_m), ceil_div(problem.n, region_n)
    units = down * across * plan.split_k
    regions = ceil_div(units, plan.blocks)
    tiles_m, tiles_n = ceil_div(region_m, plan.tile_m), ceil_div(region_n, plan.tile_n)
    # The more regions a core takes, the nearer it comes to its fair part of the thin ones at the edges.
    fair = (regions - 1) / (regions + 1)
    # Experts differ in height, so there the average is all that can be said.
    rows = (region_m + (1 if problem.groups > 1 else fair) * (all_rows / down - region_m)) / tiles_m
    columns = (region_n + fair * (problem.n / across - region_n)) / tiles_n
    turns = where(plan.shifts, regions, 1)  # over which the parts of K even out
    chunks = ceil_div(ceil_div(problem.k, plan.tile_k) * turns, plan.split_k) / turns
    depth, tiles = least(problem.k, chunks * plan.tile_k), regions * tiles_m * tiles_n
    cores = least(plan.blocks, all_rows * problem.n * problem.k / (tiles * rows * columns * depth))
    return Share(rows, columns, depth, chunks, tiles, regions, cores)


def _fetch_cycles(problem: Problem, target: Target, plan: Schedule, share: Share, profile: Profile) -> list[Number]:
    """MTE2's time for all of one tile's x, and for its part of the weight."""
    facts, size, chunks = chip(target.soc), problem.element_bytes, share.chunks
    x_tile_k = most(plan.tile_k, plan.x_tile_k)
    x_chunks = where(plan.x_tile_k > 0, ceil_div(share.depth, x_tile_k), chunks)
    x = _x_panel(problem, share.rows, share.depth / x_chunks)
    x = _with_rows_of(x, (x_tile_k if problem.x_layout == "mk" or problem.m == 1 else plan.tile_m) * size)
    weight = _weight_panel(problem, share.columns, share.depth / chunks)
    weight = _with_rows_of(weight, (plan.tile_k if problem.layout == "nk" else plan.tile_n) * size)

    tile_rows = share.rows / plan.x_reuse + share.columns / plan.weight_reuse
    read_bytes = share.cores * share.tiles * tile_rows * share.depth * size
    miss_share = _hbm_bytes(problem, target, plan) / read_bytes
    # Cores in one row of tiles read the same x, and those in one column the same weight, unless they start apart.
    down = row_tiles(problem, most(plan.region_m, plan.tile_m)) / product_heights(problem).total()
    down = least(down, where(plan.band_tiles > 0, plan.band_tiles, 99))
    distinct_x = most(down, problem.is_stack * plan.blocks / ceil_div(problem.n, plan.tile_n))
    starts = where(plan.staggered, least(chunks, plan.blocks), 1) * plan.split_k
    x_readers, weight_readers = most(1, plan.blocks / (starts * distinct_x)), most(1, least(down, plan.blocks) / starts)

    # All cores work until the last wave, which has those that are left.
    last_wave = most(1, share.cores * share.regions - plan.blocks * (share.regions - 1))

    def cycles(shape: TransferShape, readers: Number) -> Number:
        full, last = (
            rates.load_cycles(facts, profile, shape, cores, miss_share, readers) for cores in (plan.blocks, last_wave)
        )
        return (full * (share.regions - 1) + last) / share.regions

    return [x_chunks * cycles(x, x_readers), chunks * cycles(weight, weight_readers) / plan.weight_reuse]


def _with_rows_of(average: TransferShape, row_bytes: Number) -> TransferShape:
    """As many bytes in the rows of a whole panel, since it is their exact length that decides a copy's rate."""
    if not average.converts:
        return average
    row_bytes = least(row_bytes, average.pitch_bytes)
    return average._replace(rows=average.rows * average.row_bytes / row_bytes, row_bytes=row_bytes)


def _x_panel(problem: Problem, rows: Number, depth: Number) -> TransferShape:
    size = problem.element_bytes
    if problem.x_layout == "mk" or problem.m == 1:
        return TransferShape(rows, depth * size, problem.k * size, True)
    if problem.m * size == BLOCK_BYTES and size < 4:  # it is in NZ form already
        return TransferShape(1, depth * BLOCK_BYTES, problem.k * BLOCK_BYTES, False)
    return TransferShape(depth, rows * size, problem.m * size, True)


def _weight_panel(problem: Problem, columns: Number, depth: Number) -> TransferShape:
    size, (lines, length) = problem.element_bytes, as_stored(columns, depth, problem.layout)
    all_lines, whole_length = as_stored(problem.n, problem.k, problem.layout)
    if problem.layout in ("nk", "kn"):
        return TransferShape(lines, length * size, whole_length * size, True)
    return TransferShape(length * size / BLOCK_BYTES, lines * BLOCK_BYTES, round_up(all_lines, 16) * BLOCK_BYTES, False)


def _multiply_cycles(problem: Problem, target: Target, plan: Schedule, share: Share, profile: Profile) -> Number:
    """The time of MTE1, the cube and the scalar unit for one tile."""
    facts, size, chunks = chip(target.soc), problem.element_bytes, share.chunks
    rounds = chunks * ceil_div(least(plan.tile_k, share.depth), plan.base_k)
    depth, columns = share.depth / rounds, most(16, share.columns)
    height = least(plan.tile_m, problem.m)
    rows = most(16, share.rows * round_up(height, 16) / height)  # the cube takes whole fractals
    if problem.groups > 1:  # an expert's last fractal is half full, on average
        rows = least(plan.tile_m, most(16, share.rows + 8))
    x_loads = 1 if plan.api_round else rows / 16
    refill_share = (rows / plan.x_reuse + columns / plan.weight_reuse) / (rows + columns)
    move = x_loads * rates.move_cycles(facts, profile, rows * depth * size / x_loads, True, refill_share)
    move = move + rates.move_cycles(facts, profile, columns * depth * size, False, refill_share)
    cube = rates.multiply_cycles(facts, profile, rows * columns * depth, size)
    cube = cube + (rows * columns < facts.cube.small_mmad_fractals * 16 * 16) * rates.MMAD_LATENCY_CYCLES
    handover = rates.MOVE_LATENCY_CYCLES + rates.MMAD_LATENCY_CYCLES + 2 * profile.flag_cycles
    scalar = (x_loads + 6) * profile.issue_cycles + (getattr(profile, plan.api_round) if plan.api_round else 0)
    per_round = most(move, cube, (move + cube + handover) / plan.l0_stages)
    return most(rounds * per_round, rounds * scalar + bool(plan.api_round) * profile.api_block_cycles)


def _hbm_bytes(problem: Problem, target: Target, plan: Schedule) -> Number:
    """Each input once, and again for each pass over it that L2 cannot bridge."""
    facts, size = chip(target.soc), problem.element_bytes
    l2_bytes = facts.l2_mib * 2**20
    x_bytes, weight_bytes = problem.live_rows * problem.k * size, problem.n * problem.k * size
    if problem.is_stack:
        x_bytes, weight_bytes = x_bytes * problem.batch, weight_bytes * product_heights(problem).total()
    if problem.scheme.widens:  # vector cores read those, and the cube core finds them widened in L2
        return x_bytes
    y_bytes = problem.least_traffic_bytes - x_bytes - weight_bytes
    band_rows = least(problem.m, where(plan.band_tiles > 0, plan.band_tiles * plan.tile_m, problem.m))
    band_bytes = (x_bytes + y_bytes) * band_rows / problem.m
    weight_passes = where(weight_bytes + band_bytes > l2_bytes, ceil_div(problem.m, band_rows), 1)
    x_passes = where(band_rows * problem.k * size > 0.9 * l2_bytes, ceil_div(problem.n, plan.tile_n), 1)
    if problem.is_stack:  # its products come one after the other, and each fits L2
        x_passes = weight_passes = 1
    kept = (target.cache == "warm") * rates.retained_share(facts, problem.least_traffic_bytes)
    spilled = most(0, y_bytes * (1 - l2_bytes / problem.least_traffic_bytes))
    return x_bytes * (x_passes - kept) + weight_bytes * (weight_passes - kept) + spilled


def _vector_cycles(problem: Problem, target: Target, plan: Schedule, share: Share, profile: Profile) -> Cycles:
    """The vector cores' time for each tile, and the time at the kernel's ends when the cube cores wait for them."""
    finishes = problem.scaled_by_vectors | (plan.split_k > 1)
    steady, alone = (finishes * cycles for cycles in _finishing_cycles(problem, target, plan, share, profile))
    if problem.scheme.widens:
        panel, first_panel = _widening_cycles(problem, target, plan, share, profile)
        steady, alone = steady + panel * share.chunks, alone + first_panel
    if problem.scheme.is_fused:  # the rows are quantised after the last tile
        repeats = ceil_div(problem.live_rows, SUB_BLOCKS * plan.blocks) * ceil_div(problem.out_columns, FP32_LANES)
        alone = alone + profile.cross_core_cycles + 3 * profile.ub_latency_cycles + QUANTISING_PASSES * repeats
    return steady, alone


def _finishing_cycles(problem: Problem, target: Target, plan: Schedule, share: Share, profile: Profile) -> Cycles:
    """The vector cores' time for one tile."""
    facts, columns, cores = chip(target.soc), share.columns, SUB_BLOCKS * share.cores
    count, rows = _pieces(share.rows / plan.split_k, plan.sum_piece)
    sums = TransferShape(rows, 4 * columns, 4 * sum_pitch(plan.tile_n), False)
    # Half of the token scales' reads meet the sums' in UB's banks.
    passes = plan.split_k + 2 * problem.scaled_by_vectors + 1.5 * problem.token_scale
    sides = problem.scheme.epilogue.sides
    passes += (SWIGLU_PASSES / sides - 1) * problem.scheme.is_fused  # in place of rounding
    load = plan.split_k * rates.ub_load_cycles(facts, profile, sums, cores, 0) + 2 * profile.ub_copy_cycles
    compute = passes * (rows * columns / FP32_LANES + profile.vector_latency_cycles)
    store = rates.ub_store_cycles(facts, profile, TransferShape(rows, 2 * columns, 2 * problem.n, False), cores)
    piece = load, compute, store, profile.ub_latency_cycles
    steady, alone = _through_ring(profile, piece, sides * count, sides * SUM_BUFFERS, plan.sum_stages / sides)
    # With `split_k`, a tile's loads start only after a barrier, which waits for those of the tile before.
    barrier = (plan.split_k > 1) * profile.cross_core_cycles
    return most(steady / sides, (barrier > 0) * (barrier + profile.ub_latency_cycles + count * load)), alone + barrier


def _widening_cycles(problem: Problem, target: Target, plan: Schedule, share: Share, profile: Profile) -> Cycles:
    """The vector cores' time for one panel of the weight."""
    facts, cores, width = chip(target.soc), SUB_BLOCKS * share.cores, strip_width(share.columns, problem.layout)
    miss_share = product_heights(problem).total() / row_tiles(problem, plan.tile_m)
    lines, length = as_stored(width, share.depth / share.chunks, problem.layout)
    count, rows = _pieces(lines, plan.weight_piece)
    values = rows * line_pitch(length)
    packed = TransferShape(rows, length / 2, ceil_div(as_stored(problem.n, problem.k, problem.layout)[1], 2), False)
    if problem.layout == "kn_nz":
        packed = TransferShape(1, values / 2, rates.LINE_BYTES, False)
    load = rates.ub_load_cycles(facts, profile, packed, cores, miss_share)
    compute = 2 * (values / FP16_LANES + profile.vector_latency_cycles)
    store = rates.ub_store_cycles(facts, profile, TransferShape(1, values, rates.LINE_BYTES, False), cores)
    piece = load, compute, store, profile.ub_latency_cycles + miss_share * profile.ub_miss_cycles
    return _through_ring(profile, piece, count * share.columns / width, WEIGHT_BUFFERS, plan.weight_stages)


def _pieces(lines: Number, piece_lines: Number) -> tuple[Number, Number]:
    """The number of a vector core's pieces, and their average lines."""
    half = ceil_div(lines, SUB_BLOCKS)
    count = ceil_div(half, least(half, piece_lines))
    return count, half / count


def _through_ring(profile: Profile, piece: tuple[Number, ...], count: Number, buffers: int, stages: Number) -> Cycles:
    """`piece` says how long each pipe works on one, and how much later a load's data arrives."""
    (load, compute, store, latency), flag = piece, profile.cross_core_cycles
    each = most(load, compute, store, (most(load, store) + latency + compute) / buffers)
    alone = flag + load + compute + store + latency + profile.ub_latency_cycles + (count - 1) * each
    # A ring slot is free once the cube core has finished with it; assume that both sides take equal time.
    return most(count * each, (alone + flag + count * each) / stages), alone
