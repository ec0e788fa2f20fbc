"""The data types that a kernel's tensors can have, and what each library calls them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dtype:
    name: str
    bits: int
    ir: str  # as PyAsc's IR prints it
    pyasc: str  # the attribute of `asc` with which a kernel declares it
    numpy: str  # for `numpy.dtype`, once ml_dtypes is imported
    torch: str  # the attribute of `torch`
    sum_dtype: str = ""  # in which the cube adds up its products; empty if the cube cannot multiply it
    outputs: tuple[str, ...] = ()  # that a matmul of it can give, the default first


DTYPES: dict[str, Dtype] = {
    dtype.name: dtype
    for dtype in (
        Dtype("fp16", 16, "f16", "float16", "float16", "float16", sum_dtype="fp32", outputs=("fp16", "fp32")),
        # PyAsc 1.1.1 has no bf16. Copies do not mind which 16-bit type they move, so kernels declare fp16 and cast.
        Dtype("bf16", 16, "bf16", "float16", "bfloat16", "bfloat16", sum_dtype="fp32", outputs=("bf16", "fp32")),
        Dtype("fp32", 32, "f32", "float32", "float32", "float32", sum_dtype="fp32", outputs=("fp32",)),
        Dtype("int8", 8, "i8", "int8", "int8", "int8", sum_dtype="int32", outputs=("int32", "fp16")),
        Dtype("int32", 32, "i32", "int32", "int32", "int32"),
        Dtype("uint64", 64, "ui64", "uint64", "uint64", "uint64"),
    )
}
