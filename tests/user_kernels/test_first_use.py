"""A call checks its config on the memory that it is given, and never leaves a wrong result."""

import logging

import asc
import numpy as np
import pytest
import torch

import ascmm
from tests.simulator.vector_kernels import barrier, in_gm, in_ub, vector_kernel
from tests.user_kernels.relu import SIM, arguments, define

STORE = "        asc.data_copy(result[start], values, count=tile)\n"
ONE_BLOCK_COUNT = '"blocks": [2, 8]', '"blocks": [2]'
NO_TAIL = "* tile, n,", "* tile, n - n % tile,", "n % tile == 0", "True", *ONE_BLOCK_COUNT
NO_RELU = "asc.maxs(values, values, FLOOR,", "asc.adds(values, values, FLOOR,"
# Each row of the view is one tile.
PITCHED = (
    "n: int,",
    "n: int, pitch: int,",
    "source[start]",
    "source[start // tile * pitch]",
    "[256, 1024, 4096]",
    "[256]",
)
# Right only while x and y are apart, since it clears y before it reads x.
CLEARS_FIRST = (
    "        asc.data_copy(values, source[start], count=tile)\n",
    "        asc.duplicate(values, 0.0, count=tile)\n"
    "        asc.pipe_barrier(asc.PipeID.PIPE_ALL)\n"
    "        asc.data_copy(result[start], values, count=tile)\n"
    "        asc.pipe_barrier(asc.PipeID.PIPE_ALL)\n"
    "        asc.data_copy(values, source[start], count=tile)\n",
    *ONE_BLOCK_COUNT,
)


def test_a_neighbours_config_that_fails_warns_once_and_gives_way_to_one_that_passed(tmp_path, caplog):
    relu, (x, y, n) = define(tmp_path, *NO_TAIL), arguments(9216)
    assert relu.tune(*arguments(8192), db=tmp_path / "tuned.db", **SIM).config["tile"] == 4096
    with caplog.at_level(logging.WARNING):
        relu(x, y, n)
        relu(x, y, n, table=ascmm.load(tmp_path / "tuned.db"))
    assert (y == np.maximum(x, 0)).all() and ascmm.stats().last.config["tile"] == 1024
    assert len(caplog.messages) == 1 and "tile=4096" in caplog.text and "y[8192] was never written" in caplog.text
    assert relu.lookup(x, y, n).config["tile"] == 1024


@pytest.mark.parametrize(("value", "dtype"), [(0, np.float32), (1, np.float16), (0, np.int32)])
def test_a_warm_up_on_constant_values_hides_no_fault_and_changes_nothing(tmp_path, value, dtype):
    x, y = np.full(256, value, dtype), np.full(256, 7, dtype)
    changes = "FLOOR = 0.0", "FLOOR = 0"
    with pytest.raises(ascmm.AscmmError, match=r"no config is right for these arguments: y\[\d+\] is -"):
        define(tmp_path, *changes, *NO_RELU)(x, y, 256)
    np.testing.assert_array_equal([x, y], [np.full(256, value), np.full(256, 7)])
    define(tmp_path, *changes)(x, y, 256)
    np.testing.assert_array_equal(y, np.maximum(x, 0))


def test_a_padded_warm_up_hides_no_fault(tmp_path):
    x, _, n = arguments(1008)
    x[768:] = 0
    with pytest.raises(ascmm.AscmmError, match="no config is right"):
        define(tmp_path, *NO_TAIL, "[256, 1024, 4096]", "[256]")(x, x, n)


def test_padding_that_the_reference_leaves_out_stays_zero(tmp_path):
    x, y, n = arguments(1024)
    x[768:] = 0
    define(tmp_path, "np.maximum(x, 0)", "np.pad(np.maximum(x[:768], 0), (0, 256))")(x, y, n)
    assert (y == np.maximum(x, 0)).all()


@vector_kernel
def take_rows(table: asc.GlobalAddress, indices: asc.GlobalAddress, y: asc.GlobalAddress, pitch: int):
    for row in range(4):
        asc.data_copy(in_ub(asc.float32), in_gm(table)[in_gm(indices).get_value(row) * pitch], count=8)
        barrier()
        asc.data_copy(in_gm(y)[row * 8], in_ub(asc.float32), count=8)
        barrier()


def test_a_warm_up_with_every_index_zero_hides_no_wrong_pitch():
    table, indices, y = np.float32(np.arange(16).reshape(2, 8)), np.zeros(4, np.int32), np.empty((4, 8), np.float32)
    kernel = ascmm.tunable(space={"blocks": [1]}, outputs="y", reference=lambda table, indices: table[indices])(
        take_rows
    )
    with pytest.raises(ascmm.AscmmError, match=r"y\[2, 0\] is 4, not 8"):
        kernel(table, indices, y, 4)
    for rows in (1, 2):  # a table of one row has no index but 0
        kernel(table[:rows], indices, y, 8)
        assert (y == table[0]).all()


def test_integers_are_varied_if_the_kernel_reads_only_floats_one_by_one(tmp_path):
    peek = (
        "    values = asc",
        "    asc.LocalTensor(asc.float32, asc.TPosition.VECCALC, 65536, 8).set_value(0, PEEK)\n    values = asc",
    )
    more = "n: int,", "n: int, peeked: asc.GlobalAddress,", "PEEK", "peek(peeked)"
    helper = "FLOOR = 0\ndef peek(p):\n    (t := asc.GlobalTensor()).set_global_buffer(p)\n    return t.get_value(0)"
    relu, x = define(tmp_path, *peek, *more, "FLOOR = 0.0", helper, *NO_RELU), np.zeros(256, np.int32)
    with pytest.raises(ascmm.AscmmError, match=r"y\[\d+\] is -"):
        relu(x, x.copy(), 256, np.ones(8, np.float32))


def test_an_output_that_must_start_as_zeros_keeps_them(tmp_path):
    adds = STORE, f"        asc.set_atomic_add(asc.float32)\n{STORE}        asc.set_atomic_none()\n"
    relu, (x, y, n) = define(tmp_path, *adds, "lambda x:", "lambda x, y:"), arguments(256)
    y[:] = 0
    relu(x, y, n)
    assert (y == np.maximum(x, 0)).all()


@pytest.mark.parametrize("verify", [True, False])
def test_the_reference_runs_once_for_each_kind_of_arguments(tmp_path, capsys, verify):
    relu = define(tmp_path, "np.maximum(x, 0),", f"print(x.size) or np.maximum(x, 0), verify={verify},")
    for n in (256, 512, 256, 512):
        relu(*arguments(n))
    assert capsys.readouterr().out.split() == ["256", "512"] * verify


def test_a_config_that_tuning_found_wrong_is_passed_over_even_without_verify(tmp_path):
    changes = "FLOOR, count=tile", "FLOOR, count=256", "[256, 1024, 4096]", "[768, 256, 1024]", *ONE_BLOCK_COUNT
    relu = define(tmp_path, *changes, "n % tile == 0,", "n % tile == 0 and (tile > 256 or n == 768), verify=False,")
    relu.tune(*arguments(768), db=tmp_path / "tuned.db", **SIM)
    with pytest.raises(ascmm.AscmmError, match="found wrong before"):
        relu(*arguments(1536))


def test_tuning_other_arrays_under_an_old_key_finds_them_a_winner_of_their_own(tmp_path):
    relu, options = define(tmp_path, *NO_TAIL, 'key=["n"]', "key=[]"), {"db": tmp_path / "tuned.db", **SIM}
    assert [relu.tune(*arguments(n), **options).config["tile"] for n in (8192, 9216)] == [4096, 1024]
    choices = [relu.lookup(*arguments(n)) for n in (8192, 9216)]
    assert [(each.source, each.config["tile"]) for each in choices] == [("exact", 4096), ("exact", 1024)]


def test_a_kernel_that_is_unsafe_in_place_neither_tunes_nor_runs_so(tmp_path):
    relu, (x, y, n) = define(tmp_path, *CLEARS_FIRST), arguments(512)
    relu.tune(x, y, n, db=tmp_path / "tuned.db", **SIM)
    with pytest.raises(ascmm.AscmmError, match="no trial passed"):
        relu.tune(x, x, n, db=tmp_path / "tuned.db", **SIM)
    relu(x, y, n)
    with pytest.raises(ascmm.AscmmError, match="no config is right"):
        relu(x, x, n)
    assert (x == arguments(512)[0]).all() and (y == np.maximum(x, 0)).all()
    relu(*arguments(1024))


def test_overlapping_views_keep_their_overlap(tmp_path):
    relu, memory = define(tmp_path, *ONE_BLOCK_COUNT), arguments(768)[0]
    for run in (relu, lambda *args: relu.tune(*args, db=tmp_path / "tuned.db", **SIM)):
        with pytest.raises(ascmm.AscmmError, match="race in"):
            run(memory[256:], memory[:512], 512)
    expected = np.maximum(memory[8:264], 0)
    relu(
        memory[8:264], memory[:256], 256, table=ascmm.load(tmp_path / "tuned.db")
    )  # one tile, read before it is written
    assert (memory[:256] == expected).all()


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_the_kernel_gets_the_memory_of_a_view(tmp_path, kind):
    relu, whole, y = define(tmp_path, *PITCHED), arguments(4 * 320)[0].reshape(4, 320), np.zeros((4, 256), np.float32)
    if kind is np.asarray:
        relu.tune(whole[:, 32:288], y, y.size, 320, db=tmp_path / "tuned.db", trials=1, **SIM)
    relu(kind(whole)[:, 32:288], kind(y), y.size, 320)
    assert (y == np.maximum(whole[:, 32:288], 0)).all()
    with pytest.raises(ascmm.AscmmError, match="no config is right"):
        relu(kind(whole)[:, 32:288], kind(y), y.size, 256)


@pytest.mark.parametrize("empty", [np.zeros(0, np.float32), torch.zeros(0)])
def test_an_empty_batch_is_a_launch_like_any_other(tmp_path, empty):
    define(tmp_path)(empty, empty[:], 0)
    assert ascmm.stats().last.problem.sizes == (("n", 0),)


def test_a_kernel_may_not_write_an_input(tmp_path):
    relu = define(tmp_path, STORE, STORE + STORE.replace("result", "source"))
    with pytest.raises(ascmm.AscmmError, match="writes outside its outputs, in the memory of x"):
        relu(*arguments(256))


def test_autograd_sees_that_an_output_was_written(tmp_path):
    relu, x, y = define(tmp_path), torch.randn(256), torch.ones(256)
    loss = (torch.ones(256, requires_grad=True) * y).sum()
    relu(x, y, 256)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        relu(x, y := torch.empty(256), 256)
    assert y.equal(x.relu())
