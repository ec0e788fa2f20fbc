"""What a matmul's kernels compete with on a device: the fallback, on tensors as a server holds them."""

from math import inf

from torch import Tensor

from ascmm.operations.matmul import vendor_op_for
from ascmm.problems import Problem
from ascmm.runtime import fallback
from ascmm.runtime.operands import MatmulInputs, PackedWeight, as_stored


class Rival:
    """It takes a problem's tensors as a kernel does. The first call converts them, so that is never timed.

    A server does so when it loads a model. It also adds up the experts' counts, whether or not it runs our kernel.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._op = problem, vendor_op_for(problem)
        self._layer: MatmulInputs | None = None
        self._counts: Tensor | None = None

    def __call__(self, limit: float = inf, **tensors: Tensor) -> fallback.Result:
        problem, inputs = self._problem, MatmulInputs.of(self._problem, tensors)
        if not self._op:
            return fallback.run(inputs._replace(limit=limit))
        layer = self._layer or inputs
        if not self._layer and isinstance(inputs.weight, PackedWeight):
            layer = inputs._replace(weight=as_stored(inputs.weight.unpack(), problem))
        if not self._layer or inputs.counts is not self._counts:
            layer = fallback.as_taken(layer._replace(counts=inputs.counts, cumulative=False), self._op, problem)
        self._layer, self._counts = layer, inputs.counts
        return fallback.run(layer._replace(x=inputs.x, token_scale=inputs.token_scale, limit=limit))
