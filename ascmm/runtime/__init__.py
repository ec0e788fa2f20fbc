"""Compiling and launching a kernel, the layouts of its tensors, and the vendor's ops."""

from ascmm.runtime.launch import Launch, Pointer, plan
