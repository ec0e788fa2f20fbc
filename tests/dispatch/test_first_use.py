"""The check at first use, with torch in the place of a kernel."""

import numpy as np
import pytest
import torch

from ascmm.dispatch import first_use
from ascmm.problems import Problem
from ascmm.runtime import fallback
from ascmm.runtime.operands import MatmulInputs
from ascmm.runtime.tensors import torch_dtype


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


@pytest.mark.parametrize("padding", [np.s_[..., -8:], np.s_[..., :1], np.s_[:, -8:], np.s_[5]])
@pytest.mark.parametrize("dtype", ["fp16", "int8"])
def test_zeros_in_a_callers_weight_hide_no_fault(monkeypatch, dtype, padding):
    def without_padding(weight):
        (weight := weight.clone())[padding] = 0
        return weight

    def check(read):
        def kernel(tensors, _):
            del tensors["y"]
            return fallback.run(MatmulInputs(**tensors | {"weight": read(tensors["weight"])}))

        return first_use.compare(Problem(200, 128, 64, dtype, groups=16), {}, kernel, torch.device("cpu"), weight)

    monkeypatch.setattr(first_use, "LARGE_BYTES", 0)
    values = torch.randint(-8, 8, (16, 128, 64), generator=torch.Generator().manual_seed(0))
    weight = without_padding(values.to(torch_dtype(dtype)))
    assert check(read=torch.clone) is None
    assert "are wrong" in check(read=without_padding)
