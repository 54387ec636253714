"""A region as native host code: its loops, branches, checks and allocations, and the calls of its kernels."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...symbolic import algebra as ix
from ...symbolic import dtypes
from ...symbolic.algebra import Expr, Index
from ...tir.writer import int64
from ..backend import NativeBackend
from ..calls import Launch, Step
from ..cpu import tir
from ..cpu.code import Register
from ..cpu.tir import Value
from ..ir import control, dims, graph
from ..ir.control import Region
from ..ir.graph import Constant, Effect, Input, Node
from . import memory, packed
from .frame import DATA, OWNER, SLOT_WORDS, HostFunction, Words, offset, pointer
from .memory import memory_of, touched

# For `ttf_step`: what is no kernel, and about what an iteration costs beside its kernels, in cycles.
_NO_KERNEL, _ITERATION_WORK = -1, 64
# The runtime refuses this many bytes. More would not fit its argument.
_TOO_LARGE = 1 << 62


@dataclass(frozen=True)
class Shared:
    """What the functions of a program share."""

    backend: NativeBackend
    weights: memory.Weights
    # Each kernel's place in the manifest.
    numbers: Mapping[str, int]


def write(region: Region, steps: memory.Steps, shared: Shared) -> tirx.PrimFunc:
    """The region takes one object and yields one. `steps` has the launches and effects of each region."""
    writer = _Writer(steps, memory.escaping(region, steps), shared)
    writer.places[memory_of(*region.parameters)] = writer.code.arguments
    writer.region(region, _Results([writer.code.results], []))
    return writer.code.finish(writer.arena.size)


@dataclass(frozen=True)
class _Results:
    """Where a region puts what it yields."""

    slots: Sequence[Words]
    numbers: Sequence[Register]


class _Writer:
    def __init__(self, steps: memory.Steps, escaping: set[Hashable], shared: Shared) -> None:
        self.steps, self.escaping, self.shared = steps, escaping, shared
        self.code, self.arena = HostFunction(), memory.Arena()
        # A slot, an offset in the arena, or a constant.
        self.places: dict[Hashable, Words | int | Constant] = {}
        self.symbols: dict[tirx.Var, Register] = {}
        # For a loop's tensor of fixed size and for its next value: a slot through which they swap blocks.
        self.spares: dict[Hashable, Words] = {}
        self.loop_depth = 0

    # Regions

    def region(self, region: Region, results: _Results, owned: Iterable[Node] = ()) -> None:
        """The region releases each value of its own after its last use. It borrows the rest."""
        *steps, last = self.steps[region]
        assert isinstance(last, control.Yield)
        last_use = {value: step for step in [*steps, last] for value in touched(step)}
        own = dict.fromkeys(map(memory_of, owned))
        self._release([value for value in own if value not in last_use], own)
        for step in steps:
            dying = [value for value in touched(step) if last_use[value] is step]
            self._step(step, own, dying)
            self._release(dying, own)
        self._yield(last, results, own)

    def _step(self, step: Step, own: dict[Hashable, None], dying: Sequence[Hashable]) -> None:
        new = [value for value in touched(step) if value not in self.places]
        if not isinstance(step, Launch):
            self._effect(step)
        elif self._may_take_over(step, own, dying):
            self._take_over(step)
        else:
            self._launch(step)
        self.code.forget_words()
        own.update((value, None) for value in new if value in self.places)

    def _release(self, values: Iterable[Hashable], own: dict[Hashable, None]) -> None:
        for value in values:
            if value in own:
                del own[value]
                place: Any = self.places[value]
                if isinstance(place, int):
                    self.arena.free(place)
                elif value in self.spares:
                    self.code.retire(place, self.spares[value])
                else:
                    self.code.release(place)

    def _yield(self, last: control.Yield, results: _Results, own: dict[Hashable, None]) -> None:
        """A region that is sure to fail yields nothing."""
        for place, value in zip(results.numbers, last.values, strict=False):
            place.set(self._number(value))
        values = [*map(memory_of, last.inputs)]
        for position, (node, slot) in enumerate(zip(last.inputs, results.slots, strict=False)):
            if values[position] in own and values[position] not in values[position + 1 :]:
                self.code.move(self._slot(node), slot)
            else:
                self._share(node, slot)

    def _compound(self, node: control.Compound) -> None:
        results = _Results([*map(self._new_slot, node.results)], [*map(self._symbol, node.symbols)])
        parameters = (x for region in node.regions for x in region.parameters)
        self.places.update((x.var, self._place(y)) for x, y in zip(parameters, node.inputs, strict=True))
        if isinstance(node, control.While):
            return self._while(node, results)
        if not isinstance(node, control.If):
            return self.region(node.regions[0], results)
        with self.code.when(self._is_true(node.condition)):
            self.region(node.regions[0], results)
        with self.code.otherwise():
            self.region(node.regions[1], results)

    def _while(self, node: control.While, results: _Results) -> None:
        """The results hold the state between iterations."""
        code, (body,) = self.code, node.regions
        carried = body.parameters[: len(node.results)]
        going, iteration = code.register(), self._symbol(node.iteration)
        for initial, slot in zip(node.inputs, results.slots, strict=False):
            self._share(initial, slot)
        for value, place in zip(node.start, results.numbers, strict=True):
            place.set(self._number(value))
        going.set(int64(1))
        iteration.set(int64(0))
        spares = self._make_spares(carried, node.inputs, self.steps[body][-1].inputs)
        self.loop_depth += 1
        with code.repeat_while(tirx.NE(going.get(), int64(0))):
            code.step(_NO_KERNEL, int64(_ITERATION_WORK), inline=True)
            for parameter, slot in zip(carried, results.slots, strict=True):
                code.move(slot, self._new_slot(parameter))
            self._define(body.symbols, [place.get() for place in results.numbers])
            self.region(body, _Results(results.slots, [going, *results.numbers]), carried)
            iteration.set(iteration.get() + 1)
        self.loop_depth -= 1
        for spare in spares:
            code.release(spare)

    def _make_spares(
        self, carried: Sequence[Node], first: Sequence[Node], later: Sequence[Node]
    ) -> list[Words]:
        spares = []
        for parameter, before, after in zip(carried, first, later, strict=False):
            is_computed = not isinstance(graph.storage(after), Input | Constant)
            if is_computed and isinstance(after.size, int) and before.size == after.size:
                spares.append(self.code.slot())
                self.spares[memory_of(parameter)] = self.spares[memory_of(after)] = spares[-1]
        return spares

    # Kernels

    def _may_take_over(self, launch: Launch, own: dict[Hashable, None], dying: Sequence[Hashable]) -> bool:
        """Whether it starts a new block as a copy of one that the region is about to release."""
        if not launch.is_copy or memory_of(launch.output) in self.places or self._fits_arena(launch.output):
            return False
        source = memory_of(launch.inputs[0])
        return source in own and source in dying and isinstance(self.places[source], Words)

    def _take_over(self, launch: Launch) -> None:
        """So a cache is updated in place, unless something else refers to it or it has outgrown its block."""
        code, output = self.code, graph.storage(launch.output)
        slot, size = self._new_slot(output), self._number(output.size * dtypes.item_size(output.dtype))
        code.check("ttf_take_over", code.call, slot, self._slot(launch.inputs[0]), size)
        with code.when(tirx.EQ(slot(OWNER), int64(0))):
            code.new_block(slot, size, self.spares.get(memory_of(output)))
            self._launch(launch)

    def _launch(self, launch: Launch) -> None:
        if memory_of(launch.output) not in self.places:
            self._allocate(graph.storage(launch.output))
        if launch.name is None:
            return
        tensors = [*launch.inputs, launch.output]
        self._announce(launch.name, launch.work)
        if launch.symbol is None:
            self._call_packed(launch.name, [*tensors, *launch.scalars])
        else:
            addresses = (pointer(self._address(node)) for node in tensors)
            self.code.check(launch.symbol, *addresses, *map(self._number, launch.scalars))

    def _opaque_kernel(self, kernel: control.OpaqueKernel) -> None:
        given = iter(kernel.inputs)
        arguments = [next(given) if x is None else x for x in kernel.operands]
        for result in kernel.results:
            if kernel.in_place and result is kernel.results[0]:
                self._share(kernel.inputs[-1], self._new_slot(result))
            else:
                self._allocate(result)
                arguments.append(result)
        # Its loops are unknown, so it is taken to be slow for its size.
        self._announce(kernel.name, 64 * ix.total(x.size for x in arguments if isinstance(x, Node)))
        returned = self._call_packed(self.shared.backend.opaque(kernel), arguments)
        self._define(kernel.symbols, [returned] * len(kernel.symbols))

    def _announce(self, kernel: str, work: Index) -> None:
        """The runtime looks at the clock after so much work, and cuts long kernels into chunks."""
        is_hot = self.loop_depth > 0 and isinstance(work, int)
        self.code.step(self.shared.numbers[kernel], self._number(work), inline=is_hot)

    def _call_packed(self, name: str, arguments: Sequence[Node | Index]) -> Value:
        def argument(x: Node | Index) -> packed.Argument:
            if not isinstance(x, Node):
                return packed.number(self._number(x))
            shape = [*map(self._number, x.shape)]
            return packed.tensor(self.code, self._address(x), shape, x.dtype, self.shared.backend.device)

        return packed.call(self.code, name, [*map(argument, arguments)])

    # Other effects

    def _effect(self, effect: Effect) -> None:
        match effect:
            case control.Compound():
                self._compound(effect)
            case control.Assert():
                self.code.require(self._is_true(effect.condition), effect.message)
            case control.Define():
                self._define(effect.symbols, [*map(self._number, effect.values)])
            case control.Read():
                self._read(effect.inputs[0], effect.symbols)
            case control.Box():
                self._box(effect)
            case control.Unbox():
                self._unbox(effect)
            case control.Call():
                self._call(effect)
            case control.OpaqueKernel():
                self._opaque_kernel(effect)

    def _read(self, tensor: Node, symbols: Sequence[Expr]) -> None:
        numbers, kind = self.code.words(len(symbols)), dtypes.to_numpy(tensor.dtype)
        layout = len(symbols), kind.itemsize, int(kind.kind == "i")
        self.code.check("ttf_read", self.code.call, numbers, self._address(tensor), *layout)
        self._define(symbols, numbers.take(len(symbols)))

    def _box(self, box: control.Box) -> None:
        code, record = self.code, self._new_slot(*box.results)
        code.check("ttf_box", code.call, record, len(box.values), len(box.inputs))
        data = Words(code.let(record(DATA)))
        code.set(data, *map(self._number, box.values))
        for position, node in enumerate(box.inputs):
            self._share(node, data.after(len(box.values) + SLOT_WORDS * position))

    def _unbox(self, unbox: control.Unbox) -> None:
        record, count = self._slot(*unbox.inputs), len(unbox.symbols)
        result = self._new_slot(*unbox.results) if unbox.results else 0
        self.code.check("ttf_unbox", self.code.call, result, record, count, unbox.position)
        self._define(unbox.symbols, Words(record(DATA)).take(count))

    def _call(self, call: control.Call) -> None:
        code, given, numbers = self.code, iter(call.inputs), self.code.words(len(call.symbols))
        if call.function in self.shared.numbers:
            self._announce(call.function, _TOO_LARGE)
        results = [*map(self._new_slot, call.results), *([numbers] if call.symbols else [])]
        arguments = [self._slot(next(given)) if x is None else self._number(x) for x in call.operands]
        code.check(f"ttf_{call.function}", code.call, *results, *arguments)
        self._define(call.symbols, numbers.take(len(call.symbols)))

    # Tensors and objects

    def _place(self, node: Node) -> Words | int | Constant:
        value = memory_of(node)
        return value if isinstance(value, Constant) else self.places[value]

    def _slot(self, node: Node) -> Words:
        place = self._place(node)
        assert isinstance(place, Words)
        return place

    def _new_slot(self, node: Node) -> Words:
        slot = self.places[memory_of(node)] = self.code.slot()
        return slot

    def _fits_arena(self, node: Node) -> bool:
        size = node.size * dtypes.item_size(node.dtype)
        is_small = isinstance(size, int) and size <= memory.LARGEST_IN_ARENA
        return is_small and memory_of(node) not in self.escaping

    def _allocate(self, node: Node) -> None:
        size: Any = node.size * dtypes.item_size(node.dtype)
        if self._fits_arena(node):
            self.places[memory_of(node)] = self.arena.allocate(size)
        else:
            self.code.new_block(self._new_slot(node), self._number(size), self.spares.get(memory_of(node)))

    def _share(self, node: Node, target: Words) -> None:
        if isinstance(self._place(node), Constant):
            self.code.set(target, 0, self._address(node))
        else:
            self.code.share(self._slot(node), target)

    def _address(self, node: Node) -> Value:
        place = self._place(node)
        if isinstance(place, Constant):
            weight, start = self.shared.weights.place(place)
            return offset(self.code.weights(weight), start)
        return offset(self.code.arena, place) if isinstance(place, int) else place(DATA)

    # Numbers

    def _symbol(self, symbol: Expr) -> Register:
        if (var := dims.to_tir(symbol)) not in self.symbols:
            self.symbols[var] = self.code.register()
        return self.symbols[var]

    def _define(self, symbols: Sequence[Expr], values: Sequence[Value]) -> None:
        for symbol, value in zip(symbols, values, strict=True):
            self._symbol(symbol).set(value)

    def _number(self, value: Index) -> Value:
        def loaded(var: Any) -> Value:
            return self.symbols[var].get().astype(var.ty.dtype)

        if isinstance(value, int):
            return int64(_TOO_LARGE if value >= 2**63 else int(value))
        callbacks = [(tvm.ir.Var, loaded), (tirx.FloorDiv, self._quotient)]
        return tvm_ffi.structural_map(dims.to_tir(value), callbacks).astype("int64")

    def _quotient(self, division: tirx.FloorDiv) -> Value:
        """TVM would first try to prove the signs, in time that doubles with each level of nesting."""
        a, b, result = (self.code.register() for _ in range(3))
        a.set(division.a.astype("int64"))
        b.set(division.b.astype("int64"))
        result.set(tir.floor_divide(a.get(), b.get(), 1))
        return result.get().astype(division.ty.dtype)

    def _is_true(self, value: Index) -> Value:
        return tirx.NE(self._number(value), int64(0))
