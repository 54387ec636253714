"""The discrete Fourier transform, in O(n log n) at any length.

A known length is transformed by matrix products, and any other by `butterflies`. The stages are Stockham's.
After those that make transforms of length `done`, a row holds one for each of its n / done interleaved
subsequences, and so no bit reversal is needed.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...emit import buffers, dims, maths
from ...emit.builder import Builder
from ...emit.dims import Dim
from ...emit.maths import Complex
from ...emit.values import Tensor
from ...symbolic import dtypes
from . import butterflies

# A stage is a dense matrix product, which is so fast that radices can be large.
_BEST_RADIX = 16
_LARGEST_RADIX = 128


def forward(b: Builder, x: Tensor, axis: int = -1) -> Tensor:
    """The transform along one axis of a real or complex tensor."""
    dtype = dtypes.complex_of(dtypes.real(x.dtype))
    if 0 in x.shape or x.shape[axis] == 1:
        return b.cast(x, dtype)
    moved = b.move_axis(x, axis, -1)
    *batch, length = moved.shape
    result = _of_rows(b, b.reshape(moved, [dims.product(batch), length]))
    return b.move_axis(b.reshape(result, moved.shape), -1, axis)


def forward_real(b: Builder, x: Tensor) -> Tensor:
    """The frequencies that are not negative, along the last axis of a real tensor."""
    *batch, length = x.shape
    half = length // 2
    if not isinstance(length, int) or length % 2 or length <= _LARGEST_RADIX or 0 in batch:
        return b.slice_axis(forward(b, x), x.rank - 1, 0, dims.minimum(half + 1, length))
    # Pairs of samples make a complex signal of half the length, whose spectrum is then taken apart.
    dtype, count = dtypes.complex_of(x.dtype), dims.product(batch)
    spectrum = _of_pairs(b, b.reshape(x, [count, length]))
    turns = 1j * _roots(2, half + 1, length)[1].round(15)
    own, mirrored = (b.constant(weights / 2, dtype) for weights in (1 - turns, 1 + turns))

    def element(row: Any, k: Any) -> Any:
        here, opposite = (spectrum(row, maths.where(j < half, j, 0)) for j in (k, half - k))
        return here * own[k] + opposite.conjugate() * mirrored[k]

    return b.reshape(b.compute([count, half + 1], dtype, element, name="fft_split"), [*batch, half + 1])


def inverse(b: Builder, z: Tensor, axis: int = -1) -> Tensor:
    return b.map(lambda value: value.conjugate() / z.shape[axis], forward(b, b.conjugate(z), axis))


def _radices(length: Dim) -> list[int] | None:
    """Factors of about equal size, or None if the length is unknown or has a large prime factor."""
    if not isinstance(length, int):
        return None
    radices = []
    while length > 1:
        factors = [n for n in range(2, _LARGEST_RADIX + 1) if length % n == 0]
        if not factors:
            return None
        ideal = length ** (1 / math.ceil(math.log(length, _BEST_RADIX) - 1e-9))
        radices.append(min(factors, key=lambda n: abs(math.log(n / ideal))))
        length //= radices[-1]
    return sorted(radices, reverse=True)


def _of_rows(b: Builder, x: Tensor) -> Tensor:
    real, dtype = dtypes.real(x.dtype), dtypes.complex_of(dtypes.real(x.dtype))
    if not (radices := _radices(x.shape[1])):
        return _at_any_length(b, b.cast(x, dtype))
    parts = 1 if x.dtype == real else 2
    z = _by_matrices(b, lambda row, k, part: _part(x[row, k], part), x.shape[0], parts, radices, real)
    return b.compute(x.shape, dtype, lambda row, k: _joined(z, row, k), name="fft")


def _of_pairs(b: Builder, x: Tensor) -> Callable[[Any, Any], Complex]:
    """`spectrum(row, k)` of the rows whose real parts are the even samples, and imaginary parts the odd."""
    count, half = x.shape[0], x.shape[1] // 2
    if radices := _radices(half):
        # A copy: fused into the first stage's transpose, framing and windowing would take a sample at a time.
        rows = buffers.read_rows(b, x, 0, count)
        y = _by_matrices(b, lambda row, k, part: rows[row, 2 * k + part], count, 2, radices, x.dtype)
        return lambda row, k: _joined(y, row, k)
    dtype = dtypes.complex_of(x.dtype)
    pairs = b.compute([count, half], dtype, lambda row, k: Complex(x[row, 2 * k], x[row, 2 * k + 1]))
    z = _by_convolution(b, pairs)
    return lambda row, k: z[row, k]


def _by_matrices(
    b: Builder, sample: Callable[[Any, Any, Any], Any], count: Dim, parts: int, radices: list[int], dtype: str
) -> Tensor:
    """The transforms of `count` rows of `sample(row, position, part)`, which has one part if it is real.

    After each stage the axes are: row, subsequence, real or imaginary part, frequency.
    """
    radix, rest = radices[0], math.prod(radices[1:])

    def interleaved(row: Any, subsequence: Any, part: Any, p: Any) -> Any:
        return sample(row, subsequence + rest * p, part)

    first = b.compute([count, rest, parts, radix], dtype, interleaved, name="fft_gather")
    matrix = b.constant(_real_dft_matrix(radix)[:, : parts * radix].T, dtype)
    y = b.reshape(b.matmul(b.reshape(first, [count * rest, parts * radix]), matrix), [count, rest, 2, radix])
    for radix in radices[1:]:
        y = _matrix_stage(b, y, radix)
    return y


def _joined(y: Tensor, row: Any, k: Any) -> Complex:
    return Complex(y[row, 0, 0, k], y[row, 0, 1, k])


def _matrix_stage(b: Builder, y: Tensor, radix: int) -> Tensor:
    count, subsequences, _, done = y.shape
    assert isinstance(done, int)
    rest = subsequences // radix
    roots = _roots(radix, done, radix * done)
    # The weights of an element's real and imaginary parts, in each part of its product with the root.
    of_real = b.constant(np.stack([roots.real, roots.imag]), y.dtype)
    of_imag = b.constant(np.stack([-roots.imag, roots.real]), y.dtype)

    def twiddled(row: Any, subsequence: Any, part: Any, p: Any, k: Any) -> Any:
        source = subsequence + rest * p
        return y[row, source, 0, k] * of_real[part, p, k] + y[row, source, 1, k] * of_imag[part, p, k]

    turned = b.compute([count, rest, 2, radix, done], y.dtype, twiddled, name="fft_twiddle")
    matrix = b.constant(_real_dft_matrix(radix), y.dtype)
    product = b.matmul(matrix, b.reshape(turned, [count * rest, 2 * radix, done]))
    return b.reshape(product, [count, rest, 2, radix * done])


def _part(value: Any, part: Any) -> Any:
    return maths.where(part == 0, value.real, value.imag) if isinstance(value, Complex) else value


def _roots(rows: int, columns: int, order: int) -> np.ndarray:
    return np.exp(-2j * np.pi * (np.outer(range(rows), range(columns)) % order) / order)


def _real_dft_matrix(size: int) -> np.ndarray:
    """Acts on the real parts followed by the imaginary ones."""
    roots = _roots(size, size, size)
    matrix = np.block([[roots.real, -roots.imag], [roots.imag, roots.real]])
    return np.where(abs(matrix) < 1e-12, 0, matrix)


def _at_any_length(b: Builder, z: Tensor) -> Tensor:
    if isinstance(z.shape[1], int):
        return _by_convolution(b, z)
    plan = butterflies.plan(b, *z.shape)
    return b.branch(
        plan.is_complete, lambda: [butterflies.transform(b, z, plan)], lambda: [_by_convolution(b, z)]
    )[0]


def _by_convolution(b: Builder, z: Tensor) -> Tensor:
    """Bluestein's: jk = (j² + k² - (k - j)²) / 2 makes a convolution, which any longer transform can do."""
    count, length = z.shape
    padded = _next_power_of_two(b, 2 * length - 1)
    chirp = b.compute(
        [length], z.dtype, lambda k: butterflies.root(k * k % (2 * length), 2 * length), name="fft_chirp"
    )

    def transform(rows: Tensor) -> Tensor:
        if isinstance(padded, int):
            return _of_rows(b, rows)
        return butterflies.transform(b, rows, butterflies.plan(b, *rows.shape))

    def signal_or_filter(row: Any, k: Any) -> Any:
        mirrored = chirp.get([maths.minimum(k, padded - k)], 0)
        return maths.where(row < count, z.get([row, k], 0) * mirrored, mirrored.conjugate())

    spectra = transform(b.compute([count + 1, padded], z.dtype, signal_or_filter, name="fft_pad"))
    # Conjugated on both sides, a forward transform is an inverse one.
    product = b.compute(
        [count, padded],
        z.dtype,
        lambda row, k: (spectra[row, k] * spectra[count, k]).conjugate(),
        name="fft_filter",
    )
    convolved = transform(product)
    return b.compute(
        z.shape, z.dtype, lambda row, k: convolved[row, k].conjugate() * chirp[k] / padded, name="fft"
    )


def _next_power_of_two(b: Builder, size: Dim) -> Dim:
    if isinstance(size, int):
        return 1 << (size - 1).bit_length()

    def power(_: Any) -> Any:
        exponent = maths.ceil(maths.call("log2", maths.maximum(size, 1).astype("float64") - 0.5))
        return 1 << maths.maximum(exponent.astype("int64"), 0)

    return b.sizes(b.compute([1], "int64", power, name="fft_size"))[0]
