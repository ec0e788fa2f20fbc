"""Under expert parallelism, a shape is timed with its live rows, and checked with all of them."""

from dataclasses import replace

import pytest

import ascmm
from ascmm.autotune.regressions import check_winners
from ascmm.autotune.workers import WorkerOptions
from ascmm.backends.sim import SimBackend
from ascmm.checks.reference import reference_for
from ascmm.experts import skewed_counts
from ascmm.problems import Problem, Shape, with_live_rows
from tests.autotune.fake import InlineWorker

EXPERTS = Problem(640, 128, 256, groups=4)


@pytest.fixture
def tune(db, monkeypatch):
    monkeypatch.setattr("ascmm.autotune.workers.LocalWorker", InlineWorker)
    return lambda share: ascmm.tune(Shape(EXPERTS, live_share=share), db, backend="sim", trials=3).results[0]


def test_a_padded_shape_takes_the_time_of_its_live_rows_and_keeps_its_key(tune, db):
    winner = tune(0.1).winner

    (unpadded,) = SimBackend().measure(replace(EXPERTS, m=64), winner.target, [winner.config])
    assert winner.latency_us == pytest.approx(unpadded.latency_us, rel=0.01)
    choice = ascmm.load(db).lookup(640, 128, 256, groups=4)
    assert (choice.source, choice.stale, choice.config) == ("exact", False, winner.config)
    assert [each.latency_us for each in check_winners(db, WorkerOptions())] == [winner.latency_us]


def test_another_share_tunes_again_and_the_same_share_does_not(tune):
    tenth, again, whole, back = tune(0.1), tune(0.1), tune(1), tune(0.1)

    assert [each.new_trials for each in (tenth, again, whole)] == [3, 0, 3]
    assert back.winner.latency_us <= tenth.winner.latency_us < whole.winner.latency_us


def test_the_check_sees_every_routing_that_it_sees_without_padding():
    def routings(problem):
        reference = reference_for(problem)
        return [tuple(each.array("counts")) for each in (reference, *reference.others())]

    assert routings(with_live_rows(EXPERTS, 64)) == [skewed_counts(64, 4), *routings(EXPERTS)]
