"""The sizes that CANN's matmuls refuse, written from its source and apart from the product's own table.

x is [M, K] and a weight [K, N] or [E, K, N], with the strides that the caller gave.
"""

LONGEST_AXIS = 65535


class Refused(RuntimeError):
    def __init__(self, why):
        super().__init__(f"aclnn parameter check failed, error code is 161002: {why}")


def check_matmul(weight, is_nz):
    if is_nz and 1 in weight.shape[-2:]:
        raise Refused("an NZ weight cannot have N = 1 or K = 1")


def check_quant_matmul(x, weight, is_nz):
    check_matmul(weight, is_nz)
    if max(_as_stored(x)[1], _as_stored(weight)[1]) > LONGEST_AXIS:
        raise Refused("the last stored axis of an operand is too long")


def check_w4a8_matmul(x, weight, scale, token_scale, offset):
    """The weight is int32, with eight values in each."""
    k, n = x.shape[1], 8 * weight.shape[1]
    if k % 256 or k >= 29576 or scale.shape != (k // 256, n) or token_scale is None or offset is None:
        raise Refused("W4A8 takes a scale for each 256 of K, a scale for each token, and an offset")


def check_grouped_matmul(x, weight, is_nz):
    check_quant_matmul(x, weight, is_nz=False)
    lines, length = _as_stored(weight)
    if is_nz and (lines % 16 or length % (8 if _is_int4(weight) else 32 if weight.element_size() == 1 else 16)):
        raise Refused("the axes of a grouped NZ weight are multiples of 16, the last of 32 for int8 and 64 for int4")
    if len(weight) > 1024:
        raise Refused("there are too many groups")


def check_w4a8_experts(weight, scale, assist, token_scale):
    """The weight is int32, with eight values in each. The scale is [E, N], or [E, groups of K, N]."""
    columns = len(weight), 8 * weight.shape[2]
    if assist is None or token_scale is None or scale is None or str(scale.dtype) != "torch.int64":
        raise Refused("W4A8 experts take packed scales, an assist matrix and a scale for each token")
    if assist.shape != columns or (len(scale), scale.shape[-1]) != columns or str(assist.dtype) != "torch.float32":
        raise Refused("the scale and the fp32 assist matrix have a value for each column of each expert")


def check_swiglu(x, weight, is_nz, scale, token_scale, assist=None):
    check_grouped_matmul(x, weight, is_nz)
    if not is_nz or not weight.is_contiguous() or weight.dim() != 3 or scale.dim() != 2:
        raise Refused("the weight is FRACTAL_NZ of [E, K, N], and the scale is [E, N]")
    if scale.shape[1] > 10240 or x.shape[1] >= (20000 if _is_int4(weight) else 65536):
        raise Refused("N or K is too large")
    if _is_int4(weight):
        check_w4a8_experts(weight, scale, assist, token_scale)
    elif not scale.is_floating_point():
        raise Refused("the scale of an int8 weight is floating-point")


def _is_int4(weight):
    return str(weight.dtype) == "torch.int32"


def _as_stored(tensor):
    is_transposed = not tensor.is_contiguous() and tensor.mT.is_contiguous()
    return tensor.shape[:-3:-1] if is_transposed else tensor.shape[-2:]
