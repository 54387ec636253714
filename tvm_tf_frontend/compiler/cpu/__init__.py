"""Kernels for CPUs, written straight to low-level TIR."""
