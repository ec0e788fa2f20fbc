"""Everyday kernels in the tile API, on the 950. Each is run for its numbers, and timed."""

import re

import asc
import pytest
import torch
from torch.nn import functional

import ascmm
from ascmm.runner.launches import Launches, LaunchFailed
from ascmm.runtime import frontend

tile = pytest.importorskip("asc.experimental.asctile", reason="the tile API needs pyasc-dev")
SOC = "Ascend950PR_9589"


def launch(kernel, blocks, *arguments, **options):
    (launches := Launches()).run(kernel, SOC, blocks, *arguments, **options)
    assert all("us simulated" in outcome for *_, outcome in launches.outcomes)


def randoms(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(dtype)


@tile.jit
def by_rows(x_pointer, gamma_pointer, y_pointer, rows: int, function: asc.ConstExpr):
    gamma = tile.copy_in(tile.global_tensor(gamma_pointer, [96]), [0], [96])
    for row in tile.range(8 * tile.block_idx(), rows, 8 * tile.block_num()):
        x = tile.copy_in(tile.global_tensor(x_pointer, [rows, 96]), [row, 0], [8, 96])
        tile.copy_out(function(x, gamma), tile.global_tensor(y_pointer, [rows, 96]), [row, 0])


def plain_softmax(x, _):
    powers = tile.exp(x - tile.reduce_max(x, 1, keep_dims=True))
    return powers / tile.reduce_sum(powers, 1, keep_dims=True)


def plain_layer_norm(x, gamma):
    _, mean, scale = tile.layer_norm(x, gamma, gamma, 1e-5)
    return (x - mean.expand_dims(1)) * scale.expand_dims(1)


ROW_FUNCTIONS = {
    "softmax": (lambda x, _: tile.softmax(x), lambda x, _: x.softmax(1)),
    "softmax by hand": (plain_softmax, lambda x, _: x.softmax(1)),
    "rms_norm": (lambda x, g: tile.rms_norm(x, g, 1e-5), lambda x, g: functional.rms_norm(x, [96], g, 1e-5)),
    "layer_norm": (lambda x, g: tile.layer_norm(x, g, g, 1e-5)[0], lambda x, g: functional.layer_norm(x, [96], g, g)),
    "its statistics": (plain_layer_norm, lambda x, _: functional.layer_norm(x, [96])),
    "gelu": (lambda x, _: x * (tile.erf(x * 0.5**0.5) + 1) / 2, lambda x, _: functional.gelu(x)),
    "where": (lambda x, g: tile.where(x > x * g, tile.tanh(x), x), lambda x, g: torch.where(x > x * g, x.tanh(), x)),
}


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_functions_of_rows(name):
    x, gamma, y = randoms(37, 96), randoms(96), torch.zeros(37, 96)
    launch(by_rows, 2, x, gamma, y, 37, ROW_FUNCTIONS[name][0])
    torch.testing.assert_close(y, ROW_FUNCTIONS[name][1](x, gamma), atol=1e-5, rtol=1e-5)


@tile.jit
def scaled(x_pointer, factor, y_pointer, store: asc.ConstExpr):
    x = tile.copy_in(tile.global_tensor(x_pointer, [4, 32]), [tile.block_idx(), 0], [1, 32])
    store(tile.ravel(x * factor + x), tile.global_tensor(y_pointer, [32]), [0])


@pytest.mark.parametrize(("name", "fold"), [("atomic_max", torch.amax), ("atomic_min", torch.amin)])
def test_atomics_on_bf16_with_a_tensor_of_no_dimensions_as_a_number(name, fold):
    x, factor = randoms(4, 32, dtype=torch.bfloat16), torch.tensor(0.3, dtype=torch.bfloat16)
    launch(scaled, 4, x, factor, y := torch.zeros(32, dtype=torch.bfloat16), getattr(tile, name))
    assert torch.equal(y, fold(torch.cat([x * factor + x, torch.zeros_like(x)]), 0))


def test_scalar_maths_on_a_whole_reduction():
    x, y = randoms(8, 96), torch.zeros(8, 96)
    launch(by_rows, 1, x, x, y, 8, lambda x, _: x * (1.0 / tile.sqrt(tile.reduce_sum(x * x) + 1.0)))
    torch.testing.assert_close(y, x / (x.square().sum() + 1).sqrt())


def test_fused_vector_code_is_refused_by_its_option():
    with pytest.raises(LaunchFailed, match=r"unsupported: .*vf_fusion"):
        launch(by_rows, 1, x := randoms(8, 96), x, x.clone(), 8, lambda x, _: x * x + x, vf_fusion=True)


def silu_of(sums, y, row):
    x = tile.copy(sums, location="UB")
    tile.copy_out((x / (tile.exp(-x) + 1)).to(asc.float16), y, [row, 0])


@tile.jit
def matmul_silu(x_pointer, w_pointer, y_pointer, m: int, k: int, split: asc.ConstExpr):
    x, w = tile.global_tensor(x_pointer, [m, k]), tile.global_tensor(w_pointer, [k, 64])
    block = tile.block_idx() // tile.sub_block_num()  # a block's vector cores have a number each
    for row in tile.range(32 * block, m, 32 * tile.block_num()):
        sums = tile.zeros_acc([32, 64], asc.float32)
        for start in tile.range(0, k, 32):
            tile.matmul_acc(sums, tile.copy_in(x, [row, start], [32, 32]), tile.copy_in(w, [start, 0], [32, 64]))
        if split is None:
            silu_of(sums, tile.global_tensor(y_pointer, [m, 64]), row)
        else:
            with tile.cv_strategy(split):
                silu_of(sums, tile.global_tensor(y_pointer, [m, 64]), row)


@pytest.mark.parametrize("split", [None, tile.DistribMode.SplitByM, tile.DistribMode.SplitByN], ids=str)
def test_a_matmul_hands_its_sums_to_one_vector_core_or_both(split):
    x, w, y = randoms(150, 80, dtype=torch.half), randoms(80, 64, dtype=torch.half), torch.zeros(150, 64).half()
    launch(matmul_silu, 2, x, w, y, 150, 80, split, cv_ratio=1 if split is None else 2)
    torch.testing.assert_close(y, functional.silu(x.float() @ w.float()).half())


@pytest.mark.parametrize("name", ["rms_norm", "softmax", "matmul_silu"])
def test_it_tunes_on_the_950(name, tmp_path):
    if name == "matmul_silu":
        x, other, y = randoms(64, 64, dtype=torch.half), randoms(64, 64, dtype=torch.half), torch.zeros(64, 64).half()
        kernel, arguments, right = matmul_silu, (64, 64, None), functional.silu(x.float() @ other.float())
    else:
        x, other, y = randoms(16, 96), randoms(96), torch.zeros(16, 96)
        kernel, arguments, right = by_rows, (16, ROW_FUNCTIONS[name][0]), ROW_FUNCTIONS[name][1](x, other)
    expected = right.numpy()
    tuned = ascmm.tunable(space={"blocks": [1, 2]}, outputs="y_pointer", reference=lambda: expected)(kernel)
    winner = tuned.tune(x, other, y, *arguments, db=tmp_path / "tuned.db", backend="sim", soc=SOC, jobs=1)
    assert (winner.config["blocks"], winner.target.soc) == (2, SOC)
    tuned(x, other, y, *arguments)
    torch.testing.assert_close(y, right.to(y.dtype))


@pytest.mark.parametrize("pipe", ["v", "fix"])
def test_without_a_wait_the_two_cores_race_in_ub(monkeypatch, pipe):
    lower, x = frontend.lower, randoms(64, 64, dtype=torch.half)

    def without_waits(*arguments):
        lowered = lower(*arguments)
        return frontend.Lowered(**vars(lowered) | {"ir": re.sub(f".*cross_core_wait.*pipe_{pipe}.*", "", lowered.ir)})

    monkeypatch.setattr(frontend, "lower", without_waits)
    with pytest.raises(LaunchFailed, match="race in UB of vector core 0"):
        launch(matmul_silu, 1, x, x, x.clone(), 64, 64, None, cv_ratio=1)


@tile.jit
def biased(x_pointer, bias_pointer, y_pointer, k: int):
    x, bias = tile.global_tensor(x_pointer, [64, k]), tile.copy_in(tile.global_tensor(bias_pointer, [64]), [0], [64])
    sums = tile.zeros_acc([64, 64], asc.float32, bias=bias)
    for start in tile.range(0, k, 32):
        tile.matmul_acc(sums, tile.copy_in(x, [0, start], [64, 32]), tile.copy_in(x, [0, start], [64, 32]).T)
    tile.copy_out(sums, tile.global_tensor(y_pointer, [64, 64]), [0, 0])


def test_sums_may_start_from_a_bias():
    x, bias, y = randoms(64, 96, dtype=torch.half), randoms(64), torch.zeros(64, 64)
    launch(biased, 1, x, bias, y, 96)
    torch.testing.assert_close(y, x.float() @ x.float().T + bias, atol=1e-4, rtol=1e-4)
