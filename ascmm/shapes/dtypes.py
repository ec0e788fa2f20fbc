"""Our names for data types, and how PyTorch, NumPy, CANN and people spell them."""

import re

from ascmm.errors import InputError

QUOTES = "'\u2018\u2019\u201c\u201d"  # single and curly ones, which a CSV or YAML parser leaves on a value

# Not all can be tuned. The rest are here so that a real dtype is told from a misspelt one.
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
_PATTERNS = {name: re.compile(spellings) for name, spellings in _SPELLINGS.items()}
_DECORATION = re.compile(r"^(torch\.|np\.|numpy\.|dtypes\.|dt_|acl_)|[\s_-]")


def parse_dtype(text: str) -> str:
    """Our name for a dtype: `fp16` for `half`, `torch.float16` or `DT_FLOAT16`."""
    bare = _DECORATION.sub("", text.strip().strip(QUOTES).lower())
    for name, pattern in _PATTERNS.items():
        if pattern.fullmatch(bare):
            return name
    raise InputError(f"unknown dtype {text[:40]!r}; the usual ones are fp16, bf16, fp32 and int8")
