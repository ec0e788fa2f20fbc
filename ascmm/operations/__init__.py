"""What kernels compute: the matmul, and the operations that users define. Needs only the standard library."""

from ascmm.hardware import Target
from ascmm.operations.base import Baseline, Operation, TensorSpec
from ascmm.operations.matmul import MATMUL
from ascmm.problems import AnyProblem

OPERATIONS: dict[str, Operation] = {MATMUL.name: MATMUL}  # registering a family adds its operation


def operation_of(problem: AnyProblem) -> Operation:
    """A stored problem's operation may not be loaded. It then has no tensors, and so no roofline."""
    return OPERATIONS.get(problem.operation) or Operation()


def roofline_us(problem: AnyProblem, target: Target) -> float:
    """The least time that any kernel could take; 0 if that is not known."""
    return operation_of(problem).roofline_us(problem, target)
