"""These tests run over the real torch_npu and vllm-ascend, under `python -m tests.standin.acl`."""

import os
import socket
import sys
import tempfile

_home = tempfile.TemporaryDirectory()  # vllm-ascend writes its settings and logs there
os.environ |= {"HOME": _home.name, "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}


def _refuse_the_network(event, arguments):
    if event == "socket.__new__" and arguments[1] in (socket.AF_INET, socket.AF_INET6):
        raise OSError("these tests open no socket")


sys.addaudithook(_refuse_the_network)
