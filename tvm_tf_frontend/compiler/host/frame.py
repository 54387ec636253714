"""The memory of host code: a frame of 64-bit words, and the heap that its tensors live on.

A frame's words, counted from its base:

    below 0     arguments of calls, and tensors that are small and stay in their region
    0 to 63     for each power of two, the first of a chain of free blocks of that size
    from 64     slots

A *slot* holds a tensor or an object, and one reference to it. Its first two words are a TVMFFIAny, or `BLOCK`
and a block of the heap; the third points to a tensor's elements. Since nothing else holds a reference, a
failure anywhere is cleaned up by releasing every slot.

Addresses are int64s, and words are read as those of a struct. TVM tells LLVM that no two buffers overlap, so
buffers would not do.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import tvm
from tvm import tirx

from ...tir.writer import Writer, buffer, int64
from ..cpu.code import ON_STACK, Register
from ..cpu.tir import Value

TAG, OWNER, DATA = range(3)
# Tags. Those from `FIRST_OBJECT` on are TVM's objects, which count their own references.
EMPTY, BLOCK, FIRST_OBJECT = 0, -2, 64
ALIGNMENT = 64

_FIRST_SLOT, _SLOT_WORDS = 64, 3
# A block's header, which takes `ALIGNMENT` bytes.
_REFERENCES, _SIZE_CLASS, _NEXT = range(3)
# A free block of this size class or more goes back to the system when a larger one is needed.
_LARGE_CLASS = 18
_INT64_ARRAY_ELEMENT = tirx.IntImm("int32", 17)  # TVM's kInt64ArrayElem

ALLOCATE, RELEASE, DRAIN = map(tvm.ir.GlobalVar, ("heap_allocate", "heap_release", "heap_drain"))


class Words(NamedTuple):
    """Words in memory, from the `first` after an address."""

    base: Value
    first: int = 0

    def __call__(self, position: int = 0) -> Value:
        return tvm.ir.Call("tirx.tvm_struct_get", self.place(position), ret_ty="int64")

    def take(self, count: int) -> list[Value]:
        return [self(position) for position in range(count)]

    def place(self, position: int) -> list[Value]:
        return [pointer(self.base), tirx.IntImm("int32", self.first + position), _INT64_ARRAY_ELEMENT]

    def after(self, count: int) -> "Words":
        return Words(self.base, self.first + count)

    @property
    def address(self) -> Value:
        return self.base + int64(8 * self.first)


def pointer(address: Value, dtype: str = "int8") -> Value:
    kind = tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global")
    return tvm.ir.Call("tirx.reinterpret", [int64(address)], ret_ty=kind)


class HostFunction(Writer):
    """A function of int64s. Like a kernel, it returns 0, or else -1 with TVM's error set."""

    def __init__(self, *names: str) -> None:
        super().__init__()
        self.parameters = [tirx.Var(name, "int64") for name in names]
        self._declarations: list[tirx.Stmt] = []

    def register(self) -> Register:
        """An int64 variable that the whole function can see."""
        cell = buffer([1], "int64", "register")
        self._declarations.append(tirx.AllocBuffer(cell, annotations=ON_STACK))
        return Register(self, cell, int64(0), "int64", 1)

    def set(self, words: Words, *values: Any) -> None:
        for position, value in enumerate(values):
            arguments = [*words.place(position), int64(value)]
            self.add(tirx.Evaluate(tvm.ir.Call("tirx.tvm_struct_set", arguments, ret_ty="int32")))

    def call_c(self, name: str, *arguments: Value) -> None:
        self.add(tirx.Evaluate(tirx.call_extern("int32", name, *arguments)))

    def call(self, function: tvm.ir.GlobalVar, *arguments: Any) -> None:
        self.add(tirx.Evaluate(status_of(function, *arguments)))

    def check(self, status: Value) -> None:
        with self.when(tirx.NE(status, tirx.IntImm("int32", 0))):
            self.add(tirx.Evaluate(tirx.tvm_throw_last_error()))

    def require(self, condition: Value, message: str) -> None:
        with self.when(tirx.Not(condition)):
            self.call_c("TVMFFIErrorSetRaisedFromCStr", *map(tvm.ir.StringImm, ("RuntimeError", message)))
            self.add(tirx.Evaluate(tirx.tvm_throw_last_error()))

    def malloc(self, size: Value) -> Value:
        address = self.let(tirx.call_extern("int64", "aligned_alloc", int64(ALIGNMENT), int64(size)))
        self.require(tirx.NE(address, int64(0)), "out of memory")
        return address

    def finish(self) -> tirx.PrimFunc:
        self.add(tirx.Return(tirx.IntImm("int32", 0)))
        return tirx.PrimFunc(
            self.parameters, tirx.SeqStmt([*self._declarations, self.end()]), tvm.ir.PrimType("int32")
        )


def status_of(function: tvm.ir.GlobalVar, *arguments: Any) -> Value:
    return tvm.ir.Call(function, [*map(int64, arguments)], ret_ty="int32")


class Frame:
    """Lays out the frame of a function while that is written, and manages what its slots refer to."""

    def __init__(self, code: HostFunction, base: Value) -> None:
        self.code, self.base = code, base
        self._below, self._above = 0, _FIRST_SLOT

    def words(self, count: int, alignment: int = 1) -> Words:
        self._below = -(-(self._below + count) // alignment) * alignment
        return Words(self.base, -self._below)

    def slot(self) -> Words:
        self._above += _SLOT_WORDS
        return Words(self.base, self._above - _SLOT_WORDS)

    def allocate(self, slot: Words, size: Value) -> None:
        self.code.check(status_of(ALLOCATE, self.base, slot.address, size))

    def release(self, slot: Words) -> None:
        self.code.call(RELEASE, self.base, slot.address)

    def move(self, source: Words, target: Words) -> None:
        """The target must be empty, and the source then is."""
        self.code.set(target, *source.take(_SLOT_WORDS))
        self.code.set(source, EMPTY)

    def share(self, source: Words, target: Words) -> None:
        """The target must be empty, and gets a reference of its own."""
        code = self.code
        code.set(target, *source.take(_SLOT_WORDS))
        with code.when(tirx.EQ(source(TAG), int64(BLOCK))):
            block = Words(source(OWNER), _REFERENCES)
            code.set(block, block() + 1)
        with code.when(source(TAG) >= FIRST_OBJECT):
            code.call_c("TVMFFIObjectIncRef", pointer(source(OWNER)))

    @contextmanager
    def opened_in(self, caller: HostFunction) -> Iterator[Value]:
        """The base of a new frame, for the caller to call this function with. It is freed afterwards."""
        below, above = (-(-8 * count // ALIGNMENT) * ALIGNMENT for count in (self._below, self._above))
        memory = caller.malloc(below + above)
        caller.call_c("memset", pointer(memory), tirx.IntImm("int32", 0), int64(below + above))
        base = caller.let(memory + below)
        yield base
        with caller.loop((self._above - _FIRST_SLOT) // _SLOT_WORDS) as slot:
            caller.call(RELEASE, base, base + 8 * (_FIRST_SLOT + _SLOT_WORDS * slot))
        caller.call(DRAIN, base, 0, _FIRST_SLOT)
        caller.call_c("free", pointer(memory))


def heap_functions() -> dict[tvm.ir.GlobalVar, tirx.PrimFunc]:
    return {ALLOCATE: _allocate(), RELEASE: _release(), DRAIN: _drain()}


def _allocate() -> tirx.PrimFunc:
    """A block's size is a power of two. The pages that no tensor reaches cost no memory."""
    code = HostFunction("frame", "slot", "size")
    frame, slot, size = code.parameters
    size_class = code.let(64 - tirx.Cast("int64", tirx.clz(size + (ALIGNMENT - 1))))
    free = Words(frame + 8 * size_class)
    with code.when(tirx.EQ(free(), int64(0))):
        # A value that grows would otherwise leave a block of every smaller size behind.
        code.call(DRAIN, frame, _LARGE_CLASS, size_class)
        new = code.malloc(int64(1) << size_class)
        code.set(Words(new, _SIZE_CLASS), size_class, 0)
        code.set(free, new)
    block = code.let(free())
    code.set(free, Words(block)(_NEXT))
    code.set(Words(block, _REFERENCES), 1)
    code.set(Words(slot), BLOCK, block, block + ALIGNMENT)
    return code.finish()


def _release() -> tirx.PrimFunc:
    code = HostFunction("frame", "slot")
    frame, slot = code.parameters[0], Words(code.parameters[1])
    with code.when(tirx.EQ(slot(TAG), int64(BLOCK))):
        block = Words(code.let(slot(OWNER)))
        code.set(block.after(_REFERENCES), block(_REFERENCES) - 1)
        with code.when(tirx.EQ(block(_REFERENCES), int64(0))):
            free = Words(frame + 8 * block(_SIZE_CLASS))
            code.set(block.after(_NEXT), free())
            code.set(free, block.base)
    with code.when(slot(TAG) >= FIRST_OBJECT):
        code.call_c("TVMFFIObjectDecRef", pointer(slot(OWNER)))
    code.set(slot, EMPTY)
    return code.finish()


def _drain() -> tirx.PrimFunc:
    """Gives the free blocks of some size classes back to the system."""
    code = HostFunction("frame", "first", "beyond")
    frame, first, beyond = code.parameters
    with code.loop(beyond - first) as step:
        free = Words(frame + 8 * (first + step))
        with code.repeat_while(tirx.NE(free(), int64(0))):
            block = code.let(free())
            code.set(free, Words(block)(_NEXT))
            code.call_c("free", pointer(block))
    return code.finish()
