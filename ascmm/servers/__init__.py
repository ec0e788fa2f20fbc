"""Serving inside other people's servers: hooks on torch_npu's ops, and the plug-in for vLLM."""
