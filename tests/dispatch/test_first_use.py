"""The check at first use, with torch in the place of a kernel."""

import pytest
import torch

from ascmm.dispatch import first_use
from ascmm.records import Problem
from ascmm.runtime import fallback


@pytest.mark.parametrize("arguments", [{}, {"cumulative": 1}])
def test_experts_are_checked_on_a_routing_that_gives_one_of_them_every_row(arguments):
    def check(most_rows):
        def kernel(tensors, _):
            del tensors["y"]
            inputs = fallback.MatmulInputs(**tensors, cumulative=bool(arguments))
            busiest = inputs.ends().diff(prepend=torch.zeros(1)).max()
            return fallback.product(inputs, torch.float16) * (busiest <= most_rows)

        return first_use.compare(Problem(40, 16, 32, groups=8), arguments, kernel, torch.device("cpu"), None)

    assert check(most_rows=40) is None
    assert "are wrong" in check(most_rows=32)
