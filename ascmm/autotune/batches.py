"""Tunes several shapes in step on one device, so that they share its profiles, which take seconds to export."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ascmm.arithmetic import ceil_div
from ascmm.autotune.outcome import Untuned
from ascmm.autotune.shape import ShapeTuner
from ascmm.autotune.trials import Steps
from ascmm.autotune.workers.pool import Device, DevicePool, Screeners
from ascmm.backends import Request
from ascmm.operations import operation_of
from ascmm.records import Config, Measurement, Winner

MOST_BATCH_BYTES = 2**32  # of tensors. The references and the vendor's copy of a weight come on top
FEWEST_SCREENED = 5  # fewer shapes do not repay the start of more processes


class Waiting(NamedTuple):
    steps: Steps[None]
    request: Request
    hazards: dict[Config, Future[Measurement | None]]

    def screened(self) -> Request:
        found = {config: result for config, future in self.hazards.items() if (result := future.result())}
        return self.request._replace(known={**self.request.known, **found})


def run_all(tuners: Sequence[ShapeTuner], pool: DevicePool) -> Iterator[tuple[ShapeTuner, Winner | Untuned]]:
    """Yields each result. On an NPU a group is up to two batches, so that one is screened while the other is timed."""
    together = pool.host.traits.shapes_together
    size = 1 if together == 1 else min(2 * together, ceil_div(len(tuners), len(pool.devices)))
    groups = [tuners[start : start + size] for start in range(0, len(tuners), size)]
    for group, _ in pool.run(partial(_run_group, pool.screeners), groups):
        yield from ((tuner, tuner.result) for tuner in group if tuner.result)


def _run_group(screeners: Screeners, tuners: Sequence[ShapeTuner], device: Device) -> None:
    """It may be cut short, and called again with another device."""
    queue: deque[Waiting] = deque()

    def advance(steps: Steps[None], reply: list[Measurement] | None = None) -> None:
        with suppress(StopIteration):
            request = next(steps) if reply is None else steps.send(reply)
            queue.append(Waiting(steps, request, screeners.begin(request) if len(tuners) >= FEWEST_SCREENED else {}))

    for tuner in tuners:
        if not tuner.result:
            advance(tuner.run(device))
    while queue:
        batch = [queue.popleft()]
        while queue and _fit_together([each.request for each in (*batch, queue[0])]):
            batch.append(queue.popleft())
        for waiting, reply in zip(batch, device.measure_together([each.screened() for each in batch]), strict=True):
            advance(waiting.steps, reply)


def _fit_together(requests: list[Request]) -> bool:
    tensors = (spec for each in requests for spec in operation_of(each.problem).tensors(each.problem))
    size_bytes = sum(spec.size_bytes for spec in tensors)
    return len(requests) <= requests[0].target.traits.shapes_together and size_bytes <= MOST_BATCH_BYTES
