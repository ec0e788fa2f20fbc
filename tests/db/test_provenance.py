"""What makes a stored result stale."""

import subprocess
import sys
from dataclasses import replace

import pytest

from ascmm import provenance
from ascmm.hardware import SHIPPED_PROFILES


def test_torch_npus_version_counts_for_device_times_and_is_found_without_importing_it(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise SystemExit(1)")
    (tmp_path / "torch_npu-2.7.1.dist-info").mkdir()
    (tmp_path / "torch_npu-2.7.1.dist-info/METADATA").write_text("Name: torch-npu\nVersion: 2.7.1\n")
    script = """
from dataclasses import replace
from ascmm.provenance import current, is_stale
now = current("npu", "1")
print(now.torch_npu, current("sim", "1").torch_npu)
print(*(is_stale(replace(now, torch_npu=version), "npu", "1") for version in ("2.7.1", "2.7.0", "")))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == ["2.7.1", "False", "True", "True"]


@pytest.mark.parametrize("name", SHIPPED_PROFILES)
def test_a_change_to_any_chips_timing_profile_makes_simulated_times_stale(monkeypatch, name):
    before = provenance.current("sim", "1")
    assert not provenance.is_stale(before, "sim", "1")
    monkeypatch.setitem(SHIPPED_PROFILES, name, replace(SHIPPED_PROFILES[name], launch_us=99))
    assert provenance.is_stale(before, "sim", "1")


@pytest.mark.parametrize(
    "project",
    [
        {"plugin.py": "import helper", "helper.py": ""},
        {"mine/plugin.py": "from . import helper", "mine/helper.py": "", "mine/__init__.py": ""},
        {"space/plugin.py": "import space.helper", "space/helper.py": ""},
    ],
    ids=["modules", "package", "namespace"],
)
def test_a_plugins_fingerprint_follows_its_content_wherever_it_is_installed(tmp_path, project):
    def fingerprint(folder, helper, library=None):
        plugin, helper_file, *_ = project
        files = project | {plugin: f"{project[plugin]}\nimport library", helper_file: helper}
        if library:
            files |= {"library.py": library, "library-1.dist-info/RECORD": "library.py,,\n"}
            files["mine-1.dist-info/RECORD"] = "".join(f"{name},,\n" for name in project)
        for name, text in files.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(text)
        return provenance.fingerprint(tmp_path / folder / plugin)

    original = fingerprint("checkout", "TILE = 1")
    assert fingerprint("site-packages", "TILE = 1", library="A = 1") == original
    assert fingerprint("site-packages", "TILE = 1", library="A = 2") == original
    assert fingerprint("site-packages", "TILE = 2", library="A = 2") != original
