"""Tests of the compiler, against NumPy."""
