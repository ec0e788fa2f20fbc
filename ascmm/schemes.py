"""The table of schemes: which types a matmul can combine, in which layouts, and what the vendor has for it.

The rules, the tensors, the argument checks, the references, the fallbacks and the coverage all read it.
"""

from dataclasses import dataclass, replace
from functools import cache

LAYOUTS = ("nk", "kn", "nz", "kn_nz")
STACK_LAYOUTS = ("nk", "kn", "kn_nz")
SCALES = ("fp32", "bf16", "fp16", "uint64")  # uint64 is packed: an fp32's bits in the low half
EPILOGUES = ("none", "swiglu_quant")


@dataclass(frozen=True)
class VendorOp:
    """torch_npu's ops for a scheme, with the limits that CANN checks. Past them, the fallback computes by torch."""

    outputs: tuple[str, ...]
    layouts: tuple[str, ...] = LAYOUTS
    longest_axis: int = 2**31  # of each operand, the last as it is stored (aclnn_quant_matmul_v4.cpp)
    longest_expert_axis: int = 65535  # the same for the grouped op (aclnn_grouped_matmul.cpp)
    least_nz_axis: int = 2  # an NZ weight cannot have N = 1 or K = 1 (aclnn_matmul.cpp, aclnnQuantMatmulWeightNz.md)
    expert_nz_multiples: tuple[int, int] = (16, 16)  # of the two stored axes of an expert's NZ weight
    only_experts: bool = False  # several of them, with a token scale and no bias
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
    scales: tuple[str, ...] = ()  # the types of a scale per column. With any, x may have a scale per row too
    layouts: tuple[str, ...] = LAYOUTS  # of a single weight
    expert_layouts: tuple[str, ...] = ()  # with none, there is no grouped matmul
    batch_layouts: tuple[str, ...] = ()
    vendor: VendorOp | None = None
    epilogue: str = "none"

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
        """Whether it goes on to `silu(first half of N) * second half`, and quantises each row of that to int8."""
        return self.epilogue == "swiglu_quant"


def _floating(dtype: str, outputs: tuple[str, ...]) -> Scheme:
    single = Scheme(dtype, dtype, dtype, "fp32", outputs, bias=dtype, vendor=VendorOp((dtype,)))
    return replace(single, expert_layouts=STACK_LAYOUTS, batch_layouts=STACK_LAYOUTS)


def _fused(plain: Scheme, vendor: VendorOp, most_k: int) -> Scheme:
    """The limits are those of aclnnGroupedMatmulSwigluQuantWeightNzV2 (gmm_dsq_base.h)."""
    vendor = replace(vendor, outputs=("int8",), layouts=("kn_nz",), only_experts=True, most_n=10240, most_k=most_k)
    name, epilogue = f"{plain.name} with SwiGLU", "swiglu_quant"
    return replace(plain, name=name, outputs=("int8",), layouts=STACK_LAYOUTS, vendor=vendor, epilogue=epilogue)


_HALVES = "fp16", "bf16"
_INT8_OP = VendorOp(("int32", *_HALVES), longest_axis=65535, expert_nz_multiples=(16, 32))
# It splits x into two int4, and rounds each one's product to fp16. The op for a single W4A8 weight wants a scale for
# each 256 of K (aclnnQuantMatmulV5.md), so there the fallback unpacks the weight for the int8 op.
_INT4_OP = VendorOp(_HALVES, ("kn", "kn_nz"), expert_nz_multiples=(16, 64), only_experts=True, error=2**-9)
_INT8 = Scheme("int8", "int8", "int8", "int32", ("int32",), "int32", expert_layouts=STACK_LAYOUTS, vendor=_INT8_OP)
_W8A8 = replace(_INT8, name="W8A8", outputs=_HALVES, scales=SCALES)
_W4A8 = replace(_W8A8, name="W4A8", weight="int4", layouts=STACK_LAYOUTS, vendor=_INT4_OP)
SCHEMES = (
    _floating("fp16", ("fp16", "fp32")),
    _floating("bf16", ("bf16", "fp32")),
    Scheme(
        "fp32", "fp32", "fp32", "fp32", ("fp32",), "fp32",
        layouts=("nk", "kn", "nz"),
        batch_layouts=("nk", "kn"),
        vendor=VendorOp(("fp32",), layouts=("nk", "kn")),  # torch_npu's NZ blocks of fp32 are wider than the cube's
    ),
    _INT8,
    _W8A8,
    _W4A8,
    _fused(_W8A8, _INT8_OP, most_k=65535),
    _fused(_W4A8, _INT4_OP, most_k=19999),
)  # fmt: skip
X_DTYPES = tuple(dict.fromkeys(scheme.x for scheme in SCHEMES))


@cache
def schemes_of(x: str, weight: str, epilogue: str = "none") -> tuple[Scheme, ...]:
    return tuple(scheme for scheme in SCHEMES if (scheme.x, scheme.weight, scheme.epilogue) == (x, weight, epilogue))


@cache
def find_scheme(x: str, weight: str, output: str = "", epilogue: str = "none") -> Scheme:
    """The scheme of these types; without `output`, the first that has the others.

    Files may list any types. Those that no row has get a scheme with no name, which allows nothing.
    """
    fitting = (scheme for scheme in schemes_of(x, weight, epilogue) if output in ("", *scheme.outputs))
    return next(fitting, Scheme("", x, weight, sums="", outputs=(), layouts=()))
