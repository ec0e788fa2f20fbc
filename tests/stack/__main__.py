"""`python -m tests.stack COMMAND`: run it over the stand-in for CANN, in a network namespace with loopback alone."""

import os
import sys

LOOPBACK_ALONE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

os.execvp(LOOPBACK_ALONE[0], [*LOOPBACK_ALONE, sys.executable, "-m", "tests.standin.acl", *sys.argv[1:]])
