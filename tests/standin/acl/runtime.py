"""CANN's ACL runtime and profiler, on the board of `tests.standin.device`."""

import csv
import ctypes
import inspect
import threading
from ctypes import c_float, c_int32, c_uint64
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import torch

from ascmm.hardware import chip
from tests.standin import device as board
from tests.standin import rules, runtime
from tests.standin.acl import CANN_VERSION, operators

MOST_WORDS = 24
WAIT_IN_CAPTURE, COPY_IN_CAPTURE, INVALID_PARAMETER = 107027, 107030, 161002
HBM_BYTES = 64 << 30
EPOCH_US = 1_779_440_805_000_000
UNITS = {"mac": "cube", "scalar": "scalar", "mte1": "mte1", "mte2": "mte2", "fixpipe": "fixpipe"}

_library = ctypes.PyDLL("libruntime.so")
_working = threading.RLock()
_handles = count(0x7F34_0000_0000, 64)
_executors = {}  # an operator with its arguments, between the two halves of its call
_graphs = {}  # the tasks of each; while it is captured, they are in board.captures too
_groups = {}  # by handle
_group_starts = {}  # where in its graph the group begins that a stream is capturing
_waiting = []  # graphs that were replayed, and have not run yet
_event_times_us = {}
_profile_folder = None


class Work(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("words", c_uint64 * 8)]


@dataclass
class TaskGroup:
    """Tasks of a graph that are replaced before each replay."""

    tasks: list
    is_updated: bool = False

    def __call__(self):
        self.is_updated = False
        for task in self.tasks:
            task()


def answer(name, device, address):
    board.thread.device = None if device < 0 else device
    if not name.endswith("GetWorkspaceSize"):  # that half of an operator's call does not reach the device
        finish_backlog()
    return _call(name, list((c_uint64 * MOST_WORDS).from_address(address))) or 0


def finish_backlog():
    # This runs inside any of torch's calls, whose modes are not meant for the device's own arithmetic.
    with _working, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        while _library.take_work(ctypes.byref(work := Work())):
            _call(work.name.decode(), list(work.words))


def _call(name, words):
    if function := globals().get(name):
        return function(*words[: len(inspect.signature(function).parameters)])
    if name.endswith("GetWorkspaceSize"):
        try:
            task, (size, executor, *_) = operators.bind(name.removesuffix("GetWorkspaceSize"), words)
        except rules.Refused as refusal:
            board.record("refused", reason=str(refusal))
            return INVALID_PARAMETER
        _word(size).value, _executors[_new_handle(executor)] = 0, task
        return None
    _, _, executor, stream = words[:4]
    return board.submit(stream, _executors.pop(executor))


def catch_up():
    """Comes before each call of PyAsc's."""


def aclsysGetCANNVersion(package, version):
    ctypes.memmove(version, text := CANN_VERSION.encode() + b"\0", len(text))


def aclsysGetVersionStr(package, version):
    aclsysGetCANNVersion(package, version)


aclrtGetSocName = runtime.rtGetSocVersion
aclrtGetDeviceCount = runtime.rtGetDeviceCount
aclrtMalloc = runtime.rtMalloc
aclrtFree = runtime.rtFree
aclnnNpuFormatCastCalculateSizeAndFormat = operators.describe_format_cast


def aclGetDeviceCapability(device, kind, value):
    _word(value).value = [board.cores(), 2 * board.cores(), chip(board.options.soc).l2_mib << 20][kind & 0xFF]


def aclrtGetMemInfo(kind, free, total):
    _word(free).value, _word(total).value = HBM_BYTES - sum(board.allocations.values()), HBM_BYTES


def aclrtSetOpExecuteTimeOut(timeout_s):
    aclrtSetOpExecuteTimeOutV2(c_int32(timeout_s).value * 10**6)


def aclrtSetOpExecuteTimeOutV2(timeout_us):
    board.record("operator timeout", seconds=timeout_us / 10**6)


def aclrtCreateStream(stream):
    runtime.rtStreamCreate(stream)


aclrtCreateStreamWithConfig = aclrtCreateStream


def aclrtSynchronizeStream(stream):
    return WAIT_IN_CAPTURE if stream in board.captures else board.wait()


aclrtSynchronizeStreamWithTimeout = aclrtSynchronizeStream


def aclrtSynchronizeDevice():
    return WAIT_IN_CAPTURE if board.captures else board.wait()


aclrtSynchronizeDeviceWithTimeout = aclrtSynchronizeDevice
aclrtSynchronizeEvent = aclrtSynchronizeDevice


def aclrtMemcpy(target, room, source, size):
    if board.captures:
        return COPY_IN_CAPTURE
    ctypes.memmove(target, source, size)
    return runtime.rtMemcpy(target)


def aclrtMemcpyAsync(target, room, source, size, kind, stream):
    board.submit(stream, partial(ctypes.memmove, target, source, size))


def aclrtMemset(target, room, value, size):
    ctypes.memset(target, value & 0xFF, size)


def aclrtCreateEventWithFlag(event):
    _new_handle(event)


aclrtCreateEventExWithFlag = aclrtCreateEventWithFlag


def aclrtRecordEvent(event):
    _event_times_us[event] = board.pause()


def aclrtQueryEventStatus(event, status):
    c_int32.from_address(status).value = 1  # complete


def aclrtEventElapsedTime(elapsed_ms, start, end):
    c_float.from_address(elapsed_ms).value = (_event_times_us[end] - _event_times_us[start]) / 1000


def aclmdlRICaptureBegin(stream):
    board.captures[stream] = _graphs[next(_handles)] = []


def aclmdlRICaptureGetInfo(stream, status, graph):
    c_int32.from_address(status).value = stream in board.captures
    if graph and stream in board.captures:
        _word(graph).value = _graph_of(board.captures[stream])


def aclmdlRICaptureEnd(stream, graph):
    _word(graph).value = _graph_of(board.captures.pop(stream))


def aclmdlRICaptureTaskGrpBegin(stream):
    _group_starts[stream] = len(board.captures[stream])


def aclmdlRICaptureTaskGrpEnd(stream, handle):
    tasks, start = board.captures[stream], _group_starts.pop(stream)
    _groups[_new_handle(handle)] = group = TaskGroup(tasks[start:])
    tasks[start:] = [group]


def aclmdlRICaptureTaskUpdateBegin(stream, handle):
    group = _groups[handle]
    board.captures[stream] = group.tasks = []
    group.is_updated = True


def aclmdlRICaptureTaskUpdateEnd(stream):
    del board.captures[stream]
    _replay_what_is_ready()


def aclmdlRIExecuteAsync(graph):
    _waiting.append(_graphs[graph])
    _replay_what_is_ready()


def _replay_what_is_ready():
    """vllm-ascend replays a graph first, and updates its task groups next. Events hold the device back until then."""
    while _waiting and all(task.is_updated for task in _waiting[0] if isinstance(task, TaskGroup)):
        board.record("replay")
        for task in _waiting.pop(0):
            task()


def captured_tasks():
    return [task for tasks in _graphs.values() for task in tasks]


def identity(source, target, stream):
    board.submit(stream, operators.bind("aclnnNpuFormatCast", [source, target])[0])


def aclprofInit(folder, length):
    global _profile_folder
    _profile_folder = Path(ctypes.string_at(folder, length).decode(), "PROF_000001_20260101000000000_STANDIN")


def aclprofStart():
    board.record("torch_npu.profile")
    board.switch_profiler([])


def aclprofStop():
    tasks = board.tasks
    board.switch_profiler(None)
    rows = [_row(task) for task in tasks if task.name]
    (_profile_folder / f"device_{board.thread.device}").mkdir(parents=True)
    if rows and board.exports():
        with (_profile_folder / "tasks.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)


def _row(task):
    """As in msprof's op_summary."""
    whole_us, nanoseconds = divmod(round(task.start_us * 1000), 1000)
    shares = task.pipe_shares
    return {
        "Device_id": board.thread.device,
        "Op Name": task.name,
        "OP Type": task.name.rpartition("_")[2] if task.name.startswith("aclnn") else task.name,
        "Task Type": "AI_CORE" if shares else "AI_VECTOR_CORE",
        "Task Start Time(us)": f"{EPOCH_US + whole_us}.{nanoseconds:03}\t",
        "Task Duration(us)": f"{task.duration_us:.3f}",
        "Task Wait Time(us)": f"{task.wait_us:.3f}",
    } | {f"aic_{unit}_ratio": f"{shares.get(pipe, 0):.3f}" if shares else "N/A" for unit, pipe in UNITS.items()}


def _graph_of(tasks):
    return next(handle for handle, each in _graphs.items() if each is tasks)


def _new_handle(address):
    _word(address).value = handle = next(_handles)
    return handle


def _word(address):
    return c_uint64.from_address(address)
