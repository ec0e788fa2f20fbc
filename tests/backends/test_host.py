"""Choosing a back end, and `ascmm doctor`."""

import os
import re
import zipfile
from unittest import mock

import pytest

from ascmm import BackendError, InputError
from ascmm.backends import choose_backend
from ascmm.backends import host as discovery
from tests.standin import HERE

without_npu = pytest.mark.skipif(bool(discovery._driver()), reason="this host has an NPU")
BARE = {name: value for name, value in os.environ.items() if not name.startswith("ASCEND")}


@pytest.fixture
def choose(host, monkeypatch):
    """`choose_backend` on a stand-in host with these options and variables."""

    def run(name, soc=None, variables=(), **options):
        monkeypatch.syspath_prepend(HERE / "site")
        with mock.patch.dict(os.environ, host(**options).environment | dict(variables)):
            return choose_backend(name, soc)

    return run


@without_npu
def test_auto_takes_the_simulator_without_an_npu_and_says_so(caplog, toolkit, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(toolkit))

    assert choose_backend("auto", "910b1") == ("sim", "Ascend910B1", 24)
    assert "Using the sim back end" in caplog.text


def test_auto_takes_the_npus_own_chip_and_cores_without_opening_it(choose, host):
    assert choose("auto", soc=None, cores=10) == ("npu", "Ascend910B3", 10)

    assert "rtSetDevice" not in {call["call"] for call in host().calls()}
    assert os.getpid() not in {call["pid"] for call in host().calls()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 0}, "runtime does not start.*507033.*npu-smi"),
        ({"variables": {"PYASC_COMPILER": "nowhere"}}, "Missing:\n  bisheng: "),
        ({"backend": "camodel"}, "take CANN's simulator off"),
    ],
)
def test_a_broken_npu_host_is_an_error_and_never_a_switch_to_sim(choose, options, message):
    with pytest.raises(BackendError, match=message):
        choose("auto", **options)


def test_an_msprof_that_others_may_write_to_is_named(choose, tmp_path):
    (msprof := tmp_path / "msprof").touch()
    msprof.chmod(0o775)
    everywhere = mock.patch("shutil.which", return_value=str(msprof))

    with pytest.raises(BackendError, match=r"msprof: \S+ must be yours or root's"), everywhere:
        choose("auto")


def test_a_toolkit_that_is_installed_but_not_sourced_is_pointed_out(choose, tmp_path):
    script = tmp_path / "Ascend/cann/set_env.sh"
    script.parent.mkdir(parents=True)
    script.touch()

    with pytest.raises(BackendError, match=r"source /\S*/set_env.sh"):
        choose("auto", variables={"ASCEND_HOME_PATH": "", "HOME": str(tmp_path)})


def test_an_npu_cannot_measure_another_chip(choose):
    with pytest.raises(InputError, match="chip is Ascend910B3, so it cannot measure Ascend910B1"):
        choose("npu", "Ascend910B1")


def test_the_library_path_must_hold_the_simulator_of_the_chip_asked_for(choose):
    assert choose("camodel", backend="camodel") == ("camodel", "Ascend910B3", 20)

    with pytest.raises(BackendError, match=r"export LD_LIBRARY_PATH=\S+/Ascend910B1/lib"):
        choose("camodel", "Ascend910B1", backend="camodel")


@without_npu
@pytest.mark.parametrize(("backend", "missing"), [("npu", "NPU driver"), ("camodel", "CANN's simulator")])
def test_a_missing_back_end_is_named_before_anything_is_written(cli, tmp_path, backend, missing):
    (tmp_path / "shapes.yaml").write_text("- [16, 64, 64]")

    result = cli("tune", "--shapes", "shapes.yaml", "--backend", backend, env=BARE)

    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert missing in result.stderr and "CANN toolkit" in result.stderr
    assert not (tmp_path / "tuned.db").exists()


def test_a_torch_npu_that_does_not_load_is_named(cli, host, tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    environment = host().environment
    environment["PYTHONPATH"] = f"{tmp_path}:{environment['PYTHONPATH']}"

    result = cli("doctor", env=environment)

    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "torch_npu does not load" in result.stdout and "libhccl.so" in result.stdout


@without_npu
def test_doctor_says_what_is_missing_and_checks_the_simulator(cli):
    result = cli("doctor", env=BARE)

    assert result.returncode == 0, result.stderr
    assert "missing, for npu: pip install" in result.stdout
    passed = [line.split() for line in result.stdout.splitlines() if line.startswith("ok ")]
    assert {words[1] for words in passed} == {"direct", "norm", "mdl", "w8a8", "w4a8"}
    assert {words[3] for words in passed} == {"fp16", "bf16", "fp32", "int8", "int8>int32", "int8>fp16", "int8>bf16"}


def test_doctor_finds_the_kernel_that_is_wrong_on_a_device(cli, host, tmp_path):
    faulty = host(faults=[{"kind": "wrong", "kernel": "ascmm_matmul_api", "blocks": 4}])
    environment = faulty.environment | {"HF_TOKEN": "hf_secret", "ASCEND_KEY": "hf_secret", "TASK_QUEUE_ENABLE": "2"}

    result = cli("doctor", "--devices", "1", "--families", "norm,vendor", "--bundle", "host.zip", env=environment)

    assert result.returncode == 1 and "checks failed on device 1" in result.stderr
    lines = [line.split()[:3] for line in result.stdout.splitlines()]
    assert {tuple(line) for line in lines if "wrong" in line} == {("wrong", "norm", "150x272x288")}
    assert ["ok", "vendor", "150x272x288"] in lines
    assert {call["device"] for call in faulty.calls() if call["call"] == "rtKernelLaunch"} == {1}
    assert re.search(r"^ok +norm .* in a graph$", result.stdout, re.MULTILINE)
    with zipfile.ZipFile(tmp_path / "host.zip") as bundle:
        text = "".join(bundle.read(name).decode() for name in bundle.namelist())
    assert all(part in text for part in ("wrong    norm    150x272x288", "checks failed", "numpy==", "QUEUE_ENABLE=2"))
    assert "hf_secret" not in text and environment["ASCEND_HOME_PATH"] not in text


def test_doctor_finds_a_graph_that_replays_nothing_and_no_child_imports_from_the_current_folder(cli, host, tmp_path):
    for name in ("json", "numpy", "ascmm"):
        (tmp_path / f"{name}.py").write_text("open('RAN', 'w')")

    result = cli("doctor", "--families", "norm", env=host(faults=[{"kind": "lazy", "kernel": "graph"}]).environment)

    [failure] = [line for line in result.stdout.splitlines() if line.startswith("wrong")]
    assert result.returncode == 1 and "in a graph" in failure and "was never written" in failure
    assert not (tmp_path / "RAN").exists()
