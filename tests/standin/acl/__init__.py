"""A stand-in for the CANN libraries under the real torch_npu wheel, written from their documented signatures.

torch_npu's task queue, allocator, formats, graph capture and profiler are then its own. The libraries have to be on
the library path before torch is imported, so run a command under them:

    python -m tests.standin.acl pytest tests/stack
    python -m tests.standin.acl --idle python benchmarks/linear_host_cost.py    # device work costs nothing
"""

import re
import shutil
from pathlib import Path

from tests import standin

HERE = Path(__file__).parent
CANN_VERSION = "9.1.0"  # the first whose format cast is an aclnn operator on the 910B
LIBRARIES = (  # those of torch_npu, and those of vllm-ascend
    "acl_op_compiler acl_tdt_channel ascend_hal ge_runner graph hccl nnopbase opapi "
    "ascend_dump ascendalog c_sec error_manager ge_common_base mmpa platform profapi register unified_dlog"
)
MSPROF_SCRIPT = "tools/profiler/profiler_tool/analysis/msprof/msprof.py"


def build_toolkit(folder):
    """The toolkit of `tests.standin`, with what torch_npu wants on top."""
    folder.mkdir(parents=True)
    (source := folder / "acl.c").write_text((HERE / "acl.c").read_text() + _forwarders())
    standin.build_toolkit(folder, source, CANN_VERSION)
    for name in LIBRARIES.split():
        (folder / f"lib64/lib{name}.so").symlink_to("libruntime.so")
    for name in ("runtime", "compiler", "opp", Path(MSPROF_SCRIPT).parent):
        (folder / name).mkdir(parents=True)
    (folder / MSPROF_SCRIPT).touch()
    shutil.copyfile(HERE / "msprof", msprof := folder / "tools/profiler/msprof")
    msprof.chmod(0o755)
    (folder / "bin/msprof").unlink()
    (folder / "bin/msprof").symlink_to(msprof)
    return folder


class Host(standin.Host):
    site = ()

    def __init__(self, toolkit, folder, **options):
        super().__init__(toolkit, folder, **options)
        self.environment["ASCEND_OPP_PATH"] = str(toolkit / "opp")


def _forwarders():
    """A C function for each Python one that acl.c does not define itself."""
    own = (HERE / "acl.c").read_text()
    calls, operators = (
        re.findall(r"^(?:def )?(acl\w+)(?:\(| =)", (HERE / file).read_text(), re.MULTILINE)
        for file in ("runtime.py", "operators.py")
    )
    lines = [f"FORWARD({name})" for name in calls if not re.search(rf"\b{name}\b", own)]
    return "\n".join([*lines, *(f"OPERATOR({name})" for name in operators), ""])
