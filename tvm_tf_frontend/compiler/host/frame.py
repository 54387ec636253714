"""A function of host code, and its frame. runtime/c/runtime.h declares what it calls.

A frame is 64-bit words. From its base upward lie *slots*, and below it the arguments of the present call. A
slot holds an owner and the address of a tensor's elements or of an object's data. Nothing else holds a
reference, so after a failure the runtime only has to release every slot.

Addresses are int64s, and words are read as those of a struct. TVM tells LLVM that no two buffers overlap, so
buffers would not do.
"""

from typing import Any, NamedTuple

import tvm
from tvm import tirx

from ...tir.writer import Writer, buffer, int64
from ..cpu import tir
from ..cpu.code import ON_STACK, Register
from ..cpu.tir import Value

OWNER, DATA, SLOT_WORDS = range(3)
_REFERENCES = 0  # in an Object
_INT64_ARRAY_ELEMENT = tirx.IntImm("int32", 17)  # TVM's kInt64ArrayElem
_OK = tirx.IntImm("int32", 0)
_FAIL = tirx.Evaluate(tirx.tvm_throw_last_error())


class Words(NamedTuple):
    """Words in memory, from the `first` after an address."""

    base: Value
    first: int = 0

    def __call__(self, position: int = 0) -> Value:
        return tir.call("tirx.tvm_struct_get", "int64", *self.place(position))

    def take(self, count: int) -> list[Value]:
        return [self(position) for position in range(count)]

    def place(self, position: int) -> list[Value]:
        return [pointer(self.base), tirx.IntImm("int32", self.first + position), _INT64_ARRAY_ELEMENT]

    def after(self, count: int) -> "Words":
        return Words(self.base, self.first + count)

    @property
    def address(self) -> Value:
        return offset(self.base, 8 * self.first)


def pointer(address: Value) -> Value:
    return tir.call("tirx.reinterpret", "handle", int64(address))


def offset(address: Value, size: int) -> Value:
    return tirx.Add(address, int64(size)) if size else address


class HostFunction(Writer):
    """It has the parameters of `ttf_program`, and returns 0, or else -1 with the call's error set."""

    def __init__(self) -> None:
        super().__init__()
        names = ("call", "signature", "weights", "arguments", "results")
        self.parameters = [tirx.Var(name, "int64") for name in names]
        self.call, self.signature = self.parameters[:2]
        self.weights, self.arguments, self.results = map(Words, self.parameters[2:])
        self.arena, self._frame = tirx.Var("arena", "int64"), tirx.Var("frame", "int64")
        self._declarations: list[tirx.Stmt] = []
        self._slots = self._words = self._most_words = 0

    def register(self) -> Register:
        """An int64 variable that the whole function can see."""
        cell = buffer([1], "int64", "register")
        self._declarations.append(tirx.AllocBuffer(cell, annotations=ON_STACK))
        return Register(self, cell, int64(0), "int64", 1)

    def slot(self) -> Words:
        self._slots += 1
        return Words(self._frame, SLOT_WORDS * (self._slots - 1))

    def words(self, count: int) -> Words:
        """They last until `forget_words`."""
        self._words += count
        self._most_words = max(self._most_words, self._words)
        return Words(self._frame, -self._words)

    def forget_words(self) -> None:
        self._words = 0

    def set(self, words: Words, *values: Any) -> None:
        for position, value in enumerate(values):
            arguments = [*words.place(position), int64(value)]
            self.add(tirx.Evaluate(tir.call("tirx.tvm_struct_set", "int32", *arguments)))

    def check(self, name: str, *arguments: Any) -> None:
        """Call a C function, and return if it fails."""
        self.fail_unless_ok(call_c("int32", name, *arguments))

    def fail_unless_ok(self, status: Value) -> None:
        with self.when(tirx.NE(status, _OK)):
            self._fail()

    def require(self, condition: Value, message: str) -> None:
        with self.when(tirx.Not(condition)):
            self._run("ttf_raise", self.call, tvm.ir.StringImm(message))
            self._fail()

    def step(self, kernel: int, work: Value, *, inline: bool) -> None:
        """Announce work. Inline, it is a subtraction for as long as the call's fuel lasts."""
        fuel = Words(self.call)
        if not inline:
            return self.check("ttf_step", self.call, kernel, work)
        with self.when(tirx.LT(work, fuel())):
            self.set(fuel, fuel() - work)
        with self.otherwise():
            self.check("ttf_step", self.call, kernel, work)

    def new_block(self, slot: Words, size: Value, spare: Words | None = None) -> None:
        """`spare` is empty, or has a block of this size."""
        if spare is None:
            return self.check("ttf_allocate", self.call, slot, size)
        with self.when(tirx.NE(spare(OWNER), int64(0))):
            self.move(spare, slot)
        with self.otherwise():
            self.new_block(slot, size)

    def retire(self, slot: Words, spare: Words) -> None:
        """Release a slot, but keep its block as the spare if nothing else refers to it."""
        with self.when(tirx.And(tirx.NE(slot(OWNER), int64(0)), tirx.EQ(spare(OWNER), int64(0)))):  # noqa: SIM117
            with self.when(tirx.EQ(Words(slot(OWNER))(_REFERENCES), int64(1))):
                self.move(slot, spare)
        with self.when(tirx.NE(slot(OWNER), int64(0))):
            self.release(slot)

    def release(self, slot: Words) -> None:
        self._run("ttf_release", self.call, slot)

    def move(self, source: Words, target: Words) -> None:
        """The target must be empty, and the source then is."""
        self.set(target, *source.take(SLOT_WORDS))
        self.set(source, 0)

    def share(self, source: Words, target: Words) -> None:
        """The target must be empty, and gets a reference of its own."""
        self._run("ttf_share", target, source)

    def finish(self, arena_bytes: int) -> tirx.PrimFunc:
        body = self.end()
        self.begin()
        self._reserve(self._frame, "ttf_frame", self._most_words, self._slots)
        if arena_bytes:
            self._reserve(self.arena, "ttf_arena", arena_bytes)
        prologue = self.end()
        statements = [*self._declarations, *prologue.seq, body, tirx.Return(_OK)]
        return tirx.PrimFunc(self.parameters, tirx.SeqStmt(statements), tvm.ir.PrimType("int32"))

    def _reserve(self, address: tirx.Var, name: str, *sizes: int) -> None:
        self.add(tirx.Bind(address, call_c("int64", name, self.call, *sizes)))
        with self.when(tirx.EQ(address, int64(0))):
            self._fail()

    def _run(self, name: str, *arguments: Any) -> None:
        self.add(tirx.Evaluate(call_c("int32", name, *arguments)))

    def _fail(self) -> None:
        self.add(_FAIL)


def call_c(returns: str, name: str, *arguments: Any) -> Value:
    """Words are passed by their address."""
    given = (x.address if isinstance(x, Words) else int64(x) for x in arguments)
    return tir.call("tirx.call_extern", returns, tvm.ir.StringImm(name), *given)
