"""NPU tensors, over the stand-in runtime. Each scenario runs in the one process that lives on that host."""

import gc
import itertools
import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import TestCase, mock

import pytest
import torch
from torch.nn import functional as F

import ascmm
from ascmm.hardware import make_target
from ascmm.problems import Problem
from ascmm.records import VENDOR
from ascmm.search_spaces import default_config
from tests.dispatch.calls import VARIANTS, Call, forget_checks, forget_routes
from tests.dispatch.samples import ODD, aged, winner, write

N, K = 48, 256
MDL = {"family": "mdl"}
SPLIT = {"family": "direct", "split_k": 2, "tile_k": 128}
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def play(name):
    import torch_npu  # noqa: F401

    board().configure()
    ascmm.reset_stats()
    forget_routes()
    forget_checks()
    SCENARIOS[name]()


def board():
    from tests.standin import device

    return device


def runtime_calls(action):
    before = len(board().calls)
    action()
    return board().calls[before:]


def measured(m, config=ODD, **options):
    return winner((m, N, K), config, **{"backend": "npu", "vendor_us": 500.0} | options)


def table_of(*winners, **options):
    with tempfile.TemporaryDirectory() as folder:
        return ascmm.load(write(Path(folder, "tuned.db"), winners), **options)


def operands(m):
    torch.manual_seed(0)
    return [(torch.randn(rows, K) / 4).half().to("npu") for rows in (m, N)]


def assert_right(y, x, weight):
    torch.testing.assert_close(y.cpu(), F.linear(x.cpu(), weight.cpu()), atol=4e-3, rtol=4e-3)


def outcome(table, m=16):
    """The source of the config that ran, or the reason why none did."""
    x, weight = operands(m)
    assert_right(ascmm.linear(x, weight, table=table), x, weight)  # it may launch once more, to check
    ascmm.reset_stats()
    before = len(board().calls)
    assert_right(ascmm.linear(x, weight, table=table), x, weight)
    stats, launched = ascmm.stats(), any(each["call"] == "rtKernelLaunch" for each in board().calls[before:])
    assert launched == (not stats.fallbacks)
    return stats.last.source if launched else next(iter(stats.fallbacks))


@scenario
def a_warm_call_is_one_launch_of_the_tuned_config_on_the_callers_stream():
    x, weight = operands(16)
    for config in (ODD, MDL, SPLIT):
        table, stream = table_of(tuned := measured(16, config)), torch.npu.Stream()
        assert ascmm.warm_up(table) == 1
        with torch.npu.stream(stream):
            [call] = runtime_calls(lambda: ascmm.linear(x[None], weight, table=table))  # noqa: B023
        assert (call["call"], call["stream"]) == ("rtKernelLaunch", stream.npu_stream)
        assert call["blocks"] == tuned.config["blocks"] and call.get("tile_n") == tuned.config.get("tile_n")
        assert outcome(table) == "exact"


@scenario
def outside_a_capture_the_gain_must_exceed_the_host_time():
    table = table_of(measured(16, vendor_us=14.0), measured(32, vendor_us=16.0), measured(64), host_us=5)
    assert [outcome(table, m) for m in (16, 20, 32, 40)] == ["host time", "host time", "exact", "nearest"]
    assert outcome(table_of(measured(16, vendor_us=11.0))) == "host time"


@scenario
def in_a_capture_the_gain_must_exceed_the_conversions():
    x, weight = operands(16)
    transposed = x.cpu().t().contiguous().to("npu").t()
    for vendor_us, fallbacks in (10.3, {"conversions": 1}), (14.0, {}):
        ascmm.warm_up(table := table_of(measured(16, vendor_us=vendor_us)))
        ascmm.reset_stats()
        with torch.npu.graph(torch.npu.NPUGraph()):
            ascmm.linear(x, weight, table=table)
            ascmm.linear(transposed, weight, table=table)
        assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (2 - len(fallbacks), fallbacks)


@scenario
def a_new_m_costs_no_search_and_no_check_where_no_kernel_will_run():
    table = table_of(measured(16, vendor_us=14.0), measured(64, vendor_us=14.0), measured(128, VENDOR))
    table.expects_captures = False
    with mock.patch("ascmm.lookup.catalogue.borrow") as search:
        calls = runtime_calls(lambda: [ascmm.linear(*operands(m), table=table) for m in (7, 20, 70, 120)])
    assert ascmm.stats().fallbacks == {"no evidence": 2, "host time": 1, "vendor wins": 1}
    assert not search.called and "rtKernelLaunch" not in {each["call"] for each in calls}


@scenario
def the_m_of_a_graph_is_logged_as_it_is():
    with tempfile.TemporaryDirectory() as folder, ascmm.log_misses(path := Path(folder, "misses.csv")) as log:
        inputs = [operands(m) for m in (32, 24, 20)]
        ascmm.linear(*inputs[0])
        with torch.npu.graph(torch.npu.NPUGraph()):
            ascmm.linear(*inputs[1])
        ascmm.linear(*inputs[2])
        log.flush()
        assert {each.problem.m: each.count for each in ascmm.read_shapes(path)} == {32: 2, 24: 1}


@scenario
def warm_up_uploads_for_other_m_too():
    table, (x, weight) = table_of(measured(16, MDL)), operands(21)
    assert ascmm.warm_up(table, m=[21, 4096]) == 2
    assert [each["call"] for each in runtime_calls(lambda: ascmm.linear(x, weight, table=table))] == ["rtKernelLaunch"]


@scenario
def only_current_device_evidence_launches_unless_the_caller_allows_more():
    estimate, stale = winner((16, N, K)), aged(measured(16), cann="7.0")
    assert outcome(table_of(estimate)) == "estimate"
    assert outcome(table_of(winner((16, N, K), backend="camodel"), allow_stale=True)) == "estimate"
    assert outcome(table_of(estimate, allow_estimates=True)) == "exact"
    assert outcome(table_of(allow_estimates=True)) == "no evidence"
    assert outcome(table_of(stale, allow_estimates=True)) == outcome(table_of(stale), 17) == "stale"
    assert outcome(table_of(stale, allow_stale=True)) == "exact"
    assert outcome(table_of(measured(16, VENDOR))) == "vendor wins"
    assert outcome(table_of(measured(16, vendor_us=None))) == "no evidence"
    assert outcome(table_of(measured(16, soc="Ascend910B4"))) == "other chip"
    assert [outcome(table_of(measured(16)), m) for m in (20, 100)] == ["nearest", "no evidence"]
    board().configure(cores=10)
    assert outcome(table_of(measured(16))) == "other chip"


@scenario
def a_path_selects_the_results_of_this_hosts_chip():
    with tempfile.TemporaryDirectory() as folder:
        assert outcome(write(Path(folder, "all.db"), [measured(16), measured(16, soc="Ascend910B4")])) == "exact"


@scenario
def a_whole_fractal_nz_weight_is_read_and_other_private_formats_go_to_torch():
    import torch_npu

    x, weight = operands(16)
    table = table_of(measured(16), winner(Problem(16, N, K, layout="nz"), backend="npu", vendor_us=500.0))
    part_of_nz = torch_npu.npu_format_cast(torch.cat([weight * 0, weight]), 29)[N:]
    calls = [(x, torch_npu.npu_format_cast(weight, 3)), (x, part_of_nz), (torch_npu.npu_format_cast(x, 29), weight)]
    for arguments in [(x, weight), (x, torch_npu.npu_format_cast(weight, 29)), *calls]:
        assert_right(ascmm.linear(*arguments, table=table), x, weight)
    assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (2, {"private format": 3})


@scenario
def a_row_of_a_fractal_nz_matrix_is_not_read_as_a_vector():
    import torch_npu

    for problem, names in [(Problem(1, N, K, bias=True), ["x", "bias"]), (Problem(1, N, K, "int8", "bf16"), ["scale"])]:
        call, table = Call(problem, "npu"), table_for(problem)
        for name in names:
            vector = call.arguments[name].flatten()
            row = torch_npu.npu_format_cast(torch.stack([vector] * 2), 29)[0]
            ascmm.reset_stats()
            plain, private = call(table, **{name: vector}), call(table, **{name: row})
            torch.testing.assert_close(private.cpu(), plain.cpu(), atol=0.05, rtol=0.02)
            assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (1, {"private format": 1})


@scenario
def packing_leaves_torch_npus_settings_alone():
    for allowed in (True, False):
        torch.npu.config.allow_internal_format = allowed
        ascmm.pack(operands(16)[1])
        assert torch.npu.config.allow_internal_format == allowed


@scenario
def bmm_reads_a_fractal_nz_weight():
    call = Call(problem := Problem(9, 40, 70, "bf16", layout="kn_nz", batch=3), "npu", vendors_nz=True)
    call.assert_right(call(table_of(winner(problem, backend="npu", vendor_us=500.0))))
    assert ascmm.stats().last.problem == problem


@scenario
def without_a_winner_the_vendors_op_runs_and_the_host_never_waits():
    others = (
        Problem(9, 40, 70, "int8"),
        Problem(9, 40, 70, "int8", "fp16", True, "nz"),
        Problem(9, 40, 70, "int8", groups=3),
    )
    for problem in (*VARIANTS.values(), *others):
        call, before = Call(problem, "npu", vendors_nz=True), len(board().calls)
        y = call(table_of(measured(16, VENDOR)))
        assert [each["call"] for each in board().calls[before:]] == ["torch.matmul"]
        call.assert_right(y)


@scenario
def the_rival_of_quantised_experts_is_one_op_of_the_vendors_and_passes_its_check():
    from ascmm.backends.npu import NpuBackend

    backend = NpuBackend("Ascend910B3", 0)
    backend._lock.release()
    for name in "grouped w4a8", "swiglu w8a8", "swiglu w4a8":
        [result] = backend.measure(replace(VARIANTS[name], n=128, k=256), make_target("npu"), [VENDOR], samples=3)
        assert (result.reason, result.latency_us) == ("", pytest.approx(board().options.vendor_us)), name


@scenario
def quantised_experts_are_checked_against_the_vendors_op_on_the_callers_weight():
    for name in "grouped w4a8", "swiglu w8a8", "swiglu w4a8":
        problem = replace(VARIANTS[name], n=128, k=256)
        table, right, wrong = table_for(problem), *(Call(replace(problem, m=m), "npu") for m in (10, 11))
        board().configure(faults=[{"kind": "wrong", "m": 11}])
        with mock.patch("ascmm.dispatch.first_use.LARGE_BYTES", 0):
            assert (served(right, table), served(wrong, table)) == ("nearest", "found wrong"), name
        right.assert_right(right(None, counts=right.arguments["counts"].cumsum(0), cumulative=True))


@scenario
def any_limit_launches_in_a_capture_after_a_warm_up():
    call = Call(VARIANTS["swiglu w8a8"], "npu")
    with mock.patch("ascmm.dispatch.warming.SCALE_DTYPES", [torch.float32]):  # test_end_to_end has the other types
        ascmm.warm_up(table := table_for(call.problem))
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        outputs = call(table, limit=3.0)
    graph.replay()
    call.assert_right(outputs, limit=3.0)
    assert ascmm.stats().exact == 1


@scenario
def a_broken_toolchain_warns_once_and_falls_back():
    table = table_of(measured(16))
    broken = mock.patch("ascmm.runtime.launcher.prepare", side_effect=ascmm.BackendError("no bisheng"))
    with broken, TestCase().assertLogs("ascmm", logging.WARNING) as logs:
        assert [outcome(table, m) for m in (16, 17)] == ["build failed"] * 2
    assert len(logs.output) == 1 and "no bisheng" in logs.output[0]


@scenario
def what_a_launch_points_to_outlives_its_route():
    table, (x, weight) = table_of(measured(13, MDL)), operands(13)
    before = set(board().allocations)
    ascmm.linear(x, weight, table=table)
    assert (uploaded := set(board().allocations) - before)
    del table
    forget_routes()
    gc.collect()
    assert uploaded <= set(board().allocations)


@scenario
def another_m_compiles_nothing_new():
    table = table_of(measured(1), measured(64), measured(4096))
    ascmm.warm_up(table)
    calls = runtime_calls(lambda: ascmm.warm_up(table, m=[2, 3, 17, 100, 333]))
    assert "rtDevBinaryRegister" not in {each["call"] for each in calls}


@scenario
def sixteen_threads_agree_with_one():
    table, (x, weight) = table_of(measured(4), measured(16, MDL)), operands(16)

    def products(_):
        return torch.cat([ascmm.linear(x[:m], weight, table=table).cpu() for m in (4, 5, 16)])

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(products, range(16)))
    assert torch.equal(torch.stack(results), products(0).expand(16, -1, -1))
    assert (ascmm.stats().exact, ascmm.stats().nearest) == (34, 17)


def plant(kind="wrong", **where):
    board().options.faults.append({"kind": kind, **where})


@contextmanager
def capturing():
    """The double has no graphs, but it refuses to copy between host and device during a capture."""
    with mock.patch.dict(board().captures, {None: []}):
        yield


def served(call, table, **changes):
    """As `outcome`, for any call."""
    ascmm.reset_stats()
    call.assert_right(call(table, **changes))
    return next(iter(ascmm.stats().fallbacks), None) or ascmm.stats().last.source


def table_for(problem, **options):
    return table_of(
        winner(problem, default_config(problem, make_target()), **{"backend": "npu", "vendor_us": 900.0} | options)
    )


@scenario
def a_neighbours_config_is_checked_once_and_a_wrong_one_never_launched_again():
    with tempfile.TemporaryDirectory() as folder, TestCase().assertLogs("ascmm", logging.WARNING) as logs:
        table = ascmm.load(write(Path(folder, "tuned.db"), [measured(16)]))
        plant(kernel="ascmm_direct", m=20)
        plant("lazy", kernel="ascmm_direct", m=22)
        zeros, weight, state = torch.zeros(20, K).half().to("npu"), operands(20)[1], torch.get_rng_state()
        assert not ascmm.linear(zeros, weight, table=table).cpu().any()
        assert torch.equal(state, torch.get_rng_state())
        for _ in range(2):
            assert [outcome(table, m) for m in (16, 20, 21, 22)] == ["exact", "found wrong", "nearest", "found wrong"]
            board().options.faults.clear()
            table.reload()
    launches = [each["m"] for each in board().calls if each["call"] == "rtKernelLaunch"]
    assert [launches.count(m) for m in (16, 20, 21, 22)] == [4, 1, 5, 1] and len(logs.output) == 2


@scenario
def a_stale_or_simulated_winner_is_checked_too():
    plant(kernel="ascmm_direct")
    assert outcome(table_of(aged(measured(16), cann="7.0"), allow_stale=True)) == "found wrong"
    assert outcome(table_of(winner((32, N, K)), allow_estimates=True), 32) == "found wrong"


@scenario
def every_variant_is_checked_at_another_m():
    for problem in VARIANTS.values():
        table, right, wrong = table_for(problem), *(Call(replace(problem, m=m), "npu") for m in (10, 11))
        board().configure(faults=[{"kind": "wrong", "m": 11}])
        assert (served(right, table), served(wrong, table)) == ("nearest", "found wrong"), problem


@scenario
def a_form_that_tuning_did_not_see_is_checked_and_its_failure_stops_every_form():
    grouped, batched = (Call(VARIANTS[name], "npu") for name in ("grouped w8a8", "batched"))
    heads_inside = batched.arguments["a"].transpose(0, 1).contiguous().transpose(0, 1)
    for call, changes, fault in [
        (grouped, {"scale": grouped.arguments["scale"].bfloat16()}, {"scale_type": 1}),
        (grouped, {"counts": grouped.arguments["counts"].cumsum(0), "cumulative": True}, {"cumulative": 1}),
        (batched, {"a": heads_inside}, {"x_pitch": heads_inside.stride(1)}),
    ]:
        forget_checks()
        board().configure()
        assert served(call, table_for(call.problem), **changes) == "exact"
        forget_checks()
        plant(**fault)
        table = table_for(call.problem)
        outcomes = [served(call, table), served(call, table, **changes), served(call, table)]
        assert outcomes == ["exact", "found wrong", "found wrong"], fault


@scenario
def a_large_weight_is_not_copied_and_proves_nothing_until_it_is_loaded():
    n, k = 1040, 512
    table, x = (
        table_of(winner((16, n, k), {"family": "direct"}, backend="npu", vendor_us=500.0)),
        torch.randn(20, k).half().to("npu"),
    )
    garbage = torch.randint(-(2**15), 2**15, (n, k), dtype=torch.int16).view(torch.float16)
    half_loaded = torch.cat([torch.randn(n // 2, k), torch.zeros(n // 2, k)])
    weight = torch.empty(n, k, dtype=torch.float16, device="npu")
    for blank in (torch.zeros(n, k), torch.ones(n, k), garbage, half_loaded):
        ascmm.linear(x, weight.copy_(blank), table=table)
    assert ascmm.stats().fallbacks == {"not checked": 4}
    weight.copy_(torch.randn(n, k) / 64)
    sizes = []

    class Watched(dict):
        def __setitem__(self, address, size):
            sizes.append(size * (address != weight.data_ptr()))
            super().__setitem__(address, size)

    with mock.patch.object(board(), "allocations", Watched(board().allocations)):
        assert_right(ascmm.linear(x, weight, table=table), x, weight)
        assert ascmm.warm_up(table, m=[21], model=torch.nn.ParameterList([weight])) == 2
    assert ascmm.stats().nearest == 1 and 0 < max(sizes) < weight.nbytes / 4


@scenario
def a_capture_launches_what_warm_up_has_checked_and_nothing_else():
    grouped, batched = (Call(replace(VARIANTS[name], m=10), "npu") for name in ("grouped w8a8", "batched"))
    as_served = {"scale": grouped.arguments["scale"].bfloat16(), "counts": grouped.arguments["counts"].cumsum(0)}
    heads_inside = batched.arguments["a"].transpose(0, 1).contiguous().transpose(0, 1)
    for call, changes in [(grouped, as_served | {"cumulative": True}), (batched, {"a": heads_inside})]:
        table = table_for(replace(call.problem, m=9))
        ascmm.reset_stats()
        with capturing():
            before = call(table, **changes)
        assert ascmm.warm_up(table, m=[10]) == 2
        with capturing():
            after = call(table, **changes)
        call.assert_right(before), call.assert_right(after)
        assert (ascmm.stats().fallbacks, ascmm.stats().nearest) == ({"first call in a capture": 1}, 1)
    plant(m=11)
    assert ascmm.warm_up(table, m=[11]) == 1


@scenario
def no_time_for_the_rival_is_no_evidence_even_for_int8_or_a_packed_weight():
    for problem in (Problem(9, 64, 96, "int8"), Problem(9, 64, 96, "fp32", layout="nz"), *VARIANTS.values()):
        assert served(Call(problem, "npu"), table_for(problem, vendor_us=None)) == "no evidence"
    packed = Call(Problem(16, N, K, "bf16", layout="nz"), "npu")
    assert served(packed, table_of(winner(packed.problem, VENDOR, backend="npu"))) == "vendor wins"
    assert served(packed, table_for(packed.problem)) == "exact"
    assert type(packed.arguments["weight"]) is torch.Tensor


@scenario
def an_nz_weight_in_another_shape_than_it_was_cast_goes_to_torch():
    import torch_npu

    table, (x, weight) = table_for(Problem(16, N, K, layout="nz")), operands(16)
    wraps = torch.Tensor.detach, lambda view: torch.nn.Parameter(view, False)
    for shape, wrap, inference in itertools.product([(N, K), (3, 16, K), (2 * N, K // 2)], wraps, (False, True)):
        with torch.inference_mode(inference):
            view = wrap(torch_npu.npu_format_cast(weight.view(shape), 29).view(N, K))
            assert_right(ascmm.linear(x, view, table=table), x, weight)
    assert (ascmm.stats().exact, ascmm.stats().fallbacks) == (4, {"private format": 8})


@scenario
def whole_numbers_in_int64_are_refused_or_in_a_capture_taken_as_numbers():
    x, weight = (torch.ones(rows, 32, dtype=torch.int8).to("npu") for rows in (16, 32))
    table, scale = table_for(Problem(16, 32, 32, "int8", "fp16")), ascmm.pack_scale(torch.full([32], 2)).to("npu")
    assert ascmm.quant_linear(x, weight, scale, table=table).cpu().unique().tolist() == [64]
    assert [each["call"] for each in runtime_calls(lambda: ascmm.quant_linear(x, weight, scale, table=table))] == [
        "rtKernelLaunch"
    ]
    for shape in ([], [1], [32]):
        numbers = torch.full(shape, -2).to("npu")
        with pytest.raises(ascmm.InputError, match="-2 is not one"):
            ascmm.quant_linear(x, weight, numbers, table=table)
        with capturing():
            y = ascmm.quant_linear(x, weight, numbers, table=table)
        assert y.cpu().unique().tolist() == [-64]
    with pytest.raises(ascmm.InputError, match="3 is not one"):
        ascmm.grouped_linear(
            x, weight[None], torch.tensor([16]).to("npu"), table=table, scale=torch.full([1, 32], 3).to("npu")
        )


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_the_npu(npu_process, name):
    npu_process.submit(play, name).result()
