"""A tunable kernel on the stand-in's NPU."""

import subprocess
import sys

import pytest

from tests.standin import Host, build_toolkit
from tests.user_kernels.relu import edited

START = """
import pytest, torch, torch_npu
x = torch.randn(8192).to("npu")
y = torch.empty_like(x)
"""


@pytest.fixture(scope="module")
def toolkit(tmp_path_factory):
    return build_toolkit(tmp_path_factory.mktemp("toolkit"))


def run(host, folder, script, *changes):
    (folder / "script.py").write_text(edited(*changes) + START + script)
    subprocess.run([sys.executable, "script.py"], cwd=folder, env=host.environment, check=True)


def test_it_tunes_and_runs_in_place_and_refuses_what_it_cannot_check(toolkit, tmp_path):
    script = """
winner = relu.tune(x, y, 8192, backend="npu", trials=1)
relu(x, y, 8192, table="tuned.db")
assert y.cpu().equal(x.cpu().relu()) and ascmm.stats().last.config == winner.config
assert (winner.target.backend, ascmm.stats().exact) == ("npu", 1)

memory = x.clone()
relu(memory[:256], memory[8:264], 256)
assert memory.cpu()[8:264].equal(x.cpu()[:256].relu())

plain, rows = x[:512].view(16, 32), y[:512].view(16, 32)
relu(plain, rows, 512)
with pytest.raises(ascmm.InputError, match="x is not in a row-major format"):
    relu(torch_npu.npu_format_cast(plain, 29), rows, 512)

from tests.user_kernels.test_arguments import decorated
scaled = decorated()
scaled.tune(x[:256], y[:256], 3.0, asc.float32, backend="npu", trials=1)
scaled(x[:512], y[:512], 2.0, asc.float32)
assert y.cpu()[:512].equal(2 * x.cpu()[:512])

torch.npu.is_current_stream_capturing = lambda: True
relu(x, y, 8192)
with pytest.raises(ascmm.InputError, match="make this call once before it"):
    relu(x[:4096], y[:4096], 4096)
"""
    run(Host(toolkit, tmp_path), tmp_path, script)


def test_a_simulated_winner_that_the_chip_gets_wrong_is_launched_once_and_on_copies(toolkit, tmp_path):
    script = """
assert relu.tune(x, y, 8192, backend="sim", jobs=1).config["tile"] == 4096
for _ in range(2):
    relu(x, y, 8192)
    assert y.cpu().equal(x.cpu().relu())
"""
    host = Host(toolkit, tmp_path, faults=[{"kind": "wrong", "tile": 4096}])
    run(host, tmp_path, script, '"blocks": [2, 8]', '"blocks": [2]')
    assert [call["tile"] for call in host.calls() if "tile" in call] == [4096, 1024, 1024, 1024]


def test_a_kernel_that_the_simulator_cannot_run_is_tuned_by_its_numbers(toolkit, tmp_path):
    # The stand-in's chip is the simulator too, so it is taught to pass over the unknown instruction.
    (tmp_path / "sitecustomize.py").write_text("""
import dataclasses, re
from tests.standin import kernels
def load(launch, lowered, chip, load=kernels.load):
    return load(launch, dataclasses.replace(lowered, ir=re.sub(r".*AscendC::Nop.*\\n", "", lowered.ir)), chip)
kernels.load = load
""")
    script = """
assert relu.tune(x, y, 8192, backend="npu").config["tile"] == 1024
assert "only its numbers were compared" in " ".join(ascmm.trials("tuned.db").reason)
relu(x[:2048], y[:2048], 2048)
assert y.cpu()[:2048].equal(x.cpu()[:2048].relu())
"""
    host = Host(toolkit, tmp_path, faults=[{"kind": "wrong", "tile": 4096}])
    host.environment["PYTHONPATH"] += f":{tmp_path}"
    unknown = "    values = asc", '    asc.inline("AscendC::Nop<1>()")\n    values = asc'
    run(host, tmp_path, script, *unknown, "[256, 1024, 4096]", "[1024, 4096]", '"blocks": [2, 8]', '"blocks": [2]')
