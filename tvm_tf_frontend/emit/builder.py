"""The builder that rules use, assembled from its layers."""

from . import lists
from .state import State
from .values import TensorList


class Builder(State):
    """Emits Relax with TensorFlow's semantics. docs/adding-an-op.md describes it."""

    def own(self, value: TensorList) -> TensorList:
        return lists.own(self, value)
