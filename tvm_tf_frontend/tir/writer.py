"""A statement writer: Python's `with` blocks become TIR's loops and branches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import s_tir, tirx

Index = Any  # an int, or an int64 expression

# On the CPU, TVM otherwise takes a buffer of any scope but "global" from its heap.
_ON_STACK = {"disable_lower_builtin": tirx.IntImm("bool", 1)}


def int64(value: Index) -> tirx.Expr:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def buffer(shape: Sequence[Index], dtype: str, name: str, scope: str = "global") -> tirx.Buffer:
    return tirx.decl_buffer([int64(dim) for dim in shape], dtype, name, scope=scope, layout=None)


def allocation(allocated: tirx.Buffer) -> tirx.Stmt:
    return tirx.AllocBuffer(allocated, annotations=None if allocated.scope() == "global" else _ON_STACK)


def block(name: str, body: tirx.Stmt) -> tirx.Stmt:
    """A block with no axes. TVM's Relax passes insist on one around a kernel's body."""
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], name, body))


class Writer:
    def __init__(self, scope: str = "global") -> None:
        """`scope` is that of the buffers it allocates. A GPU's thread can have only "local" ones."""
        self.scope = scope
        self._open: list[list[tirx.Stmt]] = [[]]

    def add(self, statement: tirx.Stmt) -> None:
        self._open[-1].append(statement)

    def let(self, value: tirx.Expr, name: str = "t") -> tirx.Var:
        var = tirx.Var(name, value.ty)
        self.add(tirx.Bind(var, value))
        return var

    def allocate(self, size: Index, dtype: str, name: str = "local") -> tirx.Buffer:
        allocated = buffer([size], dtype, name, self.scope)
        self.add(allocation(allocated))
        return allocated

    def store(self, target: tirx.Buffer, indices: Sequence[Index], value: tirx.Expr) -> None:
        self.add(tirx.BufferStore(target, value, [int64(index) for index in indices]))

    @contextmanager
    def loop(
        self,
        extent: Index,
        kind: tirx.ForKind = tirx.ForKind.SERIAL,
        annotations: Mapping[str, Any] | None = None,
    ) -> Iterator[tirx.Var]:
        var = tirx.Var("i", "int64")
        self.begin()
        yield var
        body = self.end()
        self.add(tirx.For(var, int64(0), int64(extent), kind, body, annotations=annotations))

    @contextmanager
    def repeat_while(self, condition: tirx.Expr) -> Iterator[None]:
        self.begin()
        yield
        body = self.end()
        self.add(tirx.While(condition, body))

    @contextmanager
    def when(self, condition: tirx.Expr) -> Iterator[None]:
        self.begin()
        yield
        body = self.end()
        self.add(tirx.IfThenElse(condition, body, None))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The else of the `when` just closed."""
        branch = self._open[-1].pop()
        self.begin()
        yield
        body = self.end()
        self.add(tirx.IfThenElse(branch.condition, branch.then_case, body))

    def begin(self) -> None:
        self._open.append([])

    def end(self, first: Sequence[tirx.Stmt] = ()) -> tirx.Stmt:
        """Close the innermost list of statements; the last call returns the whole body."""
        statements = [*first, *self._open.pop()] or [tirx.Evaluate(0)]
        return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)
