"""The cores of a launch run together: their flags, their races in global memory, and their time."""

import re
from dataclasses import replace

import numpy as np
import pytest

from ascmm import simulator
from ascmm.checks.matmul import check_coverage
from ascmm.hardware import SHIPPED_PROFILE
from ascmm.report.timeline import trace_document
from ascmm.simulator import Activity, Fault, Timing, execute, proof
from tests.simulator import mixed

SOURCE_LINE = r"^mixed\.py:\d+"


def squares(counts=(5, 3), stages=2, edit=str, **changes):
    x = np.random.default_rng(0).integers(-3, 4, (len(counts), max(counts), 16, 16)).astype(np.float16)
    y, ring = np.zeros(x.shape, np.float32), np.full(len(counts) * stages * 256, np.nan, np.float32)
    arguments = {"x": x, "ring": ring, "y": y, "counts": np.array(counts, np.int32), "stride": max(counts)}
    arguments |= {"stages": stages, "ring_stride": stages * 256, "extra_work": 0} | changes
    return mixed.call(mixed.squares, len(counts), edit, **arguments), x, y


def exchange(kernel, blocks, cores, edit=str, **arguments):
    x = np.arange(cores * 64, dtype=np.float32).reshape(cores, 64)
    y = np.zeros_like(x)
    return mixed.call(kernel, blocks, edit, x=x, shared=np.zeros_like(x), y=y, **arguments), x, y


def round_trip(blocks=1, **changes):
    arguments = {"stride": 16, "offset": 8, "waits": 0, "adds": 0} | changes
    y = np.zeros(64, np.float32)
    execute(mixed.call(mixed.round_trip, blocks, x=np.arange(1, 9, dtype=np.float32), y=y, **arguments))
    return y


def without(pattern):
    return lambda ir: "\n".join(line for line in ir.splitlines() if not re.search(pattern, line))


def timing(call, profile=SHIPPED_PROFILE, **options):
    return Timing(Activity(call, warm=False, **options), profile)


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_a_cube_core_feeds_its_vector_cores(stages):
    call, x, y = squares(counts := (5, 0, 3), stages)
    execute(call)
    for block, count in enumerate(counts):
        matrices = x[block, :count].astype(np.float32)
        assert np.array_equal(y[block, :count], np.maximum(2 * matrices @ matrices.transpose(0, 2, 1), 0))
        assert not y[block, count:].any()


def test_coverage_counts_the_stores_to_one_argument():
    (call, _, y), tiles = squares((3, 3)), []
    execute(call, stored=lambda argument, tile: argument == call.program.names.index("y") and tiles.append(tile))
    check_coverage("", tiles, y.size // 128, 128)


def test_deleting_any_one_flag_barrier_or_wait_is_a_fault():
    lines = []
    squares(edit=lambda ir: lines.extend(ir.splitlines()) or ir)
    doomed = [number for number, line in enumerate(lines) if re.search(r"ascendc\.(\w+_flag|pipe_barrier)", line)]
    assert len(doomed) == 20
    has_tpipe = any("= ascendc.pipe " in line for line in lines)  # pyasc-dev adds one, which repeats the last barrier
    for number in doomed[: -1 if has_tpipe else None]:
        with pytest.raises(Fault, match=SOURCE_LINE):
            execute(squares(edit=lambda _, number=number: "\n".join(lines[:number] + lines[number + 1 :]))[0])


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (without("cross_core"), "race in ring: mte2 of vector core 0 reads what fixpipe of cube core 0 may still be"),
        (without("cross_core_set.*pipe_fix"), "deadlock: cube core 0 waits for .* flag 4.*; vector core 0 waits at"),
        # The numbers stay right in these two, whose flags come from a pipe that has not touched the ring.
        (lambda ir: ir.replace("2, pipe_mte2", "2, pipe_v"), "race in ring: fixpipe .* writes what mte2 of vector"),
        (lambda ir: ir.replace("2, pipe_fix", "2, pipe_m"), "race in ring"),
        (lambda ir: ir.replace("2, pipe_fix", "2, pipe_all"), "cannot be set on PIPE_ALL"),
        (lambda ir: ir.replace("2, pipe_fix", "2, pipe_s"), "cannot be set on PIPE_S"),
        (lambda ir: ir.replace("2, pipe_fix", "2, pipe_mte3"), "runs on cube core 0, which has no mte3"),
        (lambda ir: ir.replace("2, pipe_fix", "7, pipe_fix"), "mode_id is 7"),
        (lambda ir: ir.replace("2, pipe_fix", "1, pipe_fix"), "mode 1 is for vector cores"),
        (lambda ir: ir.replace("constant 4 :", "constant 16 :"), "flag_id is 16"),
    ],
)
def test_a_misused_flag_or_core_is_named_with_its_line(edit, reason):
    with pytest.raises(Fault, match=f"{SOURCE_LINE}.*{reason}"):
        execute(squares(edit=edit)[0])


def test_code_on_the_wrong_kind_of_core_is_not_judged_since_cann_leaves_it_out():
    with pytest.raises(simulator.Unsupported, match="runs on vector core 0, which has no L1"):
        execute(squares(edit=lambda ir: ir.replace("ascend_is_aic", "ascend_is_aiv"))[0])


def test_blocks_that_share_a_ring_race():
    with pytest.raises(Fault, match=r"race in ring: fixpipe of cube core 1 writes what .* core 0"):
        execute(squares(ring_stride=0)[0])


def test_auto_sync_adds_the_barriers_of_the_vector_pipe_and_no_flags_of_copies():
    call, *_ = squares(edit=without("pipe_barrier pipe_v"))
    with pytest.raises(Fault, match="race in UB: vector"):
        execute(call)
    call.program.auto_sync = True
    execute(call)
    call, *_ = squares(edit=without("_flag v_mte3"))
    call.program.auto_sync = True
    with pytest.raises(Fault, match="race in UB: mte3"):
        execute(call)


def test_a_counter_holds_fifteen_sets_and_none_may_be_left():
    execute(mixed.call(mixed.stream_of_sets, 1, count=15))
    with pytest.raises(Fault, match=f"{SOURCE_LINE}: counter overflow"):
        execute(mixed.call(mixed.stream_of_sets, 1, count=16))
    with pytest.raises(Fault, match=f"{SOURCE_LINE}: cross-core flag 3 is left set"):
        execute(mixed.call(mixed.stream_of_sets, 1, without("wait_flag"), count=1))
    execute(squares((20,), stages=1)[0])  # each of its sets is answered


def test_two_sets_of_one_flag_from_different_pipes_may_swap():
    execute(mixed.call(mixed.two_pipes, 1, y=np.zeros(16, np.float32), waits=1))
    with pytest.raises(Fault, match=f"{SOURCE_LINE}: race: .* may overtake the one on mte3"):
        execute(mixed.call(mixed.two_pipes, 1, y=np.zeros(16, np.float32), waits=0))


def test_a_wait_of_the_scalar_unit_holds_all_that_it_issues_later():
    execute(mixed.call(mixed.add_first, 1, y=(y := np.ones(64, np.float32)), gap=0, count=64))
    assert (y == 4).all()
    call = mixed.call(mixed.add_first, 1, without("_flag v_s"), y=y, gap=0, count=64)
    with pytest.raises(Fault, match="race in UB: scalar reads what"):
        execute(call)
    call.program.auto_sync = True
    execute(call)


def test_mode_1_joins_the_vector_cores_of_one_block_only():
    call, x, y = exchange(mixed.swap_in_blocks, 2, 4, bits=1)
    execute(call)
    assert np.array_equal(y, x[[1, 0, 3, 2]])
    with pytest.raises(Fault, match="race in shared"):
        execute(exchange(mixed.swap_in_blocks, 2, 4, bits=2)[0])


def test_mode_0_joins_all_vector_cores_of_which_there_are_twice_as_many():
    call, x, y = exchange(mixed.reverse, 40, 40, work=1)
    execute(call)
    assert np.array_equal(y, x[::-1])
    with pytest.raises(Fault, match="takes 1 to 40 blocks, not 41"):
        replace(call, blocks=41)
    with pytest.raises(Fault, match="mode 2 needs both kinds of core"):
        execute(exchange(mixed.reverse, 2, 2, lambda ir: ir.replace("0, pipe_mte3", "2, pipe_mte3"), work=1)[0])


def test_a_core_races_with_its_own_store_on_the_very_bytes():
    round_trip(offset=8)
    round_trip(offset=7, waits=1)
    with pytest.raises(Fault, match="race in y: mte2 of vector core 0 reads what mte3 of vector core 0"):
        round_trip(offset=7)


def test_blocks_may_add_to_the_same_bytes_but_not_write_or_read_them():
    assert round_trip(3, stride=0, adds=1)[0] == 3
    with pytest.raises(Fault, match="mte3 of vector core 1 writes what mte3 of vector core 0"):
        round_trip(2, stride=1, offset=16)
    with pytest.raises(Fault, match="mte3 of vector core 1 adds to what mte2 of vector core 0 may still be reading"):
        round_trip(2, stride=9, offset=16, adds=1)


def test_the_busiest_block_follows_from_the_data():
    timings = (timing(squares(counts)[0]) for counts in ((20, 1), (1, 20), (2, 1)))
    first, last, light = (each.latency_us - each.launch_us for each in timings)
    assert first == last > 2 * light


def test_a_cube_core_waits_for_slow_vector_cores():
    quick, slow = (timing(squares((20,), extra_work=work)[0]) for work in (0, 32768))
    cube = slow.core_ids[0]
    quick_end, slow_end = (max(start for _, start, _ in each.timeline(cube)) for each in (quick, slow))
    assert slow.busy_us["cube"] == quick.busy_us["cube"] and slow_end > quick_end + slow.busy_us["vector"] / 4


def test_one_stage_pays_for_two_cross_core_flags_a_turn_and_more_stages_hide_them():
    def extra_cycles(stages):
        call, *_ = squares((20,), stages)
        near, far = (timing(call, replace(SHIPPED_PROFILE, cross_core_cycles=each)) for each in (1000, 1100))
        return (far.latency_us - near.latency_us) * call.chip.clock_mhz

    assert extra_cycles(1) == pytest.approx(39 * 100)
    assert extra_cycles(4) < extra_cycles(1) / 3


def test_a_barrier_over_all_cores_adds_the_slowest_before_it_to_the_slowest_after_it():
    def extra_us(blocks):
        short, long = (timing(exchange(mixed.reverse, blocks, blocks, work=work)[0]) for work in (1, 101))
        return long.latency_us - short.latency_us

    assert extra_us(4) == pytest.approx(extra_us(1), rel=0.15)  # a lone core is the slowest on both sides


def test_timing_finds_a_deadlock_too():
    with pytest.raises(Fault, match=f"{SOURCE_LINE}.*deadlock"):
        timing(squares(edit=without("cross_core_set.*pipe_mte2"))[0])


def test_a_workspace_stays_in_l2():
    call, x, _ = squares((8, 8))
    traffic = Activity(call, warm=False).traffic
    assert (traffic["cube"].missed_bytes, traffic["vector"].missed_bytes) == (x.nbytes, 0)


def test_an_operand_that_is_changed_in_place_comes_from_hbm_once():
    call = mixed.call(mixed.add_first, 1, y=np.ones(4096, np.float32), gap=0, count=4096)
    cold, warm = (Activity(call, warm=each).traffic["vector"] for each in (False, True))
    assert (cold.read_bytes, cold.missed_bytes, warm.missed_bytes) == (32768, 16384, 0)


def test_sources_in_the_same_bank_groups_cost_a_second_cycle_a_repeat():
    calls = [mixed.call(mixed.add_first, 1, y=np.ones(4096, np.float32), gap=gap, count=4096) for gap in (0, 64)]
    together, apart = (timing(call).busy_us["vector"] * call.chip.clock_mhz for call in calls)
    assert (together, apart) == pytest.approx((64 * 3, 64 * 2))


def test_a_timeline_has_a_process_for_each_core_of_the_block():
    times = timing(squares()[0])
    assert tuple(times.busy_us) == ("mte2", "mte1", "cube", "fixpipe", "scalar", "v.mte2", "vector", "mte3", "v.scalar")
    events = trace_document(times, "squares")["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert names == [f"simulated: squares, {core}" for core in ("cube core 0", "vector core 0", "vector core 1")]
    spans = [event for event in events if event["ph"] == "X"]
    assert {"Compute", "Transfer", "CrossAwait"} <= {event["name"] for event in spans if event["pid"] == 2}
    assert 0.9 * times.latency_us < max(event["ts"] + event["dur"] for event in spans) <= times.latency_us


def test_the_proof_follows_data_from_one_block_to_another():
    call, x, y = exchange(mixed.reverse, 4, 4, work=1)
    shared = {call.program.names.index("shared")}
    stores, runner = proof.Stores(proof.HazardScan(call, shared)), proof.Runner(call, shared)

    def run(store):
        fed = [(feed, stores.formulas[feed.source], run(feed.source)) for feed in stores.feeds_of(store)]
        runner.run(formula := stores.formulas[store], addresses := stores.addresses(store).tolist(), fed)
        return runner.rows(formula.accesses[-1], addresses[-1]).copy()

    for store in stores.feeds.reader:
        run(store)
    assert np.array_equal(y, x[::-1])
    with pytest.raises(Fault, match="race in shared"):
        proof.HazardScan(exchange(mixed.reverse, 4, 4, without("cross_core"), work=1)[0], shared)
