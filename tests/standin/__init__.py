"""A stand-in for an NPU host: a CANN toolkit, a driver and torch_npu, with the embedded simulator as the chip.

PyAsc is not patched. It builds its real shims against this toolkit, runs this compiler and calls this C library.

    toolkit = build_toolkit(folder)             # about a second; share it
    host = Host(toolkit, tmp_path, noise=0.02)  # see `Options`
    subprocess.run([...], env=host.environment)
    host.calls()                                # what reached the runtime
"""

import json
import multiprocessing
import os
import shutil
import site
import subprocess
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from unittest import mock

from ascmm.hardware import CHIPS, DEFAULT_SOC

HERE = Path(__file__).parent
CANN_VERSION = "8.5.0"
HEADERS = (
    "acl/acl.h",
    "experiment/runtime/runtime/rt.h",
    "experiment/msprof/toolchain/prof_api.h",
    "experiment/msprof/toolchain/prof_data_config.h",
)


@dataclass
class Options:
    """How the stand-in behaves.

    A fault is a dict such as `{"kind": "segfault", "tile_n": 64}`. Its other entries say which launches it
    strikes: a kernel argument by name, `kernel` (its name, or "vendor"), `blocks`, `device` or `profiled`. Kinds:

        segfault    the process dies
        hang        the next wait never returns
        stall       the next wait times out, and so does every later call
        exception   the next wait reports a core exception, and so does every later call
        wrong       the kernel is a hundred times faster, and one output element is off
        lazy        the kernel is a hundred times faster, and writes nothing
        vandal      the kernel zeroes its input x, and writes nothing else
        slow        the kernel is a thousand times slower
        unprofiled  the profiler loses the task
    """

    soc: str = DEFAULT_SOC
    devices: int = 2
    cores: int | None = None  # fewer than the chip has, as in a virtual NPU
    faults: list = field(default_factory=list)
    noise: float = 0.0  # the relative spread of a task's duration
    jitter_us: float = 0.0  # the longest gap that the host leaves before a task
    vendor_us: float = 1000.0  # the duration of F.linear
    profile: dict = field(default_factory=dict)  # timing constants, in place of the shipped ones
    exports: bool = True  # whether the profiler's export works
    failed_exports: int = 0  # how many fail before it does
    bypasses_l2: bool = True  # whether the driver maps memory a second time, for reads that do not enter L2
    log: str = ""


def build_toolkit(folder, source=HERE / "cann.c", version=CANN_VERSION):
    """Skips the calling test on a machine that cannot build it. In CI that is a failure."""
    missing = [tool for tool in ("gcc", "g++") if not shutil.which(tool)]
    missing += ["Python.h"] * (not Path(sysconfig.get_path("include"), "Python.h").exists())
    if missing:
        import pytest  # not at the top, since every process of a stand-in host imports this module

        (pytest.fail if "CI" in os.environ else pytest.skip)(f"the stand-in NPU host needs {', '.join(missing)}")
    for name in ("bin", "lib64", "x86_64-linux"):
        (folder / name).mkdir(parents=True)
    (folder / "x86_64-linux/ascend_toolkit_install.info").write_text(
        f"package_name=Ascend-cann-toolkit\nversion={version}\ninnerversion=V100R001C25SPC001B232\n"
    )
    for tool in ("bisheng", "ld.lld"):
        shutil.copyfile(HERE / "bisheng", folder / "bin" / tool)
        (folder / "bin" / tool).chmod(0o755)
    for tool in ("npu-smi", "msprof"):
        (folder / "bin" / tool).symlink_to(shutil.which("true"))
    library = folder / "lib64/libruntime.so"
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["gcc", "-shared", "-fPIC", include, f"-I{HERE}", source, "-o", library], check=True)
    links = {f"include/{header}": HERE / "cann.h" for header in HEADERS}
    links |= {"lib64/libascendcl.so": library, "lib64/libmsprofiler.so": library}
    links |= {f"tools/simulator/{soc}/lib/libruntime_camodel.so": library for soc in CHIPS}
    for name, target in links.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)
    return folder


class Host:
    """One machine. With `idle`, launches do nothing and cost nothing; `reject` fails sources that hold it."""

    site = (HERE / "site",)  # where its torch_npu is

    def __init__(self, toolkit, folder, *, backend="npu", idle=False, reject="", **options):
        self.log = Path(folder) / "runtime-calls.jsonl"
        chosen = Options(log=str(self.log), **options)
        model = [toolkit / f"tools/simulator/{chosen.soc}/lib"] if backend == "camodel" else []
        self.environment = {
            **os.environ,
            "ASCEND_HOME_PATH": str(toolkit),
            "PATH": _before("PATH", toolkit / "bin"),
            "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", *model, toolkit / "lib64"),
            "PYTHONPATH": _before("PYTHONPATH", *self.site, HERE.parents[1]),
            "PYASC_CACHE_DIR": str(toolkit / "cache"),
            "ASCMM_LOCK_DIR": str(folder),
            "STANDIN_OPTIONS": json.dumps(asdict(chosen)),
            "STANDIN_REJECT": reject,
            **({"STANDIN_IDLE": "1"} if idle else {}),
        }

    def calls(self):
        """Every call so far, of every process: dicts with `call`, `pid` and `device`, and more for a launch."""
        return [json.loads(line) for line in self.log.read_text().splitlines()] if self.log.exists() else []

    def process(self):
        """An executor whose one process runs on this host."""
        spawn = multiprocessing.get_context("spawn")
        executor = ProcessPoolExecutor(1, spawn, initializer=site.addsitedir, initargs=[str(HERE / "site")])
        with mock.patch.dict(os.environ, self.environment):
            executor.submit(int).result()
        return executor


def _before(variable, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
