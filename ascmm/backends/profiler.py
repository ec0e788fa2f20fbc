"""Times launches by the device's own clock, through torch_npu's profiler.

Exporting a profile takes seconds, so one holds many samples. A sample may be several tasks, as with the vendor's
kernel, so a launch of the empty kernel marks where each begins and ends.
"""

import csv
import logging
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from torch_npu import profiler

from ascmm.errors import BackendError

log = logging.getLogger(__name__)

EXPORT_TRIES = 3
PIPE_COLUMNS = {
    "mte2": "aic_mte2_ratio",
    "mte1": "aic_mte1_ratio",
    "cube": "aic_mac_ratio",
    "fixpipe": "aic_fixpipe_ratio",
    "scalar": "aic_scalar_ratio",
}


@dataclass(frozen=True)
class Task:
    name: str
    duration_us: float
    pipe_shares: Mapping[str, float]


def record(work: Callable[[], None]) -> list[Task]:
    """The tasks that the device runs for `work`.

    The export is a race between several processes. When it fails, torch_npu only logs that, and the work is done again.
    """
    settings = profiler._ExperimentalConfig(
        profiler_level=profiler.ProfilerLevel.Level1, aic_metrics=profiler.AiCMetrics.PipeUtilization
    )
    for _ in range(EXPORT_TRIES):
        # The profiler logs to stdout, where our results go.
        with tempfile.TemporaryDirectory(prefix="ascmm-profile-") as folder, redirect_stdout(sys.stderr):
            with profiler.profile(
                activities=[profiler.ProfilerActivity.NPU],
                on_trace_ready=profiler.tensorboard_trace_handler(folder),
                experimental_config=settings,
            ):
                work()
            if len(paths := list(Path(folder).rglob("kernel_details.csv"))) == 1:
                return read_tasks(paths[0])
            kept = Path(folder).rename(f"{folder}-failed")
            log.warning("An export of the profiler has failed. Its logs are in %s", kept)
    raise BackendError(f"the profiler exported no kernel_details.csv. Its logs are in {kept}")


def read_tasks(path: Path) -> list[Task]:
    """The tasks of a kernel_details.csv, in the order in which they ran."""
    with path.open(newline="") as file:
        try:
            # A start time has more digits than a float holds.
            rows = sorted(csv.DictReader(file), key=lambda row: Decimal(row["Start Time(us)"]))
            return [Task(row["Name"], float(row["Duration(us)"]), _pipe_shares(row)) for row in rows]
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            raise BackendError(f"cannot read the profiler's kernel_details.csv: {error!r}") from error


def split_samples(tasks: list[Task], mark: str, count: int) -> list[list[Task]]:
    """The tasks inside each of `count` pairs of marks."""
    marks = [at for at, task in enumerate(tasks) if task.name == mark]
    if len(marks) != 2 * count:
        raise BackendError(f"the profile has {len(marks)} rows of {mark}, which ran {2 * count} times")
    return [tasks[begin + 1 : end] for begin, end in zip(marks[::2], marks[1::2], strict=True)]


def _pipe_shares(row: Mapping[str, str]) -> dict[str, float]:
    cells = {pipe: row.get(column, "N/A") for pipe, column in PIPE_COLUMNS.items()}
    return {pipe: float(cell) for pipe, cell in cells.items() if cell not in ("", "N/A")}
