"""Parts that the reports of several commands share. A report is plain data, which `--json` prints."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .terminal import table, type_text

if TYPE_CHECKING:
    from ..runtime.interface import Interface
    from ..tf.load import Source

Report = dict[str, Any]

_MOST_ROWS = 40


def tensor_report(name: str, dtype: str | None, shape: Iterable[Any] | None) -> Report:
    return {"name": name, "dtype": dtype, "shape": None if shape is None else list(shape)}


def arrays_report(arrays: dict[str, Any]) -> list[Report]:
    return [
        tensor_report(name, "string" if array.dtype == object else array.dtype.name, array.shape)
        for name, array in arrays.items()
    ]


def interface_report(interface: "Interface") -> Report:
    groups = {"inputs": interface.inputs, "outputs": interface.outputs, "state": interface.state}
    report: Report = {
        key: [tensor_report(spec.name, spec.dtype, spec.shape) for spec in specs]
        for key, specs in groups.items()
    }
    if interface.host:
        report["clusters"] = [cluster["nodes"] for cluster in interface.host["clusters"]]
    return report


def ranks_report(source: "Source") -> Report:
    found = (item for each in (source, *source.others) for item in each.inferred_ranks.items())
    return {"inferred_ranks": [{"input": name, "rank": rank, "from": cause} for name, (rank, cause) in found]}


def show_tensors(report: Report) -> None:
    for key in ("inputs", "outputs", "state"):
        rows = ((item["name"], type_text(item["dtype"], item["shape"])) for item in report.get(key, ()))
        table(key.capitalize(), rows, most=_MOST_ROWS)
    inferred = (
        (x["input"], f"rank {x['rank']}", f"from {x['from']}") for x in report.get("inferred_ranks", ())
    )
    table("Inferred ranks, which --shape overrides", inferred, most=_MOST_ROWS)
    for number, nodes in enumerate(report.get("clusters", ()), 1):
        table(f"Cluster {number}, in TensorFlow", ((n["name"], n["op"], n["reason"]) for n in nodes))
