"""A kernel that does nothing. It marks places in a profile, and shows what a launch alone costs."""

import asc
from asc.runtime.config import KernelType

from ascmm.runtime import Launch


@asc.jit(kernel_type=KernelType.AIC_ONLY, insert_sync=False)
def ascmm_empty():  # type: ignore[no-untyped-def]
    pass


EMPTY = Launch(ascmm_empty, blocks=1, arguments={})
