"""Triton kernels for CUDA, ROCm and XPU. This package imports torch and triton alone.

A function of an op's name takes a ``Host`` and the arguments of the op's schema, already checked. A kernel
cannot raise without the host waiting for it, so a RoI whose batch index names no image is treated as a non-finite one.
"""
