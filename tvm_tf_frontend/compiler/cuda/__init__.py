"""Kernels for NVIDIA GPUs, written as CUDA C++ and compiled by nvcc. docs/cuda.md describes them."""
