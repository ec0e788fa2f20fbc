"""What the tuner may expect of any back end."""

from dataclasses import replace
from unittest import mock

import pytest

from ascmm import Config, Problem, runtime
from ascmm.search_spaces import resolve
from tests.backends.conftest import on

pytestmark = on("sim", "camodel", "npu", "hardware")
RAGGED = Problem(64, 128, 200)
DIRECT = Config(family="direct")


@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (RAGGED, {"family": "direct", "tile_m": 48, "tile_n": 48, "tile_k": 64}),
        (RAGGED, {"family": "norm"}),
        (Problem(33, 80, 200, bias=True, layout="kn"), {"family": "mdl"}),
        (Problem(1, 72, 264, "bf16", bias=True), {"family": "direct", "tile_k": 64, "split_k": 3}),
        (Problem(17, 40, 72, "fp32"), {"family": "direct", "tile_k": 32, "split_k": 2}),
        (Problem(17, 40, 72, "int8", bias=True), {"family": "direct"}),
        (Problem(17, 40, 72, "int8", "fp16", layout="nz"), {"family": "direct"}),
    ],
    ids=str,
)
def test_a_legal_config_passes_its_check_and_has_a_time(bench, problem, config):
    result = bench.backend.check(problem, bench.target, resolve(problem, bench.target, config))

    assert (result.status, result.reason, result.checked) == ("ok", "", True), result
    assert 0 < min(result.samples_us) <= result.latency_us <= max(result.samples_us)
    assert set(result.pipe_shares) <= {
        "mte2",
        "mte1",
        "cube",
        "fixpipe",
        "scalar",
        "vector",
        "mte3",
        "v.mte2",
        "v.scalar",
    }
    assert all(0 <= share <= 1 for share in result.pipe_shares.values())


def test_results_come_in_the_order_asked_and_a_failure_spares_the_rest(bench):
    slow = Config(family="direct", tile_m=16, tile_n=16, tile_k=64, l1_stages=1, l0_stages=1, blocks=1)
    overflowing = Config(family="direct", tile_n=256, base_k=256, tile_k=256)

    results = bench.backend.measure(RAGGED, bench.target, [slow, overflowing, DIRECT, slow], samples=3)

    assert [result.status for result in results] == ["ok", "illegal", "ok", "ok"]
    assert "L0B" in results[1].reason and results[1].latency_us is None
    assert min(results[0].latency_us, results[3].latency_us) > 1.5 * results[2].latency_us


def test_no_configs_give_no_results(bench):
    assert bench.backend.measure(RAGGED, bench.target, []) == []


def test_a_warm_cache_is_faster_than_a_cold_one(bench):
    decode = Problem(1, 640, 1024)
    cold, warm = (
        bench.backend.measure(decode, replace(bench.target, cache=cache), [DIRECT], samples=5)[0]
        for cache in ("cold", "warm")
    )
    assert warm.latency_us < cold.latency_us


def test_vendor_runs_on_an_npu_only(bench):
    result = bench.backend.check(RAGGED, bench.target, Config(family="vendor"))

    assert result.status == ("ok" if bench.target.backend == "npu" else "illegal")


@pytest.mark.parametrize("shortened", ["m", "k"])
def test_a_kernel_that_computes_something_else_is_wrong(bench, shortened):
    def plan(*arguments, plan=runtime.plan):
        launch = plan(*arguments)
        return replace(launch, arguments={**launch.arguments, shortened: launch.arguments[shortened] - 1})

    with mock.patch.object(runtime, "plan", plan):
        result = bench.backend.check(RAGGED, bench.target, DIRECT)

    assert result.status == "wrong" and result.reason and result.latency_us is None
