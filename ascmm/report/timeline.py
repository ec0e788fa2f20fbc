"""A simulated core's timeline in the Trace Event format, which Perfetto opens."""

from dataclasses import asdict
from itertools import islice
from typing import Any

from ascmm.architectures import SCALAR
from ascmm.simulator import Timing

MOST_EVENTS = 100_000


def trace_document(timing: Timing, title: str) -> dict[str, Any]:
    """A track for each pipe of the busiest core, with its first `MOST_EVENTS` instructions."""
    tracks = {pipe: track for track, pipe in enumerate(timing.pipes)}
    events = [{"ph": "M", "name": "process_name", "pid": 0, "args": {"name": f"simulated: {title}"}}]
    events += [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": track, "args": {"name": pipe}}
        for pipe, track in tracks.items()
    ]
    events.append({"ph": "X", "name": "Launch", "pid": 0, "tid": tracks[SCALAR], "ts": 0, "dur": timing.launch_us})
    for work, start_us, duration_us in islice(timing.timeline(), MOST_EVENTS):
        sizes = asdict(work)
        event = {"ph": "X", "name": type(work).__name__, "pid": 0, "tid": tracks[sizes.pop("pipe")], "args": sizes}
        events.append(event | {"ts": start_us, "dur": duration_us})
    return {"traceEvents": events, "displayTimeUnit": "ns"}
