"""The builder that rules use, assembled from its layers."""

from .state import State


class Builder(State):
    """Emits Relax with TensorFlow's semantics. docs/adding-an-op.md describes it."""
