"""CUDA: reading machine code here, and checking models on a GPU machine that has only NumPy."""
