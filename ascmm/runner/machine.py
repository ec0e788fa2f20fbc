"""Makes this process look like a host with one NPU, to PyAsc, torch and `@tunable`, until it ends."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

from asc.lib import runtime
from asc.lib.host.loader import Loader
from asc.lib.runtime import interface, state
from asc.runtime import config
from asc.runtime.jit import JITFunction

from ascmm.hardware import SUB_BLOCKS, chip
from ascmm.runner import tiler
from ascmm.runner.launches import Launches
from ascmm.runtime import frontend
from ascmm.user_kernels.choosing import host_chip


def install(launches: Launches, soc: str | None) -> None:
    """With no `soc`, the chip is the one that the script gives to `set_platform`, or else PyAsc's default."""

    def current_soc() -> str:
        return chip(soc or state.soc_verison.value).soc

    def device_info(module_type: Any, info_type: Any, device_id: int | None = None) -> int:
        if info_type.name != "INFO_TYPE_CORE_NUM":
            raise NotImplementedError(f"`ascmm run` does not know the device's {info_type.name}")
        return chip(current_soc()).cores * (SUB_BLOCKS if "VECTOR" in module_type.name else 1)

    def set_platform(backend: Any, soc_version: Any = None, device_id: int | None = None, check: bool = True) -> None:
        state.model = config.Backend(backend).name == "Model"
        if soc_version and not soc:
            state.soc_verison = config.Platform(soc_version)

    def launcher(kernel: Any, options: Any) -> Callable[..., None]:
        return partial(launches.run, kernel, current_soc(), options[0] if isinstance(options, tuple) else options)

    state.soc_verison = frontend.platform_of(current_soc())
    answers: dict[str, Callable[..., Any]] = {"current_platform": current_soc, "device_info": device_info}
    answers |= {"is_available": lambda: True, "device_count": lambda: 1, "current_device": lambda: 0}
    streams = ("current_stream", "create_stream", "destroy_stream", "synchronize", "synchronize_device")
    answers |= dict.fromkeys((*streams, "set_device", "reset_device", "current_tick"), _nothing)
    for module in (runtime, interface):
        vars(module).update(answers)
    config.set_platform = set_platform  # the tile API, which a script imports later, takes this one too
    JITFunction.__getitem__ = launcher
    host_chip.soc, host_chip.run = current_soc, launches.run_launch
    Loader.module = tiler.host_library()
    if find_spec("torch"):
        _install_torch_npu(current_soc)


def _install_torch_npu(current_soc: Callable[[], str]) -> None:
    """Tensors that are asked for on the NPU stay on the host."""
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # a real torch_npu would look for its driver
    import torch

    npu_device = torch.device("cpu")  # equal to the host's device, so compare it with `is`
    on_npu = WeakSet[Any]()  # the storages that were asked for there

    def is_npu(value: Any) -> bool:
        return value is npu_device or (isinstance(value, str) and value.partition(":")[0] == "npu")

    class OnHost(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            __tracebackhide__ = True
            names_npu = any(map(is_npu, (*args, *(kwargs or {}).values())))
            if func is torch.device and names_npu:
                return npu_device
            named = {name: "cpu" if is_npu(value) else value for name, value in (kwargs or {}).items()}
            result = func(*("cpu" if is_npu(value) else value for value in args), **named)
            arrives = func is torch.Tensor.to and names_npu and result.untyped_storage() not in on_npu
            if (arrives or func is torch.Tensor.cpu) and result is args[0]:
                result = result.clone()  # a move makes a copy, which a script may keep as its reference
            if names_npu and isinstance(result, torch.Tensor):
                on_npu.add(result.untyped_storage())
            return result

    stream = SimpleNamespace(synchronize=_nothing, npu_stream=None)
    npu, torch_npu = (module_from_spec(ModuleSpec(name, None)) for name in ("torch.npu", "torch_npu"))
    vars(npu).update(
        dict.fromkeys(("synchronize", "set_device", "empty_cache", "manual_seed", "manual_seed_all"), _nothing),
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        current_stream=lambda device=None: stream,
        get_device_properties=lambda device=None: SimpleNamespace(name=current_soc()),
        get_device_name=lambda device=None: current_soc(),
    )
    vars(torch_npu)["npu"] = vars(torch)["npu"] = npu
    sys.modules.update({"torch_npu": torch_npu, "torch_npu.npu": npu, "torch.npu": npu})
    for kind in (torch.Tensor, torch.nn.Module):
        kind.npu = lambda self, *args, **kwargs: self.to("npu")  # type: ignore[union-attr]
    OnHost().__enter__()


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
