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
    if is_nz and (lines % 16 or length % (32 if weight.element_size() == 1 else 16)):
        raise Refused("the axes of a grouped NZ weight are multiples of 16, and the last of 32 for int8")
    if len(weight) > 1024:
        raise Refused("there are too many groups")


def _as_stored(tensor):
    is_transposed = not tensor.is_contiguous() and tensor.mT.is_contiguous()
    return tensor.shape[:-3:-1] if is_transposed else tensor.shape[-2:]
