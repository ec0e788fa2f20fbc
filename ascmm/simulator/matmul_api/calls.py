"""Turns the IR's calls of the Matmul API into calls of its model."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ascmm.simulator.faults import Unsupported
from ascmm.simulator.matmul_api import clients, model, schedule
from ascmm.simulator.memory import Place
from ascmm.simulator.reading.instruction import Tensor
from ascmm.simulator.reading.ir import IrOp, dtype_name
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.running.core import Core
from ascmm.simulator.timing.trace import Recorder
from ascmm.simulator.timing.traffic import Probe

MATMUL_OPERANDS = {"set_tensor_a": "x", "set_tensor_b": "weight", "set_bias": "bias", "set_quant_vector": "scale"}
REGISTER = "ascendc.regist_matmul_obj"

# What each kind of machine, on each kind of core, does with a region.
EXPANSIONS: dict[tuple[type, str], Callable[[Any, model.Region], None]] = {
    (Core, "cube"): model.compute,
    (Core, "vector"): clients.compute,
    (Recorder, "cube"): schedule.record_region,
    (Recorder, "vector"): clients.request,
    (Probe, "cube"): schedule.probe_region,
}


@lowers("ascendc.construct")
def _template(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    if not op.words[0].startswith("!ascendc.matmul<"):
        return NotImplemented
    types = re.findall(r"(\w+), (\d) : i32, (\w+), (true|false)", op.text)
    config = dict(re.findall(r"(\w+) = (\w+)", op.text))
    (a_place, a_format, element, _), (b_place, b_format, _, b_transposed), (_, c_format, _, _) = types
    layout = {("0", "true"): "nk", ("0", "false"): "kn", ("1", "true"): "nz"}.get((b_format, b_transposed))
    plain = (a_place, b_place, a_format, c_format) == ("gm", "gm", "0", "0")
    if not plain or not layout or config["do_norm"] == config["do_multi_data_load"]:
        raise op.unsupported()
    switches = ("do_multi_data_load", "en_unit_flag", "enable_kdim_reorder_load", "intrinsics_check")
    mdl, unit_flag, k_reorder, long_rows = (config[switch] == "true" for switch in switches)
    sizes = tuple(int(config[f"{kind}_{side}"]) for kind in ("basic", "single_core") for side in "mnk")
    element_bytes = Place("GM", dtype_name(element)).element_bytes
    return model.Template(element_bytes, layout, mdl, unit_flag, k_reorder, long_rows, sizes)


@lowers(REGISTER)
def _register(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    _, _, template, *tiling = operands
    if lowering.kernel_type == "vector" or len(lowering.function.find(REGISTER)) > 1:
        raise op.unsupported()
    if lowering.kernel_type == "mixed":
        lowering.invoke(clients.serve)
        lowering.go_on_if(op, "machine.core_id.kind == 'vector'")
    if tiling or not lowering.function.find("ascendc.matmul.init"):
        lowering.invoke(partial(model.register, op.location, template), *(f"{each}._asdict()" for each in tiling))


@lowers("ascendc.ffts_cross_core_sync")
def _workspace_is_ready(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    """PyAsc adds this for the API's own start, which is not modelled."""
    return None if lowering.function.find(REGISTER) else NotImplemented


@lowers("scf.while")
def _iterate(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    """`with matmul.iterate() as count` is a loop over the region's tiles."""
    (test, *_), (*body, _) = op.regions
    if test.name != "ascendc.matmul.iterate":
        return NotImplemented
    _, *switches = (lowering.values[value] for value in test.values)
    if switches != ["0", "1"]:  # partial sums, or no waiting
        raise test.unsupported()
    tiles = lowering.assign("machine.matmul.start_iterating()", has_effect=True)
    lowering.values |= {"%first": "0", "%tiles": tiles, "%step": "1"}
    body.append(IrOp("ascendc.matmul.next_tile", "", []))
    lowering.loop(IrOp("scf.for", f"{op.values[0]} = %first to %tiles step %step", [], op.location, [body]))
    return [tiles]


@lowers("ascendc.matmul.*")
def _method(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    def call(method: str, *arguments: str) -> None:
        lowering.assign(f"machine.matmul.{method}({', '.join(arguments)})", has_effect=True)

    match op.method, operands:
        case "init", [template, tiling]:
            lowering.invoke(partial(model.register, op.location, template), f"{tiling}._asdict()")
        case "end" | "disable_bias" | "next_tile", _:
            call(op.method)
        case "set_tail" | "set_single_shape", [_, m, n, k]:
            call("set_sizes", f"singleCoreM={m}, singleCoreN={n}, singleCoreK={k}")
        case "set_org_shape", [_, m, n, k_a, *more]:
            k_b, k_c = [*(more or [k_a]), "0"][:2]  # the last is the output's pitch, if that is not N
            call("set_sizes", f"M={m}, N={n}, Ka={k_a}, Kb={k_b}, Kc={k_c}")
        case "set_tensor_b", [template, _, "0"] if template.weight_layout == "nz":
            return NotImplemented
        case name, [_, Tensor(Place("GM") as place, address), *transposed] if name in MATMUL_OPERANDS:
            call("set_operand", repr(MATMUL_OPERANDS[name]), lowering.name_of(place), address, *transposed)
        case "iterate_all", [_, Tensor(Place("GM") as place, address), "0", *switches] if switches[:1] != ["1"]:
            lowering.invoke(partial(iterate_all, op.location, place), address)
        case "get_tensor_c", [_, Tensor(place, address), "0", sequential, "1"]:
            to_ub = place.memory == "UB" and lowering.kernel_type == "mixed"
            if (to_ub, sequential) != (True, "1") and (place.memory, sequential) != ("GM", "0"):
                return NotImplemented
            lowering.invoke(partial(iterate_all, op.location, place, whole=False), address)
        case _:
            return NotImplemented
    return None


def iterate_all(location: str, place: Place, machine: Any, address: int, *, whole: bool = True) -> None:
    """If not `whole`, only the current tile of an `iterate` loop."""
    region = machine.matmul.next_region(location, model.Operand(place, address), whole=whole)
    if expand := EXPANSIONS.get((type(machine), machine.core_id.kind)):
        expand(machine, region)
    elif machine.core_id.kind == "cube":  # the proof's machines have their own way
        machine.iterate_all(region)
    else:
        raise Unsupported(f"a proof of a Matmul object that vector cores call ({location})")
