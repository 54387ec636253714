"""Native host code: all that a program does between its kernels."""
