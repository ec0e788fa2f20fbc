"""The data types that a kernel's tensors can have, and what each library calls them."""

import re
from dataclasses import dataclass

from ascmm.errors import InputError


@dataclass(frozen=True)
class Dtype:
    name: str
    bits: int
    ir: str  # as PyAsc's IR prints it
    pyasc: str  # the attribute of `asc` with which a kernel declares it
    numpy: str  # for `numpy.dtype`, once ml_dtypes is imported
    torch: str  # the attribute of `torch`

    @property
    def stored_as(self) -> str:
        """Values of under a byte lie several to an int8."""
        return "int8" if self.bits < 8 else self.name


DTYPES: dict[str, Dtype] = {
    dtype.name: dtype
    for dtype in (
        Dtype("fp16", 16, "f16", "float16", "float16", "float16"),
        # PyAsc 1.1.1 has no bf16. Copies do not mind which 16-bit type they move, so kernels declare fp16 and cast.
        Dtype("bf16", 16, "bf16", "float16", "bfloat16", "bfloat16"),
        Dtype("fp32", 32, "f32", "float32", "float32", "float32"),
        Dtype("int8", 8, "i8", "int8", "int8", "int8"),
        # Two to a byte, the even element in the low half. Kernels declare int8 and cast.
        Dtype("int4", 4, "i4", "int8", "int4", "int8"),
        Dtype("int16", 16, "i16", "int16", "int16", "int16"),
        Dtype("int32", 32, "i32", "int32", "int32", "int32"),
        Dtype("int64", 64, "i64", "int64", "int64", "int64"),
        Dtype("uint8", 8, "ui8", "uint8", "uint8", "uint8"),
        Dtype("uint16", 16, "ui16", "uint16", "uint16", "uint16"),
        Dtype("uint32", 32, "ui32", "uint32", "uint32", "uint32"),
        Dtype("uint64", 64, "ui64", "uint64", "uint64", "uint64"),
    )
}

QUOTES = "'\u2018\u2019\u201c\u201d"  # single and curly ones, which a CSV or YAML parser leaves on a value

# How PyTorch, NumPy, CANN and people spell them. Those not in DTYPES are here to be told from a misspelling.
_SPELLINGS = {
    "fp16": r"fp?16|float16|half",
    "bf16": r"bf16|bfloat16",
    "fp32": r"fp?32|float(32)?|single|[th]f32",
    "fp64": r"fp?64|float64|double",
    "fp8": r"(mx)?(fp?|float)8(e\dm\d[a-z]*)?|e\dm\d[a-z]*|bf8",
    "hif8": r"hif(loat)?8",
    "fp4": r"(mx|nv)?(fp?|float)4(e\dm\d(fn)?)?(x2)?",
    "int4": r"(int|[is])4",
    "int8": r"(int|[is])8(t)?",
    "uint8": r"u(int)?8",
    "int16": r"(int|[is])16",
    "int32": r"(int|[is])32(t)?",
    "int64": r"(int|[is])64",
}
_DECORATION = re.compile(r"^(torch\.|np\.|numpy\.|dtypes\.|dt_|acl_)|[\s_-]")


def parse_dtype(text: str) -> str:
    """Our name for a dtype: `fp16` for `half`, `torch.float16` or `DT_FLOAT16`."""
    bare = _DECORATION.sub("", text.strip().strip(QUOTES).lower())
    for name, spellings in _SPELLINGS.items():
        if re.fullmatch(spellings, bare):
            return name
    raise InputError(f"unknown dtype {text[:40]!r}; the usual ones are fp16, bf16, fp32 and int8")
