"""The values that a graph supplies itself, and whether they leave dropout on."""

from typing import TYPE_CHECKING

import numpy as np

from ..graph import dropout
from ..graph.functional import origin
from .reports import Report
from .terminal import say, table

if TYPE_CHECKING:
    from ..tf.load import Source


def defaults_report(source: "Source") -> Report:
    """Each PlaceholderWithDefault that the outputs need, and each input that may be left out."""
    graph, nodes = source.graph, source.graph.nodes
    inputs = dict(zip(graph.inputs, source.input_names, strict=True))
    values = {node: source.defaults[name] for node, name in inputs.items() if name in source.defaults} | {
        node.name: nodes[origin(nodes, node.inputs[0]).node].attrs.get("value")
        for node in nodes.values()
        if node.op == "PlaceholderWithDefault"
    }
    items = []
    for node, value in values.items():
        off = None if value is None else dropout.off_value(graph, node)
        items.append(
            {
                "name": inputs.get(node, node),
                "value": None if value is None else np.array2string(np.asarray(value), threshold=8),
                "is_input": node in inputs,
                "leaves_dropout_on": off is not None and bool(np.any(value != off)),
                "off": None if off is None else str(np.array(off, np.asarray(value).dtype)),
            }
        )
    return {"defaults": items}


def show_defaults(report: Report) -> None:
    rows = (
        (item["name"], item["value"] or "computed", "an input" if item["is_input"] else "fixed")
        for item in report.get("defaults", ())
    )
    table("Defaults, which --shape makes inputs", rows)


def dropout_warnings(report: Report) -> list[str]:
    return [
        f"'{item['name']}' defaults to {item['value']}, which leaves dropout on. "
        + ("Feed" if item["is_input"] else "Make it an input by naming it in --shape, and feed")
        + f" it {item['off']}."
        for item in report["defaults"]
        if item["leaves_dropout_on"]
    ]


def show_warnings(report: Report) -> None:
    for warning in report.get("warnings", ()):
        say(warning, "yellow")
