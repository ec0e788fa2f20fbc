"""Made-up records for tests of storage and reports."""

import multiprocessing
import sqlite3
from contextlib import closing

from ascmm.db.listings import combined
from ascmm.db.store import Store
from ascmm.hardware import Target
from ascmm.problems import Problem, Shape
from ascmm.records import Config, Measurement, Provenance, Trial, Winner

PROBLEM = Problem(16, 4096, 4096)
SIM = Target("sim", "Ascend910B3", 20)
NPU = Target("npu", "Ascend910B3", 20)
TOOLCHAIN = Provenance(cann="8.2", pyasc="1.1.1", kernel="abc")

fork = multiprocessing.get_context("fork")


def config(tile_m, family="direct"):
    return Config(family=family, tile_m=tile_m, tile_n=256, tile_k=64)


def trial(tile_m, latency_us=None, *, status="ok", reason="", problem=PROBLEM, target=SIM, provenance=TOOLCHAIN):
    return Trial(problem, target, config(tile_m), provenance, Measurement(status, latency_us, reason))


def winner(tile_m, latency_us, *, problem=PROBLEM, target=SIM, provenance=TOOLCHAIN, family="direct", **figures):
    return Winner(problem, target, config(tile_m, family), provenance, latency_us, **figures)


def run(path, *records, target=SIM):
    """Store shapes (of `target`), trials and winners as one run."""
    with Store(path) as store:
        store.begin_run("tune")
        store.add_shapes([record for record in records if isinstance(record, Shape)], target)
        store.add_trials([record for record in records if isinstance(record, Trial)])
        for record in records:
            if isinstance(record, Winner):
                store.set_winner(record)
    return path


def stored_trials(path):
    with Store(path, read_only=True) as store:
        return list(store.all_trials())


def shapes_in(store, target=None):
    """Each problem that was to be tuned, once, with the names and counts of all models."""
    return list(combined(each.shape for each in store.listings(target) if not each.skipped).values())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


def start(function, *arguments):
    process = fork.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process
