"""Print Markdown tables of tvm_tf_frontend's speed, compile time and memory.

speed      each workload beside the peers
shapes     builds with unknown dims beside those with fixed ones
ops        each family of ops beside TensorFlow's own kernels
footprint  time and memory to compile, and memory to run beside ONNX Runtime's
baseline   compile and run times beside those of the commit given as --against
deploy     size, start, memory and latency on busy cores, beside ONNX Runtime and LiteRT
loops      the cost of an iteration beside XLA's, and the memory that loops hold
scale      large graphs and many calls
weights    a SavedModel with 2.5 GB of weights
generation distilgpt2 beside TensorFlow and XLA, which it downloads
tabular    tabular and text models beside TensorFlow, and tables of one and ten million keys
serving    `tvm-tf serve` under 64 clients, through a change of version
cuda       the main loops of CUDA products, from their machine code
int8       int8 beside our float32 and the peers' int8
accuracy   int8's noise and top-1 agreement on trained classifiers, which it downloads
narrow     file size and time with int8, int4 and float16 weights
"""

import argparse
import os
import platform
import re
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from . import (
    accuracy,
    baseline,
    deploy,
    footprint,
    forms,
    generation,
    int8,
    loops,
    narrow,
    ops,
    scale,
    serving,
    speed,
    tabular,
)
from .engines import DEFAULT_ENGINES, ENGINES
from .gpu import machine_code
from .measure import Settings
from .trained import CLASSIFIERS
from .workloads import FROM_CASES, ON_REQUEST, WORKLOADS

SECTIONS = {
    "speed": speed.beside_peers,
    "shapes": speed.unknown_dims,
    "ops": ops.report,
    "footprint": footprint.report,
    "baseline": baseline.report,
    "deploy": deploy.report,
    "loops": loops.report,
    "scale": scale.report,
    "weights": scale.large_weights,
    "generation": generation.report,
    "tabular": tabular.report,
    "serving": serving.report,
    "cuda": machine_code.report,
    "int8": int8.report,
    "accuracy": accuracy.report,
    "narrow": narrow.report,
}
# The sections that quantise, and their usual workloads.
QUANTISING = {"int8": int8.WORKLOADS, "accuracy": (*CLASSIFIERS,), "narrow": narrow.WORKLOADS}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=["speed"])
    add("--workloads", nargs="+", choices=[*WORKLOADS, *CLASSIFIERS])
    add("--engines", nargs="+", choices=ENGINES, help="onnx-tvm takes minutes a model")
    add("--threads", nargs="+", type=int, default=[1, 2])
    add("--against", default="HEAD", metavar="COMMIT")
    add("--rounds", type=int, default=9)
    add(
        "--cases", type=Path, help=f"a folder with these somewhere below it: {', '.join(FROM_CASES.values())}"
    )
    add(
        "--cache",
        type=Path,
        default=Path(tempfile.gettempdir(), f"tvm-tf-benchmarks-{os.getuid()}"),
        help="the folder that keeps the peers' converted and quantised models between runs",
    )
    arguments = parser.parse_args()
    for section in arguments.sections:
        if unfit := _unfit(section, arguments):
            parser.error(f"{section} cannot take {', '.join(sorted(unfit))}")
    if not arguments.cases and (needy := set(arguments.workloads or ()) & set(FROM_CASES)):
        parser.error(f"--cases is needed for {', '.join(sorted(needy))}")
    return arguments


def _unfit(section: str, arguments: argparse.Namespace) -> set[str]:
    """The workloads and engines that were named, and that the section cannot run."""
    workloads, engines = set(arguments.workloads or ()), set(arguments.engines or ())
    if section not in QUANTISING:
        return workloads & set(CLASSIFIERS)
    unfit = workloads - set(CLASSIFIERS) if section == "accuracy" else workloads & set(FROM_CASES)
    return unfit | (engines - set(forms.ENGINES))


def _usual_workloads(section: str, has_cases: bool) -> Sequence[str]:
    usual = [name for name in WORKLOADS if name not in ON_REQUEST and (has_cases or name not in FROM_CASES)]
    return QUANTISING.get(section, usual)


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", cpuinfo)
    vectors = next((flag for flag in ("avx512f", "avx2", "asimd") if flag in cpuinfo), "no wide vectors")
    wanted = ("apache-tvm", "tensorflow", "onnxruntime", "openvino", "nncf", "ai-edge-litert")
    versions = sorted(f"{d.name} {d.version}" for d in metadata.distributions() if d.name in wanted)
    cores = len(os.sched_getaffinity(0))
    return f"{name[1] if name else platform.machine()}, {cores} cores, {vectors}; {', '.join(versions)}"


def main() -> None:
    arguments = parse_arguments()
    arguments.cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.environ["TVM_TF_CACHE"] = "0"  # compile times are cold ones, unless a section brings its own cache
    print(describe_machine())
    # What our compiler makes is kept for this run only. The cache holds the peers' conversions.
    with tempfile.TemporaryDirectory() as scratch:
        for section in arguments.sections:
            settings = Settings(
                workloads=arguments.workloads or _usual_workloads(section, bool(arguments.cases)),
                engines=arguments.engines or (forms.ENGINES if section in QUANTISING else DEFAULT_ENGINES),
                threads=arguments.threads,
                rounds=arguments.rounds,
                cases=arguments.cases,
                cache=arguments.cache,
                scratch=Path(scratch),
                against=arguments.against,
            )
            SECTIONS[section](settings)


if __name__ == "__main__":
    main()
