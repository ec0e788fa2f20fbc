"""What this machine has of the Ascend stack, found out without opening a device."""

import json
import os
import shutil
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import util
from pathlib import Path

from ascmm import provenance
from ascmm.errors import BackendError
from ascmm.hardware import chip
from ascmm.packages import INSTALL_PYASC

INSTALL_ROOTS = (Path("/usr/local/Ascend"), Path("~/Ascend"))
MODEL_LIBRARY = "libruntime_camodel.so"
SURVEY_TIMEOUT_S = 120  # the first survey builds PyAsc's two C++ shims
SURVEY = "import json; from ascmm.runtime import binaries; print(json.dumps(binaries.survey()))"


@dataclass(frozen=True)
class Need:
    """Something that a back end needs: what was found of it, or else how to get it."""

    name: str
    found: str | None
    remedy: str


def automatic_backend() -> tuple[str, str]:
    """The back end that `auto` takes, and why. Whether that host works is a separate question."""
    if not _driver():
        return "sim", "this host has no NPU, so times are estimates"
    if not (os.environ.get("ASCEND_HOME_PATH") or _setup_script()):
        return "sim", "this host has no CANN toolkit, so times are estimates"
    return "npu", "this host has CANN and an NPU"


def needs(backend: str, soc: str) -> Iterator[Need]:
    yield Need("PyAsc", provenance.pyasc_version(), INSTALL_PYASC)
    if chip(soc).design.needs_pyasc_dev:
        dev = provenance.pyasc_version() if provenance.pyasc_is_dev() else None
        yield Need("pyasc-dev", dev, f"{soc} needs it: {provenance.INSTALL_PYASC_DEV}")
    if backend != "sim":
        yield from _toolchain_needs()
    if backend == "npu":
        yield from _npu_needs()
    if backend == "camodel":
        yield _model_need(soc)


def require(backend: str, soc: str) -> None:
    """Raise a `BackendError` that lists all that the back end lacks."""
    if missing := [need for need in needs(backend, soc) if not need.found]:
        lines = "".join(f"\n  {need.name}: {need.remedy}" for need in missing)
        other = "\nThe embedded simulator, --backend sim, needs no CANN and no NPU." * (backend != "sim")
        raise BackendError(f"the {backend} back end cannot run on this host. Missing:{lines}{other}")


def python_command(code: str) -> list[str]:
    """Runs `code` in a child that imports from where we do.

    Plain `python -c` would look in the current folder first, which may be a downloaded checkpoint.
    """
    return [sys.executable, "-c", f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; {code}"]


def survey_devices() -> tuple[str, int]:
    """The chip and its cube cores. A child process asks, since CANN's runtime cannot be unloaded and may hang."""
    advice = "check the driver with `npu-smi info`"
    try:
        child = subprocess.run(python_command(SURVEY), capture_output=True, text=True, timeout=SURVEY_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise BackendError(f"CANN's runtime gave no answer in {SURVEY_TIMEOUT_S} s; {advice}") from None
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise BackendError(f"CANN's runtime does not start ({cause}); {advice}")
    # CANN may write its log to stdout too.
    found = json.loads(next(line for line in child.stdout.splitlines() if line.startswith('{"soc"')))
    return found["soc"], found["cores"]


def _toolchain_needs() -> Iterator[Need]:
    source = f"source {_setup_script() or 'its set_env.sh'}"
    version = provenance.cann_version()
    yield Need(
        "CANN toolkit",
        version and f"{version} in {os.environ['ASCEND_HOME_PATH']}",
        f"ASCEND_HOME_PATH names none; install CANN 8.5 or later, and {source}",
    )
    for tool, variable in (("bisheng", "PYASC_COMPILER"), ("ld.lld", "PYASC_LINKER")):
        yield Need(tool, shutil.which(os.environ.get(variable, tool)), f"it comes with CANN; {source}")
    compiler = os.environ.get("CC") or shutil.which("g++") or shutil.which("clang++")
    yield Need("C++ compiler", compiler, "install g++; PyAsc builds its link to CANN with it")
    header = Path(sysconfig.get_path("include"), "Python.h")
    yield Need("Python headers", str(header) if header.exists() else None, "install python3-dev")


def _npu_needs() -> Iterator[Need]:
    yield Need("NPU driver", _driver(), "install it; in a container, pass in /dev/davinci* and the driver")
    spec = util.find_spec("torch_npu")
    yield Need("torch_npu", spec.origin if spec else None, "pip install the release that matches your CANN and torch")
    yield _profiler_need()
    if _model_library() or MODEL_LIBRARY in os.environ.get("LD_PRELOAD", ""):
        yield Need("NPU runtime", None, "take CANN's simulator off LD_LIBRARY_PATH and LD_PRELOAD")


def _profiler_need() -> Need:
    """torch_npu exports a profile by running msprof. Some releases refuse one that others could have changed."""
    if not (path := shutil.which("msprof")):
        return Need("msprof", None, "it comes with CANN, and exports the times; source its set_env.sh")
    status = Path(path).stat()
    is_trusted = status.st_uid in (0, os.getuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return Need("msprof", path if is_trusted else None, f"{path} must be yours or root's, and writable by nobody else")


def _model_need(soc: str) -> Need:
    """The first simulator on the library path decides which chip is simulated, whatever PyAsc is told."""
    folder = f"tools/simulator/{soc}/lib"
    wanted = Path(os.environ.get("ASCEND_HOME_PATH", ""), folder, MODEL_LIBRARY)
    first = _model_library()
    found = str(first) if first and first.parent.resolve() == wanted.parent.resolve() else None
    remedy = f"export LD_LIBRARY_PATH=$ASCEND_HOME_PATH/{folder}:$LD_LIBRARY_PATH"
    return Need("CANN's simulator", found, remedy)


def _model_library() -> Path | None:
    paths = (Path(folder, MODEL_LIBRARY) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return next(filter(Path.exists, paths), None)


def _driver() -> str | None:
    return ", ".join(map(str, sorted(Path("/dev").glob("davinci[0-9]*")))) or shutil.which("npu-smi")


def _setup_script() -> Path | None:
    """The script of an installed toolkit, whether or not this shell has sourced it."""
    folders = (root.expanduser() / name for root in INSTALL_ROOTS for name in ("cann", "ascend-toolkit"))
    return next(filter(Path.exists, (folder / "set_env.sh" for folder in folders)), None)
