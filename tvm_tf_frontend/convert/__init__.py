"""From a prepared graph to a Relax module."""

from .module import Conversion, convert

__all__ = ["Conversion", "convert"]
