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

from ascmm.hardware import BACKEND_TRAITS, DEVICE, SHIPPED_PROFILE, SHIPPED_PROFILES, Profile
from ascmm.records import Provenance

SIMULATOR_VERSION = 3  # raise it with any change to the simulator that moves its times, a vector constant included
CHECKS_VERSION = "1"  # raise it when a winner that passed the earlier checks can no longer be trusted
INSTALL_PYASC_DEV = "pip uninstall pyasc && pip install --pre pyasc-dev"
OUR_PACKAGE = Path(__file__).resolve().parent


def current(backend: str, kernel: str, profile: Profile = SHIPPED_PROFILE) -> Provenance:
    """The provenance of a trial run here and now. `kernel` is the fingerprint of its family."""
    common = Provenance(pyasc=pyasc_version(), kernel=kernel, checks=CHECKS_VERSION)
    if not BACKEND_TRAITS[backend].embedded:  # on a device, the time of the vendor's op depends on torch_npu
        return replace(common, cann=cann_version(), torch_npu=_version_of("torch_npu") if backend == DEVICE else "")
    return replace(
        common,
        simulator=f"{SIMULATOR_VERSION}+{digest(''.join(map(Profile.to_json, SHIPPED_PROFILES.values())))}",
        profile="" if profile == SHIPPED_PROFILE else digest(profile.to_json()),
    )


def is_stale(stored: Provenance, backend: str, kernel: str) -> bool:
    """Whether a server should distrust a row. It knows no profile or routing, so it compares neither."""
    return replace(stored, profile="", live_rows="") != current(backend, kernel)


def seems_stale(stored: Provenance, backend: str, kernel: str) -> bool:
    """The same for a report, which may be written where there is no CANN, and so no device's toolchain to compare."""
    now = current(backend, kernel)
    return is_stale(stored if now.cann else replace(stored, cann="", torch_npu=now.torch_npu), backend, kernel)


@cache
def _version_of(distribution: str) -> str:
    return next((found.version for found in metadata.distributions(name=distribution)), "")


def pyasc_version() -> str:
    return _version_of("pyasc-dev") or _version_of("pyasc")  # both install `asc`; the dev build goes on top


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
    """The modules that a file imports from its own project, whether that is installed or lies in a working folder."""
    packages = list(takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents))
    beside = (packages[-1] if packages else path).parent
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                level, modules = 0, [alias.name for alias in names]
            case ast.ImportFrom(module, names, level):
                modules = [module or "", *(f"{module or ''}.{alias.name}" for alias in names)]
            case _:
                continue
        for parts in (name.split(".") for name in modules):
            namespaces = (folder.parent for folder in path.parents if folder.name == parts[0])  # have no __init__.py
            for folder in [path.parents[level - 1]] if level else [beside, *namespaces]:
                for file in (folder.joinpath(*parts).with_suffix(".py"), folder.joinpath(*parts, "__init__.py")):
                    if file.is_file() and not file.is_relative_to(OUR_PACKAGE) and _record_of(file) == _record_of(path):
                        yield file


def _record_of(file: Path) -> Path | None:
    """The list of files of the distribution that installed this one. A library has another list than the project."""
    for folder in file.parents:
        entry = f"\n{file.relative_to(folder).as_posix()},".encode()
        for record in folder.glob("*.dist-info/RECORD"):
            if entry in b"\n" + record.read_bytes():
                return record
    return None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
