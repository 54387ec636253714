"""Every error that a user can cause."""

from typing import Any


class Error(Exception):
    """The base of all errors raised by this package."""

    # The graph's node at fault, if the error arose in converting one.
    node: Any = None


class LoadError(Error):
    """A model file or a compiled library cannot be read."""


class UsageError(Error, ValueError):
    """An argument names something that is not there, or has the wrong shape or dtype."""


class GraphError(Error, ValueError):
    """The graph is invalid: TensorFlow would refuse it too."""


class UnsupportedError(Error, NotImplementedError):
    """The graph is valid, but needs an op, attribute or dtype that cannot be compiled."""


class BuildError(Error):
    """The module cannot be compiled for the target, or a tool is missing."""


class RunError(Error, RuntimeError):
    """A node failed on these inputs, as it does in TensorFlow. The model stays usable."""


# A failed run-time check is raised by TVM, which wraps our message in words of its own.
CHECK_OPEN, CHECK_CLOSE = "<<", ">>"


class OptionWarning(UserWarning):
    """An option does nothing, or less than was asked."""


class GraphWarning(UserWarning):
    """The graph is invalid or has two readings, and the warning says how it has been converted."""
