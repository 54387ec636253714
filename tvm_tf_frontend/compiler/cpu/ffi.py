"""Host code's side of TVM's C interface: packed calls, and tensors and shapes as TVM's objects."""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...tir.writer import int64
from ..host.frame import DATA, EMPTY, OWNER, TAG, Frame, Words, pointer
from .tir import Value

# A TVMFFIAny: a type index and a payload.
Argument = tuple[Any, Any]
NONE, INT, _DTYPE, _DEVICE, _DLTENSOR, _FUNCTION, _TENSOR = 0, 1, 5, 6, 7, 68, 70
_CPU = 1  # as a DLDevice
# In words: an object's header, and the fields of a DLTensor.
_HEADER = 3
_ELEMENTS, _SHAPE, _BYTE_OFFSET, _DLTENSOR_WORDS = 0, 3, 5, 6


def held_in(slot: Words) -> Argument:
    return slot(TAG), slot(OWNER)


class Ffi:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.code = frame, frame.code
        self._functions: dict[str, Words] = {}

    def call(self, name: str, arguments: Sequence[Argument], result: Words) -> None:
        """Call a global function. `result` is an empty slot."""
        function = self._function(name)
        packed = self._pack(arguments, result)
        self.code.check(tirx.call_extern("int32", "TVMFFIFunctionCall", pointer(function(OWNER)), *packed))

    def call_kernel(self, name: str, arguments: Sequence[Argument]) -> Value:
        """Call a packed function of this library, and give the integer that it returns, if any."""
        result = self.frame.words(2)
        packed = self._pack(arguments, result)
        self.code.check(tirx.call_extern("int32", f"__tvm_ffi_{name}", pointer(0), *packed))
        return result(OWNER)

    def describe(self, elements: Value, shape: Sequence[Value], dtype: str) -> Argument:
        """A tensor as a kernel's argument."""
        dims, tensor = self.frame.words(len(shape)), self.frame.words(_DLTENSOR_WORDS)
        self.code.set(dims, *shape)
        self.code.set(tensor, elements, _CPU, len(shape) | _encoded(dtype) << 32, dims.address, 0, 0)
        return _DLTENSOR, tensor.address

    def box(self, slot: Words, shape: Sequence[Value], dtype: str, size: Value, result: Words) -> None:
        """A tensor of `size` bytes as an object: a view, if TVM owns its memory, and else a copy."""
        code, boxed_shape = self.code, self.frame.slot()
        self.call("ffi.Shape", [(INT, dim) for dim in shape], boxed_shape)
        described = [held_in(boxed_shape), (_DTYPE, _encoded(dtype))]
        with code.when(tirx.EQ(slot(TAG), int64(_TENSOR))):
            self.call("runtime.TVMTensorCreateView", [held_in(slot), *described, (INT, 0)], result)
        with code.otherwise():
            self.call("runtime.TVMTensorAllocWithScope", [*described, (_DEVICE, _CPU), (NONE, 0)], result)
            code.call_c("memcpy", pointer(_elements(result)), pointer(slot(DATA)), size)
        self.frame.release(boxed_shape)

    def unbox_tensor(self, slot: Words) -> Words:
        """Point a slot that holds a tensor of TVM's at its elements, and give its dims."""
        self.code.set(slot.after(DATA), _elements(slot))
        return Words(Words(slot(OWNER), _HEADER)(_SHAPE))

    def unbox_shape(self, slot: Words) -> Words:
        return Words(Words(slot(OWNER), _HEADER)())

    def _function(self, name: str) -> Words:
        """A slot with the function, which is looked up when it is first needed."""
        if name not in self._functions:
            self._functions[name] = self.frame.slot()
        code, slot, text = self.code, self._functions[name], self.frame.words(2)
        with code.when(tirx.EQ(slot(TAG), int64(EMPTY))):
            code.set(
                text, tvm.ir.Call("tirx.reinterpret", [tvm.ir.StringImm(name)], ret_ty="int64"), len(name)
            )
            found = pointer(slot.after(OWNER).address)
            code.check(tirx.call_extern("int32", "TVMFFIFunctionGetGlobal", pointer(text.address), found))
            code.require(tirx.NE(slot(OWNER), int64(0)), f"TVM's runtime has no function {name}")
            code.set(slot, _FUNCTION)
        return slot

    def _pack(self, arguments: Sequence[Argument], result: Words) -> list[Value]:
        packed = self.frame.words(2 * len(arguments))
        self.code.set(packed, *(word for argument in arguments for word in argument))
        self.code.set(result, NONE, 0)
        return [pointer(packed.address), tirx.IntImm("int32", len(arguments)), pointer(result.address)]


def _elements(slot: Words) -> Value:
    tensor = Words(slot(OWNER), _HEADER)
    return tensor(_ELEMENTS) + tensor(_BYTE_OFFSET)


def _encoded(dtype: str) -> int:
    """As a DLDataType."""
    kind = tvm_ffi.dtype(dtype)
    return kind.type_code | kind.bits << 8 | kind.lanes << 16
