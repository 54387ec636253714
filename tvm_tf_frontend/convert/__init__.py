"""From a prepared graph to a Relax module."""

from .host import convert
from .module import Conversion

__all__ = ["Conversion", "convert"]
