"""A simulated block's timeline in the Trace Event format, which Perfetto opens."""

from dataclasses import asdict
from itertools import islice
from typing import Any

from ascmm.hardware.architectures import SCALAR
from ascmm.simulator import Timing

MOST_EVENTS = 100_000


def trace_document(timing: Timing, title: str) -> dict[str, Any]:
    """A process for each core of the busiest block, with a track for each pipe, and its first `MOST_EVENTS`."""
    events: list[dict[str, Any]] = []
    for process, core_id in enumerate(timing.core_ids):
        name = f"simulated: {title}" + (f", {core_id}" if len(timing.core_ids) > 1 else "")
        tracks = {pipe: {"pid": process, "tid": track} for track, pipe in enumerate(timing.pipes_of(core_id))}
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}})
        events += [
            {"ph": "M", "name": "thread_name", **track, "args": {"name": pipe}} for pipe, track in tracks.items()
        ]
        events.append({"ph": "X", "name": "Launch", **tracks[SCALAR], "ts": 0, "dur": timing.launch_us})
        for work, start_us, duration_us in islice(timing.timeline(core_id), MOST_EVENTS):
            sizes = asdict(work)
            event = {"ph": "X", "name": type(work).__name__, **tracks[sizes.pop("pipe")], "args": sizes}
            events.append(event | {"ts": start_us, "dur": duration_us})
    return {"traceEvents": events, "displayTimeUnit": "ns"}
