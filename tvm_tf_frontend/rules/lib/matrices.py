"""What the rules of linear algebra share: checks of shapes, and access to one matrix of a batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...emit import Builder, Dim, Tensor, maths
from ...emit.kernel import Kernel, Output, fold, loop, loops
from ...emit.maths import Complex
from ...symbolic import dtypes
from . import complex_maths


class View:
    """Inside a kernel whose domain is a batch: this iteration's matrix, vector or number."""

    def __init__(self, k: Kernel, whole: Tensor | Output) -> None:
        self._whole: Any = whole
        self._at = k.index
        self.shape, self.dtype = whole.shape[len(k.index) :], whole.dtype

    @classmethod
    def new(cls, k: Kernel, shape: Sequence[Dim], dtype: str) -> "View":
        return cls(k, k.output([*k.domain, *shape], dtype))

    @classmethod
    def copy(cls, k: Kernel, x: Tensor) -> "View":
        """An output that starts as `x`."""
        source, out = cls(k, x), cls(k, k.output(x.shape, x.dtype))
        with loops(out.shape) as i:
            out[i] = source[i]
        return out

    @property
    def tensor(self) -> Tensor:
        """The whole batch of an output, once its kernel is finished."""
        return self._whole.tensor

    def __getitem__(self, indices: Any) -> Any:
        return self._whole[self._position(indices)]

    def __setitem__(self, indices: Any, value: Any) -> None:
        self._whole[self._position(indices)] = value

    def _position(self, indices: Any) -> tuple[Any, ...]:
        return (*self._at, *(indices if isinstance(indices, tuple) else [indices]))


@contextmanager
def between(start: Any, stop: Any) -> Iterator[Any]:
    """A loop over `range(start, stop)`."""
    with loop(stop - start) as step:
        yield start + step


def position_of_best(values: View, start: Any, is_better: Callable[[Any, Any], Any]) -> Any:
    """The first of the best elements of a vector, from `start` on."""

    def better(best: Any, step: Any) -> Any:
        return maths.where(is_better(values[start + step], values[best]), start + step, best)

    return fold([values.shape[0] - start], start, better)


def require_matrices(b: Builder, x: Tensor) -> None:
    b.require(x.rank >= 2, f"the matrices must have at least two axes, but have shape {list(x.shape)}")


def square(b: Builder, x: Tensor) -> Tensor:
    require_matrices(b, x)
    size = b.unify(x.shape[-2], x.shape[-1], "the matrices must be square")
    return b.with_shape(x, [*x.shape[:-2], size, size])


def in_double(b: Builder, x: Tensor) -> Tensor:
    return b.cast(x, "complex128" if x.dtype in dtypes.COMPLEX else "float64")


def epsilon(dtype: str) -> float:
    return float(np.finfo(dtype).eps)


def smallest_normal(dtype: str) -> float:
    return float(np.finfo(dtype).tiny)


def failure(dtype: str) -> float:
    """What TensorFlow fills a failed result with: C++'s `quiet_NaN`, which for a complex type is 0."""
    return 0 if dtype in dtypes.COMPLEX else np.nan


def magnitude(x: Any) -> Any:
    return complex_maths.absolute(x) if isinstance(x, Complex) else maths.absolute(x)


def squared_magnitude(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if isinstance(x, Complex) else x * x


def conjugate(x: Any) -> Any:
    return x.conjugate() if isinstance(x, Complex) else x


def real(x: Any) -> Any:
    return x.real if isinstance(x, Complex) else x
