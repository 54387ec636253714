"""Loading and running compiled models. Needs only NumPy and TVM."""
