"""The stand-in's chip, as both the C runtime and the torch_npu double see it. One process has one of these."""

import json
import os
import random
import signal
import threading
import time
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from ascmm.hardware import SHIPPED_PROFILE, chip, rates
from tests.standin import Options

CORE_EXCEPTION, WAIT_TIMED_OUT = 507015, 507046
SPEEDS = {"wrong": 0.01, "lazy": 0.01, "slow": 1000}


@dataclass
class Task:
    name: str  # empty until the launcher has told the profiler
    start_us: float
    duration_us: float
    wait_us: float
    pipe_shares: dict
    unreported: set = field(default_factory=set)  # what the launcher has yet to tell the profiler of a mixed kernel


class Thread(threading.local):
    device = None  # CANN keeps the current device per thread
    queued = False  # torch_npu's background queue holds work that has not reached the stream


thread = Thread()
allocations = {}  # size by address
streams = {}  # device by handle
captures = {}  # the tasks of the graph that a stream is capturing, by its handle
profile_switches = []  # what to call when a profile starts or stops
tasks = None  # of the profile that is running
clock_us = 0.0
in_l2 = set()  # the addresses of weights that have been read since they were written, or L2 was flushed
_handles = count(0x7F12_0000_0000, 64)  # past 32 bits, as real ones are


def configure(**changes):
    """Start afresh with the host's options and these changes, as a new process would, and forget any fault."""
    global options, calls, error, hung, _random
    options = replace(Options(**json.loads(os.environ.get("STANDIN_OPTIONS", "{}"))), **changes)
    calls, error, hung, _random = [], 0, False, random.Random(0)


configure()


def cores():
    return options.cores or chip(options.soc).cores


def profile():
    return replace(SHIPPED_PROFILE, **options.profile)


def record(call, **details):
    calls.append({"call": call, "pid": os.getpid(), "device": thread.device, **details})
    with Path(options.log).open("a") as log:
        log.write(json.dumps(calls[-1]) + "\n")


def new_stream(device):
    streams[handle := next(_handles)] = device
    return handle


def submit(stream, task):
    captures[stream].append(task) if stream in captures else task()


def exports():
    options.failed_exports -= 1
    return options.exports and options.failed_exports < 0


def switch_profiler(new_tasks):
    global tasks
    for task in tasks or ():
        if task.unreported:  # msprof cannot match it with its counters
            task.pipe_shares = {}
    tasks = new_tasks
    for switch in profile_switches:
        switch(tasks is not None)


def wait():
    """The error code of a wait. As on a device, a fault shows only here, and then stays."""
    thread.queued = False
    while hung:
        time.sleep(1)
    return error


def pause():
    """Let the host dawdle, and give the time."""
    global clock_us
    clock_us += _random.uniform(0, options.jitter_us)
    return clock_us


def strike(**launch):
    """The kind of the first planted fault that fits this launch. Those that end the process act here."""
    global error, hung
    launch |= {"device": thread.device, "profiled": tasks is not None}
    fitting = (fault for fault in options.faults if fault.items() <= {**launch, "kind": fault["kind"]}.items())
    kind = next(fitting, {"kind": ""})["kind"]
    if kind == "segfault":
        signal.raise_signal(signal.SIGSEGV)
    hung |= kind == "hang"
    error = error or {"stall": WAIT_TIMED_OUT, "exception": CORE_EXCEPTION}.get(kind, 0)
    return kind


def run_task(name, duration_us, pipe_shares, fault="", unreported=()):
    global clock_us
    previous_us, start_us = clock_us, pause()
    duration_us *= SPEEDS.get(fault, 1) * _random.lognormvariate(0, options.noise)
    clock_us += duration_us
    if tasks is not None and fault != "unprofiled":
        tasks.append(Task(name, start_us, duration_us, start_us - previous_us, pipe_shares, set(unreported)))


def run_operator(operator):
    thread.queued = True
    run_task(f"aclnn{operator}_{operator}AiCore_{operator}", rates.launch_us(profile(), cores()), {})


def run_vendor_matmul(output_bytes):
    record("torch.matmul")
    if (fault := strike(kernel="vendor")) == "wrong":
        spoil(output_bytes)
    shares = {"cube": 0.5, "mte2": 0.9}
    run_task("aclnnMatmul_TransData_TransData", options.vendor_us / 4, {}, fault)
    run_task("aclnnMatmul_MatMulCommon_MatMulV2", options.vendor_us * 3 / 4, shares, fault)


def spoil(output_bytes):
    output_bytes[1] ^= 0x40
    output_bytes[3] ^= 0x40
