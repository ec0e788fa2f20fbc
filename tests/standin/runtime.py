"""What the stand-in's C library does. A launch decodes the real argument block, and runs it on real memory."""

import ctypes
import inspect
import re
from functools import cache

import numpy as np

from ascmm import simulator
from ascmm.hardware import chip
from ascmm.runtime import frontend
from tests.standin import device as board
from tests.standin import kernels

INVALID_VALUE, NO_CONTEXT, STREAM_OF_OTHER_CONTEXT, NO_DEVICE = 107000, 107002, 107003, 507033
NOT_SUPPORTED = 207000
MAGICS = {"cube": 0x41494343, "vector": 0x41415246, "mixed": 0x43554245}
MODEL_CONTROL_ADDRESS = 255086295400448
MIX_AIC = 4
ALL_CORE_BARRIER = re.compile(r"ascendc\.(sync_all|cross_core_set_flag \S+, 0,)")

_binaries = {}  # source by handle
_functions = {}  # handle and name, by the address of the name
_compiled = {}  # a launch of each kernel, and its lowering, by source


def _remembering(lower):
    """A binary holds Ascend C, and the simulator runs IR. So note which belongs to which."""

    def remember(launch, soc):
        lowered = lower(launch, soc)
        _compiled[lowered.source] = launch, lowered
        return lowered

    return remember


frontend.lower = _remembering(frontend.lower)


def answer(name, *words):
    function = globals().get(name, lambda: None)
    if name.startswith("rt") and name != "rtKernelLaunch":
        board.record(name)
    return function(*words[: len(inspect.signature(function).parameters)]) or 0


def rtGetSocVersion(name, size):
    ctypes.memmove(name, text := board.options.soc.encode() + b"\0", min(len(text), size))


def rtGetDeviceCount(count):
    ctypes.c_int32.from_address(count).value = board.options.devices


def rtGetDeviceInfo(device, module, kind, value):
    ctypes.c_int64.from_address(value).value = board.cores() if (module, kind) == (4, 3) else 0
    return 0 if device < board.options.devices else NO_DEVICE


def rtSetDevice(device):
    board.thread.device = device


def rtGetC2cCtrlAddr(address):
    _word(address).value = _control_address()


def rtGetL2CacheOffset(device, offset):
    _word(offset).value = _bypass_offset(device)
    return 0 if board.options.bypasses_l2 else NOT_SUPPORTED


def rtStreamCreate(stream):
    _word(stream).value = board.new_stream(board.thread.device)


def rtStreamSynchronize(stream):
    return _foreign(stream) or board.wait()


rtStreamSynchronizeWithTimeout = rtStreamSynchronize


def rtMalloc(address, size):
    board.allocations[address] = size


def rtFree(address):
    del board.allocations[address]


def rtMemcpy(target):
    board.in_l2.discard(target)


def rtDevBinaryRegister(handle, magic, data, length):
    _binaries[handle] = ctypes.string_at(data, length).decode()
    return 0 if magic == MAGICS[_compiled[_binaries[handle]][1].kernel_type] else INVALID_VALUE


def rtDevBinaryUnRegister(handle):
    del _binaries[handle]


def rtFunctionRegister(handle, stub, name):
    _functions[stub] = handle, ctypes.string_at(name).decode()
    return 0 if f"void {_functions[stub][1]}(" in _binaries[handle] else INVALID_VALUE


def rtKernelLaunch(stub, blocks, arguments, size, stream, batch_mode):
    handle, name = _functions[stub]
    if code := board.error or _foreign(stream):
        return code
    assert not board.thread.queued, "this launch would overtake work in torch_npu's queue"
    assert ctypes.string_at(stub).decode() == name, "the kernel's name has been freed"
    block = ctypes.string_at(arguments, size)
    kernel = _kernel(_binaries[handle])
    values = kernel.decode(block)
    if bypass_l2 := values.get(kernel.pointer_to("weight"), 0) >= _bypass_offset(0):
        values[kernel.pointer_to("weight")] -= _bypass_offset(board.thread.device)
    knobs = {"kernel": name, "blocks": blocks, "bypass_l2": bypass_l2, **kernel.knobs(values)}
    board.record("rtKernelLaunch", stub=stub, stream=stream, block=block.hex(), batch_mode=batch_mode, **knobs)
    fault = board.strike(**knobs)
    if ALL_CORE_BARRIER.search(kernel.lowered.ir) and batch_mode != 1:  # as it can, beside another stream's kernel
        board.error = board.WAIT_TIMED_OUT
    try:
        board.submit(stream, lambda: _run(kernel, values, blocks, fault))
    except (simulator.Fault, LookupError) as error:
        board.record("fault", reason=str(error))
        board.error = board.CORE_EXCEPTION
    return 0


def MsprofRegisterCallback(address):
    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_uint)(address)
    board.profile_switches.append(lambda on: callback(1, (ctypes.c_uint64 * 2)(3, 1 if on else 2), 16))


def MsprofReportApi(name):
    if board.tasks and not board.tasks[-1].name:
        board.tasks[-1].name = ctypes.string_at(name).decode()


def MsprofReportCompactInfo(task_type, blocks):
    if board.tasks:
        board.tasks[-1].unreported.discard(("task", task_type, blocks))


def MsprofReportAdditionalInfo(name, count, context_id):
    if board.tasks and count == 1:
        board.tasks[-1].unreported.discard(("context", ctypes.string_at(name).decode(), context_id))


def currentTick(tick):
    _word(tick).value = round(board.clock_us * chip(board.options.soc).clock_mhz)


def _run(kernel, values, blocks, fault):
    if "ffts_addr" in values:
        control = memory_at(values["ffts_addr"])[:8].view(np.uint64)[0]
        assert control in (_control_address(), MODEL_CONTROL_ADDRESS), "another device's control address"
    # Nobody looks at the numbers of a launch that is being profiled.
    if board.tasks is None and fault not in ("lazy", "vandal"):
        kernel.execute(values, blocks, memory_at)
        if fault == "wrong":
            board.spoil(memory_at(values[kernel.pointer_to("y")]))
    if fault == "vandal":
        memory_at(values[kernel.pointer_to("x")]).fill(0)
    weight = values.get(kernel.pointer_to("weight"))
    reports = [("task", MIX_AIC, 2 << 16 | blocks), ("context", kernel.lowered.name, 0)]
    timing = kernel.time(values, blocks, memory_at, warm=weight in board.in_l2)
    board.run_task("", *timing, fault, reports if kernel.lowered.kernel_type == "mixed" else ())
    board.in_l2.add(weight)


def memory_at(address):
    """The rest of the live allocation that holds this address."""
    for start, size in board.allocations.copy().items():
        if start <= address < start + size:
            return np.ctypeslib.as_array((ctypes.c_uint8 * (start + size - address)).from_address(address))
    raise LookupError(f"no allocation holds {address:#x}")


@cache
def _kernel(source):
    return kernels.load(*_compiled[source], chip(board.options.soc))


def _foreign(stream):
    if board.thread.device is None:
        return NO_CONTEXT
    return 0 if board.streams.get(stream) == board.thread.device else STREAM_OF_OTHER_CONTEXT


def _control_address():
    return 0xC2C_0000_0000 + board.thread.device


def _bypass_offset(device):
    return (1 + device) << 56


def _word(address):
    return ctypes.c_uint64.from_address(address)
