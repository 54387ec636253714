"""From kernels and bindings back to Relax."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from ...runtime import arrays
from ...runtime.vm import tensors
from ..calls import Launch, Step
from ..ir import dims, graph
from ..ir.graph import Binding, Constant, Input, Node

_NOTHING = tvm.ir.TupleType([])


def write(steps: Sequence[Step], result: Any, ty: Any) -> relax.SeqExpr:
    writer = _Writer()
    for step in steps:
        if isinstance(step, Launch):
            writer.launch(step)
        else:
            assert isinstance(step, Binding)
            writer.keep(step)
    sequence = relax.SeqExpr([relax.BindingBlock(writer.bindings)], result)
    relax.expr._update_type(sequence, ty)
    return sequence


class _Writer:
    def __init__(self) -> None:
        self.bindings: list[relax.Binding] = []
        self.tensors: dict[Node, Any] = {}
        self.restored: set[Any] = set()

    def launch(self, launch: Launch) -> None:
        output = graph.storage(launch.output)
        if output not in self.tensors and not isinstance(output, Input | Constant):
            shape = relax.ShapeExpr([dims.to_tir(size) for size in output.shape])
            call = relax.op.builtin.alloc_tensor(shape, output.dtype, 0)
            self.tensors[output] = self._bind(
                "tensor", call.op, call.args, relax.TensorType(shape, output.dtype)
            )
        if launch.name is None:
            return
        arguments = [*map(self._tensor, [*launch.inputs, output]), *map(dims.to_tir, launch.scalars)]
        self._bind("_", relax.ExternFunc(launch.name), arguments, _NOTHING, [_NOTHING])

    def keep(self, opaque: Binding) -> None:
        for var, node in zip(opaque.variables, opaque.inputs, strict=True):
            if var not in self.restored and not (isinstance(node, Input) and node.var.same_as(var)):
                self.restored.add(var)
                value = self._tensor(node)
                if not tvm_ffi.structural_equal(value.ty, var.ty):
                    # The memory planner knows that this is a view. It is given a ShapeExpr, so 0 means 0.
                    shape = (
                        relax.ShapeExpr([*map(dims.to_tir, node.shape)])
                        if var.ty.shape is None
                        else var.ty.shape
                    )
                    value = tvm.ir.Call("relax.reshape", [value, shape], ret_ty=var.ty)
                self.bindings.append(relax.VarBinding(var, value))
        if opaque.binding is not None:
            self.bindings.append(opaque.binding)

    def _tensor(self, node: Node) -> Any:
        node = graph.storage(node)
        if isinstance(node, Constant):
            return _constant(node)
        return node.var if isinstance(node, Input) else self.tensors[node]

    def _bind(self, name: str, op: Any, arguments: Any, ty: Any, ty_args: Any = None) -> relax.Var:
        var = relax.Var(name, ty)
        self.bindings.append(relax.VarBinding(var, tvm.ir.Call(op, arguments, ty_args=ty_args, ret_ty=ty)))
        return var


def _constant(node: Constant) -> relax.Expr:
    if node.source is None:
        node.source = relax.const(_to_tvm(node.value(), node.dtype))
    return node.source


def _to_tvm(array: np.ndarray, dtype: str) -> tvm.runtime.Tensor:
    if array.nbytes < arrays.LARGE:
        return tvm.runtime.empty(array.shape, dtype).copyfrom(array)
    return tensors.as_tensor(arrays.aligned_copy(array))
