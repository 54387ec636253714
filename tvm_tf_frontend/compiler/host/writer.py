"""A region as native host code: its loops, branches, checks and allocations, and the calls of its kernels."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...symbolic import dtypes
from ...symbolic.algebra import Expr, Index
from ...tir.writer import int64
from ..calls import Launch, Step
from ..cpu import ffi, tir
from ..cpu.code import Register
from ..cpu.function import Function, flat_tensor
from ..ir import control, dims, graph
from ..ir.control import Region
from ..ir.graph import Constant, Effect, Input, Node
from .frame import ALIGNMENT, DATA, EMPTY, OWNER, TAG, Frame, HostFunction, Words, pointer, status_of

# A tensor of at most this many bytes that cannot outlive its region has a place in the frame.
_SMALL = 512
_PACKED_CALLING_CONVENTION = 1


@dataclass(frozen=True)
class Native:
    """A packed function. It takes the region's parameters and then `constants`, and gives what it yields."""

    functions: dict[tvm.ir.GlobalVar, tirx.PrimFunc]
    constants: Sequence[Constant]


def generate(
    name: str, region: Region, steps: Mapping[Region, Sequence[Step]], kernels: Mapping[str, Function]
) -> Native:
    """`steps` has the launches and effects of each region, in order."""
    used = (graph.storage(node) for each in steps.values() for step in each for node in step.inputs)
    constants = [*dict.fromkeys(node for node in used if isinstance(node, Constant))]
    host, body = _Host(steps, kernels), tvm.ir.GlobalVar(f"{name}_body")
    host.write(region, constants)

    entry = HostFunction("itself", "arguments", "count", "result")
    _, arguments, _, result = entry.parameters
    with host.frame.opened_in(entry) as frame:
        status = entry.let(status_of(body, frame, arguments, result))
    entry.check(status)
    attributes = {"global_symbol": f"__tvm_ffi_{name}", "calling_conv": _PACKED_CALLING_CONVENTION}
    functions = {tvm.ir.GlobalVar(f"__tvm_ffi_{name}"): entry.finish().with_attr(attributes)}
    return Native({body: host.code.finish(), **functions}, constants)


def kernel_name(kernel: control.OpaqueKernel) -> str:
    """Under which the library must have it."""
    return f"native_{kernel.name}"


def _memory(node: Node) -> Hashable:
    """The same for all nodes that share their elements."""
    node = graph.storage(node)
    return node.var if isinstance(node, Input) else node


def _touched(step: Step) -> list[Hashable]:
    written = [step.output] if isinstance(step, Launch) else step.results
    return [*map(_memory, [*step.inputs, *written])]


def _needs_slots(step: Step) -> bool:
    """Whether the step may keep a reference to an input."""
    is_update = isinstance(step, control.OpaqueKernel) and step.in_place
    return is_update or isinstance(step, control.Compound | control.Yield | control.Box)


@dataclass(frozen=True)
class _Results:
    """Where a region puts what it yields."""

    slots: Sequence[Words]
    numbers: Sequence[Register]


class _Host:
    def __init__(self, steps: Mapping[Region, Sequence[Step]], kernels: Mapping[str, Function]) -> None:
        self.steps, self.kernels = steps, kernels
        self.code = HostFunction("frame", "arguments", "result")
        self.frame = Frame(self.code, self.code.parameters[0])
        self.ffi = ffi.Ffi(self.frame)
        self.slots: dict[Hashable, Words] = {}
        # The addresses of the tensors that lie in the frame, and so have no slot.
        self.in_frame: dict[Hashable, tir.Value] = {}
        self.symbols: dict[tirx.Var, Register] = {}

    def write(self, region: Region, constants: Sequence[Constant]) -> None:
        arguments, result = map(Words, self.code.parameters[1:])
        borrowed, yielded = self.frame.words(3), self.frame.slot()
        for position, node in enumerate([*region.parameters, *constants]):
            self.code.set(borrowed, arguments(2 * position), arguments(2 * position + 1))
            self.frame.share(borrowed, self._new_slot(node))
        for constant in constants:
            self.ffi.unbox_tensor(self._slot(constant))
        self._region(region, _Results([yielded], []))
        self.code.set(result, yielded(TAG), yielded(OWNER))
        self.code.set(yielded, EMPTY)

    # Regions

    def _region(self, region: Region, results: _Results, owned: Iterable[Node] = ()) -> None:
        """The region releases each value of its own after its last use. It borrows the rest."""
        *steps, last = self.steps[region]
        assert isinstance(last, control.Yield)
        last_use = {memory: step for step in [*steps, last] for memory in _touched(step)}
        lenders = (step for step in [*steps, last] if _needs_slots(step))
        escaping = {_memory(node) for step in lenders for node in step.inputs}
        own = dict.fromkeys(map(_memory, owned))
        self._release([memory for memory in own if memory not in last_use], own)
        for step in steps:
            new = [memory for memory in _touched(step) if memory not in self.slots]
            if isinstance(step, Launch):
                self._launch(step, escaping)
            else:
                self._effect(step, escaping)
            own.update((memory, None) for memory in new if memory in self.slots)
            self._release([memory for memory in _touched(step) if last_use[memory] is step], own)
        self._yield(last, results, own)

    def _release(self, memories: Iterable[Hashable], own: dict[Hashable, None]) -> None:
        for memory in memories:
            if memory in own:
                del own[memory]
                self.frame.release(self.slots[memory])

    def _yield(self, last: control.Yield, results: _Results, own: dict[Hashable, None]) -> None:
        """A region that is sure to fail yields nothing."""
        for place, value in zip(results.numbers, last.values, strict=False):
            place.set(self._number(value))
        memories = [*map(_memory, last.inputs)]
        for position, (memory, slot) in enumerate(zip(memories, results.slots, strict=False), 1):
            is_spare = memory in own and memory not in memories[position:]
            (self.frame.move if is_spare else self.frame.share)(self.slots[memory], slot)

    def _compound(self, node: control.Compound) -> None:
        operands = iter(node.inputs)
        results = _Results([*map(self._new_slot, node.results)], [*map(self._symbol, node.symbols)])
        if isinstance(node, control.While):
            return self._while(node, results)
        for region in node.regions:
            self.slots.update((x.var, self._slot(next(operands))) for x in region.parameters)
        if not isinstance(node, control.If):
            return self._region(node.regions[0], results)
        with self.code.when(tirx.NE(self._number(node.condition), int64(0))):
            self._region(node.regions[0], results)
        with self.code.otherwise():
            self._region(node.regions[1], results)

    def _while(self, node: control.While, results: _Results) -> None:
        """The results hold the state between iterations."""
        code, (body,), count = self.code, node.regions, len(node.results)
        carried, going, iteration = body.parameters[:count], code.register(), self._symbol(node.iteration)
        invariants = zip(body.parameters[count:], node.inputs[count:], strict=True)
        self.slots.update((inner.var, self._slot(outer)) for inner, outer in invariants)
        for initial, slot in zip(node.inputs, results.slots, strict=False):
            self.frame.share(self._slot(initial), slot)
        for value, place in zip(node.start, results.numbers, strict=True):
            place.set(self._number(value))
        going.set(int64(1))
        iteration.set(int64(0))
        with code.repeat_while(tirx.NE(going.get(), int64(0))):
            for parameter, slot in zip(carried, results.slots, strict=True):
                self.frame.move(slot, self._new_slot(parameter))
            self._define(body.symbols, [place.get() for place in results.numbers])
            self._region(body, _Results(results.slots, [going, *results.numbers]), carried)
            iteration.set(iteration.get() + 1)

    # Steps

    def _launch(self, launch: Launch, escaping: set[Hashable]) -> None:
        if (memory := _memory(launch.output)) not in self.slots and memory not in self.in_frame:
            self._allocate(graph.storage(launch.output), escaping)
        if launch.name is None:
            return
        let, kernel = self.code.let, self.kernels[launch.name]
        tensors = zip([*launch.inputs, launch.output], kernel.dtypes, strict=True)
        pointers = [let(pointer(self._address(node), tir.memory_type(dtype))) for node, dtype in tensors]
        call = kernel.call(pointers, [let(self._number(scalar)) for scalar in launch.scalars])
        # TVM tells LLVM that no two buffers overlap, which holds only within a kernel. This scope becomes a
        # function that is never inlined.
        self.code.add(tirx.AttrStmt(0, "compute_scope", tvm.ir.StringImm(f"{launch.name}_call"), call))

    def _effect(self, effect: Effect, escaping: set[Hashable]) -> None:
        match effect:
            case control.Compound():
                self._compound(effect)
            case control.Assert():
                self.code.require(tirx.NE(self._number(effect.condition), int64(0)), effect.message)
            case control.Define():
                self._define(effect.symbols, [*map(self._number, effect.values)])
            case control.Read():
                self._define(effect.symbols, self._elements(effect.inputs[0], len(effect.symbols)))
            case control.Box():
                self._box(effect)
            case control.Unbox():
                self._unbox(effect)
            case control.Call():
                objects = (ffi.held_in(self._slot(node)) for node in effect.inputs)
                self.ffi.call(
                    effect.function, self._arguments(effect, objects), self._new_slot(*effect.results)
                )
            case control.OpaqueKernel():
                self._opaque_kernel(effect, escaping)

    def _box(self, effect: control.Box) -> None:
        result = self._new_slot(*effect.results)
        self.code.set(result, ffi.NONE, 0)
        for tensor in effect.inputs:
            self.ffi.box(self._slot(tensor), self._shape(tensor), tensor.dtype, self._bytes(tensor), result)

    def _unbox(self, effect: control.Unbox) -> None:
        boxed = self._slot(*effect.inputs)
        if effect.kind == "tensor":
            self.frame.share(boxed, tensor := self._new_slot(*effect.results))
            numbers = self.ffi.unbox_tensor(tensor)
        else:
            numbers = self.ffi.unbox_shape(boxed) if effect.kind == "shape" else boxed.after(OWNER)
        self._define(effect.symbols, numbers.take(len(effect.symbols)))

    def _opaque_kernel(self, kernel: control.OpaqueKernel, escaping: set[Hashable]) -> None:
        def describe(node: Node) -> ffi.Argument:
            return self.ffi.describe(self._address(node), self._shape(node), node.dtype)

        arguments = self._arguments(kernel, map(describe, kernel.inputs))
        for result in kernel.results:
            if kernel.in_place:
                self.frame.share(self._slot(kernel.inputs[-1]), self._new_slot(result))
            else:
                self._allocate(result, escaping)
                arguments.append(describe(result))
        returned = self.ffi.call_kernel(kernel_name(kernel), arguments)
        self._define(kernel.symbols, [returned] * len(kernel.symbols))

    def _arguments(
        self, call: control.Call | control.OpaqueKernel, inputs: Iterable[ffi.Argument]
    ) -> list[ffi.Argument]:
        given = iter(inputs)
        return [next(given) if x is None else (ffi.INT, self._number(x)) for x in call.operands]

    # Tensors

    def _slot(self, node: Node) -> Words:
        return self.slots[_memory(node)]

    def _new_slot(self, node: Node) -> Words:
        slot = self.slots[_memory(node)] = self.frame.slot()
        return slot

    def _allocate(self, node: Node, escaping: set[Hashable]) -> None:
        size = node.size * dtypes.item_size(node.dtype)
        if isinstance(size, int) and size <= _SMALL and _memory(node) not in escaping:
            self.in_frame[_memory(node)] = self.frame.words(size // 8 + 1, ALIGNMENT // 8).address
        else:
            self.frame.allocate(self._new_slot(node), self._number(size))

    def _address(self, node: Node) -> tir.Value:
        return self.in_frame[memory] if (memory := _memory(node)) in self.in_frame else self._slot(node)(DATA)

    def _shape(self, node: Node) -> list[tir.Value]:
        return [*map(self._number, node.shape)]

    def _bytes(self, node: Node) -> tir.Value:
        return self._number(node.size * dtypes.item_size(node.dtype))

    def _elements(self, node: Node, count: int) -> list[tir.Value]:
        tensor = flat_tensor(node.dtype)
        data = self.code.let(pointer(self._address(node), tir.memory_type(node.dtype)))
        self.code.add(tirx.DeclBuffer(tensor, data=data))
        return [tirx.Cast("int64", tirx.BufferLoad(tensor, [int64(k)])) for k in range(count)]

    # Numbers

    def _symbol(self, symbol: Expr) -> Register:
        if (var := dims.to_tir(symbol)) not in self.symbols:
            self.symbols[var] = self.code.register()
        return self.symbols[var]

    def _define(self, symbols: Sequence[Expr], values: Sequence[tir.Value]) -> None:
        for symbol, value in zip(symbols, values, strict=True):
            self._symbol(symbol).set(value)

    def _number(self, value: Index) -> tir.Value:
        def loaded(var: Any) -> tir.Value:
            return self.symbols[var].get().astype(var.ty.dtype)

        return tvm_ffi.structural_map(dims.to_tir(value), (tvm.ir.Var, loaded)).astype("int64")
