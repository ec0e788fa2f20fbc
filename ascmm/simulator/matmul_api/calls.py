"""Turns the IR's calls of the Matmul API into calls of its model."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ascmm.simulator.call import Machine
from ascmm.simulator.faults import Unsupported
from ascmm.simulator.matmul_api import model, schedule
from ascmm.simulator.memory import Place
from ascmm.simulator.reading.instruction import Invoke, Tensor
from ascmm.simulator.reading.ir import IrOp, dtype_name
from ascmm.simulator.reading.lowering import Lowering, lowers
from ascmm.simulator.running.core import Core
from ascmm.simulator.timing.trace import Recorder
from ascmm.simulator.timing.traffic import Probe

MATMUL_OPERANDS = {"set_tensor_a": "x", "set_tensor_b": "weight", "set_bias": "bias", "set_quant_vector": "scale"}
METHODS = (*MATMUL_OPERANDS, "set_tail", "set_org_shape", "iterate_all", "end")

# What each kind of machine does with the region of an `iterate_all`.
EXPANSIONS: dict[type[Machine], Callable[[Any, model.Region], None]] = {
    Core: model.compute,
    Recorder: schedule.record_region,
    Probe: schedule.probe_region,
}


@lowers("ascendc.construct")
def _template(lowering: Lowering, op: IrOp, operands: list[Any]) -> Any:
    if not op.words[0].startswith("!ascendc.matmul<"):
        return NotImplemented
    types = re.findall(r"(\w+), (\d) : i32, (\w+), (true|false)", op.text)
    config = dict(re.findall(r"(\w+) = (\w+)", op.text))
    (_, a_format, element, a_transposed), (_, b_format, _, b_transposed), (_, c_format, _, _) = types
    layout = {("0", "true"): "nk", ("0", "false"): "kn", ("1", "true"): "nz"}.get((b_format, b_transposed))
    plain = {kind[0] for kind in types} == {"gm"} and (a_format, a_transposed, c_format) == ("0", "false", "0")
    if not plain or not layout or config["do_norm"] == config["do_multi_data_load"]:
        raise Unsupported(f"a Matmul object with these types or this schedule ({op.location})")
    switches = ("do_multi_data_load", "en_unit_flag", "enable_kdim_reorder_load", "intrinsics_check")
    mdl, unit_flag, k_reorder, long_rows = (config[switch] == "true" for switch in switches)
    sizes = tuple(int(config[f"{kind}_{side}"]) for kind in ("basic", "single_core") for side in "mnk")
    element_bytes = Place("GM", dtype_name(element)).element_bytes
    return model.Template(element_bytes, layout, mdl, unit_flag, k_reorder, long_rows, sizes)


@lowers("ascendc.regist_matmul_obj", *(f"ascendc.matmul.{method}" for method in METHODS))
def _method(lowering: Lowering, op: IrOp, operands: list[Any]) -> None:
    lowering.add(_invocation(op, operands))


def _invocation(op: IrOp, operands: list[Any]) -> Invoke:
    function: Callable[..., None]
    match op.name.removeprefix("ascendc.").removeprefix("matmul."), operands[1:]:
        case "regist_matmul_obj", [_, template, *tiling]:
            return Invoke(partial(model.register, op.location, template), tiling)
        case "end", _:
            return Invoke(model.end, [])
        case "set_tail", sizes:
            return Invoke(partial(model.set_sizes, ("singleCoreM", "singleCoreN", "singleCoreK")), sizes)
        case "set_org_shape", [m, n, k]:
            return Invoke(partial(model.set_sizes, ("M", "N", "Ka", "Kb")), [m, n, k, k])
        case name, [Tensor(place, address, _), *_] if name in MATMUL_OPERANDS:
            function = partial(model.set_operand, MATMUL_OPERANDS[name], place)
        case "iterate_all", [Tensor(place, address, _), "0", *_]:
            function = partial(iterate_all, op.location, place)
        case _:
            raise Unsupported(f"this use of {op.name} ({op.location})")
    return Invoke(function, [address])


def iterate_all(location: str, place: Place, machine: Machine, address: int) -> None:
    region = model.next_region(location, machine.matmul, model.Operand(place, address))
    EXPANSIONS[type(machine)](machine, region)
