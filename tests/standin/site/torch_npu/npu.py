"""`torch.npu`."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from ascmm.hardware import chip
from tests.standin import device as board

_chosen = threading.local()  # the streams that this thread has made current, by device
capturing = []  # these graphs keep what is allocated, as torch's private pools do
config = SimpleNamespace(allow_internal_format=False)


def is_available():
    return board.options.devices > 0


def is_initialized():
    return True


def device_count():
    return board.options.devices


def current_device():
    return board.thread.device or 0


def device_if_set():
    return -1 if board.thread.device is None else board.thread.device


def set_device(index):
    index = getattr(index, "index", index)
    if not 0 <= index < device_count():
        raise RuntimeError("c10_npu::SetDevice(device), error code is 107001\n[Error]: Invalid device ID.")
    board.thread.device = index


class device:
    def __init__(self, index):
        self.index = index

    def __enter__(self):
        self.previous = board.thread.device
        if self.previous != self.index:
            set_device(self.index)

    def __exit__(self, *exception):
        if self.previous is not None:
            board.thread.device = self.previous


def get_device_properties(index=None):
    facts = chip(board.options.soc)
    return SimpleNamespace(name=facts.soc, cube_core_num=board.cores(), L2_cache_size=facts.l2_mib << 20)


def synchronize(index=None):
    board.record("torch.npu.synchronize")
    if code := board.wait():
        raise RuntimeError(f"npuSynchronizeDevice: AclrtSynchronizeDeviceWithTimeout, error code is {code}")


def set_op_timeout_ms(timeout):
    board.record("torch.npu.set_op_timeout_ms", timeout_ms=timeout)


class Stream:
    def __init__(self, device=None):
        self.device_index = current_device() if device is None else device
        self.npu_stream = board.new_stream(self.device_index)


_default_streams = [Stream(index) for index in range(device_count())]


def current_stream(index=None):
    index = current_device() if index is None else index
    return vars(_chosen).get(index) or _default_streams[index]


def raw_stream(index):
    board.thread.queued = False
    return current_stream(index).npu_stream


@contextmanager
def stream(chosen):
    previous = current_stream(chosen.device_index)
    vars(_chosen)[chosen.device_index] = chosen
    try:
        yield
    finally:
        vars(_chosen)[chosen.device_index] = previous


class Event:
    def __init__(self, enable_timing=False):
        self.enable_timing = enable_timing

    def record(self):
        self.time_us = board.pause()

    def synchronize(self):
        synchronize()

    def elapsed_time(self, end):
        assert self.enable_timing and end.enable_timing
        return (end.time_us - self.time_us) / 1000


def is_current_stream_capturing():
    return bool(board.captures)


class NPUGraph:
    """It holds our launches only. Whole graphs are tested over the real torch_npu."""

    def __init__(self):
        self.tasks, self.storages = [], []

    def replay(self):
        if board.strike(kernel="graph") != "lazy":
            for task in self.tasks:
                task()


@contextmanager
def graph(captured):
    with stream(side := Stream()):
        board.captures[side.npu_stream] = captured.tasks
        capturing.append(captured)
        try:
            yield
        finally:
            del board.captures[side.npu_stream]
            capturing.remove(captured)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed):
    pass


def _is_in_bad_fork():
    return False
