import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and idle BLAS threads spin
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the hundreds of subprocesses compiles the package

collect_ignore = ["stack"]  # it needs the wheels of torch_npu and vLLM; .ci/run says how to run it

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture
def cli(tmp_path):
    """Run `ascmm ARGUMENTS` as a user does, in the test's own folder."""

    def run(*arguments, **options):
        command = [Path(sys.executable).with_name("ascmm"), *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    return run
