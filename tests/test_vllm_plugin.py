"""When the plug-in for vllm-ascend stands down. What it serves is tested in tests/stack."""

import subprocess
import sys
from importlib import metadata

import pytest

from ascmm.servers.vllm import register

KNOWN = {"vllm": "0.23.0+empty", "vllm-ascend": "0.23.0rc1"}


def test_without_a_table_it_says_nothing_and_loads_nothing():
    script = "import sys; from ascmm.servers.vllm import register; register(); assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", script], env={"PYTHONPATH": ":".join(sys.path)}, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.mark.parametrize(
    ("versions", "invariant", "reason"),
    [
        ({"vllm": "0.23.0"}, "0", "vllm-ascend is not installed"),
        (KNOWN | {"vllm-ascend": "0.24.0"}, "", "knows vllm-ascend 0.23, and this is 0.24.0"),
        (KNOWN | {"vllm": "0.230.1"}, "0", "this is 0.230.1"),
        (KNOWN, "1", "VLLM_BATCH_INVARIANT"),
        (KNOWN, "0", "vllm.v1"),  # a broken install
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
