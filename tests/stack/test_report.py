"""The real vLLM engine judges what the report calls served."""

from ascmm.db.store import Store
from ascmm.problems import Problem
from ascmm.records import VENDOR, Measurement, Trial
from tests.db.samples import NPU
from tests.report.samples import current, document, stale
from tests.stack.checkpoints import MLA
from tests.stack.scenario import Scenario

VENDOR_US = 1000.0
SLIGHT = {"latency_us": VENDOR_US - 0.5}
TUNED_AS = {"o": {"config": VENDOR}, "router": SLIGHT, "absorbed_v": SLIGHT, "absorbed_k": {"vendor_us": None}}


def write_table(db, listings):
    """With made-up times. Every layer has a winner."""
    with Store(db) as store:
        for shape, skipped, _ in listings:
            name = shape.name.removeprefix("tp1.")
            winner = current(shape.problem, **{"latency_us": 10.0, "vendor_us": VENDOR_US} | TUNED_AS.get(name, {}))
            store.add_shapes([shape], NPU, skipped=skipped)
            store.set_winner(stale(winner) if name == "q_b" else winner)
            if name == "shared_down":
                store.add_trials([Trial(shape.problem, NPU, winner.config, winner.provenance, Measurement("wrong"))])
    return db


def test_the_layers_that_the_report_calls_served_are_those_that_the_plugin_serves(tmp_path):
    scenario = Scenario(MLA, ("W8A8", "W8A8_DYNAMIC"))
    folder = scenario.write(tmp_path / "model")
    db = write_table(tmp_path / "tuned.db", scenario.listings(folder, scenario.decode_sizes))

    [rank] = scenario.start(folder, ASCMM_DB=db).result().ranks

    rows = (row for step in document(db)["steps"] for row in step["shapes"])
    layers = {Problem(**{name: row[name] for name in Problem.__slots__}): row for row in rows}
    served = {problem for problem, row in layers.items() if row["served"] != "no"}
    assert served == {launch.problem for launch in rank.launches} & layers.keys()
    eager = {launch.problem for launch in rank.launches if not launch.is_captured} & layers.keys()
    assert {layers[problem]["served"] for problem in eager} == {"always"}
    reasons = {"fused with a transpose", "stale", "vendor wins", "no evidence", "found wrong", "host time"}
    assert {row["not_served"] for row in layers.values()} == {None, *reasons}
