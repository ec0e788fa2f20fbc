"""Serving inside other people's servers: hooks on torch_npu's ops, and the plug-in for vLLM.

Nothing here may stop a server: whatever goes wrong is one line in its log.
"""

import logging
from collections.abc import Callable
from typing import Any

log = logging.getLogger("vllm.ascmm")  # under vLLM's own logger, which has its format and level


def attempt(step: Callable[[], Any]) -> bool:
    if reason := why_fails(step):
        log.warning("ascmm is off: %s", reason)
    return not reason


def why_fails(step: Callable[[], Any]) -> str:
    try:
        step()
    except Exception as error:
        return " ".join(str(error).split()) or type(error).__name__
    return ""
