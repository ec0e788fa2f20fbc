"""Whatever a user does, in any order, on a chip that is wrong at some sizes: no call returns a wrong number."""

import random
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner

import ascmm
from ascmm.cli import group
from ascmm.problems import Problem
from ascmm.records import VENDOR
from tests.dispatch.calls import Call, forget_checks
from tests.dispatch.in_process import tuning_in_process

LAYERS = {"dtype": "fp16"}, {"dtype": "bf16", "layout": "nz", "bias": True}
TUNED_M, OTHER_M = (16, 32, 64), (9, 20, 27, 40, 50, 90)
FILES = "tuned.db", "snapshot.db", "merged.db"


class Site:
    """One host that tunes, publishes and serves."""

    def __init__(self, seed, folder):
        from tests.standin import device

        self.random, self.chip, self.seen = random.Random(seed), device, Counter()
        self.layer, self.faulty = LAYERS[seed % len(LAYERS)], set()
        self.db, self.snapshot, self.merged = (Path(folder, name) for name in FILES)
        device.configure()
        forget_checks()
        for m in self.random.sample(OTHER_M, 2):
            self.plant(m)
        self.tune(TUNED_M), self.export(), self.merge()
        self.tables = [ascmm.load(path) for path in (self.db, self.snapshot, self.merged)]

    def problem(self, m):
        return Problem(m, 32, 64, **self.layer)

    def plant(self, m):
        self.faulty.add(m)
        self.chip.options.faults.append({"kind": self.random.choice(["wrong", "lazy"]), "m": m})

    def command(self, *words):
        result = CliRunner().invoke(group, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code in (0, 3), result.output

    def tune(self, sizes=None):
        problems = [self.problem(m) for m in sizes or [self.random.choice(TUNED_M + OTHER_M)]]
        ascmm.tune(problems, self.db, backend="npu", trials=1, families=["direct"])

    def check(self):
        self.command("check", "--db", self.db, "--reopen")

    def export(self):
        self.command("export", "--db", self.db, self.snapshot)

    def merge(self):
        self.command("merge", "--db", self.merged, self.snapshot)

    def reload(self):
        assert self.random.choice(self.tables).reload()

    def break_chip(self):
        """What was seen before says nothing of the chip now, so the night's job runs, and the server starts anew."""
        self.plant(self.random.choice(TUNED_M))
        self.check(), self.export(), self.merge()
        forget_checks()
        assert all(table.reload() for table in self.tables)

    def call(self):
        table = self.random.choice(self.tables)
        for m in TUNED_M + OTHER_M:
            ascmm.reset_stats()
            (call := Call(self.problem(m), "npu")).assert_right(call(table))
            stats = ascmm.stats()
            self.seen[stats.last.source if stats.last else next(iter(stats.fallbacks))] += 1
            ours = [each.problem.m for each in table.winners if each.config != VENDOR]
            if m not in self.faulty and ours and len(ours) == len(table.winners) and min(ours) <= m <= max(ours):
                assert stats.last, (m, stats.fallbacks)


def live_through(seed, folder):
    import torch_npu  # noqa: F401

    with tuning_in_process():
        site = Site(seed, folder)
        site.call()
        steps = [site.tune, site.check, site.export, site.merge, site.reload, site.call]
        for step in site.random.sample([site.break_chip, *steps, *site.random.choices(steps, k=6)], 13):
            step()
        site.call()
    site.chip.configure()  # other tests share the process
    forget_checks()
    return site.seen


@pytest.mark.parametrize("seed", range(len(LAYERS)))
def test_no_call_is_wrong_and_sound_neighbours_are_served(npu_process, tmp_path, seed):
    seen = npu_process.submit(live_through, seed, tmp_path).result()
    assert seen["exact"] and seen["nearest"] and seen["found wrong"], seen
