"""What would produce a time on this machine now, found out with the standard library alone."""

import ast
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import metadata
from itertools import takewhile
from pathlib import Path

from ascmm.hardware import BACKEND_TRAITS, SHIPPED_PROFILE, SHIPPED_PROFILES, Profile
from ascmm.records import Provenance

SIMULATOR_VERSION = 2  # raise it with any change to the simulator that moves its times, a vector constant included
INSTALL_PYASC_DEV = "pip uninstall pyasc && pip install --pre pyasc-dev"
OUR_PACKAGE = Path(__file__).resolve().parent


def current(backend: str, kernel: str, profile: Profile = SHIPPED_PROFILE) -> Provenance:
    """The provenance of a trial run here and now. `kernel` is the fingerprint of its family."""
    if not BACKEND_TRAITS[backend].embedded:
        return Provenance(cann=cann_version(), pyasc=pyasc_version(), kernel=kernel)
    return Provenance(
        pyasc=pyasc_version(),
        simulator=f"{SIMULATOR_VERSION}+{digest(''.join(map(Profile.to_json, SHIPPED_PROFILES.values())))}",
        profile="" if profile == SHIPPED_PROFILE else digest(profile.to_json()),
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


def fingerprint(*sources: Path) -> str:
    """A digest of Python files, and of the files of their own project that they import.

    It ignores comments, docstrings, layout and the Python version.
    """
    files = list(dict.fromkeys(Path(path).resolve() for path in sources))
    code: list[str] = []
    for path in files:  # the list grows as imports are found
        tree = ast.parse(path.read_bytes())
        code += words(tree)
        files += [found for found in dict.fromkeys(_imported_files(path, tree)) if found not in files]
    return digest(" ".join(code))


def words(node: object) -> Iterator[str]:
    """All that a syntax tree says, without its layout and docstrings."""
    match node:
        case ast.Expr(value=ast.Constant()):  # a docstring
            return
        case list():
            for item in node:
                yield from words(item)
        case ast.AST():
            yield type(node).__name__
            for name, value in ast.iter_fields(node):
                if value not in (None, []):  # newer Pythons add fields, which older code leaves empty
                    yield from (name, *words(value))
            yield ")"
        case _:
            yield repr(node)


def _imported_files(path: Path, tree: ast.AST) -> Iterator[Path]:
    """The modules that a file imports from its own package, or from beside itself. Libraries are left out."""
    packages = list(takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents))
    top = packages[-1] if packages else path
    project = top if top.parent.name in ("site-packages", "dist-packages") else top.parent
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                folder, modules = top.parent, [alias.name for alias in names]
            case ast.ImportFrom(module, names, level):
                folder = path.parents[level - 1] if level else top.parent
                modules = [module or "", *(f"{module or ''}.{alias.name}" for alias in names)]
            case _:
                continue
        for stem in (folder.joinpath(*name.split(".")) for name in modules):
            for file in (stem.with_suffix(".py"), stem / "__init__.py"):
                if file.is_file() and file.is_relative_to(project) and not file.is_relative_to(OUR_PACKAGE):
                    yield file


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
