"""Resampling one axis of a tensor: each output is a weighted sum of a run of inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...emit import kernel, maths, sorting
from ...emit.builder import Builder
from ...emit.dims import Dim
from ...emit.movement import replaced
from ...emit.values import Tensor

_NEGLIGIBLE = 1000 * float(np.finfo("float32").tiny)
# A sum of up to this many terms is written out, so that it is vectorised.
_MOST_UNROLLED = 16


@dataclass(frozen=True)
class Sampling:
    """Output `o` weighs the inputs from `starts[o]` up to `ends[o]`; those past an edge repeat it.

    Neither the starts nor the ends ever decrease.
    """

    size: Dim
    starts: Tensor
    ends: Tensor
    weights: Tensor
    # The input that each weight is for.
    sources: Tensor

    def length(self, output: Any) -> Any:
        return maths.minimum(self.ends[output] - self.starts[output], self.weights.shape[1])

    def bounded(self, position: Any) -> Any:
        return maths.clamp(position, 0, self.size - 1)


def tabulate(
    b: Builder,
    size: Dim,
    count: Dim,
    longest: Dim,
    run: Callable[[Any], tuple[Any, Any]],
    weight: Callable[[Any, Any], Any],
    *,
    normalize: bool = False,
) -> Sampling:
    """From `run(output) -> (start, end)` and `weight(output, input)`."""
    with b.kernel("sampling_weights", [count]) as k:
        starts, ends = k.output([count], "int64"), k.output([count], "int64")
        weights, sources = k.output([count, longest], "float32"), k.output([count, longest], "int64")
        (output,) = k.index
        starts[output], ends[output] = run(output)
        start, end, total = starts[output], ends[output], kernel.Local(0.0)
        with kernel.loop(longest) as j:
            weights[output, j] = maths.where(start + j < end, weight(output, start + j), 0)
            sources[output, j] = maths.clamp(start + j, 0, size - 1)
            total.value += weights[output, j]
        if normalize:
            factor = maths.where(maths.absolute(total.value) >= _NEGLIGIBLE, 1 / total.value, 0)
            with kernel.loop(longest) as j:
                weights[output, j] *= factor
    return Sampling(size, starts.tensor, ends.tensor, weights.tensor, sources.tensor)


def resample(b: Builder, x: Tensor, axis: int, sampling: Sampling) -> Tensor:
    """The result is float32."""

    def element(*i: Any) -> Any:
        def term(j: Any) -> Any:
            source = sampling.sources[i[axis], j]
            return sampling.weights[i[axis], j] * x[replaced(i, axis, source)].astype("float32")

        length, longest = sampling.length(i[axis]), sampling.weights.shape[1]
        if isinstance(longest, int) and longest <= _MOST_UNROLLED:
            # Not by a weight of zero, which would spread infinities and NaN.
            return sum((maths.where(length > j, term(j), 0) for j in range(1, longest)), term(0))
        return kernel.sum_over([length], "float32", term)

    return b.compute(replaced(x.shape, axis, sampling.starts.size), "float32", element, name="resample")


def resample_backward(b: Builder, gradient: Tensor, axis: int, sampling: Sampling) -> Tensor:
    """The gradient of `resample`."""
    count, starts = sampling.starts.size, sampling.starts

    def first_output(is_before: Callable[[Any, Any], Any]) -> Tensor:
        def search(i: Any) -> Any:
            return sorting.partition_point(count, lambda output: is_before(output, i))

        return b.compute([sampling.size], "int64", search, name="sampling_readers")

    first = first_output(lambda output, i: sampling.bounded(sampling.ends[output] - 1) < i)
    end = first_output(lambda output, i: sampling.bounded(starts[output]) <= i)

    def element(*i: Any) -> Any:
        def term(offset: Any) -> Any:
            output = first[i[axis]] + offset
            weight = kernel.sum_over(
                [sampling.length(output)],
                "float32",
                lambda j: maths.where(
                    sampling.bounded(starts[output] + j) == i[axis], sampling.weights[output, j], 0
                ),
            )
            return weight.astype(gradient.dtype) * gradient[replaced(i, axis, output)]

        return kernel.sum_over([end[i[axis]] - first[i[axis]]], gradient.dtype, term)

    return b.compute(
        replaced(gradient.shape, axis, sampling.size), gradient.dtype, element, name="resample_grad"
    )
