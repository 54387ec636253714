"""Print Markdown tables of tvm_tf_frontend's speed, compile time and memory.

speed      each workload beside the peers
shapes     builds with unknown dims beside those with fixed ones
footprint  time and memory to compile, and memory to run beside ONNX Runtime's
baseline   compile and run times beside those of the commit given as --against
deploy     size, start, memory and latency on busy cores, beside ONNX Runtime and LiteRT
loops      the cost of an iteration beside XLA's, and the memory that loops hold
scale      large graphs and many calls
weights    a SavedModel with 2.5 GB of weights
"""

import argparse
import os
import platform
import re
import tempfile
from importlib import metadata
from pathlib import Path

from . import baseline, deploy, footprint, loops, scale, speed
from .engines import DEFAULT_ENGINES, ENGINES
from .measure import Settings
from .workloads import FROM_CASES, WORKLOADS

SECTIONS = {
    "speed": speed.beside_peers,
    "shapes": speed.unknown_dims,
    "footprint": footprint.report,
    "baseline": baseline.report,
    "deploy": deploy.report,
    "loops": loops.report,
    "scale": scale.report,
    "weights": scale.large_weights,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=["speed"])
    add("--workloads", nargs="+", choices=WORKLOADS)
    add(
        "--engines",
        nargs="+",
        choices=ENGINES,
        default=DEFAULT_ENGINES,
        help="onnx-tvm takes minutes a model",
    )
    add("--threads", nargs="+", type=int, default=[1, 2])
    add("--against", default="HEAD", metavar="COMMIT")
    add("--rounds", type=int, default=9)
    add(
        "--cases", type=Path, help=f"a folder with these somewhere below it: {', '.join(FROM_CASES.values())}"
    )
    add("--cache", type=Path, default=Path(tempfile.gettempdir(), f"tvm-tf-benchmarks-{os.getuid()}"))
    arguments = parser.parse_args()
    if not arguments.cases and (needy := set(arguments.workloads or ()) & set(FROM_CASES)):
        parser.error(f"--cases is needed for {', '.join(sorted(needy))}")
    return arguments


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", cpuinfo)
    vectors = next((flag for flag in ("avx512f", "avx2", "asimd") if flag in cpuinfo), "no wide vectors")
    wanted = ("apache-tvm", "tensorflow", "onnxruntime", "openvino", "ai-edge-litert")
    versions = sorted(f"{d.name} {d.version}" for d in metadata.distributions() if d.name in wanted)
    cores = len(os.sched_getaffinity(0))
    return f"{name[1] if name else platform.machine()}, {cores} cores, {vectors}; {', '.join(versions)}"


def main() -> None:
    arguments = parse_arguments()
    workloads = arguments.workloads or [
        name for name in WORKLOADS if arguments.cases or name not in FROM_CASES
    ]
    arguments.cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.environ["TVM_TF_CACHE"] = "0"  # compile times are cold ones, unless a section brings its own cache
    print(describe_machine())
    # What our compiler makes is kept for this run only. The cache holds the peers' conversions.
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(
            workloads=workloads,
            engines=arguments.engines,
            threads=arguments.threads,
            rounds=arguments.rounds,
            cases=arguments.cases,
            cache=arguments.cache,
            scratch=Path(scratch),
            against=arguments.against,
        )
        for section in arguments.sections:
            SECTIONS[section](settings)


if __name__ == "__main__":
    main()
