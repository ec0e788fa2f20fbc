"""An autotuner for matmul tilings on Ascend NPUs.

Public names load on first use, so that a server that only looks configs up imports nothing heavy.
"""

from importlib import import_module
from typing import Any

_PUBLIC_NAMES = {
    "ascmm.autotune.calibration": ["calibrate"],
    "ascmm.autotune.tuning": ["tune"],
    "ascmm.lookup.active": ["use"],
    "ascmm.lookup.catalogue": ["Choice"],
    "ascmm.dispatch.counting": ["reset_stats", "stats"],
    "ascmm.dispatch.ops": ["bmm", "grouped_linear", "grouped_swiglu", "linear", "quant_linear"],
    "ascmm.dispatch.misses": ["log_misses"],
    "ascmm.dispatch.packing": ["pack", "pack_int4", "pack_scale"],
    "ascmm.runtime.operands": ["PackedWeight"],
    "ascmm.dispatch.patching": ["patch", "unpatch"],
    "ascmm.dispatch.recording": ["record"],
    "ascmm.dispatch.warming": ["warm_up"],
    "ascmm.lookup.table": ["Table", "load"],
    "ascmm.errors": ["AscmmError", "BackendError", "InputError"],
    "ascmm.hardware": ["Target"],
    "ascmm.runtime": ["Launch", "Pointer"],
    "ascmm.operations": ["Operation", "TensorSpec"],
    "ascmm.problems": ["KernelProblem", "Problem", "Shape"],
    "ascmm.records": ["Config"],
    "ascmm.search_spaces": ["Family", "Schedule", "load_plugin"],
    "ascmm.report.analysis": ["study", "trials"],
    "ascmm.shapes": ["read_shapes"],
    "ascmm.user_kernels.decorator": ["tunable"],
}
_HOMES = {name: module for module, names in _PUBLIC_NAMES.items() for name in names}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ascmm' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
