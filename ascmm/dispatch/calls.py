"""A call as it is passed on, and what a kernel needs to read its tensors where they lie."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from ascmm.operations import MATMUL
from ascmm.operations.matmul import MOST_ELEMENTS
from ascmm.operations.reach import Detour
from ascmm.problems import Problem
from ascmm.runtime import layouts
from ascmm.runtime.operands import MatmulInputs, PackedWeight, Weight, is_by_columns
from ascmm.runtime.tensors import SCALE_DTYPES, span, torch_dtype
from ascmm.schemes import SCHEMES

LONGEST_PITCH = 65535  # a copy into L1 takes the distance between rows as uint16
EPILOGUE_OF_OP = {op: scheme.epilogue for scheme in SCHEMES for op in scheme.calls}

Tensors = dict[str, Tensor]  # a call's tensors, by their names in a kernel. An absent one has no entry


class Options(NamedTuple):
    """All of a call but its tensors and its table."""

    op: str
    out_dtype: torch.dtype | None = None
    cumulative: bool = False
    packing: str = ""  # if set, the weight is the blocks of a `PackedWeight`
    packed_shape: tuple[int, ...] = ()
    limit: float | None = None

    def is_like_torch(self) -> bool:  # no property, which torch 2.10 cannot compile on a tuple
        """Whether the call leaves to torch's own function whatever our kernels do not take."""
        return self.op in ("linear", "bmm") and self.out_dtype is None


LINEAR, BMM = Options("linear"), Options("bmm")


def present(**tensors: Tensor | None) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def inputs_of(tensors: Tensors, options: Options) -> MatmulInputs:
    """`bmm` alone takes its second operand as [B, K, N]."""
    op, out_dtype, cumulative, packing, packed_shape, limit = options
    weight: Weight = tensors["weight"].mT if op == "bmm" else tensors["weight"]
    if packing:
        weight = PackedWeight(tensors["weight"], packing, packed_shape, tensors.get("weight_sums"))
    vectors = tensors.get("bias"), tensors.get("scale"), tensors.get("token_scale"), tensors.get("counts")
    epilogue, limit = EPILOGUE_OF_OP[op].name, inf if limit is None else limit
    return MatmulInputs(tensors["x"], weight, *vectors, out_dtype, cumulative, epilogue, limit, tensors.get("assist"))


Conversion = Callable[[Tensor], Tensor]  # it makes an input readable for a kernel
COPY: Conversion = Tensor.contiguous
TO_FP32: Conversion = partial(layouts.scale_as, dtype=torch.float32)


class Reading(NamedTuple):
    """How a kernel reads a call's tensors."""

    problem: Problem
    conversions: Mapping[str, Conversion]  # by tensor. They run on every call, so nothing can go stale
    arguments: Mapping[str, float]  # those of the launch that differ from what was tuned

    def detour(self) -> Detour:
        """The torch ops that the conversions take, and the bytes that they read and write."""
        ops = sum(6 if each is layouts.to_packed_scale else 1 for each in self.conversions.values())
        converted = (spec for spec in MATMUL.tensors(self.problem) if spec.name in self.conversions)
        return Detour("conversions", ops, sum(2 * spec.size_bytes for spec in converted))

    def converting(self, tensor: str, conversion: Conversion) -> "Reading":
        """With this tensor converted to what was tuned, so that the arguments that describe it are not needed."""
        arguments = {name: value for name, value in self.arguments.items() if not name.startswith(f"{tensor}_")}
        problem = replace(self.problem, x_layout="mk") if tensor == "x" else self.problem
        return Reading(problem, {**self.conversions, tensor: conversion}, arguments)


def reading_of(problem: Problem, tensors: Tensors, options: Options) -> Reading:
    if options.op == "bmm":
        return _batched_reading(problem, tensors)
    is_in_place = {"weight": True, "x": problem.x_layout == "km"}
    conversions = {name: COPY for name, each in tensors.items() if not (each.is_contiguous() or is_in_place.get(name))}
    # One expert is a plain matmul, which may as well compute the unspecified rows.
    arguments: dict[str, float] = {"cumulative": 1} if options.cumulative and problem.groups > 1 else {}
    if problem.bias and tensors["bias"].dtype is not (bias_dtype := torch_dtype(problem.scheme.bias)):
        conversions["bias"] = lambda bias: bias.contiguous().to(bias_dtype)
    if "token_scale" in tensors and tensors["token_scale"].dtype is not torch.float32:
        conversions["token_scale"] = TO_FP32
    if "scale" in tensors:
        readable = SCALE_DTYPES if problem.scaled_by_vectors else (torch.int64,)
        if (dtype := tensors["scale"].dtype) not in readable:
            conversions["scale"] = TO_FP32 if problem.scaled_by_vectors else layouts.to_packed_scale
        elif index := readable.index(dtype):
            arguments["scale_type"] = index
    if options.limit is not None:
        arguments["limit"] = options.limit
    return Reading(problem, conversions, arguments)


def _batched_reading(problem: Problem, tensors: Tensors) -> Reading:
    conversions: dict[str, Conversion] = {}
    arguments: dict[str, int] = {}
    for name in ("x",) if problem.layout == "kn_nz" else ("x", "weight"):
        by_columns = is_by_columns(tensors[name])
        stored = tensors[name].mT if by_columns else tensors[name]
        if stored.is_contiguous():
            continue
        (batch, lines, length), (batch_stride, pitch, step) = stored.shape, stored.stride()
        pitch = pitch if lines > 1 else length
        pitch_fits = pitch == length or length < pitch <= LONGEST_PITCH
        # A batch of one is a plain matmul, whose lines have no gaps.
        if batch > 1 and pitch_fits and (step == 1 or length == 1) and span(stored) <= MOST_ELEMENTS:
            arguments |= {f"{name}_batch_stride": batch_stride, f"{name}_pitch": pitch}
        else:
            conversions[name] = (lambda each: each.mT.contiguous().mT) if by_columns else COPY
    return Reading(problem, conversions, arguments)
