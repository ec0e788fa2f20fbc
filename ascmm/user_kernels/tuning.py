"""Presents one call of a tunable kernel to the tuner, as an operation and a family."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ascmm.autotune.tuning import tune
from ascmm.errors import AscmmError
from ascmm.hardware.architectures import ARCHITECTURES
from ascmm.operations import Operation, TensorSpec
from ascmm.records import Winner
from ascmm.runtime import frontend
from ascmm.search_spaces import Family, registered
from ascmm.user_kernels.arrays import as_numpy
from ascmm.user_kernels.call import KernelCall
from ascmm.user_kernels.definition import Definition


def tune_call(call: KernelCall, **options: Any) -> Winner:
    with registered(family_of(call)):
        outcome = tune([call.problem], families=[call.definition.family], **options)
        if outcome.skipped and not outcome.skipped[0].new_trials:  # an earlier call's arguments may have been at fault
            options["retry_failed"] = True
            outcome = tune([call.problem], families=[call.definition.family], **options)
    if outcome.skipped:
        raise AscmmError(f"{call.definition.name}: {outcome.skipped[0].reason}")
    return outcome.results[0].winner


class CallOperation(Operation):
    """Its test inputs are the caller's arrays. Each worker gets a copy of it, so the caller's stay as they are."""

    def __init__(self, call: KernelCall) -> None:
        self._definition = definition = replace(call.definition, legal=None)
        self._specs = call.specs
        named = definition.names("reference")
        self.name, self.tolerance = definition.family, definition.tolerance
        self.reference_knobs = [name for name in named if name in definition.space]
        # An output keeps its contents only if the reference reads them.
        read = {name: each for name, each in call.arrays.items() if name in named or name not in definition.outputs}
        self.arrays = {name: as_numpy(array) for name, array in read.items()}
        self._values = {name: value for name, value in call.arguments.items() if name not in call.arrays}

    def tensors(self, problem: Any) -> Sequence[TensorSpec]:
        return self._specs

    def test_inputs(self, problem: Any) -> Mapping[str, np.ndarray]:
        return self.arrays

    def reference(self, problem: Any, inputs: Mapping[str, Any]) -> Mapping[str, np.ndarray]:
        copies = {name: each.copy() if name in self.arrays else each for name, each in inputs.items()}
        results = _by_output(self._definition, self._definition.ask("reference", self._values | copies))
        for spec in (spec for spec in self._specs if spec.name in results):
            found = results[spec.name]
            if found.dtype.kind in "OUS":
                raise self._definition.error(f"reference gives {found.item(0)!r} for {spec.name}, not an array")
            if found.squeeze().shape != tuple(size for size in spec.shape if size != 1):
                raise self._definition.error(
                    f"reference gives the shape {found.shape}, but {spec.name} has {spec.shape}"
                )
        return results


def _by_output(definition: Definition, result: Any) -> dict[str, np.ndarray]:
    """A reference returns one array, a tuple in the order of `outputs`, or a dict."""
    names = definition.outputs
    if not isinstance(result, Mapping):
        several = isinstance(result, tuple) or (len(names) > 1 and isinstance(result, list))
        result = dict(enumerate(result if several else [result]))
        result = {names[place] if place < len(names) else place: each for place, each in result.items()}
    if result.keys() != set(names):
        raise definition.error(f"reference gives {len(result)} results for the outputs {', '.join(names)}")
    return {name: np.asarray(result[name]) for name in names}


def family_of(call: KernelCall) -> Family:
    """It holds the answers of `legal` and `blocks`, so that no worker has to ask them."""
    space, configs = call.definition.space, list(filter(call.is_legal, call.definition.configs()))
    if not configs:
        raise call.no_legal_config()
    frontend.make_picklable()
    operation = CallOperation(call)
    operation.reference(call.problem, operation.arrays | configs[0])  # so that a mistake in it is named at once
    launches = {tuple(knobs.values()): call.launch(knobs) for knobs in configs}
    is_legal: Callable[..., Any] = np.vectorize(lambda *values: values in launches, [bool])
    return Family(
        call.definition.family,
        knobs=dict.fromkeys(space, 0),
        space=lambda problem, target: space,
        complete=lambda problem, target, given: {**configs[0], **given},
        rules=lambda problem, target, knobs: [(is_legal(*(knobs[name] for name in space)), "legal refuses it")],
        plan=lambda problem, target, config: launches[tuple(config[name] for name in space)],
        architectures=tuple(ARCHITECTURES),
        revision=call.definition.revision,
        operation=operation,
    )
