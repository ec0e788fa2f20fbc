"""Compares a config with the kernel's `reference`, on copies of a call's memory: for the tuner, and at a first use."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from ascmm.backends import sim
from ascmm.checks import POISON
from ascmm.checks.reference import Arrays, Reference, describe_wrong
from ascmm.errors import InputError
from ascmm.hardware import EMBEDDED, Target
from ascmm.hardware.architectures import ARCHITECTURES
from ascmm.operations import Operation, TensorSpec
from ascmm.records import Config
from ascmm.runtime import Launch, frontend
from ascmm.search_spaces import Family
from ascmm.simulator import NUMPY_DTYPES, Buffer, Fault, Unsupported, execute
from ascmm.user_kernels.call import KernelCall
from ascmm.user_kernels.inputs import ENDS, PARTS, has_few_long_rows, move_largest, parts_of_a_row, vary, zero_ends
from ascmm.user_kernels.memory import as_numpy

INDEX_DTYPES = {"int16", "int32", "int64", "uint16", "uint32", "uint64"}
# A kernel with one of these in its IR may use such integers as indices or counts, where random ones do not fit.
READS_INTEGERS = re.compile(r"get_value.*tensor<\S*x[su]?i(16|32|64)")
READS_OFFSETS = re.compile("gather|scatter")
SMALL_CALL_BYTES = 2**19  # 32 rows of 4,096 values, in and out. A larger call has enough rows for one check


def compare(call: KernelCall, config: Config, target: Target, npu: int | None) -> str | None:
    """What is wrong with a config, on this NPU or else on the simulator; None if nothing is."""
    launch, operation = call.launch(config.knobs), CallOperation(call, config.knobs, target.soc)
    reasons = (_compare(each, launch, config, target, npu) for each in (operation, *operation.variations()))
    return next(filter(None, reasons), None)


def _compare(operation: "CallOperation", launch: Launch, config: Config, target: Target, npu: int | None) -> str | None:
    regions = {name: region.copy() for name, region in operation.regions.items()}
    try:  # the simulator goes first: a hang costs a device many minutes, and an overflow harms other tensors
        simulate(launch, target, regions)
    except Fault as fault:
        return str(fault)
    except Unsupported:
        if npu is None:
            raise
    if npu is not None:
        from ascmm.runtime import launcher, tensors

        copies = {name: tensors.to_torch(region).to(f"npu:{npu}") for name, region in operation.regions.items()}
        launcher.in_place(launch, target.soc, npu)(copies)
        regions = {name: as_numpy(copy) for name, copy in copies.items()}
    return operation.mismatch(regions, operation.reference(None, config.knobs))


def new_workspaces(launch: Launch) -> dict[str, np.ndarray]:
    return {spec.name: np.full(spec.size_bytes, POISON, np.uint8) for spec in launch.workspaces}


def simulate(launch: Launch, target: Target, regions: Arrays) -> None:
    buffers = {name: Buffer(region) for name, region in {**regions, **new_workspaces(launch)}.items()}
    execute(sim.make_call(launch, replace(target, backend=EMBEDDED), buffers))


def family_of(call: KernelCall, soc: str | None = None) -> Family:
    """The call as the tuner takes it. It holds the answers of `legal`, `blocks` and `derive`, for the workers."""
    space, configs = call.definition.space, list(filter(call.is_legal, call.definition.configs()))
    if not configs:
        raise call.no_legal_config()
    operation = CallOperation(call, configs[0], soc)
    operation.reference(call.problem, configs[0])  # so that a mistake in the reference is named at once
    launches = {tuple(knobs.values()): call.launch(knobs) for knobs in configs}
    is_legal: Callable[..., Any] = np.vectorize(lambda *values: values in launches, [bool])
    return Family(
        call.definition.family,
        knobs=dict.fromkeys(space, 0),
        space=lambda problem, target: {name: list(values) for name, values in space.items()},
        complete=lambda problem, target, given: {**configs[0], **given},
        rules=lambda problem, target, knobs: [(is_legal(*(knobs[name] for name in space)), "legal refuses it")],
        plan=lambda problem, target, config: launches[tuple(config[name] for name in space)],
        architectures=tuple(ARCHITECTURES),
        revision=call.definition.revision,
        operation=operation,
    )


class CallReference(Reference):
    def others(self) -> list[Reference]:
        operation: Any = self._operation
        return [CallReference(self.problem, other) for other in operation.variations()]

    def mismatch(self, outputs: Arrays, config: Config) -> str | None:
        operation: Any = self._operation
        return operation.mismatch(outputs, self._expected(**{name: config[name] for name in operation.reference_knobs}))


class CallOperation(Operation):
    """Its tensors are the call's regions of memory, as bytes, so that views keep their strides and their overlaps."""

    checked_by = f"{__name__}:CallReference"

    def __init__(self, call: KernelCall, knobs: Mapping[str, int], soc: str | None) -> None:
        self._definition = definition = replace(call.definition, legal=None, blocks=None, derive=None)
        self._pointers, self._layouts, self._values, self._knobs = call.pointers, call.layouts, call.values, knobs
        self.name, self.tolerance = definition.family, definition.tolerance
        self._read = [name for name in definition.names("reference") if name in call.arrays]
        self.reference_knobs = [name for name in definition.names("reference") if name in definition.space]
        self.regions = {name: np.full(size, POISON, np.int8) for name, size in call.region_bytes.items()}
        for name, array in call.arrays.items():
            if name in self._read or name not in definition.outputs:  # any other output starts as poison
                self.view(name, self.regions)[...] = as_numpy(array)
        self._vary_inputs(frontend.lower(call.launch(knobs), soc).ir if soc else None)
        for name in set(self._read) & set(definition.outputs):
            # A reference may name an output only so that it starts with the caller's zeros. Those must stay.
            self._restore_if_ignored(self.view(name, self.regions), as_numpy(call.arrays[name]))

    def _restore_if_ignored(self, array: np.ndarray, original: Any) -> None:
        """Values that the reference ignores may be ones that the kernel relies on."""
        varied, before = array.copy(), self.reference(None, self._knobs)
        array[...] = original
        if any(each.tobytes() != before[name].tobytes() for name, each in self.reference(None, self._knobs).items()):
            array[...] = varied

    def _vary_inputs(self, ir: str | None) -> None:
        """Replace values that would hide a fault. Without the kernel's IR, all possible indices stay as they are."""
        for place, name in enumerate(self._read):
            array, may_index = self.view(name, self.regions), self._pointers[name].dtype in INDEX_DTYPES
            if may_index and (ir is None or READS_OFFSETS.search(ir)):
                continue
            if not (may_index and READS_INTEGERS.search(ir or "")):
                vary(array, place)
            elif not array.any():
                array.flat[array.size // 2 :] = 1  # zeros and then ones suit indices, counts and running totals alike
                try:
                    self.reference(None, self._knobs)
                except InputError:
                    array[...] = 0
        for array in self._long_rows():
            move_largest(array, ENDS)

    def variations(self) -> Iterator["CallOperation"]:
        """The same call on other values, for faults that its own may hide."""
        if self._paddings() and (filled := self._copy())._fill_paddings():
            yield filled
        # Each value of a long row is a large one in some check.
        if sum(region.size for region in self.regions.values()) < SMALL_CALL_BYTES and self._long_rows():
            for part in range(2 * PARTS):
                for array in (other := self._copy())._long_rows():
                    move_largest(array, parts_of_a_row(array.shape[-1])[part])
                yield other

    def _copy(self) -> "CallOperation":
        (other := copy(self)).regions = deepcopy(self.regions)
        return other

    def _paddings(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each run of zeros at an end of an input, after that input."""
        names = (name for name in self._read if self._pointers[name].dtype not in INDEX_DTYPES)
        arrays = (self.view(name, self.regions) for name in names)
        return [(array, end) for array in arrays for end in zero_ends(array)]

    def _fill_paddings(self) -> bool:
        """Put in other values of the same input. Returns whether the reference reads any of them."""
        for array, end in (paddings := self._paddings()):
            end[...] = np.random.default_rng(0).choice(array[array != 0], end.shape)
        try:
            for _, end in paddings:
                self._restore_if_ignored(end, 0)
        except InputError:  # the reference insists on its zeros
            return False
        return any(end.any() for _, end in paddings)

    def _long_rows(self) -> list[np.ndarray]:
        return list(filter(has_few_long_rows, (self.view(name, self.regions) for name in self._read)))

    def tensors(self, problem: Any) -> Sequence[TensorSpec]:
        """A loop may depend on any input. So each has the role `index`, whose values a timing gets to see."""
        written = {self._pointers[name].operand for name in self._definition.outputs}
        roles: dict[str, Any] = {name: "output" if name in written else "index" for name in self.regions}
        return [TensorSpec(name, region.shape, "int8", roles[name]) for name, region in self.regions.items()]

    def test_inputs(self, problem: Any) -> Arrays:
        return self.regions

    def view(self, name: str, regions: Arrays) -> np.ndarray:
        pointer, (shape, strides) = self._pointers[name], self._layouts[name]
        return np.ndarray(shape, NUMPY_DTYPES[pointer.dtype], regions[pointer.operand], pointer.offset_bytes, strides)

    def reference(self, problem: Any, inputs: Mapping[str, Any]) -> Arrays:
        knobs = {name: inputs[name] for name in self.reference_knobs}
        arrays = {name: self.view(name, self.regions).copy() for name in self._read}
        shapes = {name: self._layouts[name][0] for name in self._definition.outputs}
        with np.errstate(all="ignore"):  # random values may overflow, or lie outside a function's domain
            return self._definition.results({**self._values, **knobs, **arrays}, shapes)

    def mismatch(self, regions: Arrays, right: Arrays) -> str | None:
        """Why these regions are not as a right kernel leaves them; None if they are."""
        for name, expected in right.items():
            if (wrong := ~self.agrees(None, found := self.view(name, regions), expected)).any():
                return describe_wrong(name, found, expected, wrong)
        undone = {name: region.copy() for name, region in regions.items() if name in self.regions}  # no workspace
        for name, pointer in self._pointers.items():
            if pointer.operand in undone and (name in self._definition.outputs or name not in self._read):
                self.view(name, undone)[...] = self.view(name, self.regions)
        changed = [name for name, region in undone.items() if (region != self.regions[name]).any()]
        return f"it writes outside its outputs, in the memory of {changed[0]}" if changed else None
