import subprocess
import sys
from pathlib import Path

import asc
import numpy as np
import pytest
from asc.runtime.config import KernelType

import ascmm
from tests.user_kernels.relu import RELU, SIM, N, arguments, define


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    """Holds the winner for N values of fp32."""
    folder, (x, y, n) = tmp_path_factory.mktemp("tunable"), arguments()
    winner = define(folder).tune(x, y, n, db=folder / "tuned.db", **SIM)
    assert winner.config.knobs == {"tile": 4096, "blocks": 8} and winner.latency_us > 0
    assert (x == arguments()[0]).all() and (y == 7).all()
    return folder / "tuned.db"


@pytest.mark.parametrize(
    ("n", "dtype", "source", "tile"),
    [(N, np.float32, "exact", 4096), (2 * N, np.float32, "nearest", 4096), (N, np.float16, "nearest", 4096),
     (3072, np.float32, "default", 256)],
)  # fmt: skip
def test_a_call_takes_its_winner_or_the_nearest_legal_one_or_the_first_legal_config(
    db, tmp_path, n, dtype, source, tile
):
    x, y, n = arguments(n, dtype)
    define(tmp_path)(x, y, n=n, table=db)
    assert (y == np.maximum(x, 0)).all()
    assert (ascmm.stats().last.source, ascmm.stats().last.config["tile"]) == (source, tile)


def test_tuning_again_measures_nothing(db, tmp_path):
    before = len(ascmm.trials(db))
    assert define(tmp_path).tune(*arguments(), db=db, **SIM).config["tile"] == 4096
    assert len(ascmm.trials(db)) == before == 6


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        (("FLOOR = 0.0", "FLOOR = -0.0"), True),
        (("asc.get_block_idx() * tile", "tile * asc.get_block_idx()"), True),
        (("np.maximum(x, 0)", "np.maximum(0, x)"), True),
        (("insert_sync=False", "insert_sync=True"), True),
        (("# loaded", "# a comment"), False),
        (("FLOOR = 0.0", "FLOOR = 0.0\nUNRELATED = 1"), False),
    ],
)
def test_a_change_to_the_kernel_makes_its_winner_stale(db, tmp_path, change, stale):
    choice = define(tmp_path, *change).lookup(*arguments(), table=db)
    assert (choice.source, choice.stale) == ("exact", stale)


def test_results_are_reported_and_exported(db, cli, tmp_path):
    assert "relu" in cli("report", "--db", db).stdout
    assert cli("export", "--db", db, "winners.db").returncode == 0
    assert define(tmp_path).lookup(*arguments(), table=tmp_path / "winners.db").source == "exact"


def test_a_fast_config_that_leaves_part_of_the_output_alone_does_not_win(tmp_path):
    lazy = define(tmp_path, "* tile, n,", "* tile, n - tile // 4096 * 4096,")
    x, y, n = arguments()
    y[:] = np.maximum(x, 0)
    assert lazy.tune(x, y, n, db=tmp_path / "tuned.db", **SIM).config["tile"] == 1024
    assert lazy.lookup(x, y, n).source == "exact"
    assert "was never written" in " ".join(ascmm.trials(tmp_path / "tuned.db").reason)


def test_if_no_config_passes_the_error_says_why(tmp_path):
    racy = define(tmp_path, "asc.pipe_barrier(asc.PipeID.PIPE_ALL)  # loaded", "")
    line = RELU.splitlines().index("        asc.maxs(values, values, FLOOR, count=tile)") + 1
    with pytest.raises(ascmm.AscmmError, match=rf"relu: no trial passed: wrong: .*kernel_0\.py:{line}: race"):
        racy.tune(*arguments(), db=tmp_path / "tuned.db", trials=2, **SIM)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (('"tile": [', '"tiles": ['), "space names 'tiles', which is no argument"),
        (("[256, 1024, 4096]", "[]"), "the knob tile has no values"),
        ((', "blocks": [2, 8]', ""), "block count"),
        (('key=["n"]', 'key=["tile"]'), "key names 'tile', which is a knob"),
        (('outputs=["y"]', 'outputs=["n"]'), "the output n must be an array"),
        (("lambda x:", "lambda z:"), "reference names 'z'"),
        (("np.maximum(x, 0)", "x[1:]"), r"reference gives the shape \(32767,\), but y has \(32768,\)"),
        (("np.maximum(x, 0)", "(x, x)"), "reference gives 2 results"),
        (("np.maximum(x, 0)", "None"), "reference gives None"),
        (("np.maximum(x, 0)", "x.nothing"), "reference raised AttributeError"),
        (("lambda x: np.maximum(x, 0)", "np.abs"), "reference must name its arguments"),
        (('{"tile": [256, 1024, 4096], "blocks": [2, 8]}', '[{"tile": 256}]'), "space gives each knob its values"),
        (('key=["n"]', "tolerance=(1e-3, 1e-3)"), "tolerance is one number"),
        (("n % tile == 0", "n < tile"), "no legal config.*n=32768"),
        (("@asc.jit(kernel_type=KernelType.AIV_ONLY, insert_sync=False)\n", ""), "goes above @asc.jit"),
    ],
)
def test_a_mistake_in_the_decorator_is_named(tmp_path, change, message):
    with pytest.raises(ascmm.InputError, match=message):
        define(tmp_path, *change).tune(*arguments(), db=tmp_path / "tuned.db", **SIM)
    assert not (tmp_path / "tuned.db").exists()


def test_a_mistake_in_a_call_is_named(db, tmp_path):
    relu, (x, y, n) = define(tmp_path), arguments()
    for wrong, message in [
        ((x, y, n, 256), "it takes x, y, n, and no knob"),
        ((x.astype(np.float64), y, n), "x is float64"),
        ((list(x), y, n), "x must be an array"),
        ((x, np.broadcast_to(y, n), n), "y must be writable"),
        ((x[::-1], y, n), "x has a negative stride"),
        ((x, y, 2**32), "32 bits"),
        ((x, y, 2 * n), "overflow"),
    ]:
        with pytest.raises(ascmm.AscmmError, match=message):
            relu(*wrong, table=db)
    with pytest.raises(ascmm.InputError, match=r"'trails'.*Options: .*trials"):
        relu.tune(x, y, n, trails=3)
    with pytest.raises(ascmm.InputError, match="its config gives the block count"):
        relu[8](x, y, n)


def test_a_line_that_does_not_compile_is_named(tmp_path):
    line = RELU.splitlines().index("    result.set_global_buffer(y)") + 1
    with pytest.raises(Exception, match=rf"kernel_0\.py:{line}: AttributeError"):
        define(tmp_path, "result.set_global_buffer", "result.set_buffer")(*arguments())


def test_failures_that_wrong_arguments_caused_do_not_block_the_right_ones(tmp_path):
    relu, (x, y, n) = define(tmp_path), arguments()
    with pytest.raises(ascmm.AscmmError, match="overflow"):
        relu.tune(x[: n // 2], y[: n // 2], n, db=tmp_path / "tuned.db", trials=2, **SIM)
    assert relu.tune(x, y, n, db=tmp_path / "tuned.db", trials=2, **SIM).latency_us > 0


@ascmm.tunable(
    space={"count": [64, 128]},
    blocks=1,
    outputs="y",
    reference=lambda y, gain, count: np.r_[y[:count] * gain, y[count:]],
)
@asc.jit(kernel_type=KernelType.AIV_ONLY, insert_sync=False)
def amplify(y: asc.GlobalAddress, gain: float, count: asc.ConstExpr[int]):
    asc.init_soc_state()
    tensor, values = asc.GlobalTensor(), asc.LocalTensor(asc.float32, asc.TPosition.VECCALC, 0, count)
    tensor.set_global_buffer(y)
    asc.data_copy(values, tensor, count=count)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)
    asc.muls(values, values, gain, count=count)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)
    asc.data_copy(tensor, values, count=count)
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)


def test_a_reference_may_name_an_output_and_a_constant_knob(tmp_path):
    y = np.arange(128, dtype=np.float32)
    assert amplify.tune(y, 3, db=tmp_path / "tuned.db", **SIM).config["count"] == 64
    amplify(y, 0.5)
    assert (y == np.r_[np.arange(64) / 2, 64:128]).all()


def test_a_script_needs_no_main_guard(tmp_path):
    script = RELU + "x = np.ones(512, np.float16)\nprint(relu.tune(x, x.copy(), 512, backend='sim', trials=1).config)"
    (tmp_path / "script.py").write_text("from __future__ import annotations\n" + script)
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True).startswith(
        "jit:relu tile=256"
    )


@pytest.mark.parametrize("name", ["matmul_silu", "row_product", "tuned_linear"])
def test_an_example_tunes_runs_and_checks_itself(name, tmp_path):
    script = Path(__file__).parents[2] / "examples" / f"{name}.py"
    assert "simulated" in subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
