"""What a model leaves to TensorFlow, and whether that is here. `spec` is its Interface's `host`."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any


def report(spec: Mapping[str, Any] | None) -> list[list[dict[str, str]]]:
    """For each cluster its nodes, each with its `name`, its `op` and the `reason` it is there."""
    return [cluster["nodes"] for cluster in spec["clusters"]] if spec else []


def why_not_here(spec: Mapping[str, Any] | None) -> str | None:
    if spec is None or find_spec("tensorflow") is not None:
        return None
    ops = sorted({node["op"] for nodes in report(spec) for node in nodes} - {"Identity", "NoOp"})
    return (
        f"it needs TensorFlow, which is not installed, to run {', '.join(ops[:6]) or 'some nodes'}"
        f"{' and more' * (len(ops) > 6)}. Run `pip install tensorflow`, or compile it again without "
        "`fallback` and `host_ops`, cutting those ops off with `inputs=`"
    )
