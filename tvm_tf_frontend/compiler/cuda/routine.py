"""Functions for host code, each of which launches some kernels, and the source file that holds them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .syntax import Source, type_of

THREADS = 256
_NAME = "@"  # stands for a routine's name, which it gets only once it is known to be new
# Headers take nvcc longer than most kernels, so each is included only if one of these words appears.
_HEADERS = {
    "cuda_fp16.h": "__half|__float2half_rn",
    "cuda_bf16.h": "__nv_bfloat16|__float2bfloat16_rn",
    "team.cuh": "Team",
    "product.cuh": "tiled_product",
    "tensor_cores.cuh": "tensor_core_product",
    "attention.cuh": "Weight",
    "scan.cuh": "Scan",
    "sort.cuh": "Sort",
}

# A dtype and a shape.
Temporary = tuple[str, Sequence[Any]]


class Routine:
    """Arguments are declared in the order in which the caller passes them. Every kernel takes them all."""

    def __init__(self) -> None:
        self.host = Source()
        # The caller allocates them, as the last arguments.
        self.temporaries: list[Temporary] = []
        self._parameters: dict[str, str] = {}
        self._positions: dict[str, int] = {}
        self._prologue: list[str] = []
        self._kernels: list[tuple[int, Sequence[str], Source]] = []
        self._launches: dict[int, tuple[str, Sequence[str]]] = {}
        # The places of launches of which only the fastest is made.
        self._rivals: list[int] = []

    def tensor(self, dtype: str, *, written: bool = False) -> str:
        element, position = type_of(dtype), len(self._positions)
        kind, prefix = ("Out", "out") if written else ("In", "in")
        name = self._declare(prefix, f"{kind}<{element}>", f"call.tensor<{element}>({position})")
        self._positions[name] = position
        return name

    def number(self, dtype: str = "int64") -> str:
        position = len(self._positions)
        name = self._declare("n", type_of(dtype), f"call.number<{type_of(dtype)}>({position})")
        self._positions[name] = position
        return name

    def temporary(self, dtype: str, shape: Sequence[Any]) -> str:
        self.temporaries.append((dtype, shape))
        return self.tensor(dtype, written=True)

    def dim(self, tensor: str, axis: int) -> str:
        return self._declare("n", "int64_t", f"call.dim({self._positions[tensor]}, {axis})")

    @contextmanager
    def kernel(self, blocks: str, threads: int = THREADS, extra: Sequence[str] = ()) -> Iterator[Source]:
        """Write a kernel, and launch it at this point of the host's code. `extra` are the host's integers."""
        code = Source()
        self._launches[len(self.host.lines)] = (f"{_NAME}_{len(self._kernels)}, {blocks}, {threads}", extra)
        self.host.line("")
        self._kernels.append((threads, extra, code))
        yield code

    @contextmanager
    def for_each(self, count: str, extra: Sequence[str] = ()) -> Iterator[tuple[Source, str]]:
        """A kernel with one thread for each of `count` points."""
        threads = min(THREADS, -(-int(count) // 32) * 32 or 32) if count.isdigit() else THREADS
        blocks = f"ceil_div({count}, {threads})"
        with self.kernel(blocks, threads, extra) as code, code.for_each_thread(count) as i:
            yield code, i

    @contextmanager
    def fastest(self) -> Iterator[None]:
        """The kernels within do the same work. The first call times them all, and keeps the fastest."""
        before = set(self._launches)
        yield
        self._rivals = [place for place in self._launches if place not in before]

    def device_source(self) -> str:
        lines = []
        for number, (threads, extra, code) in enumerate(self._kernels):
            declared = [f"{kind} {name}" for name, kind in self._parameters.items()]
            parameters = ", ".join(declared + [f"int64_t {name}" for name in extra])
            head = (
                f'extern "C" __global__ void __launch_bounds__({threads}) {_NAME}_{number}({parameters}) {{'
            )
            lines += [head, *code.lines, "}\n"]
        return "\n".join(lines)

    def host_source(self) -> str:
        lines = list(self.host.lines)
        listed = {
            place: ", ".join([launch, *self._parameters, *extra])
            for place, (launch, extra) in self._launches.items()
        }
        if len(self._rivals) > 1:
            times = ", ".join(f"call.time({listed[place]})" for place in self._rivals)
            choosing = ["static Choice choice", f"if (!choice.is_made()) choice.make({{{times}}})"]
            lines[self._rivals[0]] += ";\n  ".join([*choosing, "const int winner = choice.winner()", ""])
            for number, place in enumerate(self._rivals):
                lines[place] += f"if (winner == {number}) "
        for place, arguments in listed.items():
            lines[place] += f"call.launch({arguments});"
        parameters = "void*, const TVMFFIAny* arguments, int32_t, TVMFFIAny*"
        head = f'extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_{_NAME}({parameters}) {{'
        tail = f'  return call.finish("{_NAME}");\n}}\n'
        return "\n".join([head, "  Call call(arguments);", *self._prologue, *lines, tail])

    def _declare(self, prefix: str, kind: str, value: str) -> str:
        name = f"{prefix}{len(self._parameters)}"
        self._parameters[name] = kind
        self._prologue.append(f"  const auto {name} = {value};")
        return name


class Unit:
    """The routines of a module. Equal ones are compiled once."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def add(self, routine: Routine, label: str) -> str:
        name = f"cuda_{re.sub(r'[^0-9A-Za-z]+', '_', label).strip('_')}_{len(self._names)}"
        return self._names.setdefault((routine.device_source(), routine.host_source()), name)

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    def source(self) -> str:
        device, host = (
            "\n".join(texts[side].replace(_NAME, name) for texts, name in self._names.items())
            for side in (0, 1)
        )
        headers = [
            "scalar.cuh",
            *(h for h, words in _HEADERS.items() if re.search(rf"\b({words})\b", device)),
        ]
        includes = "".join(f"#include <{header}>\n" for header in headers)
        opening, closing = "\nnamespace ttf {\n\n", "\n}  // namespace ttf\n"
        launching = "#include <launch.cuh>\n#include <choice.cuh>\n"
        return f"{includes}{opening}{device}{closing}\n{launching}{opening}{host}{closing}"
