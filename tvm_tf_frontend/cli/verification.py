"""`tvm-tf verify`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import Error, UsageError
from ..graph.dropout import is_random
from ..graph.edit import dtype_of
from ..graph.ir import Graph, Ref
from ..runtime.model import Model, load
from ..tf import process
from . import arrays, made_up, steps
from .answers import RANDOM, Answer, ask, first_telling
from .comparison import Tolerance, compare, compare_quantised, finite_or_none
from .defaults import defaults_report, dropout_warnings, show_defaults, show_warnings
from .options import BuildOptions, ModelOptions
from .reports import Report, arrays_report
from .terminal import Announce, say, table, type_text

if TYPE_CHECKING:
    from ..tf.load import Source
    from ..tf.load.program import Program
    from ..tf.reference import Runner

# A key of an output's report -> its column's title and format.
_COLUMNS = {
    "max_abs_error": ("max error", ".2g"),
    "max_rel_error": ("relative", ".2g"),
    "snr_db": ("SNR, dB", ".1f"),
    "top1": ("top-1", ".1%"),
}


@dataclass(frozen=True)
class Trial:
    """A model on both sides, and inputs for it."""

    program: "Program"
    source: "Source"
    model: Model
    oracle: "Runner"
    answer: Answer
    data: Path | None
    compile: Callable[["Source"], Model]
    # Each narrow layer's nodes and signal-to-noise ratio, the worst first.
    layer_errors: Callable[[], list[tuple[tuple[str, ...], float]]]

    @property
    def feeds(self) -> dict[str, np.ndarray]:
        return self.answer.feeds

    def compare(self, tolerance: Tolerance) -> list[Report]:
        actual = self.model.run(self.feeds)
        judge = compare_quantised if self.model.manifest.quantisation else compare
        expected = dict(zip(actual, self.answer.outputs, strict=True))
        reports = []
        for item, vacuity in zip(arrays_report(expected), self.answer.vacuities, strict=True):
            wanted, found = expected[item["name"]], actual[item["name"]]
            report = item | judge(wanted, found, tolerance) | {"proves_nothing": vacuity}
            # Random values may differ, and so may sizes that follow from them.
            is_excused = vacuity == RANDOM and (found.dtype, found.ndim) == (wanted.dtype, wanted.ndim)
            reports.append(report | {"problem": None} if is_excused else report)
        return reports


def set_up_trial(
    path: Path,
    options: ModelOptions,
    build: BuildOptions,
    announce: Announce,
    *,
    data: Path | None,
    seed: int,
    threads: int | None = None,
    library: Path | None = None,
    timed: bool = False,
) -> Trial:
    """timed: TensorFlow is to be timed too, so the process keeps its defaults."""

    def compile(source: "Source") -> Model:
        return steps.build_module(steps.convert_source(source, options, announce), build, announce, threads)

    steps.check_build(build)
    # A mistake in these should not wait for TensorFlow.
    if isinstance(options.for_loading()["signature"], list):
        raise UsageError("TensorFlow is run on one signature at a time, so give --signature once.")
    given = arrays.read_arrays(data) if data else {}
    if not timed:
        announce("Importing TensorFlow")
        process.use_own_kernels()
    saved = load(library, threads=threads) if library else None
    program, source = steps.load_source(path, options, announce)
    model = saved or compile(source)
    _require_same_names(model, source)
    announce("Running TensorFlow")
    from ..tf.reference import reference

    oracle = reference(program, source)
    if data:
        feeds = arrays.match_inputs(given, model.inputs)
        # Our own checks name a wrong dtype or shape, where TensorFlow would convert the one silently.
        arrays.check_inputs(feeds, model.inputs)
        answer = ask(oracle, feeds, source.graph)
    else:
        # A model with state must start afresh for each try.
        oracles = (reference(program, source) if model.manifest.interface.state else oracle for _ in count())
        answer = first_telling(oracles, made_up.candidates(model.inputs, seed, source), source.graph)

    def layer_errors() -> list[tuple[tuple[str, ...], float]]:
        built = model.manifest.quantisation or {}
        if saved and built != steps.quantisation(build):
            raise UsageError("pass the options that the library was quantised with.")
        return steps.layer_errors(steps.convert_source(source, options, announce), build, answer.feeds)

    return Trial(program, source, model, oracle, answer, data, compile, layer_errors)


def _require_same_names(model: Model, source: "Source") -> None:
    flat_inputs, flat_outputs = source.flat_names()
    for kind, specs, names, flat in (
        ("inputs", model.inputs, source.input_names, flat_inputs),
        ("outputs", model.outputs, source.output_names, flat_outputs),
    ):
        if (compiled := [spec.name for spec in specs]) not in (list(names), flat):
            raise UsageError(
                f"The library's {kind} are {compiled}, and the model's {list(names)}. "
                "Pass the options that the library was compiled with."
            )


def verify(trial: Trial, tolerance: Tolerance, announce: Announce) -> Report:
    outputs = trial.compare(tolerance)
    report: Report = {
        "match": not any(output["problem"] for output in outputs),
        "data": trial.data and str(trial.data),
        "inputs": arrays_report(trial.feeds),
        "outputs": outputs,
        "first_divergence": None,
        "note": None,
        **defaults_report(trial.source),
    }
    report["warnings"] = [*dropout_warnings(report), *_vacuity_warnings(outputs, trial.data)]
    if quantisation := trial.model.manifest.quantisation:
        announce("Measuring each layer's error")
        return report | {"quantisation": quantisation} | _costliest_layers(trial)
    if not report["match"]:
        announce("Looking for the first node that diverges")
        try:
            report |= _first_divergence(trial, tolerance)
        except Error as error:
            report["note"] = f"The nodes could not be compared one by one: {error}"
        report["note"] = " ".join([report["note"], *oracle_caveats()])
    return report


def _vacuity_warnings(outputs: Sequence[Report], data: Path | None) -> list[str]:
    vacuous = [f"'{item['name']}' is {item['proves_nothing']}" for item in outputs if item["proves_nothing"]]
    if not vacuous:
        return []
    advice = "" if data else " The inputs were made up. Pass real ones with --data IN.npz."
    if any(item["proves_nothing"] == RANDOM for item in outputs):
        advice = " To verify what follows from random numbers, name them in --inputs."
    return [f"This proves nothing where in TensorFlow {', '.join(vacuous)}.{advice}"]


def _costliest_layers(trial: Trial) -> Report:
    notes = (
        []
        if trial.data
        else ["The inputs were made up, so they may lie outside the model's ranges. Pass --data."]
    )
    try:
        errors = trial.layer_errors()
    except Error as error:
        errors, notes = [], [*notes, f"The layers could not be measured: {error}"]
    layers = [{"node": names[0], "snr_db": finite_or_none(snr)} for names, snr in errors if names]
    return {"layers": layers, "note": " ".join(notes) or None}


def oracle_caveats() -> list[str]:
    if not process.uses_onednn():
        return []
    return [
        "TensorFlow has oneDNN on in this process, which changes some of its answers. "
        "`tvm-tf verify`, run from a shell, turns it off."
    ]


def _first_divergence(trial: Trial, tolerance: Tolerance) -> Report:
    """Compile the model again with every tensor as an output, and compare them in execution order."""
    from ..tf.reference import prepared_reference

    graph = trial.source.graph
    probes = _probes(graph)
    probed = replace(graph, outputs=tuple(probes))
    names = tuple(map(str, range(len(probes))))
    actual = trial.compile(replace(trial.source, graph=probed, output_names=names)).run(trial.feeds)
    expected = prepared_reference(probed)(list(trial.feeds.values()))
    for ref, wanted, found in zip(probes, expected, actual.values(), strict=True):
        difference = compare(wanted, found, tolerance)
        if difference["problem"]:
            node = graph.nodes[ref.node]
            return {
                "first_divergence": {"tensor": str(ref), "node": node.name, "op": node.op} | difference,
                "note": _advice(graph, ref),
            }
    return {
        "note": "No node diverges when each is compiled as an output, so the difference comes from fusing "
        "them, from loading the model, or from a library that was compiled from another model."
    }


def _probes(graph: Graph) -> list[Ref]:
    """The tensors that are computed and used, in execution order."""
    used = {*graph.outputs, *(ref for node in graph.nodes.values() for ref in node.inputs)}
    # A TensorArray's `flow` is a float that only orders its ops.
    flows = {
        node.inputs[-1] for node in graph.nodes.values() if node.op.startswith("TensorArray") and node.inputs
    }
    probes = []
    for node in reversed(list(graph.nodes.values())):
        for port in reversed(range(len(node.dtypes or ()))):
            ref = Ref(node.name, port)
            if ref in flows and node.op in ("Identity", "While"):
                flows.add(node.inputs[port])
            is_given = node.op in ("Const", "Placeholder") or node.op.startswith("Variable")
            is_value = dtype_of(graph.nodes, ref) not in ("resource", "variant") and ref not in flows
            if ref in graph.outputs or (ref in used and is_value and not is_given):
                probes.append(ref)
    return probes[::-1]


def _advice(graph: Graph, ref: Ref) -> str:
    node = graph.nodes[ref.node]
    if is_random(node):
        return "It draws random numbers, so no two runs agree. Verify what follows by naming it in --inputs."
    if next(node.subgraphs(), None):
        return "The difference arises inside it. --host-ops runs the op types that you suspect in TensorFlow."
    return f"To confirm it, run that op in TensorFlow with --host-ops {node.op}."


def show_errors(outputs: Sequence[Report]) -> None:
    columns = {key: column for key, column in _COLUMNS.items() if all(key in output for output in outputs)}
    rows = (
        (
            output["name"],
            type_text(output["dtype"], output["shape"]),
            *(_cell(output[key], style) for key, (_, style) in columns.items()),
            output["problem"] or output["proves_nothing"] or "ok",
        )
        for output in outputs
    )
    table("Outputs", rows, ("name", "type", *(title for title, _ in columns.values()), ""))


def _cell(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def show_inputs(report: Report) -> None:
    rows = ((item["name"], type_text(item["dtype"], item["shape"])) for item in report["inputs"])
    table(f"Inputs, from {report['data']}" if report["data"] else "Inputs, made up", rows)


def _verdict(report: Report) -> tuple[str, str]:
    if not report["match"]:
        return "It differs from TensorFlow.", "red"
    if all(output["proves_nothing"] for output in report["outputs"]):
        return "It runs, but there were no values to compare.", "yellow"
    return (
        "It is quantised, and close to TensorFlow." if "layers" in report else "It matches TensorFlow.",
        "green",
    )


def show(report: Report) -> None:
    show_inputs(report)
    show_defaults(report)
    show_errors(report["outputs"])
    layers = ((layer["node"], _cell(layer["snr_db"], ".1f")) for layer in report.get("layers", ()))
    table(
        "The layers that lose most, each quantised alone. --keep-float spares one",
        layers,
        ("node", "SNR, dB"),
        8,
    )
    say()
    show_warnings(report)
    say(*_verdict(report))
    if first := report["first_divergence"]:
        say(f"The first node to diverge is '{first['node']}' ({first['op']}): {first['problem']}.")
    if report["note"]:
        say(report["note"])
