"""The table of schemes: which types a matmul can combine, what it then computes, and what the vendor has for it.

The rules, the tensors, the argument checks, the references, the fallbacks and the coverage all read it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from math import inf
from typing import Any, Literal

LAYOUTS = ("nk", "kn", "nz", "kn_nz")
STACK_LAYOUTS = ("nk", "kn", "kn_nz")
X_LAYOUTS = ("mk", "km")
SCALES = ("fp32", "bf16", "fp16", "uint64")  # uint64 is packed: an fp32's bits in the low half
DROPPED_BITS = 13  # the fixpipe ignores these low bits of a packed scale, so we do too

Array = Any  # of numpy or of torch, so that one formula serves the simulator's checks, a device's and the fallback


def _swiglu(product: Array, functions: Any, limit: float) -> Array:
    half = product.shape[1] // 2
    return functions.silu(product[:, :half].clip(-inf, limit)) * product[:, half:].clip(-limit, limit)


@dataclass(frozen=True)
class Epilogue:
    """What the same kernel goes on to do with the scaled product."""

    name: str
    # Takes the product, something like `torch.nn.functional`, and the call's limit.
    activation: Callable[[Array, Any, float], Array] = field(default=lambda product, *_: product, repr=False)
    sides: int = 1  # N is so many equal parts, and each column of the output is made from one column of each
    has_limit: bool = False
    quantises: bool = False  # each row to int8. Its scale, `max|row| / 127`, goes to a second output


NO_EPILOGUE = Epilogue("none")
SWIGLU = Epilogue("swiglu_quant", _swiglu, sides=2, has_limit=True, quantises=True)


@dataclass(frozen=True, eq=False)
class VendorOp:
    """One of torch_npu's ops: how a server stores its inputs, and the limits that CANN checks."""

    call: str  # the function of `runtime/fallback.py` that calls it
    hook: str  # the kind under which the plug-in hooks it; "" if it does not
    outputs: Mapping[str, tuple[str, ...]]  # each with the types of scale that go with it. Others become the first
    layouts: tuple[str, ...] = LAYOUTS
    packing: str = ""  # of a weight for which torch has no type. It then needs an assist matrix too
    bias: str | None = ""  # its type, if that is not the scheme's. None if it takes no bias
    needs_token_scale: bool = False
    counts: Literal["either", "rows", "totals"] = "either"
    longest_axis: int = 65535  # of each operand, the last as it is stored (aclnn_quant_matmul_v4.cpp)
    nz_multiples: tuple[int, int] = (1, 1)  # of the two stored axes of an NZ weight (aclnn_grouped_matmul.cpp)
    n_multiple: int = 1
    most_n: int = 2**31
    most_k: int = 2**31
    error: float = 0  # that it has beyond the rounding of its output, as a share of the largest value


@dataclass(frozen=True)
class Scheme:
    name: str
    x: str
    weight: str
    sums: str  # the type in which the cube adds up its products
    outputs: tuple[str, ...]  # the default comes first
    bias: str = ""
    calls: tuple[str, ...] = ()  # the functions of ours that take it
    scales: tuple[str, ...] = ()  # the types of its scale for each column
    token_scale: Literal["never", "optional", "always"] = "never"  # a scale for each row of x
    takes_bias: bool = True
    epilogue: Epilogue = NO_EPILOGUE
    x_layouts: tuple[str, ...] = X_LAYOUTS
    layouts: tuple[str, ...] = LAYOUTS  # of a single weight
    expert_layouts: tuple[str, ...] = ()  # with none, there is no grouped kernel
    batch_layouts: tuple[str, ...] = ()
    vendor: VendorOp | None = None  # without one, and past its limits, the fallback computes by torch
    expert_vendor: VendorOp | None = None

    def scaled(self, sums: Array, bias: Array, scale: Array, token_scale: Array) -> Array:
        """The product. An integer bias comes before the scales, and any other after. All but `sums` may be None."""
        before, after = (bias, None) if self.is_exact else (None, bias)
        sums = sums if before is None else sums + before
        sums = sums if scale is None else sums * scale
        sums = sums if token_scale is None else sums * token_scale[:, None]
        return sums if after is None else sums + after

    @property
    def is_exact(self) -> bool:
        """Whether its sums are the same in any order."""
        return self.sums == "int32"

    @property
    def widens(self) -> bool:
        """Whether the weight must be widened to x's type before the cube can multiply it."""
        return self.weight != self.x

    @property
    def is_fused(self) -> bool:
        return self.epilogue.name != NO_EPILOGUE.name


def _floating(
    dtype: str, outputs: tuple[str, ...], expert_bias: str = "", layouts: tuple[str, ...] = LAYOUTS
) -> Scheme:
    return Scheme(
        dtype, x=dtype, weight=dtype, sums="fp32", outputs=outputs, bias=dtype,
        calls=("linear", "grouped_linear", "bmm"), expert_layouts=STACK_LAYOUTS, batch_layouts=STACK_LAYOUTS,
        vendor=VendorOp("matmul", "linear", {dtype: ()}, layouts, longest_axis=2**31),
        expert_vendor=VendorOp("grouped", "experts", {dtype: ()}, layouts, bias=expert_bias, nz_multiples=(16, 16)),
    )  # fmt: skip


def _with_swiglu(plain: Scheme, op: VendorOp, **changes: Any) -> Scheme:
    """The vendor's limits are those of aclnnGroupedMatmulSwigluQuantWeightNzV2 (gmm_dsq_base.h)."""
    return replace(
        plain, name=f"{plain.name} with SwiGLU", outputs=("int8",), calls=("grouped_swiglu",), epilogue=SWIGLU,
        token_scale="always", takes_bias=False, x_layouts=("mk",), layouts=STACK_LAYOUTS,
        vendor=None, expert_vendor=replace(op, layouts=("kn_nz",), most_n=10240, **changes),
    )  # fmt: skip


_INT8_OP = VendorOp("quantised", "W8A8", {"int32": ("fp32",), "fp16": ("fp32", "uint64"), "bf16": ("fp32", "bf16")})
_INT8_EXPERTS = VendorOp(
    "grouped", "experts", {"int32": (), "fp16": ("fp32",), "bf16": ("bf16",)}, nz_multiples=(16, 32)
)
# It splits x into two int4, and rounds each one's product to fp16. Eight weights fill an int32.
_INT4_EXPERTS = VendorOp(
    "grouped_int4", "experts", {"fp16": ("uint64",), "bf16": ("uint64",)}, ("kn", "kn_nz"), "int4_kn",
    bias=None, needs_token_scale=True, counts="rows", nz_multiples=(16, 64), n_multiple=8, error=2**-9,
)  # fmt: skip
_INT8 = Scheme(
    "int8", x="int8", weight="int8", sums="int32", outputs=("int32",), bias="int32",
    calls=("quant_linear", "grouped_linear"), expert_layouts=STACK_LAYOUTS,
    vendor=_INT8_OP, expert_vendor=_INT8_EXPERTS,
)  # fmt: skip
_W8A8 = replace(_INT8, name="W8A8", outputs=("fp16", "bf16"), scales=SCALES, token_scale="optional")
# The vendor's op for a single weight wants a scale for each 256 of K (aclnnQuantMatmulV5.md), which we do not have.
_W4A8 = replace(_W8A8, name="W4A8", weight="int4", layouts=STACK_LAYOUTS, vendor=None, expert_vendor=_INT4_EXPERTS)
_FP32 = _floating("fp32", ("fp32",), layouts=("nk", "kn"))  # torch_npu's NZ blocks of fp32 are wider than the cube's

SCHEMES = (
    _floating("fp16", ("fp16", "fp32"), expert_bias="fp16"),
    _floating("bf16", ("bf16", "fp32"), expert_bias="fp32"),
    replace(_FP32, layouts=("nk", "kn", "nz"), expert_layouts=(), batch_layouts=("nk", "kn")),
    _INT8,
    _W8A8,
    _W4A8,
    _with_swiglu(_W8A8, _INT8_EXPERTS, call="swiglu", outputs={"int8": ("fp32",)}, counts="totals", most_k=65535),
    _with_swiglu(
        _W4A8, _INT4_EXPERTS, call="swiglu_int4", outputs={"int8": ("uint64",)}, counts="either", most_k=19999
    ),
)
X_DTYPES = tuple(dict.fromkeys(scheme.x for scheme in SCHEMES))
EPILOGUES = {scheme.epilogue.name: scheme.epilogue for scheme in SCHEMES}


@cache
def schemes_of(x: str, weight: str, epilogue: str = "none") -> tuple[Scheme, ...]:
    return tuple(each for each in SCHEMES if (each.x, each.weight, each.epilogue.name) == (x, weight, epilogue))


@cache
def find_scheme(x: str, weight: str, output: str = "", epilogue: str = "none") -> Scheme:
    """The scheme of these types; without `output`, the first that has the others.

    Files may list any types. Those that no row has get a scheme with no name, which allows nothing.
    """
    fitting = (scheme for scheme in schemes_of(x, weight, epilogue) if output in ("", *scheme.outputs))
    return next(fitting, Scheme("", x, weight, sums="", outputs=(), layouts=()))
