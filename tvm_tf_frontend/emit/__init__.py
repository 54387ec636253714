"""Emitting Relax with TensorFlow's semantics: partly known tensors, kernels, checks and control flow."""

from .builder import Builder
from .dims import Dim
from .values import Tensor

__all__ = ["Builder", "Dim", "Tensor"]
