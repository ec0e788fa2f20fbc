"""When the plug-in for vllm-ascend stands down. What it serves is tested in tests/stack."""

import subprocess
import sys
from importlib import metadata

import pytest

from ascmm.servers.vllm import describe_server, register

INSTALLED = {"vllm": "0.35.0", "vllm-ascend": "0.35.0rc1"}


def test_without_a_table_it_says_nothing_and_loads_nothing():
    script = "import sys; from ascmm.servers.vllm import register; register(); assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", script], env={"PYTHONPATH": ":".join(sys.path)}, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.mark.parametrize(
    ("versions", "invariant", "reason"),
    [
        ({"vllm": "0.23.0"}, "0", "vllm-ascend is not installed"),
        (INSTALLED, "1", "VLLM_BATCH_INVARIANT"),
        (INSTALLED, "0", "vllm"),  # a broken install
    ],
)
def test_it_stands_down_in_one_line(versions, invariant, reason, monkeypatch, caplog):
    def version(package):
        if package not in versions:
            raise metadata.PackageNotFoundError(package)
        return versions[package]

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.worker_base", None)
    monkeypatch.setenv("ASCMM_DB", "tuned.db")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)

    register()

    [line] = caplog.messages
    assert line.startswith("ascmm is off: ") and reason in line


def test_a_host_without_a_server_has_no_hooks_to_describe(monkeypatch):
    monkeypatch.setattr("ascmm.servers.vllm.PACKAGES", ("numpy", "no-such-server"))

    versions = {"numpy": metadata.version("numpy"), "no-such-server": None}
    assert describe_server() == (versions, {}, ["no-such-server is not installed"])


def test_a_server_whose_torch_npu_does_not_load_is_a_warning(monkeypatch):
    monkeypatch.setattr("ascmm.servers.vllm.PACKAGES", ("numpy",))
    monkeypatch.setitem(sys.modules, "torch_npu", None)

    _, hooks, [warning] = describe_server()

    assert not hooks and "set_env.sh" in warning
