"""The comparison of every element, and the fallback, both against the double-precision reference."""

import numpy as np
import pytest
import torch

from ascmm import Problem
from ascmm.checks import comparison
from ascmm.checks.operands import Operands
from ascmm.runtime import fallback
from ascmm.runtime.operands import MatmulInputs
from ascmm.runtime.tensors import to_torch, torch_dtype

PROBLEMS = [
    Problem(70, 150, 2100, "bf16", bias=True, layout="nz"),
    Problem(70, 150, 80, "fp16", "fp32", layout="kn_nz", x_layout="km"),
    Problem(1, 150, 4100, "fp32", layout="kn"),
    Problem(70, 150, 2100, "int8", bias=True),
    Problem(70, 150, 80, "int8", "fp16", layout="nz"),
    Problem(70, 150, 80, "int8", "bf16", True, "kn_nz", token_scale=True, groups=5),
    Problem(70, 151, 81, "int8", "bf16", layout="kn", x_layout="km", weight_dtype="int4"),
    Problem(70, 151, 81, "int8", "fp16", weight_dtype="int4", token_scale=True),
    Problem(20, 150, 80, "fp16", layout="kn_nz", x_layout="km", batch=3),
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("ascmm.runtime.operands.PIECE_ELEMENTS", 5000)
    monkeypatch.setattr(comparison, "PIECE_ELEMENTS", 32 * 1024)


def inputs_and_output(problem):
    operands = Operands(problem)
    tensors = {name: to_torch(operands.array(name)) for name in operands.specs if name != "y"}
    exact = operands.expected(np.arange(problem.batch * problem.m), np.arange(problem.n))
    return MatmulInputs.of(problem, tensors), torch.from_numpy(exact).to(torch_dtype(problem.out_dtype))


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_any_one_zeroed_or_slightly_wrong_element_is_found(problem):
    inputs, right = inputs_and_output(problem)
    pieces, other = list(comparison.reference_pieces(inputs)), fallback.run(inputs)
    assert len(pieces) > 1
    assert comparison.matmul_mismatch(right, pieces) is None
    assert comparison.mismatch(right, other, problem.k) is None

    corners = [(0, 0), (len(right) - 1, problem.n - 1)]
    for row, column in [*corners, *np.random.default_rng(0).integers(right.shape, size=(20, 2))]:
        for factor in (0, 1.03) if right[row, column].abs() > right.float().std() / 10 else (0,):
            y = right.clone()
            y[row, column] = y[row, column] * factor
            assert comparison.matmul_mismatch(y, pieces).startswith(f"y[{row}, {column}] is")
            assert comparison.mismatch(y, other, problem.k).startswith(f"y[{row}, {column}] is")


def test_rows_that_no_expert_gets_are_not_compared():
    inputs, y = inputs_and_output(Problem(30, 40, 50, groups=2))
    short = inputs._replace(counts=inputs.counts - torch.tensor([0, 3]))
    y[-3:] = torch.nan

    assert comparison.matmul_mismatch(y, comparison.reference_pieces(short)) is None
    assert comparison.matmul_mismatch(y, comparison.reference_pieces(inputs)).startswith("y[27, 0] is nan")


def test_an_infinity_or_a_nan_is_right_only_where_it_is_expected_and_hides_nothing():
    expected = torch.tensor([torch.inf, torch.nan, 1], dtype=torch.float16)
    assert comparison.mismatch(expected.clone(), expected) is None
    for at, value in [(0, 65000), (0, -torch.inf), (1, 0), (2, torch.nan), (2, 1.01)]:
        found = expected.clone()
        found[at] = value
        assert comparison.mismatch(found, expected).startswith(f"y[0, {at}] is")
