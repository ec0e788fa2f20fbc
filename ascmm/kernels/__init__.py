"""The PyAsc kernels: device code, and the arguments with which to launch it."""
