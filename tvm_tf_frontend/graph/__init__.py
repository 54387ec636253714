"""Immutable graphs and the passes over them. Imports neither TensorFlow nor TVM."""
