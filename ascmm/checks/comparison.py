"""Compares every element of an output where it lies, with another output or with a reference made in pieces."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf, sqrt

import torch
from torch import Tensor
from torch.nn import functional

from ascmm.checks import POISON
from ascmm.problems import Problem
from ascmm.runtime.fallback import EXACT_DEPTH
from ascmm.runtime.layouts import scale_as
from ascmm.runtime.operands import PIECE_ELEMENTS, MatmulInputs, blocks_of
from ascmm.schemes import EPILOGUES

ROUNDINGS = 2  # of the output's type, in units of its last place: one for the result, one for a narrowed scale
SUM_ERROR = 2**-22  # K additions in fp32 are off by less than this, times sqrt(K), times the size of their sum
ACTIVATION_ERROR = 2**-11  # of SwiGLU on a device, whose exponential and division are not exact

Piece = tuple[int, int, Tensor, Tensor | float]  # first row, first column, right values, and the error of their sums


def prepare(problem: Problem, tensors: Mapping[str, Tensor], limit: float = inf) -> Callable[..., str | None]:
    """Compute the reference for a kernel's inputs now, and give a function that says why its outputs are wrong."""
    inputs = MatmulInputs.of(problem, tensors)
    if problem.scheme.epilogue.quantises:
        activations = reference_activations(inputs, limit)
        return lambda outputs, slack=0: quantised_mismatch(outputs["y"], outputs["y_scale"], activations, slack=slack)
    pieces = list(reference_pieces(inputs))
    return lambda outputs, slack=0: matmul_mismatch(outputs["y"], pieces, slack=slack)


def mismatch(found: Tensor, expected: Tensor, depth: int = 1, slack: float = 0) -> str | None:
    """Why `found` is not `expected`, where each element is a sum of `depth` products; None if it is.

    `slack`, in all these functions, is the `error` of a vendor's op, where one of the two comes from it.
    """
    if not expected.numel():
        return None
    found, expected = (each.reshape(-1, expected.shape[-1] if expected.dim() else 1) for each in (found, expected))
    height = max(1, PIECE_ELEMENTS // expected.shape[1])
    parts = ((top, expected[top : top + height]) for top in range(0, len(expected), height))
    error = SUM_ERROR * sqrt(depth + 16) + slack
    pieces = ((top, 0, part, error * part.float().abs().nan_to_num(0, 0, 0).max()) for top, part in parts)
    return matmul_mismatch(found, pieces)


def quantised_mismatch(
    y: Tensor, y_scale: Tensor, expected: Tensor, steps: float = 0.5, slack: float = 0
) -> str | None:
    """Why the outputs of `swiglu_quant` are not these fp32 activations of their first rows; None if they are.

    A value may be so many `steps` from the right one. That takes 1 where `expected` has been quantised itself.
    """
    error = ACTIVATION_ERROR + 2 * slack  # of a product of two
    for top in range(0, len(expected), height := max(1, PIECE_ELEMENTS // max(1, expected.shape[1]))):
        part, tiny = expected[top : top + height], torch.finfo(torch.float32).tiny
        scales = part.abs().amax(1, keepdim=True) / 127
        scale_piece = top, 0, scales, scales * error + tiny
        value_piece = top, 0, part / scales.clamp(min=tiny), steps + 2 * 127 * error
        if reason := matmul_mismatch(y_scale[:, None], [scale_piece], "y_scale") or matmul_mismatch(y, [value_piece]):
            return reason
    return None


def reference_activations(inputs: MatmulInputs, limit: float = inf) -> Tensor:
    """The epilogue's activation of the right product, in fp32, for the rows that some expert gets."""
    rows = len(inputs.x) if inputs.counts is None else int(inputs.ends()[-1])
    product = inputs.x.new_zeros(rows, inputs.weight.shape[-2], dtype=torch.float32)
    for top, left, values, _ in reference_pieces(inputs):
        product[top : top + len(values), left : left + values.shape[1]] = values
    return EPILOGUES[inputs.epilogue].activation(product, functional, limit)


def matmul_mismatch(y: Tensor, pieces: Iterable[Piece], name: str = "y", slack: float = 0) -> str | None:
    """Why `y` differs from these pieces; None if it does not. The rows of a batch are numbered through."""
    for top, left, expected, error in pieces:
        error = error + slack * expected.abs().max() if slack else error
        found = y.flatten(0, -2)[top : top + len(expected), left : left + expected.shape[1]]
        if found.is_floating_point():
            expected, kind = expected.float(), torch.finfo(found.dtype)
            excess = (found.float() - expected).abs() - ROUNDINGS * kind.eps * (expected.abs() + kind.tiny)
            right = excess <= error
        else:
            right = (found - expected).abs() <= error if expected.is_floating_point() else found == expected
        if not right.all() and (reason := _describe(name, found.cpu(), expected.cpu(), right.cpu(), top, left)):
            return reason
    return None


def reference_pieces(inputs: MatmulInputs) -> Iterator[Piece]:
    """The right output in fp32, from sums that are exact for integers. Rows that no expert gets are left out."""
    inputs, m = inputs.without_nz(), inputs.x.shape[-2]
    ends = list(range(m, m * len(inputs.x) + 1, m)) if inputs.x.dim() == 3 else [m]
    ends = ends if inputs.counts is None else inputs.ends().tolist()
    is_stack, inputs = inputs.x.dim() == 3 or inputs.counts is not None, inputs._replace(x=inputs.x.flatten(0, -2))
    for index, rows in enumerate(map(slice, [0, *ends], ends)):
        member = inputs.member(index, rows) if is_stack else inputs
        for columns, strip in member.strips() if len(member.x) else ():
            height = PIECE_ELEMENTS // max(strip.weight.shape[0], EXACT_DEPTH)
            for top in range(0, len(strip.x), height):
                yield rows.start + top, columns.start, *_reference(strip, slice(top, top + height))


def _reference(inputs: MatmulInputs, rows: slice) -> tuple[Tensor, Tensor | float]:
    x, weight, scheme = inputs.x[rows].float(), blocks_of(inputs.weight).float(), inputs.scheme()
    assert scheme
    sums = x.new_zeros(len(x), len(weight), dtype=torch.int32 if scheme.is_exact else torch.float32)
    for left, right in zip(x.split(EXACT_DEPTH, 1), weight.split(EXACT_DEPTH, 1), strict=True):
        sums += x.new_zeros(sums.shape).addmm_(left, right.t()).to(sums.dtype)  # in place, which autocast leaves alone
    scale = None if inputs.scale is None else scale_as(inputs.scale, torch.float32)
    token_scale = None if inputs.token_scale is None else inputs.token_scale[rows]
    # The product of the two norms is sqrt(K) times the size of a typical sum, even where this one cancels.
    error = 0 if scheme.is_exact else 2 * SUM_ERROR * x.norm(dim=1, keepdim=True) * weight.norm(dim=1).max()
    error = error if scale is None or scheme.is_exact else error * scale
    return scheme.scaled(sums, inputs.bias, scale, token_scale), error


def _describe(name: str, found: Tensor, expected: Tensor, right: Tensor, top: int, left: int) -> str | None:
    """Names the first wrong element. An infinity or a NaN is right where the same is expected."""
    wrong = ~right
    if found.is_floating_point():
        wrong &= (found != expected.to(found.dtype)) & ~(found.isnan() & expected.isnan())
    if not wrong.any():
        return None
    row, column = wrong.nonzero()[0].tolist()
    unwritten = (found[row, column].reshape(1).view(torch.uint8) == POISON).all()
    what = "was never written" if unwritten else f"is {found[row, column]:.6g}, not {expected[row, column]:.6g}"
    return f"{name}[{top + row}, {left + column}] {what}; {wrong.sum()} of {wrong.numel()} values checked are wrong"
