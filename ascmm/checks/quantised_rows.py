"""Checks the last step of `swiglu_quant`, which turns each row of activations into int8 values and a scale."""

from collections.abc import Hashable

import numpy as np

from ascmm.arithmetic import round_up
from ascmm.checks.operands import ACTIVATION_ERROR
from ascmm.checks.reference import Arrays, Traced, describe_wrong
from ascmm.simulator import Fault
from ascmm.simulator.proof import Formula, Inconclusive, Runner

LANES = 64  # the fp32 values of a vector instruction's repeat


def mismatch(outputs: Arrays, rows: np.ndarray, activations: np.ndarray) -> str | None:
    """Why these rows of `y` or `y_scale` are not the activations, quantised; None if they are. Either may be absent."""
    scales, tiny = np.abs(activations).max(1) / 127, np.finfo(np.float32).tiny
    steps = activations / np.maximum(scales, tiny)[:, None]
    wanted = {"y": (steps, 0.5 + 2 * 127 * ACTIVATION_ERROR), "y_scale": (scales, scales * ACTIVATION_ERROR + tiny)}
    for name in sorted(outputs.keys() & wanted.keys()):
        found, (expected, tolerance) = outputs[name][rows], wanted[name]
        if (wrong := ~(np.abs(found - expected) <= tolerance)).any():
            return describe_wrong(name, found, expected, wrong, rows, np.arange(steps.shape[1]))
    return None


def prove(launch: Traced, formula: Formula, table: np.ndarray, passed: dict[Hashable, bool]) -> None:
    """Each store must follow from its own rows of the activations. Then one speaks for all of its formula."""
    *read, name = (launch.tensors[access.argument] for access in formula.accesses)
    activations, output = launch.written["activations"], launch.written[name]
    load, store = formula.accesses[0].transfer, formula.accesses[-1].transfer
    assert load and store
    (tops, rest), height = np.divmod(table[:, -1], output.strides[0]), store.size_bytes // output.strides[0]
    is_own = (table[:, 0] == tops * activations.strides[0]).all() and not rest.any()
    if read != ["activations"] or not is_own or load.extent_bytes != height * activations.strides[0]:
        raise Inconclusive("it does not quantise whole rows, each from its own activations")
    rows, runner = tops[0] + np.arange(height), Runner(launch.call)
    for values in () if formula in passed else _test_rows(height, activations.shape[1]):
        activations[rows] = values
        runner.run(formula, table[0].tolist())
        if reason := mismatch({name: output}, rows, values.astype(np.float64)):
            raise Fault(launch.call.program.location, f"on test activations, {reason}")
    passed[formula] = True


def _test_rows(height: int, columns: int) -> np.ndarray:
    """So many at a time, of very different sizes. The last is zeros.

    A row shows only one column's part in its maximum. So each lane gets to hold that, and so does each repeat.
    """
    generator, column = np.random.default_rng(0), np.arange(columns)
    peaks = column[(column < LANES) | (column % LANES == 0) | (column >= columns - 2 * LANES)]
    count = round_up(len(peaks) + 1, height)
    values = generator.uniform(-1, 1, (count, columns))
    values[np.arange(len(peaks)), peaks] = generator.choice([-1.5, 1.5], len(peaks))
    values *= 10 ** generator.uniform(-6, 6, (count, 1))
    values[-1] = 0
    return values.astype(np.float32).reshape(-1, height, columns)
