"""`tvm-tf inspect`."""

import shlex
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import GraphError, UnsupportedError, UsageError
from ..graph.edit import dtype_of
from ..runtime.interface import ATTRIBUTE, Interface
from ..runtime.library import Library, is_library
from ..runtime.model import why_not_here
from ..runtime.vm import libraries
from . import steps
from .defaults import defaults_report, dropout_warnings, show_defaults, show_warnings
from .options import ModelOptions, spell_names
from .reports import Report, interface_report, ranks_report, show_tensors, tensor_report
from .terminal import Announce, say, size_text, table

if TYPE_CHECKING:
    from ..tf.load import Source
    from ..tf.load.program import Program


def inspect(path: Path, options: ModelOptions, announce: Announce) -> Report:
    if is_library(path):
        return _library(path)
    announce("Importing TensorFlow")
    from ..tf.load import load
    from ..tf.load.program import Ambiguous

    report: Report = {"path": str(path), "format": "SavedModel"}
    try:
        program = steps.read_program(path, options, announce)
        report |= {"format": program.format, "tag_sets": program.tag_sets, "signatures": _signatures(program)}
        source = load(program, **options.for_loading(), allow_unknown_rank=True)
    except Ambiguous as choice:
        return report | {"problem": str(choice)}
    announce("Converting")
    report |= _graph(source) | ranks_report(source) | defaults_report(source)
    return report | {"warnings": dropout_warnings(report)} | _conversion(source, options)


def _library(path: Path) -> Report:
    """From the manifest alone, so that none of its code runs, and it may be for another machine."""
    library = Library.read(path)
    manifest = library.manifest
    return {
        "path": str(path),
        "format": "compiled library",
        **interface_report(manifest.interface),
        "target": manifest.target,
        "machine": {"architecture": manifest.machine.architecture, "features": manifest.machine.features},
        "device": manifest.machine.device,
        "tvm_version": manifest.tvm_version,
        "tvm_version_here": libraries.tvm_version(),
        "format_version": manifest.format,
        "kernels": len(manifest.kernels),
        "problem": why_not_here(manifest),
    }


def _signatures(program: "Program") -> Report:
    if program.function is not None:
        return {}
    return {
        name: {"inputs": dict(signature.inputs), "outputs": dict(signature.outputs)}
        for name, signature in program.signatures.items()
    }


def _graph(source: "Source") -> Report:
    graph = source.graph
    nodes = [node for node in graph.walk() if node.op != "_Arg"]
    weights = [node.attrs[key] for node in nodes for key in ("value", "_value") if key in node.attrs]
    placeholders = [graph.nodes[name].attrs for name in graph.inputs]
    return {
        "inputs": [
            tensor_report(name, attrs["dtype"], attrs["shape"].dims)
            for name, attrs in zip(source.input_names, placeholders, strict=True)
        ],
        "outputs": [
            tensor_report(name, dtype_of(graph.nodes, ref), None)
            for name, ref in zip(source.output_names, graph.outputs, strict=True)
        ],
        "nodes": len(nodes),
        "weight_bytes": sum(getattr(weight, "nbytes", 0) for weight in weights),
        "ops": dict(Counter(sorted(node.op for node in nodes)).most_common()),
        "loops": [{"name": n.name, "invariants": None, "hoisted": None} for n in nodes if n.op == "While"],
    }


def _conversion(source: "Source", options: ModelOptions) -> Report:
    """What only converting tells: the outputs' shapes, what loops hoist, and what stands in the way."""
    from ..convert import convert
    from ..tf.load import require_ranks

    try:
        require_ranks(source)
        conversion = convert(source, **options.for_converting())
    except (UsageError, UnsupportedError, GraphError) as error:
        return _unsupported(source) | {"problem": str(error)}
    return {
        **interface_report(Interface.from_json(conversion.module.attrs[ATTRIBUTE])),
        "loops": [
            {"name": loop.name, "invariants": loop.invariants, "hoisted": loop.hoisted}
            for loop in conversion.loops
        ],
        "unsupported": {},
        "cut": None,
        "problem": None,
    }


def _unsupported(source: "Source") -> Report:
    from ..convert.fallback import suggest_cut
    from ..convert.unsupported import unsupported_nodes
    from ..rules import supported_ops

    by_op = defaultdict(list)
    nodes = list(unsupported_nodes(source.graph, supported_ops()))
    for node in nodes:
        by_op[node.op].append(node.name)
    return {"unsupported": dict(sorted(by_op.items())), "cut": suggest_cut(source, nodes) or None}


def show(report: Report) -> None:
    summary = [report["format"]]
    if "nodes" in report:
        summary += [f"{report['nodes']:,} nodes", f"{size_text(report['weight_bytes'])} of weights"]
    say(f"{report['path']}: {', '.join(summary)}", "bold")
    if "machine" in report:
        _show_library(report)
    if len(report.get("tag_sets", ())) > 1:
        table("Tag sets", ([tags] for tags in report["tag_sets"]))
    table(
        "Signatures",
        (
            (name, f"({', '.join(signature['inputs'])}) -> ({', '.join(signature['outputs'])})")
            for name, signature in report.get("signatures", {}).items()
        ),
    )
    show_tensors(report)
    show_defaults(report)
    table("Ops", report.get("ops", {}).items())
    for loop in report.get("loops", ()):
        rows = [
            (kind.removesuffix("s"), name) for kind in ("invariants", "hoisted") for name in loop[kind] or ()
        ]
        nothing = "not converted" if loop["invariants"] is None else "no invariants"
        table(f"Loop {loop['name']}", rows or [(nothing, "")])
    unsupported = report.get("unsupported", {})
    table("Unsupported", ((op, len(n), n[0]) for op, n in unsupported.items()), ("op", "nodes", "such as"))
    _show_verdict(report)


def _show_library(report: Report) -> None:
    machine = report["machine"]
    rows = {
        "device": report["device"],
        "CPU": " ".join([machine["architecture"], *machine["features"]]),
        "TVM": report["tvm_version"],
        "kernels": report["kernels"],
    }
    table("Compiled for", rows.items())


def _library_verdict(report: Report) -> tuple[str, str]:
    if report["problem"]:
        return f"It cannot run here: {report['problem']}.", "yellow"
    if (here := report["tvm_version_here"]) != report["tvm_version"]:
        return (
            f"It suits this machine, but this is TVM {here}. Only loading it tells whether it runs.",
            "yellow",
        )
    return "It runs here.", "green"


def _show_verdict(report: Report) -> None:
    say()
    show_warnings(report)
    if "machine" in report:
        say(*_library_verdict(report))
    elif report["problem"] is None:
        say("It converts.", "green")
    else:
        for line in report["problem"].split("\n"):
            say(line, "yellow")
        if cut := report.get("cut"):
            flags = (f"--{option} {shlex.quote(spell_names(names))}" for option, names in cut.items())
            say(f"On the command line: {' '.join(flags)}")
