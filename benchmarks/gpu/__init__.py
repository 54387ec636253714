"""CUDA: reading machine code here, and checking models on a GPU machine with no TensorFlow, TVM or network."""
