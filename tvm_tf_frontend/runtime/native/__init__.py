"""Running a model through its own C API, with nothing but NumPy."""
