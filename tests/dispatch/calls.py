"""The library call that a problem stands for, with seeded arguments and its result in double precision."""

import math
from dataclasses import replace

import torch

import ascmm
from ascmm.dispatch import routing
from ascmm.lookup import rules
from ascmm.problems import Problem
from ascmm.runtime.tensors import torch_dtype

SIZES = 9, 40, 70
VARIANTS = {
    "w8a8 dynamic": Problem(*SIZES, "int8", "bf16", layout="kn_nz", token_scale=True),
    "w8a8 static": Problem(*SIZES, "int8", "bf16", bias=True),
    "kn_nz": Problem(*SIZES, "bf16", layout="kn_nz"),
    "w4a8": Problem(*SIZES, "int8", "fp16", layout="kn", weight_dtype="int4"),
    "transposed x": Problem(*SIZES, x_layout="km"),
    "grouped": Problem(*SIZES, "bf16", bias=True, layout="kn", groups=3),
    "grouped w8a8": Problem(*SIZES, "int8", "bf16", layout="kn_nz", token_scale=True, groups=3),
    "grouped w4a8": Problem(*SIZES, "int8", "bf16", layout="kn_nz", weight_dtype="int4", token_scale=True, groups=3),
    "swiglu w8a8": Problem(*SIZES, "int8", layout="kn_nz", groups=3, epilogue="swiglu_quant"),
    "swiglu w4a8": Problem(*SIZES, "int8", layout="kn_nz", weight_dtype="int4", groups=3, epilogue="swiglu_quant"),
    "fp32 output": Problem(*SIZES, "fp16", "fp32", bias=True),
    "batched": Problem(*SIZES, layout="kn", batch=3),
}


def forget_routes():
    routing._seen.clear()
    routing._build.cache_clear()


def forget_checks():
    """As in a new process."""
    for memory in (rules._right, rules._wrong, routing._put_off, routing._seen):
        memory.clear()


def counts_for(m, groups):
    return torch.bincount(torch.arange(m) % 3 * 2 % groups, minlength=groups)


class Call:
    """With `vendors_nz`, an NZ weight is cast by torch_npu, and else packed by us."""

    @classmethod
    def of(cls, variant, sizes=SIZES, **options):
        (m, n, k), problem = sizes, VARIANTS[variant]
        return cls(replace(problem, m=m, n=n + n % 2 * problem.scheme.is_fused, k=k), **options)

    def __init__(self, problem, device="cpu", counts=None, vendors_nz=False):
        self.problem, self.plain = problem, _inputs(problem, counts)
        held = {name: each.to(device) for name, each in self.plain.items()}
        if problem.weight_dtype == "int4":
            held["weight"] = ascmm.pack_int4(held["weight"], problem.layout)
        else:
            held["weight"] = _stored(problem, held["weight"], vendors_nz)
        if problem.x_layout == "km":
            held["x"] = held["x"].mT.contiguous().mT
        if problem.batch > 1:
            self.function, self.arguments = ascmm.bmm, {"a": held["x"], "b": held["weight"].mT}
        elif problem.scheme.is_fused:
            self.function, self.arguments = ascmm.grouped_swiglu, held
        elif problem.groups > 1 or problem.dtype == "int8":
            self.function = ascmm.grouped_linear if problem.groups > 1 else ascmm.quant_linear
            self.arguments = held | {"out_dtype": torch_dtype(problem.out_dtype)}
        else:
            wider = {"out_dtype": torch.float32} if problem.out_dtype != problem.dtype else {}
            self.function, self.arguments = ascmm.linear, held | wider

    def __call__(self, table, **changes):
        return self.function(**self.arguments | changes, table=table)

    def assert_right(self, y, limit=math.inf):
        given = {name: each.double() for name, each in self.plain.items()}
        per_column = [given.get("bias", torch.tensor(0)), given.get("scale", torch.tensor(1))]
        bias, scale = (each[..., None, :] if each.dim() else each for each in per_column)
        expected = (given["x"] @ given["weight"].mT + bias) * scale * given.get("token_scale", torch.ones(1))[:, None]
        if self.problem.scheme.is_fused:
            self._assert_swiglu(*y, expected, limit)
            return
        assert y.shape[-2:] == expected.shape[-2:]
        if "counts" in given:
            experts = torch.repeat_interleave(self.plain["counts"])
            expected, y = expected[experts, torch.arange(len(experts))], y[: len(experts)]
        torch.testing.assert_close(y.cpu(), expected.to(torch_dtype(self.problem.out_dtype)), atol=1e-2, rtol=8e-3)

    def _assert_swiglu(self, y, y_scale, products, limit):
        experts = torch.repeat_interleave(self.plain["counts"])
        gate, up = products[experts, torch.arange(len(experts))].chunk(2, 1)
        expected = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        scales = expected.abs().amax(1) / 127
        assert (y.dtype, y.shape) == (torch.int8, (self.problem.m, self.problem.n // 2))
        torch.testing.assert_close(y_scale.cpu()[: len(experts)], scales.float(), atol=1e-30, rtol=3e-3)
        assert ((y.cpu()[: len(experts)] - (expected / scales[:, None]).nan_to_num()).abs() <= 1).all()


def _inputs(problem, counts):
    torch.manual_seed(0)
    m, n, k, dtype = problem.m, problem.n, problem.k, torch_dtype(problem.dtype)
    batch = [problem.batch] * (problem.batch > 1)
    stack = [problem.groups] if problem.groups > 1 else batch

    def values(*shape, most=128, kind=dtype):
        return (torch.randint(-most, most, shape) if dtype is torch.int8 else torch.randn(shape) / 2).to(kind)

    inputs = {
        "x": values(*batch, m, k),
        "weight": values(*stack, n, k, most=8 if problem.weight_dtype == "int4" else 128),
    }
    if problem.bias:
        inputs["bias"] = values(*stack, n, most=9999, kind=torch_dtype(problem.bias_dtype))
    if problem.scaled:
        inputs["scale"] = torch.randint(64, 128, (*stack, n)) * 2.0**-16  # which every form of a scale holds exactly
    if problem.token_scale:
        inputs["token_scale"] = torch.rand(m) + 0.5
    if problem.groups > 1:
        inputs["counts"] = counts_for(m, problem.groups) if counts is None else counts
    return inputs


def _stored(problem, weight, vendors_nz):
    if problem.layout in ("nk", "kn"):
        return weight.mT.contiguous().mT if problem.layout == "kn" else weight
    if not vendors_nz:
        return ascmm.pack(weight, problem.layout)
    from torch_npu import npu_format_cast

    return npu_format_cast(weight, 29) if problem.layout == "nz" else npu_format_cast(weight.mT.contiguous(), 29).mT
