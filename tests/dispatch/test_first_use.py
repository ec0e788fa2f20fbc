"""The check at first use, with torch in the place of a kernel."""

import pytest
import torch

from ascmm.dispatch import first_use
from ascmm.problems import Problem
from ascmm.runtime import fallback
from ascmm.runtime.operands import MatmulInputs


@pytest.mark.parametrize("arguments", [{}, {"cumulative": 1}])
def test_experts_are_checked_on_a_routing_that_gives_one_of_them_every_row(arguments):
    def check(most_rows):
        def kernel(tensors, _):
            del tensors["y"]
            inputs = MatmulInputs(**tensors, cumulative=bool(arguments))
            busiest = inputs.ends().diff(prepend=torch.zeros(1)).max()
            return fallback.run(inputs) * (busiest <= most_rows)

        return first_use.compare(Problem(40, 16, 32, groups=8), arguments, kernel, torch.device("cpu"), None)

    assert check(most_rows=40) is None
    assert "are wrong" in check(most_rows=32)


def test_fused_experts_are_checked_on_that_routing_too():
    def check(most_rows):
        def kernel(tensors, _):
            y, y_scale = tensors.pop("y"), tensors.pop("y_scale")
            right = fallback.run(MatmulInputs(**tensors, epilogue="swiglu_quant"))
            tensors["y"], tensors["y_scale"] = y.copy_(right[0]), y_scale.copy_(right[1])
            return y.mul_(tensors["counts"].max() <= most_rows)

        problem = Problem(40, 64, 32, "int8", groups=8, epilogue="swiglu_quant")
        return first_use.compare(problem, {}, kernel, torch.device("cpu"), None)

    assert check(most_rows=40) is None
    assert "are wrong" in check(most_rows=32)
