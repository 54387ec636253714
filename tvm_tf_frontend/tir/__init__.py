"""Writing TIR kernels from Python, for both the converter and the compiler."""
