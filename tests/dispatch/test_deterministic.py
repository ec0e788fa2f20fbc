"""Equal rows give equal results, and a stored winner that is not legal is not served."""

from dataclasses import replace

import pytest
import torch

import ascmm
from ascmm import Config, Problem
from ascmm.db.reader import read_winners
from ascmm.db.store import Store
from ascmm.search_spaces import resolve

N, K = 64, 4096


@pytest.fixture
def switch():
    torch.use_deterministic_algorithms(True)
    ascmm.reset_stats()
    yield
    torch.use_deterministic_algorithms(False)


def distinct_rows(table, m):
    """Each output is 2^26 - 2^26 + 1 from far-apart places of K, so it shows the order of the sum."""
    x, weight = torch.zeros(m, K).half(), torch.zeros(N, K).half()
    x[:, [0, K // 2, -1]] = torch.tensor([8192.0, 8192.0, 1.0]).half()
    weight[:, [0, K // 2, -1]] = torch.tensor([8192.0, -8192.0, 1.0]).half()
    return len(ascmm.linear(x, weight, table=table).unique(dim=0))


def replace_config(db, **knobs):
    (winner,) = read_winners(db)
    config = resolve(winner.problem, winner.target, {"family": winner.config.family, **knobs})
    with Store(db) as store:
        store.set_winner(replace(winner, config=config))


@pytest.mark.usefixtures("switch")
def test_a_deterministic_table_gives_equal_rows_at_tuned_and_other_sizes(tmp_path):
    ascmm.tune([(64, N, K)], tmp_path / "t.db", backend="sim", trials=8, jobs=1, deterministic=True)
    table = ascmm.load(tmp_path / "t.db")
    assert [distinct_rows(table, m) for m in (64, 40, 200)] == [1, 1, 1]
    assert (ascmm.stats().exact, ascmm.stats().nearest) == (1, 2)


def test_torchs_switch_withholds_a_winner_whose_cores_enter_k_apart(tmp_path, request):
    ascmm.tune([(64, N, K)], tmp_path / "t.db", backend="sim", trials=2, jobs=1, families="direct")
    replace_config(tmp_path / "t.db", tile_m=16, tile_n=16, stagger=1)
    table = ascmm.load(tmp_path / "t.db")
    assert distinct_rows(table, 64) > 1
    request.getfixturevalue("switch")
    distinct_rows(table, 64)
    assert ascmm.stats().fallbacks == {"not deterministic": 1}


def test_a_stored_winner_that_cann_miscomputes_is_not_served_and_is_tuned_again(tmp_path):
    db, problem = tmp_path / "t.db", Problem(16, 96, 128, "int8")
    options = {"backend": "sim", "trials": 2, "jobs": 1, "families": "mdl"}
    ascmm.tune(problem, db, **options)
    replace_config(db, base_n=32, step_n=2, region_n=96)
    (winner,) = read_winners(db)
    with Store(db) as store:
        store.set_winner(replace(winner, config=Config(winner.config, base_n=48)))

    choice = ascmm.load(db).lookup(16, 96, 128, dtype="int8")
    assert choice.source != "exact" and (choice.config["base_n"], choice.config["step_n"]) != (48, 2)
    ascmm.tune(problem, db, **options)
    assert ascmm.load(db).lookup(16, 96, 128, dtype="int8").source == "exact"
