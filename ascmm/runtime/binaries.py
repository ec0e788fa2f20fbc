"""Builds kernels with CANN's compiler and launches them. Every private PyAsc call that this needs is here.

PyAsc's own launcher takes longer than a decode matmul, and waits on a stream that is not torch's. Its runtime
functions select device 0, take over SIGINT and reset the device at exit, and on 1.1.1 any ordinary launch
unregisters every binary that they know of. So whatever touches an NPU here goes straight to its C shim.
"""

import atexit
import ctypes
import hashlib
import re
import struct
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from asc._C import ir
from asc.lib import runtime as rt
from asc.lib.runtime import state, support
from asc.runtime.cache import get_cache_manager

from ascmm import provenance
from ascmm.errors import AscmmError, BackendError
from ascmm.runtime import Launch, Pointer, frontend

STRUCT_PADDING = bytes(32)  # CANN's TCubeTiling has one more field than PyAsc's, and the kernel copies it all

# Two such kernels on two streams could each hold some cores and wait for the rest. In batch mode, a kernel starts
# only once all of its cores are free.
ALL_CORE_BARRIER = re.compile(r"\bSyncAll\b|\bCrossCoreSetFlag\s*<\s*(0x)?0+u?\s*,", re.IGNORECASE)
BATCH_MODE = struct.pack("2xB61x", 1)  # rtTaskCfgInfo_t with schemMode = 1, and zeros for what later releases add
ARGUMENTS_EX = struct.Struct("QQI16x0Q")  # rtArgsEx_t: the address of the arguments, no host inputs, and their size

# A kernel's task type and its vector cores per block, as CANN's own stub reports them (ascendc_runtime.cpp).
AI_CORE, AIV, MIX_AIC, MIX_AIV = 0, 2, 4, 5
TASK_TYPES = {
    "AIC_ONLY": (AI_CORE, 0),
    "AIV_ONLY": (AIV, 0),
    "MIX_AIC_1_0": (MIX_AIC, 0),
    "MIX_AIC_1_1": (MIX_AIC, 1),
    "MIX_AIC_1_2": (MIX_AIC, 2),
    "MIX_AIC_HARD_SYNC": (MIX_AIC, 0),
    "MIX_AIV_1_0": (MIX_AIV, 0),
    "MIX_AIV_HARD_SYNC": (MIX_AIV, 0),
}
# MsprofAdditionalInfo: magic, level, type, thread, length and time; then the name's hash and a list of context ids.
CONTEXT_REPORT = struct.Struct("HHIIIQ QII216x")
REPORT_MAGIC, NODE_LEVEL, CONTEXT_ID_TYPE = 0x5A5A, 10000, 4

Enqueue = Callable[..., None]  # see `bind`


class CompileError(AscmmError):
    """One kernel does not compile. Others may."""


@dataclass(frozen=True)
class Function:
    """A registered binary. The runtime keeps pointers into both `name` and `code`, so it is never dropped."""

    name: bytes
    code: bytes
    kernel_type: str
    takes_control_address: bool
    has_barrier: bool


_functions: dict[Hashable, Function] = {}


def start(soc: str, *, model: bool = False) -> None:
    """Load CANN's runtime, or its simulator, and aim the compiler at `soc`. Any thread may call this."""
    platform = frontend.platform_of(soc)
    if state.lib is not None and state.model != model:
        raise BackendError("a process can use an NPU or CANN's simulator, and this one has loaded the other")
    state.model, state.soc_verison = model, platform
    if state.lib is None:
        try:
            state.load_lib()
        except Exception as error:
            state.lib = None
            raise BackendError(f"PyAsc cannot load CANN's runtime: {error}; try `ascmm doctor`") from error
        if model:
            rt.set_device(0)
            atexit.register(rt.reset_device)


def survey() -> dict[str, Any]:
    """The host's chip, and the cube cores of its first device. No device is opened."""
    state.load_lib()
    cores = ctypes.c_int64()
    cube_cores = rt.DeviceModuleType.RT_MODULE_TYPE_AICORE.value, rt.DeviceInfoType.INFO_TYPE_CORE_NUM.value
    state.lib.call("GetDeviceInfoWrapper", 0, *cube_cores, ctypes.byref(cores))
    return {"soc": rt.current_platform(), "cores": cores.value}


def bind(launch: Launch, soc: str, place: Callable[[bytes], int], device_index: int = 0) -> Enqueue:
    """Do all the work of a launch that does not depend on its operands. One thread at a time may call this.

    `place` copies constant bytes to the current device, for good, and gives their address.
    """
    function = _register(launch, soc)
    by_name = frontend.runtime_arguments(launch)
    arguments, positions = list(by_name.values()), {name: at for at, name in enumerate(by_name)}
    fields = [_field(argument, place) for argument in arguments]
    if function.takes_control_address:
        fields.append(("Q", place(struct.pack("Q", _control_address()))))
    # Native alignment is the kernel's too, and "0Q" pads the block to whole words.
    layout = struct.Struct("".join(code for code, _ in fields) + "0Q")
    template = [value for _, value in fields]
    slots = [(at, each.operand) for at, each in enumerate(arguments) if isinstance(each, Pointer)]
    for at, operand in slots:
        if operand in launch.bypassing_l2 and not state.model:
            template[at] += _bypass_offset(device_index)

    # Without `argtypes`, which double the cost of a call.
    call = _launch_in_batch_mode if function.has_barrier else state.lib.lib["KernelLaunchWrapper"]
    symbol, blocks, size, pack = function.name, int(launch.blocks), layout.size, layout.pack
    profiler_clock = int if state.model else state.npu_utils.msprof_sys_cycle_time  # 0 outside a profile

    def enqueue(
        stream: int,
        tensors: Mapping[str, Any],
        replaced: Mapping[str, int] | None = None,
        address_of: Callable[[Any], int] = int,
    ) -> None:
        """Launch on these tensors or addresses, by name, and with other values for some of the kernel's integers."""
        values = template.copy()
        for at, operand in slots:
            if operand in tensors:
                values[at] += address_of(tensors[operand])
        if replaced:
            for name, value in replaced.items():
                values[positions[name]] = value
        began = profiler_clock()
        if error := call(symbol, blocks, pack(*values), size, None, ctypes.c_void_p(stream)):
            raise RuntimeError(f"launching {symbol.decode()} returned {error}")
        if began:
            _tell_profiler(function, blocks, began)

    return enqueue


def wait(stream: int, timeout_s: float) -> None:
    """Wait for a stream. A kernel's fault, or the timeout, is raised here as a RuntimeError."""
    state.lib.call("StreamSynchronizeWithTimeoutWrapper", ctypes.c_void_p(stream), int(timeout_s * 1000))


class ModelMemory(AbstractContextManager["ModelMemory"]):
    """Allocations on CANN's simulator, where there is no torch to make them. Leaving the block frees them."""

    def __init__(self) -> None:
        self._blocks: list[ctypes.c_void_p] = []

    def __exit__(self, error_type: type | None, *error: object) -> None:
        if error_type is not RuntimeError:  # after a fault, a kernel may still be using them
            for block in self._blocks:
                rt.free(block)

    def place(self, data: bytes) -> int:
        self._blocks.append(block := rt.copy_data_to_device(data, len(data)))
        return block.value

    def read(self, address: int, into: np.ndarray) -> None:
        rt.copy_data_from_device(into.ctypes.data, address, into.nbytes)


def model_ticks(enqueue: Enqueue, addresses: Mapping[str, int], timeout_s: float) -> int:
    """How far the clock of CANN's simulator moves while it runs one launch."""
    stream, began = rt.current_stream().value, rt.current_tick()
    enqueue(stream, addresses)
    wait(stream, timeout_s)
    return rt.current_tick() - began


def _field(argument: Any, place: Callable[[bytes], int]) -> tuple[str, Any]:
    match argument:
        case Pointer():
            return "Q", argument.offset_bytes
        case int():
            return "i", argument
        case float() if not isinstance(argument, np.generic):
            return "f", argument
        case np.generic():  # a number of its own type, whose bits go as they are
            return {1: "B", 2: "H", 4: "I", 8: "Q"}[argument.itemsize], int.from_bytes(argument.tobytes(), "little")
    return "Q", place(bytes(argument.pack()) + STRUCT_PADDING)


def _control_address() -> int:
    if state.model:
        return rt.c2c_ctrl_addr()
    address, length = ctypes.c_uint64(), ctypes.c_uint32()
    state.lib.call("GetC2cCtrlAddrWrapper", ctypes.byref(address), ctypes.byref(length))
    return address.value


def _bypass_offset(device_index: int) -> int:
    """A device maps its memory a second time, this far on, and what is read there does not enter L2.

    CANN's `SetL2CacheHint` only adds this to an address, and only with a compile option that PyAsc does not give.
    Where the driver has no such mapping, we read through L2, as CANN does.
    """
    offset = ctypes.c_uint64()
    return 0 if state.lib.lib.rtGetL2CacheOffset(device_index, ctypes.byref(offset)) else offset.value


def _launch_in_batch_mode(symbol: bytes, blocks: int, arguments: bytes, size: int, unused: None, stream: Any) -> int:
    """PyAsc's shim has no such call, so this is that of CANN's runtime, to which the shim is linked."""
    described = ARGUMENTS_EX.pack(ctypes.cast(arguments, ctypes.c_void_p).value, 0, size)  # type: ignore[arg-type]
    return state.lib.lib.rtKernelLaunchWithFlagV2(symbol, blocks, described, unused, stream, 0, BATCH_MODE)


def _tell_profiler(function: Function, blocks: int, began: int) -> None:
    """Without this, the profiler's export has no name for the task, and may leave it out."""
    profiler, name, (task_type, ratio) = state.npu_utils, function.name.decode(), TASK_TYPES[function.kernel_type]
    now = profiler.msprof_sys_cycle_time()
    if task_type in (MIX_AIC, MIX_AIV):  # msprof finds such a task's time and pipe ratios by its context id, 0
        library = _profiler_library()
        name_hash = library.MsprofGetHashId(function.name, ctypes.c_size_t(len(function.name)))
        header = REPORT_MAGIC, NODE_LEVEL, CONTEXT_ID_TYPE, threading.get_native_id(), 4, now
        library.MsprofReportAdditionalInfo(0, CONTEXT_REPORT.pack(*header, name_hash, 1, 0), CONTEXT_REPORT.size)
    profiler.msprof_report_compact_info(now, name, blocks | ratio << 16, task_type)
    profiler.msprof_report_api(began, profiler.msprof_sys_cycle_time(), name)


@cache
def _profiler_library() -> ctypes.CDLL:
    """PyAsc's shim cannot report a context id, but it is linked to the functions of CANN that can."""
    library = ctypes.CDLL(state.npu_utils.npu_utils_mod.__file__)
    library.MsprofGetHashId.restype = ctypes.c_uint64
    return library


def _register(launch: Launch, soc: str) -> Function:
    key = frontend.variant(launch), soc
    if key not in _functions:
        try:
            lowered = frontend.lower(launch, soc)
            core_type, code = _build(launch.kernel, lowered, soc)
        except AscmmError:
            raise
        except Exception as error:
            raise CompileError(f"{launch.kernel.__name__} does not compile: {error}") from error
        hidden = ir.KernelArgument.FftsAddr in lowered.argument_kinds
        has_barrier = bool(ALL_CORE_BARRIER.search(lowered.source))
        function = Function(lowered.name.encode(), code, lowered.options.kernel_type.name, hidden, has_barrier)
        binary = support.DevBinary(magic=rt.magic_elf_value(core_type), data=code, length=len(code))
        handle = ctypes.c_void_p()
        state.lib.call("DevBinaryRegisterWrapper", ctypes.byref(binary), ctypes.byref(handle))
        # The address of the name is the kernel's identity, so variants may share its text.
        state.lib.call("FunctionRegisterWrapper", handle, function.name, function.name, function.name, 0)
        _functions[key] = function
    return _functions[key]


def _build(kernel: Any, lowered: frontend.Lowered, soc: str) -> tuple[Any, bytes]:
    """The core type and the binary. They are kept in PyAsc's cache, whose own key has no chip and no CANN."""
    inputs = soc, provenance.cann_version(), provenance.pyasc_version(), lowered.options, lowered.source
    cache, file_name = get_cache_manager(hashlib.sha256(repr(inputs).encode()).hexdigest()), "kernel.bin"
    if not cache.has_file(file_name):
        compiled = kernel.compiler(lowered.options).run_compilation(lowered.source)
        core_type = getattr(compiled, "meta", compiled).core_type  # only pyasc-dev has `meta`
        cache.put(core_type.value.encode() + b"\n" + compiled.binary, file_name)
    core_name, _, code = Path(cache.get_file(file_name)).read_bytes().partition(b"\n")
    return rt.CoreType(core_name.decode()), code
