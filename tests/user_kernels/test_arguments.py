"""What real kernels take: structs, any constant, derived arguments, and a place in a compiled graph."""

import runpy
from pathlib import Path

import asc
import numpy as np
import pytest
import torch
from asc.language.core.struct import Field, Struct
from asc.runtime.config import KernelType

import ascmm
from tests.user_kernels.relu import SIM, N, arguments, define

LINEAR = runpy.run_path(str(Path(__file__).parents[2] / "examples/tuned_linear.py"))


class Plan(Struct):
    n = Field(asc.int32)
    tile = Field(asc.int32)


@asc.jit(kernel_type=KernelType.AIV_ONLY, insert_sync=False)
def scaled(
    plan: Plan, x: asc.GlobalAddress, scratch: asc.GlobalAddress, y: asc.GlobalAddress,
    factor: float, dtype: asc.ConstExpr,
):  # fmt: skip
    """y = factor * x, by way of the scratch."""
    asc.init_soc_state()
    source, middle, result = asc.GlobalTensor(), asc.GlobalTensor(), asc.GlobalTensor()
    source.set_global_buffer(x)
    middle.set_global_buffer(scratch)
    result.set_global_buffer(y)
    values = asc.LocalTensor(dtype, asc.TPosition.VECCALC, 0, plan.tile)
    for start in range(0, plan.n, plan.tile):
        asc.data_copy(values, source[start], count=plan.tile)
        asc.pipe_barrier(asc.PipeID.PIPE_ALL)
        asc.data_copy(middle, values, count=plan.tile)
        asc.pipe_barrier(asc.PipeID.PIPE_ALL)
        asc.data_copy(values, middle, count=plan.tile)
        asc.pipe_barrier(asc.PipeID.PIPE_ALL)
        asc.muls(values, values, factor, count=plan.tile)
        asc.pipe_barrier(asc.PipeID.PIPE_ALL)
        asc.data_copy(result[start], values, count=plan.tile)
        asc.pipe_barrier(asc.PipeID.PIPE_ALL)


def plan_and_scratch(x, tile):
    return {"plan": Plan(n=x.shape[0], tile=tile), "scratch": np.empty(tile, np.float32), "blocks": 1}


def decorated(**options):
    usual = {"configs": [{"tile": 64}, {"tile": 256}], "derive": plan_and_scratch, "outputs": "y", "key": "x"}
    return ascmm.tunable(reference=lambda x, factor: x * factor, **usual | options)(scaled)


def test_derive_gives_a_struct_a_workspace_and_the_blocks_wherever_the_kernel_has_them(tmp_path):
    kernel, (x, y, _) = decorated(), arguments(512)
    assert kernel.tune(x, y, 3.0, asc.float32, db=tmp_path / "tuned.db", **SIM).config.knobs == {"tile": 256}
    kernel(x, y, torch.tensor(2.0), dtype=asc.float32)
    assert (y == 2 * x).all() and ascmm.stats().last.source == "exact"


def test_a_struct_or_a_dtype_that_changes_is_another_call():
    kernel, (x, y, _) = decorated(configs=[{"blocks": 1}], derive=None), arguments(512)
    plan, scratch = Plan(n=512, tile=64), np.empty(64, np.float32)
    kernel(plan, x, scratch, y, 3.0, asc.float32)
    with pytest.raises(ascmm.AscmmError, match="no config is right"):
        kernel(plan, x, scratch, y, 3.0, asc.int32)
    plan.n = 256
    with pytest.raises(ascmm.AscmmError, match="never written"):
        kernel(plan, x, scratch, y, 3.0, asc.float32)
    y[:] = 0
    kernel(Plan(n=512, tile=64), x, scratch, y, 3.0, asc.float32)
    assert (y == 3 * x).all()


def test_blocks_may_name_what_derive_gives():
    def derive(x, tile):
        return {"plan": Plan(n=len(x), tile=tile), "scratch": np.empty_like(x)}

    x, y, _ = arguments(64)
    decorated(derive=derive, blocks=lambda plan: plan.n // plan.tile)(x, y, 3.0, asc.float32)
    assert (y == 3 * x).all()


def test_a_float_that_derive_names_is_checked_for_each_value():
    def derive(x, tile, factor):
        return plan_and_scratch(x, tile) | {"plan": Plan(n=len(x) // int(factor), tile=tile)}

    kernel, (x, y, _) = decorated(derive=derive), arguments(512)
    kernel(x, y, 1.5, asc.float32)
    with pytest.raises(ascmm.AscmmError, match="never written"):
        kernel(x, y, 2.5, asc.float32)


@pytest.mark.parametrize(
    ("floor", "constants"),
    [
        ("float(given[2].sizeof())", [(asc.half, asc.float32, each) for each in (asc.half, asc.float32)]),
        ("given()", [lambda: 2.0, lambda: 4.0]),
    ],
)
def test_constants_that_look_alike_are_other_calls(tmp_path, floor, constants):
    changes = "n: int,", "n: int, given: asc.ConstExpr,", "FLOOR,", f"{floor},"
    relu = define(tmp_path, *changes, "x: np.maximum(x, 0)", f"x, given: np.maximum(x, {floor})")
    x, y, n = arguments(256)
    for given, value in zip(constants, (2, 4), strict=True):
        relu(x, y, n, given)
        assert (y == np.maximum(x, value)).all()


def test_an_object_that_changes_is_compiled_again(tmp_path):
    class Settings:
        pass

    changes = "n: int,", "n: int, settings: asc.ConstExpr,", "FLOOR,", "settings.floor,"
    relu = define(tmp_path, *changes, "x: np.maximum(x, 0)", "x, settings: np.maximum(x, settings.floor)")
    (x, y, n), settings = arguments(256), Settings()
    for settings.floor in (2.0, 4.0, 2.0):
        relu(x, y, n, settings)
        assert (y == np.maximum(x, settings.floor)).all()


def test_a_list_that_changes_later_leaves_an_earlier_call_alone(tmp_path):
    changes = "n: int,", "n: int, floors: asc.ConstExpr,", "FLOOR,", "floors[0],"
    relu = define(tmp_path, *changes, "x: np.maximum(x, 0)", "x, floors: np.maximum(x, floors[0])")
    x, y, n = arguments(256)
    relu(x, y, n, floors := [0.0])
    floors[0] = 5.0
    relu(x, y, n, [0.0])
    assert (y == np.maximum(x, 0)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"tile": [64]}}, "either space or configs"),
        ({"configs": [{"tile": 64}, {"tiles": 64}]}, "same knobs"),
        ({"configs": [{"tile": 64, "depth": 1}]}, "configs names 'depth'"),
        ({"derive": lambda tile: None}, "derive gives a dict"),
        ({"derive": lambda x, tile: plan_and_scratch(x, tile) | {"plans": 1}}, "derive gives 'plans'"),
        ({"derive": lambda x, tile: plan_and_scratch(x, tile) | {"kernel": print}}, "no @asc.jit function"),
        ({"derive": lambda tile: {"plan": Plan(n=512, tile=tile), "blocks": 1}}, "missing a required argument"),
        ({"legal": lambda x: x.max() > 0}, "legal raised .* not its values"),
        ({"derive": lambda x, tile: plan_and_scratch(x, tile) | {"blocks": int(x[0])}}, "not its values"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ascmm.InputError, match=message):
        decorated(**options)(*arguments(512)[:2], 3.0, asc.float32)


def test_only_listed_configs_are_tried_and_each_kernel_of_the_example_is_right(tmp_path):
    linear, db = LINEAR["linear"], tmp_path / "tuned.db"
    linear.tune(*LINEAR["arguments"](128, 128, 256), db=db, sampler="exhaustive", **SIM)
    trials = ascmm.trials(db)
    tried = [linear.knobs(ascmm.Config(config)) for config in trials.config]
    assert all(knobs in LINEAR["CONFIGS"] for knobs in tried) and set(trials.status) == {"ok"}
    assert {knobs["schedule"] for knobs in tried} == {"norm", "mdl", "direct"}


@pytest.mark.parametrize("schedule", ["norm", "mdl", "direct"])
def test_each_kernel_of_the_example_passes_its_check(schedule):
    options = {name: LINEAR[name] for name in ("derive", "reference")}
    config = {"schedule": schedule, "base_m": 64, "base_n": 64, "base_k": 64, "region": 1 + (schedule != "direct")}
    x, weight, y = LINEAR["arguments"](128, 256, 256)
    ascmm.tunable(configs=[config], outputs="y", **options)(LINEAR["linear"].kernel)(x, weight, y)
    np.testing.assert_allclose(y, LINEAR["reference"](x, weight), rtol=2e-3, atol=1e-2)


def test_a_compiled_graph_launches_it_at_any_size(tmp_path):
    relu, kernel = define(tmp_path), decorated()

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def model(x):
        y, z = torch.empty_like(x), torch.empty_like(x)
        relu(x + 1, y, n=x.shape[0])
        kernel(y, z, 3.0, asc.float32)
        return z - 1

    for n in (N // 32, N // 64):
        x = torch.randn(n)
        assert model(x).equal((x + 1).relu() * 3 - 1)
