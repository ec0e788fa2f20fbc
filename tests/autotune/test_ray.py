import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Loopback alone, and a process table of its own, so that nothing of the cluster outlives the test.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture
def isolated(tmp_path):
    """Runs a command where a Ray head can reach nothing, and is told to try nothing."""
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("cannot make a network namespace with unshare and ip")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # without it a head asks cloud metadata addresses
    with tempfile.TemporaryDirectory() as short_path:  # Ray's sockets have a length limit
        environment = os.environ | {
            "HOME": str(tmp_path),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": short_path,
            "RAY_ADDRESS": "",
        }
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "timeout": 240}
        yield lambda *command: subprocess.run([*ISOLATED, *command], **options)


def test_a_run_survives_the_loss_of_a_node(isolated, tmp_path, stored):
    run = isolated(sys.executable, Path(__file__).with_name("ray_scenario.py"))
    assert run.returncode == 0, run.stderr
    assert "Ray lost the worker" in run.stderr
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert [result["new_trials"] for result in outcome["results"]] == [2] * 12
    trials = [(trial.problem, trial.config) for trial in stored() if trial.measurement.status == "ok"]
    assert len(stored()) == len(set(trials)) == 24


@pytest.mark.parametrize(("address", "code"), [("local", 2), ("127.0.0.1:6379", 1), ("auto", 1)])
def test_no_address_starts_a_cluster(isolated, tmp_path, db, address, code):
    (tmp_path / "shapes.csv").write_text("m,n,k\n16,64,64\n")
    run = isolated(Path(sys.executable).with_name("ascmm-tune"), "--shapes", "shapes.csv", "--ray", address)
    assert (run.returncode, run.stderr[:6], db.exists()) == (code, "Error:", False)
