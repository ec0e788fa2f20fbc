"""What npu and camodel do about a device that crashes, hangs, lies or is noisy."""

import os
import pickle
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from ascmm import BackendError, Config, Problem, runtime
from ascmm.backends import DeviceFault, Request, open_backend, sim
from ascmm.backends.base import blaming
from ascmm.problems import with_live_rows
from ascmm.records import VENDOR, Measurement
from ascmm.simulator import Unsupported
from tests.backends.conftest import on

PROBLEM = Problem(32, 96, 128)
GOOD, BAD = Config(family="direct", tile_n=32), Config(family="direct", tile_n=48)
both = on("npu", "camodel")


def launches(bench, **matching):
    return [call for call in bench.board.calls if call.items() >= {"call": "rtKernelLaunch", **matching}.items()]


@both
@pytest.mark.parametrize(("kind", "status"), [("stall", "timeout"), ("exception", "crashed")])
def test_a_fault_poisons_the_process_and_names_its_config(bench, kind, status):
    bench.board.configure(faults=[{"kind": kind, "tile_n": 48}])

    with pytest.raises(DeviceFault, match="CANN error 5070") as raised:
        bench.backend.measure(PROBLEM, bench.target, [GOOD, BAD, VENDOR])

    fault = pickle.loads(pickle.dumps(raised.value))
    assert (fault.status, fault.config) == (status, BAD)


def test_a_fault_during_timing_names_its_config_too(bench):
    bench.board.configure(faults=[{"kind": "exception", "tile_n": 48, "profiled": True}])

    with pytest.raises(DeviceFault) as raised:
        bench.backend.measure(PROBLEM, bench.target, [GOOD, BAD, VENDOR])

    assert (raised.value.status, raised.value.config) == ("crashed", BAD)


@both
@pytest.mark.parametrize(("kind", "reason"), [("wrong", "y[0, 0] is"), ("lazy", "never"), ("vandal", "never")])
def test_a_lying_kernel_is_wrong_and_the_next_is_not_blamed(bench, kind, reason):
    bench.board.configure(faults=[{"kind": kind, "tile_n": 48}])

    before, bad, after = bench.backend.measure(PROBLEM, bench.target, [GOOD, BAD, Config(family="direct")])

    assert [before.status, bad.status, after.status] == ["ok", "wrong", "ok"]
    assert reason in bad.reason and bad.latency_us is None


@both
def test_a_fused_kernel_runs_in_batch_mode_and_its_outputs_are_compared(bench):
    fused = Problem(12, 128, 64, "int8", groups=2, epilogue="swiglu_quant")
    configs = [Config(family="w8a8", tile_n=width, blocks=2) for width in (32, 48)]
    bench.board.configure(faults=[{"kind": "lazy", "tile_n": 48}])

    good, bad = bench.backend.measure(fused, bench.target, configs, samples=1)

    assert good.checked and bad.status == "wrong"


def test_a_wrong_vendor_kernel_is_the_one_rejected(bench):
    bench.board.configure(faults=[{"kind": "wrong", "kernel": "vendor"}])

    results = bench.backend.measure(PROBLEM, bench.target, [VENDOR, GOOD], samples=1)

    assert [result.status for result in results] == ["wrong", "ok"]


@both
def test_a_kernel_with_a_hazard_never_reaches_the_device(bench):
    def plan(*arguments, plan=runtime.plan):
        launch = plan(*arguments)
        return replace(launch, arguments={**launch.arguments, "m": 1000})  # it would read past x

    with mock.patch.object(runtime, "plan", plan):
        result = bench.backend.check(PROBLEM, bench.target, GOOD)

    assert result.status == "wrong" and ".py:" in result.reason
    assert not launches(bench)


@both
def test_a_hazard_check_that_could_not_run_is_reported(bench):
    assert bench.backend.check(PROBLEM, bench.target, GOOD).reason == ""

    with mock.patch.object(sim, "hazards", side_effect=Unsupported("the operation ascendc.new")):
        result = bench.backend.check(PROBLEM, bench.target, GOOD)

    assert result.status == "ok" and result.checked
    assert result.reason.startswith("not checked for hazards: ") and "ascendc.new" in result.reason


@both
def test_a_hazard_check_that_was_cut_short_leaves_the_config_unchecked(bench):
    with mock.patch.object(sim, "hazards", return_value=Measurement("ok", 1.0, "not checked on 3 of 20 cores")):
        assert bench.backend.check(PROBLEM, bench.target, GOOD).is_unfinished


@pytest.mark.parametrize(
    "problem",
    [
        Problem(8, 48, 32, "int8", "bf16", layout="kn_nz", groups=2),
        Problem(8, 32, 40, "bf16", layout="kn_nz", groups=2),
        Problem(8, 1, 32, layout="nz"),
        Problem(8, 32, 1, "int8", layout="kn_nz"),
        Problem(2, 65536, 2, "int8"),
        Problem(2, 65536, 2, "int8", layout="kn"),
        Problem(2, 2, 65536, "int8", "fp16"),
        Problem(65536, 2, 2, "int8", x_layout="km"),
        Problem(4, 65536, 2, layout="kn", groups=2),
        Problem(8, 33, 31, "int8", "bf16", weight_dtype="int4"),
        Problem(8, 32, 32, "bf16", "fp32", layout="nz"),
        Problem(8, 32, 32, "fp32", layout="nz"),
    ],
    ids=str,
)
def test_the_rival_is_timed_at_the_edges_of_what_the_vendor_takes(bench, problem):
    (result,) = bench.backend.measure(problem, bench.target, [VENDOR], samples=1)

    assert result.checked and result.latency_us >= bench.board.options.vendor_us, result.reason


def test_the_vendors_int8_op_takes_any_n_that_is_not_the_last_stored_axis(bench):
    import torch_npu

    with mock.patch.object(torch_npu, "npu_quant_matmul", wraps=torch_npu.npu_quant_matmul) as op:
        bench.backend.measure(Problem(2, 65537, 2, "int8"), bench.target, [VENDOR], samples=1)

    assert op.called


@both
def test_a_config_that_does_not_compile_has_crashed(bench):
    unbuilt = Problem(32, 96, 128, "fp32", bias=True, layout="nz")

    with mock.patch.dict(os.environ, STANDIN_REJECT="ascmm_direct"):
        failed, other = bench.backend.measure(unbuilt, bench.target, [GOOD, Config(family="norm")], samples=1)

    assert failed.status == "crashed" and "planted compiler failure" in failed.reason
    assert other.status == "ok"


def test_times_are_the_devices_own_whatever_the_host_does(bench):
    bench.board.configure(jitter_us=150)  # a launch meets it several times, and all of that is under HOST_DELAY_US
    configs = [GOOD, BAD, Config(family="mdl")]

    results = bench.backend.measure(PROBLEM, bench.target, configs, samples=4, leader_us=1)

    for config, result in zip(configs, results, strict=True):
        truth = sim.SimBackend().check(PROBLEM, bench.target, config)
        assert result.samples_us == pytest.approx([truth.latency_us] * 4, abs=1e-3)
        assert result.pipe_shares == pytest.approx(truth.pipe_shares, abs=1e-3)


def test_a_mixed_kernel_is_reported_so_that_the_profiler_finds_its_pipes(bench):
    problem, config = Problem(32, 96, 128, "int8", "bf16"), Config(family="w8a8")

    (result,) = bench.backend.measure(problem, bench.target, [config], samples=1)

    assert result.pipe_shares["mte2"] > 0


@on("camodel")
def test_the_model_is_timed_by_its_clock_less_an_empty_launch(bench):
    problem = Problem(16, 96, 256)
    truth = sim.SimBackend().check(problem, bench.target, GOOD).latency_us

    result = bench.backend.check(problem, bench.target, GOOD)

    assert result.latency_us == pytest.approx(truth - bench.board.profile().launch_us, abs=1e-2)
    calls = [call["call"] for call in bench.board.calls]
    assert calls.count("rtMalloc") == calls.count("rtFree") > 0


def test_every_task_of_a_sample_counts(bench):
    bench.board.configure(vendor_us=80)  # in two tasks

    [vendor] = bench.backend.measure(PROBLEM, bench.target, [VENDOR], samples=2)

    assert vendor.latency_us == pytest.approx(80) and vendor.bounding_pipe == "mte2"


def test_configs_share_one_profile_and_take_turns(bench):
    bench.board.configure(noise=0.05)

    results = bench.backend.measure(PROBLEM, bench.target, [GOOD, BAD], samples=5)

    assert [call["call"] for call in bench.board.calls].count("torch_npu.profile") == 1
    assert [call["tile_n"] for call in launches(bench, kernel="ascmm_direct")][-10:] == [32, 48] * 5
    for result in results:
        assert len(set(result.samples_us)) == 5 and result.latency_us == np.median(result.samples_us)


def test_a_hopeless_config_gets_few_samples(bench):
    bench.board.configure(faults=[{"kind": "slow", "tile_n": 48}])

    good, slow = bench.backend.measure(PROBLEM, bench.target, [GOOD, BAD], samples=10, leader_us=3)

    assert (len(good.samples_us), len(slow.samples_us), slow.status) == (10, 3, "ok")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exports": False}, "exported no kernel_details.csv"),
        ({"faults": [{"kind": "unprofiled", "kernel": "ascmm_empty"}]}, "0 rows of ascmm_empty"),
        ({"faults": [{"kind": "unprofiled", "kernel": "ascmm_direct"}]}, "lost rows of direct"),
        ({"faults": [{"kind": "unprofiled", "kernel": "vendor"}]}, "lost rows of vendor"),
    ],
)
def test_a_profile_with_something_missing_is_an_error_and_never_a_time(bench, options, message, tmp_path):
    bench.board.configure(**options)

    with pytest.raises(BackendError, match=message), mock.patch("tempfile.tempdir", str(tmp_path)):
        bench.backend.measure(PROBLEM, bench.target, [GOOD, VENDOR], samples=2)


def test_a_failed_export_is_tried_again_and_its_logs_are_kept(bench, tmp_path):
    bench.board.configure(failed_exports=2)

    with mock.patch("tempfile.tempdir", str(tmp_path)):
        result = bench.backend.check(PROBLEM, bench.target, GOOD)

    assert result.status == "ok"
    assert len(list(tmp_path.glob("ascmm-profile-*-failed"))) == 2


def test_an_error_from_the_task_queue_is_read_past_its_first_line():
    queued = "The Inner error is reported as above.\n[ERROR] (PID:507015, Device:0)\nerror code is 507014"

    with pytest.raises(DeviceFault, match="cube core timed out") as raised, blaming(GOOD):
        raise RuntimeError(queued)

    assert raised.value.status == "timeout"


def test_a_full_device_is_not_the_fault_of_a_config(bench):
    full = RuntimeError("NPU out of memory. Tried to allocate 2.00 MiB")

    with mock.patch("torch.empty", side_effect=full), pytest.raises(BackendError, match="no memory left"):
        bench.backend.check(PROBLEM, bench.target, Config(family="direct", tile_k=64, split_k=2))


def test_a_device_takes_one_tuner_under_any_numbering(bench):
    with (
        mock.patch("ascmm.backends.npu.LOCK_PATIENCE_S", 0),
        mock.patch.dict(os.environ, ASCEND_RT_VISIBLE_DEVICES="5,0"),
        pytest.raises(BackendError, match="NPU 0 is in use by another tuner"),
    ):
        open_backend("npu", bench.target.soc, device=1)


def test_a_device_that_is_not_there_is_named(bench):
    with pytest.raises(BackendError, match="no NPU 2: this host shows 2"):
        open_backend("npu", bench.target.soc, device=2)


def test_padded_experts_are_timed_with_their_live_rows(bench):
    experts = Problem(256, 64, 128, groups=4)

    def times(problem):
        return bench.backend.measure(problem, bench.target, [Config(family="direct", tile_m=16), VENDOR], samples=1)

    (ours, rival), (whole, _) = times(with_live_rows(experts, 16)), times(experts)

    assert ours.checked and rival.checked and ours.latency_us < whole.latency_us


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_shapes_share_one_profile_and_each_gets_its_own_times(bench, cache):
    target, problems = replace(bench.target, cache=cache), [PROBLEM, Problem(16, 96, 512), Problem(48, 96, 128)]
    bench.board.configure(faults=[{"kind": "wrong", "tile_n": 48, "k": 512}])

    replies = bench.backend.measure_together([Request(each, target, [GOOD, BAD], samples=2) for each in problems])

    assert [call["call"] for call in bench.board.calls].count("torch_npu.profile") == 1
    assert [bad.status for _, bad in replies] == ["ok", "wrong", "ok"]
    for problem, (good, _) in zip(problems, replies, strict=True):
        (truth,) = sim.SimBackend().measure(problem, target, [GOOD])
        assert good.checked and good.samples_us == pytest.approx([truth.latency_us] * 2, abs=1e-3)


def test_a_known_hazard_stands_and_only_a_pass_spares_the_check_of_the_numbers(bench):
    passed = bench.backend.check(PROBLEM, bench.target, GOOD)
    bench.board.configure(faults=[{"kind": "lazy", "tile_n": 32}])

    def status(known):
        with mock.patch.object(sim, "hazards", side_effect=AssertionError):
            (result,) = bench.backend.measure(PROBLEM, bench.target, [GOOD], samples=1, known={GOOD: known})
        return result.status, result.reason

    assert status(Measurement("wrong", reason="a race")) == ("wrong", "a race") and not launches(bench)
    assert status(passed) == ("ok", "")
    assert "never written" in status(Measurement("ok"))[1]
