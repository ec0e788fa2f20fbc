import copy
import itertools
import json
import pickle
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ascmm
from ascmm.db.store import Store
from ascmm.lookup.neighbours import borrow
from ascmm.problems import Problem
from ascmm.records import VENDOR, Config, Measurement, Trial
from ascmm.search_spaces import family, registry, resolve
from tests.dispatch.samples import ODD, aged, winner, write

SHAPE = 64, 512, 1024
WIDE = {"family": "direct", "tile_m": 64, "tile_n": 128}


@pytest.fixture(scope="module")
def varied(table_of):
    """Winners whose knobs hold for their own shape and little else."""
    return table_of(
        winner((1, 4096, 4096), {"family": "direct", "tile_n": 208, "keep_x": 1, "tile_k": 128}),
        winner((16, 256, 16384), {"family": "direct", "split_k": 10}),
        winner((256, 4096, 4096), {"family": "direct", "tile_m": 256, "tile_n": 128}),
        winner((4096, 4096, 512), {"family": "mdl", "region_m": 1024, "region_n": 832}),
        winner((128, 128, 1024), {"family": "norm", "base_m": 64, "base_n": 64}, cores=8),
        winner(Problem(32, 8192, 1024, layout="nz"), {"family": "direct", "tile_n": 416}),
        winner(Problem(512, 512, 512, "int8"), {"family": "direct", "split_k": 2, "tile_k": 256}),
    )


def test_a_tuned_shape_gets_its_winner(table_of):
    tuned = winner(SHAPE, latency_us=12.5)
    choice = table_of(tuned).lookup(*SHAPE, cores=20, dtype="fp16", bias=False)
    assert (choice.config, choice.source, choice.latency_us) == (tuned.config, "exact", 12.5)
    assert (choice.backend, choice.stale) == ("sim", False)


def test_an_unseen_shape_borrows_and_claims_no_time(table_of):
    tuned = winner(SHAPE)
    choice = table_of(tuned).lookup(60, 512, 1024)
    assert (choice.source, choice.winner, choice.latency_us) == ("nearest", tuned, None)


def test_a_table_without_winners_gives_defaults(empty_table):
    choice = empty_table.lookup(*SHAPE)
    assert (choice.source, choice.config["family"], choice.latency_us) == ("default", "direct", None)


sizes = st.integers(1, 300) | st.integers(1, 40_000)
kinds = st.sampled_from([("fp16", None), ("bf16", "fp32"), ("fp32", None), ("int8", None), ("int8", "fp16")])


@settings(max_examples=200)
@given(sizes, sizes, sizes, st.integers(1, 20), kinds, st.booleans(), st.sampled_from(["nk", "kn", "nz"]))
def test_any_lookup_is_legal_for_its_exact_shape_and_cores(varied, m, n, k, cores, kind, bias, layout):
    choice = varied.lookup(m, n, k, cores, kind[0], bias, layout, kind[1])
    problem = Problem(m, n, k, kind[0], kind[1] or "", bias, layout)
    assert resolve(problem, ascmm.Target("sim", "Ascend910B3", cores), choice.config) == choice.config


def test_dtype_layout_bias_and_cores_never_collide(table_of):
    keys = list(itertools.product(("fp16", "bf16"), ("", "fp32"), (False, True), ("nk", "kn", "nz"), (20, 8)))
    table = table_of(
        *(winner(Problem(*SHAPE, *key[:4]), cores=key[4], latency_us=at + 1) for at, key in enumerate(keys))
    )
    found = [table.lookup(*SHAPE, cores, dtype, bias, layout, out) for dtype, out, bias, layout, cores in keys]
    assert [choice.latency_us for choice in found] == list(range(1, len(keys) + 1))


def test_cores_default_to_the_most_held_or_to_those_asked_of_load(table_of):
    winners = winner(SHAPE, cores=8, latency_us=8), winner(SHAPE, cores=16, latency_us=16)
    assert table_of(*winners).lookup(*SHAPE).latency_us == 16
    assert table_of(*winners, cores=8).lookup(*SHAPE).latency_us == 8
    assert table_of(*winners).lookup(*SHAPE, cores=4).source == "nearest"


@pytest.mark.parametrize("dtype", ["torch.float16", np.float16, np.dtype("half")])
def test_arguments_may_be_spelt_as_numpy_and_torch_do(table_of, dtype):
    choice = table_of(winner(SHAPE)).lookup(*np.array(SHAPE), cores=np.int64(20), dtype=dtype)
    assert choice.source == "exact" and type(choice.problem.m) is int


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"m": 0}, "positive"),
        ({"m": 2**26}, "2\\^31"),
        ({"cores": 21}, "20 cube cores"),
        ({"cores": 0}, "0 cannot"),
        ({"dtype": "fp8"}, "fp8 is not supported"),
        ({"dtype": "fp61"}, "unknown dtype"),
        ({"layout": "zn"}, "unknown weight layout"),
    ],
)
def test_a_bad_lookup_names_its_cause(varied, arguments, cause):
    with pytest.raises(ascmm.InputError, match=cause):
        varied.lookup(**{"m": 16, "n": 64, "k": 64} | arguments)


def test_a_file_of_several_targets_is_never_mixed(tmp_path):
    targets = [{}, {"cache": "warm"}, {"backend": "npu"}, {"soc": "Ascend910B4"}]
    path = write(tmp_path / "all.db", [winner(SHAPE, latency_us=at + 1, **t) for at, t in enumerate(targets)])

    def latency_us(**options):
        return ascmm.load(path, **options).lookup(*SHAPE).latency_us

    assert latency_us(soc="910b3") == latency_us(backend="npu") == 3
    assert latency_us(soc="910B3", backend="sim") == 1
    assert latency_us(cache="warm") == 2
    assert latency_us(soc="Ascend910B4") == 4
    with pytest.raises(ascmm.InputError, match=r"several chips.*Ascend910B3.*Ascend910B4"):
        ascmm.load(path)
    with pytest.raises(ascmm.InputError, match="no winner for Ascend910B4 npu"):
        ascmm.load(path, soc="910B4", backend="npu")


@pytest.mark.parametrize("part", ["cann", "pyasc", "simulator", "kernel"])
def test_a_row_of_another_toolchain_is_served_as_stale(table_of, part):
    table = table_of(aged(winner(SHAPE), **{part: "old"}))
    assert [(each.source, each.stale) for each in (table.lookup(*SHAPE), table.lookup(65, 512, 1024))] == [
        ("exact", True),
        ("nearest", True),
    ]


def test_a_winner_that_breaks_todays_rules_is_mended(table_of):
    old = aged(winner(SHAPE), kernel="old")
    choice = table_of(replace(old, config=Config(old.config, tile_k=2**16, gone=1))).lookup(*SHAPE)
    assert (choice.source, choice.stale) == ("nearest", True)
    assert resolve(choice.problem, choice.target, choice.config) == choice.config


def test_a_winner_of_an_unknown_family_is_passed_over(table_of, caplog):
    table = table_of(replace(winner(SHAPE), config=Config(family="theirs", depth=3)), winner((32, 512, 1024)))
    assert table.lookup(*SHAPE).winner.problem.m == 32
    assert table.lookup(32, 512, 1024).source == "exact"
    assert table.lookup(1, 64, 64).source == "nearest"
    assert caplog.text.count("'theirs'") == 1


def test_only_device_times_on_both_sides_vouch_against_the_vendor(table_of):
    def tuned(m, config=ODD, vendor_us=20.0):
        return winner((m, 512, 1024), config, backend="npu", vendor_us=vendor_us)

    table = table_of(tuned(16), tuned(256), tuned(1024, VENDOR, 10.0), tuned(2048, vendor_us=None), tuned(4096))
    vouched = [m for m in (7, 8, 16, 100, 300, 1024, 2048, 3000, 8192, 8193) if table.lookup(m, 512, 1024).gain_us]
    assert vouched == [8, 16, 100, 8192]
    assert not table.lookup(16, 528, 1024).gain_us
    assert table.lookup(1000, 512, 1024).config == VENDOR


def failed(path, like, **changes):
    with Store(path) as store:
        parts = {"problem": like.problem, "target": like.target, "config": like.config, "provenance": like.provenance}
        store.add_trials([Trial(**parts | changes, measurement=Measurement("wrong"))])
    return path


def test_a_winner_that_was_wrong_elsewhere_is_no_evidence(tmp_path):
    fast = winner((16, 64, 256), backend="npu", vendor_us=500.0)
    path = failed(write(tmp_path / "tuned.db", [fast]), fast, target=replace(fast.target, cache="warm"))
    assert [ascmm.load(path).lookup(m, 64, 256).gain_us for m in (16, 20)] == [0, 0]


def test_an_older_kernels_failure_holds_in_any_spelling_until_todays_wins(tmp_path):
    own, path = winner((16, 64, 256)), tmp_path / "tuned.db"
    failed(path, aged(own, kernel="older"), config=Config(ODD))
    assert ascmm.load(path).catalogue.is_wrong(own.problem, own.config)
    assert ascmm.load(write(path, [own])).lookup(16, 64, 256).source == "exact"
    assert ascmm.load(failed(path, own, config=Config(ODD))).lookup(16, 64, 256).config != own.config


def test_borrowing_keeps_what_was_tuned_and_adapts_the_rest():
    donor = winner((1024, 4096, 4096), {"family": "direct", "tile_m": 128, "tile_n": 256, "stagger": 0})
    guesses = borrow([donor], Problem(1000, 4096, 4096), replace(donor.target, cores=12))
    assert (0, 12) in {(each.config["stagger"], each.config["blocks"]) for each in guesses}
    assert len({each.config for each in guesses}) == len(guesses)
    assert borrow([donor], donor.problem, donor.target)[0].config == donor.config


def test_borrowing_cuts_an_awkward_m_into_even_tiles():
    donor = winner((256, 4096, 4096), {"family": "direct", "tile_m": 128, "tile_n": 208})
    assert borrow([donor], Problem(266, 4096, 4096), donor.target)[0].config["tile_m"] in (96, 144)


def test_borrowing_adds_no_varying_sum_order_to_a_table_that_has_none(monkeypatch):
    donor, deep = winner((16, 4096, 4096)), Problem(16, 64, 65536)
    assert borrow([donor], deep, donor.target)[0].config["split_k"] > 1
    atomic = replace(family("direct"), reorders_sum=lambda problem, knobs: knobs["split_k"] > 1)
    monkeypatch.setitem(registry._families, "direct", atomic)
    assert borrow([donor], deep, donor.target)[0].config["split_k"] == 1


def test_the_memory_of_lookups_is_bounded(table_of, monkeypatch):
    monkeypatch.setattr("ascmm.lookup.table.REMEMBERED_LOOKUPS", 8)
    table = table_of()
    for m in range(1, 20):
        table.lookup(m, 512, 1024)
    assert table.lookup.cache_info().currsize == 8


def test_sixteen_threads_get_the_answers_of_one(varied):
    shapes = [(m, n, 4096) for m in (1, 7, 256, 999) for n in (256, 4096)]
    alone, shared = [varied.lookup(*shape) for shape in shapes], ascmm.load(varied.path)
    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda _: [shared.lookup(*shape) for shape in shapes * 2], range(16))
    assert list(answers) == [alone * 2] * 16


def test_serving_neither_writes_nor_needs_the_file_after_the_load(tmp_path):
    path = write(tmp_path / "tuned.db", [winner(SHAPE)])
    before = path.read_bytes()
    table = ascmm.load(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    path.unlink()
    assert [table.lookup(m, 512, 1024).source for m in (64, 65)] == ["exact", "nearest"]


def test_lookups_answer_while_a_writer_holds_the_lock(tmp_path):
    path = write(tmp_path / "tuned.db", [winner(SHAPE)])
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        assert ascmm.load(path).lookup(*SHAPE).source == "exact"


def test_reload_takes_a_new_file_and_survives_a_bad_one(tmp_path, caplog):
    table = ascmm.load(write(tmp_path / "tuned.db", [winner(SHAPE)]))
    assert table.lookup(*SHAPE).config["tile_n"] == 32
    write(tmp_path / "new.db", [winner(SHAPE, WIDE)]).replace(table.path)
    assert table.reload() and table.lookup(*SHAPE).config["tile_n"] == 128
    table.path.write_text("half a copy")
    assert not table.reload() and table.lookup(*SHAPE).config["tile_n"] == 128
    assert "tuned.db" in caplog.text


def test_a_table_can_be_copied_and_sent_to_another_process(varied):
    assert copy.deepcopy(varied) is varied
    assert pickle.loads(pickle.dumps(varied)).lookup(*SHAPE) == varied.lookup(*SHAPE)


def test_a_lookup_imports_only_the_standard_library(varied, empty_table):
    script = f"""
import sys
before = set(sys.modules)
import ascmm
table = ascmm.use({str(varied.path)!r})
table.lookup(1, 4096, 4096), table.lookup(3, 5, 7), ascmm.load({str(empty_table.path)!r}).lookup(3, 5, 7)
assert "ascmm.shapes" not in sys.modules
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["ascmm"]


def test_the_command_prints_the_choice(cli, tmp_path):
    tuned = winner(Problem(*SHAPE, "bf16", bias=True), cores=16, latency_us=12.5)
    write(tmp_path / "tuned.db", [tuned])
    exact = json.loads(cli("lookup", *SHAPE, "--dtype", "bfloat16", "--bias", "--json").stdout)
    assert (exact["config"], exact["source"], exact["latency_us"]) == (tuned.config, "exact", 12.5)
    assert (exact["cores"], exact["backend"], exact["stale"]) == (16, "sim", False)
    assert exact["simulated"] is True
    assert "12.50 us, simulated" in cli("lookup", *SHAPE, "--dtype", "bf16", "--bias").stdout
    assert "nearest: adapted from 64x512x1024 bf16" in cli("lookup", 70, 512, 1024, "--cores", 4).stdout


@pytest.mark.parametrize("content", [None, b"", b"m,n,k\n" * 100, "cut"])
def test_the_command_names_a_bad_file_and_leaves_it(cli, tmp_path, varied, content):
    content = varied.path.read_bytes()[:5000] if content == "cut" else content
    if content is not None:
        (tmp_path / "bad.db").write_bytes(content)
    result = cli("lookup", *SHAPE, "--db", "bad.db")
    assert result.returncode == 2 and "bad.db" in result.stderr and "Traceback" not in result.stderr
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [content] * (content is not None)


def test_one_search_serves_a_range_of_m(table_of):
    table = table_of(winner((512, 512, 1024)), winner((1024, 512, 1024), WIDE))
    with mock.patch("ascmm.lookup.catalogue.borrow", wraps=borrow) as search:
        choices = [table.lookup(m, 512, 1024) for m in range(513, 1024)]
    assert search.call_count == 8 and {each.source for each in choices} == {"nearest"}
    assert [each.problem.m for each in choices] == list(range(513, 1024))
