"""These tests run over the real torch_npu and vllm-ascend: `python -m tests.stack pytest tests/stack`."""
