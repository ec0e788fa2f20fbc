"""A graph names its table by a key, which has to mean the same in another process."""

import subprocess
import sys

import torch

import ascmm
from tests.dispatch.samples import winner, write

SHAPE = (2, 24, 40, "fp32")
X, WEIGHT = torch.ones(2, 40), torch.ones(24, 40)


def tuned(tile_n, cores=20):
    return winner(SHAPE, {"family": "direct", "tile_n": tile_n}, cores=cores)


def served(key):
    torch.ops.ascmm.linear(X, WEIGHT, None, key)
    return ascmm.stats().last


def test_a_new_process_finds_the_table_of_its_environment_and_those_of_an_exported_graph(tmp_path, monkeypatch):
    path = write(tmp_path / "a #1&b=2.db", [tuned(16, cores=8), tuned(32)])
    monkeypatch.chdir(tmp_path)
    tables = [ascmm.load(path, cores=8, allow_stale=True), ascmm.load(path), path.name]
    model = torch.nn.Sequential()
    for table in tables:
        model.extend([ascmm.patch(torch.nn.Linear(40, 24, bias=False), table), torch.nn.ZeroPad1d(8)])
    torch.export.save(torch.export.export(model, (X,)), "graph.pt2")
    script = """
import sys, torch, ascmm
from ascmm.lookup import active
compiled = torch.compile(lambda x: ascmm.linear(x, torch.ones(24, 40)), fullgraph=True, backend="eager")
print(compiled(torch.ones(2, 40)).unique().item(), ascmm.stats().last.config["tile_n"])
graph = torch.export.load(sys.argv[1])
graph.module()(torch.ones(2, 40))
tables = [active.find(node.args[3]) for node in graph.graph.nodes if "ascmm" in str(node.target)]
print(ascmm.stats().exact, [(table.cores, table.allow_stale) for table in tables])
"""
    monkeypatch.setenv("ASCMM_DB", str(write(tmp_path / "other.db", [tuned(16)])))
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "graph.pt2"], cwd="/", text=True)
    assert printed == "40.0 16\n4 [(8, True), (20, False), (20, False)]\n"


def test_a_reload_reaches_the_graphs_of_that_table_alone(tmp_path):
    path = write(tmp_path / "tuned.db", [tuned(16)])
    first, second = ascmm.load(path), ascmm.load(path)
    compiled = torch.compile(lambda table: ascmm.linear(X, WEIGHT, table=table), fullgraph=True, backend="eager")

    def tile_n(table):
        compiled(table)
        return ascmm.stats().last.config["tile_n"]

    assert (tile_n(first), tile_n(second), tile_n(str(path))) == (16, 16, 16)
    write(path, [tuned(32)])
    second.reload()
    assert (tile_n(first), tile_n(second)) == (16, 32)


def test_a_saved_graph_follows_a_table_that_is_loaded_later(tmp_path):
    path = write(tmp_path / "tuned.db", [tuned(16)])
    key = f"{path}#cores=20&serial=3"
    assert served(key).config["tile_n"] == 16
    table = ascmm.load(path, cores=20)
    write(path, [tuned(32)])
    table.reload()
    assert served(key).config["tile_n"] == 32
