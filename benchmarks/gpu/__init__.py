"""Checking and timing models on a GPU machine that has no TensorFlow, no TVM and no network."""
