"""A program or plugin that was written against release 0.1.0 keeps working. Additions are free."""

import json
import shutil
import signal
import subprocess
import sys
from pkgutil import resolve_name

import pytest

import ascmm
from ascmm import provenance
from tests.released import interface
from tests.released.interface import HERE

RELEASED = json.loads((HERE / "interface.json").read_text())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copy(HERE / "tuned.db", tmp_path)
    (tmp_path / "shapes.csv").write_text("m,n,k,dtype\n16,16,16,fp16\n16,16,16,fp64\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # commands set handlers, which pytest should not keep
    return tmp_path


def test_the_public_names():
    assert set(RELEASED["names"]) <= set(ascmm.__all__)
    assert all(getattr(ascmm, name) for name in RELEASED["names"])
    assert issubclass(ascmm.InputError, ValueError)
    assert [error.exit_code for error in (ascmm.AscmmError, ascmm.BackendError, ascmm.InputError)] == [1, 1, 2]


@pytest.mark.parametrize("path, released", RELEASED["signatures"].items(), ids=RELEASED["signatures"])
def test_a_released_call_means_the_same(path, released):
    now = interface.parameters(resolve_name(path))
    by_position = [name for name, how in released.items() if how.startswith("positional")]
    assert list(now)[: len(by_position)] == by_position
    for name, how in released.items():
        kind, _, default = how.partition(" = ")
        kind_now, _, default_now = now[name].partition(" = ")
        assert kind_now in (kind, "positional_or_keyword"), name
        assert default in ("", default_now), name
    assert all(" = " in how or how.startswith("var_") for name, how in now.items() if name not in released)


def test_the_attributes_of_classes_and_records(folder):
    now = {path: interface.attributes(resolve_name(path)) for path in RELEASED["classes"]}
    now |= interface.returned_records("tuned.db")
    released = RELEASED["classes"] | RELEASED["records"]
    assert [(owner, name) for owner in released for name in released[owner] if name not in now[owner]] == []


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_the_flags(command):
    assert RELEASED["flags"][command].items() <= interface.flags(command).items()


@pytest.mark.parametrize("command", RELEASED["json"])
def test_the_json_keys(folder, command):
    assert set(RELEASED["json"][command]) <= set(interface.json_keys(command.split()))


@pytest.mark.parametrize("name", RELEASED["ops"])
def test_a_saved_graph_can_still_call_the_torch_op(name):
    import torch

    released, now = map(torch._C.parse_schema, (RELEASED["ops"][name], interface.op_schema(name)))
    assert now.is_backward_compatible_with(released)


def test_the_plain_plugin_runs(cli):
    arguments = "--plugin", HERE / "plain_matmul.py", "--config", '{"family": "plain"}', "--backend", "sim"
    result = cli("measure", 64, 32, 32, *arguments, "--json")
    assert json.loads(result.stdout)["status"] == "ok", result.stderr


@pytest.mark.skipif(not provenance.pyasc_is_dev(), reason="the tile API needs pyasc-dev")
def test_the_tile_plugin_loads():
    script = "import ascmm, sys; print(ascmm.load_plugin(sys.argv[1])[0].name)"
    assert subprocess.check_output([sys.executable, "-c", script, HERE / "tile_matmul.py"], text=True) == "tile\n"
