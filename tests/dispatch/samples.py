"""Small databases, written as the tuner writes them."""

from dataclasses import replace

from ascmm import provenance
from ascmm.db.store import Store
from ascmm.hardware import Target
from ascmm.problems import Problem
from ascmm.records import Winner
from ascmm.search_spaces import fingerprint, resolve

SOC = "Ascend910B3"
ODD = {"family": "direct", "tile_m": 16, "tile_n": 32, "l1_stages": 3}  # no default looks like this


def winner(problem, config=ODD, *, backend="sim", soc=SOC, cores=20, cache="cold", latency_us=10.0, **figures):
    problem = problem if isinstance(problem, Problem) else Problem(*problem)
    target = Target(backend, soc, cores, cache)
    config = resolve(problem, target, config)
    current = provenance.current(backend, fingerprint(config.family))
    return Winner(problem, target, config, current, latency_us, **figures)


def aged(fresh, **changes):
    return replace(fresh, provenance=replace(fresh.provenance, **changes))


def write(path, winners):
    with Store(path) as store:
        for each in winners:
            store.set_winner(each)
    return path
