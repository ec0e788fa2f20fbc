"""What would produce a time on this machine now, found out with the standard library alone."""

import ast
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path

from ascmm.hardware import SHIPPED_PROFILE, Profile
from ascmm.records import Provenance

SIMULATOR_VERSION = 1  # raise it with any change to the simulator that moves its times


def current(backend: str, kernel: str, profile: Profile = SHIPPED_PROFILE) -> Provenance:
    """The provenance of a trial run here and now. `kernel` is the fingerprint of its family."""
    if backend != "sim":
        return Provenance(cann=cann_version(), pyasc=pyasc_version(), kernel=kernel)
    return Provenance(
        pyasc=pyasc_version(),
        simulator=f"{SIMULATOR_VERSION}+{_digest(SHIPPED_PROFILE.to_json())}",
        profile="" if profile == SHIPPED_PROFILE else _digest(profile.to_json()),
        kernel=kernel,
    )


def is_stale(stored: Provenance, backend: str, kernel: str) -> bool:
    """Whether a server should distrust a row. It loads no profile, so the row's own is not held against it."""
    return replace(stored, profile="") != current(backend, kernel)


@cache
def pyasc_version() -> str:
    for distribution in ("pyasc-dev", "pyasc"):  # both install `asc`; the dev build goes on top
        for found in metadata.distributions(name=distribution):
            return found.version
    return ""


def pyasc_is_dev() -> bool:
    return "dev" in pyasc_version()


def cann_version() -> str:
    """The version of the CANN toolkit in `ASCEND_HOME_PATH`, or "" without one."""
    if home := os.environ.get("ASCEND_HOME_PATH"):
        for pattern in ("*-linux/ascend_toolkit_install.info", "compiler/version.info"):
            for path in sorted(Path(home).glob(pattern)):
                if match := re.search(r"^version=(\S+)", path.read_text(), re.IGNORECASE | re.MULTILINE):
                    return match[1]
    return ""


@cache
def fingerprint(*sources: Path) -> str:
    """A digest of Python files that ignores comments, docstrings, layout and the Python version."""
    return _digest(" ".join(word for path in sources for word in _words(ast.parse(path.read_bytes()))))


def _words(node: object) -> Iterator[str]:
    match node:
        case None | ast.Expr(value=ast.Constant()):
            return
        case list():
            for item in node:
                yield from _words(item)
        case ast.AST():
            yield type(node).__name__
            yield from _words([value for _, value in ast.iter_fields(node)])
            yield ")"
        case _:
            yield repr(node)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
