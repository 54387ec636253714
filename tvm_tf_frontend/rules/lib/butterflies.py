"""Stockham's mixed-radix FFT, for a length that is known only at run time.

The rows are first made columns. So all the butterflies that share their twiddles read and write
runs of memory, and are vectorised.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...emit import Builder, Dim, Tensor, dims, kernel, maths
from ...emit.kernel import Local
from ...emit.maths import Complex

_LARGEST_RADIX = 31
_MOST_STAGES = 64
# Rows that a transpose takes together, so as to use all of each cache line.
_BLOCK = 8
# Sums that one thread takes together, for a radix other than 4.
_STRIP = 128
_FINE_ROOTS = 64


class Plan(NamedTuple):
    """How to transform the rows of a matrix."""

    # In symbols of its own, so that all transforms have the same kernels, which are compiled once.
    shape: Sequence[Dim]
    stages: Dim
    # For each stage: its radix, the product of the radices before it, and of those after it.
    table: Tensor
    # Whether the radices multiply to the length, which otherwise has a large prime factor.
    is_complete: Dim


def plan(b: Builder, count: Dim, length: Dim) -> Plan:
    with b.kernel("fft_plan") as k:
        table, totals = k.output([_MOST_STAGES, 3], "int64"), k.output([4], "int64")
        stage, done, rest = Local(0), Local(1), Local(dims.maximum(length, 1), "int64")
        with kernel.loop(_LARGEST_RADIX) as i:
            radix = maths.where(i == 0, 4, i + 1)
            with kernel.repeat_while(lambda: rest.value % radix == 0):
                rest.value //= radix
                for column, value in enumerate([radix, done.value, rest.value]):
                    table[stage.value, column] = value
                stage.value, done.value = stage.value + 1, done.value * radix
        for position, value in enumerate([count, length, stage.value, rest.value]):
            totals[position] = value
    *shape, stages, left_over = b.sizes(totals.tensor)
    return Plan(shape, stages, table.tensor, dims.equal(left_over, 1))


def transform(b: Builder, z: Tensor, plan: Plan) -> Tensor:
    count, length = plan.shape
    roots = _roots(b, length, z.dtype)

    def stage(number: Dim, y: Tensor) -> Sequence[Tensor]:
        radix, done, rest = b.sizes(b.row(plan.table, number))
        return b.branch(
            dims.equal(radix, 4),
            lambda: [_radix_4(b, y, roots, done, rest, done * count)],
            lambda: [_any_radix(b, y, roots, radix, done, rest, done * count)],
        )

    columns = b.reshape(_transposed(b, b.with_shape(z, plan.shape)), [length * count])
    (spectra,) = b.for_loop(plan.stages, [columns], stage)
    return b.with_shape(_transposed(b, b.reshape(spectra, [length, count])), z.shape)


def _transposed(b: Builder, z: Tensor) -> Tensor:
    """In blocks. `b.transpose` takes complex numbers one by one."""
    height, width = z.shape
    with b.kernel("fft_transpose", [dims.ceil_divide(height, _BLOCK), width]) as k:
        (block, column), out = k.index, k.output([width, height], z.dtype)
        with kernel.loop(maths.minimum(height - block * _BLOCK, _BLOCK)) as i:
            out[column, block * _BLOCK + i] = z[block * _BLOCK + i, column]
    return out.tensor


def root(power: Any, order: Dim) -> Complex:
    """A power of the root of unity, in float64."""
    angle = power.astype("float64") * (-2 * math.pi) / order
    return Complex(maths.cos(angle), maths.sin(angle))


def _roots(b: Builder, length: Dim, dtype: str) -> Tensor:
    """As products from two short tables, since a sine costs as much as its share of the transform."""
    coarse = b.compute([length // _FINE_ROOTS + 1], "complex128", lambda k: root(k * _FINE_ROOTS, length))
    fine = b.compute([_FINE_ROOTS], "complex128", lambda k: root(k, length))
    return b.compute(
        [length], dtype, lambda k: coarse[k // _FINE_ROOTS] * fine[k % _FINE_ROOTS], name="fft_roots"
    )


def _radix_4(b: Builder, y: Tensor, roots: Tensor, done: Dim, rest: Dim, run: Dim) -> Tensor:
    with b.kernel("fft_radix_4", [rest, run]) as k:
        (p, q), out = k.index, k.output(y.shape, y.dtype)
        x = [Local(y[(p + rest * i) * run + q]).value for i in range(4)]
        even, odd, gap = x[0] + x[2], x[1] + x[3], x[0] - x[2]
        turned = Complex(x[1].imag - x[3].imag, x[3].real - x[1].real)
        for j, value in enumerate([even + odd, gap + turned, even - odd, gap - turned]):
            out[(4 * p + j) * run + q] = value * roots[p * j * done] if j else value
    return out.tensor


def _any_radix(b: Builder, y: Tensor, roots: Tensor, radix: Dim, done: Dim, rest: Dim, run: Dim) -> Tensor:
    with b.kernel("fft_any_radix", [rest, dims.ceil_divide(run, _STRIP), radix]) as k:
        (p, strip, j), out = k.index, k.output(y.shape, y.dtype)
        first = strip * _STRIP
        start, width = (p * radix + j) * run + first, maths.minimum(run - first, _STRIP)
        with kernel.loop(width) as q:
            out[start + q] = 0
        with kernel.loop(radix) as i:
            weight = Local(roots[(p + rest * i) * j * done % roots.size]).value
            with kernel.loop(width) as q:
                out[start + q] += y[(p + rest * i) * run + first + q] * weight
    return out.tensor
