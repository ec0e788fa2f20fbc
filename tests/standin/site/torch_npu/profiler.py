"""`torch_npu.profiler`, with the real one's files and habits: it prints to stdout, and only logs a failure."""

import csv
import multiprocessing
import os
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

from tests.standin import device as board
from torch_npu import npu

ProfilerActivity = Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = Enum("ProfilerLevel", "Level0 Level1 Level2")
AiCMetrics = Enum("AiCMetrics", "AiCoreNone PipeUtilization Memory")
EPOCH_US = 1_779_440_805_000_000
UNITS = {"mac": "cube", "scalar": "scalar", "mte1": "mte1", "mte2": "mte2", "fixpipe": "fixpipe"}


def _ExperimentalConfig(profiler_level=ProfilerLevel.Level0, aic_metrics=AiCMetrics.AiCoreNone):
    return SimpleNamespace(ratios=(profiler_level.name, aic_metrics.name) == ("Level1", "PipeUtilization"))


def tensorboard_trace_handler(dir_name):
    def export(profile):
        print("[INFO] profiler.py: Start parsing profiling data")
        if multiprocessing.current_process().daemon or not board.exports():
            print("[ERROR] profiler.py: The profiling data cannot be parsed")
            return
        folder = Path(dir_name, f"host_{os.getpid()}_20260101000000000_ascend_pt", "ASCEND_PROFILER_OUTPUT")
        folder.mkdir(parents=True)
        rows = [_row(task, profile.config.ratios) for task in profile.tasks if task.name]
        with (folder / "kernel_details.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(sorted(rows, key=lambda row: row["Accelerator Core"]))  # no order is promised

    return export


class profile:
    def __init__(self, *, activities, on_trace_ready, experimental_config):
        assert ProfilerActivity.NPU in activities
        self.on_trace_ready, self.config = on_trace_ready, experimental_config

    def __enter__(self):
        board.record("torch_npu.profile")
        self.tasks = []
        board.switch_profiler(self.tasks)
        return self

    def __exit__(self, *exception):
        board.switch_profiler(None)
        try:
            npu.synchronize()
            self.on_trace_ready(self)
        except RuntimeError as error:
            print(f"[ERROR] profiler.py: Call stop failed. Exception: {error}")


def _row(task, ratios):
    whole_us, nanoseconds = divmod(round(task.start_us * 1000), 1000)
    row = {
        "Device_id": npu.current_device(),
        "Name": task.name,
        "Type": task.name.rpartition("_")[2] if task.name.startswith("aclnn") else task.name,
        "Accelerator Core": "AI_CORE" if task.pipe_shares else "AI_VECTOR_CORE",
        "Start Time(us)": f"{EPOCH_US + whole_us}.{nanoseconds:03}\t",
        "Duration(us)": f"{task.duration_us:.3f}",
        "Wait Time(us)": f"{task.wait_us:.3f}",
        "Input Shapes": "N/A",
    }
    for unit, pipe in UNITS.items() if ratios else ():
        row[f"aic_{unit}_ratio"] = f"{task.pipe_shares.get(pipe, 0):.3f}" if task.pipe_shares else "N/A"
    return row
