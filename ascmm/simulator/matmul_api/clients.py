"""The Matmul API in a mixed kernel: the vector cores run the kernel's code, and send each request to their cube core.

That core serves the two in turn. A vector core waits for each answer, as it does with `sync=True`.
"""

from functools import cache
from itertools import zip_longest
from typing import Any, ClassVar

import numpy as np

from ascmm.arithmetic import ceil_div
from ascmm.hardware import BLOCK_BYTES
from ascmm.hardware.architectures import FIXPIPE, MTE2, MTE3, SCALAR, VECTOR
from ascmm.simulator.call import Machine
from ascmm.simulator.matmul_api import model, schedule
from ascmm.simulator.memory import NUMPY_DTYPES
from ascmm.simulator.reading.instruction import Instruction
from ascmm.simulator.running.core import Core
from ascmm.simulator.timing.trace import Recorder
from ascmm.simulator.work import FLAGS_PER_VECTOR, ONE_VECTOR, CrossAwait, CrossSignal, Transfer


class FetchTile(Instruction):
    """`get_tensor_c` into UB. The tile comes by way of a workspace in GM, and its rows follow each other."""

    routes: ClassVar = {("UB",)}
    size_bytes: int

    def describe(self) -> Transfer:
        return Transfer(MTE2, 1, self.size_bytes, self.size_bytes)

    def execute(self, core: Core, *addresses: Any) -> None:
        data = core.write(self, addresses, (ceil_div(self.size_bytes, BLOCK_BYTES),), (1,))
        if (sums := addresses[1]) is not None:
            data.reshape(-1)[: self.size_bytes].view(NUMPY_DTYPES[self.places[0].dtype])[...] = np.ravel(sums)


_fetch: Any = cache(FetchTile)


def compute(core: Core, region: model.Region) -> None:
    """A request leaves through MTE3, behind the core's earlier stores, so those are over once the answer comes."""
    core.hazards.learn(SCALAR, core.hazards.clock(MTE3))
    core.hazards.begin(SCALAR, region.location)
    place, address = region.output
    if place.memory == "GM":
        model.compute(core, region)
    else:
        sums = next((sums for _, sums in model.products(core, region)), None)
        core.run(_fetch_of(region), address, sums)  # type: ignore[arg-type]
        core.hazards.learn(VECTOR, core.hazards.clock(MTE2))  # the API sets this flag itself
    core.hazards.learn(SCALAR, core.hazards.clock(SCALAR))


def request(recorder: Recorder, region: model.Region) -> None:
    recorder.requests.append(region)
    signal, wait = _flag(MTE3, recorder.core_id.sub_block, region.location)
    recorder.add(signal, wait, *(_fetch_of(region).works if region.output.place.memory == "UB" else ()))


def serve(machine: Machine) -> None:
    """The cube core's side matters only for the time."""
    if type(machine) is not Recorder or machine.core_id.kind != "cube":
        return
    clients = [Recorder(machine.call, each, {}) for each in machine.call.core_ids(machine.core_id.block)[1:]]
    for client in clients:
        machine.call.program.run(client)
    for turn in zip_longest(*(client.requests for client in clients)):
        for sub_block, region in enumerate(turn):
            if region:
                signal, wait = _flag(FIXPIPE, sub_block, region.location)
                machine.add(wait)
                schedule.record_region(machine, region)
                machine.add(signal)


def _fetch_of(region: model.Region) -> FetchTile:
    tile, place = region.tile(*region.tile_indices()[0]), region.output.place
    return _fetch(region.location, (place,), tile.rows * tile.columns * place.element_bytes)


@cache
def _flag(pipe: str, sub_block: int, location: str) -> tuple[CrossSignal, CrossAwait]:
    flag = FLAGS_PER_VECTOR * sub_block
    return CrossSignal(pipe, flag, ONE_VECTOR + sub_block, location), CrossAwait(SCALAR, flag, location)
