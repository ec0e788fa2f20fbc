import subprocess
import sys
import tempfile
from pathlib import Path

from tests.standin.acl import Host, build_toolkit

idle = sys.argv[1] == "--idle"
with tempfile.TemporaryDirectory(prefix="standin-") as folder:
    host = Host(build_toolkit(Path(folder, "cann")), folder, idle=idle)
    sys.exit(subprocess.run(sys.argv[1 + idle :], env=host.environment).returncode)
